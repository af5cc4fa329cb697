"""Functions of integers and of bits: divisors, counting and packing bits, and reinterpreting."""

from __future__ import annotations

import functools
import math
import operator
from typing import Literal

from lazyml.ir import dtypes
from lazyml.ir.dtypes import DType
from lazyml.ir.sizes import ceil_div
from lazyml.ops.complex_numbers import as_pairs, from_pairs
from lazyml.ops.conversion import TensorLike, as_tensor, bitcast, cast, copy
from lazyml.ops.creation import iota
from lazyml.ops.elementwise import abs, minimum, where
from lazyml.ops.joining import unstack
from lazyml.ops.movement import flatten, flip, moveaxis, pad_constant, reshape
from lazyml.ops.operands import alike, along, integers
from lazyml.tensor.tensor import Tensor

BitOrder = Literal["big", "little"]

_WORDS = {1: dtypes.uint8, 2: dtypes.uint16, 4: dtypes.uint32, 8: dtypes.uint64}


def _magnitudes(name: str, *values: TensorLike) -> tuple[DType, list[Tensor]]:
    """The common dtype of integers, and their magnitudes in the unsigned one, which holds all."""
    operands = alike(*values)
    dtype = operands[0].dtype
    if not dtype.is_integer:
        raise TypeError(f"{name} is not defined for {dtype}; convert with astype")
    return dtype, [cast(abs(x), _WORDS[dtype.itemsize]) for x in operands]


def _euclid(first: Tensor, second: Tensor) -> Tensor:
    # With the nearer remainder, the slowest case is Pell's numbers, which grow by 1 + sqrt(2).
    for _ in range(math.ceil((first.dtype.bits + 1.5) / math.log2(1 + math.sqrt(2)))):
        rest = first % second
        first, second = where(second == 0, first, second), minimum(rest, second - rest)
    return first


def gcd(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The greatest common divisor of the magnitudes of each pair of integers."""
    dtype, magnitudes = _magnitudes("gcd", x1, x2)
    return cast(_euclid(*magnitudes), dtype)


def lcm(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The least common multiple of the magnitudes of each pair of integers."""
    dtype, (first, second) = _magnitudes("lcm", x1, x2)
    return cast(first // _euclid(first, second) * second, dtype)


def bitwise_count(x: TensorLike, /) -> Tensor:
    """The number of ones in the magnitude of each integer, as uint8."""
    x = as_tensor(x)
    _, (x,) = _magnitudes("bitwise_count", cast(x, dtypes.uint8) if x.dtype is dtypes.bool else x)
    width = 1
    while width < x.dtype.bits:  # add neighbouring fields, of twice the width each time
        mask = int(x.dtype.highest) // ((1 << width) + 1)
        x, width = (x & mask) + (x >> width & mask), 2 * width
    return cast(x, dtypes.uint8)


def _fields(words: Tensor, width: int) -> Tensor:
    """Cut unsigned integers into fields of `width` bits along a new last axis, lowest first."""
    shifts = cast(iota((words.dtype.bits // width,), 0, words.device) * width, words.dtype)
    return cast(words[..., None] >> shifts & (1 << width) - 1, _WORDS[ceil_div(width, 8)])


def _words(fields: Tensor, width: int) -> Tensor:
    """The inverse of `_fields`."""
    wide = cast(fields, _WORDS[fields.shape[-1] * width // 8])
    shifted = (field << at * width for at, field in enumerate(unstack(wide, axis=-1)))
    return functools.reduce(operator.or_, shifted)


def _in_order(bits: Tensor, bitorder: str) -> Tensor:
    if bitorder not in ("big", "little"):
        raise ValueError(f"bitorder must be 'big' or 'little', not {bitorder!r}")
    return flip(bits, -1) if bitorder == "big" else bits


def _lengthened(x: Tensor, length: int) -> Tensor:
    return pad_constant(x, [(0, 0)] * (x.ndim - 1) + [(0, max(length - x.shape[-1], 0))], 0)


def packbits(a: TensorLike, /, axis: int | None = None, bitorder: BitOrder = "big") -> Tensor:
    """Pack every eight elements along `axis`, or of the flattened tensor, into a uint8.

    An element that is not zero sets its bit. The last byte is filled with zeros.

        >>> lm.packbits([1, 0, 1]).tolist()
        [160]
    """
    x, axis = along(integers("packbits", a), axis)
    count = ceil_div(x.shape[axis], 8)
    bits = _lengthened(moveaxis(cast(x, dtypes.bool), axis, -1), 8 * count)
    packed = _words(_in_order(reshape(bits, (*bits.shape[:-1], count, 8)), bitorder), 1)
    return moveaxis(packed, -1, axis)


def unpackbits(
    a: TensorLike, /, axis: int | None = None, count: int | None = None, bitorder: BitOrder = "big"
) -> Tensor:
    """The bits of uint8 elements, as zeros and ones along `axis` or in one vector.

    `count` says how many to give, or if it is negative, how many to drop from the end.
    """
    x, axis = along(a, axis)
    if x.dtype is not dtypes.uint8:
        raise TypeError(f"unpackbits needs uint8, not {x.dtype}")
    bits = flatten(_in_order(_fields(moveaxis(x, axis, -1), 1), bitorder), -2)
    if count is not None:
        if -count > bits.shape[-1]:
            raise ValueError(f"cannot drop {-count} of {bits.shape[-1]} bits")
        bits = _lengthened(bits, count)[..., :count]
    return copy(moveaxis(bits, -1, axis))


def reinterpreted(x: Tensor, dtype: DType) -> Tensor:
    """The bytes along the last axis, lowest first, read as `dtype`. They must fill its elements."""
    x = x._snapshot()
    shape = (*x.shape[:-1], x.shape[-1] * x.itemsize // dtype.itemsize) if x.ndim else ()
    x = flatten(as_pairs(x), max(x.ndim - 1, 0)) if x.dtype.is_complex else reshape(x, x.shape or 1)
    words = (cast if x.dtype is dtypes.bool else bitcast)(x, _WORDS[x.itemsize])
    have, want = words.dtype.bits, dtype.real.bits
    if have > want:
        words = flatten(_fields(words, want), -2)
    elif have < want:
        groups = (words.shape[-1] * have // want, want // have)
        words = _words(reshape(words, (*words.shape[:-1], *groups)), have)
    values = words != 0 if dtype is dtypes.bool else bitcast(words, dtype.real)
    if dtype.is_complex:
        return from_pairs(reshape(values, (*shape, 2)))
    return copy(reshape(values, shape))
