"""Records one forward pass of a PyTorch model, for pytorch-record's `Trace`. It needs only torch.

from record_trace import record
record(model, "trace.pt", input_ids, attention_mask=mask)
"""

from __future__ import annotations

import dataclasses
import inspect
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch


def record(model: torch.nn.Module, path: str | os.PathLike[str], /, *args: Any, **kwargs: Any) -> Any:
    """Runs the model in eval mode, saves its inputs and every module's output, and returns its result."""
    inputs = {key: copy for name, value in _arguments(model, args, kwargs) for key, copy in _copies(name, value)}
    outputs: dict[str, torch.Tensor] = {}
    calls: Counter[str] = Counter()

    def hook_for(name: str) -> Callable[..., None]:
        def hook(_module: torch.nn.Module, _inputs: Any, output: Any) -> None:
            calls[name] += 1
            suffix = f"#{calls[name]}" if calls[name] > 1 else ""
            outputs.update((key + suffix, copy) for key, copy in _copies(name, output))

        return hook

    modes = [(module, module.training) for module in model.modules()]
    hooks = [module.register_forward_hook(hook_for(name or "(model)")) for name, module in model.named_modules()]
    try:
        model.eval()
        with torch.no_grad():
            result = model(*args, **kwargs)
    finally:
        for handle in hooks:
            handle.remove()
        for module, training in modes:
            module.training = training
    torch.save({"pytorch_record_trace": 1, "inputs": inputs, "outputs": outputs}, os.fspath(path))
    return result


def _arguments(model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[str, Any]]:
    """Each argument under its name in `forward`, or under its position if it has none."""
    parameters = inspect.signature(model.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [(names[i] if i < len(names) else str(i), value) for i, value in enumerate(args)] + list(kwargs.items())


def _copies(name: str, value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Copies of the tensors in `value`, since a later in-place operation may overwrite them."""
    if isinstance(value, torch.Tensor):
        dense = torch.nested.to_padded_tensor(value, 0.0) if value.is_nested else value
        yield name, dense.detach().to("cpu", copy=True)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _copies(f"{name}[{key}]", item)
    elif isinstance(value, (tuple, list)):
        yield from _copies(name, dict(enumerate(value)))
    elif dataclasses.is_dataclass(value):
        yield from _copies(name, {field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
