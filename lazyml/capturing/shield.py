"""Keeps Ctrl-C out of the profiling hook.

An exception in the hook cancels the call that it was told of, which may be the release of a lock,
and one that comes while a generator is being dropped is swallowed. So a Ctrl-C that arrives there
waits until a function is entered, where Python would raise it too.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import contextlib
import inspect
from types import CodeType, FrameType
from typing import Any

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Shield:
    """The handler of SIGINT during a trace. It wraps the program's own handler."""

    def __init__(self) -> None:
        #: Not empty while a Ctrl-C is waiting.
        self.waiting: list[None] = []
        self._handler: Any = _signal.getsignal(_signal.SIGINT)
        self._hook: CodeType | None = None

    def put_up(self, hook: CodeType) -> None:
        self._hook = hook
        if callable(self._handler):
            with contextlib.suppress(ValueError):  # only the main thread gets signals
                _signal.signal(_signal.SIGINT, self)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        outer = frame
        while outer is not None and outer.f_code is not self._hook:
            outer = outer.f_back
        if outer is None:
            self._handler(number, frame)
        else:
            self.waiting.append(None)

    def pass_on(self, frame: FrameType, event: str) -> None:
        """The hook calls this while a Ctrl-C is waiting."""
        if event == "call" and not frame.f_code.co_flags & _RESUMABLE and self._is_up():
            self.waiting.clear()
            self._handler(_signal.SIGINT, frame)

    def take_down(self) -> None:
        if self._is_up():
            _signal.signal(_signal.SIGINT, self._handler)
        if self.waiting:
            self.waiting.clear()
            # On Python 3.10, `raise_signal` would raise in another profiler's hook, and remove it.
            self._handler(_signal.SIGINT, None)

    def _is_up(self) -> bool:
        return _signal.getsignal(_signal.SIGINT) is self
