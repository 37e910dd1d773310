//! What a module wants, found without initialising any of its parameters.

use burn::module::{Module, ModuleVisitor, Param, ParamId, Parameter};
use burn::tensor::{Bool, Device, Int, Tensor};
use foldhash::HashMap;

use super::conventions::{self, Step};
use super::tensors::Defaults;
use crate::plan::{Slot, Target};
use crate::read::with_room;
use crate::record::Record;
use crate::rewrite::Action;
use crate::tensor::{DType, Dims};

pub struct Survey {
    pub target: Target,
    /// One for each slot, in the order of the traversal.
    pub places: Vec<Place>,
    pub devices: Vec<Defaults>,
}

/// Where a slot's tensor goes.
pub struct Place {
    pub device: usize,
    /// Whether the parameter takes PyTorch's matrix transposed.
    pub is_transposed: bool,
}

struct Surveyor<'a> {
    record: &'a Record,
    norm_orders: &'a dyn Fn(ParamId) -> Option<bool>,
    steps: Vec<Step>,
    /// Whether the innermost field has shown anything yet.
    is_empty: bool,
    /// What the first norm of the current transformer layer said.
    norm_first: Option<bool>,
    survey: Survey,
}

pub fn survey<M: Module>(record: &Record, module: &M) -> Survey {
    let hidden = std::cell::LazyCell::new(|| Hidden::read(&format!("{module:?}")));
    let target = Target {
        name: "the model".into(),
        slots: with_room(record.table.entries.len()),
        is_model: true,
        ..Target::default()
    };
    let mut surveyor = Surveyor {
        record,
        norm_orders: &|id| *hidden.norm_first.get(&id.to_string())?,
        steps: Vec::new(),
        is_empty: false,
        norm_first: None,
        survey: Survey {
            target,
            places: Vec::new(),
            devices: Vec::new(),
        },
    };
    module.visit(&mut surveyor);
    let mut survey = surveyor.survey;
    // A skipped field is never entered, so only the text shows it.
    if survey.target.rotary.is_none()
        && survey.target.slots.iter().any(|slot| slot.is_linear)
        && hidden.holds_rotary
    {
        survey.target.rotary = Some("its RotaryEncoding".into());
    }
    survey
}

/// What only `Debug` text shows.
struct Hidden {
    /// By the id of a layer's first norm. `None` where clones of a layer differ.
    norm_first: HashMap<String, Option<bool>>,
    holds_rotary: bool,
}

impl Hidden {
    fn read(text: &str) -> Self {
        let mut norm_first = HashMap::default();
        let pieces: Vec<_> = text
            .split("}, norm_1: LayerNorm { gamma: Param: ")
            .collect();
        // Only Burn's own layers are known to run their norms out of order, so the fields around must be theirs.
        for [_, layer] in pieces
            .array_windows()
            .filter(|[before, _]| before.contains("pwff: PositionWiseFeedForward {"))
        {
            let id = layer.split(' ').next().unwrap_or_default();
            let after_dropout = layer
                .split_once("}, dropout: Dropout {")
                .and_then(|(_, rest)| rest.split_once("}, norm_first: "));
            let order = after_dropout
                .filter(|(dropout, _)| dropout.matches('{').count() <= 1)
                .map(|(_, value)| value.starts_with("true"));
            norm_first
                .entry(id.to_owned())
                .and_modify(|known| *known = order.filter(|_| *known == order))
                .or_insert(order);
        }
        Self {
            norm_first,
            holds_rotary: text.contains(&format!("{} {{ freq_complex", conventions::ROTARY)),
        }
    }
}

impl Surveyor<'_> {
    fn device(&mut self, device: Device) -> usize {
        let devices = &mut self.survey.devices;
        let is_same = |known: &Defaults| {
            known.device == device && known.device.is_autodiff() == device.is_autodiff()
        };
        devices.iter().position(is_same).unwrap_or_else(|| {
            devices.push(Defaults::of(&device));
            devices.len() - 1
        })
    }

    fn add<T: Parameter>(
        &mut self,
        param: &Param<T>,
        dtype: impl Fn(&Defaults) -> DType,
        is_column_major: impl Fn() -> bool,
    ) {
        self.is_empty = false;
        self.resolve_norm_order(param.id);
        let (layer, field) = self
            .steps
            .last()
            .map_or(("", ""), |step| (step.layer(), step.field.as_str()));
        let mut shape: Dims = param.lazy_shape().iter().copied().collect();
        let is_linear = (layer, field) == conventions::LINEAR_WEIGHT && shape.len() == 2;
        let is_transposed = is_linear && !is_column_major();
        // A column-major weight has PyTorch's shape only until it is initialised.
        if is_transposed || is_linear && param.is_initialized() {
            shape.reverse();
        }
        let flattens = conventions::FLATTENING.contains(&layer);
        let default = conventions::DEFAULTS
            .iter()
            .find(|row| (row.0, row.1) == (layer, field))
            .map(|row| row.2);
        let device = self.device(param.lazy_device());
        self.survey.target.slots.push(Slot {
            path: conventions::path(&self.steps),
            spellings: conventions::spellings(&self.steps),
            shape,
            dtype: dtype(&self.survey.devices[device]),
            is_linear,
            flattens,
            default,
            id: Some(param.id.val()),
            meaning: conventions::meaning(&self.steps),
        });
        self.survey.places.push(Place {
            device,
            is_transposed,
        });
    }

    /// A layer's first norm is visited before its others, and its id finds the layer in the `Debug` text.
    fn resolve_norm_order(&mut self, id: ParamId) {
        let [before @ .., layer, leaf] = &mut self.steps[..] else {
            return;
        };
        if !conventions::TRANSFORMER_LAYERS.contains(&layer.layer()) {
            return;
        }
        if (layer.field.as_str(), leaf.field.as_str()) == ("norm_1", "gamma") {
            let path = conventions::path(before);
            let statements = self
                .record
                .rules_that(|action| matches!(action, Action::NormFirst { .. }));
            let stated = statements
                .filter(|rule| rule.is_match(&path))
                .last()
                .map(|rule| rule.rule.action == Action::NormFirst { value: true });
            self.norm_first = (self.norm_orders)(id).or(stated);
        }
        layer.norm_first = self.norm_first;
    }
}

impl ModuleVisitor for Surveyor<'_> {
    fn enter_module(&mut self, name: &str, container: &str) {
        let step = Step::new(name, container);
        if step.layer() == conventions::ROTARY && self.survey.target.rotary.is_none() {
            self.survey.target.rotary = Some(format!(
                "the RotaryEncoding `{}`",
                conventions::path(&self.steps)
            ));
        }
        self.steps.push(step);
        self.is_empty = true;
    }

    fn exit_module(&mut self, name: &str, _: &str) {
        if std::mem::take(&mut self.is_empty) && ["bias", "beta", "gamma"].contains(&name) {
            self.survey.target.absent.extend(
                conventions::spellings(&self.steps)
                    .into_iter()
                    .map(|spelling| spelling.key),
            );
        }
        self.steps.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let chosen = self.record.float_dtype;
        // Only its load mapper tells a column-major Linear from a row-major one.
        let is_column_major = || {
            let probe = Tensor::<D>::empty(
                std::array::from_fn::<_, D, _>(|dim| dim + 1),
                &param.lazy_device(),
            );
            param
                .clone()
                .transform_for_load(probe, param.id)
                .lazy_shape()[0]
                == 2
        };
        self.add(
            param,
            |defaults| chosen.unwrap_or(defaults.float),
            is_column_major,
        );
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.add(param, |defaults| defaults.int, || false);
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        self.add(param, |_| DType::Bool, || false);
    }
}
