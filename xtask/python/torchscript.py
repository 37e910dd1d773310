"""TorchScript archives, which need the older torch."""

import io
import zipfile
from typing import Any

import torch
from support import small_net, write_cases
from torch import nn


class WithAttribute(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = small_net()
        self.register_buffer("shift", torch.randn(2))
        self.not_state = torch.randn(2)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.net(x) * self.not_state + self.shift


def saved(module: Any) -> tuple[str, dict[str, Any]]:
    """The debug records hold the paths of the sources, so they are left out."""
    buffer = io.BytesIO()
    torch.jit.save(module, buffer)
    with zipfile.ZipFile(buffer) as old, zipfile.ZipFile("model.pt", "w") as new:
        for entry in old.infolist():
            if not entry.filename.endswith(".debug_pkl"):
                new.writestr(zipfile.ZipInfo(entry.filename), old.read(entry), entry.compress_type)
    return "model.pt", torch.jit.load("model.pt").state_dict()


def torchscript_scripted() -> tuple[str, dict[str, Any]]:
    return saved(torch.jit.script(WithAttribute()))


def torchscript_traced() -> tuple[str, dict[str, Any]]:
    return saved(torch.jit.trace(small_net(), torch.randn(2, 3)))


if __name__ == "__main__":
    write_cases([torchscript_scripted, torchscript_traced])
