"""Traces of a small transformer and of models that are hard to record, and the quickstart's checkpoint."""

from __future__ import annotations

import os
import sys
from typing import Any

import torch
from support import ROOT, fresh_folder, scrambled, write_expected
from torch import nn

sys.path.append(str(ROOT / "crates" / "pytorch-record" / "src" / "debug" / "trace"))
from record_trace import Recorder, record  # noqa: E402

WIDTH, HEADS = 16, 2
QUICKLY = Recorder(seconds_for_causes=0)


class Rotary(nn.Module):
    """Pairs each feature with the one half a head away."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        half = x.shape[-1] // 2
        angles = torch.arange(x.shape[-2])[:, None] * 10000.0 ** (-torch.arange(half) / half)
        first, second = x.chunk(2, -1)
        return torch.cat(
            [first * angles.cos() - second * angles.sin(), first * angles.sin() + second * angles.cos()], -1
        )


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.rotary = Rotary()

    def forward(self, x: torch.Tensor, visible: torch.Tensor) -> torch.Tensor:
        q, k, v = (layer(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        mixed = nn.functional.scaled_dot_product_attention(self.rotary(q), self.rotary(k), v, visible)
        return self.out(mixed.transpose(1, 2).flatten(2))


class OffsetNorm(nn.Module):
    """As Gemma's."""

    def __init__(self) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.zeros(WIDTH)), 1e-5

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x.float()
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps) * (1 + self.weight)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attn_norm, self.attn, self.ffn_norm = nn.LayerNorm(WIDTH, eps=1e-5), Attention(), OffsetNorm()
        self.up, self.act, self.down = nn.Linear(WIDTH, 24), nn.GELU(), nn.Linear(24, WIDTH)
        self.scale = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x: torch.Tensor, visible: torch.Tensor) -> torch.Tensor:
        x = x + self.attn(self.attn_norm(x), visible)
        return x + self.down(self.act(self.up(self.ffn_norm(x)))) * self.scale


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.positions = nn.Embedding(10, WIDTH), nn.Embedding(8, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(3))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        length = ids.shape[1]
        x = self.embed(ids) + self.positions(torch.arange(length))
        visible = (ids != 0)[:, None, None] & torch.ones(length, length, dtype=torch.bool).tril()
        for block in self.blocks:
            x = block(x, visible)
        return x


class IllConditioned(nn.Module):
    """Its norm blows up the rounding of a large offset."""

    def __init__(self) -> None:
        super().__init__()
        self.linear, self.norm = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.norm(self.linear(x) + 20_000)


class Awkward(nn.Module):
    """Calls a module twice, overwrites outputs and its input in place, and returns tuples and dicts."""

    def __init__(self) -> None:
        super().__init__()
        self.linear, self.relu, self.gru = nn.Linear(3, 3), nn.ReLU(inplace=True), nn.GRU(3, 3)

    def forward(self, x: torch.Tensor, *, shift: torch.Tensor) -> dict[str, Any]:
        hidden = self.relu(self.linear(self.relu(self.linear(x.add_(shift)))))
        return {"hidden": hidden, "recurrent": self.gru(hidden)}


def traces() -> None:
    model = scrambled(Transformer())
    # As small as a real model's embeddings, against which an epsilon matters.
    model.embed.weight.data *= 0.05
    model.positions.weight.data *= 0.05
    ids = torch.tensor([[1, 7, 4, 4, 9], [3, 0, 0, 8, 2]])
    torch.save(model.state_dict(), "transformer.pt")
    record(model, "transformer_trace.pt", ids)
    Recorder(modules=r"^blocks\.", depth=2, seconds_for_causes=0).record(model, "blocks_trace.pt", ids)

    awkward, x, shift = scrambled(Awkward()), torch.randn(4, 3), torch.randn(3)
    first = awkward.linear(x + shift)
    second = awkward.linear(first.relu())
    states, last = awkward.gru(second.relu())
    expected = {"x": x.clone(), "shift": shift, "first": first, "second": second, "states": states, "last": last}
    record(awkward, "awkward_trace.pt", x, shift=shift)
    write_expected(expected | ill_conditioned() | compiled() | padded())
    leaves_no_mark()


def ill_conditioned() -> dict[str, torch.Tensor]:
    model, x = scrambled(IllConditioned()), torch.randn(8, WIDTH)
    QUICKLY.record(model, "noisy_trace.pt", x)
    return {"exact linear": model.double().linear(x.double()).float(), "exact norm": model(x.double()).float()}


def compiled() -> dict[str, torch.Tensor]:
    model, x = scrambled(nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))), torch.randn(4, 3)
    warm: Any = torch.compile(model, backend="eager")
    with torch.no_grad():
        warm(x)
    QUICKLY.record(warm, "compiled_trace.pt", x)
    return {"compiled 0": model[0](x)}


def padded() -> dict[str, torch.Tensor]:
    """Under `no_grad`, the encoder would drop the padding and call none of its layers' parts."""
    layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True)
    encoder, x = scrambled(nn.TransformerEncoder(layer, 2)), torch.randn(2, 4, 8)
    padding = torch.tensor([[False, False, True, True], [False, False, False, True]])
    QUICKLY.record(encoder, "padded_trace.pt", x, src_key_padding_mask=padding)
    return {"padded layers.0": encoder.layers[0](x, src_key_padding_mask=padding)}


def leaves_no_mark() -> None:
    def state() -> list[Any]:
        switches = [torch.backends.cudnn.allow_tf32, torch.backends.mha.get_fastpath_enabled(), torch.is_grad_enabled()]
        precisions = [torch.get_float32_matmul_precision(), torch.backends.cudnn.conv.fp32_precision]
        modules = [(m.training, sorted(vars(m)), len(m._forward_hooks), getattr(m, "eps", 0)) for m in model.modules()]
        tensors = [tensor.tolist() for tensor in (*model.parameters(), torch.get_rng_state())]
        return [switches, precisions, torch.get_default_dtype(), modules, tensors]

    model, tf32 = Transformer(), set()
    model.register_forward_hook(lambda *_: tf32.add(torch.backends.cudnn.allow_tf32))
    torch.set_float32_matmul_precision("high")
    before = state()
    record(model, os.devnull, torch.tensor([[1, 2, 0]]))
    assert state() == before and tf32 == {False}
    torch.set_float32_matmul_precision("highest")


def quickstart() -> None:
    """Learns whether a point lies inside the unit circle."""
    net = nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, 1))
    model = nn.ModuleDict({"net": net})
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    for _ in range(500):
        points = torch.rand(256, 2) * 4 - 2
        inside = (points.norm(dim=1, keepdim=True) < 1).float()
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(net(points), inside).backward()
        optimizer.step()
    torch.save(model.bfloat16().state_dict(), "circle.pt")
    points = torch.tensor([[0.1, -0.2], [0.6, 0.6], [1.5, 0.3]])
    write_expected({"points": points, "inside": net.float()(points).sigmoid()})


if __name__ == "__main__":
    for write in (traces, quickstart):
        with fresh_folder(write.__name__):
            write()
