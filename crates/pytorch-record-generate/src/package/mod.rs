//! The files of the crate.

mod library;
pub mod programs;

use std::fs;
use std::path::{Path, PathBuf};

use rayon::prelude::*;
use toml_writer::ToTomlValue;

use crate::error::{Result, bail, error, printable};
use crate::model::{Model, ROOT};
use crate::print::{format::formatted, imports};
use crate::weights::Loading;
use crate::{GenerateArgs, Generated, names, runtime};

/// The crate would hide these from its own binary and test.
const OTHER_CRATES: [&str; 12] = [
    "alloc",
    "build",
    "burn",
    "core",
    "deps",
    "examples",
    "incremental",
    "proc_macro",
    "pytorch_record",
    "safetensors",
    "std",
    "test",
];

pub struct Package {
    pub name: String,
    /// The struct of the whole model.
    pub root: String,
    pub notes: Vec<String>,
    /// By their paths in the crate.
    pub constants: Vec<(String, Vec<u8>)>,
    structs: usize,
    manifest: String,
    /// Rust, by its path in the crate.
    sources: Vec<(String, String)>,
    /// Those that `lib.rs` declares.
    modules: Vec<&'static str>,
}

impl Package {
    pub fn new(
        model: &Model,
        model_files: Vec<(String, String)>,
        args: &GenerateArgs,
    ) -> Result<Self> {
        let name = crate_name(&args.out);
        let library = library::dependency(args.library.as_deref(), &args.out)?;
        let helpers = runtime::needed_by(
            &model_files
                .iter()
                .map(|(_, text)| text.as_str())
                .collect::<String>(),
        );
        let mut package = Self {
            manifest: format!(
                include_str!("../templates/Cargo.toml.txt"),
                name = name.to_toml_value(),
                library = library,
                sources = feature_for(args.weights.as_deref()),
            ),
            name,
            root: model.type_name(
                model[ROOT]
                    .field_type
                    .as_ref()
                    .expect("the root is a struct"),
            ),
            notes: Vec::new(),
            constants: Vec::new(),
            structs: model.structs.len(),
            sources: model_files
                .into_iter()
                .map(|(file, text)| (format!("src/model/{file}"), text))
                .collect(),
            modules: vec!["model"],
        };
        if !helpers.is_empty() {
            let imports = imports::for_helpers(&helpers);
            package.add_source(
                "ops",
                format!(
                    "//! What Burn lacks, or does otherwise than PyTorch.\n\n{imports}\n{helpers}"
                ),
            );
        }
        Ok(package)
    }

    pub fn add_file(&mut self, path: &str, text: String) {
        self.sources.push((path.into(), text));
    }

    pub fn add_source(&mut self, module: &'static str, text: String) {
        self.modules.push(module);
        self.add_file(&format!("src/{module}.rs"), text);
    }

    /// It comes after the modules.
    pub fn add_library(&mut self, loading: Option<&Loading>, args: &GenerateArgs) {
        let modules: String = self
            .modules
            .iter()
            .map(|module| format!("mod {module};\n"))
            .collect();
        let Some(loading) = loading else {
            return self.add_file(
                "src/lib.rs",
                format!(
                    include_str!("../templates/lib_without_weights.rs.txt"),
                    root = self.root,
                    modules = modules
                ),
            );
        };
        let text = format!(
            include_str!("../templates/lib.rs.txt"),
            root = self.root,
            modules = modules,
            weights = path_literal(&loading.source, &args.out),
            rules = loading.calls.concat(),
        );
        self.add_file("src/lib.rs", text);
    }

    pub fn write(self, args: &GenerateArgs) -> Result<Generated> {
        let format = |(path, text): &(String, String)| {
            Ok((path.clone(), formatted(path, text)?.into_bytes()))
        };
        let mut files: Vec<_> = self.sources.par_iter().map(format).collect::<Result<_>>()?;
        let of_model = files
            .iter()
            .filter(|(path, _)| path.starts_with("src/model/"));
        let model_lines = of_model
            .flat_map(|(_, text)| text)
            .filter(|&&byte| byte == b'\n')
            .count();
        files.push(("Cargo.toml".into(), self.manifest.into()));
        files.extend(self.constants);
        if !args.out.join(".gitignore").exists() {
            files.push((".gitignore".into(), "/target\n".into()));
        }
        let files: Vec<_> = files
            .into_iter()
            .map(|(path, bytes)| (args.out.join(path), bytes))
            .collect();
        let shown = |path: &Path| printable(&path.to_string_lossy());
        if let Some((path, _)) = files
            .iter()
            .find(|(path, _)| !args.overwrite && path.symlink_metadata().is_ok())
        {
            bail!(
                "{} exists; choose another --out, or pass --force to replace the generated files",
                shown(path)
            );
        }
        for (path, bytes) in &files {
            let written = path
                .parent()
                .map_or(Ok(()), fs::create_dir_all)
                .and_then(|()| fs::write(path, bytes));
            written.map_err(|cause| error!("cannot write {}: {cause}", shown(path)))?;
        }
        Ok(Generated {
            out: args.out.clone(),
            root: self.root,
            structs: self.structs,
            model_lines,
            notes: self.notes,
        })
    }
}

fn crate_name(out: &Path) -> String {
    let name = names::snake(
        &resolved(out)
            .file_name()
            .unwrap_or_default()
            .to_string_lossy(),
    );
    if OTHER_CRATES.contains(&name.as_str()) || name.ends_with('_') {
        format!("{}_port", name.trim_end_matches('_'))
    } else {
        name
    }
}

/// The library's feature that opens the weights. Any port may be pointed at the Hub.
fn feature_for(weights: Option<&Path>) -> &'static str {
    let scheme = weights.and_then(|source| source.to_str()?.trim().split_once("://"));
    match scheme
        .map(|(scheme, _)| scheme.to_ascii_lowercase())
        .as_deref()
    {
        None | Some("hf" | "https" | "http") => "hub",
        Some(_) => "object-store",
    }
}

/// Absolute and without links, as far as it exists.
fn resolved(path: &Path) -> PathBuf {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
    let resolve = |existing: &Path| {
        Some(
            existing
                .canonicalize()
                .ok()?
                .join(path.strip_prefix(existing).ok()?),
        )
    };
    path.ancestors()
        .find_map(resolve)
        .map_or(path.clone(), |whole| whole.components().collect())
}

/// A relative path, as seen from the crate's folder. Any other source stays as it is.
fn seen_from(out: &Path, path: &Path) -> String {
    let is_local = path.is_relative() && path.exists();
    let relative = is_local
        .then(|| pathdiff::diff_paths(resolved(path), resolved(out)))
        .flatten();
    match relative.as_deref().unwrap_or(path).to_string_lossy() {
        same if same.is_empty() => ".".into(),
        other => other.into(),
    }
}

fn path_literal(path: &Path, out: &Path) -> String {
    format!("{:?}", seen_from(out, path))
}
