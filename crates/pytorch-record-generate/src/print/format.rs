//! Lays out generated Rust.

use std::io::Write;
use std::process::{Command, Stdio};

use crate::error::{Result, error};

/// As rustfmt does, if it is installed. That also keeps the blank lines.
pub fn formatted(path: &str, text: &str) -> Result<String> {
    let parsed = syn::parse_file(text).map_err(|cause| {
        error!("the generated {path} is not Rust ({cause}); this is a fault of the generator")
    })?;
    let text = without_repeated_names(text);
    Ok(rustfmt(&text).unwrap_or_else(|| prettyplease::unparse(&parsed)))
}

/// `logits: logits` in a struct's literal is `logits`.
fn without_repeated_names(text: &str) -> String {
    static FIELD: std::sync::LazyLock<regex::Regex> = std::sync::LazyLock::new(|| {
        regex::Regex::new(r"\b(\w+): (\w+)(,| \})").expect("a valid pattern")
    });
    FIELD
        .replace_all(text, |field: &regex::Captures<'_>| {
            if field[1] == field[2] {
                [&field[1], &field[3]].concat()
            } else {
                field[0].into()
            }
        })
        .into()
}

fn rustfmt(text: &str) -> Option<String> {
    // A user's own settings may lie in the working folder, and the crate will not be there.
    let mut child = Command::new("rustfmt")
        .args(["--edition", "2024"])
        .current_dir(std::env::temp_dir())
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .ok()?;
    child.stdin.take()?.write_all(text.as_bytes()).ok()?;
    let output = child
        .wait_with_output()
        .ok()
        .filter(|output| output.status.success())?;
    String::from_utf8(output.stdout).ok()
}
