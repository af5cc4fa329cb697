"""Fourier transforms and mel filters. ONNX keeps a complex number's parts along the last axis."""

from __future__ import annotations

import numpy as np

from lazyml import fft
from lazyml.ir.views import Window
from lazyml.nn.functional.operands import widened
from lazyml.onnx.graph import Node, dtype_of
from lazyml.onnx.operators.table import Static, integer, operator
from lazyml.ops.arguments import as_axis
from lazyml.ops.complex_numbers import as_pairs, from_pairs
from lazyml.ops.conversion import cast
from lazyml.ops.movement import sliding_windows
from lazyml.tensor.realize import Array
from lazyml.tensor.tensor import Tensor


def _numbers(x: Tensor) -> Tensor:
    if x.ndim < 2 or x.shape[-1] not in (1, 2):
        raise ValueError(f"a signal's last axis holds 1 or 2 parts, and its shape is {x.shape}")
    wide, _ = widened(x)
    return wide[..., 0] if x.shape[-1] == 1 else from_pairs(wide)


def _forward(signal: Tensor, length: int | None, axis: int, onesided: int) -> Tensor:
    if onesided and signal.dtype.is_complex:
        raise ValueError("only a real signal has a one-sided spectrum")
    return as_pairs((fft.rfft if onesided else fft.fft)(signal, length, axis))


@operator("DFT")
def transform(
    x: Tensor,
    length: Static = None,
    axis: Static = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    node: Node,
) -> Tensor:
    default = 1 if node.version < 20 else -2
    along = as_axis(default if axis is None else integer(axis), x.ndim)
    signal, count = _numbers(x), None if length is None else integer(length)
    if not inverse:
        result = _forward(signal, count, along, onesided)
    elif onesided:
        result = fft.irfft(signal, count, along)[..., None]
    else:
        result = as_pairs(fft.ifft(signal, count, along))
    return cast(result, x.dtype)


@operator("STFT")
def transform_frames(
    x: Tensor,
    step: Static,
    window: Tensor | None = None,
    length: Static = None,
    *,
    onesided: int = 1,
) -> Tensor:
    signal = _numbers(x[..., None] if x.ndim == 2 else x)  # as PyTorch exports a real one
    size = signal.shape[1] if window is None else len(window)
    size = size if length is None else integer(length)
    if window is not None and window.shape != (size,):
        raise ValueError(f"a window of shape {window.shape} does not fit frames of {size}")
    frames = sliding_windows(signal, [Window(axis=1, size=size, stride=integer(step), dilation=1)])
    return cast(
        _forward(frames if window is None else frames * window, None, -1, onesided), x.dtype
    )


@operator("MelWeightMatrix")
def mel_filters(
    bands: Static,
    length: Static,
    sample_rate: Static,
    lowest: Static,
    highest: Static,
    *,
    output_datatype: int = 1,
) -> Array:
    """Triangles whose corners are spaced evenly in mels, and rounded down to whole bins."""
    count, bins = integer(bands) + 2, np.arange(integer(length) // 2 + 1)[:, None]
    # Mels are a multiple of this logarithm.
    low, high = (np.log1p(float(hertz.item()) / 700) for hertz in (lowest, highest))
    hertz = 700 * np.expm1(np.linspace(low, high, count, endpoint=False))
    corners = (integer(length) + 1) * hertz // integer(sample_rate)
    if not 0 <= corners[0] <= corners[-1] <= len(bins):
        raise ValueError(f"{lowest} to {highest} Hz is no band at a sample rate of {sample_rate}")
    peaks = corners[1:-1]
    widths = np.where(bins < peaks, peaks - corners[:-2], corners[2:] - peaks)
    heights = 1 - np.abs(bins - peaks) / np.maximum(widths, 1)
    return np.asarray(heights.clip(0), dtype_of(output_datatype).dtype)
