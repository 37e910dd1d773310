"""Torch's side of the benchmark. `write DATA` makes the files; `serve DATA` times a request for each line of stdin."""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

Tensors = dict[str, torch.Tensor]
DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
SAVERS: dict[str, Callable[[Tensors], None]] = {
    "save": lambda tensors: torch.save(tensors, "out.pt"),
    "save_file": lambda tensors: save_file(tensors, "out.safetensors"),
}


def layer(name: str, *shape: int) -> Tensors:
    return {f"{name}.weight": torch.randn(shape) / shape[-1] ** 0.5, f"{name}.bias": torch.randn(shape[0])}


def transformer(vocabulary: int, width: int, layers: int) -> Tensors:
    tensors = {"embed.weight": torch.randn(vocabulary, width)}
    shapes: dict[str, tuple[int, ...]] = {f"attention.{i}": (width, width) for i in range(4)}
    shapes |= {"up": (4 * width, width), "down": (width, 4 * width), "norm": (width,)}
    for number in range(layers):
        for name, shape in shapes.items():
            tensors |= layer(f"layers.{number}.{name}", *shape)
    return tensors


def each(tensors: Tensors, change: Callable[[torch.Tensor], torch.Tensor]) -> Tensors:
    return {key: change(tensor) for key, tensor in tensors.items()}


def write() -> None:
    for name, tensors in {"small": transformer(30_522, 384, 6), "large": transformer(35_200, 1024, 16)}.items():
        torch.save(tensors, f"{name}.pt")
        torch.save(each(tensors, torch.Tensor.bfloat16), f"{name}-bf16.pt")
        save_file(tensors, f"{name}.safetensors")
    torch.save(each(tensors, torch.Tensor.half), "large-f16.pt")
    torch.save(tensors, "large-legacy.pt", _use_new_zipfile_serialization=False)
    torch.save(each(tensors, lambda tensor: tensor.t().contiguous().t()), "large-transposed.pt")
    os.makedirs("shards", exist_ok=True)
    places = {key: f"model-{i * 4 // len(tensors) + 1:05}-of-00004.safetensors" for i, key in enumerate(tensors)}
    for file in set(places.values()):
        save_file({key: tensors[key] for key in tensors if places[key] == file}, f"shards/{file}")
    Path("shards/model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    convs = {key: value for i in range(50) for key, value in layer(f"convs.{i}", 512, 512, 3, 3).items()}
    torch.save(
        each(convs, lambda t: t.to(memory_format=torch.channels_last) if t.dim() == 4 else t), "channels-last.pt"
    )
    torch.save({"embed.weight": torch.randn(232_000, 1024)}, "one.pt")
    torch.save({key: value for i in range(25_000) for key, value in layer(f"norms.{i}", 64).items()}, "many.pt")
    torch.save(transformer(1000, 64, 4), "tiny.pt")
    os.sync()


def load(way: str, file: str, dtype: torch.dtype) -> Any:
    if not file.endswith(".pt"):
        shards = sorted(Path(file).glob("*.safetensors")) or [Path(file)]
        # These tensors point into a mapping of the file, so they too need a copy to be owned.
        return [each(load_file(shard), lambda tensor: tensor.to(dtype, copy=True)) for shard in shards]
    if way == "load" or "legacy" in file:
        return each(torch.load(file, weights_only=False), lambda tensor: tensor.to(dtype))
    mapped = torch.load(file, mmap=True)
    if way == "convert":
        return save_file(mapped, "out.safetensors")
    if way == "touch":
        return mapped, [tensor.view(-1)[::1024].sum() for tensor in mapped.values()]
    return each(mapped, lambda tensor: tensor.to(dtype, copy=True))


def megabytes(field: str) -> float:
    return int(Path("/proc/self/status").read_text().split(field)[1].split()[0]) * 1024 / 1e6


def serve() -> None:
    """Each run is a fresh fork, so importing torch is off the clock and out of the peak."""
    for line in sys.stdin:
        way, file, dtype = line.split()
        if os.fork() == 0:
            before = megabytes("VmRSS:")
            to_save = torch.load(file) if way in SAVERS else {}
            start = time.perf_counter()
            try:
                _kept = SAVERS[way](to_save) if to_save else load(way, file, DTYPES[dtype])
                print((time.perf_counter() - start) * 1e3, megabytes("VmHWM:") - before, flush=True)
            except Exception as error:
                print(type(error).__name__, flush=True)
            os._exit(0)
        os.wait()


if __name__ == "__main__":
    os.makedirs(sys.argv[2], exist_ok=True)
    os.chdir(sys.argv[2])
    if sys.argv[1] == "serve":
        serve()
    elif not os.path.exists("tiny.pt"):
        write()
