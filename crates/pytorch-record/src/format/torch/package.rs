//! What `torch.package` writes: a zip of source code, pickles, and their storages under `.data`.

use std::sync::Arc;

use super::rebuild::Rebuilder;
use super::{walk, zipped};
use crate::error::{Result, bail};
use crate::format::checkpoint::{Checkpoint, Nesting, check_tensor_count};
use crate::format::pickle::{Pickle, opcodes};
use crate::format::zip::Archive;
use crate::key::Key;

pub const MARK: &str = ".data/extern_modules";

/// The one pickle with tensors gives its own keys. Several lie under their paths, as in `model.best`.
pub fn open(archive: &Archive, root: &str, nesting: Nesting) -> Result<Checkpoint> {
    if archive
        .names()
        .any(|name| name.starts_with(&format!("{root}.data/ts_code/")))
    {
        bail!(
            Unsupported,
            "a torch.package that holds TorchScript is not supported; load it in Python, and save its state_dict()"
        );
    }
    let (mut pickles, mut tensors) = (Vec::new(), 0);
    for name in archive.names() {
        let Some(path) = name
            .strip_prefix(root)
            .filter(|path| !path.starts_with(".data/"))
        else {
            continue;
        };
        if matches!(archive.head(&name, 2)?[..], [opcodes::PROTO, 2..=5]) {
            let inner =
                open_pickle(archive, root, &name, nesting).map_err(|error| error.within(path))?;
            tensors += inner.tensors.len();
            check_tensor_count(tensors)?;
            let key = path
                .rsplit_once('.')
                .map_or(path, |(stem, _)| stem)
                .replace('/', ".");
            pickles.extend((!inner.tensors.is_empty()).then_some((key, inner)));
        }
    }
    if pickles.len() == 1 {
        return Ok(pickles.remove(0).1);
    }
    let mut all = Checkpoint {
        format: FORMAT.into(),
        ..Checkpoint::default()
    };
    for (key, inner) in pickles {
        all.branches.extend(
            [key.clone()]
                .into_iter()
                .chain(inner.branches.iter().map(|branch| Key(&key).child(branch))),
        );
        all.tensors
            .extend(inner.tensors.into_iter().map(|stored| stored.under(&key)));
    }
    Ok(all)
}

const FORMAT: &str = "torch.package";

fn open_pickle(archive: &Archive, root: &str, name: &str, nesting: Nesting) -> Result<Checkpoint> {
    let pickle = Pickle::from_bytes(Arc::new(archive.read(name)?))?;
    let find =
        |key: &str| Ok(archive.storage(archive.entry(&format!("{root}.data/{key}.storage"))?));
    let mut rebuilder = Rebuilder::new(&pickle, &find);
    rebuilder.is_big_endian = zipped::is_big_endian(archive, root)?;
    walk::name_tensors(rebuilder, None, FORMAT, nesting)
}
