"""Defers Ctrl-C during the few critical sections that must not stop halfway.

Running a plan that overwrites an input is one. An interrupt after its submission, but before its
nodes have settled, would leave the update both done and pending, so it would be applied again.
"""

from __future__ import annotations

# The `signal` module wraps these in conversions to enums, which cost ten times the call.
import _signal  # type: ignore[import-not-found]
from types import FrameType
from typing import Any


class Uninterrupted:
    """A Ctrl-C within the `with` block takes effect at its end."""

    __slots__ = ("_arrived", "_handler")

    def __enter__(self) -> None:
        self._arrived = False
        self._handler: Any = _signal.getsignal(_signal.SIGINT)
        if not callable(self._handler):  # then the signal raises nothing
            self._handler = None
            return
        try:
            _signal.signal(_signal.SIGINT, self._note)
        except ValueError:  # not the main thread, which is the only one that gets signals
            self._handler = None

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._arrived = True

    def __exit__(self, *exception: object) -> None:
        if self._handler is not None:
            _signal.signal(_signal.SIGINT, self._handler)
            if self._arrived:
                # On Python 3.10, `raise_signal` would raise in a profiler's hook, and remove it.
                self._handler(_signal.SIGINT, None)
