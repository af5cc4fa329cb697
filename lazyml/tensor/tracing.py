"""How the rest of lazyml cooperates with `lm.capture`. Outside a trace, all of this is inert.

A replay runs no Python of the captured function. Host state that changes between replays must
therefore be read through `current`, and host work that they repeat be declared as an `effect`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from lazyml import ambient

C = TypeVar("C", bound=type)

_watched: set[type] = set()


def watched(cls: C) -> C:
    """Make recordings depend on the attributes that lazyml's own code reads from its instances."""
    _watched.add(cls)
    return cls


def is_watched(kind: type) -> bool:
    return not _watched.isdisjoint(kind.__mro__)


class Settings(dict[str, Any]):
    """A dict of settings, such as a parameter group, that a recording partly depends on.

    The values of `fixed_keys` are guarded. Each replay reads the others afresh.
    """

    __slots__ = ()

    def fixed_keys(self) -> list[str]:
        raise NotImplementedError


class outside:  # noqa: N801
    """Run a block as if before the captured function was called, to set up state that lasts.

    If Ctrl-C keeps the block from ending, the trace is still closed by the call that opened it.
    """

    __slots__ = ("_kept_pending", "_trace")

    def __enter__(self) -> None:
        self._trace = trace = ambient.trace.get()
        if trace is not None:
            self._kept_pending = ambient.keep_pending.get()
            ambient.keep_pending.set(True)
            ambient.trace.set(None)

    def __exit__(self, *exception: object) -> None:
        if self._trace is not None:
            ambient.keep_pending.set(self._kept_pending)
            if not self._trace.ended:
                ambient.trace.set(self._trace)


def give_up(reason: str) -> None:
    """Say that a replay could not repeat what follows. The call goes on as a plain one."""
    if (trace := ambient.trace.get()) is not None:
        trace.give_up(reason)


def effect(function: Callable[..., object], *args: Any) -> None:
    """Call a function that changes host state, now and at this point of every replay."""
    trace = ambient.trace.get()
    if trace is None:
        function(*args)
    else:
        trace.tape.effect(function, *args)


def current(function: Callable[..., float], *args: Any) -> float:
    """A float that each replay gets afresh by calling `function`."""
    trace = ambient.trace.get()
    return function(*args) if trace is None else trace.tape.read(function, *args)


def assumed(function: Callable[..., Any], *args: Any) -> Any:
    """What `function` returns. A recording only serves calls that begin with the same answer."""
    trace = ambient.trace.get()
    return function(*args) if trace is None else trace.tape.assume(function, *args)
