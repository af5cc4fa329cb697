"""The routines of `lazyml/ir/sorts.py`."""

from __future__ import annotations

import numpy as np

from lazyml.ir.sorts import RadixPass, SortRows
from lazyml.runtime.numpy.conversion import Array


def sort(how: SortRows, keys: Array) -> list[Array]:
    return [np.sort(keys)]


def radix_sort(how: RadixPass, keys: Array, *counts: Array) -> list[Array]:
    digits = keys >> np.uint64(how.low) & np.uint64((1 << how.bits) - 1)
    return [np.take_along_axis(keys, np.argsort(digits, kind="stable"), -1)]
