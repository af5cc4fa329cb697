"""Functions that work element by element, with broadcasting and promotion."""

from __future__ import annotations

import builtins
import math
import operator
from typing import Protocol

import numpy as np

from lazyml.ir import dtypes
from lazyml.ir.dtypes import DType, Format
from lazyml.ir.elementwise import FUNCTIONS
from lazyml.ir.node import Op
from lazyml.ops.arguments import broadcast_shapes
from lazyml.ops.autocasting import in_full
from lazyml.ops.creation import (
    TensorLike,
    as_tensor,
    as_tensors,
    asarray,
    cast,
    common_device,
    copy,
    expand,
    full_like,
    weak_scalar,
)
from lazyml.runtime.device import Device
from lazyml.tensor.building import apply, constant, scalar
from lazyml.tensor.tensor import Tensor

_WEAK = (int, float)
_READY = (Tensor, *_WEAK)
#: Under autocast these work in float32, as `pow` does.
_SENSITIVE = frozenset("acos asin cosh exp expm1 log log10 log1p log2 rsqrt sinh tan".split())
#: With half precision and a Python scalar these work in float32, and round once. The others pick
#: or compare, and round the scalar first, as PyTorch does.
_ARITHMETIC = frozenset(
    "add subtract multiply divide floor_divide remainder fmod pow atan2 hypot".split()
)


def promoted_dtype(*values: TensorLike) -> DType:
    """The common dtype of tensors and Python scalars."""
    dtype = None
    for value in values:
        if isinstance(value, Tensor):
            own = value._node.dtype
            dtype = own if dtype is None or dtype is own else dtypes.promote(dtype, own)
    weak = dtype is not None
    for value in values:
        if not isinstance(value, Tensor):
            if dtype is not None and weak:
                dtype = dtypes.promote_weak(dtype, value)
            else:
                dtype = dtypes.promote(dtype or dtypes.bool, dtypes.of_scalar(value))
    assert dtype is not None
    return dtype


def _in_domain(name: str, domain: str, dtype: DType) -> DType:
    """The dtype in which a function works on operands of `dtype`."""
    if domain == "float":
        return dtype if dtype.is_float else dtypes.float32
    is_bool = dtype is dtypes.bool
    if (domain in ("number", "integer") and is_bool) or (
        domain in ("bits", "integer") and dtype.is_float
    ):
        raise TypeError(f"{name} is not defined for {dtype}; convert with astype")
    return dtype


def _weak(value: TensorLike) -> TensorLike:
    """A NumPy scalar as the Python number of the same value."""
    is_typed = isinstance(value, np.generic) and not isinstance(value, float)
    return value.item() if is_typed and value.dtype.kind in "biufV" else value


def prepare(values: tuple[TensorLike, ...], device: Device | None = None) -> list[TensorLike]:
    """Make tensors of all but scalars, which are weak. Alone, NumPy's scalars keep their dtypes."""
    if all(isinstance(value, _READY) for value in values):
        return list(values)
    if not all(isinstance(value, (*_WEAK, np.generic)) for value in values):
        values = tuple(map(_weak, values))
    arrays = [value for value in values if not isinstance(value, _WEAK)]
    tensors = iter(as_tensors(*arrays, device=device))
    return [value if isinstance(value, _WEAK) else next(tensors) for value in values]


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
    dtype = _in_domain(name, function.domain, promoted_dtype(*prepared))
    if isinstance(dtype, Format):
        from lazyml.ops import formats

        if not formats.is_native(name, prepared, dtype):
            return formats.through_float(name, prepared, dtype)
    elif dtype.is_float and dtype.itemsize == 2 and name in _ARITHMETIC:
        if not all(isinstance(value, Tensor) for value in prepared):
            wide = dtypes.float32
            return cast(_broadcast(name, _as_dtype(prepared, wide), wide), dtype)
    return _broadcast(
        name, _as_dtype(prepared, dtype), dtypes.bool if function.gives_bool else dtype
    )


def _as_dtype(values: list[TensorLike], dtype: DType, *others: TensorLike) -> list[Tensor]:
    device = common_device(*values, *others)
    device.require(dtype)
    return [
        cast(v, dtype) if isinstance(v, Tensor) else weak_scalar(v, dtype, device) for v in values
    ]


def _broadcast(name: str, operands: list[Tensor], dtype: DType) -> Tensor:
    shape = broadcast_shapes(*[operand._node.shape for operand in operands])
    expanded = [expand(operand, shape) if operand._node.shape else operand for operand in operands]
    return apply(Op.ELEMENTWISE, expanded, shape, dtype, name)


class Unary(Protocol):
    def __call__(self, x: TensorLike, /) -> Tensor: ...


class Binary(Protocol):
    def __call__(self, x1: TensorLike, x2: TensorLike, /) -> Tensor: ...


def _unary(name: str, primitive: str | None = None) -> Unary:
    primitive, sensitive = primitive or name, name in _SENSITIVE

    def function(x: TensorLike, /) -> Tensor:
        return elementwise(primitive, in_full(x) if sensitive else x)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"The elementwise {name} of `x`."
    return function


def _binary(name: str, primitive: str | None = None) -> Binary:
    primitive = primitive or name

    def function(x1: TensorLike, x2: TensorLike, /) -> Tensor:
        return elementwise(primitive, x1, x2)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"The elementwise {name} of `x1` and `x2`, which are broadcast."
    return function


def _rounding(name: str, primitive: str | None = None) -> Unary:
    def function(x: TensorLike, /) -> Tensor:
        x = as_tensor(x)
        return elementwise(primitive or name, x) if x.dtype.is_float else copy(x)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"The elementwise {name} of `x`, in its own dtype."
    return function


def _comparison(name: str, primitive: str, swapped: bool = False) -> Binary:
    def function(x1: TensorLike, x2: TensorLike, /) -> Tensor:
        first, second = (x2, x1) if swapped else (x1, x2)
        try:
            return elementwise(primitive, first, second)
        except OverflowError:
            # A Python integer beyond the tensor's dtype compares alike with all of its values.
            first, second = _weak(first), _weak(second)
            tensor = as_tensor(second if isinstance(first, int) else first)
            pair = (first, 0) if isinstance(first, int) else (0, second)
            outcome = {"equal": False, "not_equal": True}.get(primitive, pair[0] < pair[1])
            return full_like(tensor, outcome, dtypes.bool)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Whether each element of `x1` is {name.replace('_', ' ')} that of `x2`."
    return function


negative = _unary("negative")
sign = _unary("sign")
signbit = _unary("signbit")
sqrt = _unary("sqrt")
rsqrt = _unary("rsqrt")
exp = _unary("exp")
exp2 = _unary("exp2")
expm1 = _unary("expm1")
log = _unary("log")
log2 = _unary("log2")
log10 = _unary("log10")
log1p = _unary("log1p")
sin = _unary("sin")
cos = _unary("cos")
tan = _unary("tan")
asin = _unary("asin")
acos = _unary("acos")
atan = _unary("atan")
sinh = _unary("sinh")
cosh = _unary("cosh")
tanh = _unary("tanh")
asinh = _unary("asinh")
acosh = _unary("acosh")
atanh = _unary("atanh")
erf = _unary("erf")
erfc = _unary("erfc")
bitwise_invert = _unary("bitwise_invert", "invert")

floor = _rounding("floor")
ceil = _rounding("ceil")
trunc = _rounding("trunc")
rint = _rounding("rint")

add = _binary("add")
subtract = _binary("subtract")
multiply = _binary("multiply")
divide = _binary("divide")
floor_divide = _binary("floor_divide")
remainder = _binary("remainder")
fmod = _binary("fmod")
maximum = _binary("maximum")
minimum = _binary("minimum")
atan2 = _binary("atan2")
hypot = _binary("hypot")
copysign = _binary("copysign")
nextafter = _binary("nextafter")
bitwise_and = _binary("bitwise_and")
bitwise_or = _binary("bitwise_or")
bitwise_xor = _binary("bitwise_xor")
bitwise_left_shift = _binary("bitwise_left_shift", "left_shift")
bitwise_right_shift = _binary("bitwise_right_shift", "right_shift")

equal = _comparison("equal", "equal")
not_equal = _comparison("not_equal", "not_equal")
less = _comparison("less", "less")
less_equal = _comparison("less_equal", "less_equal")
greater = _comparison("greater", "less", swapped=True)
greater_equal = _comparison("greater_equal", "less_equal", swapped=True)


def abs(x: TensorLike, /) -> Tensor:
    x = as_tensor(x)
    return copy(x) if x.dtype.kind in ("bool", "uint") else elementwise("abs", x)


def positive(x: TensorLike, /) -> Tensor:
    return copy(x)


def square(x: TensorLike, /) -> Tensor:
    x = as_tensor(x)
    return elementwise("multiply", x, x)


def reciprocal(x: TensorLike, /) -> Tensor:
    return elementwise("divide", 1.0, in_full(x))


def round(x: TensorLike, /, decimals: int = 0) -> Tensor:
    """Round half to even."""
    return _round(as_tensor(x), operator.index(decimals))


def _round(x: Tensor, decimals: int) -> Tensor:
    if decimals and (x.dtype.is_format or x.dtype in dtypes.HALVES):
        return cast(_round(cast(x, dtypes.accumulator(x.dtype)), decimals), x.dtype)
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
    x1, x2 = prepare((in_full(x1), in_full(x2)))
    if isinstance(x1, Tensor) and type(x2) in _WEAK:
        x = cast(x1, promoted_dtype(x1, x2))
        if x2 == 2:
            return x * x
        if x2 == 3 and not x.dtype.is_format:
            return cast(square(wide := cast(x, dtypes.accumulator(x.dtype))) * wide, x.dtype)
        if x2 == 0.5:
            return sqrt(x)
        if x2 == -1 and x.dtype.is_float:
            return reciprocal(x)
        if x2 < 0 and not x.dtype.is_float:
            raise ValueError("integers cannot be raised to negative powers; convert with astype")
    return elementwise("pow", x1, x2)


def where(condition: TensorLike, x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1` where `condition` holds, and `x2` elsewhere."""
    device = common_device(condition, x1, x2)
    condition, values = as_tensor(condition, device), prepare((x1, x2), device)
    dtype = promoted_dtype(*values)
    if dtype.is_format:  # a mask of -inf becomes the lowest number, and not NaR
        low, high = dtype.lowest, dtype.highest
        values = [x if isinstance(x, Tensor) else min(max(x, low), high) for x in values]
    first, second = _as_dtype(values, dtype, condition)
    return _broadcast("where", [cast(condition, dtypes.bool), first, second], dtype)


def clip(x: TensorLike, /, min: TensorLike = None, max: TensorLike = None) -> Tensor:
    """Limit to [min, max]. At a bound the gradient goes to `x`, as in PyTorch."""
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
    x = as_tensor(x)
    return elementwise("not_equal", x, x)


def isinf(x: TensorLike, /) -> Tensor:
    x = as_tensor(x)
    if not x.dtype.is_float or x.dtype.is_format:
        return elementwise("less", x, x)
    return elementwise("equal", abs(x), constant(math.inf, x.dtype, x.device))


def isfinite(x: TensorLike, /) -> Tensor:
    x = as_tensor(x)
    if not x.dtype.is_float or x.dtype.is_format:
        return elementwise("equal", x, x)
    return elementwise("less", abs(x), constant(math.inf, x.dtype, x.device))


def _truths(*values: TensorLike) -> list[Tensor]:
    return [cast(x, dtypes.bool) for x in as_tensors(*values)]


def logical_not(x: TensorLike, /) -> Tensor:
    return bitwise_invert(*_truths(x))


def logical_and(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return bitwise_and(*_truths(x1, x2))


def logical_or(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return bitwise_or(*_truths(x1, x2))


def logical_xor(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return bitwise_xor(*_truths(x1, x2))


def logaddexp(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """log(exp(x1) + exp(x2)), without overflow."""
    values = prepare((x1, x2))
    dtype = _in_domain("logaddexp", "float", promoted_dtype(*values))
    first, second = _as_dtype(values, dtypes.accumulator(dtype))
    high, low = maximum(first, second), minimum(first, second)
    return cast(high + log1p(exp(where(isinf(high) & (high == low), 0, low - high))), dtype)
