//! TorchScript keeps state and other attributes in one dict; only a class's source says which
//! tensors are state.

use std::sync::LazyLock;

use foldhash::HashMap;
use regex::Regex;

use crate::error::Result;
use crate::format::pickle::{Object, Pickle};
use crate::format::zip::Archive;
use crate::key::Key;

static DECLARATION: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?m)^class (?<class>\w+)(?<module>\(Module\))?|^  __(?:parameters|buffers)__ = \[(?<names>.*)\]")
        .expect("a valid pattern")
});

/// The parameters and then the buffers of each module class.
pub struct Classes(HashMap<String, Vec<String>>);

impl Classes {
    pub fn read(archive: &Archive, root: &str, pickle: &Pickle) -> Result<Self> {
        let modules = pickle.objects().iter().filter_map(|object| match object {
            Object::Global(name) if name.starts_with("__torch__.") => Some(Key(name).parent().0),
            _ => None,
        });
        let mut classes = HashMap::<_, Vec<_>>::default();
        for module in modules.collect::<std::collections::BTreeSet<_>>() {
            let file = format!("{root}code/{}.py", module.replace('.', "/"));
            // Classes written in C++ have no source.
            if module.starts_with("__torch__.torch.classes.") && !archive.holds(&file) {
                continue;
            }
            let mut current = None;
            for found in DECLARATION.captures_iter(&String::from_utf8_lossy(&archive.read(&file)?))
            {
                if let Some(class) = found.name("class") {
                    current = found
                        .name("module")
                        .map(|_| format!("{module}.{}", class.as_str()));
                }
                if let Some(class) = &current {
                    let names = found
                        .name("names")
                        .map_or("", |names| names.as_str())
                        .split('"')
                        .skip(1)
                        .step_by(2);
                    classes
                        .entry(class.clone())
                        .or_default()
                        .extend(names.map(String::from));
                }
            }
        }
        Ok(Self(classes))
    }

    /// `None` if the class is not a module.
    pub fn state_names(&self, class: &str) -> Option<&[String]> {
        self.0.get(class).map(Vec::as_slice)
    }
}
