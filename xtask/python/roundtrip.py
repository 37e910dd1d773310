"""Opens what Rust saved, in PyTorch: `roundtrip.py FOLDER COMMAND`. The folder is that of `cargo xtask parity`."""

from __future__ import annotations

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import ports
import torch
import transformers
from safetensors.torch import load_file
from support import FIXTURES

TOLERANCE = 1e-4


def check(name: str, theirs: torch.Tensor, ours: list[float], scale: float) -> None:
    error = (theirs.flatten() - torch.tensor(ours)).abs().max().item() / scale
    print(f"{name:16} {error:.1e}")
    assert error <= TOLERANCE, f"{name} differs in PyTorch"


def changed_ports(folder: Path) -> None:
    """Within the tolerance of each output's largest value."""
    theirs = ports.minilm(f"{folder}/minilm") | ports.resnet(load_file(folder / "resnet/model.safetensors"))
    theirs |= ports.language_models(f"{folder}/gpt2", f"{folder}/smollm") | ports.whisper(f"{folder}/whisper")
    for name, ours in json.loads((folder / "outputs.json").read_text()).items():
        check(name, theirs[name], ours, theirs[name].abs().max().item())


def fine_tune(folder: Path) -> None:
    ours = json.loads((folder / "tuned.json").read_text())
    tuned = str(folder / "tuned")
    model = ports.strictly(transformers.AutoModelForSequenceClassification, tuned, num_labels=len(ours["sentences"]))
    batch = transformers.AutoTokenizer.from_pretrained(tuned)(ours["sentences"], padding=True, return_tensors="pt")
    check("fine-tuned", model(**batch).logits, ours["logits"], 1.0)


def tensors_in(value: Any, key: str = "") -> dict[str, torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return {key: value}
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list | tuple) else []
    children = (tensors_in(child, f"{key}.{name}".lstrip(".")) for name, child in items)
    return {path: tensor for found in children for path, tensor in found.items()}


def torch_files(folder: Path, command: str) -> None:
    """Each converted fixture holds the tensors that torch wrote, safely opened, and mapped too."""
    for case in ("dtypes", "views", "training"):
        out = folder / f"{case}.pt"
        subprocess.run([command, "convert", FIXTURES / "formats" / case / "model.pt", out], check=True)
        expected = json.loads((FIXTURES / "formats" / case / "expected.json").read_text())["tensors"]
        for mmap in (False, True):
            found = tensors_in(torch.load(out, weights_only=True, mmap=mmap))
            as_hex = {key: bytes(tensor.reshape(-1).view(torch.uint8).tolist()).hex() for key, tensor in found.items()}
            described = {key: [str(tensor.dtype), list(tensor.shape), as_hex[key]] for key, tensor in found.items()}
            assert described == expected, case
        print(f"{case + '.pt':16} opens in torch")


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    with torch.no_grad():
        torch_files(Path(sys.argv[1]), sys.argv[2])
        changed_ports(Path(sys.argv[1]))
        fine_tune(Path(sys.argv[1]))
