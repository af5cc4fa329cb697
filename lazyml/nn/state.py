"""Loading and moving a module's tensors. All new values are made before any tensor changes."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lazyml import ops
from lazyml.ambient import no_grad
from lazyml.ir.dtypes import DType, as_dtype
from lazyml.ir.node import Op
from lazyml.ops.conversion import TensorLike
from lazyml.runtime import faults
from lazyml.runtime.device import Device
from lazyml.runtime.interrupts import Uninterrupted
from lazyml.tensor.aliasing import location, replace, share, write
from lazyml.tensor.index_checks import rescue
from lazyml.tensor.quantized import with_blocks_of
from lazyml.tensor.tensor import Tensor


class IncompatibleKeys(NamedTuple):
    """The names that a state dict lacked, and those that the module had no use for."""

    missing_keys: list[str]
    unexpected_keys: list[str]


#: Every module, by id. Entries have no callback, in which a Ctrl-C would be swallowed.
_modules: dict[int, weakref.ref[Any]] = {}


def remember(module: object) -> None:
    """Keep a module's parameters and buffers readable after an index fault has been raised."""
    _modules[id(module)] = weakref.ref(module)


def living_modules() -> list[Any]:
    return [module for known in list(_modules.values()) if (module := known()) is not None]


def _rescue_modules(log: faults.FaultLog, fault: faults.Fault) -> None:
    modules = living_modules()
    tables = [table for module in modules for table in (module._parameters, module._buffers)]
    rescue((x for table in tables for x in list(table.values()) if x is not None), log, fault)


faults.rescuers.append(_rescue_modules)


def load(
    owner: str,
    targets: Mapping[str, Tensor],
    values: Mapping[str, TensorLike],
    strict: bool,
    assign: bool,
) -> IncompatibleKeys:
    if not isinstance(values, Mapping):
        raise TypeError(f"a state dict maps names to tensors, and this is {type(values).__name__}")
    given = {name: values[name] for name in targets if name in values}
    # A tensor that has two names, as tied weights do, needs a value under only one of them.
    filled = {id(targets[name]) for name in given}
    keys = IncompatibleKeys(
        [name for name, target in targets.items() if id(target) not in filled],
        [name for name in values if name not in targets],
    )
    problems = [
        f"{kind} keys: {', '.join(map(repr, names))}"
        for kind, names in zip(("missing", "unexpected"), keys, strict=True)
        if names and strict
    ]
    for name, value in given.items():
        if problem := _misfit(targets[name], value, assign):
            problems.append(f"{name!r} {problem}")
    if problems:
        raise RuntimeError(
            "\n  ".join([f"the state dict does not fit {owner}; nothing was loaded:", *problems])
        )
    ready = []
    for name, value in given.items():
        target = targets[name]
        if assign and isinstance(value, Tensor):
            value = value.detach()  # it may be another target, which is about to leave its storage
        else:
            value = _converted(value, target.device, None if assign else target.dtype)
        ready.append((target, value))
    with Uninterrupted(), no_grad():
        for target, value in ready:
            (share if assign else write)(target, value)
    return keys


def _misfit(target: Tensor, value: TensorLike, assign: bool) -> str | None:
    if not isinstance(value, Tensor):
        try:
            kind = as_dtype(np.asarray(value).dtype)
        except (TypeError, ValueError):
            return f"is a {type(value).__name__} that does not hold numbers"
    else:
        kind = value.dtype
    shape = value.shape if isinstance(value, Tensor) else np.shape(value)
    if tuple(shape) != target.shape:
        return f"has shape {tuple(shape)}, and the module's has shape {target.shape}"
    if assign and target.requires_grad and not kind.is_inexact:
        return f"is {kind}, which a parameter that requires a gradient cannot be"
    return None


def _converted(value: TensorLike, device: Device, dtype: DType | None) -> Tensor:
    if not isinstance(value, Tensor):
        return ops.asarray(value, dtype, device=device)
    if value.quantization:
        return with_blocks_of(value, dtype or value.dtype, device)
    source = value._snapshot()
    result = ops.asarray(source, dtype, device=device)
    # Stored weights are converted now, so that a model's first run compiles the same kernels as
    # its later ones. Initial values stay pending: they are often replaced before they are used.
    return result.realize() if source.node.op is Op.BUFFER else result


def move(tensors: Sequence[Tensor], device: Device | None, dtype: DType | None) -> None:
    if dtype is not None and not dtype.is_float:
        raise TypeError(f"a module can only be converted to a floating-point dtype, not {dtype}")
    gradients = [tensor.grad for tensor in tensors if tensor.grad is not None]
    ready: dict[Hashable, tuple[Tensor, list[Tensor]]] = {}
    for tensor in (*tensors, *gradients):
        home = device or tensor.device
        kind = dtype if dtype and tensor.dtype.is_float else tensor.dtype
        if home is not tensor.device or kind is not tensor.dtype:
            if (key := location(tensor)) not in ready:
                ready[key] = _converted(tensor, home, kind), []
            ready[key][1].append(tensor)
    with Uninterrupted():
        for value, (first, *tied) in ready.values():
            replace(first, value)
            for tensor in tied:
                share(tensor, first)
