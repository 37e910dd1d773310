#[derive(Clone, Copy)]
#[allow(dead_code, reason = "a model needs only some")]
pub enum CellKind {
    Lstm,
    Gru,
    Tanh,
    Relu,
}

/// One direction of one recurrent layer, with its weights as PyTorch holds them.
pub struct Cell {
    pub kind: CellKind,
    pub weight_ih: Tensor<2>,
    pub weight_hh: Tensor<2>,
    pub bias_ih: Option<Tensor<1>>,
    pub bias_hh: Option<Tensor<1>>,
    pub weight_hr: Option<Tensor<2>>,
}

/// From the input's share of the gates, gives the next hidden state and an LSTM's next memory.
fn advance(cell: &Cell, from_input: Tensor<2>, [hidden, memory]: [Tensor<2>; 2]) -> [Tensor<2>; 2] {
    let from_hidden = linear(hidden.clone(), cell.weight_hh.clone(), cell.bias_hh.clone());
    let gate = |gates: &Tensor<2>, number: usize, count: usize| {
        let width = gates.dims()[1] / count;
        gates.clone().narrow(1, number * width, width)
    };
    match cell.kind {
        CellKind::Tanh => [(from_input + from_hidden).tanh(), memory],
        CellKind::Relu => [activation::relu(from_input + from_hidden), memory],
        CellKind::Gru => {
            let [reset, update] = [0, 1].map(|number| {
                activation::sigmoid(gate(&from_input, number, 3) + gate(&from_hidden, number, 3))
            });
            let new = (gate(&from_input, 2, 3) + reset * gate(&from_hidden, 2, 3)).tanh();
            [(hidden - new.clone()) * update + new, memory]
        }
        CellKind::Lstm => {
            let gates = from_input + from_hidden;
            let [input, forget, output] =
                [0, 1, 3].map(|number| activation::sigmoid(gate(&gates, number, 4)));
            let memory = forget * memory + input * gate(&gates, 2, 4).tanh();
            let hidden = output * memory.clone().tanh();
            [
                cell.weight_hr.iter().fold(hidden, |hidden, weight| {
                    linear(hidden, weight.clone(), None)
                }),
                memory,
            ]
        }
    }
}

/// `torch.nn.LSTMCell` and its kin: the next hidden state, and an LSTM's next memory.
pub fn step(cell: &Cell, x: Tensor<2>, state: [Tensor<2>; 2]) -> (Tensor<2>, Tensor<2>) {
    advance(
        cell,
        linear(x, cell.weight_ih.clone(), cell.bias_ih.clone()),
        state,
    )
    .into()
}

/// `torch.nn.LSTM`: the outputs, and each cell's last hidden state and memory.
pub fn lstm(
    x: Tensor<3>,
    first: [Tensor<3>; 2],
    cells: &[Cell],
    directions: usize,
    batch_first: bool,
) -> (Tensor<3>, Tensor<3>, Tensor<3>) {
    let time = usize::from(batch_first);
    let (mut x, mut last_hidden, mut last_memory) = (x, Vec::new(), Vec::new());
    for layer in cells.chunks(directions) {
        let mut outputs = Vec::new();
        for (direction, cell) in layer.iter().enumerate() {
            let in_order = |x: Tensor<3>| if direction == 1 { x.flip([time]) } else { x };
            let from_input = in_order(linear(
                x.clone(),
                cell.weight_ih.clone(),
                cell.bias_ih.clone(),
            ));
            let mut state = first
                .clone()
                .map(|all| all.select_dim(0, last_hidden.len()));
            let mut steps = Vec::new();
            for gates in from_input.iter_dim(time) {
                state = advance(cell, gates.squeeze_dim(time), state);
                steps.push(state[0].clone());
            }
            outputs.push(in_order(Tensor::stack(steps, time)));
            let [hidden, memory] = state;
            last_hidden.push(hidden);
            last_memory.push(memory);
        }
        x = Tensor::cat(outputs, 2);
    }
    (
        x,
        Tensor::stack(last_hidden, 0),
        Tensor::stack(last_memory, 0),
    )
}

/// `torch.nn.GRU` and `torch.nn.RNN`: the outputs, and each cell's last hidden state.
pub fn rnn(
    x: Tensor<3>,
    first: Tensor<3>,
    cells: &[Cell],
    directions: usize,
    batch_first: bool,
) -> (Tensor<3>, Tensor<3>) {
    let (outputs, hidden, _) = lstm(x, [first.clone(), first], cells, directions, batch_first);
    (outputs, hidden)
}
