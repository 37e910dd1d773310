//! Meta's `consolidated.NN.pth`: every file has every key, and none says along which axis it was cut.

use std::sync::{Arc, LazyLock};

use foldhash::HashMap;
use regex::Regex;
use serde::Deserialize;

use super::files::{Numbered, agreed, joined};
use crate::error::{Result, bail, error};
use crate::format::checkpoint::{Checkpoint, Stored};
use crate::format::folder::{Folder, Subfolder, names};
use crate::key::Key;
use crate::tensor::Tensor;

const PARAMS: &str = "params.json";
const BY_OUTPUTS: [&str; 6] = ["wq", "wk", "wv", "w1", "w3", "output"];
const BY_INPUTS: [&str; 2] = ["wo", "w2"];

static PART: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?:^|/)consolidated\.(?<rank>[0-9]+)\.pth$").expect("a valid pattern")
});

#[derive(Deserialize)]
struct Params {
    dim: usize,
    n_heads: Option<usize>,
    n_kv_heads: Option<usize>,
    head_dim: Option<usize>,
}

pub fn open(folder: &Arc<dyn Folder>, names: &[String]) -> Result<Option<Checkpoint>> {
    let [set] = &Numbered::gather(names, &PART)[..] else {
        return Ok(None);
    };
    set.check_complete(0)?;
    if set.0.len() == 1 {
        return Ok(None);
    }
    let own: Arc<dyn Folder> = Arc::new(Subfolder::new(
        folder.clone(),
        names::folder_of(set.first()),
    ));
    let Some(params) = own.config::<Params>(PARAMS)? else {
        bail!(
            Usage,
            "its {} consolidated files are slices of a model-parallel run; put the model's {PARAMS} beside them to have them joined",
            set.0.len()
        );
    };
    let parts = set.open(&**folder)?;
    set.check_complete(params.ranks(&parts[0]).unwrap_or(0))?;
    let mut slices = HashMap::<&str, Vec<Tensor>>::default();
    for Stored { key, tensor, .. } in parts.iter().flat_map(|part| &part.tensors) {
        slices.entry(key).or_default().push(tensor.clone());
    }
    if let Some((key, _)) = slices
        .iter()
        .find(|(_, slices)| slices.len() != parts.len())
    {
        bail!(
            Damaged,
            "only some of the slices have {key}, so they are not from one save"
        );
    }
    let whole = |stored: &Stored| {
        let joined = params.join(&stored.key, &slices[&*stored.key]);
        let tensor = joined.unwrap_or_else(|error| {
            Tensor::unreadable(stored.tensor.dtype, stored.tensor.shape(), error)
        });
        Stored {
            tensor,
            ..stored.clone()
        }
    };
    let tensors = parts[0].tensors.iter().map(whole).collect();
    Ok(Some(Checkpoint {
        tensors,
        folder: Some(own),
        ..joined("model-parallel slices", parts.len(), &parts)
    }))
}

/// For the file `name` of `folder`, which was opened on its own.
pub fn check_is_whole(checkpoint: &Checkpoint, name: &str, folder: &dyn Folder) -> Result<()> {
    let name = [name.to_owned()];
    let Some(own) = Numbered::gather(&name, &PART).pop() else {
        return Ok(());
    };
    let names = folder.names().unwrap_or_default();
    if Numbered::gather(names.iter().filter(|name| !name.contains('/')), &PART)
        .iter()
        .any(|set| set.0.len() > 1)
    {
        bail!(
            Usage,
            "it is one rank's slice of a model-parallel run; open its folder to have the slices joined"
        );
    }
    let ranks = match folder.config::<Params>(PARAMS) {
        Ok(Some(params)) => params.ranks(checkpoint),
        // Llama's attention is square.
        _ => attention_output(checkpoint).and_then(|[dim, inputs]| {
            dim.checked_div(inputs)
                .filter(|ranks| ranks * inputs == dim)
        }),
    };
    own.check_complete(ranks.unwrap_or(0))
}

fn attention_output(part: &Checkpoint) -> Option<[usize; 2]> {
    let stored = part
        .tensors
        .iter()
        .find(|stored| &*stored.key == "layers.0.attention.wo.weight")?;
    stored.tensor.shape().try_into().ok()
}

impl Params {
    /// As the share of the heads in one part shows it.
    fn ranks(&self, part: &Checkpoint) -> Option<usize> {
        let heads_width = self
            .n_heads
            .zip(self.head_dim)
            .map_or(self.dim, |(heads, width)| heads.saturating_mul(width));
        heads_width.checked_div(attention_output(part)?[1])
    }

    fn join(&self, key: &str, slices: &[Tensor]) -> Result<Tensor> {
        let module = Key(key).parent().leaf();
        let axis = match (slices[0].shape(), Key(key).leaf()) {
            (&[_, inputs], "weight") if BY_OUTPUTS.contains(&module) && inputs == self.dim => 0,
            (&[outputs, _], "weight") if BY_INPUTS.contains(&module) && outputs == self.dim => 1,
            // It depends on the model's generation.
            (&[_, width], "weight") if module == "tok_embeddings" => usize::from(width < self.dim),
            ([_], _) if module.ends_with("norm") || key.ends_with("rope.freqs") => {
                return agreed(slices, "every slice should hold it whole");
            }
            _ => {
                return Err(error!(
                    Unsupported,
                    "it is one of {} model-parallel slices, and {PARAMS} does not settle their axis; merge them with Meta's tools",
                    slices.len()
                ));
            }
        };
        if ["wk", "wv"].contains(&module)
            && self.n_kv_heads.is_some_and(|heads| heads < slices.len())
        {
            bail!(
                Unsupported,
                "there are fewer key-value heads than ranks, so its slices repeat; merge them with Meta's tools"
            );
        }
        Tensor::concat(slices, axis)
    }
}
