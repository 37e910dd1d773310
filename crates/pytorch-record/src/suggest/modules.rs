//! Keys gathered into modules: a weight with its bias and statistics.

use std::hash::BuildHasher;

use foldhash::HashMap;

use crate::key::{Key, Numbered};
use crate::tensor::Dims;
use crate::text;

/// The ends of keys, by the part they play in their module.
const LEAVES: &[(Leaf, &[&str])] = &[
    (
        Leaf::Other,
        &[
            ".parametrizations.weight.original0",
            ".weight_g",
            ".num_batches_tracked",
        ],
    ),
    (
        Leaf::Direction,
        &[".parametrizations.weight.original1", ".weight_v"],
    ),
    (
        Leaf::Weight,
        &[
            ".weight",
            ".gamma",
            ".scale",
            ".kernel",
            ".alpha",
            "_proj_weight",
        ],
    ),
    (Leaf::Bias, &[".bias", ".beta", ".shift", "_proj_bias"]),
    (Leaf::Mean, &[".running_mean", ".moving_mean", ".mean"]),
    (
        Leaf::Variance,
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

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Leaf {
    Weight,
    /// Weight norm's, which has the weight's shape.
    Direction,
    Bias,
    Mean,
    Variance,
    Other,
}

pub struct Named {
    pub key: String,
    pub shape: Dims,
    /// The key by which to pair it, where its own misleads.
    pub meaning: Option<String>,
    pub is_linear: bool,
}

pub struct Module {
    pub path: String,
    /// What it is paired by: its path, or its meaning.
    pub name: Numbered,
    /// Of its main tensor.
    pub shape: Dims,
    pub bias_len: Option<usize>,
    pub is_linear: bool,
    /// Equal for modules of one rank that all have statistics or all lack them.
    pub kind: (usize, bool),
    /// Equal for modules of one kind and shape, transposed or not.
    pub signature: u64,
    /// The main tensor comes first. A bare parameter is its module's weight, under the module's own path.
    leaves: Vec<(Leaf, String)>,
}

fn take_apart(key: &str) -> (&str, Leaf) {
    let mut ends = LEAVES
        .iter()
        .flat_map(|(leaf, ends)| ends.iter().map(move |end| (*leaf, *end)));
    let found = ends.find_map(|(leaf, end)| {
        let path = key.strip_suffix(end).or((key == &end[1..]).then_some(""))?;
        Some((
            if end.starts_with('_') {
                key.get(..path.len() + "_proj".len())?
            } else {
                path
            },
            leaf,
        ))
    });
    found.unwrap_or((key, Leaf::Weight))
}

pub fn gather(keys: &[Named]) -> Vec<Module> {
    let mut modules = Vec::new();
    for mut group in text::group_by(
        keys.iter().map(|named| (take_apart(&named.key), named)),
        |((path, _), _)| *path,
    ) {
        group.sort_by_key(|((_, leaf), named)| (*leaf, !named.key.ends_with("weight")));
        let (path, mut previous) = (group[0].0.0, None);
        // A second tensor in one role, such as a scale beside a weight, stands alone.
        let (own, apart): (Vec<_>, Vec<_>) = group
            .into_iter()
            .map(|((_, leaf), named)| (leaf, named))
            .partition(|(leaf, _)| previous.replace(*leaf) != Some(*leaf) || *leaf == Leaf::Other);
        modules.push(Module::new(path, &own));
        modules.extend(
            apart
                .into_iter()
                .map(|(_, named)| Module::new(&named.key, &[(Leaf::Weight, named)])),
        );
    }
    modules
}

impl Module {
    fn new(path: &str, leaves: &[(Leaf, &Named)]) -> Self {
        let (main_leaf, main) = leaves[0];
        let find = |wanted| leaves.iter().skip(1).find(|(leaf, _)| *leaf == wanted);
        let kind = (main.shape.len(), find(Leaf::Mean).is_some());
        let mut dims = main.shape.clone();
        if dims.len() == 2 {
            dims.sort_unstable();
        }
        let mut name = main
            .meaning
            .as_deref()
            .map_or(path, |meaning| take_apart(meaning).0)
            .to_owned();
        // A lone `gamma` or `bias` says more than the path before it.
        if leaves.len() == 1 && main.key != path && !main.key.ends_with("weight") {
            name = Key(&name).child(Key(&main.key).leaf());
        }
        for (numbered, worded) in IDIOMS {
            if name.contains(numbered) {
                name = name.replace(numbered, worded);
            }
        }
        let mut leaves: Vec<_> = leaves
            .iter()
            .map(|(leaf, named)| (*leaf, named.key.clone()))
            .collect();
        leaves[0].0 = if main_leaf == Leaf::Bias {
            Leaf::Weight
        } else {
            main_leaf
        };
        Self {
            path: path.into(),
            name: Numbered::new(&name),
            shape: main.shape.clone(),
            bias_len: find(Leaf::Bias).map(|(_, bias)| bias.shape.iter().product()),
            is_linear: main.is_linear,
            kind,
            signature: foldhash::quality::FixedState::default().hash_one((dims, kind)),
            leaves,
        }
    }

    pub fn weight_key(&self) -> &str {
        &self.leaves[0].1
    }

    pub fn last_name(&self) -> &str {
        Key(&self.path).leaf()
    }

    pub fn is_square(&self) -> bool {
        matches!(self.shape[..], [rows, columns] if rows == columns)
    }

    /// Its path, standing for `count` modules like it.
    pub fn family_name(&self, count: usize) -> String {
        if count == 1 {
            self.path.clone()
        } else {
            format!("{} and the {} like it", self.path, count - 1)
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
            && (self.shape == target.shape || target.is_linear)
    }

    /// Each key, and what it becomes if this module fills `target`. Keys that the target lacks go along.
    pub fn moves_to<'a>(&'a self, target: &'a Self) -> impl Iterator<Item = (&'a str, String)> {
        self.leaves.iter().filter_map(move |(leaf, key)| {
            let twin = target
                .leaves
                .iter()
                .find(|(other, _)| other == leaf && *leaf != Leaf::Other)
                .map(|(_, key)| key.clone());
            let along =
                || Key(&target.path).child(key[self.path.len()..].trim_start_matches(['.', '_']));
            Some((
                key.as_str(),
                twin.or_else(|| (target.weight_key() != target.path).then(along))?,
            ))
        })
    }
}

/// Burn numbers a transformer layer's norms by their order after the sublayers, so a pre-norm layer's numbers mislead. A
/// model says which it is; a saved one does not, and then only the source's names can.
pub fn read_burn_norms(sources: &[Module], targets: &mut [Module]) {
    let mentions = |words: &[&str]| {
        let in_block =
            |module: &&Module| module.shape.len() == 1 && !module.name.numbers.is_empty();
        sources
            .iter()
            .filter(in_block)
            .filter_map(|module| module.name.template.rsplit(Numbered::HOLE).next())
            .any(|local| words.iter().any(|word| local.contains(word)))
    };
    if sources.iter().any(|module| module.path.contains("pwff.")) {
        return targets
            .iter_mut()
            .filter(|module| module.last_name().starts_with("norm_"))
            .for_each(|module| module.name = Numbered::new(&module.path));
    }
    let layers = targets
        .iter()
        .filter_map(|module| module.path.strip_suffix("pwff.linear_inner"));
    let mut norms: HashMap<String, usize> = layers.map(|layer| (layer.to_owned(), 2)).collect();
    targets
        .iter()
        .filter_map(|module| module.path.strip_suffix("norm_3"))
        .for_each(|layer| {
            norms
                .get_mut(layer)
                .into_iter()
                .for_each(|count| *count = 3)
        });
    let (is_pre_norm, is_post_norm) = (
        mentions(&["input_", "before", "pre_"]),
        mentions(&["output"]),
    );
    for module in targets
        .iter_mut()
        .filter(|module| module.name.template.ends_with("norm_\0"))
    {
        let Some((layer, count)) = module
            .path
            .rsplit_once("norm_")
            .and_then(|(layer, _)| norms.get_key_value(layer))
        else {
            continue;
        };
        let number = module.name.numbers[module.name.numbers.len() - 1] as usize;
        module.name = Numbered::new(&match (is_pre_norm, is_post_norm) {
            (true, false) => format!("{layer}norm{}", number % count + 1),
            (false, true) => continue,
            _ => format!("{layer}norm_{}", "x".repeat(number.min(3))),
        });
    }
}
