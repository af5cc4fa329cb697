"""Keeps Python's cycle collector off graphs, which have no cycles.

It starts a full collection whenever enough objects have survived the small ones. With PyTorch and
`transformers` imported that takes half a second, and a training step makes thousands of survivors.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
from collections.abc import Callable, Iterator

#: Hides a node, a tuple or a weak reference from it for good. That must never be in a cycle.
untrack: Callable[[object], None] = ctypes.PYFUNCTYPE(None, ctypes.py_object)(
    ("PyObject_GC_UnTrack", ctypes.pythonapi)
)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For work that makes very many objects and drops most of them by its end, as planning does."""
    was_collecting = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_collecting:
            gc.enable()
