"""Fourier transforms and mel filters. ONNX keeps a complex number's parts along the last axis."""

from __future__ import annotations

import numpy as np

from lazyml.onnx.graph import dtype_of
from lazyml.onnx.operators.table import Static, integer, operator
from lazyml.tensor.realize import Array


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
    ends = (np.log1p(float(hertz.item()) / 700) for hertz in (lowest, highest))
    hertz = 700 * np.expm1(np.linspace(*ends, count, endpoint=False))
    corners = (integer(length) + 1) * hertz // integer(sample_rate)
    if not 0 <= corners[0] <= corners[-1] <= len(bins):
        raise ValueError(f"{lowest} to {highest} Hz is no band at a sample rate of {sample_rate}")
    peaks = corners[1:-1]
    widths = np.where(bins < peaks, peaks - corners[:-2], corners[2:] - peaks)
    heights = 1 - np.abs(bins - peaks) / np.maximum(widths, 1)
    return np.asarray(heights.clip(0), dtype_of(output_datatype).dtype)
