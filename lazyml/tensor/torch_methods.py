"""The methods of `Tensor` that a script ported from PyTorch expects.

Only those are here that NumPy has no other meaning for: `size`, `transpose`, `repeat`, `split` and
`var` stay NumPy's, unless a keyword shows that the call is PyTorch's. The exception is `view`,
which takes a shape and refuses a dtype.
"""

from __future__ import annotations

import builtins
import functools
import importlib
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeVar, cast

import numpy as np

import lazyml
from lazyml.ir import dtypes
from lazyml.ir.dtypes import DType, as_dtype
from lazyml.runtime.device import Device
from lazyml.runtime.registry import get_device

if TYPE_CHECKING:
    from lazyml.tensor.tensor import Tensor


R = TypeVar("R")


class Extremes(NamedTuple):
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


def also_dim(method: Callable[..., R]) -> Callable[..., R]:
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

    return either


def _extremes(x: Tensor, name: str, axis: int, keepdims: bool = False) -> Extremes:
    indices = getattr(x, f"arg{name}")(axis, keepdims=keepdims)
    # A gradient goes to the reported position alone, where NumPy's form shares it among ties.
    at = indices if keepdims else indices.unsqueeze(axis)
    return Extremes(lazyml.take_along_axis(x, at, axis).reshape(indices.shape), indices)


def destination(args: Sequence[Any], device: Any, dtype: Any) -> tuple[Device | None, DType | None]:
    """The device and the dtype that the arguments of `to` name."""
    for argument in args:
        if isinstance(argument, TorchMethods):
            device, dtype = cast("Tensor", argument).device, cast("Tensor", argument).dtype
        elif isinstance(argument, DType | np.dtype | type):
            dtype = argument
        else:
            device = argument
    home = None if device is None else get_device(device)
    return home, None if dtype is None else as_dtype(dtype)


def _conversion(dtype: DType) -> Callable[[Any], Tensor]:
    return lambda self: lazyml.astype(self, dtype, copy=False)


def _function(name: str) -> Callable[..., Tensor]:
    """The function `lazyml.<name>` as a method."""
    return lambda self, *args, **options: getattr(lazyml, name)(self, *args, **options)


def _layer_function(name: str) -> Callable[..., Tensor]:
    """The same for `nn.functional`, which stands above tensors and is loaded at its first use."""
    return lambda self, *args, **options: getattr(
        importlib.import_module("lazyml.nn.functional"), name
    )(self, *args, **options)


def _in_place(name: str) -> Callable[..., Tensor]:
    """The method `name`, with its result stored in the tensor."""

    def method(self: Any, *args: Any, **options: Any) -> Tensor:
        return lazyml.ops.indexing.store_method(self, operator.methodcaller(name, *args, **options))

    return method


class TorchMethods:
    __slots__ = ()

    # Shape

    def dim(self: Any) -> builtins.int:
        return len(self.shape)

    def numel(self: Any) -> builtins.int:
        return builtins.int(self.size)

    def view(self: Any, *shape: Any) -> Tensor:
        if shape and isinstance(shape[0], DType | np.dtype | type | str):
            raise TypeError("view takes a shape; to convert the values, use astype")
        return cast("Tensor", self.reshape(*shape))

    def view_as(self: Any, other: Tensor) -> Tensor:
        return lazyml.reshape(self, other.shape)

    reshape_as = view_as

    def expand(self: Any, *sizes: Any) -> Tensor:
        """Broadcast. An extent of -1 stays as it is."""
        wanted = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes
        own = (-1,) * (len(wanted) - self.ndim) + self.shape
        shape = [have if n == -1 else n for have, n in zip(own, wanted, strict=False)]
        return lazyml.broadcast_to(self, shape)

    def expand_as(self: Any, other: Tensor) -> Tensor:
        return lazyml.broadcast_to(self, other.shape)

    def t(self: Any) -> Tensor:
        if self.ndim > 2:
            raise ValueError(f"t() is for matrices, and this has shape {self.shape}; use swapaxes")
        return lazyml.transpose(self)

    def chunk(self: Any, chunks: builtins.int, dim: builtins.int = 0) -> tuple[Tensor, ...]:
        """At most `chunks` views of equal length, but for the last."""
        if chunks < 1:
            raise ValueError(f"cannot split into {chunks} chunks")
        extent = self.shape[dim]
        length = max(-(-extent // chunks), 1)
        return tuple(lazyml.split(self, list(range(length, extent, length)), dim))

    def unbind(self: Any, dim: builtins.int = 0) -> tuple[Tensor, ...]:
        return lazyml.unstack(self, axis=dim)

    def contiguous(self: Any) -> Tensor:
        """The tensor itself: layout is the scheduler's choice. `lm.contiguous` forces one."""
        return cast("Tensor", self)

    def gather(self: Any, dim: builtins.int, index: Tensor) -> Tensor:
        """Unlike `take_along_axis`, this does not broadcast: a short index sees a corner."""
        axis = lazyml.ops.arguments.as_axis(dim, self.ndim)
        corner = [slice(None if at == axis else n) for at, n in enumerate(index.shape)]
        return lazyml.take_along_axis(self[tuple(corner)], index, axis)

    # Conversion

    def to(
        self: Any, *args: Any, device: Any = None, dtype: Any = None, non_blocking: Any = False
    ) -> Tensor:
        """On a device, in a dtype, or both. A tensor that already is so is returned as it is."""
        home, kind = destination(args, device, dtype)
        return lazyml.asarray(self, kind, device=home)

    def type_as(self: Any, other: Tensor) -> Tensor:
        return lazyml.asarray(self, other.dtype, device=other.device)

    def cpu(self: Any) -> Tensor:
        return lazyml.asarray(self, device="numpy")

    clone = _function("copy")
    float = _conversion(dtypes.float32)
    double = _conversion(dtypes.float64)
    half = _conversion(dtypes.float16)
    bfloat16 = _conversion(dtypes.bfloat16)
    int = _conversion(dtypes.int32)
    long = _conversion(dtypes.int64)
    bool = _conversion(dtypes.bool)

    # Arithmetic

    def add(self: Any, other: Any, *, alpha: Any = 1) -> Tensor:
        return lazyml.add(self, other if isinstance(alpha, int) and alpha == 1 else other * alpha)

    def sub(self: Any, other: Any, *, alpha: Any = 1) -> Tensor:
        return lazyml.subtract(
            self, other if isinstance(alpha, int) and alpha == 1 else other * alpha
        )

    def lerp(self: Any, end: Any, weight: Any) -> Tensor:
        return lazyml.add(self, (end - self) * weight)

    def masked_fill(self: Any, mask: Any, value: Any) -> Tensor:
        mask = lazyml.ops.creation.as_tensor(mask, self.device)
        if mask.dtype is not dtypes.bool:
            raise TypeError(f"masked_fill needs a boolean mask, and got {mask.dtype}")
        return lazyml.where(mask, lazyml.asarray(value, self.dtype, device=self.device), self)

    mul = _function("multiply")
    div = _function("divide")
    neg = _function("negative")
    pow = _function("pow")
    square = _function("square")
    rsqrt = _function("rsqrt")
    sin = _function("sin")
    cos = _function("cos")
    clamp = _function("clip")
    matmul = mm = bmm = _function("matmul")
    isnan = _function("isnan")
    isfinite = _function("isfinite")
    eq = _function("equal")
    ne = _function("not_equal")
    lt = _function("less")
    le = _function("less_equal")
    gt = _function("greater")
    ge = _function("greater_equal")
    relu = _layer_function("relu")
    sigmoid = _layer_function("sigmoid")
    softmax = _layer_function("softmax")
    log_softmax = _layer_function("log_softmax")

    # Writes

    def copy_(self: Any, src: Any, non_blocking: Any = False) -> Tensor:
        return lazyml.ops.indexing.fill(self, lazyml.asarray(src, self.dtype, device=self.device))

    fill_ = copy_

    def zero_(self) -> Tensor:
        return self.copy_(0)

    def uniform_(self: Any, low: builtins.float = 0.0, high: builtins.float = 1.0) -> Tensor:
        values = lazyml.random.uniform(low, high, self.shape, self.dtype, device=self.device)
        return TorchMethods.copy_(self, values)

    def normal_(self: Any, mean: builtins.float = 0.0, std: builtins.float = 1.0) -> Tensor:
        values = lazyml.random.normal(mean, std, self.shape, self.dtype, device=self.device)
        return TorchMethods.copy_(self, values)

    add_ = _in_place("add")
    sub_ = _in_place("sub")
    mul_ = _in_place("mul")
    div_ = _in_place("div")
    lerp_ = _in_place("lerp")
    clamp_ = _in_place("clamp")
    masked_fill_ = _in_place("masked_fill")
