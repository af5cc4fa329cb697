"""Reductions and running totals. Half precision is carried in float32, and integers in 64 bits."""

from __future__ import annotations

import builtins
import functools
import math

from lazyml.ir import dtypes, views
from lazyml.ir.dtypes import DType, DTypeLike, as_dtype
from lazyml.ir.node import Op, Reduction
from lazyml.ir.views import Shape, View
from lazyml.ops.arguments import Axes, as_axes, as_axis
from lazyml.ops.autocasting import in_full
from lazyml.ops.complex_numbers import conj, real
from lazyml.ops.conversion import TensorLike, as_tensor, as_tensor_for, cast
from lazyml.ops.creation import as_positions, iota
from lazyml.ops.elementwise import exp, isfinite, isnan, log, where
from lazyml.ops.movement import flatten, pad_constant
from lazyml.tensor.aliasing import view_of
from lazyml.tensor.building import apply
from lazyml.tensor.tensor import Tensor


@functools.lru_cache(maxsize=4096)
def _shapes(shape: Shape, axes: tuple[int, ...]) -> tuple[Shape, View, int]:
    """The result's shape with reduced axes kept, the view that drops them, and a row's length."""
    kept = tuple(1 if at in axes else extent for at, extent in enumerate(shape))
    dropped = tuple(extent for at, extent in enumerate(shape) if at not in axes)
    return kept, views.reshape(kept, dropped), math.prod(shape[at] for at in axes)


def reduce(x: Tensor, combine: str, axes: tuple[int, ...], keepdims: bool = True) -> Tensor:
    """Combine along non-negative axes, in the dtype of `x`."""
    node = x._node
    kept, drop, _ = _shapes(node.shape, axes)
    result = apply(Op.REDUCE, (x,), kept, node.dtype, Reduction(combine, tuple(sorted(axes))))
    return result if keepdims else view_of(result, drop)


def _total_dtype(x: Tensor, dtype: DTypeLike | None) -> DType:
    if dtype is not None:
        return as_dtype(dtype)
    return (
        x.dtype if x.dtype.is_inexact else dtypes.uint64 if x.dtype.kind == "uint" else dtypes.int64
    )


def _float_dtype(x: Tensor, dtype: DTypeLike | None) -> DType:
    result = (
        as_dtype(dtype) if dtype is not None else x.dtype if x.dtype.is_inexact else dtypes.float32
    )
    if not result.is_inexact:
        raise TypeError(f"a mean or a variance cannot have the dtype {result}")
    return result


def _total(
    x: TensorLike, combine: str, axis: Axes, dtype: DTypeLike | None, keepdims: bool
) -> Tensor:
    x = in_full(as_tensor_for(x, dtype))
    result = _total_dtype(x, dtype)
    wide = cast(cast(x, result), dtypes.summand(result))
    return cast(reduce(wide, combine, as_axes(axis, x.ndim), keepdims), result)


def sum(
    x: TensorLike, /, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Tensor:
    """The sum over one axis or several, by default all.

    `keepdims` keeps those axes with size 1, here as in every reduction. Unless `dtype` says
    otherwise, booleans and integers give 64 bits. Half precision is added up in float32.

        >>> lm.sum(lm.asarray([[1, 2], [3, 4]]), axis=0).tolist()
        [4, 6]
    """
    return _total(x, "add", axis, dtype, keepdims)


def prod(
    x: TensorLike, /, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Tensor:
    """The product over one axis or several, by default all. Dtypes are as in `sum`."""
    return _total(x, "multiply", axis, dtype, keepdims)


def mean(
    x: TensorLike, /, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Tensor:
    """The mean over one axis or several, by default all. Integers give float32."""
    x = as_tensor_for(x, dtype)
    axes, result = as_axes(axis, x.ndim), _float_dtype(x, dtype)
    total = reduce(cast(x, dtypes.accumulator(result)), "add", axes, keepdims)
    return cast(total / _shapes(x.shape, axes)[2], result)


def _variance(x: Tensor, axis: Axes, correction: float, ddof: float, keepdims: bool) -> Tensor:
    if correction and ddof:
        raise ValueError("correction and ddof mean the same; give only one")
    axes = as_axes(axis, x.ndim)
    x = cast(x, dtypes.accumulator(_float_dtype(x, None)))
    centred = x - mean(x, axes, keepdims=True)
    count = builtins.max(_shapes(x.shape, axes)[2] - (correction or ddof), 0)
    squares = real(centred * conj(centred)) if x.dtype.is_complex else centred * centred
    return reduce(squares, "add", axes, keepdims) / count


def var(
    x: TensorLike,
    /,
    axis: Axes = None,
    *,
    correction: float = 0,
    ddof: float = 0,
    keepdims: bool = False,
) -> Tensor:
    """The variance over one axis or several, by default all.

    It divides by the count less `correction`, which NumPy calls `ddof`. That is 0 by default, where
    PyTorch's is 1.
    """
    x = as_tensor(x)
    return cast(_variance(x, axis, correction, ddof, keepdims), _float_dtype(x, None).real)


def std(
    x: TensorLike,
    /,
    axis: Axes = None,
    *,
    correction: float = 0,
    ddof: float = 0,
    keepdims: bool = False,
) -> Tensor:
    """The standard deviation: the root of `var`, with the same arguments.

    Where it is 0, so is its gradient.
    """
    x = as_tensor(x)
    return cast(root(_variance(x, axis, correction, ddof, keepdims)), _float_dtype(x, None).real)


def root(total: Tensor, order: float = 2) -> Tensor:
    """A root of a sum of powers. At 0, where it has no finite gradient, it is given none."""
    if not total.requires_grad:
        return total ** (1 / order)
    zero = total == 0
    return where(zero, 0, where(zero, 1, total) ** (1 / order))


def _extreme(x: TensorLike, combine: str, axis: Axes, keepdims: bool) -> Tensor:
    x = as_tensor(x)
    axes = as_axes(axis, x.ndim)
    if not _shapes(x.shape, axes)[2]:
        raise ValueError(f"axes {axes} of shape {x.shape} are empty, so they have no {combine}")
    return reduce(x, combine, axes, keepdims)


def max(x: TensorLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The largest element over one axis or several, by default all; NaN if there is one.

    It returns only the values, unlike PyTorch's; `argmax` gives the positions. An empty axis raises
    `ValueError`.
    """
    return _extreme(x, "maximum", axis, keepdims)


def min(x: TensorLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The smallest element over one axis or several, by default all. See `max`."""
    return _extreme(x, "minimum", axis, keepdims)


def _position(x: TensorLike, combine: str, axis: int | None, keepdims: bool) -> Tensor:
    """Two reductions over the same rows, which the scheduler makes one kernel."""
    x = as_tensor(x)._snapshot()
    if axis is None:
        return _position(flatten(x), combine, 0, False).reshape((1,) * x.ndim if keepdims else ())
    axis = as_axis(axis, x.ndim)
    found = (x == _extreme(x, combine, axis, True)) | isnan(x)
    first = min(where(found, iota(x.shape, axis, x.device), x.shape[axis]), axis, keepdims=keepdims)
    return as_positions(first, x.shape[axis])


def argmax(x: TensorLike, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first maximum or NaN along `axis`, or in the flattened tensor."""
    return _position(x, "maximum", axis, keepdims)


def argmin(x: TensorLike, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first minimum or NaN along `axis`, or in the flattened tensor."""
    return _position(x, "minimum", axis, keepdims)


def any(x: TensorLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether some element is non-zero, over one axis or several, by default all."""
    x = cast(as_tensor(x), dtypes.bool)
    return reduce(x, "maximum", as_axes(axis, x.ndim), keepdims)


def all(x: TensorLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether every element is non-zero, over one axis or several, by default all."""
    x = cast(as_tensor(x), dtypes.bool)
    return reduce(x, "minimum", as_axes(axis, x.ndim), keepdims)


def logsumexp(x: TensorLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))` over one axis or several, by default all, without overflow."""
    x = in_full(as_tensor(x))
    axes, result = as_axes(axis, x.ndim), _float_dtype(x, None)
    x = cast(x, dtypes.accumulator(result))
    peak = reduce(real(x._snapshot()), "maximum", axes)
    shift = where(isfinite(peak), peak, 0)
    total = cast(log(reduce(exp(x - shift), "add", axes)) + shift, result)
    return total if keepdims else view_of(total, _shapes(x.shape, axes)[1])


def scan(x: Tensor, combine: str, axis: int) -> Tensor:
    """The inclusive running combination along an axis, in the dtype of `x`."""
    wide = cast(x, dtypes.summand(x.dtype))
    how = Reduction(combine, (as_axis(axis, x.ndim),))
    return cast(apply(Op.SCAN, (wide,), x.shape, wide.dtype, how), x.dtype)


def _running(
    x: TensorLike, combine: str, axis: int | None, dtype: DTypeLike | None, initial: bool = False
) -> Tensor:
    x = in_full(as_tensor_for(x, dtype))
    x = cast(flatten(x) if axis is None else x, _total_dtype(x, dtype))
    axis = as_axis(0 if axis is None else axis, x.ndim)
    if initial:
        widths = [(int(at == axis), 0) for at in range(x.ndim)]
        x = pad_constant(x, widths, int(combine == "multiply"))
    return scan(x, combine, axis)


def cumsum(x: TensorLike, /, axis: int | None = None, dtype: DTypeLike | None = None) -> Tensor:
    """The running sums along `axis`, or of the flattened tensor. Dtypes are as in `sum`."""
    return _running(x, "add", axis, dtype)


def cumprod(x: TensorLike, /, axis: int | None = None, dtype: DTypeLike | None = None) -> Tensor:
    """The running products along `axis`, or of the flattened tensor. Dtypes are as in `sum`."""
    return _running(x, "multiply", axis, dtype)


def _only_axis(x: TensorLike, axis: int | None) -> int | None:
    if axis is None and as_tensor(x).ndim > 1:
        raise ValueError(f"a tensor of shape {as_tensor(x).shape} needs an axis")
    return axis


def cumulative_sum(
    x: TensorLike,
    /,
    *,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
) -> Tensor:
    """The Array API's `cumsum`, in which only a vector may leave out `axis`.

    `include_initial` puts a 0 first, which makes the axis one longer.
    """
    return _running(x, "add", _only_axis(x, axis), dtype, include_initial)


def cumulative_prod(
    x: TensorLike,
    /,
    *,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
) -> Tensor:
    """The Array API's `cumprod`, in which only a vector may leave out `axis`.

    `include_initial` puts a 1 first, which makes the axis one longer.
    """
    return _running(x, "multiply", _only_axis(x, axis), dtype, include_initial)
