//! What to load, and how.

use std::fmt;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::format::Location;
use crate::progress::Progress;
use crate::report::page::Output;
use crate::rewrite::parametrization::Parametrization;
use crate::rewrite::{Action, AsStored, Edit, Pairing, Rule, Statement, Transform};
use crate::tensor::DType;

/// A source, and the rules that turn its keys and tensors into the model's.
///
/// Patterns are [regexes](regex::Regex) that may match anywhere in a key, and new keys are made by
/// [`replace_all`](regex::Regex::replace_all). Rules apply in the order of the calls, each to the
/// result of the last. Dimensions count from the end if negative. No builder panics: a bad rule is
/// an error from [`PyTorchFileRecorder::load`](crate::PyTorchFileRecorder::load).
#[derive(Clone)]
#[must_use]
pub struct LoadArgs {
    pub(crate) location: Location,
    pub(crate) top_level_key: Option<String>,
    pub(crate) rules: Vec<RuleSource>,
    pub(crate) adapter: Option<Location>,
    pub(crate) adapter_renames: Vec<Rule>,

    pub(crate) as_stored: AsStored,
    pub(crate) options: Options,
}

/// What still counts once the source is open.
#[derive(Clone, Default)]
pub struct Options {
    pub float_dtype: Option<DType>,
    pub debug: Option<Output>,
    pub progress: Option<Progress>,
}

#[derive(Debug, Clone)]
pub(crate) enum RuleSource {
    Rule(Rule),
    File(PathBuf),
}

/// Sources and options.
impl LoadArgs {
    /// A file, a shard index or a folder. With the `hub` feature it may be
    /// `hf://org/name[@revision][/file]`, a page of the Hub or any `https://` file, and with
    /// `object-store` a file or folder at `s3://`, `gs://` or `az://`.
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

            as_stored: AsStored::None,
            options: Options::default(),
        }
    }

    /// Keeps one branch of a nested checkpoint, such as `state.ema`, and drops that prefix before
    /// any rule applies.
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

    /// Merges a PEFT LoRA adapter into the weights before any rule applies. `adapter` is a source
    /// as for [`new`](Self::new), with its `adapter_config.json` beside it.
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

    /// Casts floats to `dtype` in a Burn model, rather than to the device's float type, and in a
    /// saved file.
    pub fn with_float_dtype(mut self, dtype: DType) -> Self {
        self.options.float_dtype = Some(dtype);
        self
    }

    /// Leaves quantized weights as the codes, scales and other tensors that the file holds, for kernels
    /// of your own.
    pub fn with_quantized_as_stored(self) -> Self {
        Self {
            as_stored: AsStored::All,
            ..self
        }
    }

    /// Leaves only FP8 weights and their scales as the separate tensors that the file holds. Casting
    /// such weights is then an error.
    pub fn with_fp8_as_stored(self) -> Self {
        Self {
            as_stored: AsStored::Fp8,
            ..self
        }
    }

    /// Prints what becomes of every tensor to stderr. Setting `PYTORCH_RECORD_DEBUG=1` does the
    /// same, and `=2` adds a summary of each tensor's values.
    pub fn with_debug_print(self) -> Self {
        self.with_debug_print_to(Output::stderr())
    }

    /// Sends the debug print to `output`.
    pub fn with_debug_print_to(mut self, output: Output) -> Self {
        self.options.debug = Some(output);
        self
    }

    /// Reports the work done and the total while loading into a model, saving, comparing or
    /// summarizing, and while downloading, for which the library otherwise draws a bar on a terminal.
    /// It may be called from any thread. Returning `Break` ends that work with
    /// [`ErrorKind::Interrupted`](crate::ErrorKind::Interrupted).
    pub fn with_progress(
        mut self,
        report: impl Fn(u64, u64) -> ControlFlow<()> + Send + Sync + 'static,
    ) -> Self {
        self.options.progress = Some(Arc::new(report));
        self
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
            Edit::Rename {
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
            Edit::Rename {
                to: replacement.into(),
                repeat: true,
            },
        )
    }

    /// Removes the tensors that match.
    pub fn with_drop(self, pattern: impl Into<String>) -> Self {
        self.with(pattern, Edit::Drop)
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
            Edit::Split {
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
            Edit::Split {
                into: strings(into),
                dim,
                sizes: Some(sizes.into_iter().collect()),
            },
        )
    }

    /// Joins the tensors that `replacement` gives one key, one for each pattern and in their order,
    /// along `dim`.
    pub fn with_concat(
        self,
        patterns: impl IntoIterator<Item: Into<String>>,
        replacement: impl Into<String>,
        dim: isize,
    ) -> Self {
        self.with_rule(Rule::concat(strings(patterns), replacement, dim))
    }

    /// Stacks the tensors that `replacement` gives one key along a new dimension `dim`. The one
    /// group of the pattern that the replacement leaves out holds each tensor's index, as in
    /// `(r"experts\.(\d+)\.", "experts.", 0)`.
    pub fn with_stack(
        self,
        pattern: impl Into<String>,
        replacement: impl Into<String>,
        dim: isize,
    ) -> Self {
        self.with(
            pattern,
            Edit::Stack {
                to: replacement.into(),
                dim,
            },
        )
    }

    /// Makes one tensor of each index along `dim`. In `replacement`, `${index}` stands for that
    /// index, as in `(r"experts\.(\w+)$", "experts.${index}.${1}.weight", 0)`.
    pub fn with_unstack(
        self,
        pattern: impl Into<String>,
        replacement: impl Into<String>,
        dim: isize,
    ) -> Self {
        self.with(
            pattern,
            Edit::Unstack {
                to: replacement.into(),
                dim,
            },
        )
    }

    /// Transposes the matrices that match, and leaves vectors alone. Use it for Linear weights that
    /// a file holds as `[in, out]`, as GPT-2's do; PyTorch's usual `[out, in]` needs no rule.
    pub fn with_transpose(self, pattern: impl Into<String>) -> Self {
        self.with(pattern, Transform::Transpose)
    }

    /// States that the square Linear weights that match are `[out, in]`, although others beside
    /// them are transposed.
    pub fn with_keep_layout(self, pattern: impl Into<String>) -> Self {
        self.with(pattern, Transform::KeepLayout)
    }

    /// Reorders dimensions, as `torch.permute` does.
    pub fn with_permute(
        self,
        pattern: impl Into<String>,
        dims: impl IntoIterator<Item = isize>,
    ) -> Self {
        self.with(pattern, Transform::Permute(dims.into_iter().collect()))
    }

    /// Reshapes, as `torch.reshape` does. One dimension may be `-1`.
    pub fn with_reshape(
        self,
        pattern: impl Into<String>,
        shape: impl IntoIterator<Item = isize>,
    ) -> Self {
        self.with(pattern, Transform::Reshape(shape.into_iter().collect()))
    }

    /// Gives each match a second key. If the file has a tensor of that key too, their values must
    /// be equal.
    pub fn with_tie(self, pattern: impl Into<String>, replacement: impl Into<String>) -> Self {
        self.with(
            pattern,
            Edit::Tie {
                to: replacement.into(),
            },
        )
    }

    /// Reorders the rows of query and key projections from Hugging Face's half-split rotary pairs
    /// to the interleaved pairs of Burn's `RotaryEncoding`. Match their biases and per-head norms
    /// too.
    pub fn with_rotary_to_interleaved(self, pattern: impl Into<String>, head_dim: usize) -> Self {
        self.with(
            pattern,
            Transform::Rotary {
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
            Transform::Rotary {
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
            Transform::Rotary {
                to: Pairing::HalfSplit,
                head_dim,
                rotary_dim: None,
            },
        )
    }

    /// States that the file's rotary pairs are already those of the model, as in Meta's Llama files
    /// for Burn.
    pub fn with_rotary_as_stored(self) -> Self {
        self.with("", Statement::RotaryAsStored)
    }

    /// Casts the matches to `dtype`, which they then keep whatever the float type of the load.
    pub fn with_cast(self, pattern: impl Into<String>, dtype: DType) -> Self {
        self.with(pattern, Transform::Cast(dtype))
    }

    /// Adds a constant to the floats that match, as for Gemma's norms, which multiply by `1 + w`.
    /// The result is at least f32.
    pub fn with_add(self, pattern: impl Into<String>, value: f64) -> Self {
        self.with(pattern, Transform::Add(value))
    }

    /// Multiplies the floats that match by a constant. The result is at least f32.
    pub fn with_multiply(self, pattern: impl Into<String>, value: f64) -> Self {
        self.with(pattern, Transform::Multiply(value))
    }

    /// Replaces weight norm's gain and direction, in either of PyTorch's spellings, by the weight.
    /// The pattern matches the weight's key. A model that asks for the weight needs no rule.
    pub fn with_fold_weight_norm(self, pattern: impl Into<String>) -> Self {
        self.with(pattern, Edit::Fold(Parametrization::WeightNorm))
    }

    /// Replaces spectral norm's three tensors by the weight that PyTorch computes in eval mode. The
    /// pattern matches the weight's key. `dim` is 0, or 1 for a transposed convolution.
    pub fn with_fold_spectral_norm(self, pattern: impl Into<String>, dim: isize) -> Self {
        self.with(pattern, Edit::Fold(Parametrization::SpectralNorm { dim }))
    }

    /// Replaces a pruned tensor's `_orig` and `_mask` by their product, whose key the pattern
    /// matches.
    pub fn with_fold_pruning(self, pattern: impl Into<String>) -> Self {
        self.with(pattern, Edit::Fold(Parametrization::Pruning))
    }

    /// Keeps slice `rank` of `world_size` along `dim`, as `torch.chunk` cuts it, and reads only its
    /// bytes where the layout allows. A rank that `torch.chunk` would leave out gets an empty
    /// tensor.
    pub fn with_shard(
        self,
        pattern: impl Into<String>,
        dim: isize,
        rank: usize,
        world_size: usize,
    ) -> Self {
        self.with(
            pattern,
            Transform::Shard {
                dim,
                rank,
                world_size,
            },
        )
    }

    /// Lets the tensors that match, by their final key or the file's, go unused.
    pub fn with_allow_unused(self, pattern: impl Into<String>) -> Self {
        self.with(pattern, Statement::AllowUnused)
    }

    /// Lets the parameters whose paths match keep their initial values if the file has none for
    /// them.
    pub fn with_allow_missing(self, pattern: impl Into<String>) -> Self {
        self.with(pattern, Statement::AllowMissing)
    }

    /// Leaves the module at this path, such as a new head, with its initial values. The file's
    /// tensors for it go unused, whatever their shapes. The path is no regex, and must name a
    /// module.
    pub fn with_fresh_module(self, path: impl Into<String>) -> Self {
        self.with(path, Statement::FreshModule)
    }

    /// States `norm_first` for the Burn transformer layers whose paths match. It is needed only
    /// where a custom `Debug` hides the setting.
    pub fn with_norm_first(self, pattern: impl Into<String>, norm_first: bool) -> Self {
        self.with(pattern, Statement::NormFirst(norm_first))
    }

    /// States whether the Burn model holds the matrices whose paths match as `[in, out]`, as Burn's
    /// `Linear` does, or as PyTorch's `[out, in]`. It is needed only for layers of your own.
    pub fn with_inputs_first(self, pattern: impl Into<String>, inputs_first: bool) -> Self {
        self.with(pattern, Statement::InputsFirst(inputs_first))
    }

    fn with(self, pattern: impl Into<String>, action: impl Into<Action>) -> Self {
        self.with_rule(Rule::new(pattern, action))
    }

    fn with_rule(mut self, rule: Rule) -> Self {
        self.rules.push(RuleSource::Rule(rule));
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
