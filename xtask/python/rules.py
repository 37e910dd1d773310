"""Each rule, FP8 scaling, LoRA merging and printing, as torch and PEFT do them."""

from __future__ import annotations

import copy
import os
from typing import Any

import peft
import torch
from safetensors.torch import save_file
from support import FIXTURES, fresh_folder, load, prefixed, scrambled, write_expected, write_json
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from transformers.pytorch_utils import Conv1D


def chunks(name: str, tensor: torch.Tensor, dim: int, world_size: int) -> dict[str, torch.Tensor]:
    """Ranks that `torch.chunk` leaves out get nothing."""
    parts = list(tensor.chunk(world_size, dim))
    parts += [tensor.narrow(dim, 0, 0)] * (world_size - len(parts))
    return {f"{name}.dim{dim}.{rank}of{world_size}": part for rank, part in enumerate(parts)}


def interleaved(weight: torch.Tensor, head_dim: int, rotated: int) -> torch.Tensor:
    heads = weight.unflatten(0, (-1, head_dim))
    pairs = torch.stack(heads[:, :rotated].chunk(2, 1), 2).flatten(1, 2)
    return torch.cat([pairs, heads[:, rotated:]], 1).flatten(0, 1)


def operations() -> None:
    fused, cube, bias = torch.randn(12, 5), torch.randn(2, 3, 4), torch.randn(12)
    experts = {f"experts.{i}.w": torch.randn(2, 3) for i in range(11)}
    saved = {"fused": fused, "copy": fused.clone(), "other": torch.randn(12, 5), "cube": cube, "bias": bias}
    torch.save({**saved, **dict(sorted(experts.items()))}, "source.pt")
    expected = {
        **prefixed("split", dict(zip("qkv", fused.chunk(3), strict=True))),
        **prefixed("sizes", dict(zip("ab", fused.split([2, 3], -1), strict=True))),
        "concat": torch.cat([saved["other"], fused], 1),
        "stack": torch.stack(list(experts.values())),
        "stack_last": torch.stack(list(experts.values()), -1),
        "transpose": fused.t(),
        "permute": cube.permute(2, 0, 1),
        "reshape": cube.permute(2, 0, 1).reshape(-1, 3),
        "tie": fused,
        "rotary.fused": interleaved(fused, 6, 6),
        "rotary.bias": interleaved(bias, 6, 6),
        "partial_rotary": interleaved(fused, 6, 4),
        "cast": fused.bfloat16(),
        "add": 1 + fused,
        "multiply": fused * -0.125,
        **{f"unstack.{index}": layer for index, layer in enumerate(cube.unbind(1))},
        "chain": torch.cat([saved["other"], fused]).t().reshape(8, 15).chunk(3, 1)[1].half(),
    }
    distributed = FIXTURES / "formats" / "distributed"
    dcp_to_torch_save(distributed, "merged.pt")
    for name, tensor in {"fused": fused, **prefixed("model", load("merged.pt")["model"])}.items():
        for dim in (0, 1):
            expected |= chunks(name, tensor, dim, 2) | chunks(name, tensor, dim, 4)
    os.remove("merged.pt")
    write_expected(expected)


def fp8() -> None:
    def weight(*shape: int) -> torch.Tensor:
        return (torch.randn(*shape) * 50).to(torch.float8_e4m3fn)

    scales = {
        "whole.weight_scale": torch.rand(()),
        "comfy.scale_weight": torch.rand(1),
        "rows.weight_scale": torch.rand(3, 1).bfloat16(),
        "blocks.weight_scale_inv": torch.rand(2, 2),
    }
    weights = {f"{name}.weight": weight(3, 4) for name in ("whole", "comfy", "rows", "bare")}
    weights["blocks.weight"] = weight(131, 8)
    save_file({**weights, **scales}, "model.safetensors")
    factors = {f"{key.split('.')[0]}.weight": scale.float() for key, scale in scales.items()}
    factors["blocks.weight"] = factors["blocks.weight"].repeat_interleave(128, 0)[:131].repeat_interleave(4, 1)
    write_expected({key: values.float() * factors.get(key, 1.0) for key, values in weights.items()})


def lora() -> None:
    layers = {
        "embed": nn.Embedding(5, 4),
        "query": nn.Linear(4, 4),
        "value": nn.Linear(4, 6),
        "conv": nn.Conv2d(2, 3, 2),
        "gpt": nn.ModuleDict({"fused": Conv1D(12, 4), "square": Conv1D(4, 4)}),
        "head": nn.Linear(4, 2),
    }
    base: Any = scrambled(nn.ModuleDict(layers))
    save_file(base.state_dict(), "base.safetensors")
    options: dict[str, dict[str, Any]] = {
        "plain": {"target_modules": ["embed", "query", "value", "conv"], "modules_to_save": ["head"]},
        "patterns": {
            "target_modules": ["query", "value"],
            "rank_pattern": {"value": 3},
            "alpha_pattern": {"query": 1},
            "use_rslora": True,
            "bias": "lora_only",
        },
        "transposed": {"target_modules": ["fused", "square"], "fan_in_fan_out": True},
        # PEFT saves fan_in_fan_out as the last layer wants it.
        "mixed": {"target_modules": ["square", "head"], "fan_in_fan_out": True},
        "dora": {"target_modules": ["query"], "use_dora": True},
    }
    expected: dict[str, torch.Tensor] = {}
    for name, more in options.items():
        model: Any = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(r=2, lora_alpha=5, **more))
        for parameter in model.parameters():
            if parameter.requires_grad:
                nn.init.normal_(parameter)
        model.save_pretrained(name, save_embedding_layers=False)
        os.remove(f"{name}/README.md")
        expected |= prefixed(name, model.merge_and_unload().state_dict())
    write_expected(expected)


def printing() -> None:
    """Tensors with torch's own text and statistics, and a changed copy with torch's verdict on it."""
    tensors = {
        "matrix": torch.randn(3, 4),
        "elided": torch.randn(40, 30),
        "cube": torch.randn(2, 2, 3),
        "long": torch.randn(30),
        "tiny": torch.randn(5) * 1e-6,
        "whole": torch.arange(4.0),
        "integers": torch.arange(-3, 9).reshape(3, 4),
        "scalar": torch.tensor(1.5),
    }
    changed = {**tensors, "elided": tensors["elided"] + torch.randn(40, 30) * 1e-5}
    torch.save(tensors, "a.pt")
    torch.save(changed, "b.pt")
    a, b = tensors["elided"], changed["elided"]
    outside = ~torch.isclose(a, b, rtol=1.3e-6, atol=1e-5)
    worst = torch.unravel_index(((a.double() - b.double()).abs() * outside).argmax(), a.shape)
    facts = {
        "text": {key: torch._tensor_str._tensor_str(tensor, 0) for key, tensor in tensors.items()},
        "stats": [f(a.double()).item() for f in (torch.min, torch.max, torch.mean, torch.std)],
        "histogram": [int(count) for count in a.double().histc(8)],
        "outside": int(outside.sum()),
        "worst": [int(index) for index in worst],
    }
    write_json("expected.json", facts)


if __name__ == "__main__":
    for write in (operations, fp8, lora, printing):
        with fresh_folder(write.__name__):
            write()
