"""Discrete Fourier transforms of any length, with NumPy's names, arguments and errors.

Results are in double precision if the argument is, and otherwise in single precision.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Literal

import numpy as np

from lazyml.autograd.composite import composite
from lazyml.ir import dtypes
from lazyml.ir.dtypes import DTypeLike, as_dtype
from lazyml.ir.fourier import Form, Fourier
from lazyml.ops.arguments import Axes, as_axis, axis_numbers
from lazyml.ops.complex_numbers import as_pairs, from_pairs
from lazyml.ops.conversion import TensorLike, as_tensor, asarray, cast, copy
from lazyml.ops.fourier import fourier
from lazyml.ops.tiling import roll
from lazyml.runtime.registry import DeviceLike
from lazyml.tensor.aliasing import reshaped
from lazyml.tensor.tensor import Tensor

__all__ = [
    "fft",
    "fft2",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifft2",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfft2",
    "irfftn",
    "rfft",
    "rfft2",
    "rfftfreq",
    "rfftn",
]

Norm = Literal["backward", "ortho", "forward"] | None
Integers = Sequence[int] | None

#: The power of the length by which a forward transform is divided. Its inverse takes the rest.
_POWERS = {None: 0.0, "backward": 0.0, "ortho": 0.5, "forward": 1.0}


def fft(x: TensorLike, /, n: int | None = None, axis: int = -1, norm: Norm = None) -> Tensor:
    """The transform along `axis`: result `k` is the sum of `x[j] * exp(-2πi jk / n)`.

    The axis is first cut, or padded with zeros, to the length `n`. `norm` names the direction that
    divides by `n`: "backward" (the default) or "forward". With "ortho", both divide by its root.

        >>> abs(lm.fft.fft(lm.asarray([1.0, 0.0, -1.0, 0.0]))).tolist()
        [0.0, 2.0, 0.0, 2.0]
    """
    return _along(x, n, axis, _power(norm), "complex", inverse=False)


def ifft(x: TensorLike, /, n: int | None = None, axis: int = -1, norm: Norm = None) -> Tensor:
    """The inverse of `fft`."""
    return _along(x, n, axis, 1 - _power(norm), "complex", inverse=True)


def rfft(x: TensorLike, /, n: int | None = None, axis: int = -1, norm: Norm = None) -> Tensor:
    """The first `n // 2 + 1` results of `fft` for real `x`. The others are their conjugates."""
    return _along(x, n, axis, _power(norm), "from_real", inverse=False)


def irfft(x: TensorLike, /, n: int | None = None, axis: int = -1, norm: Norm = None) -> Tensor:
    """The inverse of `rfft`: `n` real numbers. By default `n` is even, so give it if it may be odd.

    >>> lm.fft.irfft(lm.fft.rfft(lm.asarray([1.0, 2.0, 3.0, 4.0]))).tolist()
    [1.0, 2.0, 3.0, 4.0]
    """
    return _along(x, n, axis, 1 - _power(norm), "to_real", inverse=True)


def hfft(x: TensorLike, /, n: int | None = None, axis: int = -1, norm: Norm = None) -> Tensor:
    """The real spectrum, of length `n`, of the Hermitian signal whose first half is `x`."""
    return _along(x, n, axis, _power(norm), "to_real", inverse=False)


def ihfft(x: TensorLike, /, n: int | None = None, axis: int = -1, norm: Norm = None) -> Tensor:
    """The inverse of `hfft`."""
    return _along(x, n, axis, 1 - _power(norm), "from_real", inverse=True)


def fftn(x: TensorLike, /, s: Integers = None, axes: Integers = None, norm: Norm = None) -> Tensor:
    """`fft` along each of `axes`, with the lengths `s`, in which -1 keeps an axis whole.

    By default the axes are the last `len(s)`, or all.
    """
    return _over(x, s, axes, _power(norm), "complex", inverse=False)


def ifftn(x: TensorLike, /, s: Integers = None, axes: Integers = None, norm: Norm = None) -> Tensor:
    """The inverse of `fftn`."""
    return _over(x, s, axes, 1 - _power(norm), "complex", inverse=True)


def rfftn(x: TensorLike, /, s: Integers = None, axes: Integers = None, norm: Norm = None) -> Tensor:
    """`fftn` of real `x`, with only the first half along the last of `axes`, as from `rfft`."""
    return _over(x, s, axes, _power(norm), "from_real", inverse=False)


def irfftn(
    x: TensorLike, /, s: Integers = None, axes: Integers = None, norm: Norm = None
) -> Tensor:
    """The inverse of `rfftn`. `s` has the lengths of the result."""
    return _over(x, s, axes, 1 - _power(norm), "to_real", inverse=True)


def fft2(
    x: TensorLike, /, s: Integers = None, axes: Integers = (-2, -1), norm: Norm = None
) -> Tensor:
    """`fftn`, by default over the last two axes."""
    return fftn(x, s, axes, norm)


def ifft2(
    x: TensorLike, /, s: Integers = None, axes: Integers = (-2, -1), norm: Norm = None
) -> Tensor:
    """`ifftn`, by default over the last two axes."""
    return ifftn(x, s, axes, norm)


def rfft2(
    x: TensorLike, /, s: Integers = None, axes: Integers = (-2, -1), norm: Norm = None
) -> Tensor:
    """`rfftn`, by default over the last two axes."""
    return rfftn(x, s, axes, norm)


def irfft2(
    x: TensorLike, /, s: Integers = None, axes: Integers = (-2, -1), norm: Norm = None
) -> Tensor:
    """`irfftn`, by default over the last two axes."""
    return irfftn(x, s, axes, norm)


def fftfreq(
    n: int, d: float = 1.0, device: DeviceLike | None = None, *, dtype: DTypeLike | None = None
) -> Tensor:
    """The frequency of each result of `fft` for `n` samples that are `d` apart, in float32.

    >>> lm.fft.fftfreq(4, 0.125).tolist()
    [0.0, 2.0, -4.0, -2.0]
    """
    return _frequencies(np.fft.fftfreq(n, float(d)), dtype, device)


def rfftfreq(
    n: int, d: float = 1.0, device: DeviceLike | None = None, *, dtype: DTypeLike | None = None
) -> Tensor:
    """The frequency of each result of `rfft` for `n` samples that are `d` apart, in float32."""
    return _frequencies(np.fft.rfftfreq(n, float(d)), dtype, device)


def fftshift(x: TensorLike, /, axes: Axes = None) -> Tensor:
    """Roll the frequency 0 to the middle of `axes`, by default of all."""
    return _rolled_halfway(as_tensor(x), axes, 1)


def ifftshift(x: TensorLike, /, axes: Axes = None) -> Tensor:
    """The inverse of `fftshift`. They differ for odd lengths."""
    return _rolled_halfway(as_tensor(x), axes, -1)


def _frequencies(values: TensorLike, dtype: DTypeLike | None, device: DeviceLike | None) -> Tensor:
    dtype = dtypes.float32 if dtype is None else as_dtype(dtype)
    if not dtype.is_float:
        raise ValueError(f"frequencies need a real floating-point dtype, not {dtype}")
    return asarray(values, dtype, device=device)


def _rolled_halfway(x: Tensor, axes: Axes, direction: int) -> Tensor:
    numbers = range(x.ndim) if axes is None else axis_numbers(axes)
    return roll(x, [x.shape[as_axis(at, x.ndim)] // 2 * direction for at in numbers], numbers)


def _power(norm: Norm) -> float:
    if norm not in _POWERS:
        raise ValueError(f'norm must be "backward", "ortho" or "forward", not {norm!r}')
    return _POWERS[norm]


def _along(
    x: TensorLike, n: int | None, axis: int, power: float, form: Form, inverse: bool
) -> Tensor:
    x = as_tensor(x)
    return _transform(x, (_step(x, n, axis, inverse, power, form),))


def _over(
    x: TensorLike, s: Integers, axes: Integers, power: float, form: Form, inverse: bool
) -> Tensor:
    x = as_tensor(x)
    axes = range(-(x.ndim if s is None else len(s)), 0) if axes is None else axes
    lengths = [None] * len(axes) if s is None else s
    if len(lengths) != len(axes):
        raise ValueError(f"s has {len(lengths)} lengths, but there are {len(axes)} axes")
    if not len(axes):
        if form != "complex":
            raise IndexError("a transform from or to real numbers needs at least one axis")
        return copy(x)
    steps = []
    for number, (n, axis) in enumerate(zip(lengths, axes, strict=True), 1):
        length = x.shape[as_axis(axis, x.ndim)] if n == -1 else n
        steps.append(
            _step(x, length, axis, inverse, power, form if number == len(axes) else "complex")
        )
    return _transform(x, tuple(steps if form == "to_real" else reversed(steps)))


def _step(x: Tensor, n: int | None, axis: int, inverse: bool, power: float, form: Form) -> Fourier:
    axis = as_axis(axis, x.ndim)
    if form == "from_real" and x.dtype.is_complex:
        raise TypeError(f"this transform takes real numbers, not {x.dtype}; use fft, or x.real")
    whole = 2 * (x.shape[axis] - 1) if form == "to_real" else x.shape[axis]
    length = whole if n is None else operator.index(n)
    if length < 1:
        raise ValueError(f"a Fourier transform needs a length of at least 1, not {length}")
    return Fourier(axis - x.ndim - 1, length, inverse, power, form)


@composite
def _transform(x: Tensor, steps: tuple[Fourier, ...]) -> Tensor:
    is_double = x.dtype in (dtypes.float64, dtypes.complex128)
    real = dtypes.float64 if is_double else dtypes.float32
    if steps[0].form == "from_real":
        x = reshaped(cast(x, real), (*x.shape, 1))
    else:
        x = as_pairs(cast(x, real.complex))
    for step in steps:
        x = fourier(x, step)
    return reshaped(x, x.shape[:-1]) if steps[-1].form == "to_real" else from_pairs(x)
