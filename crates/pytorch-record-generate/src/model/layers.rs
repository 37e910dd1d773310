//! Modules that one of Burn's layers matches. They are told by what they compute, and not by class.

use super::{Model, ModuleId};
use crate::code::{float_hole, hole, list, size_hole};
use crate::graph::{Arg, Graph, Kind, Node, Role};

#[derive(Clone)]
pub struct Layer {
    pub name: &'static str,
    /// The arguments of its config's `new`.
    pub arguments: String,
    pub settings: Vec<Setting>,
    /// Of its input, if Burn's layer takes only one.
    pub rank: Option<usize>,
}

/// A call on a layer's config.
#[derive(Clone)]
pub struct Setting {
    pub code: String,
    pub is_default: bool,
}

/// What a layer is made from: a call's arguments, or a module's attributes.
pub struct Description<'a> {
    pub op: &'a str,
    pub setting: &'a dyn Fn(&str) -> Arg,
    /// The shape of its tensor of that name.
    pub shape: &'a dyn Fn(&str) -> Option<Vec<usize>>,
}

const TENSORS: [&str; 4] = ["weight", "bias", "running_mean", "running_var"];

pub fn recognise(model: &Model, module: ModuleId, graph: &Graph) -> Option<Layer> {
    let member = &model[module];
    let only_node = |nodes: &Vec<usize>| (nodes.len() == 1).then(|| &graph.nodes[nodes[0]]);
    let nodes: Vec<&Node> = member
        .own_nodes
        .iter()
        .map(only_node)
        .collect::<Option<_>>()?;
    let node = nodes.first()?;
    let settings = |node: &Node| {
        node.args
            .iter()
            .filter(|(name, _)| name != input_of(node))
            .cloned()
            .collect::<Vec<_>>()
    };
    nodes
        .iter()
        .all(|other| other.op == node.op && settings(other) == settings(node))
        .then_some(())?;

    let own = |name: &str| {
        model[model.child(module, name)?]
            .tensor
            .as_ref()
            .filter(|tensor| tensor.carried.is_none() && tensor.of_type.kind == Kind::Float)
    };
    let is_own = |name: &str| {
        node.arg(name).id() == own(name).map(|tensor| tensor.id)
            && own(name).is_none_or(|tensor| {
                (tensor.role == Role::Parameter) != name.starts_with("running")
            })
    };
    let used = TENSORS.iter().filter(|name| own(name).is_some()).count();
    (TENSORS.into_iter().all(is_own) && used == member.children.len()).then_some(())?;
    describe(&Description {
        op: &node.op,
        setting: &|name| node.arg(name).clone(),
        shape: &|name| own(name)?.of_type.dims(),
    })
}

/// The argument that a layer's `forward` takes.
pub fn input_of(node: &Node) -> &'static str {
    match node.op.as_str() {
        "embedding" => "indices",
        "prelu" => "self",
        _ => "input",
    }
}

pub fn describe(layer: &Description<'_>) -> Option<Layer> {
    let Description { op, setting, shape } = layer;
    let plain = |name, arguments, settings| {
        Some(Layer {
            name,
            arguments,
            settings,
            rank: None,
        })
    };
    if *op == "dropout" {
        return plain(
            "Dropout",
            float_hole("dropout", setting("p").number()?),
            Vec::new(),
        );
    }
    let (weight, has_bias) = (shape("weight")?, shape("bias").is_some());
    let bias = || Setting {
        code: format!(".with_bias({})", hole("bool", "bias", has_bias)),
        is_default: has_bias,
    };
    let epsilon = |default: f64| {
        let epsilon = setting("eps").number().unwrap_or(default);
        Setting {
            code: format!(".with_epsilon({})", float_hole("epsilon", epsilon)),
            is_default: epsilon == 1e-5,
        }
    };
    let width = || size_hole("features", weight[0]);
    let is_over_last_axis = weight.len() == 1;
    match (*op, &weight[..]) {
        ("linear", &[outputs, inputs]) => plain(
            "Linear",
            list([
                size_hole("in_features", inputs),
                size_hole("out_features", outputs),
            ]),
            vec![bias()],
        ),
        ("embedding", &[count, width]) => {
            let arguments = list([size_hole("count", count), size_hole("features", width)]);
            Some(Layer {
                rank: Some(2),
                ..plain("Embedding", arguments, Vec::new())?
            })
        }
        ("layer_norm", _) if is_over_last_axis => {
            plain("LayerNorm", width(), vec![epsilon(1e-5), bias()])
        }
        ("rms_norm", _) if is_over_last_axis => {
            plain("RmsNorm", width(), vec![epsilon(f32::EPSILON.into())])
        }
        ("group_norm", [_]) if has_bias => plain(
            "GroupNorm",
            list([size_hole("groups", setting("num_groups").int()?), width()]),
            vec![epsilon(1e-5)],
        ),
        ("batch_norm", [_])
            if has_bias
                && shape("running_var").is_some()
                && setting("training") != Arg::Bool(true) =>
        {
            let momentum = setting("momentum").number().unwrap_or(0.1);
            let momentum = Setting {
                code: format!(".with_momentum({})", float_hole("momentum", momentum)),
                is_default: momentum == 0.1,
            };
            plain("BatchNorm", width(), vec![epsilon(1e-5), momentum])
        }
        _ => convolution(layer, &weight, bias()),
    }
}

fn convolution(layer: &Description<'_>, weight: &[usize], bias: Setting) -> Option<Layer> {
    const NAMES: [(&str, &str); 6] = [
        ("conv1d", "Conv1d"),
        ("conv2d", "Conv2d"),
        ("conv3d", "Conv3d"),
        ("conv_transpose1d", "ConvTranspose1d"),
        ("conv_transpose2d", "ConvTranspose2d"),
        ("conv_transpose3d", "ConvTranspose3d"),
    ];
    let position = NAMES
        .iter()
        .position(|(op, _)| *op == layer.op)
        .filter(|position| weight.len() == position % 3 + 3)?;
    let (axes, is_transposed) = (weight.len() - 2, position >= 3);
    let per_axis = |name: &str, default: i64| match &(layer.setting)(name).ints()?[..] {
        [] => Some(vec![default; axes]),
        [all] => Some(vec![*all; axes]),
        each => Some(each.to_vec()).filter(|each| each.len() == axes),
    };
    let holes = |role: &str, values: &[i64]| {
        values
            .iter()
            .map(|value| size_hole(role, value))
            .collect::<Vec<_>>()
    };
    let array = |role: &str, values: &[i64]| {
        if axes == 1 {
            list(holes(role, values))
        } else {
            format!("[{}]", list(holes(role, values)))
        }
    };
    let with = |method: &str, name: &str, default: i64| {
        let values = per_axis(name, default)?;
        Some(Setting {
            code: format!(".with_{method}({})", array(method, &values)),
            is_default: values.iter().all(|&value| value == default),
        })
    };
    let groups = usize::try_from((layer.setting)("groups").int().unwrap_or(1)).ok()?;
    let kernel: Vec<_> = weight[2..].iter().map(|&len| len as i64).collect();
    let [inputs, outputs] = if is_transposed {
        [weight[0], weight[1].checked_mul(groups)?]
    } else {
        [weight[1].checked_mul(groups)?, weight[0]]
    };
    let channels = list([
        size_hole("in_channels", inputs),
        size_hole("out_channels", outputs),
    ]);
    let channels = if position == 0 {
        channels
    } else {
        format!("[{channels}]")
    };

    let mut settings = vec![with("stride", "stride", 1)?];
    if is_transposed {
        settings.extend([
            with("padding", "padding", 0)?,
            with("padding_out", "output_padding", 0)?,
        ]);
    } else {
        let [before, after] = match (layer.setting)("padding") {
            Arg::Text(mode) => same_padding(&kernel, &per_axis("dilation", 1)?, mode == "same"),
            _ => [per_axis("padding", 0)?, per_axis("padding", 0)?],
        };
        // Burn pads three dimensions only evenly.
        let sides = if axes == 3 {
            (before == after).then_some(before)?
        } else {
            [before, after].concat()
        };
        let code = format!(
            ".with_padding(PaddingConfig{axes}d::Explicit({}))",
            list(holes("padding", &sides))
        );
        settings.push(Setting {
            code,
            is_default: sides.iter().all(|&side| side == 0),
        });
    }
    let groups = Setting {
        code: format!(".with_groups({})", size_hole("groups", groups)),
        is_default: groups == 1,
    };
    settings.extend([with("dilation", "dilation", 1)?, groups, bias]);
    Some(Layer {
        name: NAMES[position].1,
        arguments: list([channels, array("kernel_size", &kernel)]),
        settings,
        rank: Some(axes + 2),
    })
}

/// Before and after each axis. Torch puts the odd one after.
pub fn same_padding(kernel: &[i64], dilation: &[i64], is_same: bool) -> [Vec<i64>; 2] {
    let totals = || {
        kernel.iter().zip(dilation).map(|(len, dilation)| {
            if is_same {
                dilation.saturating_mul(len - 1)
            } else {
                0
            }
        })
    };
    [
        totals().map(|total| total / 2).collect(),
        totals().map(|total| total - total / 2).collect(),
    ]
}

impl Layer {
    /// What follows the layer's name to give one of its tensors in PyTorch's layout.
    pub fn read(&self, tensor: &str) -> String {
        let is_norm = self.name.ends_with("Norm");
        let optional =
            |field: &str| format!(".{field}.as_ref().expect(\"a layer with `{field}`\").val()");
        match (self.name, tensor) {
            ("Linear", "weight") => ".weight.val().transpose()".into(),
            ("GroupNorm", "weight") => optional("gamma"),
            (_, "weight") => if is_norm {
                ".gamma.val()"
            } else {
                ".weight.val()"
            }
            .into(),
            ("BatchNorm", "bias") => ".beta.val()".into(),
            (_, "bias") => optional(if is_norm { "beta" } else { "bias" }),
            (_, "running_mean") => ".running_mean.value()".into(),
            _ => ".running_var.value()".into(),
        }
    }
}
