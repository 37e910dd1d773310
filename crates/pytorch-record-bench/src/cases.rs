//! What is timed, and by whom. `xtask/python/bench.py` writes the files.

use Loader::*;
use anyhow::{Context, Result};
use pytorch_record::DType;

use crate::models::Architecture::{self, *};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Loader {
    IntoBurn,
    IntoCandleTensors,
    IntoCandleModel,
    BurnStore,
    Candle,
    /// The faster of `torch.load` and `mmap=True` plus a copy.
    Torch,
    /// Plain parallel reads of the file's bytes into fresh memory.
    Floor,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Work {
    Load,
    /// After the file has been dropped from the page cache.
    LoadCold,
    LoadUnoptimised,
    /// Memory-mapped, with every page touched.
    Map,
    /// Keys and shapes only.
    List,
    Convert,
    /// A loaded model, to a file with this extension.
    Save(&'static str),
    /// A forward pass over this many tokens, after a load that is not timed.
    Forward(usize),
}

pub struct Case {
    pub name: &'static str,
    pub file: &'static str,
    pub architecture: Architecture,
    pub dtype: DType,
    pub work: Work,
    pub loaders: &'static [Loader],
}

pub const LOADERS: [Loader; 7] = [
    IntoBurn,
    IntoCandleTensors,
    IntoCandleModel,
    BurnStore,
    Candle,
    Torch,
    Floor,
];
/// burn-store neither casts nor reads shards.
const WITHOUT_BURN_STORE: &[Loader] = &[
    IntoBurn,
    IntoCandleTensors,
    IntoCandleModel,
    Candle,
    Torch,
    Floor,
];
/// Candle refuses the legacy format, and tensors that are neither row-major nor column-major.
const WITHOUT_CANDLE: &[Loader] = &[
    IntoBurn,
    IntoCandleTensors,
    IntoCandleModel,
    BurnStore,
    Torch,
    Floor,
];
const RUST_ONLY: &[Loader] = &[
    IntoBurn,
    IntoCandleTensors,
    IntoCandleModel,
    BurnStore,
    Candle,
];
const WITHOUT_MODEL: &[Loader] = &[IntoCandleTensors, Candle, Torch];

const LARGE: Architecture = Transformer {
    vocabulary: 35_200,
    width: 1024,
    layers: 16,
};
const SMALL: Architecture = Transformer {
    vocabulary: 30_522,
    width: 384,
    layers: 6,
};
const TINY: Architecture = Transformer {
    vocabulary: 1000,
    width: 64,
    layers: 4,
};

const fn case(
    name: &'static str,
    file: &'static str,
    architecture: Architecture,
    loaders: &'static [Loader],
) -> Case {
    Case {
        name,
        file,
        architecture,
        dtype: DType::F32,
        work: Work::Load,
        loaders,
    }
}

pub const CASES: &[Case] = &[
    case("f32 .pt", "large.pt", LARGE, &LOADERS),
    case("f32 safetensors", "large.safetensors", LARGE, &LOADERS),
    case("bf16 to f32", "large-bf16.pt", LARGE, WITHOUT_BURN_STORE),
    case("f16 to f32", "large-f16.pt", LARGE, WITHOUT_BURN_STORE),
    Case {
        dtype: DType::BF16,
        ..case("f32 to bf16", "large.pt", LARGE, WITHOUT_BURN_STORE)
    },
    Case {
        dtype: DType::F16,
        ..case("f32 to f16", "large.pt", LARGE, WITHOUT_BURN_STORE)
    },
    Case {
        dtype: DType::BF16,
        ..case("bf16 as it is", "large-bf16.pt", LARGE, &LOADERS)
    },
    Case {
        work: Work::LoadCold,
        ..case("cold cache", "large.pt", LARGE, &LOADERS)
    },
    case("legacy", "large-legacy.pt", LARGE, WITHOUT_CANDLE),
    case("4 shards", "shards", LARGE, WITHOUT_BURN_STORE),
    case("transposed", "large-transposed.pt", LARGE, &LOADERS),
    case(
        "channels-last",
        "channels-last.pt",
        Convolutions {
            channels: 512,
            layers: 50,
        },
        WITHOUT_CANDLE,
    ),
    case(
        "one tensor",
        "one.pt",
        OneTable {
            rows: 232_000,
            width: 1024,
        },
        &LOADERS,
    ),
    case("90 MB", "small.pt", SMALL, &LOADERS),
    case("1 MB", "tiny.pt", TINY, &LOADERS),
    case(
        "50,000 tensors",
        "many.pt",
        Norms {
            width: 64,
            layers: 25_000,
        },
        &[IntoBurn, IntoCandleTensors, IntoCandleModel, Torch],
    ),
    Case {
        work: Work::List,
        ..case("list 50,000", "many.pt", TINY, &[IntoCandleTensors, Candle])
    },
    Case {
        work: Work::Convert,
        ..case("convert", "large.pt", LARGE, WITHOUT_MODEL)
    },
    Case {
        work: Work::Save("pt"),
        ..case(
            "save .pt",
            "large.pt",
            LARGE,
            &[IntoBurn, IntoCandleModel, Torch],
        )
    },
    Case {
        work: Work::Save("safetensors"),
        ..case(
            "save safetensors",
            "large.pt",
            LARGE,
            &[IntoBurn, IntoCandleModel, Candle, Torch],
        )
    },
    Case {
        work: Work::Save("pt"),
        ..case(
            "save 90 MB .pt",
            "small.pt",
            SMALL,
            &[IntoBurn, IntoCandleModel, Torch],
        )
    },
    Case {
        work: Work::Map,
        ..case("mapped", "large.pt", LARGE, &[IntoBurn, Torch])
    },
    Case {
        work: Work::LoadUnoptimised,
        ..case("debug build", "small.pt", SMALL, RUST_ONLY)
    },
    Case {
        work: Work::LoadUnoptimised,
        ..case("debug, safetensors", "small.safetensors", SMALL, RUST_ONLY)
    },
    Case {
        work: Work::LoadUnoptimised,
        ..case(
            "debug, bf16 to f32",
            "small-bf16.pt",
            SMALL,
            &[IntoBurn, IntoCandleTensors, Candle],
        )
    },
    Case {
        work: Work::Forward(1),
        ..case(
            "forward, 1 token",
            "large.pt",
            LARGE,
            &[IntoBurn, BurnStore],
        )
    },
    Case {
        work: Work::Forward(64),
        ..case(
            "forward, 64 tokens",
            "large.pt",
            LARGE,
            &[IntoBurn, BurnStore],
        )
    },
    Case {
        work: Work::Forward(1),
        dtype: DType::BF16,
        ..case(
            "forward, bf16",
            "large-bf16.pt",
            LARGE,
            &[IntoBurn, BurnStore],
        )
    },
];

pub fn find(name: &str) -> Result<&'static Case> {
    CASES
        .iter()
        .find(|case| case.name == name)
        .context("no such case")
}

impl Loader {
    pub fn find(name: &str) -> Result<Self> {
        LOADERS
            .into_iter()
            .find(|loader| format!("{loader:?}") == name)
            .context("no such loader")
    }

    pub fn is_ours(self) -> bool {
        matches!(self, IntoBurn | IntoCandleTensors | IntoCandleModel)
    }

    pub fn label(self) -> &'static str {
        match self {
            IntoBurn => "load_into",
            IntoCandleTensors => "candle_tensors",
            IntoCandleModel => "candle_model",
            BurnStore => "burn-store",
            Candle => "Candle",
            Torch => "torch",
            Floor => "floor",
        }
    }
}
