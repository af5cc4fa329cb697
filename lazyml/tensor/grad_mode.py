"""Turning the recording of gradient history off and on. Each thread has its own mode."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Generator
from contextvars import ContextVar
from typing import Any, TypeVar, cast, overload

from lazyml.tensor.history import grad_enabled

F = TypeVar("F", bound=Callable[..., Any])

#: What each open `Mode` replaced, as a linked list. One object can so serve many threads at once.
_replaced: ContextVar[Any] = ContextVar("replaced_modes", default=None)


class Mode:
    """Gives a context variable a value, for a `with` block or for the calls of a function."""

    def __init__(self, variable: ContextVar[Any], value: Any) -> None:
        self._variable, self._value = variable, value

    def __enter__(self) -> None:
        _replaced.set((self._variable.get(), _replaced.get()))
        self._variable.set(self._value)

    def __exit__(self, *exception: object) -> None:
        value, outer = _replaced.get()
        _replaced.set(outer)
        self._variable.set(value)

    def __call__(self, function: F) -> F:
        def plain(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            # The mode holds while the generator runs, and not while its consumer does.
            inner = function(*args, **kwargs)
            resume, sent = inner.send, None
            while True:
                try:
                    with self:
                        item = resume(sent)
                except StopIteration as stop:
                    return stop.value
                try:
                    resume, sent = inner.send, (yield item)
                except BaseException as error:
                    resume, sent = inner.throw, error

        wrapper = generator if inspect.isgeneratorfunction(function) else plain
        return cast(F, functools.wraps(function)(wrapper))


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
