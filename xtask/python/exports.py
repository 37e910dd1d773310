"""Exported models for `generate`, with their traces."""

from __future__ import annotations

import re
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import operations
import torch
from safetensors.torch import save_file
from support import ROOT, fresh_folder, scrambled
from torch import Tensor, nn
from torch.nn import functional

sys.path.append(str(ROOT / "crates" / "pytorch-record" / "src" / "debug" / "trace"))
from record_trace import Recorder, export  # noqa: E402


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        batch, length, width = x.shape
        projected = self.qkv(x).view(batch, length, 3 * self.heads, -1).transpose(1, 2)
        query, key, value = projected.chunk(3, 1)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.out(attended.transpose(1, 2).reshape(batch, length, width))


class Block(nn.Module):
    def __init__(self, width: int, hidden: int, is_first: bool) -> None:
        super().__init__()
        self.norm = nn.Identity() if is_first else nn.LayerNorm(width, eps=1e-6)
        self.attention = Attention(width, 2)
        self.mlp = nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Dropout(0.1), nn.Linear(hidden, width))

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        x = x + self.attention(normed)
        return x + self.mlp(x)


class TinyGpt(nn.Module):
    """It has a tied head, a buffer that is not saved, and blocks that differ."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(20, 8)
        self.positions = nn.Embedding(16, 8)
        self.register_buffer("position_ids", torch.arange(16), persistent=False)
        self.blocks = nn.ModuleList(Block(8, hidden, number == 0) for number, hidden in enumerate([12, 12, 16]))
        self.head = nn.Linear(8, 20, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, input_ids: Tensor) -> Tensor:
        position_ids = self.position_ids[: input_ids.shape[1]]
        x = self.tokens(input_ids) + self.positions(position_ids)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class Layers(nn.Module):
    """The modules of torch.nn, each on the input of its rank."""

    def __init__(self) -> None:
        super().__init__()
        encoder = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True, norm_first=True)
        self.on_x = nn.ModuleList(
            [
                nn.Linear(6, 2),
                nn.LayerNorm(6, bias=False),
                nn.LayerNorm(6, elementwise_affine=False),
                nn.RMSNorm(6),
                nn.PReLU(),
                nn.Dropout(0.3),
                nn.AlphaDropout(),
                nn.TransformerEncoder(encoder, 2, enable_nested_tensor=False),
            ]
        )
        self.on_line = nn.ModuleList(
            [
                nn.Conv1d(4, 2, 3, 2, 1),
                nn.Conv1d(4, 4, 2, padding="same", groups=2),
                nn.ConvTranspose1d(4, 2, 3, 2, 1, 1),
                nn.BatchNorm1d(4, 0.1),
                nn.InstanceNorm1d(4, affine=True),
                nn.Conv1d(4, 2, 3, padding=2, padding_mode="circular"),
                nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 2, 3)),
                nn.utils.weight_norm(nn.Conv1d(4, 2, 3)),
            ]
        )
        self.on_image = nn.ModuleList(
            [
                nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 0), (1, 2), 2),
                nn.Conv2d(4, 2, (2, 3), padding="same"),
                nn.PReLU(4),
                nn.Conv2d(4, 2, 3, padding=1, padding_mode="reflect"),
                nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, 2, False),
                nn.BatchNorm2d(4),
                nn.BatchNorm2d(4, affine=False),
                nn.BatchNorm2d(4, track_running_stats=False),
                nn.GroupNorm(2, 4),
                nn.GroupNorm(2, 4, affine=False),
                nn.InstanceNorm2d(4, track_running_stats=True),
                nn.Sequential(nn.Upsample(scale_factor=2), nn.ZeroPad2d(1), nn.Softmax2d(), nn.Flatten()),
            ]
        )
        self.on_volume = nn.ModuleList([nn.Conv3d(1, 2, 3, 2, 1), nn.ConvTranspose3d(1, 2, 2, 2), nn.BatchNorm3d(1)])
        self.embedding = nn.Embedding(5, 3, padding_idx=0)
        self.attention = nn.MultiheadAttention(6, 2, kdim=3, vdim=3, batch_first=True)
        self.decoder = nn.TransformerDecoderLayer(6, 3, 8, activation="gelu", batch_first=True)
        self.bilinear = nn.Bilinear(6, 3, 2)

    def forward(self, x: Tensor, ids: Tensor, image: Tensor) -> list[Any]:
        words = self.embedding(ids.abs())
        inputs = [(self.on_x, x), (self.on_line, image[:, :, 0]), (self.on_image, image)]
        outputs = [layer(given) for layers, given in [*inputs, (self.on_volume, image[:, None])] for layer in layers]
        causal = nn.Transformer.generate_square_subsequent_mask(x.shape[1])
        outputs += [self.embedding(ids[0].abs()), self.bilinear(x, words), self.on_image[0](image[0])]
        outputs += self.attention(x, words, words, key_padding_mask=ids > 3)
        return [*outputs, self.decoder(x, x[:, :3], tgt_mask=causal, tgt_is_causal=True)]


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(6, 4, 2, batch_first=True, bidirectional=True, proj_size=3)
        self.gru = nn.GRU(6, 4, 2, bias=False)
        self.tanh = nn.RNN(6, 4, batch_first=True, bidirectional=True)
        self.relu = nn.RNN(6, 4, nonlinearity="relu", batch_first=True)
        self.lstm_cell = nn.LSTMCell(6, 4)
        self.cells = nn.ModuleList([nn.GRUCell(6, 4), nn.RNNCell(6, 4, False), nn.RNNCell(6, 4, nonlinearity="relu")])

    def forward(self, x: Tensor) -> list[Any]:
        hidden, memory = self.lstm_cell(x[:, 1], self.lstm_cell(x[:, 0]))
        steps = [cell(x[:, 2], hidden) for cell in self.cells]
        outputs = self.tanh(x)[0]
        middle = outputs[:, outputs.shape[1] // 2] / outputs.shape[1] ** 0.5
        return [middle, self.lstm(x), self.gru(x.transpose(0, 1)), self.tanh(x), self.relu(x, memory[None])[0], steps]


class Tagger(nn.Module):
    """For a plain export, which fixes a recurrent layer's length."""

    def __init__(self, uses_length: bool) -> None:
        super().__init__()
        self.uses_length, self.gru = uses_length, nn.GRU(6, 4, batch_first=True)

    def forward(self, x: Tensor) -> list[Tensor]:
        outputs = self.gru(x)[0]
        alike = [outputs.flatten().view_as(outputs), x.flatten().reshape_as(x), x[:1].expand_as(x)]
        return [outputs[:, x.shape[1] // 2 if self.uses_length else -1], *alike]


class Pair(NamedTuple):
    centred: Tensor
    total: Tensor


@dataclass
class Summary:
    pair: Pair
    first: Tensor


class Stateless(nn.Module):
    """It has no weights, containers of its own, and another path for a batch of one."""

    def forward(self, x: Tensor) -> Summary:
        return Summary(Pair(x - x.mean(0) if x.shape[0] > 1 else x, x.sum(1)), x[:, 0])


class Variadic(nn.Module):
    """Its guards name its inputs as items of a tuple."""

    def forward(self, *parts: Tensor) -> Tensor:
        return parts[0] - parts[1]


class Writes(nn.Module):
    """In-place operations, and the wrappers that hold graphs of their own."""

    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(6, 6)

    def forward(self, x: Tensor, ids: Tensor, image: Tensor) -> dict[str, Tensor]:
        y = self.linear(x)
        early, column = y * 1, y[..., 1]
        y[:, 0] = 1
        y[..., :2] += x[..., 4:]
        y.transpose(1, 2)[:, 3].mul_(2).add_(ids)
        y.view(-1, 2, 3)[:, 1, ::2] = 0.5
        y[ids > 2] = -1.0
        y[0, 1, 2] = x.sum()
        left, right = y.chunk(2, -1)
        left.relu_()
        right.permute(2, 0, 1)[-1].zero_()
        square = image[..., :5, :5] * 1
        square.ravel()[3] = 4
        square.diagonal(0, 2, 3).fill_(3)
        square[:, [0, 2]] *= 2
        square.masked_fill_(square < -1, 0).clamp_(max=2.5).unsqueeze_(0)
        counts = ids.clone()
        counts[:, 1:] += ids[:, :-1]
        seen = ids > 0
        seen |= counts < -2
        with torch.no_grad():
            frozen = self.linear(y)
            with torch.autocast("cpu", enabled=False):
                frozen = frozen.float().sin()
        return dict(y=y, early=early, column=column, square=square, counts=counts, seen=seen, frozen=frozen)


class Unportable(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(6, 6), Spectrum())

    def forward(self, x: Tensor) -> Tensor:
        pooled = functional.avg_pool2d(x, 1, divisor_override=2)
        return self.inner(pooled).lgamma()


class Spectrum(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.fft.rfft(x).abs()


class Awkward(nn.Module):
    """Its names are none of Rust's, and it branches on a size."""

    def __init__(self) -> None:
        super().__init__()
        names = ["type", "self", "Mixed-Case", 'quote"} panic!("', "größe", "trace"]
        self.parts = nn.ModuleDict({f"{name}_" if name == "type" else name: nn.Linear(6, 6) for name in names})
        self.fn = type("Vec", (Spare,), {})()
        self.mapper, self.trace = nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6)), nn.Linear(6, 6)
        self.register_buffer("table", torch.rand(20, 6), persistent=False)

    def forward(self, match: Tensor) -> dict[str, Tensor]:
        for part in self.parts.values():
            match = part(match)  # */ "{}" \
        loop = match * 2 if match.shape[1] > 4 else match
        return {"self": self.fn(self.trace(self.mapper(loop))), "a b": loop[:, 0] @ self.table.T}


class Spare(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.device = nn.Parameter(torch.ones(6))
        self.unused = nn.Parameter(torch.ones(2))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.device


def write(name: str, model: nn.Module, first: Any, second: Any) -> None:
    export(scrambled(model), f"{name}.pt2", first, second)
    shrink(f"{name}.pt2")


def write_plain(name: str, model: nn.Module, first: Tensor, second: Tensor) -> None:
    dynamic = [dict.fromkeys((0, 1), torch.export.Dim.AUTO)]
    torch.export.save(torch.export.export(scrambled(model), (first,), dynamic_shapes=dynamic), f"{name}.pt2")
    shrink(f"{name}.pt2")
    if not model.uses_length:
        for number, sample in enumerate((first, second), 1):
            Recorder(seconds_for_causes=0).record(model, f"{name}.trace-{number}.pt", sample)


def shrink(path: str) -> None:
    """Deflates the archive, and cuts the paths in its stack traces."""
    with zipfile.ZipFile(path) as archive:
        entries = {entry: archive.read(entry) for entry in archive.namelist() if "serialization_id" not in entry}
    with zipfile.ZipFile(path, "w") as archive:
        for entry, data in entries.items():
            if entry.endswith(".json"):
                data = re.sub(rb'(File \\")/[^"]*/site-packages/', rb"\1", data)
                data = re.sub(rb'(File \\")/[^"]*/', rb"\1", data)
            archive.writestr(zipfile.ZipInfo(entry), data, zipfile.ZIP_DEFLATED, 9)


def write_tiny_gpt() -> None:
    model = TinyGpt()
    write("tiny_gpt", model, torch.randint(20, (1, 5)), torch.randint(20, (3, 9)))
    weights = {key: value for key, value in model.state_dict().items() if key != "head.weight"}
    save_file(weights, "tiny_gpt.safetensors")
    # As another library names them, with a head that the model lacks.
    renamed = {"model." + key.replace("blocks.", "h.").replace("qkv", "c_attn"): weights[key] for key in weights}
    save_file(renamed | {"pooler.weight": torch.randn(3, 7)}, "tiny_gpt_renamed.safetensors")
    torch.save(model, "tiny_gpt_pickled.pt")
    model(torch.tensor([[3, 1, 4, 1, 5]])).square().mean().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    save_file(weights, "tiny_gpt_stepped.safetensors")


def main() -> None:
    import transformers.integrations.moe  # noqa: F401  It registers the operation that experts run.

    with fresh_folder("exports"):
        write_tiny_gpt()
        samples = operations.sample(2, 7, 9, 10), operations.sample(3, 6, 11, 13)
        for name, expressions in operations.GROUPS.items():
            write(name, operations.Operations(expressions), *samples)
        write("layers", Layers(), *samples)
        write("writes", Writes(), *samples)
        write("recurrent", Recurrent(), torch.randn(2, 7, 6), torch.randn(3, 5, 6))
        write_plain("plain_tagger", Tagger(False), torch.randn(2, 7, 6), torch.randn(3, 5, 6))
        write_plain("plain_middle", Tagger(True), torch.randn(2, 7, 6), torch.randn(3, 5, 6))
        for name, model in [("stateless", Stateless()), ("awkward", Awkward()), ("unportable", Unportable())]:
            write(name, model, *(sample[0] for sample in samples))
        write("variadic", Variadic(), *((sample[0], sample[0].exp()) for sample in samples))
        for trace in Path().glob("unportable.trace-*"):
            trace.unlink()


if __name__ == "__main__":
    main()
