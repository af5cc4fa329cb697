"""The graph's elementwise functions in kernel IR, on register types."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence

from lazyml.codegen.kernel_ir.builder import Builder, Value, subroutine
from lazyml.codegen.kernel_ir.operations import Builtin, Math
from lazyml.codegen.kernel_ir.types import register_dtype
from lazyml.codegen.math import (
    arithmetic,
    exponential,
    floats,
    formats,
    hyperbolic,
    integers,
    trigonometric,
)
from lazyml.codegen.math.conversions import cast, from_bits, to_bits
from lazyml.codegen.storage import normalise
from lazyml.ir import dtypes
from lazyml.ir.dtypes import DType, Format, Number

Implementation = Callable[..., Value]


def _extreme(a: Value, b: Value, op: Math) -> Value:
    builder = a.builder
    if a.dtype is dtypes.bool:
        return a | b if op is Math.MAX else a & b
    if not a.dtype.is_float:
        return builder.apply(op, a, b)
    return builder.select((a > b if op is Math.MAX else a < b) | builder.isnan(a), a, b)


@subroutine
def threefry(key0: Value, key1: Value, x0: Value, x1: Value) -> Value:
    keys = (key0, key1, key0 ^ key1 ^ 0x1BD11BDA)
    x0, x1 = x0 + key0, x1 + key1
    for block in range(1, 6):
        for rotation in (13, 15, 26, 6) if block % 2 else (17, 29, 16, 24):
            x0 = x0 + x1
            x1 = (x1 << rotation | x1 >> 32 - rotation) ^ x0
        x0, x1 = x0 + keys[block % 3], x1 + keys[(block + 1) % 3] + block
    return x0


def _by_kind(of_floats: Implementation, of_integers: Implementation) -> Implementation:
    return lambda *operands: (of_floats if operands[0].dtype.is_float else of_integers)(*operands)


def _rows(module: object, names: str) -> dict[str, Implementation]:
    return {name: getattr(module, name) for name in names.split()}


_FUNCTIONS: dict[str, Implementation] = {
    "negative": _by_kind(operator.neg, integers.negative),
    "abs": lambda x: x if x.dtype.kind == "uint" else floats.absolute(x),
    **{
        op.value: functools.partial(floats.to_whole, op)
        for op in (Math.FLOOR, Math.TRUNC, Math.RINT)
    },
    "ceil": lambda x: -floats.to_whole(Math.FLOOR, -x),
    **_rows(floats, "signbit copysign"),
    **_rows(arithmetic, "divide sqrt rsqrt hypot"),
    **_rows(exponential, "exp exp2 expm1 log log2 log10 log1p sigmoid rough_exp rough_sigmoid"),
    **_rows(hyperbolic, "sinh cosh tanh asinh acosh atanh erf erfc"),
    **_rows(trigonometric, "sin cos tan asin acos atan atan2"),
    **_rows(integers, "left_shift right_shift"),
    **{
        name: _by_kind(getattr(arithmetic, name), getattr(integers, name))
        for name in ("sign", "floor_divide", "remainder", "fmod")
    },
    "pow": _by_kind(exponential.power, integers.power),
    "add": lambda a, b: a | b if a.dtype is dtypes.bool else a + b,
    "multiply": lambda a, b: a & b if a.dtype is dtypes.bool else a * b,
    "subtract": lambda a, b: a - b,
    "maximum": lambda a, b: _extreme(a, b, Math.MAX),
    "minimum": lambda a, b: _extreme(a, b, Math.MIN),
    "equal": Value.equals,
    "not_equal": Value.differs,
    "less": lambda a, b: ~a & b if a.dtype is dtypes.bool else a < b,
    "less_equal": lambda a, b: ~a | b if a.dtype is dtypes.bool else a <= b,
    "invert": lambda x: ~x,
    "bitwise_and": lambda a, b: a & b,
    "bitwise_or": lambda a, b: a | b,
    "bitwise_xor": lambda a, b: a ^ b,
    "where": floats.select,
    "threefry": threefry,
}

#: Functions whose result needs no rounding or wrapping.
_EXACT = frozenset("where maximum minimum bitwise_and bitwise_or bitwise_xor copysign".split())


def constant(builder: Builder, number: Number, dtype: DType) -> Value:
    """The value of a CONSTANT node, in its register type."""
    register = register_dtype(dtype)
    if dtype.is_format:
        assert number == 0, "any other number is built as a pattern"
    number = float(dtype.dtype.type(number)) if register.is_float else int(number)
    if repr(number) in ("0", "0.0") and builder.capabilities.emulated:
        # Mesa 22 makes x * 0 zero even for NaN, `precise` or not. It cannot see that this is 0.
        return cast(builder.builtin(Builtin.WORKGROUP_Y) >> 31, dtypes.uint32, register)
    return builder.literal(number, register)


def combine(name: str, first: Value, second: Value) -> Value:
    """Combine two partial results of a reduction by the elementwise function `name`."""
    return _FUNCTIONS[name](first, second)


def apply_function(name: str, operands: Sequence[Value], source: DType, result: DType) -> Value:
    """Apply the graph's elementwise function `name` to operands of dtype `source`."""
    if name == "cast":
        convert = formats.cast if source.is_format or result.is_format else cast
        return convert(operands[0], source, result)
    if name == "bitcast":
        return from_bits(to_bits(operands[0], source), result)
    if isinstance(source, Format):
        return formats.apply_function(name, operands, source)
    if name == "nextafter":
        return _nextafter(operands[0], operands[1], source)
    value = _FUNCTIONS[name](*operands)
    return value if name in _EXACT else normalise(value, result)


def _nextafter(start: Value, target: Value, dtype: DType) -> Value:
    bits = arithmetic.next_bits(to_bits(start, dtype), to_bits(target, dtype), dtype.bits)
    unordered = floats.isnan(start) | floats.isnan(target)
    return floats.select(unordered, math.nan, from_bits(bits, dtype))
