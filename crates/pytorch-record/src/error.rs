//! The one public error.

use std::fmt::{self, Display};
use std::sync::Arc;

use crate::text::escape;

/// A `Result` whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, where, and how to fix it. `Debug` prints the same text as `Display`.
#[derive(Clone)]
pub struct Error(Arc<(ErrorKind, String)>);

/// The broad cause of an [`Error`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The operating system refused to read or write.
    Io,
    /// The source is no checkpoint, or holds something that cannot be read.
    Unsupported,
    /// The source is cut short or corrupt, or it changed while it was open.
    Damaged,
    /// The source exceeds one of the stated limits.
    Limit,
    /// A rule, key or option is wrong, or a choice has to be made.
    Usage,
    /// A value does not fit the dtype asked for.
    Cast,
    /// The tensors do not fit the model, or a model's activations differ from their trace.
    Misfit,
    /// A download from the Hugging Face Hub failed.
    Hub,
    /// The progress callback asked to stop.
    Interrupted,
}

impl Error {
    /// The broad cause, for callers that branch on it.
    pub fn kind(&self) -> ErrorKind {
        self.0.0
    }

    /// Every constructor escapes its text, so nothing from a file can steer a terminal.
    pub(crate) fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self(Arc::new((kind, escape(&message.to_string()).into_owned())))
    }

    /// Adds further lines to the message.
    pub(crate) fn with_lines(self, lines: impl IntoIterator<Item = impl Display>) -> Self {
        let mut message = self.0.1.clone();
        for line in lines {
            message.push('\n');
            message.push_str(&escape(&line.to_string()));
        }
        Self(Arc::new((self.kind(), message)))
    }

    /// Names the file, key or rule that the error concerns.
    pub(crate) fn within(self, place: impl Display) -> Self {
        Self(Arc::new((
            self.kind(),
            format!("{}: {self}", escape(&place.to_string())),
        )))
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.1)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}

/// Words an I/O error. Our own errors come back whole after a trip through `io::Read`.
pub(crate) fn io_error(error: std::io::Error) -> Error {
    use std::io::ErrorKind::{InvalidData, InvalidInput, UnexpectedEof};
    error
        .downcast()
        .unwrap_or_else(|error: std::io::Error| match error.kind() {
            UnexpectedEof => truncated("the data ends early"),
            InvalidData | InvalidInput => {
                Error::new(ErrorKind::Damaged, format_args!("corrupt data: {error}"))
            }
            _ => Error::new(ErrorKind::Io, error),
        })
}

pub(crate) fn truncated(evidence: impl Display) -> Error {
    Error::new(
        ErrorKind::Damaged,
        format_args!("truncated: {evidence}; download or copy the file again"),
    )
}

macro_rules! error {
    ($kind:ident, $($message:tt)*) => {
        $crate::error::Error::new($crate::error::ErrorKind::$kind, format_args!($($message)*))
    };
}

macro_rules! bail {
    ($($arguments:tt)*) => { return Err($crate::error::error!($($arguments)*)) };
}

pub(crate) use {bail, error};
