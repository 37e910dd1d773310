"""Tensors in the corners of a pickle, each under the key that the manual promises for it."""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
import io
import pickle
from typing import Any

import numpy as np
import torch
from support import load, prefixed, small_net, write_cases

Made = tuple[str, dict[str, Any]]


class Split(enum.Enum):
    TRAIN = "train"


class Opaque:
    """A dict key without a spelling."""


class Constructed:
    def __init__(self, *parts: Any) -> None:
        self.parts = parts

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.parts


class Packed:
    def __init__(self, *parts: Any) -> None:
        self.parts = parts

    def __getstate__(self) -> tuple[Any, ...]:
        return self.parts

    def __setstate__(self, parts: tuple[Any, ...]) -> None:
        self.parts = parts


def set_table(target: Any, table: torch.Tensor) -> None:
    target.table = table


class SetFromOutside:
    """Its state is the argument of a call whose result the pickle throws away."""

    table: torch.Tensor

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (), self.table, None, None, set_table


class ByKeyword:
    table: torch.Tensor

    def __new__(cls, *, table: torch.Tensor) -> ByKeyword:
        made = super().__new__(cls)
        made.table = table
        return made

    def __getnewargs_ex__(self) -> tuple[tuple[()], dict[str, Any]]:
        return (), {"table": self.table}

    def __getstate__(self) -> None:
        return None


@dataclasses.dataclass(slots=True, frozen=True)
class Average:
    decay: float
    shadow: torch.Tensor


class Annotated(dict[str, Any]):
    weight: torch.Tensor


def corners_of_objects() -> Made:
    annotated, outside, marked = Annotated(weight=torch.randn(2)), SetFromOutside(), torch.randn(2)
    annotated.weight, outside.table = torch.randn(3), torch.randn(2)
    vars(marked)["moment"] = torch.randn(2)
    ragged = np.empty(2, dtype=object)
    ragged[:] = [torch.randn(2).numpy(), torch.randn(3).numpy()]
    saved = {
        "reduced": Constructed("text", torch.nn.Linear(2, 1)),
        "packed": Packed(torch.randn(2), 0.5),
        "mapping": collections.UserDict(ema=torch.randn(2)),
        "average": Average(0.9, torch.randn(2)),
        "annotated": annotated,
        "best": torch.topk(torch.randn(5), 2),
        "bound": functools.partial(torch.add, other=torch.randn(2)),
        "ragged": ragged,
        "set": {torch.randn(2)},
        "by_tensor": {torch.randn(2): "text"},
        "keyword": ByKeyword(table=torch.randn(2)),
        "outside": outside,
        "marked": marked,
    }
    torch.save(saved, "model.pt", pickle_protocol=4)
    back = load("model.pt")
    return "model.pt", {
        **prefixed("reduced.args.1", back["reduced"].parts[1].state_dict()),
        "packed.state.0": back["packed"].parts[0],
        "mapping.data.ema": back["mapping"]["ema"],
        "average.state.1": back["average"].shadow,
        "annotated.weight": back["annotated"]["weight"],
        "annotated.weight#2": back["annotated"].weight,
        "best.0": back["best"].values,
        "best.1": back["best"].indices,
        "bound.state.2.other": back["bound"].keywords["other"],
        "ragged.0": back["ragged"][0],
        "ragged.1": back["ragged"][1],
        "set.0": next(iter(back["set"])),
        "by_tensor.keys.0": next(iter(back["by_tensor"])),
        "keyword.kwargs.table": back["keyword"].table,
        "detached.args.1": back["outside"].table,
        "marked": back["marked"],
        "marked.moment": back["marked"].moment,
    }


def unusual_dict_keys() -> Made:
    names = {np.int64(7): "7", np.int64(0): "0", np.str_("bias"): "bias", Split.TRAIN: "train", Opaque(): "#4"}
    names |= {(np.int32(1), "a"): "(1, 'a')", np.float32(0.1): "0.1"}
    torch.save({key: torch.randn(2) for key in names}, "model.pt")
    return "model.pt", dict(zip(names.values(), load("model.pt").values(), strict=True))


def graph_module() -> Made:
    torch.save({"traced": torch.fx.symbolic_trace(small_net())}, "model.pt")
    return "model.pt", prefixed("traced", load("model.pt")["traced"].state_dict())


def checkpoints_in_bytes() -> Made:
    stream = io.BytesIO()
    torch.save(small_net().state_dict(), stream)
    saved = {"zip": stream.getvalue(), "pickle": pickle.dumps({"w": torch.randn(2)}), "other": pickle.dumps("a" * 99)}
    torch.save(saved, "model.pt")
    back = load("model.pt")
    inner = prefixed("zip", torch.load(io.BytesIO(back["zip"])))
    return "model.pt", {**inner, **prefixed("pickle", pickle.loads(back["pickle"]))}


if __name__ == "__main__":
    write_cases([corners_of_objects, unusual_dict_keys, graph_module, checkpoints_in_bytes])
