//! Which of a source's tensors make up the state dict that a model was loaded from, and under
//! which keys.

use crate::format::Stored;
use crate::key::Key;
use crate::plan::{Plan, is_optimizer_state};
use crate::rewrite::history::roots;
use crate::rewrite::{Entry, Rewriter};

/// What `DataParallel` and `torch.compile` put into keys.
const PARALLEL: &str = "module.";
const COMPILED: &str = "_orig_mod.";

pub struct Branch<'a> {
    rewriter: &'a Rewriter,
    /// What the load took off the keys before the rules.
    stripped: String,
    /// The dict that holds the state dict, with its dot.
    pub container: String,
    /// That and the wrappers in it, which come off the keys for good.
    prefix: String,
}

impl<'a> Branch<'a> {
    pub fn of(rewriter: &'a Rewriter, plan: &Plan) -> Self {
        let reading = &plan.reading;
        let own_prefix = if reading.completed_from.is_some() {
            ""
        } else {
            &rewriter.prefix
        };
        let stripped = reading
            .top_level_key
            .as_ref()
            .map_or_else(|| own_prefix.into(), |key| Key(key).as_prefix());
        let mut branch = Self {
            rewriter,
            stripped,
            container: own_prefix.into(),
            prefix: own_prefix.into(),
        };

        let used = || {
            plan.matches
                .iter()
                .flatten()
                .map(|found| &reading.table.entries[found.entry])
        };
        let keys: Vec<_> = roots(used())
            .into_iter()
            .map(|entry| branch.whole_key(entry))
            .collect();
        let (Some(first), Some(first_used)) = (keys.first(), used().next()) else {
            return branch;
        };
        let holds_all = |prefix: &str| keys.iter().all(|key| key.starts_with(prefix));
        // A nested dict that the model has no name for is a wrapper. A flat prefix is a module.
        for ancestor in Key(first)
            .ancestors()
            .filter(|ancestor| ancestor.len() >= own_prefix.len())
        {
            let is_in_model = first_used
                .key
                .split('.')
                .any(|segment| segment == ancestor.leaf());
            if !is_in_model
                && rewriter.branches.iter().any(|known| *known == *ancestor)
                && holds_all(&ancestor.as_prefix())
            {
                branch.prefix = ancestor.as_prefix();
            }
        }
        branch.container = branch.prefix.clone();
        while let Some(longer) = [PARALLEL, COMPILED]
            .iter()
            .map(|wrapper| [&branch.prefix, *wrapper].concat())
            .find(|longer| holds_all(longer))
        {
            branch.prefix = longer;
        }
        branch
    }

    /// `None` for an entry outside the branch.
    pub fn key_of(&self, entry: &Entry) -> Option<String> {
        let key = self.whole_key(entry);
        let inside = key.strip_prefix(&self.prefix)?;
        Some(
            inside
                .split_inclusive('.')
                .filter(|segment| *segment != COMPILED)
                .collect(),
        )
    }

    /// The module that the load took the model to be, as `net.` of a Lightning module's `net.*`.
    pub fn module(&self) -> &str {
        self.stripped.strip_prefix(&self.prefix).unwrap_or_default()
    }

    /// The source's tensors that lie outside its container.
    pub fn outside(&self) -> impl Iterator<Item = &'a Stored> {
        self.rewriter
            .own()
            .iter()
            .filter(|stored| !stored.key.starts_with(&self.container))
    }

    /// Whether an entry is an optimizer's state, in a dict of its own beside the weights.
    pub fn is_optimizers(&self, entry: &Entry) -> bool {
        let key = self.whole_key(entry);
        let is_its_dict = |path: Key<'_>| {
            path.len() > self.container.len()
                && is_optimizer_state(path.leaf())
                && self.rewriter.branches.iter().any(|known| *known == *path)
        };
        Key(&key).ancestors().any(is_its_dict)
    }

    fn whole_key(&self, entry: &Entry) -> String {
        let key = entry.first_key().unwrap_or(&entry.key);
        let stored = &self.rewriter.origin(entry).key;
        let had_nothing_to_strip = stored == key && !stored.starts_with(&self.stripped);
        if had_nothing_to_strip {
            key.to_string()
        } else {
            [&self.stripped, &**key].concat()
        }
    }
}
