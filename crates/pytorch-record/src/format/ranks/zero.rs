//! DeepSpeed's ZeRO: each rank's optimizer holds a part of the f32 weights, in flat groups.

use std::sync::{Arc, LazyLock};

use foldhash::HashMap;
use regex::Regex;

use super::counters;
use super::files::{Numbered, joined, open_part};
use crate::error::{Error, Result, bail, error};
use crate::format::checkpoint::{Checkpoint, Stored, Values, check_tensor_count};
use crate::format::folder::{Folder, Subfolder, check_name, names};
use crate::format::pickle::{Pickle, Value};
use crate::format::torch::names::dims;
use crate::io::read_text;
use crate::tensor::layout::check_shape;
use crate::tensor::{Dims, Tensor};

const OPTIMIZER: &str = "optimizer_state_dict";
const GROUPS_UP_TO_STAGE_2: &str = "optimizer_state_dict.single_partition_of_fp32_groups.";
const GROUPS_OF_STAGE_3: &str = "optimizer_state_dict.fp32_flat_groups.";
const FRAGMENTS: &str = "frozen_param_fragments.";
const MODULE: &str = "module.";

static OPTIMIZER_FILE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"zero_pp_rank_(?<rank>[0-9]+)_?mp_rank_[0-9]+_?optim_states\.pt$")
        .expect("a valid pattern")
});
static MODEL_FILE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^zero_pp_rank_(?<rank>[0-9]+)_mp_rank_00_model_states\.pt$")
        .expect("a valid pattern")
});

/// One file, with its plain values.
struct Part<'a> {
    pickle: Pickle,
    tensors: HashMap<&'a str, &'a Tensor>,
}

struct Parameter {
    name: String,
    shape: Dims,
}

pub fn open(folder: &Arc<dyn Folder>, names: &[String]) -> Result<Option<Checkpoint>> {
    let Some(step) = step_folder(&**folder, names)? else {
        return Ok(None);
    };
    let step: Arc<dyn Folder> = Arc::new(Subfolder::new(folder.clone(), &step));
    let names: Vec<_> = step
        .names()?
        .into_iter()
        .filter(|name| !name.contains('/'))
        .collect();
    let sets = Numbered::gather(&names, &OPTIMIZER_FILE);
    let is_cut_otherwise = |name: &String| {
        name.starts_with("layer_") || name.contains("expert") || name.starts_with("expp_")
    };
    let ([optimizer_files], false) = (&sets[..], names.iter().any(is_cut_otherwise)) else {
        bail!(
            Unsupported,
            "this DeepSpeed checkpoint is also cut by tensor, pipeline or expert parallelism, whose slices do not say their axes; merge it with the tool that trained it"
        );
    };
    let mut files = optimizer_files.open(&*step)?;
    let ranks = Part::of(&files[0])?.ranks().ok_or_else(corrupt)?;
    optimizer_files.check_complete(ranks)?;
    if files.len() != ranks {
        bail!(
            Damaged,
            "there are files of {} ranks, but they were saved by {ranks}; remove those of an older save",
            files.len()
        );
    }
    let is_stage_3 = files[0]
        .tensors
        .iter()
        .any(|stored| stored.key.starts_with(GROUPS_OF_STAGE_3));
    match Numbered::gather(&names, &MODEL_FILE)
        .pop()
        .filter(|_| is_stage_3)
    {
        Some(model_files) => {
            model_files.check_complete(ranks)?;
            files.append(&mut model_files.open(&*step)?);
        }
        None if is_stage_3 => bail!(
            Damaged,
            "the ranks' zero_pp_rank_*_model_states.pt are missing; copy them too"
        ),
        None => files.push(open_part(&*step, "mp_rank_00_model_states.pt", true)?),
    }
    counters::check_one_save(&files[ranks..])?;
    let parts: Vec<_> = files.iter().map(Part::of).collect::<Result<_>>()?;
    let (optimizers, models) = parts.split_at(ranks);
    let weights = if is_stage_3 {
        stage_3(optimizers, models)?
    } else {
        up_to_stage_2(optimizers, &models[0])?
    };
    let tensors = in_module_order(weights, &models[0], &files[ranks]);
    let kind = if is_stage_3 {
        "ZeRO 3 partitions"
    } else {
        "ZeRO partitions"
    };
    Ok(Some(Checkpoint {
        tensors,
        folder: Some(folder.clone()),
        ..joined(kind, ranks, &files)
    }))
}

/// The one that `latest` names, or else the only one.
fn step_folder(folder: &dyn Folder, names: &[String]) -> Result<Option<String>> {
    let mut steps: Vec<_> = names
        .iter()
        .filter(|name| OPTIMIZER_FILE.is_match(name))
        .map(|name| names::folder_of(name))
        .collect();
    steps.sort_unstable();
    steps.dedup();
    if !steps.is_empty() && names.iter().any(|name| name == "latest") {
        let latest = read_text(&folder.open("latest", false)?)
            .map_err(|error| error.within("latest"))?
            .trim()
            .to_owned();
        check_name(&latest)?;
        if !steps.contains(&latest.as_str()) {
            bail!(
                Damaged,
                "the file `latest` names {latest}, which holds no ranks' files; add one of these to the path: {}",
                crate::text::list(steps)
            );
        }
        return Ok(Some(latest));
    }
    match steps[..] {
        [] if names
            .iter()
            .any(|name| MODEL_FILE.is_match(names::file_of(name))) =>
        {
            bail!(
                Damaged,
                "ZeRO 3 keeps its weights in the ranks' *_optim_states.pt, which are missing; copy them too"
            )
        }
        [] => Ok(None),
        [only] => Ok(Some(only.into())),
        _ => bail!(
            Usage,
            "it holds several of DeepSpeed's steps; add one of these to the path: {}",
            crate::text::list(steps)
        ),
    }
}

fn corrupt() -> Error {
    error!(
        Damaged,
        "the ranks' partitions do not hold the parameters that DeepSpeed's model states list; they are not from one save"
    )
}

/// The ranks' parts of a group follow each other, and so do its parameters.
fn up_to_stage_2(optimizers: &[Part<'_>], model: &Part<'_>) -> Result<HashMap<String, Tensor>> {
    let mut weights = HashMap::default();
    for (group, parameters) in model.groups()?.into_iter().enumerate() {
        let parts: Vec<_> = optimizers
            .iter()
            .map(|rank| rank.flat(&format!("{GROUPS_UP_TO_STAGE_2}{group}")))
            .collect::<Result<_>>()?;
        let (flat, paddings) = (Tensor::concat(&parts, 0)?, optimizers[0].paddings(group));
        let mut start = 0usize;
        for (number, parameter) in parameters.into_iter().enumerate() {
            weights.insert(
                parameter.name.clone(),
                run(&flat, start, parameter.count())?.reshape(&parameter.shape),
            );
            let padding = paddings
                .get(number)
                .and_then(|padding| padding.size())
                .unwrap_or(0);
            start = (start + parameter.count()).saturating_add(padding);
        }
        let alignment = 2 * optimizers.len();
        if start.div_ceil(alignment) != flat.count().div_ceil(alignment) {
            return Err(corrupt());
        }
    }
    for Parameter { name, shape } in model.frozen()? {
        let whole = model
            .tensors
            .get(&*format!("{FRAGMENTS}{name}"))
            .filter(|whole| whole.shape() == &shape[..])
            .ok_or_else(corrupt)?;
        weights.insert(name, Tensor::clone(whole));
    }
    Ok(weights)
}

/// Each parameter is cut into equal parts, one for each rank, of which the last are padded.
fn stage_3(optimizers: &[Part<'_>], models: &[Part<'_>]) -> Result<HashMap<String, Tensor>> {
    let all_groups = |rank: &Part<'_>| {
        let groups: Vec<_> = (0..)
            .map_while(|group| rank.flat(&format!("{GROUPS_OF_STAGE_3}{group}")).ok())
            .collect();
        if groups.is_empty() {
            Err(corrupt())
        } else {
            Tensor::concat(&groups, 0)
        }
    };
    let flats: Vec<_> = optimizers.iter().map(all_groups).collect::<Result<_>>()?;
    let whole = |parameter: &Parameter, parts: Vec<Tensor>| {
        Ok::<_, Error>(
            run(&Tensor::concat(&parts, 0)?, 0, parameter.count())?.reshape(&parameter.shape),
        )
    };
    let (mut weights, mut start) = (HashMap::default(), 0);
    for parameter in models[0].groups()?.into_iter().flatten() {
        let len = parameter.count().div_ceil(flats.len());
        let parts = flats
            .iter()
            .map(|flat| run(flat, start, len))
            .collect::<Result<_>>()?;
        weights.insert(parameter.name.clone(), whole(&parameter, parts)?);
        start += len;
        check_tensor_count(weights.len().saturating_mul(flats.len()) / 16)?;
    }
    if flats.iter().any(|flat| flat.count() != start) {
        return Err(corrupt());
    }
    for parameter in models[0].frozen()? {
        let parts = models
            .iter()
            .map(|rank| rank.flat(&format!("{FRAGMENTS}{}", parameter.name)))
            .collect::<Result<_>>()?;
        weights.insert(parameter.name.clone(), whole(&parameter, parts)?);
    }
    Ok(weights)
}

fn run(flat: &Tensor, start: usize, len: usize) -> Result<Tensor> {
    start
        .checked_add(len)
        .filter(|&end| end <= flat.count())
        .map(|_| flat.narrow(0, start, len))
        .ok_or_else(corrupt)
}

/// The module's keys, with the buffers as rank 0 has them, and then any parameter that it leaves out.
fn in_module_order(
    mut weights: HashMap<String, Tensor>,
    model: &Part<'_>,
    file: &Checkpoint,
) -> Vec<Stored> {
    let shared = model
        .value(&["shared_params"])
        .and_then(|shared| model.pickle.items(shared))
        .unwrap_or_default();
    for &(alias, original) in shared.iter() {
        let original = model
            .pickle
            .text(original)
            .and_then(|original| weights.get(&*original).cloned());
        weights.extend(model.pickle.text(alias).map(String::from).zip(original));
    }
    let buffers = model
        .value(&["buffer_names"])
        .and_then(|names| model.pickle.sequence(names))
        .unwrap_or_default();
    let buffers: foldhash::HashSet<_> = buffers
        .iter()
        .filter_map(|&name| model.pickle.text(name))
        .collect();
    let mut tensors = Vec::new();
    for stored in &file.tensors {
        let Some(key) = stored.key.strip_prefix(MODULE) else {
            continue;
        };
        let absent = || {
            Tensor::unreadable(
                stored.tensor.dtype,
                stored.tensor.shape(),
                error!(Damaged, "no rank's partition holds it"),
            )
        };
        let is_whole = buffers.contains(key) || stored.tensor.count() > 0;
        let tensor = weights.remove(key).unwrap_or_else(|| {
            if is_whole {
                stored.tensor.clone()
            } else {
                absent()
            }
        });
        tensors.push(Stored {
            key: key.into(),
            tensor,
            device: None,
        });
    }
    let mut others: Vec<_> = weights
        .into_iter()
        .map(|(key, tensor)| Stored {
            key: key.into(),
            tensor,
            device: None,
        })
        .collect();
    others.sort_by(|one, other| one.key.cmp(&other.key));
    tensors.append(&mut others);
    tensors
}

/// In a file on its own, stage 3's empty stand-ins and any rank's flat groups are no weights.
pub fn mark_parts(checkpoint: &mut Checkpoint) -> Result<()> {
    let is_group = |stored: &Stored| {
        [GROUPS_UP_TO_STAGE_2, GROUPS_OF_STAGE_3]
            .iter()
            .any(|groups| stored.key.starts_with(groups))
    };
    let is_stand_in =
        |stored: &Stored| stored.tensor.shape() == [0] && stored.key.starts_with(MODULE);
    if !matches!(checkpoint.values, Values::Pickle(_))
        || !checkpoint
            .tensors
            .iter()
            .any(|stored| is_group(stored) || is_stand_in(stored))
    {
        return Ok(());
    }
    let part = Part::of(checkpoint)?;
    let parameters = part
        .groups()
        .unwrap_or_default()
        .into_iter()
        .flatten()
        .chain(part.frozen().unwrap_or_default());
    let shapes: HashMap<_, _> = parameters
        .filter(|parameter| parameter.count() > 0)
        .map(|Parameter { name, shape }| (name, shape))
        .collect();
    let of_model = || {
        part.value(&["dp_world_size"])?
            .size()
            .filter(|_| !shapes.is_empty())
    };
    let Some(ranks) = part.ranks().or_else(of_model) else {
        return Ok(());
    };
    let error = error!(
        Usage,
        "this is one rank's part of a DeepSpeed checkpoint, whose weights lie in the *_optim_states.pt of all {ranks}; open the folder that holds them"
    );
    for stored in checkpoint
        .tensors
        .iter_mut()
        .filter(|stored| is_group(stored) || is_stand_in(stored))
    {
        let shape = stored
            .key
            .strip_prefix(MODULE)
            .and_then(|name| shapes.get(name))
            .map_or(stored.tensor.shape(), |shape| shape);
        stored.tensor = Tensor::unreadable(stored.tensor.dtype, shape, error.clone());
    }
    Ok(())
}

impl Parameter {
    fn count(&self) -> usize {
        self.shape.iter().product()
    }
}

impl<'a> Part<'a> {
    fn of(file: &'a Checkpoint) -> Result<Self> {
        let Some(pickle) = file.values.pickle()? else {
            return Err(corrupt());
        };
        let tensors = file
            .tensors
            .iter()
            .map(|stored| (&*stored.key, &stored.tensor))
            .collect();
        Ok(Self { pickle, tensors })
    }

    fn value(&self, path: &[&str]) -> Option<Value> {
        path.iter()
            .try_fold(self.pickle.root, |dict, key| self.pickle.item(dict, key))
    }

    /// Up to stage 2, there is a count for each group.
    fn ranks(&self) -> Option<usize> {
        let count = self.value(&[OPTIMIZER, "partition_count"])?;
        count.size().or_else(|| {
            self.pickle
                .sequence(count)?
                .iter()
                .filter_map(|count| count.size())
                .max()
        })
    }

    fn flat(&self, key: &str) -> Result<Tensor> {
        self.tensors
            .get(key)
            .map(|tensor| tensor.reshape(&[tensor.count()]))
            .ok_or_else(corrupt)
    }

    /// After each parameter of a group.
    fn paddings(&self, group: usize) -> &[Value] {
        let of_group = || {
            self.pickle.sequence(
                *self
                    .pickle
                    .sequence(self.value(&[OPTIMIZER, "param_alignment_paddings"])?)?
                    .get(group)?,
            )
        };
        of_group().unwrap_or_default()
    }

    fn groups(&self) -> Result<Vec<Vec<Parameter>>> {
        let groups = self
            .value(&["param_shapes"])
            .and_then(|groups| self.pickle.sequence(groups))
            .ok_or_else(corrupt)?;
        let mut listed = 0;
        let parameters = |&group: &Value| {
            let parameters = self.parameters(group)?;
            listed += parameters.len();
            check_tensor_count(listed).map(|()| parameters)
        };
        groups.iter().map(parameters).collect()
    }

    fn frozen(&self) -> Result<Vec<Parameter>> {
        self.value(&["frozen_param_shapes"])
            .filter(|&shapes| shapes != Value::None)
            .map_or(Ok(Vec::new()), |shapes| self.parameters(shapes))
    }

    fn parameters(&self, shapes: Value) -> Result<Vec<Parameter>> {
        let parameter = |&(name, shape): &(Value, Value)| {
            let (name, shape) = self
                .pickle
                .text(name)
                .filter(|name| name.len() <= crate::limits::RENAMED_KEY_BYTES)
                .zip(dims(&self.pickle, shape))
                .ok_or_else(corrupt)?;
            check_shape(&shape).map(|()| Parameter {
                name: name.into(),
                shape,
            })
        };
        self.pickle
            .items(shapes)
            .ok_or_else(corrupt)?
            .iter()
            .map(parameter)
            .collect()
    }
}
