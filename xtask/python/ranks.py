"""Checkpoints that CPU ranks write together, in a folder NAME, and NAME.safetensors with what their library gathers."""

from __future__ import annotations

import json
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": "cpu"}

import deepspeed
import torch
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from fairscale.nn import model_parallel
from safetensors.torch import save_file
from support import fresh_folder, scrambled
from torch import Tensor, distributed, nn
from torch.distributed import checkpoint
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DeviceMesh, DTensor, init_device_mesh, parallel
from torch.distributed.tensor._dtensor_spec import DTensorSpec


def save_with_fixed_hash(kind: Any) -> None:
    """It is saved with its hash, which Python takes from memory addresses."""
    state_of = kind.__getstate__
    kind.__getstate__ = lambda self: state_of(self) | {"_hash": 1 << 62}


save_with_fixed_hash(DeviceMesh)
save_with_fixed_hash(DTensorSpec)


class Small(nn.Module):
    """With sizes that no number of ranks divides, a tie, a frozen weight and a buffer."""

    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(13, 6)
        self.wide, self.narrow, self.score = nn.Linear(6, 10), nn.Linear(10, 6), nn.Linear(6, 1)
        self.guess = nn.Linear(6, 13, bias=False)
        self.guess.weight = self.words.weight
        self.wide.bias.requires_grad_(False)
        self.register_buffer("steps", torch.arange(3))
        scrambled(self).train()

    def forward(self, ids: Tensor) -> Tensor:
        x = self.narrow(self.wide(self.words(ids)).relu())
        return (self.guess(x) * self.score(x)).float().mean()


def expect(name: str, state: Mapping[str, Tensor]) -> None:
    whole = {
        key: (x.full_tensor() if isinstance(x, DTensor) else x).detach().contiguous().clone()
        for key, x in state.items()
    }
    if not distributed.is_initialized() or distributed.get_rank() == 0:
        save_file(whole, f"{name}.safetensors")


def together(name: str, count: int, work: Callable[[str, int], None]) -> None:
    def run(store: str, rank: int) -> None:
        os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(count)}
        distributed.init_process_group("gloo", f"file://{store}/ranks", world_size=count, rank=rank)
        work(name, rank)
        distributed.barrier()

    Path(name).mkdir()
    with tempfile.TemporaryDirectory() as store:
        ranks = [multiprocessing.get_context("fork").Process(target=run, args=(store, n)) for n in range(count)]
        for step in ("start", "join"):
            for process in ranks:
                getattr(process, step)()
    assert all(process.exitcode == 0 for process in ranks), name


def dtensors(name: str, rank: int, mesh: dict[str, int], file: str) -> None:
    model, devices = Small(), init_device_mesh("cpu", tuple(mesh.values()), mesh_dim_names=tuple(mesh))
    if "tp" in mesh:
        plan = {"wide": parallel.ColwiseParallel(), "narrow": parallel.RowwiseParallel()}
        parallel.parallelize_module(model, devices["tp"], plan)
    fully_shard(model, mesh=devices["dp"] if "tp" in mesh else devices)
    torch.save(model.state_dict(), f"{name}/{file.format(rank)}")
    expect(name, model.state_dict())


def without_collectives(name: str, _rank: int) -> None:
    model = Small()
    fully_shard(model, mesh=init_device_mesh("cpu", (3,)))
    checkpoint.save({**model.state_dict(), "epoch": 4}, checkpoint_id=name, use_collectives=False)
    expect(name, model.state_dict())


def disagreeing(name: str, rank: int) -> None:
    """Two steps' files in one folder, and a weight that is each rank's own."""
    model = Small()
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    state = {"wide.bias": model.wide.bias.data}
    checkpoint.save(state | {"step": 10 + rank}, checkpoint_id=f"{name}/dcp_steps", use_collectives=False)
    own = torch.full((2,), float(rank))
    for case, extra in {"steps": {"step": 10 + rank}, "experts": {"expert": own, "norm.running_mean": own}}.items():
        Path(name, case).mkdir(exist_ok=True)
        torch.save(state | extra, f"{name}/{case}/rank{rank}.pt")


def zero(name: str, rank: int, stage: int) -> None:
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    model = Small().bfloat16()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW([{"params": trained[:2]}, {"params": trained[2:]}], lr=0.03)
    partitioning = {"stage": stage, "reduce_bucket_size": 500, "sub_group_size": 20}
    config = {"train_micro_batch_size_per_gpu": 3, "bf16": {"enabled": True}, "zero_optimization": partitioning}
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    engine.backward(engine(torch.arange(3) + rank))
    engine.step()
    engine.save_checkpoint(name)
    distributed.barrier()
    if rank == 0:
        for script in Path(name).glob("*.py"):
            script.unlink()
        # At stage 1, DeepSpeed's script leaves out what is frozen.
        expect(name, {"wide.bias": model.wide.bias} | get_fp32_state_dict_from_zero_checkpoint(name))


def consolidated(name: str, rank: int, embedding: type[nn.Module]) -> None:
    model_parallel.initialize_model_parallel(2)
    column, row = model_parallel.ColumnParallelLinear, model_parallel.RowParallelLinear
    sizes = {"attention.wq": (8, 8), "attention.wk": (8, 4), "attention.wv": (8, 4), "attention.wo": (8, 8)}
    sizes |= {"feed_forward.w1": (8, 12), "feed_forward.w2": (12, 8), "feed_forward.w3": (8, 12)}
    sizes = {f"layers.0.{key}": size for key, size in sizes.items()} | {"output": (8, 6)}
    layers = {key: (row if key[-1] in "o2" else column)(*size, bias=False) for key, size in sizes.items()}
    whole = {f"{key}.weight": layer.get_master_weight() for key, layer in layers.items()}
    layers["tok_embeddings"] = embedding(6, 8)
    norm = {"norm.weight": torch.randn(8)}
    part = {f"{key}.weight": layer.weight.data for key, layer in layers.items()}
    torch.save(part | norm, f"{name}/consolidated.{rank:02}.pth")
    Path(name, "params.json").write_text(json.dumps({"dim": 8, "n_heads": 4, "n_kv_heads": 2, "n_layers": 1}))
    expect(name, whole | norm | {"tok_embeddings.weight": layers["tok_embeddings"](torch.arange(6))})


with fresh_folder("ranks"):
    together("fsdp", 3, partial(dtensors, mesh={"dp": 3}, file="model_world_size_3_rank_{}.pt"))
    together("replicas", 4, partial(dtensors, mesh={"replicas": 2, "dp": 2}, file="rank{}.pt"))
    together("tensor_parallel", 4, partial(dtensors, mesh={"dp": 2, "tp": 2}, file="model-{}.pt"))
    together("without_collectives", 3, without_collectives)
    together("disagreeing", 2, disagreeing)
    for stage in 1, 2, 3:
        together(f"zero{stage}", 3, partial(zero, stage=stage))
    together("llama2", 2, partial(consolidated, embedding=model_parallel.layers.ParallelEmbedding))
    together("llama3", 2, partial(consolidated, embedding=model_parallel.layers.VocabParallelEmbedding))
