"""The settings that code runs under without being passed them, such as the gradient mode.

Each is a context variable, so threads and asyncio tasks do not see each other's. Read one with
`get()`, and change it for a block with `Mode(variable, value)`.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Literal, TypeVar, overload

from lazyml.ambient.modes import Mode, PerThread
from lazyml.ambient.region import Region
from lazyml.ambient.tracer import Tracer
from lazyml.ir.dtypes import DType
from lazyml.ir.node import Origin
from lazyml.ir.scope import Scope

F = TypeVar("F", bound=Callable[..., Any])
Precision = DType | Literal["fastest"]

#: Whether operations record gradient history.
grad_enabled = PerThread("grad_enabled", True)
#: What `amp.autocast` was asked for, or None outside it.
autocast: PerThread[Precision | None] = PerThread("autocast", None)
#: The `Device` of the innermost `lm.default_device` block, or None.
device: ContextVar[Any] = ContextVar("default_device", default=None)
#: The trace that `lm.capture` is making in this thread.
trace: ContextVar[Tracer | None] = ContextVar("trace", default=None)
#: The calls of `vmap`, `checkpoint` and the like that are running, outermost first.
regions: ContextVar[tuple[Region, ...]] = ContextVar("regions", default=())
#: True while no pending work may be run unasked, because a graph is being kept as a template.
keep_pending: ContextVar[bool] = ContextVar("keep_pending", default=False)
#: The chain of `nn.Module` calls, which reports file kernels under.
module_scope: ContextVar[Scope | None] = ContextVar("module_scope", default=None)
#: In a backward pass: the origin that new nodes take, which names the forward line, or True if they
#: keep their own lines.
gradient_origin: ContextVar[Origin | bool] = ContextVar("gradient_origin", default=False)

_GRAD_OFF, _GRAD_ON = Mode(grad_enabled, False), Mode(grad_enabled, True)


@overload
def no_grad() -> Mode: ...
@overload
def no_grad(function: F, /) -> F: ...
def no_grad(function: Any = None, /) -> Any:
    """A context, or a decorator, in which operations record no gradient history.

    It holds for the calling thread alone.
    """
    return _GRAD_OFF if function is None else _GRAD_OFF(function)


@overload
def enable_grad() -> Mode: ...
@overload
def enable_grad(function: F, /) -> F: ...
def enable_grad(function: Any = None, /) -> Any:
    """A context, or a decorator, that undoes an enclosing `no_grad`."""
    return _GRAD_ON if function is None else _GRAD_ON(function)


def is_grad_enabled() -> bool:
    """Whether operations in this thread record gradient history. False inside `no_grad`."""
    return grad_enabled.get()


def without_autocast() -> Mode:
    """A context in which operations keep their operands' dtypes."""
    return Mode(autocast, None)


def isolated(function: F) -> F:
    """For a function that builds a graph for later calls: its caller's settings do not reach it."""
    alone = Mode(trace, None), Mode(regions, ())
    for mode in (*alone, without_autocast(), _GRAD_ON, Mode(keep_pending, True)):
        function = mode(function)
    return function
