"""The elementwise functions that NumPy lacks, or whose edge cases lazyml pins down."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from lazyml.codegen.math import coefficients
from lazyml.codegen.math.floats import Polynomial
from lazyml.ir.elementwise import FUNCTIONS
from lazyml.runtime.numpy.conversion import Array

THREEFRY_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))


def threefry(key0: Array, key1: Array, x0: Array, x1: Array) -> Array:
    keys = (key0, key1, key0 ^ key1 ^ np.uint32(0x1BD11BDA))
    x0, x1 = x0 + key0, x1 + key1
    for block in range(1, 6):
        for rotation in THREEFRY_ROTATIONS[1 - block % 2]:
            x0 = x0 + x1
            x1 = (x1 << np.uint32(rotation) | x1 >> np.uint32(32 - rotation)) ^ x0
        x0, x1 = x0 + keys[block % 3], x1 + keys[(block + 1) % 3] + np.uint32(block)
    return x0


def _power(base: Array, exponent: Array) -> Array:
    if base.dtype.kind != "i":
        return np.asarray(np.power(base, exponent))
    # NumPy raises for a negative exponent. A device cannot, so it gives the truncated quotient.
    result = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (base != 1) & (base != -1), 0, result)


def _polynomial(x: Array, table: Polynomial) -> Array:
    *lower, highest = table[8 * x.itemsize]
    result = np.full_like(x, highest)
    for coefficient in reversed(lower):
        result *= x
        result += x.dtype.type(coefficient)
    return result


def _erf_near_zero(x: Array) -> Array:
    return np.asarray(x + x * _polynomial(x * x, coefficients.ERF))


def _erfc_far(size: Array) -> Array:
    """In float64, for a size of at least a half."""
    size = np.minimum(size, 28, dtype=np.float64)
    short = size.astype(np.float32).astype(np.float64)  # so that its square is exact
    scaled = _polynomial((size - 2) / (size + 2), coefficients.ERFC) / (size + 2)
    return np.asarray(scaled * np.exp((short - size) * (short + size)) * np.exp(-short * short))


def _erf(x: Array) -> Array:
    size = np.abs(x)
    if x.dtype == np.float32:
        tail = np.exp2(_polynomial(np.minimum(size, np.float32(4)), coefficients.ERF_TAIL))
    else:
        tail = _erfc_far(size)
    return np.where(size >= 1, np.copysign(1 - tail, x), _erf_near_zero(x))


def _erfc(x: Array) -> Array:
    tail = _erfc_far(np.abs(x))
    return np.where(np.abs(x) >= 0.5, np.where(x < 0, 2 - tail, tail), 1 - _erf_near_zero(x))


_OWN: dict[str, Callable[..., Any]] = {
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": _erf,
    "erfc": _erfc,
    "pow": _power,
    "threefry": threefry,
    **{name: getattr(np, f"arc{name[1:]}") for name in ("asin", "acos", "atan", "atan2")},
    "rough_exp": np.exp,
    **dict.fromkeys(("sigmoid", "rough_sigmoid"), lambda x: 1 / (1 + np.exp(-x))),
    **{name: getattr(np, f"arc{name[1:]}") for name in ("asinh", "acosh", "atanh")},
}

#: All but cast, bitcast and check_index, which the interpreter handles.
IMPLEMENTATIONS = {name: getattr(np, name) for name in FUNCTIONS if hasattr(np, name)} | _OWN
