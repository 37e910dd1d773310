//! Generates crates, and holds them to rustfmt, clippy and their own tests.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{Result, cargo, current_python, root, run, target};

/// Crates that are more than an archive with its own weights.
const OTHER_WAYS: [(&str, &str); 6] = [
    (
        "renamed",
        "tiny_gpt.pt2 --weights tiny_gpt_renamed.safetensors",
    ),
    (
        "stepped",
        "tiny_gpt.pt2 --weights tiny_gpt_stepped.safetensors",
    ),
    ("unfinished", "unportable.pt2 --allow-todo"),
    ("bare", "tiny_gpt.safetensors"),
    ("traced", "tiny_gpt.safetensors --trace tiny_gpt.trace-1.pt"),
    ("pickled", "tiny_gpt_pickled.pt"),
];

/// One run of `generate`.
struct Case {
    name: OsString,
    /// Where it runs.
    folder: PathBuf,
    arguments: Vec<OsString>,
}

impl Case {
    /// A `.source` beside the archive names its weights.
    fn of(archive: &Path) -> Self {
        let mut arguments = vec![archive.into()];
        if let Ok(source) = std::fs::read_to_string(archive.with_extension("source")) {
            arguments.extend(["--weights".into(), source.into()]);
        }
        Self {
            name: archive.file_stem().unwrap_or_default().into(),
            folder: root().into(),
            arguments,
        }
    }
}

pub fn of_fixtures(names: &[&str]) -> Result {
    let fixtures = root().join("tests/fixtures");
    let mut archives = [
        archives(&fixtures.join("exports"), names)?,
        archives(&fixtures.join("old_exports"), names)?,
    ]
    .concat();
    archives.retain(|archive| archive.with_extension("trace-1.pt").exists());
    let mut cases: Vec<_> = archives.iter().map(|archive| Case::of(archive)).collect();
    for (name, arguments) in OTHER_WAYS
        .into_iter()
        .filter(|(name, _)| names.is_empty() || names.contains(name))
    {
        cases.push(Case {
            name: name.into(),
            folder: fixtures.join("exports"),
            arguments: arguments.split(' ').map(Into::into).collect(),
        });
    }
    check_all(&cases)
}

pub fn of_architectures(kind: &str, names: &[&str]) -> Result {
    let folder = target().join("exports").join(kind);
    std::fs::create_dir_all(&folder).map_err(|error| error.to_string())?;
    let script = root().join("xtask/python/architectures.py");
    run(Command::new(current_python()?)
        .arg("-B")
        .arg(script)
        .arg(kind)
        .arg(&folder)
        .args(names))?;
    check_all(&Vec::from_iter(
        archives(&folder, names)?
            .iter()
            .map(|archive| Case::of(archive)),
    ))
}

pub fn speed() -> Result {
    let (source, folder) = (root().join("xtask/speed"), target().join("ports/speed"));
    let copy = || {
        std::fs::create_dir_all(&folder)?;
        let manifest = std::fs::read_to_string(source.join("Cargo.toml"))?;
        std::fs::write(
            folder.join("Cargo.toml"),
            manifest.replace("ROOT", &root().to_string_lossy()),
        )?;
        std::fs::copy(root().join("Cargo.lock"), folder.join("Cargo.lock"))?;
        std::fs::copy(source.join("main.rs"), folder.join("main.rs"))
    };
    copy().map_err(|error| error.to_string())?;
    run(cargo()
        .args(["run", "--release"])
        .current_dir(&folder)
        .env("CARGO_TARGET_DIR", target()))
}

fn archives(folder: &Path, names: &[&str]) -> Result<Vec<PathBuf>> {
    let entries = folder.read_dir().map_err(|error| error.to_string())?;
    let is_wanted = |path: &PathBuf| {
        let is_named = names.is_empty()
            || names
                .iter()
                .any(|name| path.file_stem() == Some(name.as_ref()));
        is_named && path.extension() == Some("pt2".as_ref())
    };
    let mut archives: Vec<_> = entries
        .flatten()
        .map(|entry| entry.path())
        .filter(is_wanted)
        .collect();
    archives.sort();
    Ok(archives)
}

fn check_all(cases: &[Case]) -> Result {
    run(cargo().args(["build", "--bin", "pytorch-record"]))?;
    let failure = |case: &Case| Some(format!("{}: {}", case.name.display(), check(case).err()?));
    let failures: Vec<_> = cases.iter().filter_map(failure).collect();
    println!(
        "ports: {} of {} pass",
        cases.len() - failures.len(),
        cases.len()
    );
    if failures.is_empty() && !cases.is_empty() {
        Ok(())
    } else {
        Err(failures.join("\n"))
    }
}

fn check(case: &Case) -> Result {
    let work = target().join("ports");
    let folder = work.join(&case.name);
    std::fs::remove_dir_all(&folder).ok();
    let mut generate = Command::new(target().join("debug/pytorch-record"));
    run(generate
        .current_dir(&case.folder)
        .arg("generate")
        .args(&case.arguments)
        .arg("--out")
        .arg(&folder))?;
    // With the workspace's versions, every port shares one build of Burn.
    std::fs::copy(root().join("Cargo.lock"), folder.join("Cargo.lock"))
        .map_err(|error| error.to_string())?;
    std::fs::copy(root().join("Cargo.lock"), work.join("first.lock"))
        .map_err(|error| error.to_string())?;
    let steps: [&[&str]; 3] = [
        &["fmt", "--check"],
        &["clippy", "--quiet", "--all-targets", "--", "-D", "warnings"],
        &["test", "--quiet", "--test", "pytorch"],
    ];
    for step in steps {
        // As the acceptance set's scorer builds them.
        run(cargo()
            .args(step)
            .current_dir(&folder)
            .env("CARGO_TARGET_DIR", work.join("target"))
            .env("CARGO_PROFILE_DEV_DEBUG", "false"))?;
    }
    Ok(())
}
