"""Host memory that kernels can use: aligned to cache lines, and with a margin at each end."""

from __future__ import annotations

from typing import Any

import numpy as np

from lazyml.codegen.printers.llvm import MARGIN
from lazyml.runtime.numpy.memory import acquire

ALIGNMENT = 64


class Allocation(np.ndarray[Any, np.dtype[np.uint8]]):
    """Uninitialised bytes that know their address, which NumPy takes a microsecond to tell."""

    address: int


def allocate(nbytes: int) -> Allocation:
    whole = acquire(nbytes + 2 * MARGIN + ALIGNMENT)
    start = MARGIN + -whole.ctypes.data % ALIGNMENT
    allocation = whole[start : start + nbytes].view(Allocation)
    allocation.address = allocation.ctypes.data
    return allocation
