"""Brings the operands of an elementwise function to one dtype and one shape.

Python scalars are *weak*: they take the dtype of the tensors beside them, where their kind fits it.
"""

from __future__ import annotations

import numpy as np

from lazyml.ir import dtypes
from lazyml.ir.dtypes import DType
from lazyml.ir.elementwise import COMPLEX_FUNCTIONS
from lazyml.ir.node import Op
from lazyml.ops.arguments import broadcast_shapes
from lazyml.ops.conversion import (
    TensorLike,
    as_tensors,
    cast,
    common_device,
    expand,
    weak_scalar,
)
from lazyml.runtime.device import Device
from lazyml.tensor.building import apply
from lazyml.tensor.support import complex_refusal
from lazyml.tensor.tensor import Tensor

WEAK = (int, float, complex)
_READY = (Tensor, *WEAK)


def promoted_dtype(*values: TensorLike) -> DType:
    """The common dtype of tensors and Python scalars."""
    dtype = None
    for value in values:
        if isinstance(value, Tensor):
            own = value._node.dtype
            dtype = own if dtype is None or dtype is own else dtypes.promote(dtype, own)
    weak = dtype is not None
    for value in values:
        if not isinstance(value, Tensor):
            if dtype is not None and weak:
                dtype = dtypes.promote_weak(dtype, value)
            else:
                dtype = dtypes.promote(dtype or dtypes.bool, dtypes.of_scalar(value))
    assert dtype is not None
    return dtype


def in_domain(name: str, domain: str, dtype: DType) -> DType:
    """The dtype in which a function works on operands of `dtype`."""
    if dtype.is_complex:
        if name not in COMPLEX_FUNCTIONS:
            raise complex_refusal("ordering" if name.startswith("less") else name, dtype)
        return dtype
    if domain == "float":
        return dtype if dtype.is_float else dtypes.float32
    is_bool = dtype is dtypes.bool
    if (domain in ("number", "integer") and is_bool) or (
        domain in ("bits", "integer") and dtype.is_float
    ):
        raise TypeError(f"{name} is not defined for {dtype}; convert with astype")
    return dtype


def as_python_scalar(value: TensorLike) -> TensorLike:
    """A NumPy scalar as the Python number of the same value."""
    is_typed = isinstance(value, np.generic) and not isinstance(value, float | complex)
    return value.item() if is_typed and value.dtype.kind in "biufcV" else value


def prepare(values: tuple[TensorLike, ...], device: Device | None = None) -> list[TensorLike]:
    """Make tensors of all but scalars, which are weak. Alone, NumPy's scalars keep their dtypes."""
    if all(isinstance(value, _READY) for value in values):
        return list(values)
    if not all(isinstance(value, (*WEAK, np.generic)) for value in values):
        values = tuple(map(as_python_scalar, values))
    arrays = [value for value in values if not isinstance(value, WEAK)]
    tensors = iter(as_tensors(*arrays, device=device))
    return [value if isinstance(value, WEAK) else next(tensors) for value in values]


def in_dtype(values: list[TensorLike], dtype: DType, *others: TensorLike) -> list[Tensor]:
    device = common_device(*values, *others)
    device.require(dtype)
    return [
        cast(v, dtype) if isinstance(v, Tensor) else weak_scalar(v, dtype, device) for v in values
    ]


def apply_broadcast(name: str, operands: list[Tensor], dtype: DType) -> Tensor:
    shape = broadcast_shapes(*[operand._node.shape for operand in operands])
    expanded = [expand(operand, shape) if operand._node.shape else operand for operand in operands]
    return apply(Op.ELEMENTWISE, expanded, shape, dtype, name)
