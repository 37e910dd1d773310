//! The `use` lines that a generated file needs.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use regex::Regex;

use crate::code::list;

/// Each path, with the names that come from it. One that ends in `::` is a module.
const SOURCES: [(&str, &str); 8] = [
    ("burn::module", "Param ParamId"),
    (
        "burn::nn::conv",
        "Conv1d Conv2d Conv3d ConvTranspose1d ConvTranspose2d ConvTranspose3d",
    ),
    (
        "burn::nn",
        "BatchNorm Dropout Embedding GroupNorm Initializer LayerNorm Linear PaddingConfig1d PaddingConfig2d PaddingConfig3d RmsNorm",
    ),
    (
        "burn::tensor::ops",
        "AttentionModuleOptions AvgPoolOptions ConvOptions ConvTransposeOptions GridSampleOptions GridSamplePaddingMode InterpolateMode MaxPoolOptions UnfoldOptions",
    ),
    (
        "burn::tensor",
        "IndexingUpdateOp Slice activation:: module::",
    ),
    ("burn::tensor::kind", "Basic Numeric Ordered"),
    ("pytorch_record", "Scope"),
    ("crate", "ops:: sizes::"),
];

/// `elsewhere` are the structs of the model's other files.
pub fn for_model<'a>(text: &str, elsewhere: impl Iterator<Item = &'a str>) -> String {
    let [outside @ .., inside] = SOURCES;
    format!(
        "use burn::prelude::*;\n{}\n{}",
        lines(text, &outside),
        lines(
            text,
            &[("super", &elsewhere.collect::<Vec<_>>().join(" ")), inside]
        )
    )
}

pub fn for_helpers(text: &str) -> String {
    let of_tensors: Vec<_> = SOURCES
        .into_iter()
        .filter(|(path, _)| path.starts_with("burn::tensor"))
        .collect();
    format!("use burn::prelude::*;\n{}", lines(text, &of_tensors))
}

fn lines(text: &str, sources: &[(&str, &str)]) -> String {
    static WORD: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"//.*|"(?:[^"\\]|\\.)*"|(\w+(?:::)?)(?:\w|::)*"#).expect("a valid pattern")
    });
    let words: BTreeSet<_> = WORD
        .captures_iter(text)
        .filter_map(|found| Some(found.get(1)?.as_str()))
        .collect();
    let line = |path: &str, names: Vec<&str>| {
        let with_configs = names
            .iter()
            .flat_map(|name| [(*name).to_owned(), format!("{name}Config")]);
        let is_used = |name: &String| {
            words.contains(name.as_str()) || words.contains(format!("{name}::").as_str())
        };
        let used: Vec<_> = with_configs
            .filter(is_used)
            .map(|name| name.trim_end_matches(':').to_owned())
            .collect();
        if used.is_empty() {
            String::new()
        } else {
            format!("use {path}::{{{}}};\n", list(used))
        }
    };
    sources
        .iter()
        .map(|(path, names)| line(path, names.split_whitespace().collect()))
        .collect()
}
