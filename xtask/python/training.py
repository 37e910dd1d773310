"""What training leaves in a checkpoint: averaged copies, and weights that are computed from parts."""

from __future__ import annotations

import copy
from typing import Any

import torch
from support import fresh_folder, prefixed, scrambled, small_net, write_expected
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.optim.swa_utils import AveragedModel


def averages() -> None:
    model, average = small_net(), small_net()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(2, 3)).sum().backward()
    optimizer.step()
    parameters = {key: value.detach() for key, value in average.named_parameters()}
    moments = {key: optimizer.state[value]["exp_avg"] for key, value in model.named_parameters()}
    counters = {"initted": torch.tensor(True), "step": torch.tensor(9)}
    beside: dict[str, dict[str, Any]] = {
        "averaged_model": {"swa": AveragedModel(average).state_dict()},
        "ema_pytorch": {"ema": {**counters, **prefixed("ema_model", average.state_dict())}},
        "shadow_params": {"ema": {"decay": 0.99, "shadow_params": list(parameters.values())}},
        "parameters_only": {"ema": parameters},
        "without_dots": {"ema": {key.replace(".", ""): value for key, value in parameters.items()}},
        "in_optimizer": {"optimizer_states": [{"ema": tuple(parameters.values())}]},
        "moments": {"optimizer": {"exp_avg": moments}},
    }
    for name, more in beside.items():
        torch.save({"model": model.state_dict(), "adam": optimizer.state_dict(), **more}, f"{name}.pt")
    write_expected({**prefixed("model", model.state_dict()), **prefixed("average", average.state_dict())})


def folds() -> None:
    utils: Any = nn.utils

    def pruned(layer: nn.Module) -> nn.Module:
        prune.l1_unstructured(layer, "weight", 0.4)
        return layer

    wraps = {
        "weight_norm_hook": utils.weight_norm,
        "weight_norm": parametrizations.weight_norm,
        "spectral_norm_hook": utils.spectral_norm,
        "spectral_norm": parametrizations.spectral_norm,
        "pruning": pruned,
    }
    layers = scrambled(nn.ModuleDict({"conv": nn.Conv1d(3, 4, 2), "up": nn.ConvTranspose1d(4, 2, 3)}))
    expected: dict[str, torch.Tensor] = {}
    for name, wrap in wraps.items():
        model: Any = nn.ModuleDict({key: wrap(copy.deepcopy(layer)) for key, layer in layers.items()})
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model.up(model.conv(torch.randn(1, 3, 5))).sum().backward()
        optimizer.step()
        model.eval()
        model.up(model.conv(torch.randn(1, 3, 5)))
        torch.save(model.state_dict(), f"{name}.pt")
        expected |= {f"{name}.{key}.weight": layer.weight for key, layer in model.items()}
    write_expected(expected)


if __name__ == "__main__":
    for write in (averages, folds):
        with fresh_folder(write.__name__):
            write()
