"""The arguments of linear algebra: their shapes, and the dtype in which the work is done."""

from __future__ import annotations

from numpy.linalg import LinAlgError

from lazyml.ir import dtypes
from lazyml.ir.dtypes import DType
from lazyml.ops.conversion import TensorLike, as_tensor, cast
from lazyml.tensor.support import require_doubles
from lazyml.tensor.tensor import Tensor


def matrices(x: TensorLike, action: str) -> Tensor:
    a = as_tensor(x)
    if a.ndim < 2:
        raise LinAlgError(f"{action} needs at least two axes, not shape {a.shape}")
    return a


def squares(x: TensorLike, action: str) -> Tensor:
    a = matrices(x, action)
    if a.shape[-1] != a.shape[-2]:
        raise LinAlgError(f"{action} needs square matrices, not shape {a.shape}")
    return a


def result_dtype(x: Tensor, *others: Tensor) -> DType:
    """The operands' common dtype. Integers give float32, as they do in a division."""
    dtype = x.dtype
    for other in others:
        dtype = dtypes.promote(dtype, other.dtype)
    return dtype if dtype.is_inexact else dtypes.float32


def working(x: Tensor, dtype: DType) -> Tensor:
    """`x` in the dtype in which results of `dtype` are computed: at least float32."""
    if dtype.real is dtypes.float64:
        require_doubles(x.device, "linear algebra")
    elif not dtype.is_complex:
        dtype = dtypes.float32
    return cast(x, dtype)


def widest(x: Tensor, dtype: DType) -> Tensor:
    """The same in double precision if the device has it, for work that must decide a rank.

    In single precision, a singular value that is truly 0 cannot be told from one of 1e-7.
    """
    if dtypes.float64 in x.device.capabilities.dtypes:
        dtype = dtypes.complex128 if dtype.is_complex else dtypes.float64
    return working(x, dtype)
