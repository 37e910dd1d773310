//! Tells a file's kind from its first bytes. Extensions mean nothing.

use crate::error::{Result, bail, truncated};
use crate::io::Blob;

/// Enough for a tar header.
pub const HEAD_BYTES: u64 = 512;

#[derive(Clone, Copy, PartialEq)]
pub enum Content {
    Zip,
    Safetensors,
    Pickle,
    Tar,
    Gzip,
    Json,
}

const EXPORT: &str = "use the model's PyTorch or safetensors weights";
pub const JOBLIB: &str = "load it with joblib in Python, and save its tensors with torch.save";
const UNPACK: &str = "unpack it first";

/// Signatures of what people mistake for checkpoints.
const OTHERS: &[(&[u8], &str, &str)] = &[
    (
        b"version https://git-lfs",
        "a Git LFS pointer",
        "run `git lfs pull` to fetch them",
    ),
    (
        b"GGUF",
        "a GGUF file",
        "read it with candle_core::quantized::gguf_file, or use the original weights",
    ),
    (b"lmgg", "a GGML file", EXPORT),
    (
        b"\x89HDF",
        "an HDF5 file, as Keras and TensorFlow write",
        EXPORT,
    ),
    (
        b"\x93NUMPY",
        "a NumPy .npy file",
        "save the array with numpy.savez or torch.save",
    ),
    (b"ZF0x", "a joblib dump", JOBLIB),
    (
        b"\x04\x22\x4d\x18",
        "an LZ4 archive, as joblib may write",
        UNPACK,
    ),
    (
        b"\x5d\x00\x00",
        "an LZMA archive, as joblib may write",
        UNPACK,
    ),
    (
        b"NRUB",
        "a burnpack file",
        "load it with Burn's Module::load_file",
    ),
    (b"7z\xbc\xaf", "a 7z archive", UNPACK),
    (b"Rar!", "a RAR archive", UNPACK),
    (b"\xfd7zXZ", "an xz archive", UNPACK),
    (b"BZh", "a bzip2 archive", UNPACK),
    (b"\x28\xb5\x2f\xfd", "a zstd archive", UNPACK),
];

pub fn identify(blob: &Blob) -> Result<Content> {
    identify_head(&blob.head(HEAD_BYTES)?)
}

pub fn identify_head(head: &[u8]) -> Result<Content> {
    let text = String::from_utf8_lossy(head);
    let text = text.trim_start_matches('\u{feff}').trim_start();
    Ok(match head {
        [] => bail!(
            Damaged,
            "the file is empty (0 bytes); download or copy it again"
        ),
        [_, _, _, _, _, 0, 0, 0, b'{', ..] => Content::Safetensors,
        [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => Content::Zip,
        [0x1f, 0x8b, ..] => Content::Gzip,
        [0x80, 2..=9, ..] => Content::Pickle,
        _ if head.get(257..262) == Some(b"ustar") => Content::Tar,
        // Protocols 0 and 1 have no signature; these open a dict, a list, a tuple, a call or the
        // legacy stream.
        [b'(', b'd' | b'l' | b'c' | b'X' | b'U', ..]
        | [b'}' | b']', b'q' | b'(' | b'.', ..]
        | [b'L', b'1', ..] => Content::Pickle,
        [b'c', ..]
            if text
                .split('\n')
                .take(2)
                .filter(|line| is_python_name(line))
                .count()
                == 2 =>
        {
            Content::Pickle
        }
        _ if text.starts_with('{')
            || head.iter().take(4).any(|&byte| byte == b'{') && text.contains("\0\"") =>
        {
            Content::Json
        }
        _ => return Err(refusal(head, text)),
    })
}

fn is_python_name(line: &str) -> bool {
    !line.is_empty()
        && line
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'.'))
}

fn refusal(head: &[u8], text: &str) -> crate::Error {
    let other = OTHERS
        .iter()
        .find(|other| head.starts_with(other.0))
        .map(|other| (other.1, other.2));
    let (what, fix) = match head {
        _ if let Some(other) = other => other,
        [
            0x08,
            1..=32,
            0x12 | 0x1a | 0x22 | 0x28 | 0x32 | 0x3a | 0x42,
            ..,
        ] => ("an ONNX model", "import it with burn-onnx or candle-onnx"),
        [0x78, 0x01 | 0x5e | 0x9c | 0xda, ..] => {
            ("a zlib stream, as a compressed joblib dump is", JOBLIB)
        }
        _ if text.starts_with('<') => (
            "an HTML or XML web page",
            "the download failed, so check its address and login",
        ),
        _ if head.iter().all(|&byte| byte == 0) => {
            return truncated("the file starts with nothing but zeros");
        }
        _ if head.len() < 9 => {
            return truncated(format_args!("the file has only {} bytes", head.len()));
        }
        _ => {
            let start = head[..head.len().min(40)].escape_ascii();
            return crate::error::error!(
                Unsupported,
                "not a PyTorch or safetensors checkpoint: it starts with \"{start}\""
            );
        }
    };
    crate::error::error!(Unsupported, "{what}, not PyTorch weights; {fix}")
}
