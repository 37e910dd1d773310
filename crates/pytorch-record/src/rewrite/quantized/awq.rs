//! AWQ's `gemm` layout: `qweight` is `[in, out]` with words along `out`, the even outputs first.

use serde::Deserialize;

use super::Format;
use super::gptq::CODES;
use super::layer::{Layer, as_matrix, not_implemented};
use crate::error::Result;
use crate::tensor::Tensor;
use crate::tensor::decoding::{Decoding, Direction, Fields, Packing, Zeros};

pub const FORMAT: Format = Format {
    name: "AWQ",
    claims: |entry, model| {
        Some(format!(
            "{}weight",
            entry
                .key
                .strip_suffix(CODES)
                .filter(|_| model.method() == Some("awq"))?
        ))
    },
    decode,
};

#[derive(Deserialize)]
struct Settings {
    #[serde(alias = "w_bit")]
    bits: Option<usize>,
    /// -1 stands for a whole row.
    #[serde(alias = "q_group_size")]
    group_size: i64,
    zero_point: Option<bool>,
    version: Option<String>,
    format: Option<String>,
    backend: Option<String>,
}

fn decode(layer: &mut Layer<'_>) -> Result<Option<Tensor>> {
    let settings: Settings = layer.model.config()?.settings()?;
    let version = settings
        .version
        .or(settings.format)
        .map_or("gemm".into(), |version| version.to_lowercase());
    match (&*version, settings.bits.unwrap_or(4), settings.zero_point) {
        _ if settings.backend.as_deref() == Some("llm-awq") => {
            return Err(not_implemented("AWQ from llm-awq"));
        }
        ("gemm", 4, None | Some(true)) => {}
        ("gemm", 4, _) => return Err(not_implemented("AWQ without zero points")),
        ("gemm", bits, _) => return Err(not_implemented(format_args!("AWQ with {bits} bits"))),
        (other, ..) => return Err(not_implemented(format_args!("AWQ in the version {other}"))),
    }
    let (scales, zeros) = (layer.part(CODES, "scales")?, layer.part(CODES, "qzeros")?);
    let ([inputs, _], [groups, outputs]) = (as_matrix(&layer.codes.tensor)?, as_matrix(scales)?);
    let unpack = |words: &Tensor, columns| {
        Packing {
            words: words.transpose(),
            bits: 4,
            direction: Direction::DownColumns(Fields::EvensFirst),
        }
        .unpacked([outputs, columns])
    };
    let group_size = usize::try_from(settings.group_size).unwrap_or(inputs);
    let decoding = Decoding::new(
        unpack(&layer.codes.tensor, inputs)?,
        [1, group_size],
        scales.transpose(),
    );
    Decoding {
        zeros: Zeros::ByBlock(unpack(zeros, groups)?),
        ..decoding
    }
    .dense()
    .map(Some)
}
