"""Fourier transforms (`lazyml/ir/fourier.py`), by NumPy's own."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from lazyml.ir.fourier import Fourier, FourierPass

Array = np.ndarray[Any, Any]


def _numbers(pairs: Array) -> Array:
    return np.ascontiguousarray(pairs).view(np.result_type(pairs, np.complex64))


def _parts(numbers: Array, like: Array) -> Array:
    """NumPy 1 transforms in double precision, and either may give any layout."""
    dtype = np.result_type(like, np.complex64) if np.iscomplexobj(numbers) else like.dtype
    return np.ascontiguousarray(numbers, dtype).view(like.dtype)


def _transform(function: Any, x: Array, length: int, axis: int, power: float) -> Any:
    norms = ("backward", "ortho", "forward")
    is_inverse = function in (np.fft.ifft, np.fft.irfft)
    return function(x, length, axis, norms[round(2 * (1 - power if is_inverse else power))])


def fourier(how: Fourier, x: Array) -> list[Array]:
    if how.power == 0 and how.length.bit_count() == 1 and x.dtype == np.float32:
        # Unless it scales, NumPy 2.4 works in doubles and takes three times as long.
        (scaled,) = fourier(replace(how, power=1), x)
        scaled *= how.length  # a power of two, so nothing is rounded
        return [scaled]
    options = how.length, how.axis, how.power
    if how.form == "from_real":
        result = _transform(np.fft.rfft, x, *options)
        result = result.conj() if how.inverse else result
    elif how.form == "to_real":
        half = _numbers(x) if how.inverse else _numbers(x).conj()
        result = _transform(np.fft.irfft, half, *options)
    else:
        result = _transform(np.fft.ifft if how.inverse else np.fft.fft, _numbers(x), *options)
    return [_parts(result, x)]


def fourier_pass(how: FourierPass, x: Array) -> list[Array]:
    numbers = np.moveaxis(_numbers(x), how.axis, -1)
    lines = numbers.reshape(*numbers.shape[:-1], how.radix, -1, how.done)
    turns = np.arange(how.radix)[:, None, None] * np.arange(how.done) / (how.done * how.radix)
    lines = lines * np.exp((2j if how.inverse else -2j) * np.pi * turns)
    lines = _transform(np.fft.ifft if how.inverse else np.fft.fft, lines, how.radix, -3, 0)
    merged = lines.swapaxes(-3, -2).reshape(numbers.shape)[..., : how.kept] * how.scale
    return [_parts(np.moveaxis(merged, -1, how.axis), x)[..., : how.parts]]
