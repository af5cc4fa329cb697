"""Turning the recording of gradient history off and on. Each thread has its own mode."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, overload

from lazyml.tensor.history import grad_enabled
from lazyml.tensor.modes import Mode

F = TypeVar("F", bound=Callable[..., Any])

_OFF, _ON = Mode(grad_enabled, False), Mode(grad_enabled, True)


@overload
def no_grad() -> Mode: ...
@overload
def no_grad(function: F, /) -> F: ...
def no_grad(function: Any = None, /) -> Any:
    """A context, or a decorator, in which operations record no gradient history."""
    return _OFF if function is None else _OFF(function)


@overload
def enable_grad() -> Mode: ...
@overload
def enable_grad(function: F, /) -> F: ...
def enable_grad(function: Any = None, /) -> Any:
    """A context, or a decorator, that undoes an enclosing `no_grad`."""
    return _ON if function is None else _ON(function)


def is_grad_enabled() -> bool:
    return grad_enabled.get()
