"""How the rest of lazyml cooperates with `lm.capture`. Outside a trace, all of this is inert.

A replay runs no Python of the captured function. Host state that the function depends on must
therefore be watched, and host work that it does must be declared as an effect.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from lazyml.tensor.capture.trace import Trace

C = TypeVar("C", bound=type)

#: The trace that this thread is making.
active: ContextVar[Trace | None] = ContextVar("trace", default=None)
watched_classes: list[type] = []


def watched(cls: C) -> C:
    """Make recordings depend on the attributes that they read from instances of `cls`."""
    watched_classes.append(cls)
    return cls


@contextlib.contextmanager
def outside() -> Iterator[None]:
    """Run a block as if before the captured function was called, to set up state that lasts."""
    token = active.set(None)
    try:
        yield
    finally:
        active.reset(token)


def effect(function: Callable[..., object], *args: Any) -> None:
    """Call a function that changes host state, now and at this point of every replay."""
    trace = active.get()
    if trace is None:
        function(*args)
    else:
        trace.tape.effect(function, *args)


def current(function: Callable[..., float], *args: Any) -> float:
    """A float that each replay gets afresh by calling `function`."""
    trace = active.get()
    return function(*args) if trace is None else trace.tape.read(function, *args)


def assumed(function: Callable[..., Any], *args: Any) -> Any:
    """What `function` returns. A recording only serves calls that begin with the same answer."""
    trace = active.get()
    return function(*args) if trace is None else trace.tape.assume(function, *args)
