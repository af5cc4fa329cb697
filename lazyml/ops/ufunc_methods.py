"""The methods of NumPy's binary universal functions: `lm.add.at`, `lm.maximum.accumulate`, ...

They are attributes of the plain functions, so an ordinary call costs nothing more.
"""

from __future__ import annotations

import math
import typing
from collections.abc import Callable
from typing import Any, Protocol

from lazyml.ir import dtypes
from lazyml.ir.dtypes import DTypeLike, Number
from lazyml.ops import bits, compound_elementwise, elementwise, float_functions, reduction
from lazyml.ops.arguments import Axes, as_axes, as_axis
from lazyml.ops.conversion import TensorLike, as_tensor_for, astype, cast, copy, expand
from lazyml.ops.creation import arange, full
from lazyml.ops.editing import target
from lazyml.ops.indexing import checked, scatter, select, set_item, take
from lazyml.ops.joining import concat, stack
from lazyml.ops.movement import flatten, moveaxis, reshape
from lazyml.ops.operands import alike, integers
from lazyml.ops.promotion import prepare, promoted_dtype
from lazyml.ops.tiling import repeat
from lazyml.tensor.tensor import Tensor

Binary = Callable[[TensorLike, TensorLike], Tensor]

_TOTALS = ("add", "multiply")
_METHODS = ("accumulate", "at", "identity", "outer", "reduce", "reduceat")


def _folded(function: Binary, x: Tensor) -> Tensor:
    """Combine along the first axis, by pairs of neighbours."""
    while len(x) > 1:
        pairs = function(x[:-1:2], x[1::2])
        x = concat([pairs, x[-1:]]) if len(x) % 2 else pairs
    return x[0]


def _running(function: Binary, x: Tensor) -> Tensor:
    """The running combination along the first axis, from that of the pairs of neighbours."""
    if len(x) < 2:
        return x
    odd = _running(function, function(x[:-1:2], x[1::2]))
    even = concat([x[:1], function(odd[: (len(x) - 1) // 2], x[2::2])])
    woven = flatten(stack([even[: len(odd)], odd], 1), 0, 1)
    return concat([woven, even[len(odd) :]])


def _rank(dtype: dtypes.DType) -> int:
    """A result can be stored in place unless it is of a higher kind."""
    return {"bool": 0, "int": 1, "uint": 1, "float": 2, "complex": 3}[dtype.kind]


class Methods:
    """The methods of one function.

    `combine` is the graph's name for it, if nodes can reduce, scan and scatter by it. Another that
    is `associative` is applied to pairs of neighbours, in as many rounds as the length has bits.
    """

    def __init__(
        self,
        function: Binary,
        identity: Number | None = None,
        combine: str | None = None,
        associative: bool = False,
    ) -> None:
        self._function, self._combine, self.identity = function, combine, identity
        self._name, self._associative = function.__name__, associative or combine is not None

    def _operand(self, array: TensorLike, dtype: DTypeLike | None) -> Tensor:
        """A tensor in the dtype that it is combined in. Sums and products widen integers."""
        if not self._associative:
            raise TypeError(f"{self._name} is not associative, so it cannot reduce in parallel")
        x = as_tensor_for(array, dtype)
        if dtype is not None:
            x = astype(x, dtype, copy=False)
        elif self._name in _TOTALS:
            return cast(x, reduction.sum(x, ()).dtype)
        return cast(x, self._function(x, x).dtype)

    def _neutral(self, x: Tensor) -> Number:
        if self.identity is None:
            raise ValueError(f"{self._name} has no identity, so it needs an initial value here")
        return x.dtype.highest if self.identity == -1 and x.dtype.kind != "int" else self.identity

    def _for(self, x: Tensor) -> str:
        """The graph's name for it. Booleans add as "or", and multiply as "and"."""
        if self._combine is None:
            raise TypeError(
                f"{self._name} has no methods at and reduceat; add, multiply, maximum, minimum, "
                "logical_and and logical_or have"
            )
        logical = {"add": "maximum", "multiply": "minimum"} if x.dtype is dtypes.bool else {}
        return logical.get(self._combine, self._combine)

    def reduce(
        self,
        array: TensorLike,
        axis: Axes = 0,
        dtype: DTypeLike | None = None,
        *,
        keepdims: bool = False,
        initial: TensorLike = None,
        where: TensorLike = True,
    ) -> Tensor:
        """Combine the elements over some axes, by default the first, starting from `initial`.

        Only those count for which `where` is true.
        """
        x = self._operand(array, dtype)
        axes = as_axes(axis if x.ndim or axis not in (0, -1) else (), x.ndim)
        kept = [
            1 if at in axes else n for at, n in enumerate(x.shape) if keepdims or at not in axes
        ]
        length = math.prod(x.shape[at] for at in axes)
        if where is not True or not length:
            spare = initial if self.identity is None and initial is not None else self._neutral(x)
            filler = full((), spare, x.dtype, device=x.device)
            x = elementwise.where(where, x, filler) if length else x
        if not length:
            result = expand(filler, tuple(kept))
        elif self._combine is None:
            lines = reshape(moveaxis(x, axes, range(len(axes))), (length, *kept))
            result = _folded(self._function, lines)
        else:
            wide = cast(x, dtypes.summand(x.dtype))
            result = cast(reduction.reduce(wide, self._for(x), axes, keepdims), x.dtype)
        if initial is not None:
            result = self._function(full((), initial, x.dtype, device=x.device), result)
        return copy(result)

    def accumulate(
        self, array: TensorLike, axis: int = 0, dtype: DTypeLike | None = None
    ) -> Tensor:
        """The running combination along an axis, by default the first."""
        x = self._operand(array, dtype)
        if not x.ndim:
            raise TypeError("a tensor with no axes cannot be accumulated")
        if self._combine is not None:
            return reduction.scan(x, self._for(x), axis)
        return copy(moveaxis(_running(self._function, moveaxis(x, axis, 0)), 0, axis))

    def reduceat(
        self, array: TensorLike, indices: TensorLike, axis: int = 0, dtype: DTypeLike | None = None
    ) -> Tensor:
        """Combine each run from one of `indices` up to the next, and the last up to the end.

        Where the next is no larger, the run is one element. The runs' total length is read from
        the device.
        """
        x = self._operand(array, dtype)
        combine, axis = self._for(x), as_axis(axis, x.ndim)
        starts = checked(integers("reduceat", indices, x), x.shape[axis], wrap=False)
        if starts.ndim != 1:
            raise ValueError(f"the indices must be a vector, not of shape {starts.shape}")
        stops = concat([starts, [x.shape[axis]]])[1:]
        lengths = (stops - starts - 1).clip(0)  # without the first element
        run = repeat(arange(len(starts), dtype=dtypes.int32, device=x.device), lengths)
        shift = starts + 1 - (lengths.cumsum() - lengths)
        wide = cast(x, dtypes.summand(x.dtype))
        first = take(wide, starts, axis)
        rest = take(wide, arange(len(run), device=x.device) + take(shift, run), axis)
        return cast(scatter(first, select(first, {axis: run}, axis), rest, combine), x.dtype)

    def at(self, a: Tensor, indices: Any, b: TensorLike, /) -> None:
        """Combine `b` into `a[indices]` in place. An index that is repeated counts each time."""
        x = target(a, f"{self._name}.at")
        if self._name == "subtract":
            return add.at(x, indices, -alike(x, b)[1])
        combine, result = self._for(x), promoted_dtype(*prepare((x, b)))
        if self._name.startswith("logical"):
            if x.dtype is not dtypes.bool:
                raise TypeError(f"{self._name}.at needs a boolean tensor, not {x.dtype}")
        elif _rank(result) > _rank(x.dtype):
            raise TypeError(f"a result of {result} cannot be stored in place in {x.dtype}")
        return set_item(x, indices, b, combine)

    def outer(self, a: TensorLike, b: TensorLike, /) -> Tensor:
        """Apply it to every pair. The result has the axes of `a`, and then those of `b`."""
        first, second = prepare((a, b))
        if isinstance(first, Tensor) and isinstance(second, Tensor):
            first = reshape(first, first.shape + (1,) * second.ndim)
        return self._function(first, second)


class Ufunc(Protocol):
    """What type checkers see of a function that has these methods."""

    identity: Number | None
    accumulate: Callable[..., Tensor]
    at: Callable[[Tensor, Any, TensorLike], None]
    outer: Binary
    reduce: Callable[..., Tensor]
    reduceat: Callable[..., Tensor]

    def __call__(self, x1: TensorLike, x2: TensorLike, /) -> Tensor: ...


def _ufunc(function: Binary, *traits: Any, **named: Any) -> Ufunc:
    methods = Methods(function, *traits, **named)
    vars(function).update({name: getattr(methods, name) for name in _METHODS})
    return typing.cast(Ufunc, function)


add: Ufunc = _ufunc(elementwise.add, 0, "add")
multiply: Ufunc = _ufunc(elementwise.multiply, 1, "multiply")
maximum: Ufunc = _ufunc(elementwise.maximum, None, "maximum")
minimum: Ufunc = _ufunc(elementwise.minimum, None, "minimum")
logical_and: Ufunc = _ufunc(compound_elementwise.logical_and, True, "minimum")
logical_or: Ufunc = _ufunc(compound_elementwise.logical_or, False, "maximum")

logical_xor: Ufunc = _ufunc(compound_elementwise.logical_xor, False, associative=True)
bitwise_and: Ufunc = _ufunc(elementwise.bitwise_and, -1, associative=True)
bitwise_or: Ufunc = _ufunc(elementwise.bitwise_or, 0, associative=True)
bitwise_xor: Ufunc = _ufunc(elementwise.bitwise_xor, 0, associative=True)
fmax: Ufunc = _ufunc(compound_elementwise.fmax, associative=True)
fmin: Ufunc = _ufunc(compound_elementwise.fmin, associative=True)
gcd: Ufunc = _ufunc(bits.gcd, 0, associative=True)
lcm: Ufunc = _ufunc(bits.lcm, associative=True)
hypot: Ufunc = _ufunc(elementwise.hypot, 0, associative=True)
logaddexp: Ufunc = _ufunc(compound_elementwise.logaddexp, -math.inf, associative=True)
logaddexp2: Ufunc = _ufunc(float_functions.logaddexp2, -math.inf, associative=True)

subtract: Ufunc = _ufunc(elementwise.subtract)
divide: Ufunc = _ufunc(elementwise.divide)
floor_divide: Ufunc = _ufunc(elementwise.floor_divide)
remainder: Ufunc = _ufunc(elementwise.remainder)
pow: Ufunc = _ufunc(elementwise.pow)
atan2: Ufunc = _ufunc(elementwise.atan2)
equal: Ufunc = _ufunc(elementwise.equal)
not_equal: Ufunc = _ufunc(elementwise.not_equal)
less: Ufunc = _ufunc(elementwise.less)
less_equal: Ufunc = _ufunc(elementwise.less_equal)
greater: Ufunc = _ufunc(elementwise.greater)
greater_equal: Ufunc = _ufunc(elementwise.greater_equal)
