//! The command line.

use std::collections::BTreeMap;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use clap_complete::Shell;
use pytorch_record::{DType, LoadArgs};
use pytorch_record_generate::GenerateArgs;

const EXAMPLES: &str = "\
A SOURCE is a checkpoint, a shard index or a model's folder: a path, hf://org/name[@revision][/file],
a page of the Hub, or an https://, s3://, gs:// or az:// address.
Exit status: 0 fine, 1 misfit or difference, 2 trouble.

Examples:
  pytorch-record generate bert.pt2 --weights hf://google-bert/bert-base-uncased --out bert
  pytorch-record inspect model.pt --stats
  pytorch-record print hf://openai/whisper-tiny 'encoder\\.conv1'
  pytorch-record convert last.ckpt model.safetensors --top-level-key state_dict --dtype f16
  pytorch-record check model.pt --against port.safetensors --write-rules rules.toml
  pytorch-record diff model.pt port.safetensors --rules rules.toml";

/// Port PyTorch models to Burn, and inspect, convert, check and compare checkpoints, without Python.
#[derive(Parser)]
#[command(name = "pytorch-record", version, after_help = EXAMPLES)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// List the tensors, their totals and the values beside them
    #[command(after_help = "Example:\n  pytorch-record inspect model.pt --stats")]
    Inspect {
        #[command(flatten)]
        source: Source,
        /// Read every tensor and summarize its values
        #[arg(long)]
        stats: bool,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print the tensors whose keys match
    #[command(
        after_help = "Example:\n  pytorch-record print model.pt 'layers\\.0\\..*bias' --limit 20"
    )]
    Print {
        #[command(flatten)]
        source: Source,
        /// A regex that may match anywhere in a key
        key_regex: String,
        /// Elide tensors of more elements than this [default: 1000]
        #[arg(long, value_name = "N")]
        limit: Option<usize>,
    },
    /// Write the tensors as safetensors, as a torch file or as a model folder
    #[command(
        after_help = "Example:\n  pytorch-record convert model.pt model.safetensors --remap '^module\\.' '' --dtype bf16"
    )]
    Convert {
        #[command(flatten)]
        source: Source,
        /// NAME.safetensors, NAME.pt (.pth, .bin, .ckpt) or FOLDER/; an old one stays whole unless the
        /// conversion succeeds
        out: PathBuf,
        /// Cast floats to f16, bf16, f32 or f64, and dequantize
        #[arg(long)]
        dtype: Option<DType>,
        /// Cut a folder's weights into shards of this size [default: 5000000000]
        #[arg(long, value_name = "BYTES")]
        max_shard_bytes: Option<u64>,
    },
    /// Check keys and shapes against another checkpoint's, and suggest rules
    #[command(
        after_help = "Example:\n  pytorch-record check model.pt --against port.safetensors --write-rules rules.toml"
    )]
    Check {
        #[command(flatten)]
        source: Source,
        /// The checkpoint whose keys and shapes are wanted
        #[arg(long, value_name = "TARGET")]
        against: PathBuf,
        /// Write the given and the suggested rules to a rules file
        #[arg(long, value_name = "FILE")]
        write_rules: Option<PathBuf>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Compare the values of SOURCE (A) with those of B; rules apply to A
    #[command(
        after_help = "Example:\n  pytorch-record diff model.pt model.safetensors --rtol 1e-3"
    )]
    Diff {
        #[command(flatten)]
        source: Source,
        /// The checkpoint to compare with
        b: PathBuf,
        /// Relative tolerance [default: as torch.testing.assert_close]
        #[arg(long)]
        rtol: Option<f64>,
        /// Absolute tolerance [default: as torch.testing.assert_close]
        #[arg(long)]
        atol: Option<f64>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Write a Burn crate from an exported model
    #[command(
        after_help = "Example:\n  pytorch-record generate bert.pt2 --weights hf://google-bert/bert-base-uncased --out bert"
    )]
    Generate(Generate),
    /// Print the Python file that exports a model and records its activations
    #[command(after_help = "Example:\n  pytorch-record trace-script > record_trace.py")]
    TraceScript,
    /// Print a shell's completion script
    #[command(
        after_help = "Example:\n  pytorch-record completions bash > ~/.local/share/bash-completion/completions/pytorch-record"
    )]
    Completions { shell: Shell },
}

#[derive(Args)]
pub struct Generate {
    /// What `export` or torch.export.save wrote; any other checkpoint gives the structs alone
    model: PathBuf,
    /// The crate's folder
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// The checkpoint that the port loads [default: MODEL]
    #[arg(long, value_name = "SOURCE")]
    weights: Option<PathBuf>,
    /// A trace to test against, or to take classes and settings from [default: those beside MODEL]
    #[arg(long, value_name = "FILE")]
    trace: Vec<PathBuf>,
    /// Where the crate finds pytorch-record [default: where this command came from]
    #[arg(long, value_name = "PATH_OR_GIT_URL")]
    library: Option<String>,
    /// Leave operations that cannot be ported as `todo!`
    #[arg(long)]
    allow_todo: bool,
    /// Replace files in DIR
    #[arg(long)]
    force: bool,
    /// Keep one branch of a nested checkpoint, such as state_dict or state.ema
    #[arg(long, value_name = "KEY", help_heading = "Rules")]
    top_level_key: Option<String>,
    /// Apply a TOML rules file to the checkpoint first
    #[arg(long, value_name = "FILE", help_heading = "Rules")]
    rules: Vec<PathBuf>,
}

impl From<Generate> for GenerateArgs {
    fn from(given: Generate) -> Self {
        let Generate {
            model,
            out,
            weights,
            trace,
            library,
            allow_todo,
            force,
            top_level_key,
            rules,
        } = given;
        Self {
            model,
            out,
            weights,
            top_level_key,
            rules,
            traces: trace,
            library,
            allow_todo,
            overwrite: force,
        }
    }
}

#[derive(Args)]
pub struct Source {
    /// A checkpoint, a shard index or a model's folder: a path, or an hf://, https://, s3://, gs:// or az:// address
    source: PathBuf,
    /// Keep one branch of a nested checkpoint, such as state_dict or state.ema
    #[arg(long, value_name = "KEY", help_heading = "Rules")]
    top_level_key: Option<String>,
    /// Rename keys by regex; ${1} names a group
    #[arg(long, num_args = 2, value_names = ["PATTERN", "REPLACEMENT"], help_heading = "Rules")]
    remap: Vec<String>,
    /// Apply a TOML rules file; files and --remap apply in the order given
    #[arg(long, value_name = "FILE", help_heading = "Rules")]
    rules: Vec<PathBuf>,
    /// Merge a PEFT LoRA adapter first
    #[arg(long, value_name = "ADAPTER", help_heading = "Rules")]
    lora: Option<PathBuf>,
    /// Rename the adapter's keys before the merge
    #[arg(long, num_args = 2, value_names = ["PATTERN", "REPLACEMENT"], requires = "lora", help_heading = "Rules")]
    lora_remap: Vec<String>,
    /// Print what becomes of every tensor to stderr
    #[arg(long, help_heading = "Rules")]
    debug: bool,
}

enum RuleOption<'a> {
    /// A pattern and its replacement.
    Remap(&'a [String]),
    File(&'a PathBuf),
}

impl Source {
    /// `matches` are the subcommand's, which know the order of the options.
    pub fn load_args(&self, matches: &clap::ArgMatches) -> LoadArgs {
        let positions = |option| matches.indices_of(option).into_iter().flatten();
        let remaps = positions("remap")
            .step_by(2)
            .zip(self.remap.chunks(2).map(RuleOption::Remap));
        let files = positions("rules").zip(self.rules.iter().map(RuleOption::File));
        let in_order: BTreeMap<_, _> = remaps.chain(files).collect();

        let mut args = LoadArgs::new(&self.source);
        for option in in_order.into_values() {
            args = match option {
                RuleOption::Remap(remap) => args.with_key_remap(&remap[0], &remap[1]),
                RuleOption::File(path) => args.with_rules_file(path),
            };
        }
        if let Some(key) = &self.top_level_key {
            args = args.with_top_level_key(key);
        }
        if let Some(adapter) = &self.lora {
            args = args.with_lora(adapter);
        }
        for remap in self.lora_remap.chunks(2) {
            args = args.with_lora_key_remap(&remap[0], &remap[1]);
        }
        if self.debug {
            args = args.with_debug_print();
        }
        args
    }
}
