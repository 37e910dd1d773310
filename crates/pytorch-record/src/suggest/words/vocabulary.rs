//! The words that modules are named with, and what they mean.

use std::sync::LazyLock;

use foldhash::HashMap;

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

/// Meanings that follow from others. Sharing one is no further evidence, but they can contradict
/// each other.
pub const IMPLIED: [&str; 5] = [
    "self attention",
    "first half",
    "second half",
    "early norm",
    "late norm",
];

/// A module has at most one meaning of each set, and sharing none costs this much.
pub const EXCLUSIVE: &[(&[&str], f32)] = &[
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

static MEANINGS_BY_SPELLING: LazyLock<HashMap<&str, Vec<&str>>> = LazyLock::new(|| {
    let mut by_spelling = HashMap::<_, Vec<_>>::default();
    for (meaning, spellings) in MEANINGS {
        for spelling in spellings.split(' ') {
            by_spelling.entry(spelling).or_default().push(*meaning);
        }
    }
    by_spelling
});

pub fn meanings_of(word: &str) -> &'static [&'static str] {
    MEANINGS_BY_SPELLING.get(word).map_or(&[], Vec::as_slice)
}

pub fn is_generic(word: &str) -> bool {
    GENERIC_WORDS
        .split_whitespace()
        .any(|generic| generic == word)
}

/// Lower-case and singular: `LayerNorms_2` gives `layer` and `norm`.
pub fn words_in(name: &str) -> Vec<String> {
    let mut spaced = String::from(" ");
    let mut previous = ' ';
    for c in name.chars() {
        let ends_word = !c.is_alphabetic() || (c.is_uppercase() && previous.is_lowercase());
        if ends_word && !spaced.ends_with(' ') {
            spaced.push(' ');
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
    spaced
        .split_whitespace()
        .map(|word| singular(word).into())
        .collect()
}

fn singular(word: &str) -> &str {
    match word.strip_suffix('s') {
        Some(stem) if stem.len() > 2 && !stem.ends_with('s') && meanings_of(word).is_empty() => {
            stem
        }
        _ => word,
    }
}
