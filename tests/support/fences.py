"""Memory for the CPU back end in which a stray access crashes, instead of passing unseen."""

import ctypes
import mmap

import numpy as np

from lazyml.codegen.printers.llvm import MARGIN
from lazyml.ir.sizes import round_up
from lazyml.runtime.cpu.memory import ALIGNMENT, Allocation
from lazyml.runtime.memory import MemoryPool

#: Nothing can be read this far beyond a margin.
_FENCE = 1 << 26


def _allocate(nbytes):
    """The buffer ends where a page does. Its margins can be read, and unwritten floats are NaN."""
    margin, body = round_up(MARGIN, mmap.PAGESIZE), round_up(nbytes, mmap.PAGESIZE)
    whole = np.frombuffer(mmap.mmap(-1, body + 2 * (margin + _FENCE), mmap.MAP_PRIVATE), np.uint8)
    whole[_FENCE:-_FENCE] = 0xFF
    for start, length, access in (
        (0, whole.size, 0),
        (_FENCE, body + 2 * margin, mmap.PROT_READ),
        (_FENCE + margin, body, mmap.PROT_READ | mmap.PROT_WRITE),
    ):
        where = ctypes.c_void_p(whole.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(where, ctypes.c_size_t(length), access) == 0
    end = _FENCE + margin + body
    allocation = whole[end - nbytes : end].view(Allocation)
    allocation.address = allocation.ctypes.data
    return allocation


def fenced(device):
    device.pool = MemoryPool(_allocate, lambda _: None, ALIGNMENT, slab_bytes=0)
    return device
