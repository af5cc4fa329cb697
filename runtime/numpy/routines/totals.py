"""The routines of `lazyml/ir/totals.py`."""

from __future__ import annotations

import numpy as np

from lazyml.ir.sizes import ceil_div
from lazyml.ir.totals import Accumulate, Compact, Tally
from lazyml.runtime.numpy.conversion import Array


def accumulate(how: Accumulate, x: Array, before: Array | None = None) -> list[Array]:
    combine, result = getattr(np, how.combine), np.empty_like(x)
    wide = np.float64 if x.dtype == np.float32 else x.dtype
    for number, start in enumerate(range(0, x.shape[-1], how.block)):
        block = np.s_[..., start : start + how.block]
        totals = combine.accumulate(x[block], -1, wide)
        result[block] = totals if before is None else combine(before[..., number, None], totals)
    return [result]


def compact(how: Compact, flags: Array, *ends: Array) -> list[Array]:
    result, counts = np.zeros(flags.shape, np.int32), np.empty(flags.shape[:-1], np.int32)
    for row in np.ndindex(counts.shape):
        positions = np.flatnonzero(flags[row])
        result[row][: positions.size], counts[row] = positions, positions.size
    return [result, counts]


def tally(how: Tally, bins: Array, weights: Array) -> list[Array]:
    *batch, length = bins.shape
    result = np.zeros((*batch, ceil_div(length, how.block), how.bins), np.int32)
    *rows, columns = np.ix_(*map(np.arange, bins.shape))
    np.add.at(result, (*rows, columns // how.block, bins), weights)
    return [result]
