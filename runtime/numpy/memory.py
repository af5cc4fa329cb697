"""Buffers in the host's memory. The handle of each is an array of bytes."""

from __future__ import annotations

import contextlib
import os

import numpy as np

from lazyml.errors import OutOfMemoryError
from lazyml.runtime.device import Bytes
from lazyml.runtime.memory import Buffer


def host_memory() -> int:
    """Its bytes. A larger allocation could succeed on paper and then have the process killed."""
    with contextlib.suppress(AttributeError, ValueError, OSError):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return 1 << 40


def acquire(nbytes: int) -> Bytes:
    try:
        return np.empty(nbytes, np.uint8)
    except MemoryError as error:
        raise OutOfMemoryError(f"the host cannot allocate {nbytes:,} more bytes") from error


def first_bytes(buffer: Buffer, count: int) -> Bytes:
    view: Bytes = buffer.handle[buffer.offset : buffer.offset + count]
    return view
