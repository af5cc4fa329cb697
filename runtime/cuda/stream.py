"""The one stream that all of a device's work goes through."""

from __future__ import annotations

from collections import deque
from typing import Any

from lazyml.runtime.cuda.driver import PrimaryContext, check, cu


class Stream:
    """A stream with its context, and the objects to destroy once its work has finished."""

    def __init__(self, context: PrimaryContext) -> None:
        self.context = context
        #: What finalisers have left to destroy, each after the function that does it.
        self.unused: deque[tuple[Any, Any]] = deque()
        #: The handles of events that nothing refers to any more. They are recorded again.
        self.spare_events: list[Any] = []
        with context:
            flags = cu.CUstream_flags.CU_STREAM_NON_BLOCKING
            self.handle = check(cu.cuStreamCreate(flags), "create a stream")

    def synchronize(self) -> None:
        """Wait for all work, and then destroy what was unused when the wait began."""
        with self.context:
            count = len(self.unused)
            check(cu.cuStreamSynchronize(self.handle), "finish its work")
            for _ in range(count):
                destroy, handle = self.unused.popleft()
                destroy(handle)


class Event:
    """The moment at which all the work that a stream has been given so far has finished."""

    def __init__(self, stream: Stream) -> None:
        self._context, self._spare = stream.context, stream.spare_events
        with self._context:
            self._handle = (
                self._spare.pop() if self._spare else check(cu.cuEventCreate(0), "create an event")
            )
            check(cu.cuEventRecord(self._handle, stream.handle), "record an event")

    def wait(self) -> None:
        with self._context:
            check(cu.cuEventSynchronize(self._handle), "finish its work")

    def seconds_since(self, earlier: Event) -> float:
        self.wait()
        with self._context:
            elapsed = cu.cuEventElapsedTime(earlier._handle, self._handle)
            return float(check(elapsed, "read a time")) / 1e3

    def __del__(self) -> None:
        if hasattr(self, "_handle"):
            self._spare.append(self._handle)
