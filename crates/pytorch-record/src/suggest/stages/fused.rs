//! Layers that one side holds in one module and the other in several, such as q, k and v.

use foldhash::{HashMap, HashSet};

use crate::key::Key;
use crate::rewrite::cover::{Cover, cover, rules_for};
use crate::rewrite::{Edit, Rule, Table, Transform, escape_pattern, escape_replacement};
use crate::suggest::draft::{Draft, Progress};
use crate::suggest::modules::Module;
use crate::suggest::words::{self, Role};
use crate::text;

const MOST_KINDS_OF_SIBLINGS: usize = 256;

/// A module whose name says that it holds several.
struct Fused<'a> {
    module: &'a Module,
    roles: &'static [Role],
}

/// The modules of one parent that have a role.
struct Siblings<'a>(Vec<(Role, &'a Module)>);

/// Siblings that add up to a fused module, in its order.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Parts<'a> {
    names: Vec<&'a str>,
    sizes: Vec<usize>,
    is_transposed: bool,
}

/// The rules for a family of fused modules.
struct Proposal {
    rules: Vec<Rule>,
    /// Unless the order of the rows is known.
    question: Option<String>,
}

pub fn split_or_join(draft: &mut Draft<'_>, targets: &[Module]) -> Progress {
    let fused_targets = fused_among(targets);
    let names = text::distinct(
        draft
            .table
            .keys()
            .flat_map(|key| [Key(key).parent().leaf(), Key(key).leaf()]),
    );
    if fused_targets.is_empty() && names.iter().all(|name| words::fused_roles(name).is_empty()) {
        return Ok(());
    }
    let sources = draft.modules();
    let fused_sources = fused_among(&sources);
    let mut proposals = splits(
        &without_counterpart(&fused_sources, &fused_targets),
        targets,
        &draft.table,
    );
    proposals.extend(joins(
        &without_counterpart(&fused_targets, &fused_sources),
        &sources,
        targets,
        &draft.table,
    ));
    for Proposal { rules, question } in proposals {
        match question {
            Some(question) => draft.presume(question, rules)?,
            None => draft.add(rules)?,
        }
    }
    Ok(())
}

fn fused_among(modules: &[Module]) -> Vec<Fused<'_>> {
    let mut roles_by_name = HashMap::default();
    let mut fused = Vec::new();
    for module in modules.iter().filter(|module| module.shape.len() >= 2) {
        let roles = *roles_by_name
            .entry(module.last_name())
            .or_insert_with(|| words::fused_roles(&module.path));
        if !roles.is_empty() {
            fused.push(Fused { module, roles });
        }
    }
    fused
}

fn without_counterpart<'f, 'a>(own: &'f [Fused<'a>], others: &[Fused<'_>]) -> Vec<&'f Fused<'a>> {
    let signatures: HashSet<_> = others.iter().map(|fused| fused.module.signature).collect();
    own.iter()
        .filter(|fused| !signatures.contains(&fused.module.signature))
        .collect()
}

fn siblings_among<'a>(modules: impl Iterator<Item = &'a Module>) -> Vec<Siblings<'a>> {
    let mut role_by_name = HashMap::default();
    let with_roles = modules
        .filter(|module| module.shape.len() >= 2)
        .filter_map(|module| {
            let role = *role_by_name
                .entry(module.last_name())
                .or_insert_with(|| words::role(&module.path).or(numbered_role(module.last_name())));
            Some((role?, module))
        });
    text::group_by(with_roles, |(_, module)| module.parent())
        .into_iter()
        .map(Siblings)
        .collect()
}

/// As Llama and Mixtral number them. Others number them otherwise.
fn numbered_role(name: &str) -> Option<Role> {
    match name {
        "w1" => Some(Role::Gate),
        "w3" => Some(Role::Up),
        _ => None,
    }
}

fn splits(sources: &[&Fused<'_>], targets: &[Module], table: &Table) -> Vec<Proposal> {
    let mut siblings = siblings_among(
        targets
            .iter()
            .filter(|target| table.get(target.weight_key()).is_none()),
    );
    let mut seen = HashSet::default();
    siblings.retain(|Siblings(set)| {
        seen.insert(
            set.iter()
                .map(|&(role, target)| (role, &target.shape))
                .collect::<Vec<_>>(),
        )
    });
    siblings.truncate(MOST_KINDS_OF_SIBLINGS);

    let with_parts = sources.iter().filter_map(|fused| {
        let mut ways = siblings
            .iter()
            .filter_map(|set| set.add_up_to(fused.roles, &fused.module.shape));
        let first = ways.next()?;
        let is_the_one_way = ways
            .all(|other| other.sizes == first.sizes && other.is_transposed == first.is_transposed);
        is_the_one_way.then_some((*fused, first))
    });
    let families = text::group_by(with_parts, |(fused, parts)| {
        (fused.module.family_key(), parts.clone())
    });
    let propose = |family: Vec<(&Fused<'_>, Parts<'_>)>| {
        let (first, parts) = &family[0];
        let weights: Vec<_> = family
            .iter()
            .map(|(fused, _)| fused.module.weight_key())
            .collect();
        Proposal {
            rules: split_rules(first.module, &weights, parts, table),
            question: first.question(parts, family.len()),
        }
    };
    families.into_iter().map(propose).collect()
}

/// One pattern names a module's weight and its bias.
fn split_rules(first: &Module, weights: &[&str], parts: &Parts<'_>, table: &Table) -> Vec<Rule> {
    let mut rules = Vec::new();
    if parts.is_transposed {
        rules = rules_for(weights, table, Transform::Transpose);
    }
    let ending = &first.weight_key()[first.path.len()..];
    let leaf = ending.get(1..).unwrap_or_default();
    let are_equal = parts.sizes.iter().all(|&size| size == parts.sizes[0]);
    for Cover {
        pattern,
        replacement,
    } in cover(weights, table)
    {
        let parent = Key(replacement.strip_suffix(ending).unwrap_or(&replacement)).parent();
        let (pattern, new_ending) = match leaf {
            "" => (format!("^{pattern}$"), ".weight"),
            _ => (
                format!("^{}", pattern.strip_suffix(leaf).unwrap_or(&pattern)),
                ".",
            ),
        };
        let into = parts
            .names
            .iter()
            .map(|name| parent.child(&escape_replacement(name)) + new_ending)
            .collect();
        rules.push(Rule::new(
            pattern,
            Edit::Split {
                into,
                dim: 0,
                sizes: (!are_equal).then(|| parts.sizes.clone()),
            },
        ));
    }
    rules
}

fn joins(
    fused_targets: &[&Fused<'_>],
    sources: &[Module],
    targets: &[Module],
    table: &Table,
) -> Vec<Proposal> {
    let kinds = text::group_by(fused_targets.iter().copied(), |fused| {
        (fused.roles, &fused.module.shape)
    });
    let kinds: Vec<_> = kinds.iter().take(MOST_KINDS_OF_SIBLINGS).collect();
    // A cross-attention often stays apart beside a self-attention that is fused.
    let is_apart =
        |set: &Siblings<'_>| set.is_cross_attention() && set.with_role(Role::Query).is_some();
    let target_has_one_apart = siblings_among(targets.iter()).iter().any(is_apart);
    let wanted: HashSet<_> = targets.iter().map(|target| &target.path).collect();

    let mut found = Vec::new();
    for set in siblings_among(
        sources
            .iter()
            .filter(|source| !wanted.contains(&source.path)),
    ) {
        let fitting = kinds.iter().find_map(|kind| {
            let Fused { module, roles } = kind[0];
            let of_one_expert = module
                .shape
                .get(1..)
                .filter(|_| module.path.contains("experts"));
            let parts = set
                .add_up_to(roles, &module.shape)
                .or_else(|| set.add_up_to(roles, of_one_expert?))?;
            let stays_apart =
                target_has_one_apart && roles.contains(&Role::Query) && is_apart(&set);
            (!parts.is_transposed && !stays_apart).then_some(Join {
                first_part: set.with_role(roles[0])?,
                parts,
                targets: kind,
            })
        });
        found.extend(fitting);
    }
    let families = text::group_by(found, |join| {
        (
            join.first_part.family_key(),
            join.parts.names.clone(),
            join.targets[0].module.last_name(),
        )
    });
    let propose = |family: Vec<Join<'_>>| {
        let Join { parts, targets, .. } = &family[0];
        Proposal {
            rules: join_rules(&family, table),
            question: targets[0].question(parts, targets.len()),
        }
    };
    families.into_iter().map(propose).collect()
}

/// Source siblings, and the fused targets of their shape.
struct Join<'a> {
    first_part: &'a Module,
    parts: Parts<'a>,
    targets: &'a [&'a Fused<'a>],
}

/// The joined module takes the target's last name, beside its parts.
fn join_rules(family: &[Join<'_>], table: &Table) -> Vec<Rule> {
    let Join {
        first_part,
        parts,
        targets,
    } = &family[0];
    let weights: Vec<_> = family
        .iter()
        .map(|join| join.first_part.weight_key())
        .collect();
    let ending = &first_part.weight_key()[first_part.parent().as_prefix().len()..];
    let is_bare = first_part.weight_key() == first_part.path;
    let has_bias = |name: &&str| {
        table
            .get(&first_part.parent().child(&format!("{name}.bias")))
            .is_some()
    };
    // Where only some parts have a bias, as in Whisper, it stays behind as a fault.
    let (old_ending, new_ending) = if is_bare {
        ("$", ".weight")
    } else if parts.names.iter().all(has_bias) || !parts.names.iter().any(has_bias) {
        (r"\.", ".")
    } else {
        (r"\.weight$", ".weight")
    };
    let rule = |cover: Cover| {
        let parent_pattern = cover.pattern.strip_suffix(&escape_pattern(ending))?;
        let parent = cover
            .replacement
            .strip_suffix(&escape_replacement(ending))?;
        let patterns = parts
            .names
            .iter()
            .map(|name| format!("^{parent_pattern}{}{old_ending}", escape_pattern(name)));
        let name = escape_replacement(targets[0].module.last_name());
        Some(Rule::concat(
            patterns.collect(),
            format!("{parent}{name}{new_ending}"),
            0,
        ))
    };
    cover(&weights, table)
        .into_iter()
        .filter_map(rule)
        .collect()
}

impl Fused<'_> {
    /// A fused attention layer often keeps each head's parts together. Only torch's own and GPT-2's
    /// `Conv1D` are known not to, and a Linear's gate and up.
    fn question(&self, parts: &Parts<'_>, count: usize) -> Option<String> {
        if parts.names.iter().any(|name| numbered_role(name).is_some()) {
            return Some(format!(
                "does {} hold w1 as its gate, and w3?",
                self.module.family_name(count)
            ));
        }
        let is_torchs = self.module.weight_key().ends_with("in_proj_weight");
        let is_gpt2s = self.module.last_name() == "c_attn" && parts.is_transposed;
        let is_gated = self.roles.contains(&Role::Gate);
        let is_plain = is_torchs || is_gpt2s || (is_gated && !parts.is_transposed);
        let other_way = if is_gated {
            "Some alternate them"
        } else {
            "Many go head by head"
        };
        (!is_plain).then(|| {
            format!(
                "does {} hold its parts one after the other? {other_way}",
                self.module.family_name(count)
            )
        })
    }
}

impl<'a> Siblings<'a> {
    fn with_role(&self, role: Role) -> Option<&'a Module> {
        self.0
            .iter()
            .find(|(own, _)| *own == role)
            .map(|&(_, module)| module)
    }

    fn is_cross_attention(&self) -> bool {
        words::Words::new(&self.0[0].1.parent()).has("cross")
    }

    fn add_up_to(&self, roles: &[Role], shape: &[usize]) -> Option<Parts<'a>> {
        let modules: Vec<_> = roles
            .iter()
            .map(|&role| self.with_role(role))
            .collect::<Option<_>>()?;
        let sizes: Vec<_> = modules.iter().map(|module| module.shape[0]).collect();
        let mut whole = modules[0].shape.clone();
        whole[0] = sizes.iter().sum();
        let are_alike = modules.iter().all(|module| module.shape[1..] == whole[1..]);
        let is_transposed = *whole != *shape;
        let fits = !is_transposed || (whole.len() == 2 && whole.iter().rev().eq(shape));
        let names = modules.iter().map(|module| module.last_name()).collect();
        (are_alike && fits).then_some(Parts {
            names,
            sizes,
            is_transposed,
        })
    }
}
