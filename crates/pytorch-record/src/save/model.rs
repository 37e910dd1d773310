//! A model's values as a state dict: a plan, run backwards.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::branch::Branch;
use super::slots::{self, Newcomer, Spelt};
use super::undo::Untied;
use super::{SaveArgs, Saved, beside, is_dequantized, ties};
use crate::error::Result;
use crate::format::folder::names::CONFIG;
use crate::key::Key;
use crate::opened::Opened;
use crate::plan::unused::{Reason, is_named_inert};
use crate::plan::{Plan, Slot, Target};
use crate::rewrite::Entry;
use crate::rewrite::history::roots;
use crate::rewrite::ties::Ties;
use crate::tensor::{DType, Tensor};
use crate::text;
use crate::write::{self, Contents, Format, Item, Surroundings};

/// `values` has each slot's, as the model holds them.
pub fn from_source(
    source: &Opened,
    target: &Target,
    values: &[Tensor],
    args: &SaveArgs,
) -> Result<Saved> {
    let format = args.format()?;
    let plan = source.approve(target, source.plan(target))?;
    let contents = StateDict::new(source, &plan, args).fill(target, values, format);
    let mut contents = contents.map_err(|error| source.error(error))?;
    contents.metadata = source.values.all_metadata();
    super::write_beside(source, contents, format, args)
}

pub fn without_source(target: &Target, values: &[Tensor], args: &SaveArgs) -> Result<Saved> {
    let format = args.format()?;
    let newcomer = |(slot, values)| Newcomer {
        slot,
        values: Slot::reorient(slot, values),
        beside: None,
    };
    let newcomers: Vec<_> = target.slots.iter().zip(values).map(newcomer).collect();
    let item = |Spelt { key, tensor, .. }| new_item(key, tensor, None);
    let contents = Contents {
        items: slots::spell(&newcomers)?.into_iter().map(item).collect(),
        ..Contents::default()
    };
    write::write(contents, format, &args.destination, Surroundings::default())
}

struct StateDict<'a> {
    source: &'a Opened,
    plan: &'a Plan,
    args: &'a SaveArgs,
    branch: Branch<'a>,
    replaces_source: bool,
    /// What the source's config says, if it has one.
    declared: Option<Ties>,
    /// The dtype for floats that the source has no tensor for, unless they keep their own.
    source_float: Option<DType>,
    /// By the keys before the rules.
    saved_keys: HashMap<&'a Arc<str>, String>,
    /// Keys whose ties training has undone.
    apart: Vec<String>,
    contents: Contents,
}

impl<'a> StateDict<'a> {
    fn new(source: &'a Opened, plan: &'a Plan, args: &'a SaveArgs) -> Self {
        let stored = source.rewriter.own().iter().map(|stored| &stored.tensor);
        Self {
            source,
            plan,
            args,
            branch: Branch::of(&source.rewriter, plan),
            replaces_source: source.inputs.is_replaced_by(&args.destination.path),
            // A config that cannot be read fails only a folder, which needs it.
            declared: source
                .folder
                .as_ref()
                .and_then(|folder| folder.config(CONFIG).ok()?),
            source_float: commonest_float(stored).filter(|_| args.keeps_source_dtypes),
            saved_keys: HashMap::default(),
            apart: Vec::new(),
            contents: Contents::default(),
        }
    }

    fn fill(mut self, target: &Target, values: &[Tensor], format: Format) -> Result<Contents> {
        let (undone, newcomers) = slots::undo(target, self.plan, values)?;
        self.add_source_keys(undone.values);
        for spelt in slots::spell(&newcomers)? {
            self.add_newcomer(spelt);
        }
        for untied in undone.untied {
            self.add_untied(untied);
        }
        self.describe(target, values);
        let Self {
            source,
            branch,
            mut contents,
            ..
        } = self;
        if let Some(declared) = self
            .declared
            .filter(|_| format == Format::Torch || contents.config.is_untied)
        {
            // An earlier save over the source may have rewritten its config.
            let declared = if contents.config.is_untied {
                declared.tied()
            } else {
                declared
            };
            ties::add_implied(&mut contents.items, &declared);
        }
        if self.replaces_source {
            beside::keep(source, &branch, &mut contents)?;
        } else {
            beside::leave(source, &branch, format, &mut contents);
        }
        Ok(contents)
    }

    /// `changed` has new values by the keys before the rules. The other tensors are copied.
    fn add_source_keys(&mut self, mut changed: HashMap<Arc<str>, Tensor>) {
        let superseded = superseded(self.plan);
        let mut roots = self.plan.reading.table.before_rules();
        let is_left_out = |root: &Entry| !self.replaces_source && self.branch.is_optimizers(root);
        roots.retain(|root| {
            root.first_key().is_some_and(|key| {
                changed.contains_key(key) || !(superseded.contains(key) || is_left_out(root))
            })
        });
        let parted = ties::settle(
            &roots,
            self.plan,
            &self.declared.clone().unwrap_or_default(),
            &mut changed,
        );
        let contents = &mut self.contents;
        contents.config.is_dequantized = roots.iter().any(|root| is_dequantized(root));
        for root in roots {
            let (Some(first_key), Some(key)) = (root.first_key(), self.branch.key_of(root)) else {
                continue;
            };
            self.saved_keys.insert(first_key, key.clone());
            match changed.get(first_key) {
                Some(values) => contents
                    .items
                    .push(changed_item(key, values, root, self.args)),
                None => match self.source.admit([(&*key, &root.tensor)]) {
                    Ok(()) => contents.items.push(Item::new(key, root.tensor.clone())),
                    Err(error) => contents.notes.push(format!("Left out: {error}")),
                },
            }
        }
        self.apart.extend(
            parted
                .iter()
                .filter_map(|key| self.saved_keys.get(key).cloned()),
        );
    }

    fn add_newcomer(
        &mut self,
        Spelt {
            key,
            beside,
            tensor,
        }: Spelt,
    ) {
        let key = match beside.and_then(|beside| self.saved_keys.get(&beside)) {
            Some(beside) => Key(beside).parent().child(Key(&key).leaf()),
            // transformers keeps a head beside its base model's prefix.
            None if self.declared.is_some() => key,
            None => [self.branch.module(), &key].concat(),
        };
        if ties::is_head(&key) && self.declared.as_ref().is_some_and(Ties::has_tied_head) {
            self.apart.push(key.clone());
        }
        self.contents
            .items
            .push(new_item(key, tensor, self.source_float));
    }

    /// transformers would pass over a head under the port's name, and initialise its own at random.
    fn add_untied(&mut self, Untied { key, tensor }: Untied) {
        let is_free = |head: &String| {
            !ties::is_head(&key) && self.contents.items.iter().all(|item| *item.key != **head)
        };
        let head = self
            .declared
            .as_ref()
            .map(|declared| Key(declared.head()).child("weight"));
        let key = head.filter(is_free).unwrap_or_else(|| key.to_string());
        self.apart.push(key.clone());
        self.contents
            .items
            .push(new_item(key, tensor, self.source_float));
    }

    fn describe(&mut self, target: &Target, values: &[Tensor]) {
        let Contents { config, notes, .. } = &mut self.contents;
        if !self.apart.is_empty() {
            notes.push(format!(
                "Written apart, since they are no longer tied: {}.",
                text::list(&self.apart)
            ));
        }
        config.is_untied = !self.apart.is_empty();
        config.dtype = commonest_float(values.iter()).filter(|_| !self.args.keeps_source_dtypes);
        for fresh in &self.plan.fresh {
            let replaced = fresh
                .replaces
                .map(|found| &self.plan.reading.table.entries[found.entry]);
            let old_rows = replaced.and_then(|entry| entry.tensor.shape().first());
            config.has_fresh_module = true;
            config.outdated_sizes.extend(
                old_rows.filter(|&rows| Some(rows) != target.slots[fresh.slot].shape.first()),
            );
        }
    }
}

/// The keys, before the rules, of a fresh module's old tensors. A layer that it has again keeps its
/// inert buffers, such as a batch norm's counter.
fn superseded(plan: &Plan) -> HashSet<&Arc<str>> {
    let entries = &plan.reading.table.entries;
    let renewed = plan.fresh.iter().flat_map(|fresh| fresh.replaced());
    let renewed: HashSet<_> = renewed
        .map(|position| Key(&entries[position].key).parent())
        .collect();
    let stays = |entry: &Entry| {
        renewed.contains(&Key(&entry.key).parent())
            && is_named_inert(&entry.key, entry.tensor.shape())
    };
    let replaced = plan
        .ignored
        .iter()
        .filter(|ignored| ignored.reason == Reason::Replaced);
    let old = replaced
        .map(|ignored| &entries[ignored.entry])
        .filter(|entry| !stays(entry));
    roots(old)
        .into_iter()
        .filter_map(Entry::first_key)
        .collect()
}

/// A framework's integers are of its own choosing, so they always take the source's type.
fn changed_item(key: String, values: &Tensor, old: &Entry, args: &SaveArgs) -> Item {
    let old_dtype = old.tensor.dtype;
    let takes_old_dtype = match values.dtype.is_float() {
        true => args.keeps_source_dtypes && old_dtype.is_wide_float(),
        false => !old_dtype.is_float(),
    };
    Item {
        dtype: if takes_old_dtype {
            old_dtype
        } else {
            values.dtype
        },
        ..Item::new(key, values.clone())
    }
}

fn new_item(key: String, tensor: Tensor, float: Option<DType>) -> Item {
    let dtype = match tensor.dtype {
        own if own.is_float() => float.unwrap_or(own),
        DType::I32 | DType::U32 => DType::I64,
        own => own,
    };
    Item {
        dtype,
        ..Item::new(key, tensor)
    }
}

fn commonest_float<'a>(tensors: impl Iterator<Item = &'a Tensor>) -> Option<DType> {
    let by_dtype = text::group_by(
        tensors.filter(|tensor| tensor.dtype.is_wide_float()),
        |tensor| tensor.dtype,
    );
    let elements = |group: &&Vec<&Tensor>| {
        group
            .iter()
            .map(|tensor| tensor.count() as u128)
            .sum::<u128>()
    };
    Some(by_dtype.iter().max_by_key(elements)?[0].dtype)
}
