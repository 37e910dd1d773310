//! The field's vocabulary: what the words in a module's name mean, and how alike two names are.

use crate::key::{Key, Numbered};
use std::sync::LazyLock;

use foldhash::HashMap;

/// A word that says which part a module plays.
const ROLE: f32 = 3.0;
const ORDINARY: f32 = 2.0;
const ABBREVIATION: f32 = 1.5;
const GENERIC: f32 = 0.4;
/// Generic words together never settle a doubt.
const MOST_GENERIC: f32 = 0.8;

/// Each meaning with its spellings. A spelling may have several meanings.
const MEANINGS: &[(&str, &str)] = &[
    ("query", "q wq query queries qproj"),
    ("key", "k wk key kproj"),
    ("value", "v wv val value vproj"),
    ("qkv", "qkv wqkv"),
    ("kv", "kv wkv"),
    ("out", "o wo out output outproj oproj"),
    ("in", "in input"),
    ("gate", "gate gating"),
    ("up", "up inner intermediate wi"),
    ("down", "down outer"),
    (
        "attention",
        "attn att attention mha sa mhsa msa selfattn selfattention crossattn crossattention xattn",
    ),
    ("cross", "cross crossattn crossattention xattn"),
    ("ffn", "ffn ff ffw mlp pwff feedforward intermediate"),
    (
        "norm",
        "norm ln bn gn layernorm layrnorm rmsnorm batchnorm groupnorm instancenorm normalization normalize rms",
    ),
    ("embedding", "embed emb embd embedding embedder wte wpe"),
    ("token", "token tok word wte vocab shared"),
    ("position", "pos position positional wpe"),
    ("type", "type segment seg"),
    (
        "head",
        "head lm classifier logit score unembed prediction predictor",
    ),
    ("class", "cls class"),
    ("mask", "mask"),
    ("pad", "pad padding"),
    ("actor", "actor policy pi"),
    ("critic", "critic vf"),
    ("pooler", "pool pooler pooling"),
    ("conv", "conv convolution dwconv pwconv"),
    ("depthwise", "dw dwconv depthwise"),
    ("pointwise", "pw pwconv pointwise"),
    ("shortcut", "shortcut skip residual downsample identity"),
    (
        "downsample",
        "downsample downsampler downsampling reduction",
    ),
    ("upsample", "upsample upsampler upsampling"),
    ("encoder", "encoder enc"),
    ("decoder", "decoder dec"),
    ("text", "text txt language context"),
    ("vision", "vision visual image img"),
    ("audio", "audio speech"),
    ("time", "time timestep temb"),
    ("middle", "mid middle bottleneck"),
    ("relative", "rel relative"),
    ("scale", "scale gamma ls lambda layerscale"),
    ("pre", "pre before"),
    ("post", "post after"),
    ("final", "final last f"),
];

const GENERIC_WORDS: &str = "model module net network backbone transformer layer block h resblock stage body feature proj projection \
                             linear lin dense fc to c w self orig mod base main";

/// Meanings that follow from others. Sharing one is no further evidence, but they can contradict each other.
const IMPLIED: [&str; 5] = [
    "self attention",
    "first half",
    "second half",
    "early norm",
    "late norm",
];

/// A module has at most one meaning of each set, and sharing none costs this much.
const EXCLUSIVE: &[(&[&str], f32)] = &[
    (&["query", "key", "value", "qkv", "out"], 9.0),
    (&["gate", "up", "gated up", "down"], 6.0),
    (&["token", "position", "type"], 6.0),
    (&["pooler", "head"], 4.0),
    (&["class", "mask", "pad"], 6.0),
    (&["early norm", "late norm"], 3.5),
    (&["first half", "second half"], 4.0),
    (&["text", "vision", "audio"], 4.0),
    (&["descending", "middle", "ascending"], 4.0),
    (&["attention", "ffn"], 2.0),
    (&["self attention", "cross"], 2.0),
];

/// Phrases, and what to read instead.
const PHRASES: &[(&str, &str)] = &[
    ("query key value", "qkv"),
    ("in proj", "qkv in"),
    ("c attn", "qkv"),
    ("c fc", "up"),
    ("h to h", "ffn"),
    ("feed forward", "ffn"),
    ("dense relu dense", "ffn"),
    ("enc dec attention", "cross attn"),
    ("encoder attn", "cross attn"),
    ("encoder attention", "cross attn"),
    ("src attn", "cross attn"),
    ("multihead attn", "cross attn"),
    ("multi head", ""),
    ("layer norm", "norm"),
    ("batch norm", "norm"),
    ("group norm", "norm"),
    ("token type", "type"),
    ("macaron", "first"),
    ("cls token", "cls"),
    ("class token", "cls"),
];

static VOCABULARY: LazyLock<HashMap<&str, Vec<&str>>> = LazyLock::new(|| {
    let mut vocabulary = HashMap::<_, Vec<_>>::default();
    for (meaning, spellings) in MEANINGS {
        spellings
            .split(' ')
            .for_each(|spelling| vocabulary.entry(spelling).or_default().push(*meaning));
    }
    vocabulary
});

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Role {
    Query,
    Key,
    Value,
    Gate,
    Up,
}

/// Where a name puts its module among its peers.
#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Nth(usize),
    Last,
}

/// What a module's name says.
#[derive(Clone, Default)]
pub struct Words {
    meanings: Vec<&'static str>,
    /// The meanings after the last index, which describe the module rather than the block around it.
    local: Vec<&'static str>,
    has_unknown_local_word: bool,
    pub ordinary: Vec<String>,
    generic: Vec<String>,
    pub place: Option<Place>,
    /// How many of the name's numbers come before the word that gives its place.
    pub numbers_before_place: usize,
}

/// Lower-case words: `LayerNorm_2` gives `layer norm`.
fn tokens(name: &str) -> Vec<String> {
    let mut spaced = String::from(" ");
    let mut previous = ' ';
    for c in name.chars() {
        if !c.is_alphabetic() || c.is_uppercase() && previous.is_lowercase() {
            spaced.extend((!spaced.ends_with(' ')).then_some(' '));
        }
        spaced.extend(c.to_lowercase().filter(|c| c.is_alphabetic()));
        previous = c;
    }
    spaced.push(' ');
    for (phrase, reading) in PHRASES {
        if spaced.contains(phrase) {
            spaced = spaced.replace(&format!(" {phrase} "), &format!(" {reading} "));
        }
    }
    let singular = |word: &str| {
        word.strip_suffix('s')
            .filter(|stem| stem.len() > 2 && !stem.ends_with('s') && !VOCABULARY.contains_key(word))
            .unwrap_or(word)
            .into()
    };
    spaced.split_whitespace().map(singular).collect()
}

/// The role in the last segment of a module's path.
pub fn role(path: &str) -> Option<Role> {
    let words = Words::new(Key(path).leaf());
    let roles = [
        ("query", Role::Query),
        ("key", Role::Key),
        ("value", Role::Value),
        ("gate", Role::Gate),
        ("up", Role::Up),
    ];
    let mut found = roles.into_iter().filter(|(meaning, _)| words.has(meaning));
    found
        .next()
        .filter(|_| found.next().is_none())
        .map(|(_, role)| role)
}

/// The parts that the last segment of a path says are fused, in their order.
pub fn fused_roles(path: &str) -> &'static [Role] {
    match Words::new(Key(path).leaf()) {
        words if words.has("qkv") => &[Role::Query, Role::Key, Role::Value],
        words if words.has("kv") => &[Role::Key, Role::Value],
        words if words.has("gate") && words.has("up") => {
            match path.rfind("gate") < path.rfind("up") {
                true => &[Role::Gate, Role::Up],
                false => &[Role::Up, Role::Gate],
            }
        }
        _ => &[],
    }
}

pub fn is_head(path: &str) -> bool {
    let words = Words::new(path);
    words.has("head") || words.has("out") || words.has("decoder") && !path.contains('.')
}

pub fn is_token_embedding(path: &str) -> bool {
    let words = Words::new(path);
    (words.has("token") || words.has("embedding")) && !words.has("position") && !words.has("type")
}

impl Words {
    pub fn new(path: &str) -> Self {
        Self::of_module(path, true)
    }

    /// Only in the last name of a matrix do `up` and `down` mean the layers of a feed-forward. Elsewhere they mean the
    /// halves of a U-Net, as `in` and `out` do before the first index.
    pub fn of_module(path: &str, is_matrix: bool) -> Self {
        let template = Numbered::new(path).template;
        let segments: Vec<_> = template.split('.').collect();
        let is_index = |segment: &&str| segment.chars().eq([Numbered::HOLE]);
        // An index at the end, as in `to_out.0`, picks from a Sequential and starts no block.
        let named = segments.len()
            - segments
                .iter()
                .rev()
                .take_while(|segment| is_index(segment))
                .count();
        let first_local = segments[..named].iter().rposition(is_index).unwrap_or(0);
        let first_in_block = segments[..named].iter().position(is_index).unwrap_or(0);
        let (mut words, mut places) = (Self::default(), Vec::new());
        for (number, segment) in segments.iter().enumerate() {
            let is_last = number + 1 >= named;
            let tokens = tokens(segment);
            // `image_to_token` and `token_to_image` have the same words.
            words.ordinary.extend(
                tokens
                    .array_windows()
                    .filter(|[_, word, _]| word == "to")
                    .map(|phrase| phrase.join(" ")),
            );
            for token in tokens {
                let names_a_half = (token == "up" || token == "down") && !(is_matrix && is_last)
                    || number < first_in_block;
                let read = |&meaning: &&'static str| match meaning {
                    "in" | "down" if names_a_half => "descending",
                    "out" | "up" if names_a_half => "ascending",
                    _ => meaning,
                };
                let meanings: Vec<_> = VOCABULARY
                    .get(&*token)
                    .into_iter()
                    .flatten()
                    .map(read)
                    .collect();
                if number >= first_local {
                    words.local.extend(&meanings);
                    if let Some(place) = place(&token, &meanings) {
                        places.push(place);
                        words.numbers_before_place =
                            segments[..number].concat().matches(Numbered::HOLE).count();
                    }
                }
                if GENERIC_WORDS.split_whitespace().any(|word| word == token) {
                    words.generic.push(token);
                } else if meanings.is_empty() {
                    words.has_unknown_local_word |= if first_local > 0 {
                        number >= first_local
                    } else {
                        is_last
                    };
                    words.ordinary.push(token);
                }
                words.meanings.extend(meanings);
            }
        }
        places.dedup();
        words.place = if let [place] = places[..] {
            Some(place)
        } else {
            None
        };
        if words.has("ffn") && !words.has("norm") {
            words.replace("out", "down");
            words.replace("in", "up");
        }
        let time = words.norm_time().filter(|_| words.is_block_norm());
        let implied = [
            words.has("attention") && !words.has("cross"),
            words.has("encoder") || words.has("descending"),
            words.has("decoder") || words.has("ascending"),
            matches!(time, Some(0..=10)),
            matches!(time, Some(29..)),
        ];
        words.meanings.extend(
            IMPLIED
                .into_iter()
                .zip(implied)
                .filter_map(|(meaning, holds)| holds.then_some(meaning)),
        );
        words.meanings.sort_unstable();
        words.meanings.dedup();
        for list in [&mut words.ordinary, &mut words.generic] {
            list.sort_unstable();
            list.dedup();
        }
        words
    }

    pub fn has(&self, meaning: &str) -> bool {
        self.meanings.contains(&meaning)
    }

    pub fn replace(&mut self, meaning: &str, other: &'static str) {
        self.meanings
            .iter_mut()
            .filter(|own| **own == meaning)
            .for_each(|own| *own = other);
    }

    /// Says which of two sublayers a norm serves, whatever its name suggested.
    pub fn set_sublayer(&mut self, is_attention: bool) {
        self.meanings.retain(|meaning| {
            !(["attention", "self attention", "ffn"].contains(meaning)
                || is_attention && *meaning == "out")
        });
        self.meanings.extend(if is_attention {
            &["attention", "self attention"][..]
        } else {
            &["ffn"]
        });
        self.place = None;
    }

    pub fn is_block_norm(&self) -> bool {
        self.local.contains(&"norm")
            && !["query", "key", "value"]
                .iter()
                .any(|role| self.local.contains(role))
    }

    /// When a norm runs within its block, by its name. Attention is at 10, cross-attention at 20, the feed-forward at 30.
    pub fn norm_time(&self) -> Option<u8> {
        let has = |meaning: &str| self.local.contains(&meaning);
        let sublayer = [("cross", 20), ("ffn", 30), ("attention", 10)]
            .into_iter()
            .find(|(meaning, _)| has(meaning));
        Some(match (sublayer, has("pre") || has("in"), has("post")) {
            (Some((_, time)), before, after) => time - u8::from(before) + u8::from(after),
            // An unknown word may be the name of a sublayer.
            _ if self.has_unknown_local_word => return None,
            (None, true, _) => 0,
            (None, _, true) => 12,
            _ if has("final") || has("out") => 40,
            _ => return None,
        })
    }

    /// The evidence that two names stand for one module: what they share, and what contradicts it. Words that only one
    /// has count for nothing, or the shortest name would win every doubt.
    pub fn likeness(&self, other: &Self) -> f32 {
        let shared = |own: &[String], others: &[String]| {
            own.iter().filter(|word| others.contains(word)).count() as f32
        };
        let abbreviates = |a: &String, b: &String| {
            a != b
                && a.len().min(b.len()) >= 3
                && (a.starts_with(b.as_str()) || b.starts_with(a.as_str()))
        };
        let abbreviated = self.ordinary.iter().filter(|word| {
            !other.ordinary.contains(word)
                && other.ordinary.iter().any(|long| abbreviates(word, long))
        });
        let contradicts = |(set, _): &&(&[&str], f32)| {
            let (own, others) = (
                set.iter().any(|meaning| self.has(meaning)),
                set.iter().any(|meaning| other.has(meaning)),
            );
            own && others
                && !set
                    .iter()
                    .any(|meaning| self.has(meaning) && other.has(meaning))
        };
        ROLE * self
            .meanings
            .iter()
            .filter(|meaning| !IMPLIED.contains(meaning) && other.has(meaning))
            .count() as f32
            + ORDINARY * shared(&self.ordinary, &other.ordinary)
            + ABBREVIATION * abbreviated.count() as f32
            + (GENERIC * shared(&self.generic, &other.generic)).min(MOST_GENERIC)
            - EXCLUSIVE
                .iter()
                .filter(contradicts)
                .map(|(_, cost)| cost)
                .sum::<f32>()
    }
}

fn place(token: &str, meanings: &[&str]) -> Option<Place> {
    let has = |wanted: &[&str]| meanings.iter().any(|meaning| wanted.contains(meaning));
    match token {
        "first" | "a" | "stem" => Some(Place::Nth(0)),
        "second" | "b" => Some(Place::Nth(1)),
        "third" => Some(Place::Nth(2)),
        _ if has(&["in", "pre", "up"]) => Some(Place::Nth(0)),
        _ => has(&["out", "post", "down", "final", "head"]).then_some(Place::Last),
    }
}
