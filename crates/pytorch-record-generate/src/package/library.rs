//! Where a generated crate finds this library.

use std::path::Path;

use regex::Regex;
use toml_writer::ToTomlValue;

use super::seen_from;
use crate::error::{Result, bail, printable};

const IN_CLONE: &str = "crates/pytorch-record";

/// The keys of the dependency in `Cargo.toml`.
pub fn dependency(given: Option<&str>, out: &Path) -> Result<String> {
    match given {
        Some(url) if url.contains("://") => Ok(format!("git = {}", url.to_toml_value())),
        Some(folder) => match from_folder(Path::new(folder), out) {
            Some(dependency) => Ok(dependency),
            None => bail!(
                "{} is neither a clone of pytorch-record nor a git URL such as https://host/name",
                printable(folder)
            ),
        },
        None => {
            let clone = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2);
            let found = installations()
                .and_then(|list| from_git(&list))
                .or_else(|| from_folder(clone?, out));
            found.ok_or_else(|| crate::error::error!("the clone that this command was built in is gone; pass a clone or a git URL with --library"))
        }
    }
}

fn from_folder(folder: &Path, out: &Path) -> Option<String> {
    let is_library = |folder: &&Path| folder.join("src/recorder.rs").is_file();
    let in_clone = folder.join(IN_CLONE);
    let library = [&in_clone, folder].into_iter().find(is_library)?;
    Some(format!(
        "path = {}",
        seen_from(out, library).to_toml_value()
    ))
}

/// What `cargo install` keeps beside its `bin` folder.
fn installations() -> Option<String> {
    std::fs::read_to_string(
        std::env::current_exe()
            .ok()?
            .parent()?
            .with_file_name(".crates.toml"),
    )
    .ok()
}

/// Cargo may delete its checkout, so the port names the repository and the commit.
fn from_git(installations: &str) -> Option<String> {
    let entry = Regex::new(r#""pytorch-record-cli \S+ \(git\+([^?#\s]+)[^#\s]*#([0-9a-f]+)\)""#)
        .expect("a valid pattern");
    let (_, [url, commit]) = entry.captures(installations)?.extract();
    Some(format!(
        "git = {}, rev = {}",
        url.to_toml_value(),
        commit.to_toml_value()
    ))
}
