"""NumPy's questions about objects and dtypes, and about the storage that tensors share."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from lazyml.ir import dtypes
from lazyml.ir.dtypes import DType, DTypeLike, as_dtype
from lazyml.ops.compound_elementwise import array_equal
from lazyml.ops.conversion import TensorLike, as_tensor, as_tensors
from lazyml.ops.creation import arange, zeros
from lazyml.ops.operands import inexact
from lazyml.ops.tiling import broadcast_arrays
from lazyml.tensor.aliasing import alias_of, holder, steps_from_holder
from lazyml.tensor.lens import Lens
from lazyml.tensor.tensor import Tensor


def isscalar(element: Any) -> bool:
    """Whether `element` is a Python or NumPy scalar. A tensor is not, even with no axes."""
    return bool(np.isscalar(element))


def iterable(y: Any) -> bool:
    """Whether `y` can be iterated over. A tensor with no axes cannot."""
    return bool(np.iterable(y))


def issubdtype(arg1: Any, arg2: Any) -> bool:
    """Whether a dtype is another, or belongs to one of NumPy's classes such as `np.floating`.

    bfloat16, posits and fixed point count as floating.
    """
    if not isinstance(arg1, DType):
        return bool(np.issubdtype(arg1, arg2))
    if arg1 is dtypes.bfloat16 or arg1.is_format:
        return arg2 is arg1 or any(arg2 is kind for kind in np.floating.__mro__)
    return not getattr(arg2, "is_format", False) and bool(np.issubdtype(arg1.dtype, arg2))


def promote_types(type1: DTypeLike, type2: DTypeLike, /) -> DType:
    """The dtype in which tensors of two dtypes are added. Only float64 itself gives float64."""
    return dtypes.promote(as_dtype(type1), as_dtype(type2))


def common_type(*arrays: TensorLike) -> DType:
    """The floating-point or complex dtype that all the tensors promote to."""
    kinds = (inexact(as_tensor(x).dtype) for x in arrays)
    return functools.reduce(dtypes.promote, kinds) if arrays else dtypes.float16


def min_scalar_type(a: TensorLike, /) -> DType:
    """The smallest dtype of its kind whose range holds a number. With axes, `a` gives its own."""
    if isinstance(a, Tensor) and a.ndim:
        return a.dtype
    return as_dtype(np.min_scalar_type(a.item() if isinstance(a, Tensor) else a))


def array_equiv(a1: TensorLike, a2: TensorLike) -> bool:
    """Whether two tensors broadcast, and are then equal. It waits for the device."""
    tensors = as_tensors(a1, a2)
    try:
        first, second = broadcast_arrays(*tensors)
    except ValueError:
        return False
    return array_equal(first, second)


def may_share_memory(a: TensorLike, b: TensorLike, /) -> bool:
    """Whether two tensors are views of one storage, even if of different elements."""
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return bool(a.size and b.size) and holder(a) is holder(b)
    return not (isinstance(a, Tensor) or isinstance(b, Tensor)) and bool(np.may_share_memory(a, b))


def _positions(x: Tensor) -> Tensor:
    """Where in its storage each element of a view lies."""
    base = holder(x)
    positions = arange(base.size, device=x.device).reshape(base.shape)
    for view, offsets, _ in steps_from_holder(x):
        if isinstance(view, Lens) and view.dtype is not view.source_dtype:
            raise NotImplementedError("for a view in another dtype, use may_share_memory")
        positions = alias_of(positions, view, *offsets)
    return positions


def shares_memory(a: TensorLike, b: TensorLike, /) -> bool:
    """Whether a write to some element of one tensor would show in the other."""
    if not may_share_memory(a, b):
        return False
    if not isinstance(a, Tensor):
        return bool(np.shares_memory(a, b))
    shown = zeros(holder(a).size, dtypes.bool, device=a.device)
    shown[_positions(a)] = True
    return bool(shown[_positions(b)].any())
