"""One checkpoint for each container and each kind of thing that people save."""

from __future__ import annotations

import argparse
import collections
import enum
import gzip
import io
import os
import pickle
import struct
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path, PurePosixPath
from typing import Any
from unittest import mock

import dill
import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from repeatable import start_over
from safetensors.torch import load_file, save_file
from support import load, prefixed, small_net, write_cases, write_json
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

Made = tuple[str, dict[str, Any]]
Pair = collections.namedtuple("Pair", "left right")


class Optimizer(enum.Enum):
    ADAM = "adam"


class Marked(torch.Tensor):
    pass


def flat(tensors: dict[str, Any], **options: Any) -> Made:
    torch.save(tensors, "model.pt", **options)
    return "model.pt", load("model.pt")


def whole(module: nn.Module, **options: Any) -> Made:
    torch.save(module, "model.pt", **options)
    return "model.pt", load("model.pt").state_dict()


def random_bits(dtype: torch.dtype) -> torch.Tensor:
    return torch.randint(0, 2 if dtype == torch.bool else 256, (2, 3 * dtype.itemsize), dtype=torch.uint8).view(dtype)


def some_views() -> dict[str, Any]:
    base = torch.randn(6, 8)
    return {
        "base": base,
        "alias": base.detach(),
        "transposed": base.t(),
        "window": base[1:5:2, 2:7],
        "broadcast": base[0].expand(3, 8),
        "overlapping": base[2].unfold(0, 4, 1),
        "channels_last": torch.randn(2, 3, 2, 2).contiguous(memory_format=torch.channels_last),
        "scalar": base[5, 7],
        "empty": base[6:],
    }


def state_dict() -> Made:
    return flat(small_net().state_dict())


def dtypes() -> Made:
    names = "float64 float32 float16 bfloat16 int64 int32 int16 int8 uint8 uint16 uint32 uint64 bool complex32"
    names += " complex64 complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"
    names += " float8_e5m3fnu float4_e2m1fn_x2"
    return flat({name: random_bits(getattr(torch, name)) for name in names.split()})


def views() -> Made:
    numbers = torch.randn(2, 3, dtype=torch.complex64)
    lazy = {"conjugate": numbers.conj(), "negative": numbers.clone().conj().imag}
    return flat({**some_views(), **lazy, "subclass": torch.randn(3).as_subclass(Marked)})


def training() -> Made:
    model, average = small_net(), small_net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    model(torch.randn(2, 3)).sum().backward()
    optimizer.step()
    settings = argparse.Namespace(lr=0.25, layers=(4, 2), out=PurePosixPath("runs/a"), optimizer=Optimizer.ADAM)
    saved = {
        "epoch": 7,
        "seed": 2**70,
        "best_loss": torch.tensor(0.5),
        "accuracy": np.float32(0.75),
        "hyper_parameters": settings,
        "model": model.state_dict(),
        "ema": average.state_dict(),
        "optimizer": optimizer.state_dict(),
        "history": [Pair(torch.randn(2), "text")],
    }
    torch.save(saved, "model.pt")
    back = load("model.pt")
    moments = {
        f"optimizer.state.{i}.momentum_buffer": s["momentum_buffer"] for i, s in back["optimizer"]["state"].items()
    }
    weights = {**prefixed("model", back["model"]), **prefixed("ema", back["ema"])}
    return "model.pt", {"best_loss": back["best_loss"], **weights, **moments, "history.0.0": back["history"][0].left}


def module_with_transient_buffer() -> nn.Module:
    module = type("Local", (nn.Module,), {"__module__": "__main__"})()
    module.net = module.again = small_net()
    module.register_buffer("cache", torch.randn(2), persistent=False)
    return module


def module_saved_with_dill() -> Made:
    torch.save(module_with_transient_buffer(), "model.pt", pickle_module=dill)
    return "model.pt", torch.load("model.pt", pickle_module=dill).state_dict()


def module_compiled() -> Made:
    compiled: Any = torch.compile(small_net(), backend="eager")
    return whole(compiled)


def legacy_module() -> Made:
    # Without its source, a class is saved without the path of its file.
    with mock.patch.object(torch.serialization, "get_source_lines_and_file", side_effect=OSError):
        return whole(small_net(), _use_new_zipfile_serialization=False)


def legacy_views() -> Made:
    return flat(some_views(), _use_new_zipfile_serialization=False, pickle_protocol=1)


def numpy_arrays(protocol: int) -> dict[str, Any]:
    grid = torch.randn(2, 3, 4).numpy()
    return {
        "c": grid,
        "fortran": grid.T,
        "mixed": grid.transpose(1, 0, 2),
        "big": grid.astype(">f8"),
        "flags": grid > protocol,
    }


def plain_pickle(protocol: int) -> Made:
    Path("model.pkl").write_bytes(pickle.dumps({"größe\n": torch.randn(2, 3).t(), **numpy_arrays(protocol)}, protocol))
    return "model.pkl", pickle.loads(Path("model.pkl").read_bytes())


def pickle_protocol_0() -> Made:
    return plain_pickle(0)


def pickle_protocol_5() -> Made:
    return plain_pickle(5)


def python_2_strings() -> Made:
    """Python 2 wrote text and array data alike as `str`, and an OrderedDict as a list of pairs."""

    class Python2Pickler(pickle._Pickler):
        dispatch = dict(pickle._Pickler.dispatch)

        def save_string(self: Any, value: str | bytes) -> None:
            data = value.encode() if isinstance(value, str) else value
            self.write(pickle.BINSTRING + struct.pack("<i", len(data)) + data)

        def save_ordered(self: Any, value: dict[str, Any]) -> None:
            self.save_reduce(collections.OrderedDict, ([list(item) for item in value.items()],))

        dispatch.update({str: save_string, bytes: save_string, collections.OrderedDict: save_ordered})  # type: ignore[dict-item]

    module: Any = argparse.Namespace(Pickler=Python2Pickler, dump=pickle.dump, __name__="python2")
    saved = collections.OrderedDict(weight=torch.randn(2, 3), mean=torch.randn(4).numpy())
    torch.save(saved, "model.pt", pickle_module=module, _use_new_zipfile_serialization=False)
    return "model.pt", torch.load("model.pt", weights_only=False, encoding="latin1")


def saved_on_a_big_endian_gpu() -> Made:
    tensors = {
        "f32": torch.randn(3, 2),
        "bf16": torch.randn(3).bfloat16(),
        "c64": torch.randn(2, dtype=torch.complex64),
    }
    for tensor in tensors.values():
        tensor.untyped_storage().byteswap(tensor.dtype)
    with (
        mock.patch.object(sys, "byteorder", "big"),
        mock.patch("torch.serialization.location_tag", return_value="cuda:0"),
    ):
        torch.save(tensors, "model.pt")
    return "model.pt", load("model.pt")


def rezipped() -> Made:
    _, tensors = flat(some_views())
    with zipfile.ZipFile("model.pt") as old, zipfile.ZipFile("deflated.pt", "w") as new:
        for name in sorted(old.namelist()):
            new.writestr(zipfile.ZipInfo(name), old.read(name), zipfile.ZIP_DEFLATED)
    os.remove("model.pt")
    return "deflated.pt", tensors


def safetensors() -> Made:
    save_file({**small_net().state_dict(), "half": torch.randn(3).half()}, "model.safetensors", {"note": "kept"})
    return "model.safetensors", load_file("model.safetensors")


def sharded() -> Made:
    """Both shards hold `3.weight`; the index says which counts."""
    state = small_net().state_dict()
    first, second = "pytorch_model-00001-of-00002.bin", "pytorch_model-00002-of-00002.bin"
    places = {key: first if key.startswith("0.") else second for key in state}
    torch.save({"3.weight": torch.zeros(2, 4), **{key: state[key] for key in state if places[key] == first}}, first)
    torch.save({key: state[key] for key in state if places[key] == second}, second)
    torch.save(argparse.Namespace(lr=0.1), "training_args.bin")
    write_json("pytorch_model.bin.index.json", {"weight_map": places})
    return ".", {key: load(file)[key] for key, file in places.items()}


def sparse() -> Made:
    dense = torch.randn(4, 6) * (torch.rand(4, 6) > 0.5)
    tensors = {
        "coo": dense.to_sparse(),
        "repeats": torch.sparse_coo_tensor(torch.tensor([[1, 0, 1]]), torch.randint(-9, 9, (3, 2)), (3, 2)),
        "csr": dense.to_sparse_csr(),
        "csc": dense.to_sparse_csc(),
        "bsr": dense.to_sparse_bsr((2, 3)),
        "bsc": dense.to_sparse_bsc((2, 2)),
        "batched": torch.stack([dense, dense.flip(0)]).to_sparse_csr(),
    }
    return flat(tensors)


def quantized() -> Made:
    values, scales = torch.randn(3, 4), torch.rand(4, dtype=torch.float64) / 40 + 0.01
    tensors = {
        "per_tensor": torch.quantize_per_tensor(values, 0.021, 3, torch.qint8),
        "wide": torch.quantize_per_tensor(values, 1e-4, 5, torch.qint32),
        "per_channel": torch.quantize_per_channel(values, scales, torch.tensor([120, 128, 90, 7]), 1, torch.quint8),
    }
    return flat(tensors)


def quantized_dynamically() -> Made:
    torch.save(torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(3, 4))).state_dict(), "model.pt")
    state = load("model.pt")
    packed = prefixed(
        "0._packed_params._packed_params", dict(zip("01", state["0._packed_params._packed_params"], strict=True))
    )
    return "model.pt", {"0.scale": state["0.scale"], "0.zero_point": state["0.zero_point"], **packed}


def quantized_module() -> Made:
    """Its weights are packed into plain attributes."""
    torch.save(torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.GRUCell(3, 2))), "model.pt")
    cell = load("model.pt")[0]
    parts = {name: getattr(cell, name).unpack() for name in ("_packed_weight_ih", "_packed_weight_hh")}
    return "model.pt", {f"0.{name}.{i}": tensor for name, pair in parts.items() for i, tensor in enumerate(pair)}


def exported() -> Made:
    program = torch.export.export(small_net(), (torch.randn(2, 3),))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, "model.pt2")
    return "model.pt2", torch.export.load("model.pt2").state_dict


def write_tar(name: str, members: dict[str, bytes], mode: Any) -> None:
    with tarfile.open(name, mode) as archive:
        for member, data in members.items():
            info = tarfile.TarInfo(member)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))


def wrapped(name: str) -> Made:
    inner, tensors = flat(small_net().state_dict())
    members = {"run/config.yaml": b"layers: 2\n", "run/weights.ckpt": Path(inner).read_bytes()}
    os.remove(inner)
    if name.endswith(".zip"):
        with zipfile.ZipFile(name, "w") as archive:
            for member, data in members.items():
                archive.writestr(zipfile.ZipInfo(member), data, zipfile.ZIP_DEFLATED)
    else:
        write_tar(name, members, "w")
        if name.endswith(".nemo"):
            Path(name).write_bytes(gzip.compress(Path(name).read_bytes(), mtime=0))
    return name, tensors


def in_zip() -> Made:
    return wrapped("run.zip")


def in_tar() -> Made:
    return wrapped("run.tar")


def in_gzipped_tar() -> Made:
    return wrapped("run.nemo")


def oldest_tar() -> Made:
    """No torch that installs today writes this container, so it is put together here and torch reads it back."""

    def record(value: Any) -> bytes:
        return pickle.dumps(value, 2)

    def view(key: int, storage: int, shape: list[int], strides: list[int], offset: int) -> bytes:
        return record((key, storage, None)) + struct.pack(
            f"<{2 * len(shape) + 2}q", len(shape), *shape, *strides, offset
        )

    storages = record(1) + record((1, "cpu", torch.FloatStorage)) + struct.pack("<q", 12)
    storages += torch.randn(12).numpy().tobytes() + record([(2, 1, 8, 4)])
    tensors = record(2) + view(10, 1, [2, 4], [1, 2], 0) + view(11, 2, [3], [1], 1)
    parameter = b"ctorch.nn.parameter\nParameter\nU\x0210Q\x85R"
    root = b"\x80\x02}(U\x06weight" + parameter + b"U\x04biasU\x0211Qu."
    write_tar("model.pth", {"sys_info": record({}), "pickle": root, "tensors": tensors, "storages": storages}, "w")
    return "model.pth", load("model.pth")


def save_share(rank: int, rendezvous: str, tensors: dict[str, torch.Tensor]) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    start_over(rank)
    dist.init_process_group("gloo", f"file://{rendezvous}", world_size=3, rank=rank)
    mesh = init_device_mesh("cpu", (3,))
    shares = {key: distribute_tensor(tensor, mesh, [Shard(int(key == "columns"))]) for key, tensor in tensors.items()}
    dcp.save({"model": shares, "step": 12}, checkpoint_id=".")
    dist.destroy_process_group()


def distributed() -> Made:
    """Three ranks, with uneven shares and an empty one."""
    tensors = {"rows": torch.randn(7, 5), "columns": torch.randn(5, 8).bfloat16(), "short": torch.randn(2, 3)}
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(save_share, (f"{scratch}/rendezvous", tensors), nprocs=3)
    back = {"model": {key: torch.empty_like(tensor) for key, tensor in tensors.items()}}
    dcp.load(back, checkpoint_id=".", no_dist=True)
    return ".", prefixed("model", back["model"])


if __name__ == "__main__":
    write_cases([
        state_dict, dtypes, views, training, module_saved_with_dill, module_compiled, legacy_module, legacy_views,
        pickle_protocol_0, pickle_protocol_5, python_2_strings, saved_on_a_big_endian_gpu, rezipped, safetensors,
        sharded, sparse, quantized, quantized_dynamically, quantized_module, exported, in_zip, in_tar,
        in_gzipped_tar, oldest_tar, distributed,
    ])  # fmt: skip
