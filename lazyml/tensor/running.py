"""Running statistics: tensors that every training step writes and that no loss depends on.

Left alone, their pending work would grow with each step. An optimiser's step computes them too.
"""

from __future__ import annotations

import weakref

from lazyml.runtime.lock import lock
from lazyml.tensor import tracing
from lazyml.tensor.tensor import Tensor

_waiting: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def compute_with_next_step(tensor: Tensor) -> None:
    if tracing.active.get() is None:
        with lock:
            _waiting[id(tensor)] = tensor


def take_waiting() -> list[Tensor]:
    if not _waiting or tracing.active.get() is not None:
        return []
    with lock:
        tensors = list(_waiting.values())
        _waiting.clear()
    return tensors
