//! From [`LoadArgs`] to an opened source.

use std::sync::{Arc, Mutex};

use super::Opened;
use crate::args::{LoadArgs, RuleSource};
use crate::error::{Error, Result, bail};
use crate::format::{Checkpoint, Location};
use crate::key::Key;
use crate::progress::Progress;
use crate::rewrite::{
    Adapter, Compiled, Quantization, Rewriter, Rule, RulesFile, Unplaced, rust_string,
};
use crate::suggest;
use crate::write::Inputs;

/// A source whose rules may have failed. It is then as far as it got, to be printed.
pub struct Attempt {
    pub source: Opened,
    pub outcome: Result<()>,
}

pub fn open(args: LoadArgs) -> Result<Attempt> {
    let RulesFile {
        top_level_key,
        rules,
    } = gather_rules(args.rules, args.top_level_key)?;
    let compiled = Compiled::all(rules);
    if args.options.debug.is_none() {
        compiled.as_ref().map_err(Error::clone)?;
    }
    if let Some(dtype) = args
        .options
        .float_dtype
        .filter(|dtype| !dtype.is_wide_float())
    {
        bail!(
            Usage,
            "the float dtype must be f16, bf16, f32 or f64, not {dtype}"
        );
    }
    let name = args.location.to_string();
    let progress = args.options.progress.as_ref();
    let mut checkpoint = args
        .location
        .open(progress)
        .map_err(|error| error.within(&name))?;
    let mut inputs = Inputs {
        source: std::mem::take(&mut checkpoint.files),
        others: Vec::new(),
    };
    let quantization = Quantization::new(&checkpoint, args.as_stored);
    let adapter = match &args.adapter {
        Some(location) => {
            let attached = attach(
                location,
                args.adapter_renames,
                progress,
                &mut checkpoint,
                &mut inputs,
            );
            Some(attached.map_err(|error| error.within(location))?)
        }
        None if args.adapter_renames.is_empty() => None,
        None => bail!(
            Usage,
            "an adapter's keys are renamed, but there is no adapter; add with_lora (--lora)"
        ),
    };
    let rewriter = Rewriter {
        is_from_burn: checkpoint.values.metadata("producer") == Some("burn"),
        stored: checkpoint.tensors,
        branches: checkpoint.branches,
        prefix: Key(top_level_key.unwrap_or_default().trim_end_matches('.')).as_prefix(),
        quantization: Some(quantization),
        adapter,
        rules: compiled.clone().unwrap_or_default(),
        ..Rewriter::default()
    };
    let mut table = rewriter.select(&rewriter.prefix, &rewriter.prefix);
    let rewritten = rewriter
        .run(&mut table)
        .map_err(|error| with_suggested_renames(error, &rewriter));
    let rewritten = rewriter
        .check_has_tensors()
        .and(rewritten)
        .map_err(|error| error.within(&name));
    let source = Opened {
        name,
        format: checkpoint.format,
        size: checkpoint.size,
        rewriter,
        table: Arc::new(table),
        values: checkpoint.values,
        folder: checkpoint.folder,
        inputs,
        options: args.options,
        unwrapped: Mutex::default(),
        downloaded: 0.into(),
    };
    let answered = source.check_requests().map_err(|error| source.error(error));
    let outcome = answered.and(compiled).and(rewritten);
    Ok(Attempt { source, outcome })
}

/// The builder's top-level key wins over a file's.
fn gather_rules(sources: Vec<RuleSource>, top_level_key: Option<String>) -> Result<RulesFile> {
    let mut all = RulesFile {
        top_level_key,
        rules: Vec::new(),
    };
    for source in sources {
        match source {
            RuleSource::Rule(rule) => all.rules.push(rule),
            RuleSource::File(path) => {
                let file = RulesFile::read(&path)?;
                all.rules.extend(file.rules);
                all.top_level_key = all.top_level_key.or(file.top_level_key);
            }
        }
    }
    Ok(all)
}

fn attach(
    adapter: &Location,
    renames: Vec<Rule>,
    progress: Option<&Progress>,
    base: &mut Checkpoint,
    inputs: &mut Inputs,
) -> Result<Adapter> {
    let renames = Compiled::all(renames)?;
    let mut adapter = adapter.open(progress)?;
    inputs.others.append(&mut adapter.files);
    Adapter::attach(base, adapter, &renames)
}

/// Adds the renames that would place an adapter, if that is what failed.
fn with_suggested_renames(error: Error, rewriter: &Rewriter) -> Error {
    let renames = error
        .attachment::<Unplaced>()
        .map(|unplaced| suggest::module_renames(rewriter, &unplaced.adapted, &unplaced.base));
    let Some(renames) = renames.filter(|renames| !renames.is_empty()) else {
        return error;
    };
    let call = |suggest::Rename { pattern, to }: &suggest::Rename| {
        format!(
            "    .with_lora_key_remap({}, {})",
            rust_string(pattern),
            rust_string(to)
        )
    };
    error
        .with_lines(["These come from names and shapes alone, so read them:"])
        .with_lines(renames.iter().map(call))
}
