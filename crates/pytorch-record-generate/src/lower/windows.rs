//! Convolutions, pools and resampling.

use super::Rule::{Batched, By, Code, Each};
use super::op::Op;
use super::{Lowered, Row};
use crate::code::{list, size_hole};
use crate::graph::{Arg, Expr};
use crate::model::layers::same_padding;

pub const ROWS: &[Row] = &[
    ("conv1d conv2d conv3d", By(convolution)),
    (
        "conv_transpose1d conv_transpose2d conv_transpose3d",
        By(transposed_convolution),
    ),
    ("max_pool1d max_pool2d", By(max_pool)),
    (
        "max_pool3d",
        Batched(
            5,
            "ops::max_pool3d({self}, {kernel_size:x3}, {stride:x3=kernel_size}, {padding:x3=0}, {dilation:x3=1}, {ceil_mode:flag=0})",
        ),
    ),
    ("avg_pool1d avg_pool2d", By(average_pool)),
    (
        "avg_pool3d",
        Batched(
            5,
            "ops::avg_pool3d({self}, {kernel_size:x3}, {stride:x3=kernel_size}, {padding:x3=0}, {ceil_mode:flag=0}, {count_include_pad:flag=1})",
        ),
    ),
    (
        "adaptive_avg_pool1d",
        Batched(
            3,
            "module::adaptive_avg_pool1d({self}, {output_size:usize})",
        ),
    ),
    (
        "adaptive_avg_pool2d",
        Batched(4, "module::adaptive_avg_pool2d({self}, {output_size:x2})"),
    ),
    (
        "adaptive_avg_pool3d",
        Batched(5, "module::adaptive_avg_pool3d({self}, {output_size:x3})"),
    ),
    (
        "adaptive_max_pool1d",
        Each(&["ops::adaptive_max_pool({self}, &{output_size:x1})"]),
    ),
    (
        "adaptive_max_pool2d",
        Each(&["ops::adaptive_max_pool({self}, &{output_size:x2})"]),
    ),
    (
        "adaptive_max_pool3d",
        Each(&["ops::adaptive_max_pool({self}, &{output_size:x3})"]),
    ),
    (
        "im2col",
        Batched(
            4,
            "module::unfold4d({self}, {kernel_size:x2}, UnfoldOptions::new({stride:x2}, {padding:x2}, {dilation:x2}))",
        ),
    ),
    (
        "col2im",
        Batched(
            3,
            "module::fold4d({self}, {output_size:x2}, {kernel_size:x2}, UnfoldOptions::new({stride:x2}, {padding:x2}, {dilation:x2}))",
        ),
    ),
    (
        "upsample_nearest1d upsample_nearest2d upsample_nearest3d",
        By(|op| resize(op, "Nearest")),
    ),
    (
        "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d",
        By(|op| resize(op, "NearestExact")),
    ),
    (
        "upsample_linear1d upsample_bilinear2d upsample_trilinear3d",
        By(|op| resize(op, "Linear")),
    ),
    ("upsample_bicubic2d", By(|op| resize(op, "Cubic"))),
    (
        "_upsample_bilinear2d_aa",
        By(|op| resize(op, "SmoothLinear")),
    ),
    ("_upsample_bicubic2d_aa", By(|op| resize(op, "SmoothCubic"))),
    (
        "max_pool1d_with_indices max_pool2d_with_indices",
        By(max_pool_with_indices),
    ),
    (
        "max_unpool2d",
        Code("ops::max_unpool({self}, {indices}, {output_size:x2})"),
    ),
    ("affine_grid_generator", By(affine_grid)),
    ("grid_sampler", By(grid_sample)),
];

/// The number in a name such as `conv2d`.
fn axes(op: &Op<'_>) -> usize {
    op.name()
        .chars()
        .find_map(|c| c.to_digit(4))
        .map_or(1, |digit| digit as usize)
}

fn convolution(op: &Op<'_>) -> Lowered {
    let axes = axes(op);
    let options = match op.arg("padding") {
        Arg::Text(mode) => {
            let kernel: Option<Vec<_>> = op
                .tensor("weight")?
                .shape
                .iter()
                .skip(2)
                .map(Expr::constant)
                .collect();
            let dilation: Vec<_> = op
                .arg("dilation")
                .ints()
                .unwrap_or_default()
                .into_iter()
                .cycle()
                .chain([1; 3])
                .take(axes)
                .collect();
            let [before, after] = same_padding(
                &kernel.ok_or("its kernel must have a fixed size")?,
                &dilation,
                mode == "same",
            );
            if axes == 3 && before != after {
                return Err("Burn pads three dimensions only evenly".into());
            }
            let pairs = before.iter().zip(after).map(|(before, after)| {
                format!(
                    "({}, {})",
                    size_hole("padding", before),
                    size_hole("padding", after)
                )
            });
            format!("new_with_padding({{stride:x{axes}=1}}, [{}]", list(pairs))
        }
        _ => format!("new({{stride:x{axes}=1}}, {{padding:x{axes}=0}}"),
    };
    let options = format!("ConvOptions::{options}, {{dilation:x{axes}=1}}, {{groups:usize=1}})");
    op.fill_batched(
        axes + 2,
        &format!("module::conv{axes}d({{input}}, {{weight}}, {{bias:option}}, {options})"),
    )
}

fn transposed_convolution(op: &Op<'_>) -> Lowered {
    let n = axes(op);
    let options = format!(
        "ConvTransposeOptions::new({{stride:x{n}=1}}, {{padding:x{n}=0}}, {{output_padding:x{n}=0}}, {{dilation:x{n}=1}}, {{groups:usize=1}})"
    );
    op.fill_batched(
        n + 2,
        &format!("module::conv_transpose{n}d({{input}}, {{weight}}, {{bias:option}}, {options})"),
    )
}

/// A builder call for each argument that the node gives. Burn's defaults are torch's.
fn pool_options(op: &Op<'_>, options: &str, settings: &[&str]) -> String {
    let axes = axes(op);
    let mut code = format!("{options}::new({{kernel_size:x{axes}}})");
    for &name in settings {
        match op.arg(name) {
            Arg::Bool(_) => code += &format!(".with_{name}({{{name}:flag}})"),
            arg if !arg.items().is_empty() => code += &format!(".with_{name}({{{name}:x{axes}}})"),
            _ => {}
        }
    }
    code
}

fn max_pool(op: &Op<'_>) -> Lowered {
    let options = pool_options(
        op,
        "MaxPoolOptions",
        &["stride", "padding", "dilation", "ceil_mode"],
    );
    op.fill_batched(
        axes(op) + 2,
        &format!("module::{}({{self}}, {options})", op.name()),
    )
}

fn average_pool(op: &Op<'_>) -> Lowered {
    let options = pool_options(
        op,
        "AvgPoolOptions",
        &["stride", "padding", "ceil_mode", "count_include_pad"],
    );
    op.fill_batched(
        axes(op) + 2,
        &format!("module::{}({{self}}, {options})", op.name()),
    )
}

fn resize(op: &Op<'_>, filter: &str) -> Lowered {
    let lengths = match op.arg("scale_factors").items() {
        [] => op
            .per_axis("output_size", axes(op), &Arg::None)?
            .iter()
            .map(|size| format!("ops::Length::Of({size})"))
            .collect(),
        factors => factors
            .iter()
            .map(|factor| {
                Ok(format!(
                    "ops::Length::Times({})",
                    op.scalar(factor, op.output.kind, "scale")?
                ))
            })
            .collect::<Lowered<Vec<_>>>()?,
    };
    Ok(format!(
        "ops::resize({}, &[{}], ops::Filter::{filter}, {})",
        op.subject()?,
        list(lengths),
        op.fill("{align_corners:flag=0}")?
    ))
}

fn grid_sample(op: &Op<'_>) -> Lowered {
    let pick = |name: &str, choices: &[&'static str]| {
        choices
            .get(usize::try_from(op.constant(name, 0).ok()?).ok()?)
            .copied()
    };
    let (Some(mode), Some(padding), 4) = (
        pick("interpolation_mode", &["Bilinear"]),
        pick("padding_mode", &["Zeros", "Border", "Reflection"]),
        op.output.rank(),
    ) else {
        return Err("Burn samples only images, and only bilinearly".into());
    };
    let options = format!(
        "GridSampleOptions::new(InterpolateMode::{mode}).with_padding_mode(GridSamplePaddingMode::{padding}).with_align_corners({{align_corners:flag}})"
    );
    op.fill(&format!("{{input}}.grid_sample_2d({{grid}}, {options})"))
}

fn max_pool_with_indices(op: &Op<'_>) -> Lowered {
    if op.output.rank() != axes(op) + 2 {
        return Err("its input must have a batch".into());
    }
    max_pool(op)
}

fn affine_grid(op: &Op<'_>) -> Lowered {
    let sizes = op
        .per_axis("size", 4, &Arg::None)
        .map_err(|_| "only grids of two dimensions are supported")?;
    Ok(format!(
        "ops::affine_grid({}, [{}], {})",
        op.subject()?,
        list(&sizes[2..]),
        op.fill("{align_corners:flag}")?
    ))
}
