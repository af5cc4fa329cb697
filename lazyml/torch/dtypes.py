"""PyTorch's dtypes and ours."""

from __future__ import annotations

import torch

from lazyml.ir import dtypes
from lazyml.ir.dtypes import DType

_NAMES = (
    "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 "
    "float16 bfloat16 float32 float64 complex64 complex128"
).split()
_OURS: dict[torch.dtype, DType] = {getattr(torch, x): getattr(dtypes, x) for x in _NAMES}
_THEIRS = {dtype: original for original, dtype in _OURS.items()}


def ours(dtype: torch.dtype) -> DType:
    if dtype not in _OURS:
        raise NotImplementedError(f"the lazyml device has no tensors of {dtype}")
    return _OURS[dtype]


def theirs(dtype: DType) -> torch.dtype:
    if dtype not in _THEIRS:
        raise TypeError(f"PyTorch has no dtype {dtype}; convert the tensor with astype first")
    return _THEIRS[dtype]
