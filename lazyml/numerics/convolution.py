"""Convolving two vectors: by sums over sliding windows, or by FFT where that is far less work."""

from __future__ import annotations

import math
from typing import Literal

from lazyml import fft, ops
from lazyml.ir import dtypes
from lazyml.ir.sizes import power_of_two_above
from lazyml.ops.conversion import TensorLike, as_tensors, cast
from lazyml.ops.operands import alike
from lazyml.tensor.tensor import Tensor

Mode = Literal["full", "same", "valid"]

#: The FFT takes over where the direct sums need more products than this, in all and for each
#: element of the inputs. Below that they are quick, and their small results are more accurate.
_MANY_PRODUCTS, _PRODUCTS_PER_ELEMENT = 1 << 26, 256


def _vectors(a: TensorLike, v: TensorLike) -> list[Tensor]:
    vectors = [ops.atleast_1d(x) for x in alike(*as_tensors(a, v))]
    if any(x.ndim != 1 or not x.size for x in vectors):
        shapes = " and ".join(str(x.shape) for x in vectors)
        raise ValueError(f"the operands must be vectors that are not empty, and have {shapes}")
    return vectors


def _spoilt(x: Tensor, reach: int, wanted: range) -> Tensor:
    """Which sums of a convolution with `reach` elements include one of `x` that is not finite."""
    seen = ops.cumulative_sum(~ops.isfinite(x), dtype=dtypes.int32, include_initial=True)
    ends = ops.arange(wanted.start + 1, wanted.stop + 1, dtype=dtypes.int32, device=x.device)
    return seen[ends.clip(0, x.size)] > seen[(ends - reach).clip(0, x.size)]


def _by_fft(signal: Tensor, taps: Tensor, wanted: range) -> Tensor:
    length = power_of_two_above(signal.size + taps.size - 1)
    forward, back = (fft.fft, fft.ifft) if taps.dtype.is_complex else (fft.rfft, fft.irfft)
    wide = dtypes.accumulator(taps.dtype)
    # A value that is not finite would spread to every sum, and must spoil only its own.
    first, second = (
        forward(cast(ops.where(ops.isfinite(x), x, 0), wide), length) for x in (signal, taps)
    )
    sums = back(first * second, length)[wanted.start : wanted.stop]
    spoilt = _spoilt(signal, taps.size, wanted) | _spoilt(taps, signal.size, wanted)
    return cast(ops.where(spoilt, math.nan, sums), taps.dtype)


def _directly(signal: Tensor, taps: Tensor, wanted: range) -> Tensor:
    margins = (taps.size - 1 - wanted.start, wanted.stop - signal.size)
    windows, inside = (
        ops.sliding_window_view(ops.pad(x, margins), taps.size)
        for x in (signal, ops.ones_like(signal, dtypes.bool))
    )
    # The padding must not meet an infinite tap.
    return ops.vecdot(ops.conj(windows), ops.where(inside, ops.flip(taps), False))


def _convolved(first: Tensor, second: Tensor, mode: str, leans_late: bool) -> Tensor:
    signal, taps = (second, first) if first.size < second.size else (first, second)
    middle = (taps.size - (not leans_late)) // 2
    runs = {
        "full": range(signal.size + taps.size - 1),
        "same": range(middle, middle + signal.size),
        "valid": range(taps.size - 1, signal.size),
    }
    if mode not in runs:
        raise ValueError(f"mode must be 'full', 'same' or 'valid', not {mode!r}")
    products = len(runs[mode]) * taps.size
    is_long = products > max(_MANY_PRODUCTS, _PRODUCTS_PER_ELEMENT * signal.size)
    return (_by_fft if is_long and taps.dtype.is_inexact else _directly)(signal, taps, runs[mode])


def convolve(a: TensorLike, v: TensorLike, mode: Mode = "full") -> Tensor:
    """The convolution of two vectors: element `n` is the sum of `a[k] * v[n - k]`.

    "full" gives every sum, "same" the middle ones, as many as the longer vector has elements, and
    "valid" those where the shorter lies wholly inside the longer.

    Floats that need over 2**26 products, and over 256 for each element, go through the FFT. Its
    rounding errors are relative to the largest sums, and it gives NaN for an infinite sum.

        >>> lm.convolve([1, 2, 3], [1, 1]).tolist()
        [1, 3, 5, 3]
    """
    first, second = _vectors(a, v)
    return _convolved(first, second, mode, leans_late=False)


def correlate(a: TensorLike, v: TensorLike, mode: Mode = "valid") -> Tensor:
    """The cross-correlation of two vectors: the sums of `a[n + k] * conj(v[n])` for each lag `k`.

    The modes and the method are those of `convolve`.
    """
    first, second = _vectors(a, v)
    return _convolved(first, ops.conj(ops.flip(second)), mode, first.size < second.size)
