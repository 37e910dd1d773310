"""A layer in each quantized format, in a folder NAME, and NAME.safetensors with what its library makes of it."""

from __future__ import annotations

import sys
from functools import partial
from pathlib import Path
from unittest import mock

import bitsandbytes as bnb
import torch
from peft import LoraConfig, get_peft_model
from quantizers import USUAL, ao, bnb_4bit, compressed, gptq, linear, torchao, torchao_model
from safetensors.torch import load_file, save_file
from support import fresh_folder, scrambled
from torch import nn

packed = partial(compressed, form="pack-quantized")
# With a weight's shape. Some end in a short group or a padded word.
RARER = {
    "gptq_v2_8bit": (partial(gptq, bits=8, group_size=64, form="gptq_v2"), (32, 96)),
    "gptq_2bit_rows": (partial(gptq, bits=2, group_size=-1, form="gptq"), (32, 64)),
    "bnb_nf4_as_bf16": (partial(bnb_4bit, kind="nf4", storage=torch.bfloat16), (12, 20)),
    "bnb_fp4_odd": (partial(bnb_4bit, kind="fp4"), (7, 21)),
    "packed_int4_zeros": (partial(packed, num_bits=4, strategy="group", group_size=6, symmetric=False), (11, 18)),
    "packed_int8_channels": (partial(packed, num_bits=8, strategy="channel", symmetric=False), (5, 10)),
    "plain_int8_zeros": (partial(compressed, form="int-quantized", strategy="tensor", symmetric=False), (5, 10)),
    "packed_mxfp4": (partial(compressed, form="mxfp4-pack-quantized", preset="MXFP4A16"), (6, 64)),
    "torchao_int8_groups": (partial(torchao, config=ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(8))), (6, 24)),
}


def weight_of(shape: tuple[int, int]) -> torch.Tensor:
    return torch.randn(shape) * (torch.rand(shape[0], 1) + 0.1) + 0.2


def write_pickled() -> None:
    model = torchao_model(weight_of((6, 16)), ao.Int8WeightOnlyConfig())
    Path("torchao_pickled").mkdir()
    torch.save(model.state_dict(), "torchao_pickled/pytorch_model.bin")
    save_file({"layer.weight": model.state_dict()["layer.weight"].dequantize()}, "torchao_pickled.safetensors")


def write_pickled_modules() -> None:
    for name, kind in ("int8", partial(bnb.nn.Linear8bitLt, has_fp16_weights=False)), ("nf4", bnb.nn.LinearNF4):
        torch.save(nn.ModuleDict({"layer": kind(64, 2, bias=False)}).to("cpu"), f"bnb_{name}_module.pt")


def write_adapter() -> None:
    """For the NF4 layer, as QLoRA's is merged into the dequantized base."""
    base = load_file("bnb_nf4_nested.safetensors")["layer.weight"].float()
    # Where it finds gptqmodel, PEFT wants optimum too.
    with mock.patch.dict(sys.modules, gptqmodel=None):
        model = get_peft_model(nn.ModuleDict({"layer": linear(base)}), LoraConfig(r=2, target_modules=["layer"]))
    scrambled(model.base_model.model.layer.lora_B)
    model.save_pretrained("adapter")
    Path("adapter/README.md").unlink(missing_ok=True)
    save_file(model.merge_and_unload().state_dict(), "adapter/merged.safetensors")


with fresh_folder("quantized"):
    for name, (pack, shape) in ({name: (pack, (32, 256)) for name, pack in USUAL.items()} | RARER).items():
        layer = pack(weight_of(shape))
        layer.write(Path(name), ["layer"])
        save_file({f"layer.{layer.key}": layer.dequantize().contiguous()}, f"{name}.safetensors")
    write_pickled()
    write_adapter()
    write_pickled_modules()
