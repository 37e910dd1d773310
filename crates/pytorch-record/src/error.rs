//! The one public error.

use std::any::Any;
use std::fmt::{self, Display};
use std::io;
use std::sync::Arc;

use crate::text::escape;

/// A `Result` whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, where, and how to fix it. `Debug` prints the same text as `Display`.
///
/// [`kind`](Self::kind) is for branching, [`report`](Self::report) gives a misfit as data, and
/// [`source`](std::error::Error::source) gives the error of the system or framework behind it.
#[derive(Clone)]
pub struct Error(Arc<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
    /// Data of a higher layer, which this module must not name.
    attachment: Option<Arc<dyn Any + Send + Sync>>,
}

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
    /// A request to the Hugging Face Hub failed.
    Hub,
    /// A request to another server or to an object store failed.
    Network,
    /// The progress callback asked to stop.
    Interrupted,
    /// A device refused a tensor, as when a GPU is out of memory.
    Device,
    /// A Candle model's builder failed for a reason of its own, such as a bad setting.
    Model,
}

impl Error {
    /// The broad cause, for callers that branch on it.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Every constructor escapes its text, so nothing from a file can steer a terminal.
    pub(crate) fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self(Arc::new(Details {
            kind,
            message: escape(&message.to_string()).into_owned(),
            source: None,
            attachment: None,
        }))
    }

    /// Adds further lines to the message.
    pub(crate) fn with_lines(mut self, lines: impl IntoIterator<Item = impl Display>) -> Self {
        let message = &mut Arc::make_mut(&mut self.0).message;
        for line in lines {
            message.push('\n');
            message.push_str(&escape(&line.to_string()));
        }
        self
    }

    /// Names the file, key or rule that the error concerns.
    pub(crate) fn within(mut self, place: impl Display) -> Self {
        let place = escape(&place.to_string()).into_owned();
        let message = &mut Arc::make_mut(&mut self.0).message;
        // A file that has named itself is named once.
        let file = place.rsplit('/').next().unwrap_or_default();
        let named = [&place, file].map(|name| format!("{name}: "));
        let rest = named.iter().find_map(|prefix| message.strip_prefix(prefix));
        *message = format!("{place}: {}", rest.unwrap_or(message));
        self
    }

    pub(crate) fn caused_by(
        mut self,
        source: impl std::error::Error + Send + Sync + 'static,
    ) -> Self {
        Arc::make_mut(&mut self.0).source = Some(Arc::new(source));
        self
    }

    pub(crate) fn with_attachment(mut self, data: impl Any + Send + Sync) -> Self {
        Arc::make_mut(&mut self.0).attachment = Some(Arc::new(data));
        self
    }

    pub(crate) fn attachment<T: Any>(&self) -> Option<&T> {
        self.0.attachment.as_deref()?.downcast_ref()
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Display::fmt(self, f)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.0.source.as_deref()?)
    }
}

// Nothing in an error changes once it is shared, so a panic cannot leave one half made.
impl std::panic::UnwindSafe for Error {}
impl std::panic::RefUnwindSafe for Error {}

/// Words an I/O error. Our own errors come back whole after a trip through `io::Read`.
pub(crate) fn io_error(error: io::Error) -> Error {
    let error = match error.downcast::<Error>() {
        Ok(own) => return own,
        Err(error) => error,
    };
    let worded = match error.kind() {
        io::ErrorKind::UnexpectedEof => truncated("the data ends early"),
        io::ErrorKind::InvalidData | io::ErrorKind::InvalidInput => {
            Error::new(ErrorKind::Damaged, format_args!("corrupt data: {error}"))
        }
        _ => Error::new(ErrorKind::Io, &error),
    };
    worded.caused_by(error)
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
