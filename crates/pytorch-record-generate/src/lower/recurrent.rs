//! Recurrent layers and their single steps.

use super::Rule::By;
use super::op::{Op, Operand, option};
use super::{Lowered, Row};
use crate::code::list;

pub const ROWS: &[Row] = &[
    ("lstm gru rnn_tanh rnn_relu", By(layer)),
    ("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell", By(step)),
];

fn cell(
    op: &Op<'_>,
    weights: &[Operand],
    biases: [Option<Operand>; 2],
    projection: Option<Operand>,
) -> String {
    let kind = match op.name().trim_end_matches("_cell") {
        "lstm" => "Lstm",
        "gru" => "Gru",
        "rnn_tanh" => "Tanh",
        _ => "Relu",
    };
    let [bias_ih, bias_hh] = biases.map(option);
    format!(
        "ops::Cell {{ kind: ops::CellKind::{kind}, weight_ih: {}, weight_hh: {}, bias_ih: {bias_ih}, bias_hh: {bias_hh}, weight_hr: {} }}",
        weights[0],
        weights[1],
        option(projection),
    )
}

/// The hidden state and an LSTM's memory. The other kinds carry a copy that they do not read.
fn state(op: &Op<'_>) -> Lowered {
    let state = op.tensors("hx")?;
    Ok(format!("[{}, {}]", state[0], state[state.len() - 1]))
}

fn step(op: &Op<'_>) -> Lowered {
    let cell = cell(
        op,
        &[op.tensor("w_ih")?, op.tensor("w_hh")?],
        [op.optional("b_ih"), op.optional("b_hh")],
        None,
    );
    let both = format!("ops::step(&{cell}, {}, {})", op.subject()?, state(op)?);
    Ok(if op.name() == "lstm_cell" {
        both
    } else {
        both + ".0"
    })
}

fn layer(op: &Op<'_>) -> Lowered {
    if op.has("batch_sizes") {
        return Err("packed sequences are not supported".into());
    }
    if op.flag("dropout", false) & op.flag("train", false) {
        return Err(super::IN_TRAINING.into());
    }
    let (parameters, has_biases) = (op.tensors("params")?, op.flag("has_biases", true));
    let directions = if op.flag("bidirectional", false) {
        2
    } else {
        1
    };
    let count = usize::try_from(op.constant("num_layers", 1)?)
        .unwrap_or(0)
        .saturating_mul(directions);
    let plain = if has_biases { 4 } else { 2 };
    let each = parameters
        .len()
        .checked_div(count)
        .filter(|each| (plain..=plain + 1).contains(each) && each * count == parameters.len());
    let cells = parameters
        .chunks(each.ok_or("its weights do not match its layers")?)
        .map(|own| {
            let biases = [2, 3].map(|place| has_biases.then(|| own[place].clone()));
            cell(op, own, biases, own.get(plain).cloned())
        });
    let batch_first = op.flag("batch_first", false);
    let function = if op.name() == "lstm" { "lstm" } else { "rnn" };
    let state = if op.name() == "lstm" {
        state(op)?
    } else {
        op.tensor("hx")?.code
    };
    Ok(format!(
        "ops::{function}({}, {state}, &[{}], {directions}, {batch_first})",
        op.subject()?,
        list(cells)
    ))
}
