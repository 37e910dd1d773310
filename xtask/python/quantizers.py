"""One weight in each quantized format, packed and unpacked by the format's own library."""

from __future__ import annotations

import importlib.util
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import bitsandbytes
import torch
from compressed_tensors.compressors.base import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from gptqmodel import QuantizeConfig
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.utils import model as gptq_tools
from repeatable import sort_metadata
from safetensors.torch import save_file
from torch import Tensor, nn
from torchao import quantization as ao
from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

# The package's own start-up imports models that this transformers lacks.
sys.modules["awq"] = importlib.util.module_from_spec(importlib.util.find_spec("awq"))  # type: ignore[arg-type]
from awq.modules.linear.gemm import WQLinear_GEMM  # noqa: E402
from awq.utils.packing_utils import dequantize_gemm  # noqa: E402


@dataclass
class Packed:
    """Keys are within the layer."""

    stored: dict[str, Tensor]
    dequantize: Callable[[], Tensor]
    config: dict[str, Any] | None
    key: str = "weight"
    metadata: dict[str, str] = field(default_factory=dict)

    def write(self, folder: Path, layers: list[str]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        tensors = {f"{name}.{key}": value.clone() for name in layers for key, value in self.stored.items()}
        metadata = {f"{name}.{key}": value for name in layers for key, value in self.metadata.items()}
        if metadata:
            metadata["tensor_names"] = json.dumps(list(metadata))
        save_file({key: value.contiguous() for key, value in tensors.items()}, folder / "model.safetensors", metadata)
        sort_metadata(folder / "model.safetensors")
        if self.config:
            (folder / "config.json").write_text(json.dumps({"quantization_config": self.config}) + "\n")


def linear(weight: Tensor) -> nn.Linear:
    layer = nn.Linear(1, 1, bias=False)
    layer.weight = nn.Parameter(weight, requires_grad=False)
    layer.out_features, layer.in_features = weight.shape
    return layer


def on_grid(shape: torch.Size, groups: Tensor, bits: int) -> tuple[nn.Linear, Tensor, Tensor]:
    """A layer that random scales and zero points fit. A zero point of 0 makes GPTQ's first format borrow."""
    scales = (torch.rand(shape[0], int(groups.max()) + 1) * 0.02 + 0.002).half().float()
    zeros = torch.randint(2**bits, scales.shape).float()
    return linear(((torch.randint(2**bits, shape) - zeros[:, groups]) * scales[:, groups]).half()), scales, zeros


def gptq(weight: Tensor, bits: int, group_size: int, form: str, desc_act: bool = False) -> Packed:
    settings = {"bits": bits, "group_size": group_size, "sym": False, "desc_act": desc_act}
    config = QuantizeConfig(**settings, format=form, offload_to_disk=False)
    module = TorchLinear(**settings, in_features=weight.shape[1], out_features=weight.shape[0], bias=False)
    groups = module.g_idx[torch.randperm(weight.shape[1])] if desc_act else module.g_idx
    module.pack_original(*on_grid(weight.shape, groups, bits), groups)
    if form == "gptq":
        gptq_tools.convert_gptq_v2_to_v1_format_module(module, config)
    stored = {key: value.clone() for key, value in module.state_dict().items()}
    if form == "gptq":
        gptq_tools.convert_gptq_v1_to_v2_format_module(module, bits, torch.int32)
    return Packed(stored, lambda: module.dequantize_weight().T, {**config.to_dict(), "meta": None})


def awq(weight: Tensor, group_size: int) -> Packed:
    layer, scales, zeros = on_grid(weight.shape, torch.arange(weight.shape[1]) // group_size, 4)
    stored = WQLinear_GEMM.from_linear(layer, 4, group_size, scales=scales.T, zeros=zeros.T).state_dict()
    config = {"quant_method": "awq", "bits": 4, "group_size": group_size, "zero_point": True, "version": "gemm"}
    parts = [stored[name] for name in ("qweight", "qzeros", "scales")]
    return Packed(stored, lambda: dequantize_gemm(*parts, 4, group_size).T, config)


def bnb_4bit(weight: Tensor, kind: str, is_nested: bool = False, storage: torch.dtype = torch.uint8) -> Packed:
    codes, state = bitsandbytes.functional.quantize_4bit(
        weight.half(), quant_type=kind, compress_statistics=is_nested, quant_storage=storage
    )
    stored = {"weight": codes} | {f"weight.{key}": value for key, value in state.as_dict(packed=True).items()}
    return Packed(stored, lambda: bitsandbytes.functional.dequantize_4bit(codes, state), None)


def bnb_int8(weight: Tensor) -> Packed:
    layer = bitsandbytes.nn.Linear8bitLt(weight.shape[1], weight.shape[0], bias=False, has_fp16_weights=False)
    layer.load_state_dict({"weight": weight.half()})
    stored = layer.to("cpu").state_dict()
    restore = bitsandbytes.functional.int8_vectorwise_dequant
    return Packed(stored, lambda: restore(stored["weight"], stored["SCB"]), None)


def compressed(weight: Tensor, form: str, preset: str = "", **settings: Any) -> Packed:
    scheme = (
        preset_name_to_scheme(preset, ["Linear"])
        if preset
        else QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**settings))
    )
    arguments, weight = scheme.weights, weight.half()
    blocks = weight.float().unflatten(1, (-1, arguments.group_size or weight.shape[1]))
    low, high = (blocks.amin(2), blocks.amax(2)) if arguments.strategy != "tensor" else weight.float().aminmax()
    state = {"weight": weight}
    if arguments.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(low.min(), high.max())
    scale, zero_point = calculate_qparams(low, high, arguments, state.get("weight_global_scale"))
    state |= {"weight_scale": scale.half(), "weight_zero_point": zero_point}
    compressor = BaseCompressor.get_value_from_registry(form)
    stored = compressor.compress(state, scheme)
    config = {"quant_method": "compressed-tensors", "format": form}
    groups = {"config_groups": {"group_0": json.loads(scheme.model_dump_json())}}
    return Packed(stored, lambda: compressor.decompress(stored, scheme)["weight"], config | groups)


def gpt_oss(weight: Tensor) -> Packed:
    shape = (2, weight.shape[0] // 2, weight.shape[1] // 32)
    blocks, scales = torch.randint(256, (*shape, 16)).byte(), torch.randint(118, 125, shape).byte()
    stored = {"down_proj_blocks": blocks, "down_proj_scales": scales}
    return Packed(stored, lambda: convert_moe_packed_tensors(blocks, scales), {"quant_method": "mxfp4"}, "down_proj")


def torchao_model(weight: Tensor, config: Any) -> nn.Module:
    model = nn.ModuleDict({"layer": linear(weight.bfloat16())})
    ao.quantize_(model, config)
    return model


def torchao(weight: Tensor, config: Any) -> Packed:
    state = torchao_model(weight, config).state_dict()
    tensors, metadata = flatten_tensor_state_dict(state)
    stored = {key.removeprefix("layer."): value for key, value in tensors.items()}
    return Packed(stored, state["layer.weight"].dequantize, None, metadata={"weight": metadata["layer.weight"]})


# The formats as they are mostly published. Each takes a weight whose sizes 128 divides.
USUAL: dict[str, Callable[[Tensor], Packed]] = {
    "gptq": partial(gptq, bits=4, group_size=128, form="gptq"),
    "gptq_desc_act": partial(gptq, bits=4, group_size=128, form="gptq", desc_act=True),
    "awq": partial(awq, group_size=128),
    "bnb_nf4_nested": partial(bnb_4bit, kind="nf4", is_nested=True),
    "bnb_int8": bnb_int8,
    "packed_int4": partial(compressed, form="pack-quantized", num_bits=4, strategy="group", group_size=128),
    "plain_int8": partial(compressed, form="int-quantized", num_bits=8, strategy="channel"),
    "nvfp4": partial(compressed, form="nvfp4-pack-quantized", preset="NVFP4A16"),
    "gpt_oss": gpt_oss,
    "torchao_int8": partial(torchao, config=ao.Int8WeightOnlyConfig()),
    "torchao_fp8": partial(torchao, config=ao.Float8WeightOnlyConfig()),
}
