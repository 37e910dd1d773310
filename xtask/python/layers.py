"""Each Burn layer's twin: a state dict, inputs, and torch's output. Weights are square where they can be."""

from __future__ import annotations

from typing import Any

import torch
import torchvision
from support import fresh_folder, scrambled, write_expected
from torch import nn

WIDTH = 4


class Gated(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return nn.functional.silu(self.gate_proj(x)) * self.up_proj(x)


class FeedForward(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear1, self.linear2 = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.linear2(nn.functional.gelu(self.linear1(x)))


class ClipBlock(nn.Module):
    """A pre-norm block under CLIP's names."""

    def __init__(self) -> None:
        super().__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.attn = nn.MultiheadAttention(WIDTH, 2, batch_first=True)
        self.mlp = nn.ModuleDict({"c_fc": nn.Linear(WIDTH, 6), "c_proj": nn.Linear(6, WIDTH)})

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attn(*[self.ln_1(x)] * 3)[0]
        return x + self.mlp["c_proj"](nn.functional.gelu(self.mlp["c_fc"](self.ln_2(x))))


class Conv1DBlock(nn.Module):
    """Linear layers stored as [in, out], as GPT-2 has them."""

    def __init__(self) -> None:
        super().__init__()
        shapes = {"up": (WIDTH, 6), "down": (6, WIDTH), "mix": (WIDTH, WIDTH)}
        for name, shape in shapes.items():
            self.add_module(name, nn.ParameterDict({"weight": torch.empty(shape), "bias": torch.empty(shape[1])}))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        layer: Any
        for layer in self.children():
            x = x @ layer["weight"] + layer["bias"]
        return x


def cases() -> dict[str, tuple[nn.Module, list[torch.Tensor]]]:
    sequence, memory, step = torch.randn(2, 3, WIDTH), torch.randn(2, 5, WIDTH), torch.randn(2, WIDTH)
    signal, image, volume = (torch.randn(2, WIDTH, *[3] * rank) for rank in (1, 2, 3))
    made: dict[str, tuple[nn.Module, list[torch.Tensor]]] = {
        "linear": (nn.Linear(WIDTH, WIDTH), [sequence]),
        "linear_wide": (nn.Linear(WIDTH, 6), [sequence]),
        "embedding": (nn.Embedding(WIDTH, WIDTH), [torch.tensor([[3, 0, 2]])]),
        "conv1d": (nn.Conv1d(WIDTH, WIDTH, 2, groups=2), [signal]),
        "conv2d": (nn.Conv2d(WIDTH, WIDTH, 2), [image]),
        "conv3d": (nn.Conv3d(WIDTH, WIDTH, 2), [volume]),
        "conv_transpose1d": (nn.ConvTranspose1d(WIDTH, WIDTH, 2), [signal]),
        "conv_transpose2d": (nn.ConvTranspose2d(WIDTH, WIDTH, 2), [image]),
        "conv_transpose3d": (nn.ConvTranspose3d(WIDTH, WIDTH, 2), [volume]),
        "deform_conv2d": (torchvision.ops.DeformConv2d(WIDTH, WIDTH, 2), [image, torch.randn(2, 8, 2, 2)]),
        "weight_norm_old": (nn.utils.weight_norm(nn.Conv1d(WIDTH, WIDTH, 2)), [signal]),
        "weight_norm_new": (nn.utils.parametrizations.weight_norm(nn.Conv1d(WIDTH, WIDTH, 2), dim=2), [signal]),
        "weight_norm_linear": (nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)), [sequence]),
        "batch_norm": (nn.BatchNorm2d(WIDTH), [image]),
        "batch_norm_plain": (nn.BatchNorm2d(WIDTH, affine=False), [image]),
        "layer_norm": (nn.LayerNorm(WIDTH), [sequence]),
        "layer_norm_2d": (nn.LayerNorm([3, WIDTH]), [sequence]),
        "group_norm": (nn.GroupNorm(2, WIDTH), [image]),
        "instance_norm": (nn.InstanceNorm2d(WIDTH, affine=True), [image]),
        "rms_norm": (nn.RMSNorm(WIDTH, eps=1e-5), [sequence]),
        "prelu": (nn.PReLU(WIDTH), [signal]),
        "swiglu": (Gated(), [sequence]),
        "feed_forward": (FeedForward(), [sequence]),
        "lstm_cell": (nn.LSTMCell(WIDTH, WIDTH), [step]),
        "attention": (nn.MultiheadAttention(WIDTH, 2, batch_first=True), [sequence, memory, memory]),
        "cross_attention": (
            nn.MultiheadAttention(WIDTH, 2, batch_first=True, kdim=3, vdim=3),
            [sequence, signal, signal],
        ),
        "clip": (nn.Sequential(ClipBlock(), ClipBlock()), [sequence]),
        "conv1d_block": (Conv1DBlock(), [sequence]),
    }
    for name, recurrent in {"lstm": nn.LSTM, "gru": nn.GRU, "rnn": nn.RNN}.items():
        made[name] = (recurrent(WIDTH, WIDTH, batch_first=True), [sequence])
        made[f"bi_{name}"] = (recurrent(WIDTH, WIDTH, batch_first=True, bidirectional=True), [sequence])
        made[f"deep_{name}"] = (recurrent(WIDTH, WIDTH, num_layers=2, batch_first=True), [sequence])
    made["deep_bi_lstm"] = (nn.LSTM(WIDTH, WIDTH, num_layers=2, batch_first=True, bidirectional=True), [sequence])
    for order, norm_first in {"post": False, "pre": True}.items():
        options: dict[str, Any] = {"activation": "gelu", "batch_first": True, "norm_first": norm_first}
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, **options), 2)
        decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(WIDTH, 2, WIDTH, **options), 2)
        made |= {f"encoder_{order}": (encoder, [sequence]), f"decoder_{order}": (decoder, [sequence, memory])}
    return made


if __name__ == "__main__":
    with fresh_folder("layers"), torch.no_grad():
        expected: dict[str, torch.Tensor] = {}
        for name, (module, inputs) in cases().items():
            output = scrambled(module)(*inputs)
            torch.save(module.state_dict(), f"{name}.pt")
            expected |= {f"{name}.input{number}": tensor for number, tensor in enumerate(inputs)}
            expected[f"{name}.output"] = output[0] if isinstance(output, tuple) else output
        write_expected(expected)
