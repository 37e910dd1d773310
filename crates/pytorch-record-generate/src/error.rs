//! Why nothing was generated.

use std::fmt;

/// The result of generating.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a port could not be written, and what to do about it.
pub struct Error(pub(crate) String);

macro_rules! error {
    ($($message:tt)*) => { $crate::error::Error(format!($($message)*)) };
}

macro_rules! bail {
    ($($message:tt)*) => { return Err($crate::error::error!($($message)*)) };
}

pub(crate) use {bail, error};

/// Text from an archive, as one harmless line.
pub fn printable(text: &str) -> String {
    const LONGEST: usize = 200;
    let shown = text.chars().take(LONGEST);
    shown
        .flat_map(|c| {
            if "\\'\"".contains(c) {
                vec![c]
            } else {
                c.escape_debug().collect()
            }
        })
        .collect()
}

impl From<pytorch_record::Error> for Error {
    fn from(error: pytorch_record::Error) -> Self {
        Self(error.to_string())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Error {}
