"""The table from ATen's operators to our operations. The files of `aten/` fill it.

An operator gets its kernel from the first of these that applies:

1. `@kernel`: a function of PyTorch's tensors, which is called as it is.
2. `@lowers` or `@spells`: a function of our tensors or of PyTorch's, which is made `repeatable`.
3. The entry of the same operator without `_` or `out=`.
4. PyTorch's own spelling of it in other operators, whether in C++ or among its decompositions.

Any other raises, with its name. Nothing is computed on the CPU in its place.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

import torch

from lazyml.ambient.modes import Mode
from lazyml.torch import private
from lazyml.torch.caches import growing_cat
from lazyml.torch.lowering import Lowering, assign_out, assign_self
from lazyml.torch.private import Operator
from lazyml.torch.recipes import Function, repeatable

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS = ("dtype", "layout", "device", "pin_memory")

kernels: dict[Operator, Function] = {}
#: The operators that are being spelt in others, with their arguments' dtypes.
_spelling: ContextVar[tuple[Any, ...]] = ContextVar("spelling", default=())


def operators(names: str) -> Iterator[Operator]:
    """Those of `"add.Tensor neg"`. One that only some releases have ends with `?`."""
    for name in names.split():
        packet, _, overload = name.rstrip("?").partition(".")
        try:
            yield getattr(getattr(torch.ops.aten, packet), overload or "default")
        except AttributeError:
            if not name.endswith("?"):
                raise


def _entering(names: str, make: Callable[[Operator, Any], Function]) -> Callable[[F], F]:
    def enter(function: F) -> F:
        for op in operators(names):
            if op in kernels:
                raise ValueError(f"{op} is in the table twice")
            kernels[op] = make(op, function)
        return function

    return enter


def kernel(names: str) -> Callable[[F], F]:
    """For work on layouts or on the host. PyTorch leaves out arguments that have their default."""
    return _entering(names, lambda _, function: function)


def spells(names: str) -> Callable[[F], F]:
    """For an operator that is written in others, on PyTorch's tensors."""
    return _entering(names, _spelt)


def lowers(names: str, *, meta: bool = True, host: tuple[str, ...] = ()) -> Callable[[F], F]:
    """For an operator that is written in our operations. `Lowering` has the conventions."""
    return _entering(names, functools.partial(lowered, meta=meta, host=host))


def lowered(
    op: Operator, function: Function, *, meta: bool = True, host: tuple[str, ...] = ()
) -> Function:
    """The kernel that `lowers` enters, for an entry that chooses among several."""
    wants_result = "result" in inspect.signature(function).parameters
    return repeatable(Lowering(op, function, meta, host, wants_result), str(op))


def in_one_step(names: str) -> None:
    """Keep PyTorch's own C++ spelling of some operators, and replay each as a single call."""
    for op in operators(names):
        spells(op.__name__)(private.composite_kernel(op))


def lacking(op: Operator, *args: Any, **kwargs: Any) -> Any:
    raise NotImplementedError(
        f"The operator {op} is not implemented for the lazyml device. "
        "To run it on the CPU, move its operands there."
    )


def _spelt(op: Operator, function: Function) -> Function:
    def spell(*args: Any, **kwargs: Any) -> Any:
        # Some decompositions lead back to their own operator, through PyTorch's primitives.
        call = op, [x.dtype for x in args if isinstance(x, torch.Tensor)]
        if _spelling.get().count(call) > 1:
            lacking(op)
        with Mode(_spelling, (*_spelling.get(), call)):
            return function(*args, **kwargs)

    return repeatable(spell, str(op))


def _form(op: Operator, without: tuple[str, ...] = ()) -> list[tuple[str, bool]]:
    arguments = private.schema(op).arguments
    return [(str(x.type), x.kwarg_only) for x in arguments if not (x.is_out or x.name in without)]


def _overloads(name: str) -> list[Operator]:
    packet = getattr(torch.ops.aten, name, None)
    return [] if packet is None else [getattr(packet, overload) for overload in packet.overloads()]


def _in_place(function: Function, *args: Any, **kwargs: Any) -> Any:
    return assign_self(args[0], function(*args, **kwargs))


def _into(function: Function, names: list[str], makes: bool, *args: Any, **kwargs: Any) -> Any:
    targets = [kwargs.pop(name) for name in names]
    if makes:
        kwargs.update(dtype=targets[0].dtype, device=targets[0].device)
    if len(targets) == 1:
        return assign_out(targets[0], function(*args, **kwargs))
    return tuple(map(assign_out, targets, function(*args, **kwargs)))


def _variants(op: Operator, function: Function) -> Iterator[tuple[Operator, Function]]:
    """The forms of an operator that write its results to a first argument, or to `out=`."""
    name, returns = op.overloadpacket.__name__, private.schema(op).returns
    if not returns or any(str(x.type) != "Tensor" or x.alias_info for x in returns):
        return
    for other in _overloads(name + "_"):
        if _form(other) == _form(op) and len(returns) == 1 and not private.schema(op).is_mutable:
            yield other, repeatable(functools.partial(_in_place, function), str(other))
    for other in _overloads(name):
        outs = [x.name for x in private.schema(other).arguments if x.is_out]
        if len(outs) == len(returns) and _form(other) in (_form(op), _form(op, _OPTIONS)):
            yield other, functools.partial(_into, function, outs, _form(other) != _form(op))


def _needs_kernel(op: Operator) -> bool:
    """False if PyTorch has one for every device. A structured operator's only calls `out=`."""
    composites = ("CompositeImplicitAutograd", "CompositeExplicitAutograd")
    return private.has_kernel(op, "CPU") and not any(private.has_kernel(op, x) for x in composites)


def install() -> None:
    """Complete the table, and give it to PyTorch."""

    def add_variants(ops: list[Operator]) -> None:
        for op in ops:
            for other, function in _variants(op, kernels[op]):
                if _needs_kernel(other) or private.has_kernel(other, "CompositeExplicitAutograd"):
                    kernels.setdefault(other, function)

    add_variants(list(kernels))
    spelt = {
        op: _spelt(op, function)
        for op, function in private.decompositions()
        if op.namespace == "aten" and op not in kernels and not op.is_view and _needs_kernel(op)
    }
    pure = [op for op in spelt if not private.schema(op).is_mutable]
    kernels.update({op: spelt.pop(op) for op in pure})
    add_variants(pure)
    for op, function in spelt.items():
        kernels.setdefault(op, function)
    (cat,) = operators("cat")
    kernels[cat] = growing_cat(kernels[cat])
    for op, function in kernels.items():
        private.register_kernel(op, function, private.KEY)
    private.register_fallback(lacking, private.KEY)
