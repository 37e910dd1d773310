//! What `numpy.savez` writes: a zip of `.npy` files, each a header in Python and the elements.

use std::sync::LazyLock;

use regex::bytes::Regex;

use super::checkpoint::{Checkpoint, Stored, check_tensor_count};
use super::torch::numpy::{Elements, dtype_of};
use super::zip::Archive;
use crate::error::{Result, bail, error};
use crate::io::remote::{CONNECTIONS, side_by_side};
use crate::tensor::layout::check_shape;
use crate::tensor::{DType, Dims, Layout, Tensor};

const ENDING: &str = ".npy";
/// NumPy itself refuses a longer one.
const LONGEST_HEADER: u64 = 10_000 + 12;

pub fn is_npz(archive: &Archive) -> bool {
    archive.names().next().is_some() && archive.names().all(|name| name.ends_with(ENDING))
}

pub fn open(archive: &Archive) -> Result<Checkpoint> {
    check_tensor_count(archive.names().count())?;
    let mut tensors = Vec::new();
    let names: Vec<_> = archive.names().collect();
    let threads = if archive.is_remote() { CONNECTIONS } else { 1 };
    let arrays = side_by_side(&names, threads, |name| {
        array(archive, name).map_err(|error| error.within(name))
    })?;
    for (name, array) in names.iter().zip(arrays) {
        if let Some(tensor) = array {
            tensors.push(Stored {
                key: name[..name.len() - ENDING.len()].into(),
                tensor,
                device: None,
            });
        }
    }
    Ok(Checkpoint {
        format: "npz".into(),
        tensors,
        ..Checkpoint::default()
    })
}

/// `None` for text and dates, which are no tensors in a pickle either.
fn array(archive: &Archive, name: &str) -> Result<Option<Tensor>> {
    static HEADER: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?s-u)^\x93NUMPY(?:\x01...|[\x02\x03].....)\{'descr': (?:'(.)([^']*)'|\[.*?\]), 'fortran_order': (True|False), 'shape': \(([0-9L, ]*)\),? *\} *\n").expect("a valid pattern")
    });
    let corrupt = || error!(Damaged, "its header is not what NumPy writes");
    let head = archive.head(name, LONGEST_HEADER)?;
    let header = HEADER.captures(&head).ok_or_else(corrupt)?;
    let part = |number| header.get(number).map_or(&[][..], |part| part.as_bytes());
    let sizes = String::from_utf8_lossy(part(4));
    // Python 2 ends a size in `L`.
    let shape: Option<Dims> = sizes
        .split([',', ' ', 'L'])
        .filter(|size| !size.is_empty())
        .map(|size| size.parse().ok())
        .collect();
    let shape = shape.ok_or_else(corrupt)?;
    check_shape(&shape)?;
    let dtype = match (dtype_of(part(2)), part(2)) {
        (Some(dtype), _) => dtype,
        (None, [b'U' | b'S' | b'M' | b'm', ..]) => return Ok(None),
        (None, _) => {
            let error = error!(
                Unsupported,
                "it holds objects, records or a dtype that torch lacks; save each numeric array under a name of its own"
            );
            return Ok(Some(Tensor::unreadable(DType::U8, &shape, error)));
        }
    };
    let header_len = header.get_match().len();
    if !header_len.is_multiple_of(dtype.size()) {
        bail!(Damaged, "its elements are not aligned as NumPy aligns them");
    }
    let elements = Elements::new(dtype, part(1) == b">", shape, part(3) == b"True");
    let layout = Layout {
        offset: header_len / dtype.size(),
        ..Layout::contiguous(&elements.stored_shape)
    };
    elements
        .arranged(Tensor::stored(
            archive.storage(archive.entry(name)?),
            dtype,
            layout,
        )?)
        .map(Some)
}
