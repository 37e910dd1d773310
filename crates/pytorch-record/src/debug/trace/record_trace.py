"""Exports a PyTorch model for `pytorch-record generate`, and records passes for `Trace`. It needs only torch.

from record_trace import Recorder, export, record
export(model, "model.pt2", first_inputs, second_inputs)
record(model, "trace.pt", input_ids, attention_mask=mask)
Recorder(depth=3).record(model, "small.pt", input_ids)

After the pass itself, the model runs in f64 to measure its rounding, and then with each of a port's usual mistakes.
"""

from __future__ import annotations

import contextlib
import copy
import ctypes
import dataclasses
import functools
import hashlib
import inspect
import itertools
import json
import math
import os
import re
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

WHOLE = "(model)"
Context = contextlib.AbstractContextManager[Any]


def record(model: nn.Module, path: str | os.PathLike[str], /, *args: Any, **kwargs: Any) -> Any:
    """Runs the model in eval mode, saves its inputs and every module's output, and returns its result."""
    return Recorder().record(model, path, *args, **kwargs)


def export(
    model: nn.Module, path: str | os.PathLike[str], first: Any, second: Any, recorder: Recorder | None = None
) -> None:
    """Saves the model's graph, and beside it a trace of each sample. It needs torch 2.6 or newer.

    A sample is a tensor, a tuple of arguments or a dict of them. A size that differs between the two is dynamic in
    the port, and any other is fixed. With `use_cache=True`, a language model takes and returns `keys` and `values`.
    """
    model = _uncompiled(model)
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError("the model is on the meta device, which loses its buffers and ties; load its weights first")
    samples = [_as_keywords(model, sample) for sample in (first, second)]
    with _plain_arithmetic(model):
        if any(sample.get("use_cache") or sample.get("past_key_values") is not None for sample in samples):
            model, samples = _with_cache_as_tensors(model, samples)
        with _without_cache(model):
            program, facts = _program(model, samples)
            torch.export.save(program, os.fspath(path), extra_files={"pytorch_record.json": json.dumps(facts)})
            for number, sample in enumerate(samples, 1):
                trace = Path(path).with_suffix(f".trace-{number}.pt")
                args, kwargs = _as_call(_duplicate(sample))
                (recorder or Recorder(seconds_for_causes=0)).record(model, trace, *args, **kwargs)


@dataclasses.dataclass(frozen=True)
class Recorder:
    """What to record. The whole model's output always is."""

    # A regex that may match anywhere in a module's name.
    modules: str = ""
    # The most parts that a module's name may have: `encoder.layer.0` has three.
    depth: int | None = None
    # No further mistake is tried after this long.
    seconds_for_causes: float = 60

    def record(self, model: nn.Module, path: str | os.PathLike[str], /, *args: Any, **kwargs: Any) -> Any:
        """As the function `record`."""
        model = _uncompiled(model)
        names = [name for name, _ in _named_modules(model)]
        chosen = {name for name in names if self._wants(name)}
        if self.modules and not chosen - {WHOLE}:
            raise ValueError(f"no module matches {self.modules!r}; some are {names[1:6]}")
        inputs = {key: _copy(x) for name, value in _arguments(model, args, kwargs) for key, x in _tensors(name, value)}
        with _plain_arithmetic(model):
            subject = _Subject(model, args, kwargs, chosen)
            result = subject.run_first(args, kwargs)
            with subject.state_kept():
                noise = _measure_noise(subject)
                activations = _activation_modules(model)
                sketches = _Sketches(subject, noise)
                sketches.try_all(activations, self.seconds_for_causes)
        about = {
            "modules": [_describe(name, module, activations) for name, module in _named_modules(model)],
            "mistakes": sketches.mistakes,
            "outputs": {key: {"noise": noise.get(key), "sketches": sketches.of[key]} for key in subject.outputs},
        }
        trace = {"inputs": inputs, "outputs": subject.outputs, "sketches": sketches.table(), "about": json.dumps(about)}
        torch.save({"pytorch_record_trace": 2, **trace}, os.fspath(path))
        return result

    def _wants(self, name: str) -> bool:
        is_shallow = self.depth is None or name.count(".") < self.depth
        return name == WHOLE or (is_shallow and re.search(self.modules, name) is not None)


# Exporting


def _as_keywords(model: nn.Module, sample: Any) -> dict[str, Any]:
    """In the order of `forward`. An argument without a name comes under its position."""
    if isinstance(sample, Mapping):
        given = dict(sample)
    else:
        given = dict(_arguments(model, tuple(sample) if isinstance(sample, (tuple, list)) else (sample,), {}))
    order = [name for name in inspect.signature(model.forward).parameters if name in given]
    return {name: given[name] for name in order} | given


def _as_call(sample: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Keywords, unless `forward` takes `*args`."""
    return (tuple(sample.values()), {}) if any(name.isdigit() for name in sample) else ((), sample)


def _without_cache(model: nn.Module) -> Context:
    """A cache among the outputs cannot be exported."""
    configs = {id(config): config for module in model.modules() if (config := getattr(module, "config", None))}
    return _all_of(_set(config, "use_cache", False) for config in configs.values() if hasattr(config, "use_cache"))


def _program(model: nn.Module, samples: list[dict[str, Any]]) -> tuple[torch.export.ExportedProgram, dict[str, Any]]:
    """Also gives what the program itself does not say."""
    from torch.utils._pytree import tree_flatten, tree_unflatten

    (first, layout), (second, other_layout) = (tree_flatten(sample) for sample in samples)
    if layout != other_layout or not all(map(_differ_only_in_size, first, second)):
        raise ValueError("the two samples must have the same arguments, which differ only in their tensors' sizes")
    dynamic = [_differing_dims(one, other) for one, other in zip(first, second, strict=True)]

    # Export silently fixes a size of 0 or 1.
    def is_usable(leaves: list[Any]) -> bool:
        return all(leaf.shape[dim] > 1 for leaf, dims in zip(leaves, dynamic, strict=True) for dim in dims)

    leaves = next((leaves for leaves in (first, second) if is_usable(leaves)), None)
    if leaves is None:
        raise ValueError("in one of the samples, every size that differs must be at least 2")
    # One tensor that is passed twice would be taken for one input.
    leaves = [leaf.detach().clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    args, kwargs = _as_call(tree_unflatten(leaves, layout))
    shapes = torch.export.ShapesCollection()
    for leaf, dims in zip(leaves, dynamic, strict=True):
        if dims:
            shapes[leaf] = dict.fromkeys(dims, torch.export.Dim.AUTO)  # type: ignore[attr-defined, unused-ignore]
    # The model's own `no_grad` shows only while gradients are on, but they must not restrict in-place operations.
    frozen = _all_of(_set(parameter, "requires_grad", False) for parameter in model.parameters())
    _register_containers(model(*_duplicate(args), **_duplicate(kwargs)))
    with torch.enable_grad(), frozen, _keeping_lengths_dynamic(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.export.export(model, args, kwargs, dynamic_shapes=shapes, strict=False)
    _warn_of_fixed_sizes(program, dynamic)

    # Dimensions that have the same two sizes are taken for one, as the batch of every input is.
    alike: dict[tuple[int, int], list[tuple[int, int]]] = {}
    for number, dims in enumerate(dynamic):
        for dim in dims:
            alike.setdefault((first[number].shape[dim], second[number].shape[dim]), []).append((number, dim))

    def run(given: list[Any]) -> Any:
        args, kwargs = _as_call(tree_unflatten(given, layout))
        return model(*args, **kwargs)

    # One that is the sum of two others follows them, as a mask over a cache and the new tokens does.
    sums = {(a[0] + b[0], a[1] + b[1]): (a, b) for a, b in itertools.combinations(alike, 2)}

    def with_size_1(sizes: tuple[int, int]) -> list[Any]:
        lengths = {total: total[0] - sizes[0] + 1 for total, parts in sums.items() if sizes in parts} | {sizes: 1}
        narrowed = list(leaves)
        for group, length in lengths.items():
            for number, dim in alike.get(group, []):
                narrowed[number] = narrowed[number].narrow(dim, 0, length).contiguous()
        return narrowed

    branching = [alike[sizes] for sizes in alike if sizes not in sums and _differs(program, run, with_size_1(sizes))]
    tensors = [number for number, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    signature: Any = program.module_call_graph[0].signature
    return program, {
        "above_one": [(tensors.index(number), dim) for places in branching for number, dim in places],
        "traced_names": dict(zip(signature.forward_arg_names or [], samples[0], strict=False)) if args else {},
    }


def _differs(program: torch.export.ExportedProgram, run: Callable[[list[Any]], Any], leaves: list[Any]) -> bool:
    """Export assumes that a dynamic size is above 1, and leaves no guard where the model asks."""
    from torch.utils._pytree import tree_leaves

    try:
        expected = [x.flatten().double() for x in tree_leaves(run(_duplicate(leaves))) if isinstance(x, Tensor)]
    except Exception:
        return False
    state, given = {**program.state_dict, **program.constants}, iter(_duplicate(leaves))
    specs = program.graph_signature.input_specs
    try:
        outputs = program.graph_module.forward(*(state[spec.target] if spec.target else next(given) for spec in specs))
        actual = [x.flatten().double() for x in outputs if isinstance(x, Tensor)]
        return not all(
            one.shape == other.shape and torch.allclose(one, other, 1e-2, 1e-4, equal_nan=True)
            for one, other in zip(actual, expected, strict=True)
        )
    except Exception:
        return True


def _register_containers(value: Any) -> None:
    """Export cannot save a dataclass or a named tuple that it has not been told of."""
    from torch.utils import _pytree as pytree

    kind = type(value)
    # A notebook may define a class twice, and each needs a name of its own.
    name = f"{kind.__module__}.{kind.__qualname__}@{len(pytree.SUPPORTED_SERIALIZED_TYPES)}"
    if kind not in pytree.SUPPORTED_NODES and dataclasses.is_dataclass(kind):
        torch.export.register_dataclass(kind, serialized_type_name=name)
    elif kind not in pytree.SUPPORTED_SERIALIZED_TYPES and isinstance(value, tuple) and hasattr(kind, "_fields"):
        pytree._register_namedtuple(kind, serialized_type_name=name)
    if isinstance(value, (tuple, list, Mapping)) or dataclasses.is_dataclass(kind):
        parts = vars(value) if dataclasses.is_dataclass(kind) and not isinstance(value, Mapping) else value
        for part in parts.values() if isinstance(parts, Mapping) else parts:
            _register_containers(part)


@contextlib.contextmanager
def _keeping_lengths_dynamic() -> Iterator[None]:
    """Torch finds the shapes that these operations give in ways that fix a length. The graph keeps the operations."""

    def recurrent(x: Tensor, state: Any, _weights: Any, *settings: Any) -> tuple[Tensor, ...]:
        *_, is_bidirectional, _batch_first = settings
        state = [state] if isinstance(state, Tensor) else state
        outputs = x.new_empty(*x.shape[:2], state[0].shape[2] * (2 if is_bidirectional else 1))
        return outputs, *map(torch.empty_like, state)

    def max_pool1d(x: Tensor, *settings: Any, **named: Any) -> Tensor:
        return aten.max_pool1d_with_indices(x, *settings, **named)[0]

    aten, key = torch.ops.aten, torch._C.DispatchKey.CompositeImplicitAutograd
    kernels: dict[Any, Any] = {op.input: recurrent for op in (aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu)}
    kernels[aten.max_pool1d.default] = max_pool1d
    with contextlib.ExitStack() as stack:
        for op, kernel in kernels.items():
            stack.callback(op._dispatch_cache.clear)
            stack.enter_context(mock.patch.dict(op.py_kernels, {key: kernel}))
            op._dispatch_cache.clear()
        stack.enter_context(mock.patch.dict(torch._decomp.decomposition_table, kernels))
        yield


def _differ_only_in_size(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return one.dim() == other.dim() and one.dtype == other.dtype
    return type(one) is type(other) and bool(one == other)


def _differing_dims(one: Any, other: Any) -> list[int]:
    return [dim for dim in range(one.dim()) if one.shape[dim] != other.shape[dim]] if isinstance(one, Tensor) else []


def _warn_of_fixed_sizes(program: torch.export.ExportedProgram, dynamic: list[list[int]]) -> None:
    nodes = [node for node in program.graph.nodes if node.op == "placeholder"]
    inputs = zip(nodes[len(nodes) - len(dynamic) :], dynamic, strict=True)
    fixed = [f"{node.name}[{d}]" for node, dims in inputs for d in dims if str(node.meta["val"].shape[d]).isdigit()]
    if fixed:
        message = f"torch has fixed the size of {', '.join(fixed)}, so the port will refuse one of the samples"
        warnings.warn(message, stacklevel=4)


def _with_cache_as_tensors(model: nn.Module, samples: list[dict[str, Any]]) -> tuple[nn.Module, list[dict[str, Any]]]:
    """A model of the same modules and class name, whose cache is two lists of tensors."""
    from transformers import DynamicCache

    if getattr(model.config, "is_encoder_decoder", False):
        raise ValueError("the cache of an encoder-decoder model is not supported; leave out use_cache")
    original = type(model)

    def forward(self: nn.Module, **inputs: Any) -> dict[str, Any]:
        keys, values, cache = inputs.pop("keys"), inputs.pop("values"), DynamicCache()
        for layer, pair in enumerate(zip(keys, values, strict=True)):
            for tensor in pair:
                torch._check(tensor.shape[2] == keys[0].shape[2])
            cache.update(*pair, layer)
        output = original.forward(self, **inputs, past_key_values=cache, use_cache=True)
        return {name: value for name, value in output.items() if value is not cache} | _as_lists(cache)

    cached = copy.copy(model)
    cached.__class__ = type(original.__name__, (original,), {"forward": forward, "__module__": original.__module__})
    samples = [{name: value for name, value in sample.items() if name != "use_cache"} for sample in samples]
    lengths = (2, 3)
    return cached, [_with_past(model, sample, length) for sample, length in zip(samples, lengths, strict=True)]


def _with_past(model: nn.Module, sample: dict[str, Any], length: int) -> dict[str, Any]:
    """Unless the sample has a cache, its first tokens are run once more beforehand, to fill one."""
    from transformers import DynamicCache

    cache = sample.pop("past_key_values", None)
    if cache is None:
        if set(sample) - {"input_ids", "attention_mask"}:
            raise ValueError("with arguments other than input_ids and attention_mask, pass a filled past_key_values")
        ids = sample["input_ids"]
        past = ids.repeat(1, length)[:, :length]
        cache = model(input_ids=past, past_key_values=DynamicCache(), use_cache=True).past_key_values
        if "attention_mask" in sample:
            mask = sample["attention_mask"]
            sample["attention_mask"] = torch.cat([torch.ones_like(past, dtype=mask.dtype), mask], 1)
    return sample | _as_lists(cache)


def _as_lists(cache: Any) -> dict[str, list[Tensor]]:
    return {"keys": [layer.keys for layer in cache.layers], "values": [layer.values for layer in cache.layers]}


# Running the model


class _Subject:
    """A model with its arguments, which can be run again from the same state."""

    def __init__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], chosen: set[str]) -> None:
        self.model, self.chosen = model, chosen
        self.blocks = _blocks(model)
        self.outputs: dict[str, Tensor] = {}
        # Outputs that are not saved, but that a run with a mistake goes back to.
        self.of_blocks: dict[str, Tensor] = {}
        self._reset = _snapshot(model)
        self._arguments = None
        with contextlib.suppress(Exception):
            self._arguments = _duplicate((args, kwargs))

    def run_first(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        by_content: dict[tuple[torch.dtype, bytes], Tensor] = {}

        def keep(name: str, key: str, output: Tensor) -> None:
            if name in self.chosen or name in self.blocks:
                # A later in-place operation may overwrite it. Equal outputs share a storage, which is saved once.
                values = _copy(output)
                values = by_content.setdefault((values.dtype, _digest(values)), values).view(values.shape)
                (self.outputs if name in self.chosen else self.of_blocks)[key] = values

        with self._watched(keep):
            return self.model(*args, **kwargs)

    def run_again(self, see: Callable[[str, str, Tensor], None], change: Callable[[], Context]) -> None:
        """`see` gets each module's name, and each output with its key."""
        if self._arguments is None:
            raise TypeError("the arguments cannot be copied")
        self._reset()
        args, kwargs = _duplicate(self._arguments)
        with warnings.catch_warnings(), change(), self._watched(see):
            warnings.simplefilter("ignore")
            self.model(*args, **kwargs)

    @contextlib.contextmanager
    def state_kept(self) -> Iterator[None]:
        restore = _snapshot(self.model)
        try:
            yield
        finally:
            restore()

    @contextlib.contextmanager
    def _watched(self, see: Callable[[str, str, Tensor], None]) -> Iterator[None]:
        calls: Counter[str] = Counter()

        def hook(name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
            calls[name] += 1
            suffix = f"#{calls[name]}" if calls[name] > 1 else ""
            with _Intercept.paused():
                for key, tensor in _tensors(name, output):
                    see(name, key + suffix, tensor)

        with contextlib.ExitStack() as stack:
            for name, module in _named_modules(self.model):
                stack.enter_context(module.register_forward_hook(functools.partial(hook, name)))
            yield


class _Intercept(TorchFunctionMode):
    """Hands every torch call to a function, which gets its name, the call, and its arguments."""

    is_paused = False

    def __init__(self, handle: Callable[..., Any]) -> None:
        super().__init__()
        self.handle = handle

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _Intercept.is_paused:
            return func(*args, **(kwargs or {}))
        return self.handle(getattr(func, "__name__", ""), func, args, kwargs or {})

    @classmethod
    def paused(cls) -> Context:
        return _set(cls, "is_paused", True)


@contextlib.contextmanager
def _set(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextlib.contextmanager
def _plain_arithmetic(model: nn.Module) -> Iterator[None]:
    """Eval mode, with every module called, no padding dropped, and f32 at its full precision."""
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            if getattr(module, "_compiled_call_impl", None) is not None:
                stack.enter_context(_set(module, "_compiled_call_impl", None))
        model.eval()
        if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if hasattr(torch.backends, "mha"):
            stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
            torch.backends.mha.set_fastpath_enabled(False)
        stack.enter_context(_without_tf32())
        stack.enter_context(torch.no_grad())
        yield


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    """Torch has an older and a newer set of switches, and complains where the two disagree."""
    cudnn, mkldnn = torch.backends.cudnn, torch.backends.mkldnn
    owners = [torch.backends.cuda.matmul, *(getattr(b, op, None) for b in (cudnn, mkldnn) for op in ("conv", "rnn"))]
    newer: list[Any] = [
        owner for owner in [*owners, getattr(mkldnn, "matmul", None)] if hasattr(owner, "fp32_precision")
    ]
    with contextlib.ExitStack() as stack:
        for owner in newer:
            stack.callback(setattr, owner, "fp32_precision", owner.fp32_precision)
        # The older ones cannot be read once the newer ones have been used.
        with contextlib.suppress(RuntimeError):
            stack.enter_context(_set(cudnn, "allow_tf32", False))
        with contextlib.suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        for owner in newer:
            if owner.fp32_precision not in ("none", "ieee"):
                owner.fp32_precision = "ieee"
        yield


def _snapshot(model: nn.Module) -> Callable[[], None]:
    """What a forward pass may change: attributes, buffers, and the random generators."""
    attributes = [(module, dict(vars(module)), dict(module._buffers)) for module in _eager_modules(model)]
    values = [(buffer, buffer.clone()) for buffer in model.buffers() if buffer.layout == torch.strided]
    on_cpu = torch.get_rng_state()
    on_cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

    def restore() -> None:
        for module, own, buffers in attributes:
            for mapping, before in ((vars(module), own), (module._buffers, buffers)):
                mapping.clear()
                mapping.update(before)
        for buffer, before in values:
            if not torch.equal(buffer, before):
                buffer.copy_(before)
        torch.set_rng_state(on_cpu)
        torch.cuda.set_rng_state_all(on_cuda)

    return restore


def _uncompiled(model: nn.Module) -> nn.Module:
    inner = getattr(model, "_orig_mod", model)
    if isinstance(inner, torch.jit.ScriptModule):
        raise TypeError("a TorchScript module shows no outputs; record the module that it was made from")
    return inner


def _eager_modules(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if not isinstance(module, torch.jit.ScriptModule)]


def _named_modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """Under the names that they have without `torch.compile`."""
    eager = {id(module) for module in _eager_modules(model) if "_orig_mod" not in module._modules}
    named = [(name, module) for name, module in model.named_modules() if id(module) in eager]
    return [(re.sub(r"\._orig_mod\b", "", name) or WHOLE, module) for name, module in named]


def _blocks(model: nn.Module) -> set[str]:
    """The outermost numbered modules that have children and occur more than once."""
    numbered = {n: m for n, m in _named_modules(model) if n.rpartition(".")[2].isdigit() and list(m.children())}
    counts = Counter(type(module) for module in numbered.values())
    repeated = [name for name, module in numbered.items() if counts[type(module)] > 1]
    blocks: list[str] = []
    for name in repeated:
        if not (blocks and name.startswith(blocks[-1] + ".")):
            blocks.append(name)
    return set(blocks)


def _arguments(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[str, Any]]:
    """Each argument under its name in `forward`, or under its position if it has none."""
    parameters = inspect.signature(model.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [(names[i] if i < len(names) else str(i), value) for i, value in enumerate(args)] + list(kwargs.items())


def _tensors(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _tensors(f"{name}[{key}]", item)
    elif isinstance(value, (tuple, list)):
        yield from _tensors(name, dict(enumerate(value)))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from _tensors(name, {field.name: getattr(value, field.name) for field in dataclasses.fields(value)})


def _duplicate(value: Any) -> Any:
    """A pass may change its arguments, as it does a cache. `deepcopy` alone refuses a tensor with a gradient."""
    return copy.deepcopy(value, {id(tensor): tensor.detach().clone() for _, tensor in _tensors("", value)})


def _copy(tensor: Tensor) -> Tensor:
    dense = torch.nested.to_padded_tensor(tensor, 0.0) if tensor.is_nested else tensor.to_dense()
    dense = dense.dequantize() if dense.is_quantized else dense.resolve_conj().resolve_neg()
    return dense.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def _digest(values: Tensor) -> bytes:
    length = values.numel() * values.element_size()
    return hashlib.sha256(ctypes.string_at(values.data_ptr(), length) if length else b"").digest()


# Rounding noise

# More than this is no rounding: a choice such as top-k fell otherwise in f64.
_MOST_NOISE = {torch.float32: 1e-2, torch.float16: 0.1, torch.bfloat16: 0.2}
# A few values may round well by luck, so they count as at least as noisy as the output before them.
_FEW_VALUES = 64


def _measure_noise(subject: _Subject) -> dict[str, float]:
    """How far each float output lies from the same pass in f64."""
    parameters = [parameter.dtype for parameter in subject.model.parameters()]
    dtypes = {*parameters, *(output.dtype for output in subject.outputs.values())}
    if torch.float64 in parameters:
        return {}
    most = max(_MOST_NOISE.get(dtype, 0.0) for dtype in dtypes | {torch.float32})
    noise: dict[str, float] = {}
    last = 0.0

    def compare(_name: str, key: str, exact: Tensor) -> None:
        nonlocal last
        rounded = subject.outputs.get(key)
        if rounded is not None and rounded.is_floating_point() and rounded.shape == exact.shape:
            error = _relative_error(_copy(exact).double() - rounded, rounded)
            if error <= most:
                noise[key] = last = max(error, last) if rounded.numel() < _FEW_VALUES else error

    try:
        subject.run_again(compare, _in_f64)
    except Exception as error:
        warnings.warn(f"the model does not run in f64, so checks get fixed tolerances: {error!r}", stacklevel=4)
    return noise


def _relative_error(difference: Tensor, expected: Tensor) -> float:
    """As `Trace` measures it: by the largest values or by root mean square, whichever is worse."""
    is_finite = expected.isfinite()
    difference, expected = difference.where(is_finite, 0), expected.double().where(is_finite, 0)
    if not difference.any():
        return 0.0
    return max((difference.abs().max() / expected.abs().max()).item(), (difference.norm() / expected.norm()).item())


@contextlib.contextmanager
def _in_f64() -> Iterator[None]:
    """Widens each call's arguments, so the weights stay as they are and a cast to f32 in the model does nothing."""

    def widen(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.double() if value.is_floating_point() else value
        if isinstance(value, torch.dtype):
            return torch.float64 if value.is_floating_point else value
        return type(value)(map(widen, value)) if type(value) in (list, tuple) else value

    def handle(name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name in ("float", "half", "bfloat16"):
            return args[0].double()
        if name in ("rand", "randn", "rand_like", "randn_like"):
            return func(*args, **{**kwargs, "dtype": torch.float32}).double()
        if name in ("__get__", "size", "dim"):
            found = func(*args, **kwargs)
            return found if isinstance(found, Tensor) else widen(found)
        is_in_place = re.fullmatch(r".*[^_]_|__(i(add|sub|mul|truediv)|set|setitem)__", name) is not None
        kept = args[:1] if is_in_place else ()
        return func(*kept, *widen(args[len(kept) :]), **{key: widen(value) for key, value in kwargs.items()})

    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with _Intercept(handle):
            yield
    finally:
        torch.set_default_dtype(before)


# What a checkpoint lacks

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "exact GELU": functional.gelu,
    "tanh GELU": functools.partial(functional.gelu, approximate="tanh"),
    "quick GELU": lambda x: x * torch.sigmoid(1.702 * x),
    "SiLU": functional.silu,
    "ReLU": functional.relu,
}
_NO_SETTINGS = {"training", "inplace", "layer_idx", "gradient_checkpointing", "name_or_path", "scale_grad_by_freq"}


def _describe(name: str, module: nn.Module, activations: dict[nn.Module, str]) -> dict[str, Any]:
    settings = {"activation": activations[module]} if module in activations else {}
    for key, value in vars(module).items():
        if not key.startswith("_") and key not in _NO_SETTINGS and (setting := _setting(value)) is not None:
            settings[key] = setting
    return {"name": name, "class": type(module).__name__, "source": _source(type(module)), "settings": settings}


def _setting(value: Any) -> Any:
    if isinstance(value, (tuple, list)) and 0 < len(value) <= 8 and all(type(item) is int for item in value):
        return list(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, (bool, int)) or (isinstance(value, str) and len(value) <= 40):
        return value
    return value.__name__ if inspect.isfunction(value) or inspect.isbuiltin(value) else None


def _source(kind: type[nn.Module]) -> str | None:
    """The line of `forward`, in a file that is named from its import root on."""
    code = getattr(inspect.unwrap(kind.forward), "__code__", None)
    if code is None or kind.forward is nn.Module.forward:
        return None
    file = Path(code.co_filename)
    inside = [file.relative_to(root) for root in map(os.path.abspath, sys.path) if file.is_relative_to(root)]
    shortest = min(inside, key=lambda path: len(path.parts), default=Path(file.name))
    return f"{shortest.as_posix()}:{code.co_firstlineno}"


def _activation_modules(model: nn.Module) -> dict[nn.Module, str]:
    """They are told by what they compute, since every library has its own classes."""
    probe = torch.linspace(-4, 4, 33, dtype=torch.float64)
    found = {}
    for module in _eager_modules(model):
        if not (module._modules or module._parameters or module._buffers):
            with contextlib.suppress(Exception):
                output = module.forward(probe.clone())
                found[module] = next(n for n, f in _ACTIVATIONS.items() if torch.allclose(output, f(probe), atol=1e-7))
    return found


# A port's usual mistakes. Each is made on purpose, and a sketch is kept of how it changes each output.

_SAMPLES = 48
# `Trace` samples the same positions.
_SAMPLE_STEP = 2_654_435_761
# A mask hides a key by adding this or less.
_HIDING = -99.0


@dataclasses.dataclass
class _Mistake:
    cause: str
    make: Callable[[], Context]
    # Whether it lies within modules that have no children.
    is_in_leaves: bool = False
    # PyTorch's, and the one that is tried.
    epsilons: tuple[float, float] | None = None


class _Sketches:
    """Each row has a mistake's number, the norm of the change that it makes to an output, and samples of that."""

    def __init__(self, subject: _Subject, noise: dict[str, float]) -> None:
        self.subject, self.noise = subject, noise
        self.mistakes: list[dict[str, Any]] = []
        self.of: dict[str, list[int]] = {key: [] for key in subject.outputs}
        self._rows: list[Tensor] = []
        self._numbers: dict[bytes, int] = {}

    def try_all(self, activations: dict[nn.Module, str], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        leaves = {name for name, module in _named_modules(self.subject.model) if not module._modules}
        for mistake in _mistakes(self.subject, activations) if seconds > 0 else ():
            if time.monotonic() > deadline:
                warnings.warn("some causes were not tried; raise `seconds_for_causes` for them", stacklevel=4)
                return
            self.mistakes.append({"cause": mistake.cause, "epsilons": mistake.epsilons})
            # A port may make it everywhere, in one block, or in one layer. A mistake may also break the model.
            scopes = [self.subject.blocks, leaves if mistake.is_in_leaves else set()]
            for barriers in [set(), *filter(None, scopes)]:
                with contextlib.suppress(Exception):
                    if not self._try(mistake, barriers):
                        break

    def table(self) -> Tensor:
        return torch.stack(self._rows) if self._rows else torch.zeros(0, _SAMPLES + 2)

    def _try(self, mistake: _Mistake, barriers: set[str]) -> bool:
        """The true outputs are put back at each barrier. Tells whether anything changed."""
        has_changed = False

        def sketch(name: str, key: str, output: Tensor) -> None:
            nonlocal has_changed
            true = self.subject.outputs.get(key, self.subject.of_blocks.get(key))
            if true is None or true.shape != output.shape or not true.is_floating_point():
                return
            if not torch.equal(on_host := output.cpu(), true):
                has_changed = True
                if key in self.of:
                    self._add(key, on_host.float() - true.float(), true)
                if name in barriers:
                    output.copy_(true)

        self.subject.run_again(sketch, mistake.make)
        return has_changed

    def _add(self, key: str, change: Tensor, true: Tensor) -> None:
        norm = change.norm().item()
        if norm <= self.noise.get(key, 0.0) * true.float().norm().item():
            return
        samples = change.flatten()[torch.arange(_SAMPLES) * _SAMPLE_STEP % change.numel()]
        if samples.nan_to_num(0, 0, 0).any():
            row = torch.cat([torch.tensor([len(self.mistakes) - 1, norm], dtype=torch.float32), samples])
            number = self._numbers.setdefault(_digest(row), len(self._rows))
            self._rows[number : number + 1] = [row]
            if number not in self.of[key]:
                self.of[key].append(number)


def _mistakes(subject: _Subject, activations: dict[nn.Module, str]) -> Iterator[_Mistake]:
    """The likeliest come first."""
    called = set(activations.values())

    def note(name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        called.add(_activation_of(name, kwargs) or name)
        return func(*args, **kwargs)

    try:
        subject.run_again(lambda *_: None, lambda: _Intercept(note))
    except Exception:
        return
    yield from _other_activations(activations, called)
    yield from _other_norms(subject.model)
    if called & {"softmax", "scaled_dot_product_attention", "multi_head_attention_forward"}:
        yield _Mistake("the other rotary layout", lambda: _other_rotary_layout(subject.model))
        yield from _other_masks()
    for number, ordinal in enumerate(("first", "second", "third")):
        make = functools.partial(_without_residual, subject, number)
        yield _Mistake(f"a missing residual, the {ordinal} of its block", make)
    yield _Mistake("a missing per-channel scale", lambda: _without_scales(subject.model))
    for shift, word in ((1, "late"), (-1, "early")) if "embedding" in called else ():
        yield _Mistake(f"a shift by one position: the embedding starts one {word}", functools.partial(_shifted, shift))


@contextlib.contextmanager
def _all_of(contexts: Iterable[Context]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        yield


def _activation_of(function: str, kwargs: dict[str, Any]) -> str | None:
    if function == "gelu":
        return "tanh GELU" if kwargs.get("approximate") == "tanh" else "exact GELU"
    return {"silu": "SiLU", "relu": "ReLU"}.get(function)


def _other_activations(modules: dict[nn.Module, str], called: set[str]) -> Iterator[_Mistake]:
    def swap(true: str, other: str) -> Context:
        def handle(name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return _ACTIVATIONS[other](args[0]) if _activation_of(name, kwargs) == true else func(*args, **kwargs)

        patches = [mock.patch.object(m, "forward", _ACTIVATIONS[other]) for m, kind in modules.items() if kind == true]
        return _all_of([*patches, _Intercept(handle)])

    for true in (kind for kind in _ACTIVATIONS if kind in called):
        for other in (kind for kind in _ACTIVATIONS if kind != true):
            cause = f"another activation: {other}, where PyTorch has {true}"
            yield _Mistake(cause, functools.partial(swap, true, other), is_in_leaves=True)


def _norms(model: nn.Module) -> dict[nn.Module, str]:
    """Each with the name of its epsilon."""
    names = ("eps", "epsilon", "variance_epsilon")
    return {m: name for m in _eager_modules(model) for name in names if isinstance(vars(m).get(name), float)}


def _other_norms(model: nn.Module) -> Iterator[_Mistake]:
    norms = _norms(model)

    def with_epsilon(true: float, other: float) -> Context:
        return _all_of(_set(norm, name, other) for norm, name in norms.items() if getattr(norm, name) == true)

    def with_weights_plus(offset: float, kind: type[nn.Module]) -> Context:
        named = [pair for norm in norms if type(norm) is kind for pair in norm.named_parameters(recurse=False)]
        weights = {parameter for name, parameter in named if name not in ("bias", "beta")}
        return _all_of(_set(weight, "data", weight.data + offset) for weight in weights)

    for true in sorted({getattr(norm, name) for norm, name in norms.items()}):
        for other in (other for other in (1e-5, 1e-6, 1e-12, 1e-3) if other != true):
            yield _Mistake("a wrong epsilon", functools.partial(with_epsilon, true, other), True, (true, other))
    for kind in dict.fromkeys(map(type, norms)):
        for offset, port, true in ((-1, "w", "1 + w"), (1, "1 + w", "w")):
            cause = f"a norm scales by `{port}`, where PyTorch has `{true}`"
            yield _Mistake(cause, functools.partial(with_weights_plus, offset, kind), is_in_leaves=True)


def _other_rotary_layout(model: nn.Module) -> Context:
    """Wraps what is named like a rotary encoding. The wrapper acts only on what turns out to be one."""
    is_rotary = re.compile("rope|rotary|rotate", re.IGNORECASE).search
    state = {"is_inside": False}

    def wrap(rotate: Callable[..., Any]) -> Callable[..., Any]:
        def in_other_layout(*args: Any, **kwargs: Any) -> Any:
            if not state["is_inside"]:
                with mock.patch.dict(state, is_inside=True):
                    true = rotate(*args, **kwargs)
                    outputs = true if isinstance(true, (tuple, list)) else (true,)
                    if args and (order := _other_pairing(args[0], outputs[0])) is not None:
                        other = rotate(*(x[..., order] for x in args[: len(outputs)]), *args[len(outputs) :], **kwargs)
                        back = order.argsort()
                        return other[..., back] if isinstance(other, Tensor) else tuple(x[..., back] for x in other)
            return rotate(*args, **kwargs)

        return in_other_layout

    patches: list[Context] = []
    for module in _eager_modules(model):
        methods = [name for name in dir(type(module)) if is_rotary(name) and inspect.isroutine(getattr(module, name))]
        for name in methods + (["forward"] if is_rotary(type(module).__name__) else []):
            patches.append(mock.patch.object(module, name, wrap(getattr(module, name))))
    files = [getattr(inspect.unwrap(type(module).forward), "__globals__", {}) for module in _eager_modules(model)]
    for names in {id(names): names for names in files}.values():
        functions = {n: wrap(f) for n, f in names.items() if is_rotary(n) and callable(f) and not inspect.isclass(f)}
        patches.extend(_set(sys.modules[names["__name__"]], name, wrapped) for name, wrapped in functions.items())
    return _all_of(patches)


def _other_pairing(before: Any, after: Any) -> Tensor | None:
    """If pairs of features were turned, the order that brings the other layout's pairs into their places."""
    if not (isinstance(before, Tensor) and isinstance(after, Tensor) and before.shape == after.shape):
        return None
    turned = (before != after).reshape(-1, before.shape[-1]).any(0).nonzero()
    width = (int(turned.max()) // 2 + 1) * 2 if len(turned) else 0
    if not 0 < width <= before.shape[-1]:
        return None
    growth = (after.float().square() - before.float().square())[..., :width]
    slack = 0.02 * before.float().square().max()
    evens_first = torch.arange(width).view(-1, 2).T.flatten()
    rest = torch.arange(width, before.shape[-1])
    if growth.unflatten(-1, (2, -1)).sum(-2).abs().max() <= slack:
        return torch.cat([evens_first, rest])
    if growth.unflatten(-1, (-1, 2)).sum(-1).abs().max() <= slack:
        return torch.cat([evens_first.argsort(), rest])
    return None


def _other_masks() -> Iterator[_Mistake]:
    def causal_part(visible: Tensor) -> Tensor:
        causal = torch.ones_like(visible).tril(visible.shape[-1] - visible.shape[-2])
        return visible if (visible & ~causal).any() else causal

    def mistake(cause: str, change: Callable[[Tensor], Tensor], blind_rows: float = -math.inf) -> _Mistake:
        def to_add(visible: Tensor, dtype: torch.dtype) -> Tensor:
            shown = change(visible).expand_as(visible)
            hiding = torch.zeros_like(shown, dtype=dtype).masked_fill(~shown, -math.inf)
            return hiding.masked_fill(~shown.any(-1, keepdim=True), max(blind_rows, torch.finfo(dtype).min))

        return _Mistake(cause, lambda: _Intercept(functools.partial(_with_other_mask, to_add)))

    yield mistake("a missing mask", torch.ones_like)
    yield mistake("a missing padding mask", causal_part)
    yield mistake("a missing causal mask", lambda visible: visible.any(-2, keepdim=True))
    yield mistake("an inverted mask", torch.logical_not)
    # Ports differ in what a query that sees no key gets, and a NaN in a sketch stands for anything.
    yield mistake("an inverted mask", torch.logical_not, blind_rows=math.nan)


def _with_other_mask(
    to_add: Callable[[Tensor, torch.dtype], Tensor], name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Finds a mask in a call of attention, or where it is put on the scores by hand."""
    if name == "scaled_dot_product_attention":
        given = dict(zip(("query", "key", "value", "attn_mask", "dropout_p", "is_causal"), args, strict=False)) | kwargs
        query, mask = given["query"], given.get("attn_mask")
        everything = torch.ones(query.shape[-2], given["key"].shape[-2], dtype=torch.bool, device=query.device)
        visible = _visible(mask) if mask is not None else everything.tril() if given.get("is_causal") else everything
        if visible is not None:
            return func(**given | {"attn_mask": to_add(visible & everything, query.dtype), "is_causal": False})
    elif name == "multi_head_attention_forward":
        kwargs = kwargs | {"is_causal": False}
        if (visible := _visible(kwargs.get("attn_mask"))) is not None:
            kwargs["attn_mask"] = to_add(visible, args[0].dtype)
        if (visible := _visible(kwargs.get("key_padding_mask"))) is not None:
            kwargs["key_padding_mask"] = to_add(visible.unsqueeze(-2), args[0].dtype).squeeze(-2)
    elif name in ("add", "add_") and _are_scores(args[0]) and torch.is_tensor(args[1]) and args[1].is_floating_point():
        if args[1].dim() > 1 and (visible := _visible(args[1])) is not None:
            return args[0] + to_add(visible, args[0].dtype)
    elif name in ("masked_fill", "masked_fill_") and len(args) == 3 and _are_scores(args[0]) and _hides(args[2]):
        return getattr(args[0], name.replace("masked_fill", "add"))(to_add(torch.atleast_2d(~args[1]), args[0].dtype))
    elif name == "where" and len(args) == 3 and _are_scores(args[1]) and _hides(args[2]):
        return args[1] + to_add(torch.atleast_2d(args[0]), args[1].dtype)
    return func(*args, **kwargs)


def _visible(mask: Any) -> Tensor | None:
    """`None` unless it is a mask and nothing else."""
    if not isinstance(mask, Tensor):
        return None
    return mask if mask.dtype == torch.bool else mask == 0 if ((mask == 0) | (mask <= _HIDING)).all() else None


def _are_scores(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.dim() > 2 and _visible(value) is None


def _hides(value: Any) -> bool:
    return bool((torch.as_tensor(value) <= _HIDING).all())


def _without_residual(subject: _Subject, number: int) -> Context:
    """A residual is an addend that a module of the block took as its input, and the earlier one if both are."""
    taken: list[Tensor] = []
    sums = 0

    def note(name: str, _module: nn.Module, args: Any, kwargs: Any) -> None:
        nonlocal sums
        if name in subject.blocks:
            taken.clear()
            sums = 0
        taken.extend(tensor for _, tensor in _tensors("", (args, kwargs)))

    def handle(name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        nonlocal sums
        is_sum = name in ("add", "add_") and len(args) == 2 and all(map(torch.is_tensor, args))
        if is_sum and args[0].shape == args[1].shape and args[0].is_floating_point():
            residual = next((x for x in taken if x is args[0] or x is args[1]), None)
            sums += residual is not None
            if residual is not None and sums == number + 1:
                return (args[1] if residual is args[0] else args[0]).clone()
        return func(*args, **kwargs)

    named = _named_modules(subject.model)
    hooks = (module.register_forward_pre_hook(functools.partial(note, n), with_kwargs=True) for n, module in named)
    return _all_of([*hooks, _Intercept(handle)])


def _without_scales(model: nn.Module) -> Context:
    of_norms = {id(parameter) for norm in _norms(model) for parameter in norm.parameters(recurse=False)}
    vectors = {id(parameter) for parameter in model.parameters() if parameter.squeeze().dim() == 1} - of_norms

    def handle(name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name in ("mul", "mul_"):
            args = tuple(torch.ones_like(factor) if id(factor) in vectors else factor for factor in args)
        return func(*args, **kwargs)

    return _Intercept(handle)


def _shifted(shift: int) -> Context:
    def handle(name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name == "embedding" and args[0].numel() > 1 and (args[0].flatten()[:3].diff() == 1).all():
            args = ((args[0] + shift).clamp(0, len(args[1]) - 1), *args[1:])
        return func(*args, **kwargs)

    return _Intercept(handle)
