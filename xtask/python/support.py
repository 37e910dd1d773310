"""What the fixture generators share. It runs on both pinned versions of torch."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import repeatable
import torch
from torch import nn

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests" / "fixtures"

Module = TypeVar("Module", bound=nn.Module)
# A case writes its files, and returns the name to open and the tensors that torch finds there.
Case = Callable[[], tuple[str, Mapping[str, Any]]]


@contextlib.contextmanager
def fresh_folder(name: str) -> Iterator[None]:
    """Works in an emptied fixture folder, with a seed of its own, and checks that no local path got in."""
    folder = FIXTURES / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    repeatable.start_over(zlib.crc32(name.encode()))
    with contextlib.chdir(folder):
        yield
    for path in folder.rglob("*"):
        assert not path.is_file() or os.fsencode(ROOT) not in path.read_bytes(), f"{path} names a local path"


def scrambled(module: Module) -> Module:
    """Fresh norms are all ones and zeros, which would hide a mix-up."""
    with torch.no_grad():
        for name, tensor in module.state_dict().items():
            if tensor.is_floating_point():
                tensor.copy_(torch.rand_like(tensor) + 0.5 if "running_var" in name else torch.randn_like(tensor) * 0.4)
    return module.eval()


def small_net() -> nn.Sequential:
    return scrambled(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 2, bias=False)))


def load(name: str) -> Any:
    with open(name, "rb") as file:
        return torch.load(file, map_location="cpu", weights_only=False)


def prefixed(prefix: str, tensors: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{prefix}.{key}": value for key, value in tensors.items()}


def write_json(name: str, value: Any) -> None:
    Path(name).write_text(json.dumps(value, indent=1) + "\n")


def write_expected(tensors: Mapping[str, Any], **more: Any) -> None:
    """Writes `expected.json`: each tensor's dtype, shape and dense little-endian bytes."""
    described = {}
    for key, value in tensors.items():
        if isinstance(value, np.ndarray):
            value = torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))
        value = value.detach()
        value = value.dequantize() if value.is_quantized else value
        value = value if value.layout == torch.strided else value.to_dense()
        flat = value.as_subclass(torch.Tensor).resolve_conj().resolve_neg().reshape(-1)
        dense = flat.view(torch.uint8) if flat.element_size() == 1 else flat
        data = dense.clone(memory_format=torch.contiguous_format).view(torch.uint8) if flat.numel() else flat
        described[key] = [str(value.dtype), list(value.shape), bytes(data.tolist()).hex()]
    rows = ",\n".join(f" {json.dumps(key)}: {json.dumps(row)}" for key, row in described.items())
    head = "".join(f"{json.dumps(name)}: {json.dumps(value)}, " for name, value in more.items())
    Path("expected.json").write_text(f'{{{head}"tensors": {{\n{rows}\n}}}}\n')


def write_cases(cases: list[Case]) -> None:
    for case in cases:
        with fresh_folder(f"formats/{case.__name__}"):
            name, tensors = case()
            write_expected(tensors, input=name)
