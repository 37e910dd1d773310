//! Sources on a server: the Hub, the web and object stores. Each is a folder whose files are read by
//! range. No message quotes a server or an address, since either can carry a token.

mod address;
#[cfg(feature = "object-store")]
mod bucket;
#[cfg(feature = "hub")]
mod companions;
#[cfg(feature = "hub")]
mod http;
#[cfg(feature = "hub")]
mod hub;
#[cfg(feature = "hub")]
mod runtime;
#[cfg(feature = "hub")]
mod web;

use std::sync::Arc;

pub use address::{Address, shown};

use super::folder::Folder;
use crate::error::{Result, bail};
use crate::progress::Progress;

/// Is given the folder that an address names or lies in, and its file if it names one.
pub type Work<'a, T> = &'a dyn Fn(Arc<dyn Folder>, Option<&str>) -> Result<T>;

#[cfg_attr(not(feature = "hub"), allow(unused_variables))]
pub fn with_folder<T>(
    address: Address<'_>,
    progress: Option<&Progress>,
    work: Work<'_, T>,
) -> Result<T> {
    let scheme = address.scheme.to_ascii_lowercase();
    let feature = match scheme.as_str() {
        "hf" | "https" | "http" => "hub",
        "s3" | "s3a" | "gs" | "az" => "object-store",
        _ => bail!(
            Usage,
            "a source is a path, or starts with hf://, https://, http://, s3://, gs:// or az://"
        ),
    };
    match (feature, scheme.as_str()) {
        #[cfg(feature = "hub")]
        (_, "hf") => hub::with_repository(hub::Address::parse(address.rest)?, progress, work),
        #[cfg(feature = "hub")]
        ("hub", _) => {
            let url = web::parse(address)?;
            match hub::Address::of_page(&url) {
                Some(page) => hub::with_repository(page?, progress, work),
                None => web::with_folder(url, progress, work),
            }
        }
        #[cfg(feature = "object-store")]
        ("object-store", _) => bucket::with_folder(&scheme, address, progress, work),
        _ => bail!(
            Usage,
            "{scheme}:// needs the `{feature}` feature: cargo add pytorch-record --features {feature}"
        ),
    }
}
