"""Times loads of quantized layers beside their libraries' own dequantization: BENCH_BINARY COMMAND FOLDER [NAME...]."""

from __future__ import annotations

import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
from quantizers import USUAL, Packed
from safetensors.torch import load_file

SHAPE, LAYERS, ROUNDS = (11008, 4096), 6, 5


def upstream_ms(layer: Packed) -> float:
    """Its tensors are in memory already."""
    start = time.perf_counter()
    dense = [layer.dequantize() for _ in range(LAYERS)]
    elapsed = time.perf_counter() - start
    del dense  # Kept until now, as a model keeps its weights.
    return elapsed * 1e3


def check_values(command: str, folder: Path, layer: Packed) -> None:
    out = folder.with_suffix(".safetensors")
    subprocess.run([command, "convert", folder, out, "--dtype", "f32", "--top-level-key", "0"], check=True)
    expected = layer.dequantize().float()
    assert (load_file(out)[layer.key] - expected).abs().max() <= expected.abs().max() / 128, folder
    out.unlink()


def load(bench: str, folder: Path, into: str) -> list[float]:
    """Milliseconds and peak megabytes. The second of two runs counts, as idle memory is slow to get."""
    outputs = [subprocess.check_output([bench, "dense", folder, into]) for _ in range(2)]
    return [float(figure) for figure in outputs[-1].split()]


def main(bench: str, command: str, data: str, *names: str) -> None:
    print("| Format | To | Its library | Candle | Lead | Peak over the weights | Burn, f32 |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for name in names or USUAL:
        folder, layer = Path(data) / name, USUAL[name](torch.randn(SHAPE))
        layer.write(folder, [str(number) for number in range(LAYERS)])
        check_values(command, folder, layer)
        dtype = layer.dequantize().dtype
        short = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32"}[dtype]
        rounds = []
        for _ in range(ROUNDS):
            upstream_ms(layer)
            rounds.append([upstream_ms(layer), *load(bench, folder, short), load(bench, folder, "burn")[0]])
        theirs, ours, megabytes, burn = map(statistics.median, zip(*rounds, strict=True))
        excess = megabytes * 1e6 / (LAYERS * SHAPE[0] * SHAPE[1] * dtype.itemsize) - 1
        times = f"{theirs:.0f} ms | {ours:.0f} ms | {theirs / ours:.1f}x | {excess:.0%} | {burn:.0f} ms"
        print(f"| {name} | {short} | {times} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
