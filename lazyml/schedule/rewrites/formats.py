"""Moves sums and products over posits and fixed point into wide accumulators, which round once.

Fixed point adds exactly, in integers. Posits add in float64. After this pass, formats meet only
elementwise functions and operations that move elements.
"""

from __future__ import annotations

from collections.abc import Sequence

from lazyml.ir import build, dtypes
from lazyml.ir.build import apply
from lazyml.ir.capabilities import Capabilities
from lazyml.ir.dtypes import DType, Fixed, Format, Posit
from lazyml.ir.node import Node, Op

_PRODUCTS = frozenset(
    {Op.MATMUL, Op.GROUPED_MATMUL, Op.GROUPED_MATMUL_GRAD}
    | {Op.CONV, Op.CONV_INPUT_GRAD, Op.CONV_WEIGHT_GRAD}
)


def _combination(node: Node) -> str | None:
    """How a node combines elements, if it does."""
    if node.op in _PRODUCTS:
        return "add"
    if node.op in (Op.REDUCE, Op.SCAN, Op.SCATTER) and node.arg.combine not in ("set", "store"):
        return str(node.arg.combine)
    return None


def wide_dtype(node: Node, capabilities: Capabilities) -> DType | None:
    """The dtype that a posit or fixed-point node accumulates in, or None if it combines nothing.

    Raises TypeError if the device lacks that dtype.
    """
    combine, format = _combination(node), node.dtype
    if combine is None:
        return None
    if combine in ("maximum", "minimum"):
        return format.storage
    if isinstance(format, Fixed) and combine == "add":
        wide = dtypes.int64
    elif dtypes.float64 in capabilities.dtypes:
        wide = dtypes.float64
    else:
        wide = dtypes.accumulator(format)
    if wide not in capabilities.dtypes:
        raise TypeError(
            f"{node.label} of {format} accumulates in {wide}, which this device lacks. "
            "Use a narrower format, or another device such as 'cpu'."
        )
    return wide


def accumulate_wide(node: Node, capabilities: Capabilities) -> Node:
    format = node.dtype
    if not isinstance(format, Format) or (wide := wide_dtype(node, capabilities)) is None:
        return node
    values = node.inputs[:2]
    if wide is format.storage:
        return _extreme(node, values)
    if isinstance(format, Fixed) and wide is dtypes.int64:
        counts = [build.cast(build.bitcast(value, format.storage), wide) for value in values]
        if node.op not in _PRODUCTS:
            return _saturate(_on(node, *counts), format)
        return _saturate(_round_off(_products(node, *counts), format.fraction_bits), format)
    total = _on(node, *(build.cast(value, wide) for value in values))
    if _combination(node) == "multiply":  # an overflow stops at the end of the range
        for name, end in (("minimum", format.highest), ("maximum", format.lowest)):
            total = build.elementwise(name, total, build.constant(end, wide))
    return build.cast(total, format)


def _extreme(node: Node, values: Sequence[Node]) -> Node:
    """A maximum or minimum, taken over bit patterns, which are ordered as their values are.

    A posit's NaR (not a real) is the lowest pattern, so only a minimum propagates it. A maximum of
    posits is therefore the negated minimum of their negations.
    """
    format = node.dtype
    if isinstance(format, Posit) and node.arg.combine == "maximum":
        least = Node(node.op, node.inputs, node.shape, format, node.arg._replace(combine="minimum"))
        negated = [build.elementwise("negative", value) for value in values]
        return build.elementwise("negative", _extreme(least, negated))
    return build.bitcast(
        _on(node, *(build.bitcast(value, format.storage) for value in values)), format
    )


def _on(node: Node, *values: Node) -> Node:
    """`node` with its first inputs replaced by `values`, and with their dtype."""
    inputs = (*values, *node.inputs[len(values) :])
    return Node(node.op, inputs, node.shape, values[0].dtype, node.arg)


def _clamp(x: Node, bits: int) -> Node:
    return apply("maximum", apply("minimum", x, (1 << bits - 1) - 1), -(1 << bits - 1))


def _saturate(count: Node, format: Fixed) -> Node:
    return build.bitcast(build.cast(_clamp(count, format.nbits), format.storage), format)


def _split(x: Node, bits: int) -> tuple[Node, Node]:
    return apply("right_shift", x, bits), apply("bitwise_and", x, (1 << bits) - 1)


def _round_off(x: Node, bits: int) -> Node:
    """`x / 2**bits`, rounded to the nearest integer, with ties to even."""
    if not bits:
        return x
    quotient, rest = _split(x, bits)
    upwards = apply("less", 1 << bits - 1, apply("add", rest, apply("bitwise_and", quotient, 1)))
    return apply("add", quotient, build.cast(upwards, dtypes.int64))


def _products(node: Node, *operands: Node) -> Node:
    """The exact sums of products. One that overflows int64 gives a number near that limit."""
    assert isinstance(node.dtype, Fixed)
    left, right = operands
    terms = left.shape[-1] if node.op is Op.MATMUL else min(left.size, right.size)
    if terms << 2 * (node.dtype.nbits - 1) < 1 << 63:
        return _on(node, left, right)
    (left_high, left_low), (right_high, right_low) = _split(left, 16), _split(right, 16)
    carry, lowest = _split(_on(node, left_low, right_low), 16)
    crossed = apply("add", _on(node, left_high, right_low), _on(node, left_low, right_high))
    carry, middle = _split(apply("add", crossed, carry), 16)
    total = _clamp(apply("add", _on(node, left_high, right_high), carry), 32)
    for digit in (middle, lowest):
        total = apply("add", apply("multiply", total, 1 << 16), digit)
    return total
