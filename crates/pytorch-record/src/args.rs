//! What to load, and how.

use std::fmt;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::format::Location;
use crate::read::stream::Progress;
use crate::report::page::Output;
use crate::rewrite::{Action, Pairing, Rule};
use crate::tensor::DType;

/// A source, and the rules that turn its keys and tensors into the model's.
///
/// Patterns are [regexes](regex::Regex) that may match anywhere in a key, and new keys are made by
/// [`replace_all`](regex::Regex::replace_all). Rules apply in the order of the calls, each to the result of the last.
/// Dimensions count from the end if negative. No builder panics: a bad rule is an error from
/// [`PyTorchFileRecorder::load`](crate::PyTorchFileRecorder::load).
#[derive(Clone)]
#[must_use]
pub struct LoadArgs {
    pub(crate) location: Location,
    pub(crate) top_level_key: Option<String>,
    pub(crate) rules: Vec<RuleSource>,
    pub(crate) adapter: Option<Location>,
    pub(crate) adapter_renames: Vec<Rule>,
    pub(crate) float_dtype: Option<DType>,
    pub(crate) keeps_fp8: bool,
    pub(crate) debug: Option<Output>,
    pub(crate) progress: Option<Progress>,
}

#[derive(Debug, Clone)]
pub(crate) enum RuleSource {
    Rule(Rule),
    File(PathBuf),
}

/// Sources and options.
impl LoadArgs {
    /// A file, a shard index or a folder; or, with the `hub` feature, `hf://org/name[@revision][/file]`.
    pub fn new(source: impl AsRef<Path>) -> Self {
        Self::at(Location::Path(source.as_ref().into()))
    }

    /// A checkpoint in memory, such as a `Vec<u8>` or what `include_bytes!` gives.
    pub fn from_bytes(bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        Self::at(Location::Bytes(Arc::new(bytes)))
    }

    fn at(location: Location) -> Self {
        Self {
            location,
            top_level_key: None,
            rules: Vec::new(),
            adapter: None,
            adapter_renames: Vec::new(),
            float_dtype: None,
            keeps_fp8: false,
            debug: None,
            progress: None,
        }
    }

    /// Keeps one branch of a nested checkpoint, such as `state.ema`, and drops that prefix before any rule applies.
    pub fn with_top_level_key(self, key: impl Into<String>) -> Self {
        Self {
            top_level_key: Some(key.into()),
            ..self
        }
    }

    /// Adds the rules of a TOML rules file, here in the order.
    pub fn with_rules_file(mut self, path: impl AsRef<Path>) -> Self {
        self.rules.push(RuleSource::File(path.as_ref().into()));
        self
    }

    /// Merges a PEFT LoRA adapter into the weights before any rule applies. `adapter` is a source as for
    /// [`new`](Self::new), with its `adapter_config.json` beside it.
    pub fn with_lora(self, adapter: impl AsRef<Path>) -> Self {
        Self {
            adapter: Some(Location::Path(adapter.as_ref().into())),
            ..self
        }
    }

    /// Renames the adapter's keys before the merge, where it names its modules otherwise than the
    /// base's file does. The keys are seen without PEFT's `base_model.model.`.
    pub fn with_lora_key_remap(
        mut self,
        pattern: impl Into<String>,
        replacement: impl Into<String>,
    ) -> Self {
        self.adapter_renames
            .push(Rule::rename(pattern, replacement));
        self
    }

    /// Casts floats to `dtype` in a Burn model, rather than to the device's float type, and in a saved file.
    pub fn with_float_dtype(self, dtype: DType) -> Self {
        Self {
            float_dtype: Some(dtype),
            ..self
        }
    }

    /// Leaves FP8 weights and their scales as the separate tensors that the file holds. Casting such weights is then an
    /// error.
    pub fn with_fp8_as_stored(self) -> Self {
        Self {
            keeps_fp8: true,
            ..self
        }
    }

    /// Prints what becomes of every tensor to stderr. Setting `PYTORCH_RECORD_DEBUG=1` does the same, and `=2` adds a
    /// summary of each tensor's values.
    pub fn with_debug_print(self) -> Self {
        self.with_debug_print_to(Output::stderr())
    }

    /// Sends the debug print to `output`.
    pub fn with_debug_print_to(self, output: Output) -> Self {
        Self {
            debug: Some(output),
            ..self
        }
    }

    /// Reports the work done and the total while saving, comparing or summarizing. Returning `Break` ends that work with
    /// [`ErrorKind::Interrupted`](crate::ErrorKind::Interrupted).
    pub fn with_progress(
        self,
        report: impl Fn(u64, u64) -> ControlFlow<()> + Send + Sync + 'static,
    ) -> Self {
        Self {
            progress: Some(Arc::new(report)),
            ..self
        }
    }
}

/// Rules.
impl LoadArgs {
    /// Renames the keys that match.
    pub fn with_key_remap(
        self,
        pattern: impl Into<String>,
        replacement: impl Into<String>,
    ) -> Self {
        self.with(
            pattern,
            Action::Rename {
                to: replacement.into(),
                repeat: false,
            },
        )
    }

    /// Renames again and again until no key changes. It is an error if that never happens.
    pub fn with_repeated_key_remap(
        self,
        pattern: impl Into<String>,
        replacement: impl Into<String>,
    ) -> Self {
        self.with(
            pattern,
            Action::Rename {
                to: replacement.into(),
                repeat: true,
            },
        )
    }

    /// Removes the tensors that match.
    pub fn with_drop(self, pattern: impl Into<String>) -> Self {
        self.with(pattern, Action::Drop)
    }

    /// Splits each match into equal parts along `dim`, one for each replacement in `into`.
    pub fn with_split(
        self,
        pattern: impl Into<String>,
        into: impl IntoIterator<Item: Into<String>>,
        dim: isize,
    ) -> Self {
        self.with(
            pattern,
            Action::Split {
                into: strings(into),
                dim,
                sizes: None,
            },
        )
    }

    /// Splits each match into parts of the given sizes.
    pub fn with_split_sizes(
        self,
        pattern: impl Into<String>,
        into: impl IntoIterator<Item: Into<String>>,
        dim: isize,
        sizes: impl IntoIterator<Item = usize>,
    ) -> Self {
        self.with(
            pattern,
            Action::Split {
                into: strings(into),
                dim,
                sizes: Some(sizes.into_iter().collect()),
            },
        )
    }

    /// Joins the tensors that `replacement` gives one key, one for each pattern and in their order, along `dim`.
    pub fn with_concat(
        self,
        patterns: impl IntoIterator<Item: Into<String>>,
        replacement: impl Into<String>,
        dim: isize,
    ) -> Self {
        let mut patterns = strings(patterns).into_iter();
        self.with(
            patterns.next().unwrap_or_default(),
            Action::Concat {
                others: patterns.collect(),
                to: replacement.into(),
                dim,
            },
        )
    }

    /// Stacks the tensors that `replacement` gives one key along a new dimension `dim`. The one group of the pattern that
    /// the replacement leaves out holds each tensor's index, as in `(r"experts\.(\d+)\.", "experts.", 0)`.
    pub fn with_stack(
        self,
        pattern: impl Into<String>,
        replacement: impl Into<String>,
        dim: isize,
    ) -> Self {
        self.with(
            pattern,
            Action::Stack {
                to: replacement.into(),
                dim,
            },
        )
    }

    /// Transposes the matrices that match, and leaves vectors alone. Use it for Linear weights that a file holds as
    /// `[in, out]`, as GPT-2's do; PyTorch's usual `[out, in]` needs no rule.
    pub fn with_transpose(self, pattern: impl Into<String>) -> Self {
        self.with(pattern, Action::Transpose)
    }

    /// States that the square Linear weights that match are `[out, in]`, although others beside them are transposed.
    pub fn with_keep_layout(self, pattern: impl Into<String>) -> Self {
        self.with(pattern, Action::KeepLayout)
    }

    /// Reorders dimensions, as `torch.permute` does.
    pub fn with_permute(
        self,
        pattern: impl Into<String>,
        dims: impl IntoIterator<Item = isize>,
    ) -> Self {
        self.with(
            pattern,
            Action::Permute {
                dims: dims.into_iter().collect(),
            },
        )
    }

    /// Reshapes, as `torch.reshape` does. One dimension may be `-1`.
    pub fn with_reshape(
        self,
        pattern: impl Into<String>,
        shape: impl IntoIterator<Item = isize>,
    ) -> Self {
        self.with(
            pattern,
            Action::Reshape {
                shape: shape.into_iter().collect(),
            },
        )
    }

    /// Gives each match a second key. If the file has a tensor of that key too, their values must be equal.
    pub fn with_tie(self, pattern: impl Into<String>, replacement: impl Into<String>) -> Self {
        self.with(
            pattern,
            Action::Tie {
                to: replacement.into(),
            },
        )
    }

    /// Reorders the rows of query and key projections from Hugging Face's half-split rotary pairs to the interleaved
    /// pairs of Burn's `RotaryEncoding`. Match their biases and per-head norms too.
    pub fn with_rotary_to_interleaved(self, pattern: impl Into<String>, head_dim: usize) -> Self {
        self.with(
            pattern,
            Action::Rotary {
                to: Pairing::Interleaved,
                head_dim,
                rotary_dim: None,
            },
        )
    }

    /// The same for a model that rotates only the first `rotary_dim` features of each head.
    pub fn with_partial_rotary_to_interleaved(
        self,
        pattern: impl Into<String>,
        head_dim: usize,
        rotary_dim: usize,
    ) -> Self {
        self.with(
            pattern,
            Action::Rotary {
                to: Pairing::Interleaved,
                head_dim,
                rotary_dim: Some(rotary_dim),
            },
        )
    }

    /// The inverse of [`with_rotary_to_interleaved`](Self::with_rotary_to_interleaved).
    pub fn with_rotary_to_half_split(self, pattern: impl Into<String>, head_dim: usize) -> Self {
        self.with(
            pattern,
            Action::Rotary {
                to: Pairing::HalfSplit,
                head_dim,
                rotary_dim: None,
            },
        )
    }

    /// States that the file's rotary pairs are already those of the model, as in Meta's Llama files for Burn.
    pub fn with_rotary_as_stored(self) -> Self {
        self.with("", Action::RotaryAsStored)
    }

    /// Casts the matches to `dtype`, which they then keep whatever the float type of the load.
    pub fn with_cast(self, pattern: impl Into<String>, dtype: DType) -> Self {
        self.with(pattern, Action::Cast { dtype })
    }

    /// Keeps slice `rank` of `world_size` along `dim`, as `torch.chunk` cuts it, and reads only its bytes where the layout
    /// allows. A rank that `torch.chunk` would leave out gets an empty tensor.
    pub fn with_shard(
        self,
        pattern: impl Into<String>,
        dim: isize,
        rank: usize,
        world_size: usize,
    ) -> Self {
        self.with(
            pattern,
            Action::Shard {
                dim,
                rank,
                world_size,
            },
        )
    }

    /// Lets the tensors that match, by their final key or the file's, go unused.
    pub fn with_allow_unused(self, pattern: impl Into<String>) -> Self {
        self.with(pattern, Action::AllowUnused)
    }

    /// Lets the parameters whose paths match keep their initial values if the file has none for them.
    pub fn with_allow_missing(self, pattern: impl Into<String>) -> Self {
        self.with(pattern, Action::AllowMissing)
    }

    /// States `norm_first` for the Burn transformer layers whose paths match. It is needed only where a custom `Debug`
    /// hides the setting.
    pub fn with_norm_first(self, pattern: impl Into<String>, norm_first: bool) -> Self {
        self.with(pattern, Action::NormFirst { value: norm_first })
    }

    fn with(mut self, pattern: impl Into<String>, action: Action) -> Self {
        self.rules
            .push(RuleSource::Rule(Rule::new(pattern, action)));
        self
    }
}

fn strings(items: impl IntoIterator<Item: Into<String>>) -> Vec<String> {
    items.into_iter().map(Into::into).collect()
}

impl<P: AsRef<Path>> From<P> for LoadArgs {
    fn from(source: P) -> Self {
        Self::new(source)
    }
}

impl fmt::Debug for LoadArgs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut debug = f.debug_struct("LoadArgs");
        debug
            .field("source", &self.location.to_string())
            .field("top_level_key", &self.top_level_key);
        debug.field("rules", &self.rules).finish_non_exhaustive()
    }
}
