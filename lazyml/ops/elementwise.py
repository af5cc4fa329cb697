"""Functions that work element by element, with broadcasting and promotion.

Those that pass their operand through `in_full` work in float32 under autocast.
"""

from __future__ import annotations

import builtins
import math
import operator
from typing import Any, overload

from lazyml.ir import dtypes
from lazyml.ir.dtypes import Format
from lazyml.ir.elementwise import FUNCTIONS
from lazyml.ir.node import Op
from lazyml.ops import formats
from lazyml.ops.arguments import broadcast_shapes
from lazyml.ops.autocasting import in_full
from lazyml.ops.conversion import (
    TensorLike,
    as_tensor,
    asarray,
    cast,
    common_device,
    copy,
    expand,
)
from lazyml.ops.creation import full_like
from lazyml.ops.promotion import (
    WEAK,
    apply_broadcast,
    as_python_scalar,
    in_domain,
    in_dtype,
    prepare,
    promoted_dtype,
)
from lazyml.tensor.building import apply, constant, scalar
from lazyml.tensor.tensor import Tensor

#: With half precision and a Python scalar these work in float32, and round once. The others pick
#: or compare, and round the scalar first, as PyTorch does.
_ARITHMETIC = frozenset(
    "add subtract multiply divide floor_divide remainder fmod pow atan2 hypot".split()
)
#: Complex numbers are raised to these powers by multiplying, as in NumPy, so that `1j ** 4` is 1.
_EXACT_POWERS = range(-99, 100)


def elementwise(name: str, *values: TensorLike) -> Tensor:
    """Apply a function of `ir/elementwise.py`. This is the hot path of graph building."""
    function = FUNCTIONS[name]
    first, last = values[0], values[-1]
    if function.arity < 3 and isinstance(first, Tensor):
        node = first._node
        dtype, shape = node.dtype, node.shape
        if dtype.is_float and not dtype.is_format and function.domain in ("any", "number", "float"):
            result = dtypes.bool if function.gives_bool else dtype
            if (type(last) is float or type(last) is int) and dtype.itemsize > 2:
                operands = (first, scalar(last, dtype, first._device))
                return apply(Op.ELEMENTWISE, operands, shape, result, name)
            if isinstance(last, Tensor) and last._node.dtype is dtype:
                if last._node.shape == shape or not last._node.shape:
                    return apply(Op.ELEMENTWISE, values, shape, result, name)
                shape = broadcast_shapes(shape, last._node.shape)
                operands = (expand(first, shape) if node.shape else first, expand(last, shape))
                return apply(Op.ELEMENTWISE, operands, shape, result, name)
    prepared = prepare(values)
    dtype = in_domain(name, function.domain, promoted_dtype(*prepared))
    if isinstance(dtype, Format):
        if not formats.is_native(name, prepared, dtype):
            return formats.through_float(name, prepared, dtype)
    elif dtype.is_float and dtype.itemsize == 2 and name in _ARITHMETIC:
        if not all(isinstance(value, Tensor) for value in prepared):
            wide = dtypes.float32
            return cast(apply_broadcast(name, in_dtype(prepared, wide), wide), dtype)
    return apply_broadcast(
        name, in_dtype(prepared, dtype), dtypes.bool if function.gives_bool else dtype
    )


def _rounded(name: str, x: TensorLike) -> Tensor:
    x = as_tensor(x)
    return elementwise(name, x) if x.dtype.is_inexact else copy(x)


def _parts(z: Tensor) -> list[Tensor]:
    return [apply(Op.ELEMENTWISE, (z,), z.shape, z.dtype.real, name) for name in ("real", "imag")]


def _compared(name: str, first: TensorLike, second: TensorLike) -> Tensor:
    try:
        return elementwise(name, first, second)
    except OverflowError:
        # A Python integer beyond the tensor's dtype compares alike with all of its values.
        first, second = as_python_scalar(first), as_python_scalar(second)
        tensor = as_tensor(second if isinstance(first, int) else first)
        pair = (first, 0) if isinstance(first, int) else (0, second)
        outcome = {"equal": False, "not_equal": True}.get(name, pair[0] < pair[1])
        return full_like(tensor, outcome, dtypes.bool)


def negative(x: TensorLike, /) -> Tensor:
    """`-x`. Unsigned integers wrap around."""
    return elementwise("negative", x)


def sign(x: TensorLike, /) -> Tensor:
    """-1, 0 or 1, by the sign of each element. For a complex one, `x / abs(x)` or 0."""
    return elementwise("sign", x)


def signbit(x: TensorLike, /) -> Tensor:
    """Whether the sign bit of each element is set, as it is for -0.0."""
    return elementwise("signbit", x)


def sqrt(x: TensorLike, /) -> Tensor:
    """The square root of each element. A negative one gives NaN."""
    return elementwise("sqrt", x)


def rsqrt(x: TensorLike, /) -> Tensor:
    """One over the square root of each element."""
    return elementwise("rsqrt", in_full(x))


def exp(x: TensorLike, /) -> Tensor:
    """`e ** x`, for each element."""
    return elementwise("exp", in_full(x))


def exp2(x: TensorLike, /) -> Tensor:
    """`2 ** x`, for each element."""
    return elementwise("exp2", x)


def expm1(x: TensorLike, /) -> Tensor:
    """`exp(x) - 1`, which stays accurate near 0."""
    return elementwise("expm1", in_full(x))


def log(x: TensorLike, /) -> Tensor:
    """The natural logarithm of each element."""
    return elementwise("log", in_full(x))


def log2(x: TensorLike, /) -> Tensor:
    """The logarithm to base 2 of each element."""
    return elementwise("log2", in_full(x))


def log10(x: TensorLike, /) -> Tensor:
    """The logarithm to base 10 of each element."""
    return elementwise("log10", in_full(x))


def log1p(x: TensorLike, /) -> Tensor:
    """`log(1 + x)`, which stays accurate near 0."""
    return elementwise("log1p", in_full(x))


def sin(x: TensorLike, /) -> Tensor:
    """The sine of each element, which is in radians."""
    return elementwise("sin", x)


def cos(x: TensorLike, /) -> Tensor:
    """The cosine of each element, which is in radians."""
    return elementwise("cos", x)


def tan(x: TensorLike, /) -> Tensor:
    """The tangent of each element, which is in radians."""
    return elementwise("tan", in_full(x))


def asin(x: TensorLike, /) -> Tensor:
    """The inverse sine of each element, in [-pi/2, pi/2]."""
    return elementwise("asin", in_full(x))


def acos(x: TensorLike, /) -> Tensor:
    """The inverse cosine of each element, in [0, pi]."""
    return elementwise("acos", in_full(x))


def atan(x: TensorLike, /) -> Tensor:
    """The inverse tangent of each element, in [-pi/2, pi/2]."""
    return elementwise("atan", x)


def sinh(x: TensorLike, /) -> Tensor:
    """The hyperbolic sine of each element."""
    return elementwise("sinh", in_full(x))


def cosh(x: TensorLike, /) -> Tensor:
    """The hyperbolic cosine of each element."""
    return elementwise("cosh", in_full(x))


def tanh(x: TensorLike, /) -> Tensor:
    """The hyperbolic tangent of each element."""
    return elementwise("tanh", x)


def asinh(x: TensorLike, /) -> Tensor:
    """The inverse hyperbolic sine of each element."""
    return elementwise("asinh", x)


def acosh(x: TensorLike, /) -> Tensor:
    """The inverse hyperbolic cosine of each element. One below 1 gives NaN."""
    return elementwise("acosh", x)


def atanh(x: TensorLike, /) -> Tensor:
    """The inverse hyperbolic tangent of each element. One outside [-1, 1] gives NaN."""
    return elementwise("atanh", x)


def erf(x: TensorLike, /) -> Tensor:
    """The error function of each element."""
    return elementwise("erf", x)


def erfc(x: TensorLike, /) -> Tensor:
    """`1 - erf(x)`, which stays accurate for large `x`."""
    return elementwise("erfc", x)


def bitwise_invert(x: TensorLike, /) -> Tensor:
    """`~x`: every bit of an integer flipped, or a boolean negated."""
    return elementwise("invert", x)


def floor(x: TensorLike, /) -> Tensor:
    """Round down to a whole number, in the same dtype."""
    return _rounded("floor", x)


def ceil(x: TensorLike, /) -> Tensor:
    """Round up to a whole number, in the same dtype."""
    return _rounded("ceil", x)


def trunc(x: TensorLike, /) -> Tensor:
    """Round toward zero to a whole number, in the same dtype."""
    return _rounded("trunc", x)


def rint(x: TensorLike, /) -> Tensor:
    """Round to the nearest whole number, with ties to even, in the same dtype."""
    return _rounded("rint", x)


def add(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 + x2`, for each pair of elements."""
    return elementwise("add", x1, x2)


def subtract(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 - x2`, for each pair of elements."""
    return elementwise("subtract", x1, x2)


def multiply(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 * x2`, for each pair of elements."""
    return elementwise("multiply", x1, x2)


def divide(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 / x2`. Integers are divided as float32."""
    return elementwise("divide", x1, x2)


def floor_divide(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 // x2`: the quotient, rounded down."""
    return elementwise("floor_divide", x1, x2)


def remainder(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 % x2`, which has the sign of `x2`, as in Python."""
    return elementwise("remainder", x1, x2)


def fmod(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The remainder of `x1 / x2` that has the sign of `x1`, as in C."""
    return elementwise("fmod", x1, x2)


def maximum(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The larger of each pair of elements, or NaN if either is NaN."""
    return elementwise("maximum", x1, x2)


def minimum(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The smaller of each pair of elements, or NaN if either is NaN."""
    return elementwise("minimum", x1, x2)


def atan2(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The angle of the point with ordinate `x1` and abscissa `x2`, in [-pi, pi]."""
    return elementwise("atan2", x1, x2)


def hypot(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`sqrt(x1 ** 2 + x2 ** 2)`, without overflow in the squares."""
    return elementwise("hypot", x1, x2)


def copysign(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The magnitude of `x1` with the sign of `x2`."""
    return elementwise("copysign", x1, x2)


def nextafter(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The float next to `x1`, in the direction of `x2`."""
    return elementwise("nextafter", x1, x2)


def bitwise_and(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 & x2`, for integers and booleans."""
    return elementwise("bitwise_and", x1, x2)


def bitwise_or(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 | x2`, for integers and booleans."""
    return elementwise("bitwise_or", x1, x2)


def bitwise_xor(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 ^ x2`, for integers and booleans."""
    return elementwise("bitwise_xor", x1, x2)


def bitwise_left_shift(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 << x2`, for integers."""
    return elementwise("left_shift", x1, x2)


def bitwise_right_shift(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 >> x2`, for integers. Signed ones keep their sign."""
    return elementwise("right_shift", x1, x2)


def equal(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Whether `x1 == x2`, for each pair of elements."""
    return _compared("equal", x1, x2)


def not_equal(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Whether `x1 != x2`, for each pair of elements."""
    return _compared("not_equal", x1, x2)


def less(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Whether `x1 < x2`, for each pair of elements."""
    return _compared("less", x1, x2)


def less_equal(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Whether `x1 <= x2`, for each pair of elements."""
    return _compared("less_equal", x1, x2)


def greater(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Whether `x1 > x2`, for each pair of elements."""
    return _compared("less", x2, x1)


def greater_equal(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Whether `x1 >= x2`, for each pair of elements."""
    return _compared("less_equal", x2, x1)


def abs(x: TensorLike, /) -> Tensor:
    """The magnitude of each element."""
    x = as_tensor(x)
    if x.dtype.is_complex:
        return apply(Op.ELEMENTWISE, (x,), x.shape, x.dtype.real, "abs")
    return copy(x) if x.dtype.kind in ("bool", "uint") else elementwise("abs", x)


def positive(x: TensorLike, /) -> Tensor:
    """`+x`: the same values, in a tensor that shares no writes with `x`."""
    return copy(x)


def square(x: TensorLike, /) -> Tensor:
    """`x * x`, for each element."""
    x = as_tensor(x)
    return elementwise("multiply", x, x)


def reciprocal(x: TensorLike, /) -> Tensor:
    """`1 / x`, for each element. Integers give float32, where NumPy divides them as integers."""
    return elementwise("divide", 1.0, in_full(x))


def round(x: TensorLike, /, decimals: int = 0) -> Tensor:
    """Round to `decimals` places, with ties to even. Negative places round to tens and so on."""
    return _round(as_tensor(x), operator.index(decimals))


def _round(x: Tensor, decimals: int) -> Tensor:
    if decimals and (x.dtype.is_format or x.dtype in dtypes.HALVES):
        return cast(_round(cast(x, dtypes.accumulator(x.dtype)), decimals), x.dtype)
    if x.dtype.is_complex:
        return apply_broadcast("complex", [_round(part, decimals) for part in _parts(x)], x.dtype)
    scale: int = 10 ** builtins.abs(decimals)
    if decimals >= 0:
        return rint(x * scale) / scale if decimals and x.dtype.is_float else rint(x)
    if x.dtype.is_float:
        return rint(x / scale) * scale
    if scale > x.dtype.highest:
        return full_like(x, 0)
    quotient, rest = x // scale, x % scale
    upwards = (rest > scale // 2) | ((rest == scale // 2) & (quotient % 2 == 1))
    return (quotient + upwards) * scale


def pow(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 ** x2`, for each pair of elements.

    Integers with a negative Python integer as the exponent raise `ValueError`.
    """
    x1, x2 = prepare((in_full(x1), in_full(x2)))
    if isinstance(x1, Tensor) and type(x2) in WEAK:
        x = cast(x1, promoted_dtype(x1, x2))
        if x2 == 2:
            return x * x
        if x2 == 3 and not x.dtype.is_format:
            return cast(square(wide := cast(x, dtypes.accumulator(x.dtype))) * wide, x.dtype)
        if x2 == 0.5:
            return sqrt(x)
        if x2 == -1 and x.dtype.is_inexact:
            return reciprocal(x)
        if x.dtype.is_complex and x2 and x2 in _EXACT_POWERS:
            return _whole_power(x, int(x2.real))
        if not x.dtype.is_inexact and x2 < 0:
            raise ValueError("integers cannot be raised to negative powers; convert with astype")
    return elementwise("pow", x1, x2)


def _whole_power(z: Tensor, exponent: int) -> Tensor:
    result = copy(z)
    for digit in f"{builtins.abs(exponent):b}"[1:]:
        result = result * result * z if digit == "1" else result * result
    return result if exponent > 0 else 1 / result


@overload
def where(condition: TensorLike, /) -> tuple[Tensor, ...]: ...
@overload
def where(condition: TensorLike, x1: TensorLike, x2: TensorLike, /) -> Tensor: ...
def where(condition: TensorLike, x1: TensorLike = None, x2: TensorLike = None, /) -> Any:
    """Take each element from `x1` where `condition` holds, and from `x2` elsewhere.

    All three broadcast. The condition alone gives the coordinates where it holds, as `nonzero`.

        >>> x = lm.arange(4)
        >>> lm.where(x > 1, x, -1).tolist()
        [-1, -1, 2, 3]
    """
    if x1 is None or x2 is None:
        if x1 is not x2:
            raise ValueError("where takes both x1 and x2, or neither")
        return as_tensor(condition).nonzero()
    device = common_device(condition, x1, x2)
    condition, values = as_tensor(condition, device), prepare((x1, x2), device)
    dtype = promoted_dtype(*values)
    if dtype.is_format:  # a mask of -inf becomes the lowest number, and not NaR
        low, high = dtype.lowest, dtype.highest
        values = [x if isinstance(x, Tensor) else min(max(x, low), high) for x in values]
    first, second = in_dtype(values, dtype, condition)
    return apply_broadcast("where", [cast(condition, dtypes.bool), first, second], dtype)


def clip(x: TensorLike, /, min: TensorLike = None, max: TensorLike = None) -> Tensor:
    """Limit each element to between `min` and `max`. Either may be None, and NaN stays NaN.

    At a bound the gradient goes to `x`, as in PyTorch.
    """
    x, min, max = _with_bounds(x, min, max)
    if min is not None and not (x.dtype.is_integer and type(min) is int and min <= x.dtype.lowest):
        x = where((x >= min) | isnan(x), x, min)
    if max is not None and not (x.dtype.is_integer and type(max) is int and max >= x.dtype.highest):
        x = where((x <= max) | isnan(x), x, max)
    return copy(x)


def _with_bounds(*values: TensorLike) -> list[TensorLike]:
    """A tensor and its bounds, prepared together. A bound that is None stays so."""
    x, *bounds = values
    x, *given = prepare((x, *(bound for bound in bounds if bound is not None)))
    if not isinstance(x, Tensor):
        x = asarray(x, promoted_dtype(x, *given), device=common_device(*given))
    return [x, *(None if bound is None else given.pop(0) for bound in bounds)]


def isnan(x: TensorLike, /) -> Tensor:
    """Whether each element is NaN."""
    x = as_tensor(x)
    return elementwise("not_equal", x, x)


def isinf(x: TensorLike, /) -> Tensor:
    """Whether each element is an infinity, of either sign, or has one as a part."""
    x = as_tensor(x)
    if x.dtype.is_complex:
        return bitwise_or(*map(isinf, _parts(x)))
    if not x.dtype.is_float or x.dtype.is_format:
        return elementwise("less", x, x)
    return elementwise("equal", abs(x), constant(math.inf, x.dtype, x.device))


def isfinite(x: TensorLike, /) -> Tensor:
    """Whether each element is neither infinite nor NaN."""
    x = as_tensor(x)
    if x.dtype.is_complex:
        return bitwise_and(*map(isfinite, _parts(x)))
    if not x.dtype.is_float or x.dtype.is_format:
        return elementwise("equal", x, x)
    return elementwise("less", abs(x), constant(math.inf, x.dtype, x.device))
