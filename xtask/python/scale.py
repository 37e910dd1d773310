"""Times the command on very many and very large tensors: `scale.py BINARY FOLDER`. It needs Linux and 25 GB of disk."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

BINARY = os.path.abspath(sys.argv[1])


def report(label: str, *arguments: str) -> None:
    """The shell's counter includes what its child read, and GNU time gives that child's own peak."""
    script = '/usr/bin/time -qf %M "$0" "$@" 2>&1 >/dev/null; grep rchar /proc/$$/io'
    runs = []
    for _ in range(2):
        Path("out.safetensors").unlink(missing_ok=True)
        start = time.perf_counter()
        peak, _, read = subprocess.check_output(["sh", "-c", script, BINARY, *arguments], text=True).split()
        runs.append(time.perf_counter() - start)
    print(f"| {label} | {min(runs):.2f} | {int(peak) * 1024 / 1e6:.0f} | {int(read) / 1e6:,.0f} |", flush=True)


def many() -> None:
    for count in (50_000, 500_000):
        torch.save({f"layers.{i}.weight": torch.ones(16) for i in range(count)}, "many.pt")
        report(f"`convert`, {count:,} tensors", "convert", "many.pt", "out.safetensors")
    names = {
        "model.layers.{}.mlp.experts.{}.gate_proj": "blocks.{}.moe.{}.gate",
        "model.layers.{}.mlp.experts.{}.up_proj": "blocks.{}.moe.{}.up",
    }
    for file, side in (("source.safetensors", names.keys()), ("target.safetensors", names.values())):
        modules = [name.format(layer, expert) for name in side for layer in range(100) for expert in range(250)]
        save_file({f"{module}.{leaf}": torch.ones(2) for module in modules for leaf in ("weight", "bias")}, file)
    report("`check` with suggestions, 100,000 keys", "check", "source.safetensors", "--against", "target.safetensors")


def large() -> None:
    """A tensor of 2.5 GB and 30 of 250 MB, in a file that needs zip64."""
    rows = torch.arange(152_588, dtype=torch.float32)[:, None]
    columns = torch.randn(4096)
    tensors = {"huge": rows + columns} | {f"layers.{i}": rows[:15_259] * i + columns for i in range(30)}
    torch.save(tensors, "large.pt")
    del tensors
    report("`inspect --stats`, 10 GB", "inspect", "large.pt", "--stats")
    report("`diff`, 10 GB with itself", "diff", "large.pt", "large.pt")
    for dim in (0, 1):
        Path("share.toml").write_text(f"[[rule]]\nshard = ''\ndim = {dim}\nrank = 1\nworld_size = 8\n")
        report(
            f"`convert`, an eighth along dimension {dim}",
            "convert",
            "large.pt",
            "out.safetensors",
            "--rules",
            "share.toml",
        )
    report("`convert`, 10 GB", "convert", "large.pt", "out.safetensors")
    saved = torch.load("large.pt", mmap=True)
    with safe_open("out.safetensors", "pt") as converted:
        assert all(torch.equal(converted.get_tensor(key), saved[key]) for key in ("huge", "layers.29"))


if __name__ == "__main__":
    os.makedirs(sys.argv[2], exist_ok=True)
    os.chdir(sys.argv[2])
    print("| Work | Seconds | Peak MB | MB read |\n|---|--:|--:|--:|")
    many()
    large()
    for name in ("large.pt", "out.safetensors"):
        os.remove(name)
