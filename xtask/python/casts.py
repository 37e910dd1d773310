"""Torch's result for every 8-bit and 16-bit float through each cast, and for wider floats near rounding ties."""

from __future__ import annotations

import zlib
from typing import Any

import torch
from support import fresh_folder, write_json

TARGETS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
NARROW = "float16 bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e5m3fnu float8_e8m0fnu"


def every_value(dtype: torch.dtype) -> torch.Tensor:
    bits = torch.arange(1 << (8 * dtype.itemsize))
    return bits.to(torch.uint8 if dtype.itemsize == 1 else torch.uint16).view(dtype)


def near_ties(dtype: torch.dtype) -> torch.Tensor:
    """Points halfway between neighbours of each 16-bit type, and the next values on both sides."""
    halves = []
    for narrow in TARGETS[:2]:
        values = every_value(narrow)[:0x7C00].double()
        middles = ((values[:-1] + values[1:]) / 2)[::61].to(dtype)
        halves += [middles, middles.nextafter(middles * 2), -middles.nextafter(middles * 0)]
    edges = torch.tensor([65519.0, 65520.0, 3.39e38, 3.4e38, 1e39, 1e-46, float("inf"), float("nan")], dtype=dtype)
    return torch.cat([*halves, edges])


def outcome(values: torch.Tensor, target: torch.dtype) -> dict[str, Any]:
    """The positions that overflow, as ranges, and a CRC of the other results with each NaN as 1.5."""
    result = values.to(target)
    overflows = result.isinf() & ~values.double().isinf()
    edges = torch.diff(overflows.int(), prepend=torch.zeros(1), append=torch.zeros(1)).nonzero().reshape(-1, 2)
    kept = result.masked_fill(result.isnan(), 1.5)[~overflows]
    return {"overflows": edges.flatten().tolist(), "crc": zlib.crc32(kept.view(torch.uint8).numpy().tobytes())}


if __name__ == "__main__":
    with fresh_folder("casts"):
        sources = {name: every_value(getattr(torch, name)) for name in NARROW.split()}
        sources |= {"float32": near_ties(torch.float32), "float64": near_ties(torch.float64)}
        torch.save(sources, "values.pt")
        results = {name: {str(to): outcome(values, to) for to in TARGETS} for name, values in sources.items()}
        write_json("expected.json", results)
