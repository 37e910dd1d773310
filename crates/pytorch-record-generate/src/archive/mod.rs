//! Reads what `torch.export.save` wrote, from torch 2.6 on.

mod aliases;
pub mod constants;
mod formula;
mod nodes;
mod schema;
mod signature;

use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use zip::ZipArchive;
use zip::read::{ArchiveOffset, Config};

use crate::error::{Result, bail, error};
use crate::graph::Graph;

/// Of the program's JSON, and of one constant.
const LARGEST_ENTRY: u64 = 1 << 30;
const FIRST_PROGRAM: &str = "serialized_exported_program.json";

/// What our own `export` adds.
const FACTS: &str = "pytorch_record.json";

pub struct Archive {
    zip: ZipArchive<File>,
    /// The top folder, with its slash.
    root: String,
    program: String,
}

impl Archive {
    /// `None` if it is a checkpoint of any other kind.
    pub fn open(path: &Path) -> Option<Self> {
        let file = path.is_file().then(|| File::open(path))?.ok()?;
        // A search for the start would find the sample inputs, which are a zip too.
        let zip = ZipArchive::with_config(
            Config {
                archive_offset: ArchiveOffset::Known(0),
            },
            file,
        )
        .ok()?;
        let is_program = |name: &String| {
            let in_folder = name.rsplit('/').nth(1) == Some("models") && name.ends_with(".json");
            in_folder || name == FIRST_PROGRAM
        };
        let program = zip
            .file_names()
            .flatten()
            .map(String::from)
            .find(is_program)?;
        let root = program
            .rsplit_once("models/")
            .map_or("", |(root, _)| root)
            .into();
        Some(Self { zip, root, program })
    }

    /// `notes` gets what the user should know about it.
    pub fn graph(&mut self, notes: &mut Vec<String>) -> Result<Graph> {
        let json = self.read(&self.program.clone())?.unwrap_or_default();
        let program: schema::Program = serde_json::from_slice(&json).map_err(|cause| {
            error!(
                "its program cannot be read ({}); export it with torch 2.6 or newer",
                crate::error::printable(&cause.to_string())
            )
        })?;
        if program.schema_version.major != schema::MAJOR_VERSION {
            bail!(
                "its schema has version {}, not {}",
                program.schema_version.major,
                schema::MAJOR_VERSION
            );
        }
        let mut graph = signature::read(&program, notes)?;
        let facts = self
            .read(&format!("{}extra/{FACTS}", self.root))?
            .or(self.read(&format!("extra_files/{FACTS}"))?);
        let facts: schema::Facts = facts
            .and_then(|json| serde_json::from_slice(&json).ok())
            .unwrap_or_default();
        graph.traced_names = facts.traced_names;
        for (input, dim) in facts.above_one {
            let size = graph
                .inputs
                .get(input)
                .and_then(|input| graph.values.shape(input.id).get(dim).cloned());
            graph.above_one.extend(size);
        }
        Ok(graph)
    }

    /// The parameters that take no gradient while others do, such as a table of sines. Early
    /// archives do not tell.
    pub fn fixed_parameters(&mut self) -> Result<HashSet<String>> {
        let config = self.read(&format!(
            "{}data/weights/model_weights_config.json",
            self.root
        ))?;
        let payloads =
            config.and_then(|config| serde_json::from_slice::<schema::Payloads>(&config).ok());
        let is_trained = |payload: &schema::Payload| {
            payload
                .tensor_meta
                .as_ref()
                .is_some_and(|meta| meta.requires_grad)
        };
        let mut all = payloads
            .map(|payloads| payloads.config)
            .filter(|all| all.values().any(is_trained))
            .unwrap_or_default();
        all.retain(|_, payload| payload.tensor_meta.is_some() && !is_trained(payload));
        Ok(all.into_keys().collect())
    }

    fn read(&mut self, name: &str) -> Result<Option<Vec<u8>>> {
        let Some(index) = self.zip.index_for_name(name) else {
            return Ok(None);
        };
        let damaged =
            |cause: &dyn std::fmt::Display| error!("corrupt archive: {cause}; export it again");
        let entry = self.zip.by_index(index).map_err(|cause| damaged(&cause))?;
        if entry.size() > LARGEST_ENTRY.min(entry.compressed_size().saturating_mul(1100)) {
            bail!("an entry is over the limit of 1 GiB, or inflates more than any can");
        }
        let mut bytes = Vec::new();
        entry
            .take(LARGEST_ENTRY)
            .read_to_end(&mut bytes)
            .map_err(|cause| damaged(&cause))?;
        Ok(Some(bytes))
    }
}
