//! Files, memory and files on a server, read by position from any thread.

use std::cell::RefCell;
use std::fs::{File, Metadata};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use super::remote::RemoteFile;
use crate::error::{Result, bail, io_error, truncated};

/// For less, the system call costs more than the copy.
pub const SMALL_READ: usize = 4 << 10;
/// Reading through a shorter gap is cheaper than another system call.
pub const GAP_BYTES: usize = 512;
const WINDOW_BYTES: u64 = 32 << 10;

thread_local!(static WINDOW: RefCell<Option<Window>> = const { RefCell::new(None) });

/// The bytes at and after the last small read.
#[derive(Default)]
struct Window {
    input: usize,
    start: u64,
    bytes: Vec<u8>,
}

pub enum Input {
    /// Without a handle, the file is opened for each read.
    File {
        path: PathBuf,
        handle: Option<File>,
        stamp: Stamp,
    },
    /// An unnamed temporary file.
    Spool(File),
    Memory(Arc<dyn AsRef<[u8]> + Send + Sync>),
    Remote(Arc<RemoteFile>),
}

/// What changes when a file is written to.
#[derive(PartialEq)]
pub struct Stamp {
    len: u64,
    modified: Option<SystemTime>,
}

/// A range of an input. Every parser reads through one, so that files, memory and nested archives
/// are alike.
#[derive(Clone)]
pub struct Blob {
    pub input: Arc<Input>,
    pub start: u64,
    pub len: u64,
}

/// A [`Blob`] as a stream.
pub struct Cursor {
    blob: Blob,
    position: u64,
}

impl From<Metadata> for Stamp {
    fn from(metadata: Metadata) -> Self {
        Self {
            len: metadata.len(),
            modified: metadata.modified().ok(),
        }
    }
}

impl Input {
    /// Fails if the file is no longer what was opened, so that a load never mixes two versions.
    pub fn check_unchanged(&self) -> Result<()> {
        let (path, handle, stamp) = match self {
            Self::File {
                path,
                handle,
                stamp,
            } => (path, handle, stamp),
            Self::Remote(file) => return file.check(),
            Self::Spool(_) | Self::Memory(_) => return Ok(()),
        };
        let metadata = handle
            .as_ref()
            .map_or_else(|| path.metadata(), File::metadata);
        if metadata.ok().map(Stamp::from).as_ref() != Some(stamp) {
            bail!(
                Damaged,
                "{} changed after it was opened; load it again once nothing writes to it",
                path.display()
            );
        }
        Ok(())
    }

    fn read_at(&self, position: u64, out: &mut [u8]) -> io::Result<()> {
        match self {
            Self::File {
                handle: Some(file),
                stamp,
                ..
            } if out.len() < SMALL_READ => WINDOW.with_borrow_mut(|window| match window {
                Some(window) => window.read(
                    std::ptr::from_ref(self).addr(),
                    file,
                    stamp.len,
                    position,
                    out,
                ),
                None => read_exact_at(file, position, out),
            }),
            Self::File {
                handle: Some(file), ..
            }
            | Self::Spool(file) => read_exact_at(file, position, out),
            Self::File { path, .. } => read_exact_at(&File::open(path)?, position, out),
            Self::Memory(bytes) => {
                let rest = (**bytes).as_ref().get(position as usize..);
                rest.unwrap_or_default().read_exact(out)
            }
            Self::Remote(file) => file.read_at(position, out).map_err(io::Error::other),
        }
    }
}

/// If `is_wanted`, serves this thread's small reads during `work` from larger ones. The inputs must
/// outlive the call.
pub fn reading_ahead<T>(is_wanted: bool, work: impl FnOnce() -> T) -> T {
    let outer = WINDOW.replace(is_wanted.then(Window::default));
    let outcome = work();
    WINDOW.set(outer);
    outcome
}

impl Window {
    fn read(
        &mut self,
        input: usize,
        file: &File,
        file_len: u64,
        position: u64,
        out: &mut [u8],
    ) -> io::Result<()> {
        let end = position + out.len() as u64;
        if input != self.input
            || position < self.start
            || end > self.start + self.bytes.len() as u64
        {
            self.input = 0;
            self.bytes
                .resize((file_len - position).min(WINDOW_BYTES) as usize, 0);
            read_exact_at(file, position, &mut self.bytes)?;
            (self.input, self.start) = (input, position);
        }
        out.copy_from_slice(&self.bytes[(position - self.start) as usize..][..out.len()]);
        Ok(())
    }
}

impl Blob {
    pub fn open(path: &Path, keep_open: bool) -> Result<Self> {
        // Opening a pipe would block.
        if !path.metadata().map_err(io_error)?.is_file() {
            bail!(Io, "not a regular file; save the data to a file first");
        }
        let file = File::open(path).map_err(io_error)?;
        let stamp = Stamp::from(file.metadata().map_err(io_error)?);
        let len = stamp.len;
        let input = Input::File {
            path: path.into(),
            handle: keep_open.then_some(file),
            stamp,
        };
        Ok(Self {
            input: Arc::new(input),
            start: 0,
            len,
        })
    }

    pub fn memory(bytes: Arc<dyn AsRef<[u8]> + Send + Sync>) -> Self {
        Self {
            len: (*bytes).as_ref().len() as u64,
            input: Arc::new(Input::Memory(bytes)),
            start: 0,
        }
    }

    /// The file that it is a range of, if any.
    pub fn path(&self) -> Option<&Path> {
        match &*self.input {
            Input::File { path, .. } => Some(path),
            Input::Spool(_) | Input::Memory(_) | Input::Remote(_) => None,
        }
    }

    /// The file that it is a range of, while that is on a server only.
    pub fn remote(&self) -> Option<&Arc<RemoteFile>> {
        match &*self.input {
            Input::Remote(file) if file.copy().is_none() => Some(file),
            _ => None,
        }
    }

    /// Its input, or the copy of that on this machine.
    #[cfg(feature = "burn")]
    pub fn nearest_input(&self) -> &Arc<Input> {
        match &*self.input {
            Input::Remote(file) => file.copy().map_or(&self.input, |copy| &copy.input),
            _ => &self.input,
        }
    }

    pub fn slice(&self, start: u64, len: u64) -> Result<Self> {
        self.check_range(start, len)?;
        Ok(Self {
            input: self.input.clone(),
            start: self.start + start,
            len,
        })
    }

    pub fn read_at(&self, start: u64, out: &mut [u8]) -> Result<()> {
        self.check_range(start, out.len() as u64)?;
        self.input
            .read_at(self.start + start, out)
            .map_err(io_error)
    }

    pub fn array<const N: usize>(&self, start: u64) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.read_at(start, &mut bytes).map(|()| bytes)
    }

    /// Up to `limit` bytes from the start.
    pub fn head(&self, limit: u64) -> Result<Vec<u8>> {
        let mut bytes = super::zeroed(self.len.min(limit) as usize)?;
        self.read_at(0, &mut bytes).map(|()| bytes)
    }

    pub fn cursor(&self, position: u64) -> Cursor {
        Cursor {
            blob: self.clone(),
            position,
        }
    }

    pub fn check_range(&self, start: u64, len: u64) -> Result<()> {
        match start.saturating_add(len) {
            end if end > self.len => Err(truncated(format_args!(
                "needs {end} bytes but has {}",
                self.len
            ))),
            _ => Ok(()),
        }
    }
}

impl Read for Cursor {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let len = self
            .blob
            .len
            .saturating_sub(self.position)
            .min(out.len() as u64) as usize;
        if len > 0 {
            self.blob
                .input
                .read_at(self.blob.start + self.position, &mut out[..len])?;
        }
        self.position += len as u64;
        Ok(len)
    }
}

impl Seek for Cursor {
    fn seek(&mut self, target: SeekFrom) -> io::Result<u64> {
        let position = match target {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(offset) => self.blob.len.checked_add_signed(offset),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}

#[cfg(unix)]
pub fn read_exact_at(file: &File, position: u64, out: &mut [u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, out, position)
}

#[cfg(unix)]
pub fn write_all_at(file: &File, position: u64, bytes: &[u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::write_all_at(file, bytes, position)
}

#[cfg(windows)]
pub fn read_exact_at(file: &File, position: u64, out: &mut [u8]) -> io::Result<()> {
    until_done(out.len(), |done| {
        std::os::windows::fs::FileExt::seek_read(file, &mut out[done..], position + done as u64)
    })
}

#[cfg(windows)]
pub fn write_all_at(file: &File, position: u64, bytes: &[u8]) -> io::Result<()> {
    until_done(bytes.len(), |done| {
        std::os::windows::fs::FileExt::seek_write(file, &bytes[done..], position + done as u64)
    })
}

#[cfg(windows)]
fn until_done(len: usize, mut step: impl FnMut(usize) -> io::Result<usize>) -> io::Result<()> {
    let mut done = 0;
    while done < len {
        done += Some(step(done)?)
            .filter(|&moved| moved > 0)
            .ok_or(io::ErrorKind::UnexpectedEof)?;
    }
    Ok(())
}
