"""The methods of `Tensor` that a script ported from PyTorch expects.

Only those are here that NumPy has no other meaning for: `size`, `transpose`, `repeat`, `split` and
`var` stay NumPy's. The exception is `view`, which takes a shape and refuses a dtype.
"""

from __future__ import annotations

import builtins
import functools
import importlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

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


def also_dim(method: Callable[..., R]) -> Callable[..., R]:
    """Lets a method take `dim` and `keepdim` for `axis` and `keepdims`.

    As in PyTorch, `max(dim=...)` and `min(dim=...)` give the positions too.
    """
    name = method.__name__

    @functools.wraps(method)
    def either(self: Tensor, *args: Any, **options: Any) -> Any:
        if "keepdim" in options:
            options = dict(keepdims=options.pop("keepdim"), **options)
        if "dim" not in options:
            return method(self, *args, **options)
        options = dict(axis=options.pop("dim"), **options)
        if name not in ("max", "min"):
            return method(self, *args, **options)
        indices = getattr(self, f"arg{name}")(*args, **options)
        # A gradient goes to the reported position alone, where NumPy's form shares it among ties.
        axis = options["axis"]
        at = indices if options.get("keepdims") else indices.unsqueeze(axis)
        return Extremes(lazyml.take_along_axis(self, at, axis).reshape(indices.shape), indices)

    return either


def destination(args: Sequence[Any], device: Any, dtype: Any) -> tuple[Device | None, DType | None]:
    """The device and the dtype that the arguments of `to` name."""
    for argument in args:
        if isinstance(argument, TorchMethods):
            device, dtype = cast("Tensor", argument).device, cast("Tensor", argument).dtype
        elif isinstance(argument, DType | np.dtype | type):
            dtype = argument
        else:
            device = argument
    if device == "cpu":  # PyTorch's name for the host
        device = "numpy"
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
        return lazyml.ops.indexing.store_result(self, getattr(self, name)(*args, **options))

    return method


class TorchMethods:
    __slots__ = ()
    _alias: Any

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

    @property
    def data(self: Any) -> Tensor:
        """A view with no gradient history, through which even a parameter can be written."""
        with lazyml.no_grad():
            return lazyml.reshape(self, self.shape)

    @data.setter
    def data(self: Any, value: Any) -> None:
        new = lazyml.ops.creation.as_tensor(value, self.device)
        if self.requires_grad and not new.dtype.is_float:
            raise TypeError(f"a tensor that requires a gradient cannot hold {new.dtype}")
        if (new.shape, new.dtype, new.device) == (self.shape, self.dtype, self.device):
            self.data[...] = new._snapshot()
        else:
            self._node, self._device, self._alias = new.node, new.device, None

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
        self[...] = lazyml.asarray(src, self.dtype, device=self.device)
        return cast("Tensor", self)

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
