"""Turning data into tensors, and tensors into other dtypes or onto other devices."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lazyml.ambient import grad_enabled
from lazyml.ir import dtypes, views
from lazyml.ir.dtypes import DType, DTypeLike, Number, as_dtype
from lazyml.ir.node import Op
from lazyml.ir.views import Shape
from lazyml.runtime.device import Device
from lazyml.runtime.numpy.conversion import cast as cast_array
from lazyml.runtime.registry import DeviceLike, get_device
from lazyml.tensor.aliasing import reshaped, view_of
from lazyml.tensor.building import apply, scalar
from lazyml.tensor.history import own_record
from lazyml.tensor.live import is_live
from lazyml.tensor.quantized import with_blocks_of
from lazyml.tensor.realize import Array, upload
from lazyml.tensor.tensor import Tensor

#: A tensor, a Python or NumPy scalar, a NumPy array, or nested lists of these.
TensorLike = Any
#: What can hold Python floats and complex numbers, which have no dtype of their own.
_UNTYPED = (float, complex, list, tuple)
#: The dtypes that those get, and the ones that hold them exactly.
_DOUBLE_OF = {dtypes.float32: dtypes.float64, dtypes.complex64: dtypes.complex128}
#: Other libraries' classes whose instances may hold a tensor. Each function returns that tensor, or
#: else its argument. `lazyml.torch` adds PyTorch's.
holders: dict[type, Callable[[Any], Any]] = {}


def held_by(obj: Any) -> Any:
    for kind, unwrap in holders.items():
        if isinstance(obj, kind):
            return unwrap(obj)
    return obj


def asarray(
    obj: TensorLike,
    /,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceLike | None = None,
    copy: bool | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Make a tensor from a number, nested lists, a NumPy array or another tensor.

    Unless `dtype` says otherwise, data keeps its own. Python floats have none, and become float32;
    Python integers become int64, and complex numbers complex64.

    Host data is always copied, to `device` or else the default device. A tensor that already fits
    is returned as it is, unless `copy` is true. `copy=False` raises where a copy is needed.

        >>> x = lm.asarray([[1.0, 2.0], [3.0, 4.0]])
        >>> x.shape, x.dtype.name
        ((2, 2), 'float32')
    """
    wanted = None if dtype is None else as_dtype(dtype)
    obj = held_by(obj) if holders else obj
    if isinstance(obj, Tensor):
        result = astype(obj if device is None else to_device(obj, device), wanted, copy=False)
        if copy is False and result is not obj:
            raise ValueError("copy=False, but another dtype or device needs a copy")
        if result is obj and (copy or (requires_grad and not obj.requires_grad)):
            result = _copy(obj)
    elif copy is False:
        raise ValueError("copy=False, but host data is always copied")
    elif tensors := _tensors_in(obj):
        home = tensors[0].device if device is None else device
        items = [asarray(item, wanted, device=home) for item in obj]
        result = stacked(items if wanted else _exact_beside_doubles(obj, items), 0)
    else:
        result = _from_host(obj, wanted, get_device(device))
    return result.requires_grad_() if requires_grad else result


def _tensors_in(obj: Any) -> list[Tensor]:
    """The tensors in the first innermost list. Looking through all would double the cost."""
    while isinstance(obj, list | tuple) and obj:
        if Tensor in map(type, obj) or isinstance(obj[0], Tensor):
            return [item for item in obj if isinstance(item, Tensor)]
        obj = obj[0]
    return []


def joined(pieces: Sequence[Tensor], axis: int) -> Tensor:
    """Tensors end to end along an axis, in their common dtype. Their other extents are equal."""
    first, dtype = pieces[0].shape, functools.reduce(dtypes.promote, (x.dtype for x in pieces))
    shape = (*first[:axis], sum(piece.shape[axis] for piece in pieces), *first[axis + 1 :])
    return apply(Op.CONCAT, [cast(piece, dtype) for piece in pieces], shape, dtype, axis)


def stacked(pieces: Sequence[Tensor], axis: int) -> Tensor:
    """Tensors of one shape along a new axis, as a list of them becomes."""
    first = pieces[0].shape
    for piece in pieces:
        if piece.shape != first:
            raise ValueError(f"shapes {first} and {piece.shape} cannot be stacked")
    return joined([reshaped(piece, (*first[:axis], 1, *first[axis:])) for piece in pieces], axis)


def _from_host(obj: Any, dtype: DType | None, device: Device) -> Tensor:
    if is_live(obj) and (dtype is None or dtype.is_inexact):
        own = dtypes.complex64 if isinstance(obj, complex | np.complex64) else dtypes.float32
        dtype = dtype or (_DOUBLE_OF[own] if _holds_doubles(obj) else own)
        if own.is_complex:
            _check_keeps_imaginary(own, dtype)
        device.require(dtype)
        return scalar(obj, dtype, device)
    array = host_array(obj, dtype)
    dtype = dtype or as_dtype(array.dtype)
    device.require(dtype)
    if not array.shape:
        return scalar(array.item(), dtype, device)
    return Tensor(upload(array, dtype, device), device)


def host_array(obj: Any, dtype: DType | None) -> Array:
    """Host data in the dtype that its tensor will have."""
    if isinstance(obj, np.ma.MaskedArray):
        raise TypeError("a masked array would lose its mask; pass array.filled(value)")
    array = np.asarray(obj)
    from_python = isinstance(obj, int | float | complex | list | tuple | range)
    if array.dtype.kind in "OUSMm" and not (dtype and array.dtype.kind == "O"):
        raise TypeError(f"cannot make a tensor from {type(obj).__name__} of dtype {array.dtype}")
    if dtype is None:
        dtype = as_dtype(array.dtype)
        if dtype.real is dtypes.float64 and not _holds_doubles(obj):
            dtype = dtypes.complex64 if dtype.is_complex else dtypes.float32
    if array.dtype.kind == "c":
        _check_keeps_imaginary(array.dtype, dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        if dtype is dtypes.bfloat16 and array.dtype.kind in "fiu":
            return cast_array(array, dtype.dtype)
        if dtype.is_integer and array.dtype.kind == "f" and not from_python:
            return cast_array(array, dtype.dtype)  # saturates, as it would on a device
        if dtype.is_integer and from_python:
            return _exact_integers(obj, dtype)
        return np.asarray(array, dtype.dtype)


def _check_keeps_imaginary(source: object, target: DType) -> None:
    if not target.is_complex and target is not dtypes.bool:
        raise TypeError(
            f"converting {source} to {target} would lose the imaginary parts; "
            "take real(), imag() or abs() first"
        )


def _exact_integers(obj: Any, dtype: DType) -> Array:
    """Python numbers as integers. One that does not fit raises, where NumPy 1 would wrap it."""
    if np.__version__.startswith("1."):
        limits = np.iinfo(dtype.dtype)
        fitting = range(limits.min, limits.max + 1)
        for value in np.asarray(obj, object).flat:
            if isinstance(value, int | float) and int(value) not in fitting:
                raise OverflowError(f"Python integer {int(value)} out of bounds for {dtype.name}")
    return np.asarray(obj, dtype.dtype)


def _holds_doubles(obj: Any) -> bool:
    """Whether any part of host data is float64 by its own dtype, and not a Python number."""
    if isinstance(obj, list | tuple | deque):
        return not set(map(type, obj)) <= {bool, int, float, complex} and any(
            map(_holds_doubles, obj)
        )
    if isinstance(obj, int | float | complex):
        return isinstance(obj, np.float64 | np.complex128)
    return np.asarray(obj).dtype.type in (np.float64, np.complex128)


def as_tensor(value: TensorLike, device: Device | None = None) -> Tensor:
    """An operation's argument as a tensor. Host data goes to `device`."""
    if isinstance(value, Tensor):
        return value
    return asarray(value, _weak_float(value), device=device)


def as_tensor_for(value: TensorLike, dtype: DTypeLike | None) -> Tensor:
    """An argument that is to become `dtype`. Python floats do not pass through float32 to it."""
    x = as_tensor(value)
    if dtype is None or x.dtype not in _DOUBLE_OF or not isinstance(value, _UNTYPED):
        return x
    return x if as_dtype(dtype) is x.dtype else asarray(value, _DOUBLE_OF[x.dtype])


def _weak_float(value: TensorLike) -> DType | None:
    """NumPy's float64 scalar is a Python float too, and as an operand it counts as one."""
    return dtypes.of_scalar(value) if isinstance(value, float | complex) else None


def as_tensors(*values: TensorLike, device: Device | None = None) -> list[Tensor]:
    """Several arguments as tensors. Host data goes to `device`, or to that of the first tensor."""
    device = device or common_device(*values)
    return _exact_beside_doubles(values, [as_tensor(value, device) for value in values])


def _exact_beside_doubles(values: Sequence[TensorLike], tensors: list[Tensor]) -> list[Tensor]:
    """If one of `tensors` is float64, convert the Python floats in `values` again, to float64."""
    if all(x._node.dtype.real is not dtypes.float64 for x in tensors):
        return tensors
    return [
        asarray(value, _DOUBLE_OF[x.dtype], device=x.device)
        if x.dtype in _DOUBLE_OF and isinstance(value, _UNTYPED)
        else x
        for value, x in zip(values, tensors, strict=True)
    ]


def weak_scalar(value: Number, dtype: DType, device: Device) -> Tensor:
    """A Python number as an operand.

    An int64 is passed in the smallest type that holds it, which tells the scheduler its range.
    """
    if dtype is dtypes.int64:
        for small in (dtypes.int16, dtypes.int32):
            if small.lowest <= value <= small.highest:
                return cast(scalar(value, small, device), dtype)
    return scalar(value, dtype, device)


def common_device(*values: TensorLike) -> Device:
    """The device of the first tensor among `values`, or the default."""
    for value in values:
        if isinstance(value, Tensor):
            return value._device
    return get_device()


def copy(x: TensorLike) -> Tensor:
    """A tensor with the same value that shares no writes with `x`."""
    x = as_tensor(x)
    return view_of(x, views.reshape(x.shape, x.shape)) if x.requires_grad else x._snapshot()


_copy = copy  # for the functions that have an argument of that name


def astype(
    x: TensorLike,
    dtype: DTypeLike | None,
    /,
    *,
    copy: bool = True,
    device: DeviceLike | None = None,
) -> Tensor:
    """Convert `x` to `dtype`, and with `device` move it there.

    A float becomes an integer by truncation, and NaN becomes 0. Complex numbers do not become real
    ones: take their `real` part. With `copy=False`, a tensor that already fits is returned as it
    is.
    """
    x = as_tensor_for(x, dtype)
    x = x if device is None else to_device(x, device)
    if dtype is None or as_dtype(dtype) is x.dtype:
        return _copy(x) if copy else x
    return cast(x, as_dtype(dtype))


def cast(x: Tensor, dtype: DType) -> Tensor:
    if x._node.dtype is dtype:
        return x
    if x._node.dtype.is_complex:
        _check_keeps_imaginary(x.dtype, dtype)
    x._device.require(dtype)
    return apply(Op.ELEMENTWISE, (x,), x._node.shape, dtype, "cast")


def bitcast(x: Tensor, dtype: DTypeLike) -> Tensor:
    """The same bits read as another dtype of the same width. No gradient passes."""
    dtype = as_dtype(dtype)
    if dtype.itemsize != x.dtype.itemsize or {dtype.kind, x.dtype.kind} & {"bool", "complex"}:
        raise TypeError(f"the bits of {x.dtype} cannot be read as {dtype}")
    x.device.require(dtype)
    return apply(Op.ELEMENTWISE, (x._snapshot(),), x.shape, dtype, "bitcast")


def to_device(x: Tensor, device: DeviceLike) -> Tensor:
    """`x` on another device. It is computed now, and travels through the host."""
    target = get_device(device)
    source = x.device
    if target is source:
        return x
    if x.quantization:
        result = with_blocks_of(x, x.dtype, target)
    else:
        result = asarray(x.numpy(), x.dtype, device=target)
    if x.requires_grad and grad_enabled.get():
        result._history = own_record(
            lambda gradient, _: (to_device(gradient, source),), result.node, [x._history]
        )
    return result


def expand(x: Tensor, shape: Shape) -> Tensor:
    """Broadcast to a shape that is known to fit."""
    return x if x._node.shape == shape else view_of(x, views.broadcast(x._node.shape, shape))
