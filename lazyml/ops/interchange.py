"""Handing tensors to other libraries, and taking theirs. Both go through the host."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

from lazyml.ir import dtypes
from lazyml.ops.conversion import asarray, held_by
from lazyml.runtime.registry import DeviceLike
from lazyml.tensor.tensor import Tensor

#: DLPack's device type and number for host memory.
HOST = (1, 0)
_UNSIGNED, _BFLOAT = 1, 4


class _Description(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
    )


class _VersionedDescription(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("tensor", _Description),
    )


def _description(capsule: Any) -> Any:
    """What a capsule describes. NumPy has no bfloat16, so we relabel it as uint16 on the way."""
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    name = name_of(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    address = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)
    if name == b"dltensor":
        return _Description.from_address(address)
    if name == b"dltensor_versioned":
        return _VersionedDescription.from_address(address).tensor
    raise BufferError(f"a capsule named {name!r} holds no unused DLPack tensor")


def to_dlpack(
    x: Tensor,
    stream: Any,
    max_version: tuple[int, int] | None,
    dl_device: tuple[int, int] | None,
    copy: bool | None,
) -> Any:
    if copy is False:
        raise BufferError("copy=False, but a lazyml tensor is always exported as a copy")
    if stream is not None or tuple(dl_device or HOST) != HOST:
        raise BufferError("a lazyml tensor can only be exported to host memory, with no stream")
    array = x.numpy().view(np.uint16) if x.dtype is dtypes.bfloat16 else x.numpy()
    versioned = max_version is not None and np.lib.NumpyVersion(np.__version__) >= "2.1.0"
    capsule = array.__dlpack__(max_version=max_version) if versioned else array.__dlpack__()
    if x.dtype is dtypes.bfloat16:
        _description(capsule).code = _BFLOAT
    return capsule


class _Exported:
    """Shows NumPy a capsule that has been made already."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **options: Any) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return HOST


def from_dlpack(x: Any, /, *, device: DeviceLike | None = None, copy: bool | None = None) -> Tensor:
    """A copy of another library's array, in its own dtype."""
    if isinstance(x := held_by(x), Tensor):
        return asarray(x, device=device, copy=copy)
    on_host = x.__dlpack_device__()[0] == HOST[0]
    if copy is False:
        raise BufferError("copy=False, but lazyml always copies the arrays of other libraries")
    if not isinstance(x, np.ndarray):
        capsule = x.__dlpack__() if on_host else x.__dlpack__(dl_device=HOST, copy=True)
        description = _description(capsule)
        is_bfloat = description.code == _BFLOAT
        if is_bfloat:
            description.code = _UNSIGNED
        x = np.from_dlpack(_Exported(capsule))
        x = x.view(dtypes.bfloat16.dtype) if is_bfloat else x
    return asarray(x, device=device)


def call_numpy(function: Callable[..., Any], arguments: Any, options: dict[str, Any]) -> Any:
    """Run one of NumPy's functions on host copies of the tensors among its arguments."""

    def on_host(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(on_host, value))
        if not isinstance(value, Tensor):
            return value
        if function in (np.shape, np.ndim, np.size):
            return np.broadcast_to(0, value.shape)
        array = value.numpy()
        array.flags.writeable = False  # a write to the copy would be lost
        return array

    def thawed(result: Any) -> Any:
        is_frozen = isinstance(result, np.ndarray) and not result.flags.writeable
        return result.copy() if is_frozen else result

    named = {name: on_host(value) for name, value in options.items()}
    return thawed(function(*on_host(arguments), **named))
