//! Ways to load cleanly and compute nonsense, which shapes cannot show. Each becomes a question for the user.

use foldhash::HashSet;

use super::{Caveat, Choice, Plan, Slot, Spelling, Target};
use crate::key::{Key, Numbered, is_index};
use crate::record::Record;
use crate::report::{Fault, FaultKind};
use crate::rewrite::{Action, Entry, Pairing, Rule, Table, escape_pattern};
use crate::suggest::{self, Role};
use crate::text;

/// A slot with the entry that was found for it.
#[derive(Clone, Copy)]
struct Found<'a> {
    slot: &'a Slot,
    spelling: &'a Spelling,
    entry: &'a Entry,
}

struct Inspector<'a> {
    record: &'a Record,
    table: &'a Table,
    found: Vec<Found<'a>>,
    folds_weight_norm: bool,
    plan: &'a mut Plan,
}

pub fn find(record: &Record, table: &Table, target: &Target, plan: &mut Plan) {
    let found = target
        .slots
        .iter()
        .zip(&plan.matches)
        .filter_map(|(slot, found)| {
            let found = (*found)?;
            Some(Found {
                slot,
                spelling: &slot.spellings[found.spelling],
                entry: &table.entries[found.entry],
            })
        });
    let mut inspector = Inspector {
        record,
        table,
        found: found.collect(),
        folds_weight_norm: target.is_model,
        plan,
    };
    inspector.square_weights();
    inspector.rotary_layout(target);
    inspector.norm_order();
    inspector.quantized_weights();
    inspector.weights_in_parts();
}

/// A tensor from which PyTorch computes a module's weight.
pub struct Part<'a> {
    pub module: &'a str,
    pub is_weight_norm: bool,
    fix: &'static str,
}

pub fn stored_in_parts(key: &str) -> Option<Part<'_>> {
    const WEIGHT_NORM: &str = "weight norm, which only `load_into` folds; remove it in Python";
    const MARKS: [(&str, &str); 5] = [
        (".weight_g", WEIGHT_NORM),
        (".parametrizations.weight.original0", WEIGHT_NORM),
        (
            ".weight_orig",
            "spectral norm or pruning; remove that in Python, which leaves a plain weight",
        ),
        (
            ".parametrizations.weight.original",
            "a parametrization; remove it in Python, which leaves a plain weight",
        ),
        (
            ".base_layer.weight",
            "an unmerged adapter; merge it in Python, or load its base with `with_lora`",
        ),
    ];
    MARKS.iter().find_map(|&(mark, fix)| {
        Some(Part {
            module: key.strip_suffix(mark)?,
            is_weight_norm: fix == WEIGHT_NORM,
            fix,
        })
    })
}

/// The innermost numbered block around a parameter's module, with its dot. Empty for the whole model.
pub fn block_of(path: &str) -> &str {
    let (parent, _) = (Key(path).parent().parent().0, Key(path).parent().leaf());
    let mut block = parent;
    while !block.is_empty() && !is_index(Key(block).leaf()) {
        block = Key(block).parent().0;
    }
    if block.is_empty() {
        ""
    } else {
        &path[..=block.len()]
    }
}

impl<'a> Inspector<'a> {
    fn refuse(&mut self, doubtful: &[Found<'_>], note: &str) {
        let fault = |found: &Found<'_>| Fault {
            expected: Some(found.slot.info(found.entry.tensor.shape())),
            ..Fault::about(self.record, found.entry, FaultKind::Unclear).noting(Some(note.into()))
        };
        self.plan.faults.extend(doubtful.iter().map(fault));
    }

    fn select(&self, is_wanted: impl Fn(&Found<'a>) -> bool) -> Vec<Found<'a>> {
        self.found.iter().copied().filter(is_wanted).collect()
    }

    fn rules(&self, found: &[Found<'_>], action: Action) -> Vec<Rule> {
        let keys: Vec<_> = found.iter().map(|found| &*found.entry.key).collect();
        suggest::key_patterns(&keys, self.table)
            .into_iter()
            .map(|pattern| Rule::new(pattern, action.clone()))
            .collect()
    }

    fn square_weights(&mut self) {
        let transposed = self
            .found
            .iter()
            .filter(|found| found.slot.is_linear && found.entry.marks.is_transposed);
        let blocks: HashSet<&str> = transposed.map(|found| block_of(&found.slot.path)).collect();
        if blocks.is_empty() {
            return;
        }
        let doubtful = self.select(|Found { slot, entry, .. }| {
            let mut prefixes = slot
                .path
                .match_indices('.')
                .map(|(dot, _)| &slot.path[..=dot])
                .chain([""]);
            let is_square =
                matches!(entry.tensor.shape(), [rows, columns] if rows == columns && *rows > 1);
            slot.is_linear
                && is_square
                && !entry.marks.has_stated_layout
                && prefixes.any(|prefix| blocks.contains(prefix))
        });
        self.refuse(&doubtful, "square, beside transposed weights");
        if !doubtful.is_empty() {
            self.plan.choices.push(Choice {
                question: "are the square weights stored as [in, out] too (as in a Conv1D), or as [out, in] (as in nn.Linear)?".into(),
                answers: vec![self.rules(&doubtful, Action::Transpose), self.rules(&doubtful, Action::KeepLayout)],
            });
        }
    }

    fn rotary_layout(&mut self, target: &Target) {
        let is_permuted = |found: &Found<'_>| found.entry.marks.has_rotary_layout;
        let is_rotated = |found: &Found<'_>| {
            matches!(
                suggest::role(Key(&found.slot.path).parent().0),
                Some(Role::Query | Role::Key)
            )
        };
        let attention =
            |found: &Found<'a>| Numbered::new(Key(&found.slot.path).parent().parent().0).template;
        let permuted: HashSet<String> = self
            .found
            .iter()
            .filter(|found| is_permuted(found))
            .map(attention)
            .collect();
        if !permuted.is_empty() {
            // A row order that some queries have, and the keys, a bias or another layer lack, is never right.
            let forgotten = self.select(|found| {
                !is_permuted(found) && permuted.contains(&attention(found)) && is_rotated(found)
            });
            return self.refuse(
                &forgotten,
                "the rotary rule matches others like it, so it must match this too",
            );
        }
        let Some(path) = &target.rotary else { return };
        if self
            .record
            .rules_that(|action| *action == Action::RotaryAsStored)
            .next()
            .is_some()
        {
            return;
        }
        let note = format!(
            "{path} pairs neighbouring features, and shapes cannot show whether the file does"
        );
        self.plan.faults.push(Fault {
            note: Some(note),
            ..Fault::new(FaultKind::Unclear)
        });
        let rotated = self.select(is_rotated);
        let names = text::group_by(
            rotated
                .iter()
                .map(|found| Key(&found.entry.key).parent().leaf()),
            |name| *name,
        );
        let names = if names.is_empty() {
            "q_proj|k_proj".into()
        } else {
            text::join(names.iter().map(|name| escape_pattern(name[0])), "|")
        };
        let permute = Rule::new(
            format!(r"\b({names})\."),
            Action::Rotary {
                to: Pairing::Interleaved,
                head_dim: 0,
                rotary_dim: None,
            },
        );
        self.plan.choices.push(Choice {
            question:
                "are the file's rotary pairs half-split (Hugging Face, `rotate_half`), or interleaved (Meta, GPT-J)?"
                    .into(),
            answers: vec![vec![permute], vec![Rule::new("", Action::RotaryAsStored)]],
        });
    }

    fn norm_order(&mut self) {
        let unknown = self.select(|found| found.spelling.caveat == Caveat::UnknownNormOrder);
        self.refuse(
            &unknown,
            "its place depends on norm_first, which the model's Debug text hides",
        );
        let layers = text::group_by(&unknown, |found| {
            Numbered::new(Key(&found.slot.path).parent().parent().0).template
        });
        for layer in layers
            .iter()
            .map(|found| Key(&found[0].slot.path).parent().parent().0)
        {
            let pattern = format!(
                "^{}$",
                Numbered::new(layer).fill(escape_pattern, |_| r"\d+".into())
            );
            let answers = [true, false]
                .map(|value| vec![Rule::new(&pattern, Action::NormFirst { value })])
                .into();
            self.plan.choices.push(Choice {
                question: format!(
                    "is {} pre-norm or post-norm?",
                    if layer.is_empty() { "the layer" } else { layer }
                ),
                answers,
            });
        }
        let has_burns_names = self.found.iter().any(|found| {
            found.slot.path.contains("pwff.")
                && self.record.origin(found.entry).key.contains("pwff.")
        });
        let by_number = self.select(|found| {
            let name = |key: &'a str| Key(key).parent().leaf();
            let (stored, own) = (
                name(&self.record.origin(found.entry).key),
                name(&found.slot.path),
            );
            found.spelling.caveat == Caveat::MisleadingNumber
                && (stored != own || !has_burns_names)
                && !is_index(stored)
                && stored.chars().last() == own.chars().last()
        });
        self.refuse(&by_number, "matched by number, not by role");
        if !by_number.is_empty() {
            let advice = "Burn's pre-norm layers do not run their norms in the order of their numbers. Rename to PyTorch's norm1 \
                          (before attention), norm2 and norm3, which go to the right places.";
            self.plan.advice.push(advice.into());
        }
    }

    /// Like the next, this explains a fault.
    fn weights_in_parts(&mut self) {
        let unused = self
            .plan
            .faults
            .iter()
            .filter(|fault| fault.kind == FaultKind::Unused);
        let part = unused
            .filter_map(|fault| stored_in_parts(&fault.found.as_ref()?.key))
            .find(|part| !(part.is_weight_norm && self.folds_weight_norm));
        let advice = part.map(|Part { module, fix, .. }| {
            format!("The weight of {module} is stored in parts, for {fix}.")
        });
        self.plan.advice.extend(advice);
    }

    /// Not a hazard itself: it explains a fault.
    fn quantized_weights(&mut self) {
        let is_integer = |fault: &Fault| {
            fault
                .found
                .as_ref()
                .is_some_and(|found| found.dtype.is_integer())
        };
        if !self.plan.faults.iter().any(is_integer) {
            return;
        }
        let has = |mark: &str| {
            self.table
                .keys()
                .any(|key| key.split('.').any(|segment| segment == mark))
        };
        let method = match () {
            _ if has("g_idx") => "GPTQ",
            _ if has("qweight") => "GPTQ or AWQ",
            _ if has("absmax") || has("quant_state") || has("SCB") => "bitsandbytes",
            _ if has("weight_packed") || has("weight_scale") => "compressed-tensors",
            _ if self
                .plan
                .faults
                .iter()
                .any(|fault| fault.kind == FaultKind::DType) =>
            {
                return self.plan.advice.push(
                    "Integers are not cast to floats unasked. If they are plain numbers, add a cast rule.".into(),
                );
            }
            _ => return,
        };
        self.plan.advice.push(format!("These integers look like weights quantized with {method}. Load the unquantized model, or dequantize it in Python."));
    }
}
