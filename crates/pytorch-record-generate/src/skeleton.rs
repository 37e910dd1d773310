//! Without a graph: the structs that a checkpoint loads into, and no `forward`.

use std::collections::HashMap;

use pytorch_record::{DType, LoadArgs, PyTorchFileRecorder, Record, RecordedModule};
use serde_json::Value as Json;

use crate::GenerateArgs;
use crate::constants::Constants;
use crate::error::{Result, bail, printable};
use crate::graph::{Arg, Graph, Id, Kind, Role, TensorType};
use crate::model::layers::{Description, describe};
use crate::model::{Layer, Model, ModuleId, OwnTensor, Style};
use crate::package::Package;
use crate::weights::Loading;
use crate::{print, settings};

/// Each class of `torch.nn` that may be one of Burn's layers, with the operation that it runs.
const OPERATIONS: [(&str, &str); 15] = [
    ("Linear", "linear"),
    ("Embedding", "embedding"),
    ("LayerNorm", "layer_norm"),
    ("RMSNorm", "rms_norm"),
    ("GroupNorm", "group_norm"),
    ("BatchNorm1d", "batch_norm"),
    ("BatchNorm2d", "batch_norm"),
    ("BatchNorm3d", "batch_norm"),
    ("Dropout", "dropout"),
    ("Conv1d", "conv1d"),
    ("Conv2d", "conv2d"),
    ("Conv3d", "conv3d"),
    ("ConvTranspose1d", "conv_transpose1d"),
    ("ConvTranspose2d", "conv_transpose2d"),
    ("ConvTranspose3d", "conv_transpose3d"),
];

pub fn package(args: &GenerateArgs) -> Result<Package> {
    if args.weights.is_some() {
        // A file that does not open has a better message of its own.
        PyTorchFileRecorder::load(args.model.as_path())?;
        bail!(
            "{} is no exported program, so --weights has no use; the structs follow its own keys",
            printable(&args.model.to_string_lossy())
        );
    }
    let given = args
        .rules
        .iter()
        .fold(LoadArgs::new(&args.model), LoadArgs::with_rules_file);
    let record = PyTorchFileRecorder::load(
        args.top_level_key
            .iter()
            .fold(given, LoadArgs::with_top_level_key),
    )?;
    let mut model = Model::new(Style::Verbatim);
    add_tensors(&mut model, &record)?;
    let modules = match args.traces.first() {
        Some(trace) => PyTorchFileRecorder::load(trace.as_path())?.modules()?,
        None => record.modules()?,
    };
    let known = add_classes(
        &mut model,
        &modules,
        args.top_level_key
            .as_deref()
            .filter(|_| args.traces.is_empty()),
    );
    if let (Some(trace), 0) = (args.traces.first(), known) {
        bail!(
            "{} names none of the checkpoint's modules; record it again from the same model, or choose a branch with --top-level-key",
            printable(&trace.to_string_lossy())
        );
    }
    model.make_structs();

    let inits = settings::plan(&model, &[], &mut Constants::default());
    let mut package = Package::new(
        &model,
        print::model_files(&model, &Graph::default(), &[], &inits, ""),
        args,
    )?;
    package.add_library(
        Some(&Loading::verbatim(
            args.model.clone(),
            record.check_against(&record).rules,
            &model,
        )),
        args,
    );
    package.add_file(
        "tests/pytorch.rs",
        format!(
            include_str!("templates/test_loading.rs.txt"),
            name = package.name
        ),
    );
    package.notes.push("A checkpoint does not say what a model computes, so there is no `forward`. Export the model to get one.".into());
    if known == 0 {
        package.notes.push("Nor does it name the classes, so each tensor is a bare `Param` in PyTorch's layout. --trace tells them.".into());
    }
    Ok(package)
}

fn add_tensors(model: &mut Model, record: &Record) -> Result<()> {
    for (number, tensor) in record
        .tensors()
        .filter(|tensor| !tensor.key().ends_with("num_batches_tracked"))
        .enumerate()
    {
        use DType::*;
        let kind = match tensor.dtype() {
            Bool => Kind::Bool,
            F16 | BF16 | F32 | F64 => Kind::Float,
            U8 | U16 | U32 | U64 | I8 | I16 | I32 | I64 => Kind::Int,
            other => bail!(
                "{} holds {other}, which no Burn parameter can; drop it with --rules",
                printable(tensor.key())
            ),
        };
        let is_statistic =
            tensor.key().ends_with("running_mean") || tensor.key().ends_with("running_var");
        let role = if is_statistic {
            Role::Buffer
        } else {
            Role::Parameter
        };
        model.add_tensor(
            tensor.key(),
            OwnTensor {
                id: Id(number),
                of_type: TensorType::fixed(kind, tensor.shape()),
                role,
                carried: None,
            },
        )?;
    }
    if let Some(both) = model
        .members
        .iter()
        .find(|member| member.tensor.is_some() && !member.children.is_empty())
    {
        bail!(
            "{} is a tensor and has tensors under it, so no struct can mirror it; rename it with --rules",
            printable(&both.path)
        );
    }
    if model.members.len() == 1 {
        bail!("the checkpoint has no tensors");
    }
    Ok(())
}

/// Returns how many modules below the root it knew. `branch` is a prefix that the keys have lost.
fn add_classes(model: &mut Model, modules: &[RecordedModule], branch: Option<&str>) -> usize {
    let path = |module: &'_ RecordedModule| match branch {
        Some(branch) if module.name == branch => Some(String::new()),
        Some(branch) => module
            .name
            .strip_prefix(&format!("{branch}."))
            .map(String::from),
        None if module.name == RecordedModule::WHOLE_MODEL => Some(String::new()),
        None => Some(module.name.clone()),
    };
    let found: HashMap<_, _> = modules
        .iter()
        .filter_map(|module| Some((model.find(&path(module)?)?, module)))
        .collect();
    for (&id, module) in &found {
        let layer = layer(model, id, module).filter(|_| id != crate::model::ROOT);
        let member = &mut model.members[id.0];
        member.settings = module
            .settings
            .iter()
            .map(|(name, value)| format!("{name} = {value}"))
            .collect();
        member.class = Some(module.class.clone());
        member.layer = layer;
    }
    found.len()
        - usize::from(
            found.len() == 1 && model.members.iter().any(|member| member.path.contains('.')),
        )
}

/// Only a module with all of torch's own attributes is taken for torch's class of its name.
fn layer(model: &Model, id: ModuleId, module: &RecordedModule) -> Option<Layer> {
    let (_, op) = OPERATIONS
        .iter()
        .find(|(class, _)| *class == module.class)?;
    let attribute = |name: &str| module.settings.get(name);
    let telling = match *op {
        "linear" => "in_features",
        "embedding" => "num_embeddings",
        "layer_norm" | "rms_norm" => "normalized_shape",
        "group_norm" => "num_groups",
        "batch_norm" => "num_features",
        _ => "padding_mode",
    };
    attribute(telling)?;
    let is_plain = attribute("padding_mode").is_none_or(|mode| mode == "zeros")
        && attribute("max_norm").is_none_or(Json::is_null);
    let has_only_its_own = model[id].children.iter().all(|&child| {
        ["weight", "bias", "running_mean", "running_var"].contains(&model[child].name.as_str())
    });
    (is_plain && has_only_its_own).then_some(())?;
    let shape = |name: &str| {
        model[model.child(id, name)?]
            .tensor
            .as_ref()?
            .of_type
            .dims()
    };
    describe(&Description {
        op,
        setting: &|name| attribute(name).map_or(Arg::None, argument),
        shape: &shape,
    })
}

fn argument(value: &Json) -> Arg {
    match value {
        Json::Bool(flag) => Arg::Bool(*flag),
        Json::Number(number) => number
            .as_i64()
            .map(Arg::Int)
            .or(number.as_f64().map(Arg::Float))
            .unwrap_or(Arg::None),
        Json::String(text) => Arg::Text(text.clone()),
        Json::Array(items) => Arg::List(items.iter().map(argument).collect()),
        _ => Arg::None,
    }
}
