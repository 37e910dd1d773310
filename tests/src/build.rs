//! Checkpoints written by hand, for inputs that torch would never write.

use std::collections::BTreeMap;
use std::io::{Cursor, Write};

use pytorch_record::{DType, LoadArgs};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use zip::CompressionMethod;
use zip::write::SimpleFileOptions;

use crate::Values;

pub fn safetensors<K: AsRef<str>>(tensors: impl IntoIterator<Item = (K, Values)>) -> Vec<u8> {
    let tensors: Vec<_> = tensors.into_iter().collect();
    let views = tensors
        .iter()
        .map(|(key, values)| (key.as_ref(), tensor_view(values)));
    safetensors::serialize(views, None).unwrap()
}

pub fn tensor_view(values: &Values) -> TensorView<'_> {
    let dtype = match values.dtype {
        DType::F8E4M3 => Dtype::F8_E4M3,
        other => serde_json::from_value(other.to_string().to_uppercase().into()).unwrap(),
    };
    TensorView::new(dtype, values.shape.clone(), &values.bytes).unwrap()
}

/// A source of f32 tensors that all differ.
pub fn shapes<K: AsRef<str>, S: AsRef<[usize]>>(
    tensors: impl IntoIterator<Item = (K, S)>,
) -> LoadArgs {
    LoadArgs::from_bytes(safetensors(
        tensors
            .into_iter()
            .zip(0..)
            .map(|((key, shape), n)| (key, Values::counting(shape.as_ref(), 1000 * n))),
    ))
}

/// The same with other values, which say nothing about how the two pair up.
pub fn other_shapes<K: AsRef<str>, S: AsRef<[usize]>>(
    tensors: impl IntoIterator<Item = (K, S)>,
) -> LoadArgs {
    shapes(tensors).with_add("", 0.5)
}

pub fn zip(entries: &[(&str, &[u8])], method: CompressionMethod) -> Vec<u8> {
    let mut writer = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, data) in entries {
        writer
            .start_file(
                *name,
                SimpleFileOptions::default().compression_method(method),
            )
            .unwrap();
        writer.write_all(data).unwrap();
    }
    writer.finish().unwrap().into_inner()
}

/// A folder's files, each with `prefix` before its name.
pub fn zip_of_folder(folder: &std::path::Path, prefix: &str) -> Vec<u8> {
    let read = |entry: std::fs::DirEntry| {
        (
            format!("{prefix}{}", entry.file_name().display()),
            std::fs::read(entry.path()).unwrap(),
        )
    };
    let files: Vec<_> = folder
        .read_dir()
        .unwrap()
        .map(Result::unwrap)
        .map(read)
        .collect();
    let entries: Vec<_> = files
        .iter()
        .map(|(name, bytes)| (name.as_str(), bytes.as_slice()))
        .collect();
    zip(&entries, CompressionMethod::DEFLATE)
}

/// A torch zip of one pickled object and the storage `0`.
pub fn torch_zip(object: &[u8], storage: &[u8]) -> Vec<u8> {
    let pickle = [b"\x80\x02", object, b"."].concat();
    zip(
        &[
            ("archive/data.pkl", &pickle),
            ("archive/data/0", storage),
            ("archive/version", b"3\n"),
        ],
        CompressionMethod::STORE,
    )
}

/// A state dict of f32 tensors, as `torch.save` lays it out.
pub fn torch_save(tensors: &BTreeMap<String, Values>) -> Vec<u8> {
    let described = |(number, values): (usize, &Values)| {
        let shape = &values.shape;
        let strides: Vec<usize> = (1..=shape.len())
            .map(|dim| shape[dim..].iter().product())
            .collect();
        view_of(&number.to_string(), "Float", 0, shape, &strides)
    };
    let views: Vec<_> = tensors.values().enumerate().map(described).collect();
    let items: Vec<_> = tensors
        .keys()
        .zip(&views)
        .map(|(key, view)| (key.as_str(), &view[..]))
        .collect();
    let pickle = [b"\x80\x02", &dict(&items)[..], b"."].concat();
    let names: Vec<_> = (0..tensors.len())
        .map(|number| format!("archive/data/{number}"))
        .collect();
    let mut entries = vec![("archive/data.pkl", &pickle[..])];
    entries.extend(
        names
            .iter()
            .zip(tensors.values())
            .map(|(name, values)| (name.as_str(), &values.bytes[..])),
    );
    entries.push(("archive/version", b"3\n"));
    zip(&entries, CompressionMethod::STORE)
}

/// Flips one bit where `bytes` first holds `content`.
pub fn damage(bytes: &mut [u8], content: &[u8]) {
    let position = bytes
        .windows(content.len())
        .position(|window| window == content)
        .unwrap();
    bytes[position] ^= 1;
}

pub fn text(text: &str) -> Vec<u8> {
    [
        b"X",
        &(text.len() as u32).to_le_bytes()[..],
        text.as_bytes(),
    ]
    .concat()
}

pub fn dict(items: &[(&str, &[u8])]) -> Vec<u8> {
    [
        b"}(".to_vec(),
        items
            .iter()
            .flat_map(|(key, value)| [&text(key), *value].concat())
            .collect(),
        b"u".to_vec(),
    ]
    .concat()
}

/// A view of the storage `0`, whose class is `torch.<class>Storage`.
pub fn view(class: &str, offset: usize, shape: &[usize], strides: &[usize]) -> Vec<u8> {
    view_of("0", class, offset, shape, strides)
}

fn view_of(
    storage: &str,
    class: &str,
    offset: usize,
    shape: &[usize],
    strides: &[usize],
) -> Vec<u8> {
    let tuple = |dims: &[usize]| {
        format!(
            "({}t",
            dims.iter()
                .map(|dim| format!("I{dim}\n"))
                .collect::<String>()
        )
    };
    let storage = format!("(Vstorage\nctorch\n{class}Storage\nV{storage}\nVcpu\nI0\ntQ");
    format!(
        "ctorch._utils\n_rebuild_tensor_v2\n({storage}I{offset}\n{}{}I00\n}}tR",
        tuple(shape),
        tuple(strides)
    )
    .into_bytes()
}
