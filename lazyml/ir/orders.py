"""Keys: unsigned integers in the order of the values that they stand for, and with as many bits.

Both zeros have one key, and every NaN has the largest.
"""

from __future__ import annotations

from typing import NamedTuple

from lazyml.ir import build, dtypes
from lazyml.ir.build import apply
from lazyml.ir.dtypes import DType
from lazyml.ir.node import Node

_UNSIGNED = {x.itemsize: x for x in (dtypes.uint8, dtypes.uint16, dtypes.uint32, dtypes.uint64)}
_INFINITY = {
    dtypes.float16: 0x1F << 10,
    dtypes.bfloat16: 0xFF << 7,
    dtypes.float32: 0xFF << 23,
    dtypes.float64: 0x7FF << 52,
}


class Order(NamedTuple):
    """The `arg` of a SORT node."""

    descending: bool
    #: Whether the result has the values, and not their int32 positions.
    gives_values: bool


def _middle(dtype: DType) -> int:
    return 1 << 8 * dtype.itemsize - 1


def keys_of(x: Node) -> Node:
    """The keys, as uint32 or uint64."""
    middle, unsigned = _middle(x.dtype), _UNSIGNED[max(x.dtype.itemsize, 4)]
    if x.dtype.is_format:
        keys = keys_of(build.bitcast(x, x.dtype.storage))
        if not isinstance(x.dtype, dtypes.Posit):
            return keys
        # NaR has the least pattern, so the others can move down to leave it the largest key.
        return apply("where", apply("equal", x, x), apply("subtract", keys, 1), 2 * middle - 1)
    if x.dtype.kind in ("bool", "uint"):
        return build.cast(x, unsigned)
    bits = build.cast(build.bitcast(x, _UNSIGNED[x.dtype.itemsize]), unsigned)
    if x.dtype.kind == "int":
        return apply("bitwise_xor", bits, middle)
    # On the bits, since GPUs may compare subnormal numbers as zeros.
    size = apply("bitwise_and", bits, middle - 1)
    above, below = (apply(name, middle, size) for name in ("add", "subtract"))
    number = apply("where", apply("less", bits, middle), above, below)
    return apply("where", apply("less", _INFINITY[x.dtype], size), 2 * middle - 1, number)


def values_of(keys: Node, dtype: DType) -> tuple[Node, Node | None]:
    """The inverse of `keys_of`, except for formats; and where that is in doubt: at 0 and NaN."""
    middle, doubt = _middle(dtype), None
    if dtype.kind in ("bool", "uint"):
        return build.cast(keys, dtype), None
    bits = apply("bitwise_xor", keys, middle)
    if dtype.is_float:
        doubt = apply("bitwise_or", apply("equal", keys, middle), apply("equal", bits, middle - 1))
        bits = apply("where", apply("less", keys, middle), apply("subtract", 0, keys), bits)
    return build.bitcast(build.cast(bits, _UNSIGNED[dtype.itemsize]), dtype), doubt
