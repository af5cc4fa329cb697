"""Questions about dtypes: their kinds, their ranges and how they combine."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from lazyml.ir import dtypes
from lazyml.ir.dtypes import DType, DTypeLike, as_dtype
from lazyml.tensor.tensor import Tensor

_KINDS = {
    "bool": ("bool",),
    "signed integer": ("int",),
    "unsigned integer": ("uint",),
    "integral": ("int", "uint"),
    "real floating": ("float",),
    "complex floating": ("complex",),
    "numeric": ("int", "uint", "float", "complex"),
}

KindLike = DType | str | tuple[DType | str, ...]


@dataclass(frozen=True)
class FloatInfo:
    """The limits of a floating-point dtype, as `finfo` returns them."""

    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType

    @property
    def tiny(self) -> float:
        """NumPy's other name for `smallest_normal`."""
        return self.smallest_normal


@dataclass(frozen=True)
class IntegerInfo:
    """The limits of an integer dtype, as `iinfo` returns them."""

    bits: int
    max: int
    min: int
    dtype: DType


def _dtype_of(value: Tensor | DTypeLike) -> DType:
    return as_dtype(value.dtype if isinstance(value, Tensor | np.ndarray | np.generic) else value)


def finfo(type: Tensor | DTypeLike, /) -> FloatInfo:
    """The limits of a floating-point dtype, or of a tensor's.

    The result has `bits`, `max`, `min`, `smallest_normal`, and `eps`, the gap from 1 to the next
    number. Those of a complex dtype are the limits of its parts.
    """
    dtype = _dtype_of(type).real
    if not dtype.is_float:
        raise ValueError(f"finfo describes floating-point dtypes, not {dtype}")
    if isinstance(dtype, dtypes.Format):
        ends = dtype.highest, dtype.lowest, dtype.smallest
        return FloatInfo(dtype.nbits, dtype.epsilon, *ends, dtype)
    info = dtype.finfo
    eps, highest, smallest = map(float, (info.eps, info.max, info.smallest_normal))
    return FloatInfo(dtype.bits, eps, highest, -highest, smallest, dtype)


def iinfo(type: Tensor | DTypeLike, /) -> IntegerInfo:
    """The limits of an integer dtype, or of a tensor's: its `bits`, `max` and `min`."""
    dtype = _dtype_of(type)
    if not dtype.is_integer:
        raise ValueError(f"iinfo describes integer dtypes, not {dtype}")
    return IntegerInfo(dtype.bits, int(dtype.highest), int(dtype.lowest), dtype)


def isdtype(dtype: DTypeLike, kind: KindLike) -> bool:
    """Whether `dtype` matches `kind`: a dtype, the name of a kind, or any of a tuple of those.

    The kinds are "bool", "signed integer", "unsigned integer", "integral", "real floating",
    "complex floating" and "numeric".
    """
    if isinstance(kind, tuple):
        return any(isdtype(dtype, one) for one in kind)
    if not isinstance(kind, str):
        return as_dtype(dtype) is as_dtype(kind)
    if kind not in _KINDS:
        raise ValueError(f"{kind!r} is no kind of dtype; the kinds are {', '.join(_KINDS)}")
    return as_dtype(dtype).kind in _KINDS[kind]


def result_type(*arrays_and_dtypes: Tensor | DTypeLike | complex) -> DType:
    """The dtype in which these tensors, dtypes and Python numbers would be added.

    A number only counts if it is of a higher kind, as a float is beside integers.
    """
    values: list[Any] = list(arrays_and_dtypes)
    if not all(isinstance(value, int | float | complex | np.generic) for value in values):
        values = [value.item() if isinstance(value, np.generic) else value for value in values]
    scalars = [value for value in values if type(value) in (bool, int, float, complex)]
    typed = [value for value in values if type(value) not in (bool, int, float, complex)]
    if not typed:
        raise ValueError("result_type needs at least one tensor or dtype")
    # Floats go first, so that the answer does not depend on the order of the arguments.
    result, *others = sorted(map(_dtype_of, typed), key=lambda dtype: not dtype.is_inexact)
    for dtype in others:
        result = dtypes.promote(result, dtype)
    for scalar in scalars:
        result = dtypes.promote_weak(result, scalar)
    return result


def can_cast(from_: Tensor | DTypeLike, to: DTypeLike, /) -> bool:
    """Whether combining the dtypes `from_` and `to` gives `to`. `from_` may be a tensor.

    Unlike in NumPy, that is so from any integer to float32.
    """
    source, target = _dtype_of(from_), as_dtype(to)
    try:
        return dtypes.promote(source, target) is target
    except TypeError:  # uint64 with a signed integer
        return False
