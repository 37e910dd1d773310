//! Advice for faults whose cause is known, and whose fix is no rule.

use foldhash::HashSet;

use crate::key::Key;
use crate::plan::{FaultKind, Fitting, Found, Plan, Slot, TargetKind};
use crate::rewrite::Table;

/// Segments of keys, and the quantization that they give away.
const QUANTIZATIONS: [(&[&str], &str); 4] = [
    (&["g_idx"], "GPTQ"),
    (&["qweight"], "GPTQ or AWQ"),
    (&["absmax", "quant_state", "SCB"], "bitsandbytes"),
    (&["weight_packed", "weight_scale"], "compressed-tensors"),
];

pub(super) fn faults(fitting: Fitting<'_>, found: &[Found<'_>], plan: &Plan) -> Vec<String> {
    let mut advice = Vec::new();
    advice.extend(integers(fitting.table, plan));
    advice.extend(weight_in_parts(fitting.table, plan));
    if fitting.target.kind == TargetKind::Model {
        advice.extend(parts_of_layers(fitting, found, plan));
    }
    advice
}

fn integers(table: &Table, plan: &Plan) -> Option<String> {
    let mut faulty = plan.faults.iter().filter_map(|fault| fault.found.as_ref());
    if !faulty.any(|tensor| tensor.dtype.is_integer()) {
        return None;
    }
    let has_any = |marks: &[&str]| {
        table
            .keys()
            .flat_map(|key| key.split('.'))
            .any(|segment| marks.contains(&segment))
    };
    match QUANTIZATIONS.iter().find(|(marks, _)| has_any(marks)) {
        Some((_, method)) => Some(format!(
            "These integers look like weights quantized with {method}. They are decoded if the whole model's folder is opened, and not as stored."
        )),
        None if plan.count(&[FaultKind::DType]) > 0 => Some(
            "Integers are not cast to floats unasked. If they are plain numbers, add a cast rule."
                .into(),
        ),
        None => None,
    }
}

fn weight_in_parts(table: &Table, plan: &Plan) -> Option<String> {
    let mut unused = plan
        .unused
        .iter()
        .map(|&position| &*table.entries[position].key);
    unused.find_map(|key| crate::rewrite::parametrization::explain_unfoldable(table, key))
}

/// A parameter that one side lacks in a layer that both have means that the layer's settings
/// differ. Letting it be missing or unused would load cleanly, and wrongly.
fn parts_of_layers(
    Fitting { table, target, .. }: Fitting<'_>,
    found: &[Found<'_>],
    plan: &Plan,
) -> Vec<String> {
    let filled: HashSet<_> = found
        .iter()
        .map(|found| Key(&found.slot.path).parent())
        .collect();
    let used: HashSet<_> = found
        .iter()
        .map(|found| Key(&found.entry.key).parent())
        .collect();
    let strangers = plan
        .unused
        .iter()
        .map(|&position| &table.entries[position])
        .filter(|entry| !used.contains(&Key(&entry.key).parent()));
    let unused_shapes: HashSet<_> = strangers.map(|entry| entry.tensor.shape()).collect();
    let missing = |leaf: &str| {
        let is_in_file_elsewhere = |slot: &&Slot| unused_shapes.contains(&slot.shape[..]);
        let slots = plan
            .missing
            .iter()
            .map(|&number| &target.slots[number])
            .filter(|slot| !is_in_file_elsewhere(slot));
        let mut modules = slots
            .filter(|slot| Key(&slot.spellings[0].key).leaf() == leaf)
            .map(|slot| Key(&slot.path).parent());
        modules.find(|module| filled.contains(module)).map(name)
    };
    let unused = |leaf: &str| {
        let keys = plan
            .unused
            .iter()
            .map(|&position| Key(&table.entries[position].key));
        let mut modules = keys.filter(|key| key.leaf() == leaf).map(Key::parent);
        modules.find(|module| used.contains(module)).map(name)
    };
    let advice = [
        missing("bias").map(|layer| format!("The file has no bias for {layer}. Build such layers without one.")),
        missing("running_mean").map(|layer| {
            format!("The file has no statistics for {layer}: with track_running_stats=False, PyTorch normalizes by each batch's own. The model must too.")
        }),
        unused("bias").map(|layer| format!("The file has a bias for {layer}. Build such layers with one.")),
    ];
    advice.into_iter().flatten().collect()
}

fn name(module: Key<'_>) -> &str {
    if module.is_empty() {
        "the layer"
    } else {
        module.0
    }
}
