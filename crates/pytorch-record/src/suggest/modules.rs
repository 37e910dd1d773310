//! Keys gathered into modules: a weight with its bias and statistics.

use std::hash::BuildHasher;

use super::renames::Move;
use crate::key::{Key, Numbered};
use crate::rewrite::Entry;
use crate::tensor::Dims;
use crate::text;

/// The ends of keys, by the part they play in their module.
const ENDINGS: &[(Part, &[&str])] = &[
    (Part::Counter, &[".num_batches_tracked"]),
    (
        Part::Gain,
        &[".parametrizations.weight.original0", ".weight_g"],
    ),
    (
        Part::Direction,
        &[".parametrizations.weight.original1", ".weight_v"],
    ),
    (
        Part::Weight,
        &[
            ".weight",
            ".gamma",
            ".scale",
            ".kernel",
            ".alpha",
            "_proj_weight",
        ],
    ),
    (Part::Bias, &[".bias", ".beta", ".shift", "_proj_bias"]),
    (Part::Mean, &[".running_mean", ".moving_mean", ".mean"]),
    (
        Part::Variance,
        &[".running_var", ".moving_variance", ".var", ".variance"],
    ),
];

/// Names whose numbers or words mean something else than they seem to.
const IDIOMS: [(&str, &str); 8] = [
    ("attn1", "self_attn"),
    ("attn2", "cross_attn"),
    ("h_to_4h", "ffn_up"),
    ("4h_to_h", "ffn_down"),
    ("wi_0", "gate"),
    ("wi_1", "up"),
    ("swiglu.linear_inner", "ffn.gate"),
    ("swiglu.linear_outer", "ffn.up"),
];

/// A tensor that one side has or wants.
#[derive(Clone)]
pub struct Named {
    pub key: String,
    pub shape: Dims,
    /// The key by which to pair it, where its own misleads.
    pub meaning: Option<String>,
    pub may_be_transposed: bool,
}

#[derive(Clone)]
pub struct Module {
    pub path: String,
    /// What it is paired by: its path, or its meaning.
    pub name: Numbered,
    /// A number that tells it from its namesakes, and says nothing about their order.
    pub unranked: Option<u32>,
    /// Of its main tensor.
    pub shape: Dims,
    pub bias_len: Option<usize>,
    pub may_be_transposed: bool,
    has_statistics: bool,
    /// Equal for modules of one kind and shape, transposed or not.
    pub signature: u64,
    /// The main tensor comes first. A bare parameter is the weight of a module of its own path.
    leaves: Vec<Leaf>,
}

/// Equal for modules of one kind whose names differ only in their numbers.
#[derive(PartialEq, Eq, Hash)]
pub struct FamilyKey<'a> {
    template: &'a str,
    unranked: Option<u32>,
    rank: usize,
    has_statistics: bool,
}

#[derive(Clone)]
struct Leaf {
    part: Part,
    key: String,
}

/// The first that a module has is its main tensor.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Part {
    Weight,
    /// Weight norm's, which has the weight's shape.
    Direction,
    Bias,
    Mean,
    Variance,
    Gain,
    Counter,
}

/// A tensor on its way into a module.
struct Member<'a> {
    path: &'a str,
    part: Part,
    named: &'a Named,
}

impl Named {
    pub fn of_entry(entry: &Entry) -> Self {
        Self {
            key: entry.key.to_string(),
            shape: entry.tensor.shape().into(),
            meaning: None,
            may_be_transposed: true,
        }
    }
}

pub fn gather(tensors: &[Named]) -> Vec<Module> {
    let members = tensors.iter().map(|named| {
        let (path, part) = take_apart(&named.key);
        Member { path, part, named }
    });
    let mut modules = Vec::new();
    for mut group in text::group_by(members, |member| member.path) {
        group.sort_by_key(|member| (member.part, !member.named.key.ends_with("weight")));
        let mut own = Vec::<Member<'_>>::new();
        let mut loners = Vec::new();
        for member in group {
            // A second tensor in one role, such as a scale beside a weight, stands alone.
            if own.last().is_some_and(|last| last.part == member.part) {
                loners.push(Member {
                    path: &member.named.key,
                    part: Part::Weight,
                    named: member.named,
                });
            } else {
                own.push(member);
            }
        }
        modules.push(Module::new(&own));
        modules.extend(loners.into_iter().map(|loner| Module::new(&[loner])));
    }
    modules
}

/// A key's module, and its part in that.
fn take_apart(key: &str) -> (&str, Part) {
    for &(part, endings) in ENDINGS {
        for ending in endings {
            match key.strip_suffix(ending) {
                // `in_proj_weight` is the weight of `in_proj`.
                Some(start) if ending.starts_with('_') => {
                    return (&key[..start.len() + "_proj".len()], part);
                }
                Some(path) => return (path, part),
                None if ending.strip_prefix('.') == Some(key) => return ("", part),
                None => {}
            }
        }
    }
    (key, Part::Weight)
}

pub fn without_unit_axes(shape: &[usize]) -> Dims {
    shape.iter().copied().filter(|&dim| dim != 1).collect()
}

fn signature(shape: &[usize], has_statistics: bool) -> u64 {
    let mut dims = Dims::from_slice(shape);
    if dims.len() == 2 {
        dims.sort_unstable();
    }
    foldhash::quality::FixedState::default().hash_one((dims, has_statistics))
}

impl Module {
    fn new(members: &[Member<'_>]) -> Self {
        let Member {
            path, named: main, ..
        } = members[0];
        let find = |part| members[1..].iter().find(|member| member.part == part);
        let mut name = main
            .meaning
            .as_deref()
            .map_or(path, |meaning| take_apart(meaning).0)
            .to_owned();
        // A lone `gamma` or `bias` says more than the path before it.
        if members.len() == 1 && main.key != path && !main.key.ends_with("weight") {
            name = Key(&name).child(Key(&main.key).leaf());
        }
        for (idiom, reading) in IDIOMS {
            if name.contains(idiom) {
                name = name.replace(idiom, reading);
            }
        }
        let mut leaves: Vec<_> = members
            .iter()
            .map(|member| Leaf {
                part: member.part,
                key: member.named.key.clone(),
            })
            .collect();
        // A bias without a weight may be the other side's bare parameter.
        if leaves[0].part == Part::Bias {
            leaves[0].part = Part::Weight;
        }
        let has_statistics = find(Part::Mean).is_some();
        Self {
            path: path.into(),
            name: Numbered::new(&name),
            unranked: None,
            shape: main.shape.clone(),
            bias_len: find(Part::Bias).map(|bias| bias.named.shape.iter().product()),
            may_be_transposed: main.may_be_transposed,
            has_statistics,
            signature: signature(&main.shape, has_statistics),
            leaves,
        }
    }

    /// From here on, it suits modules whose shapes differ from its own in axes of size 1 only.
    pub fn drop_unit_axes(&mut self) {
        self.shape = without_unit_axes(&self.shape);
        self.signature = signature(&self.shape, self.has_statistics);
        self.may_be_transposed = false;
    }

    pub fn family_key(&self) -> FamilyKey<'_> {
        FamilyKey {
            template: &self.name.template,
            unranked: self.unranked,
            rank: self.shape.len(),
            has_statistics: self.has_statistics,
        }
    }

    pub fn weight_key(&self) -> &str {
        &self.leaves[0].key
    }

    pub fn parent(&self) -> Key<'_> {
        Key(&self.path).parent()
    }

    pub fn last_name(&self) -> &str {
        Key(&self.path).leaf()
    }

    /// Its path, standing for `count` modules like it.
    pub fn family_name(&self, count: usize) -> String {
        match count {
            1 => self.path.clone(),
            _ => format!("{} and the {} like it", self.path, count - 1),
        }
    }

    /// Whether this source module can fill `target`, transposed if need be.
    pub fn suits(&self, target: &Self) -> bool {
        let biases_agree = self
            .bias_len
            .zip(target.bias_len)
            .is_none_or(|(own, other)| own == other);
        self.signature == target.signature
            && biases_agree
            && (self.shape == target.shape || target.may_be_transposed)
    }

    /// What becomes of each key if this module fills `target`. Keys that the target lacks go along.
    pub fn moves_to<'a>(&'a self, target: &'a Self) -> impl Iterator<Item = Move<'a>> {
        let is_bare_parameter = target.weight_key() == target.path;
        self.leaves.iter().filter_map(move |leaf| {
            let to = match target.leaves.iter().find(|other| other.part == leaf.part) {
                Some(twin) => twin.key.clone(),
                None if is_bare_parameter => return None,
                None => Key(&target.path)
                    .child(leaf.key[self.path.len()..].trim_start_matches(['.', '_'])),
            };
            Some(Move {
                from: &leaf.key,
                to,
            })
        })
    }
}

/// Modules from lines such as `a.weight 4x3`.
#[cfg(test)]
pub fn parse(lines: &[&str]) -> Vec<Module> {
    let named = |line: &&str| {
        let (key, shape) = line.split_once(' ').unwrap();
        let shape = shape.split('x').map(|dim| dim.parse().unwrap()).collect();
        Named {
            key: key.into(),
            shape,
            meaning: None,
            may_be_transposed: true,
        }
    };
    gather(&lines.iter().map(named).collect::<Vec<_>>())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn moves(source: &[&str], target: &[&str]) -> Vec<String> {
        let [sources, targets] = [source, target].map(parse);
        let moves = sources[0].moves_to(&targets[0]);
        moves
            .map(|Move { from, to }| format!("{from} {to}"))
            .collect()
    }

    #[test]
    fn keys_gather_by_module() {
        let modules = parse(&[
            "fc.bias 4",
            "fc.weight 4x3",
            "fc.scale 1",
            "attn.in_proj_weight 9x3",
        ]);
        let paths: Vec<_> = modules.iter().map(|module| &module.path).collect();
        assert_eq!(paths, ["fc", "fc.scale", "attn.in_proj"]);
        assert_eq!(modules[0].bias_len, Some(4));
    }

    #[test]
    fn each_key_takes_the_targets_spelling_or_goes_along() {
        assert_eq!(
            moves(&["a.weight 4", "a.bias 4"], &["b.gamma 4"]),
            ["a.weight b.gamma", "a.bias b.bias"]
        );
    }
}
