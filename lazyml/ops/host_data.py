"""Tensors from text, raw bytes and iterators, and tensors as text. NumPy does the work."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from lazyml.ir.dtypes import DTypeLike
from lazyml.ops.conversion import TensorLike, as_tensor, asarray
from lazyml.runtime.registry import DeviceLike
from lazyml.tensor import tracing
from lazyml.tensor.realize import Array
from lazyml.tensor.tensor import Tensor

#: UTF-8, with or without the mark that spreadsheets put first.
_TEXT = "utf-8-sig"


def _tensor(array: Array, dtype: Any, device: DeviceLike | None) -> Tensor:
    """Host data as a tensor. NumPy knows a posit or a fixed-point dtype only as float64."""
    return asarray(array, dtype if getattr(dtype, "is_format", False) else None, device=device)


def _stored(array: Array, dtype: Any, device: DeviceLike | None) -> Tensor:
    """Elements that were read as raw bytes, in the `storage` of a posit or fixed-point dtype."""
    x = asarray(array, device=device)
    return x.view(dtype).copy() if getattr(dtype, "is_format", False) else x


def frombuffer(
    buffer: Any,
    dtype: DTypeLike = float,
    count: int = -1,
    offset: int = 0,
    *,
    device: DeviceLike | None = None,
) -> Tensor:
    """A vector that is a copy of `count` elements, from `offset` bytes into a buffer."""
    array = np.frombuffer(buffer, getattr(dtype, "storage", dtype), count, offset)
    return _stored(array, dtype, device)


def fromfile(
    file: Any,
    dtype: DTypeLike = float,
    count: int = -1,
    sep: str = "",
    offset: int = 0,
    *,
    device: DeviceLike | None = None,
) -> Tensor:
    """A vector from the raw bytes of a file, or with a separator `sep`, from its text."""
    tracing.give_up("it reads a file")
    if sep:
        return _tensor(np.fromfile(file, dtype, count, sep, offset), dtype, device)
    array = np.fromfile(file, getattr(dtype, "storage", dtype), count, sep, offset)
    return _stored(array, dtype, device)


def fromstring(
    string: str,
    dtype: DTypeLike = float,
    count: int = -1,
    *,
    sep: str,
    device: DeviceLike | None = None,
) -> Tensor:
    """A vector of the numbers in a text, which `sep` separates."""
    return _tensor(np.fromstring(string, dtype, count, sep=sep), dtype, device)


def fromiter(
    iter: Iterable[Any], dtype: DTypeLike, count: int = -1, *, device: DeviceLike | None = None
) -> Tensor:
    """A vector of the first `count` numbers of an iterable, by default all."""
    return _tensor(np.fromiter(iter, dtype, count), dtype, device)


def loadtxt(
    fname: Any, dtype: DTypeLike = float, *, device: DeviceLike | None = None, **options: Any
) -> Tensor:
    """A table of numbers from a text file, in float64 by default, so that no digit is lost.

    The options are those of NumPy's `loadtxt`, such as `delimiter`, `skiprows` and `usecols`.
    """
    tracing.give_up("it reads a file")
    return _tensor(np.loadtxt(fname, dtype, **{"encoding": _TEXT, **options}), dtype, device)


def genfromtxt(
    fname: Any, dtype: DTypeLike = float, *, device: DeviceLike | None = None, **options: Any
) -> Tensor:
    """Like `loadtxt`, with NaN for missing values. The options are those of NumPy's."""
    tracing.give_up("it reads a file")
    return _tensor(np.genfromtxt(fname, dtype, **{"encoding": _TEXT, **options}), dtype, device)


def savetxt(fname: Any, x: TensorLike, /, fmt: Any = "%.18e", **options: Any) -> None:
    """Write a vector or a matrix as text. The options are those of NumPy's `savetxt`."""
    tracing.give_up("it writes a file")
    np.savetxt(fname, np.asarray(x), fmt, **options)


def array2string(a: TensorLike, **options: Any) -> str:
    """The elements as text. The options are NumPy's, such as `precision` and `separator`."""
    return np.array2string(np.asarray(a), **options)


def array_str(a: TensorLike, **options: Any) -> str:
    """The elements as NumPy's `print` shows them. The options are those of its `array_str`."""
    return np.array_str(np.asarray(a), **options)


def array_repr(arr: TensorLike, **options: Any) -> str:
    """The `repr` of a tensor, under some of the options of `set_printoptions`."""
    with np.printoptions(**options):
        return repr(as_tensor(arr))


def set_printoptions(precision: int | None = None, **options: Any) -> None:
    """Set how tensors are printed. The options are NumPy's, and hold for its arrays too."""
    tracing.give_up("it sets the options for printing")
    np.set_printoptions(precision, **options)


def get_printoptions() -> dict[str, Any]:
    """The present options of `set_printoptions`."""
    return dict(np.get_printoptions())


def printoptions(precision: int | None = None, **options: Any) -> AbstractContextManager[Any]:
    """Change the options of `set_printoptions` for a `with` block."""
    return np.printoptions(precision, **options)
