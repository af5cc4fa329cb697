"""Windows that slide over a tensor, and the tapers that signal processing applies to them.

A taper is worked out on the host in float64, and rounded once, as `linspace` is.
"""
# ruff: noqa: N803

from __future__ import annotations

import numpy as np

from lazyml.ir import dtypes, views
from lazyml.ir.dtypes import DTypeLike
from lazyml.ir.views import Window
from lazyml.ops.arguments import Axes, ShapeLike, as_axis, as_shape, axis_numbers
from lazyml.ops.conversion import TensorLike, as_tensor, asarray
from lazyml.ops.movement import broadcast_to
from lazyml.runtime.registry import DeviceLike
from lazyml.tensor.aliasing import alias_of
from lazyml.tensor.realize import Array
from lazyml.tensor.tensor import Tensor


def sliding_window_view(x: TensorLike, window_shape: ShapeLike, axis: Axes = None) -> Tensor:
    """A read-only view of every window of `window_shape`, over some axes and by default all.

    Those axes then count the windows' positions, and new last axes run within a window. Nothing is
    copied, so a reduction over the windows is one kernel.

        >>> lm.sliding_window_view(lm.arange(4), 3).tolist()
        [[0, 1, 2], [1, 2, 3]]
    """
    x, sizes = as_tensor(x), as_shape(window_shape)
    axes = range(x.ndim) if axis is None else [as_axis(at, x.ndim) for at in axis_numbers(axis)]
    if len(axes) != len(sizes):
        raise ValueError(f"a window of shape {sizes} does not fit {len(axes)} axes")
    result = broadcast_to(x, x.shape)  # which is what makes it read-only
    for at, size in zip(axes, sizes, strict=True):
        if size > result.shape[at]:
            raise ValueError(f"a window of shape {sizes} does not fit in shape {x.shape}")
        result = alias_of(result, views.window(result.shape, (Window(at, size),)))
    return result


def _taper(values: Array, dtype: DTypeLike | None, device: DeviceLike | None) -> Tensor:
    return asarray(values, dtypes.float32 if dtype is None else dtype, device=device)


def bartlett(M: int, dtype: DTypeLike | None = None, *, device: DeviceLike | None = None) -> Tensor:
    """The triangular window of `M` points, float32 by default."""
    return _taper(np.bartlett(M), dtype, device)


def blackman(M: int, dtype: DTypeLike | None = None, *, device: DeviceLike | None = None) -> Tensor:
    """The symmetric Blackman window of `M` points, float32 by default."""
    return _taper(np.blackman(M), dtype, device)


def hamming(M: int, dtype: DTypeLike | None = None, *, device: DeviceLike | None = None) -> Tensor:
    """The symmetric Hamming window of `M` points, float32 by default."""
    return _taper(np.hamming(M), dtype, device)


def hanning(M: int, dtype: DTypeLike | None = None, *, device: DeviceLike | None = None) -> Tensor:
    """The symmetric Hann window of `M` points, float32 by default."""
    return _taper(np.hanning(M), dtype, device)


def kaiser(
    M: int, beta: float, dtype: DTypeLike | None = None, *, device: DeviceLike | None = None
) -> Tensor:
    """The Kaiser window of `M` points, float32 by default. A larger `beta` makes it narrower."""
    return _taper(np.kaiser(M, float(beta)), dtype, device)
