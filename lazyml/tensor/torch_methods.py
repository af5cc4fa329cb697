"""The methods of `Tensor` that a script ported from PyTorch expects.

Only those are here that NumPy has no other meaning for: `size`, `transpose`, `repeat`, `split` and
`var` stay NumPy's, unless a keyword shows that the call is PyTorch's. `view` serves both: it takes
a shape or a dtype.
"""
# mypy: disable-error-code="misc"

from __future__ import annotations

import builtins
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeVar, cast

import numpy as np

import lazyml
from lazyml.ir import dtypes
from lazyml.ir.dtypes import DType, DTypeLike, as_dtype
from lazyml.ir.sizes import ceil_div
from lazyml.runtime.device import Device
from lazyml.runtime.registry import get_device

if TYPE_CHECKING:
    from lazyml import Tensor


F = TypeVar("F", bound=Callable[..., Any])


class Extremes(NamedTuple):
    """The largest or smallest elements and their positions. Pickles name this class."""

    values: Tensor
    indices: Tensor


class ElementCount(int):
    """What `Tensor.size` is: an integer that explains itself if it is called as PyTorch's is."""

    __slots__ = ()

    def __call__(self, dim: int | None = None) -> NoReturn:
        instead = "x.shape" if dim is None else f"x.shape[{dim}]"
        raise TypeError(f"size is the number of elements, as in NumPy; write {instead}")

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


_TORCH_KEYWORDS = frozenset({"dim", "keepdim", "unbiased"})


def also_dim(method: F) -> F:
    """With `dim=`, `keepdim=` or `unbiased=`, gives a method PyTorch's meaning."""
    name = method.__name__
    #: The arguments that come before the axis.
    leading = int(name == "topk")

    @functools.wraps(method)
    def either(self: Tensor, *args: Any, **options: Any) -> Any:
        if _TORCH_KEYWORDS.isdisjoint(options):
            return method(self, *args, **options)
        for theirs, ours in (("dim", "axis"), ("keepdim", "keepdims")):
            if theirs in options:
                options = dict(**{ours: options.pop(theirs)}, **options)
        if len(args) == leading + 1:
            args, options = args[:-1], dict(axis=args[-1], **options)
        axis = options.get("axis")
        if not self.shape and type(axis) is int and axis in (0, -1):  # as if it had one element
            result = either(self.ravel(), *args, dim=options.pop("axis"), **options)
            is_pair = isinstance(result, Extremes)
            return Extremes(*(x.reshape(()) for x in result)) if is_pair else result.reshape(())
        if name in ("max", "min") and axis is not None:
            return _extremes(self, name, *args, **options)
        if name in ("std", "var") and options.keys().isdisjoint(("correction", "ddof")):
            options["correction"] = int(options.pop("unbiased", True))
        if name in ("sum", "mean", "std", "var") and isinstance(axis, Sequence) and not axis:
            options["axis"] = None
        if name == "squeeze" and axis is not None:
            axes = lazyml.ops.arguments.as_axes(axis, self.ndim)
            options["axis"] = [at for at in axes if self.shape[at] == 1]
        return method(self, *args, **options)

    return cast(F, either)


def _extremes(x: Tensor, name: str, axis: int, keepdims: bool = False) -> Extremes:
    indices = getattr(x, f"arg{name}")(axis, keepdims=keepdims)
    # A gradient goes to the reported position alone, where NumPy's form shares it among ties.
    at = indices if keepdims else indices.unsqueeze(axis)
    return Extremes(lazyml.take_along_axis(x, at, axis).reshape(indices.shape), indices)


def destination(args: Sequence[Any], device: Any, dtype: Any) -> tuple[Device | None, DType | None]:
    """The device and the dtype that the arguments of `to` name."""
    for argument in args:
        if isinstance(argument, lazyml.Tensor):
            device, dtype = argument.device, argument.dtype
        elif isinstance(argument, DType | np.dtype | type):
            dtype = argument
        else:
            device = argument
    home = None if device is None else get_device(device)
    return home, None if dtype is None else as_dtype(dtype)


def unpack(values: tuple[Any, ...]) -> Any:
    """Accepts both `f(2, 3)` and `f((2, 3))`."""
    return values[0] if len(values) == 1 and isinstance(values[0], Sequence) else values


class TorchMethods:
    __slots__ = ()

    # Shape

    def dim(self: Tensor) -> builtins.int:
        """The number of axes."""
        return len(self.shape)

    def numel(self: Tensor) -> builtins.int:
        """The number of elements."""
        return builtins.int(self.size)

    def view(self: Tensor, *shape: Any, dtype: DTypeLike | None = None) -> Tensor:
        """With a shape, the same as `reshape`. With a dtype, the same bits read as that.

        A dtype of another size changes the extent of the last axis. The result shares writes
        with this tensor, and no gradient passes.

            >>> lm.ones(1).view(lm.uint8).tolist()
            [0, 0, 128, 63]
        """
        if len(shape) == 1 and isinstance(shape[0], DType | np.dtype | type | str):
            dtype = shape[0]
        if dtype is not None:
            return lazyml.ops.lenses.view_of_bits(self, dtype)
        return self.reshape(*shape or [self.shape])

    def view_as(self: Tensor, other: Tensor) -> Tensor:
        """This tensor in the shape of another. `reshape_as` is the same method."""
        return lazyml.reshape(self, other.shape)

    reshape_as = view_as

    def expand(self: Tensor, *sizes: Any) -> Tensor:
        """A read-only view, broadcast to these sizes. An extent of -1 stays as it is."""
        wanted = unpack(sizes)
        own = (-1,) * (len(wanted) - self.ndim) + self.shape
        shape = [have if n == -1 else n for have, n in zip(own, wanted, strict=False)]
        return lazyml.broadcast_to(self, shape)

    def expand_as(self: Tensor, other: Tensor) -> Tensor:
        """A read-only view, broadcast to the shape of another tensor."""
        return lazyml.broadcast_to(self, other.shape)

    def permute(self: Tensor, *axes: builtins.int | Sequence[builtins.int]) -> Tensor:
        """A view with the axes in the given order."""
        return lazyml.permute_dims(self, unpack(axes))

    def unsqueeze(self: Tensor, dim: builtins.int) -> Tensor:
        """A view with a new axis of extent 1 at position `dim`."""
        return lazyml.expand_dims(self, dim)

    def t(self: Tensor) -> Tensor:
        """The transpose of a matrix. A tensor with fewer axes stays as it is."""
        if self.ndim > 2:
            raise ValueError(f"t() is for matrices, and this has shape {self.shape}; use swapaxes")
        return lazyml.transpose(self)

    def chunk(self: Tensor, chunks: builtins.int, dim: builtins.int = 0) -> tuple[Tensor, ...]:
        """Split along `dim` into at most `chunks` views. Only the last may be shorter."""
        if chunks < 1:
            raise ValueError(f"cannot split into {chunks} chunks")
        extent = self.shape[dim]
        length = max(ceil_div(extent, chunks), 1)
        return tuple(lazyml.split(self, list(range(length, extent, length)), dim))

    def unbind(self: Tensor, dim: builtins.int = 0) -> tuple[Tensor, ...]:
        """A view of each slice along `dim`, without that axis."""
        return lazyml.unstack(self, axis=dim)

    def contiguous(self: Tensor) -> Tensor:
        """The tensor itself: layout is the scheduler's choice. `lm.contiguous` forces one."""
        return self

    def gather(self: Tensor, dim: builtins.int, index: Tensor) -> Tensor:
        """The elements that `index` picks along `dim`, in the shape of `index`.

        Unlike `take_along_axis`, this does not broadcast. Along other axes a shorter `index` reads
        the leading elements.
        """
        axis = lazyml.ops.arguments.as_axis(dim, self.ndim)
        corner = [slice(None if at == axis else n) for at, n in enumerate(index.shape)]
        return lazyml.take_along_axis(self[tuple(corner)], index, axis)

    # Conversion

    def to(
        self: Tensor, *args: Any, device: Any = None, dtype: Any = None, non_blocking: Any = False
    ) -> Tensor:
        """On a device, in a dtype, or both. A tensor that already is so is returned as it is."""
        home, kind = destination(args, device, dtype)
        return lazyml.asarray(self, kind, device=home)

    def type_as(self: Tensor, other: Tensor) -> Tensor:
        """This tensor in the dtype and on the device of another."""
        return lazyml.asarray(self, other.dtype, device=other.device)

    def cpu(self: Tensor) -> Tensor:
        """This tensor on the host. To get an array, call `numpy()`."""
        return lazyml.asarray(self, device="cpu")

    def clone(self: Tensor) -> Tensor:
        """The same as `copy()`: it keeps gradient history, and shares no writes."""
        return lazyml.copy(self)

    def float(self: Tensor) -> Tensor:
        """As float32. A tensor that has this dtype is returned as it is."""
        return lazyml.astype(self, dtypes.float32, copy=False)

    def double(self: Tensor) -> Tensor:
        """As float64. A tensor that has this dtype is returned as it is."""
        return lazyml.astype(self, dtypes.float64, copy=False)

    def half(self: Tensor) -> Tensor:
        """As float16. A tensor that has this dtype is returned as it is."""
        return lazyml.astype(self, dtypes.float16, copy=False)

    def bfloat16(self: Tensor) -> Tensor:
        """As bfloat16. A tensor that has this dtype is returned as it is."""
        return lazyml.astype(self, dtypes.bfloat16, copy=False)

    def int(self: Tensor) -> Tensor:
        """As int32. A tensor that has this dtype is returned as it is."""
        return lazyml.astype(self, dtypes.int32, copy=False)

    def long(self: Tensor) -> Tensor:
        """As int64. A tensor that has this dtype is returned as it is."""
        return lazyml.astype(self, dtypes.int64, copy=False)

    def bool(self: Tensor) -> Tensor:
        """As bool. A tensor that has this dtype is returned as it is."""
        return lazyml.astype(self, dtypes.bool, copy=False)

    # Arithmetic

    def add(self: Tensor, other: Any, *, alpha: Any = 1) -> Tensor:
        """`self + alpha * other`."""
        return lazyml.add(self, other if isinstance(alpha, int) and alpha == 1 else other * alpha)

    def sub(self: Tensor, other: Any, *, alpha: Any = 1) -> Tensor:
        """`self - alpha * other`."""
        return lazyml.subtract(
            self, other if isinstance(alpha, int) and alpha == 1 else other * alpha
        )

    def lerp(self: Tensor, end: Any, weight: Any) -> Tensor:
        """The linear interpolation `self + weight * (end - self)`."""
        return lazyml.add(self, (end - self) * weight)

    def masked_fill(self: Tensor, mask: Any, value: Any) -> Tensor:
        """`value` where the boolean `mask` is true, and this tensor elsewhere."""
        mask = lazyml.ops.conversion.as_tensor(mask, self.device)
        if mask.dtype is not dtypes.bool:
            raise TypeError(f"masked_fill needs a boolean mask, and got {mask.dtype}")
        return lazyml.where(mask, lazyml.asarray(value, self.dtype, device=self.device), self)

    def mul(self: Tensor, other: Any) -> Tensor:
        """`self * other`."""
        return lazyml.multiply(self, other)

    def div(self: Tensor, other: Any) -> Tensor:
        """`self / other`."""
        return lazyml.divide(self, other)

    def neg(self: Tensor) -> Tensor:
        """`-self`."""
        return lazyml.negative(self)

    def pow(self: Tensor, exponent: Any) -> Tensor:
        """`self ** exponent`."""
        return lazyml.pow(self, exponent)

    def abs(self: Tensor) -> Tensor:
        """The absolute value of each element."""
        return lazyml.abs(self)

    def square(self: Tensor) -> Tensor:
        """The square of each element."""
        return lazyml.square(self)

    def sqrt(self: Tensor) -> Tensor:
        """The square root of each element."""
        return lazyml.sqrt(self)

    def rsqrt(self: Tensor) -> Tensor:
        """One over the square root of each element."""
        return lazyml.rsqrt(self)

    def exp(self: Tensor) -> Tensor:
        """The exponential of each element."""
        return lazyml.exp(self)

    def log(self: Tensor) -> Tensor:
        """The natural logarithm of each element."""
        return lazyml.log(self)

    def sin(self: Tensor) -> Tensor:
        """The sine of each element, which is in radians."""
        return lazyml.sin(self)

    def cos(self: Tensor) -> Tensor:
        """The cosine of each element, which is in radians."""
        return lazyml.cos(self)

    def tanh(self: Tensor) -> Tensor:
        """The hyperbolic tangent of each element."""
        return lazyml.tanh(self)

    def isnan(self: Tensor) -> Tensor:
        """Whether each element is NaN."""
        return lazyml.isnan(self)

    def isfinite(self: Tensor) -> Tensor:
        """Whether each element is neither infinite nor NaN."""
        return lazyml.isfinite(self)

    def clamp(self: Tensor, min: Any = None, max: Any = None) -> Tensor:
        """Limit the elements to [min, max], as `clip` does."""
        return lazyml.clip(self, min, max)

    def matmul(self: Tensor, other: Any) -> Tensor:
        """The matrix product `self @ other`. `mm` and `bmm` are the same method."""
        return lazyml.matmul(self, other)

    mm = bmm = matmul

    def eq(self: Tensor, other: Any) -> Tensor:
        """`self == other`, for each element."""
        return lazyml.equal(self, other)

    def ne(self: Tensor, other: Any) -> Tensor:
        """`self != other`, for each element."""
        return lazyml.not_equal(self, other)

    def lt(self: Tensor, other: Any) -> Tensor:
        """`self < other`, for each element."""
        return lazyml.less(self, other)

    def le(self: Tensor, other: Any) -> Tensor:
        """`self <= other`, for each element."""
        return lazyml.less_equal(self, other)

    def gt(self: Tensor, other: Any) -> Tensor:
        """`self > other`, for each element."""
        return lazyml.greater(self, other)

    def ge(self: Tensor, other: Any) -> Tensor:
        """`self >= other`, for each element."""
        return lazyml.greater_equal(self, other)

    def relu(self: Tensor) -> Tensor:
        """Each element, or 0 where it is negative."""
        return lazyml.nn.functional.relu(self)

    def sigmoid(self: Tensor) -> Tensor:
        """`1 / (1 + exp(-self))`."""
        return lazyml.nn.functional.sigmoid(self)

    def softmax(
        self: Tensor, dim: builtins.int | None = None, dtype: DTypeLike | None = None
    ) -> Tensor:
        """The exponentials, scaled to add up to 1 along `dim`."""
        return lazyml.nn.functional.softmax(self, dim, dtype)

    def log_softmax(
        self: Tensor, dim: builtins.int | None = None, dtype: DTypeLike | None = None
    ) -> Tensor:
        """The logarithm of `softmax`, computed without overflow."""
        return lazyml.nn.functional.log_softmax(self, dim, dtype)

    # Writes

    def copy_(self: Tensor, src: Any, non_blocking: Any = False) -> Tensor:
        """Overwrite the elements with those of `src`, which is converted and broadcast."""
        return lazyml.ops.indexing.fill(self, lazyml.asarray(src, self.dtype, device=self.device))

    def fill_(self: Tensor, value: Any) -> Tensor:
        """Set every element to `value`."""
        return self.copy_(value)

    def zero_(self: Tensor) -> Tensor:
        """Set every element to 0."""
        return self.copy_(0)

    def uniform_(self: Tensor, low: builtins.float = 0.0, high: builtins.float = 1.0) -> Tensor:
        """Fill with random numbers that are uniform between `low` and `high`."""
        values = lazyml.random.uniform(low, high, self.shape, self.dtype, device=self.device)
        return self.copy_(values)

    def normal_(self: Tensor, mean: builtins.float = 0.0, std: builtins.float = 1.0) -> Tensor:
        """Fill with random numbers from a normal distribution."""
        values = lazyml.random.normal(mean, std, self.shape, self.dtype, device=self.device)
        return self.copy_(values)

    def add_(self: Tensor, other: Any, *, alpha: Any = 1) -> Tensor:
        """Add `alpha * other` in place."""
        return lazyml.ops.indexing.store_method(self, lambda x: x.add(other, alpha=alpha))

    def sub_(self: Tensor, other: Any, *, alpha: Any = 1) -> Tensor:
        """Subtract `alpha * other` in place."""
        return lazyml.ops.indexing.store_method(self, lambda x: x.sub(other, alpha=alpha))

    def mul_(self: Tensor, other: Any) -> Tensor:
        """Multiply by `other` in place."""
        return lazyml.ops.indexing.store_method(self, lambda x: x.mul(other))

    def div_(self: Tensor, other: Any) -> Tensor:
        """Divide by `other` in place."""
        return lazyml.ops.indexing.store_method(self, lambda x: x.div(other))

    def lerp_(self: Tensor, end: Any, weight: Any) -> Tensor:
        """Move toward `end` in place, by the fraction `weight` of the way."""
        return lazyml.ops.indexing.store_method(self, lambda x: x.lerp(end, weight))

    def clamp_(self: Tensor, min: Any = None, max: Any = None) -> Tensor:
        """Limit the elements to [min, max] in place."""
        return lazyml.ops.indexing.store_method(self, lambda x: x.clamp(min, max))

    def masked_fill_(self: Tensor, mask: Any, value: Any) -> Tensor:
        """Set the elements where `mask` is true to `value`."""
        return lazyml.ops.indexing.store_method(self, lambda x: x.masked_fill(mask, value))
