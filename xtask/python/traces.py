"""A small transformer with its trace, a model of awkward outputs with its trace, and the quickstart's checkpoint."""

from __future__ import annotations

import sys
from typing import Any

import torch
from support import ROOT, fresh_folder, scrambled, write_expected
from torch import nn

sys.path.append(str(ROOT / "crates" / "pytorch-record" / "src" / "debug"))
from record_trace import record  # noqa: E402

WIDTH, HEADS = 16, 2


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

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = (layer(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        mixed = nn.functional.scaled_dot_product_attention(self.rotary(q), self.rotary(k), v)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attn_norm, self.ffn_norm = nn.LayerNorm(WIDTH, eps=1e-5), nn.LayerNorm(WIDTH, eps=1e-5)
        self.attn = Attention()
        self.up, self.act, self.down = nn.Linear(WIDTH, 24), nn.GELU(), nn.Linear(24, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attn(self.attn_norm(x))
        return x + self.down(self.act(self.up(self.ffn_norm(x))))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(10, WIDTH)
        self.blocks = nn.Sequential(*[Block() for _ in range(4)])

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.blocks(self.embed(ids))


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
    torch.save(model.state_dict(), "transformer.pt")
    record(model, "transformer_trace.pt", torch.tensor([[1, 7, 4, 4, 9]]))

    awkward, x, shift = scrambled(Awkward()), torch.randn(4, 3), torch.randn(3)
    first = awkward.linear(x + shift)
    second = awkward.linear(first.relu())
    states, last = awkward.gru(second.relu())
    write_expected({"x": x, "shift": shift, "first": first, "second": second, "states": states, "last": last})
    record(awkward, "awkward_trace.pt", x, shift=shift)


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
