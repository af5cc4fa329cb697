"""Quantised tensors.

One is an ordinary floating-point tensor whose node decodes a buffer of blocks. That node is never
computed into memory, not even by `realize`: each kernel that reads it decodes what it needs.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from lazyml.ir import dtypes
from lazyml.ir.blocks import BlockFormat, Fields, as_format
from lazyml.ir.dtypes import DType, DTypeLike, as_dtype
from lazyml.ir.node import Node, Op, under_reshapes
from lazyml.ir.views import Shape
from lazyml.ops import ggml
from lazyml.ops.creation import TensorLike, as_tensor, cast, copy
from lazyml.runtime.device import Device
from lazyml.runtime.registry import DeviceLike, get_device
from lazyml.tensor.building import apply
from lazyml.tensor.realize import Array, download, upload
from lazyml.tensor.tensor import Tensor

_ENCODED = ("Q8_0", "Q4_0")


def quantize(x: TensorLike, format: str) -> Tensor:
    """`x` rounded to blocks of "Q8_0" or "Q4_0" along its last axis, with ggml's very bits.

    The result has the shape and dtype of `x`, but float32 for float64, and no gradient history. It
    is made at once, on the host, because devices do not divide exactly enough to break ties as ggml
    does.
    """
    x, kind = as_tensor(x), encodable_format(format)
    x = cast(x, dtypes.float32) if x.dtype is dtypes.float64 else x
    _check_dtype(x.dtype)
    if not x.ndim or x.shape[-1] % kind.block_size:
        raise ValueError(
            f"{kind} makes blocks of {kind.block_size} along the last axis, "
            f"and the shape {x.shape} does not divide into them"
        )
    return _from_fields(kind, ggml.encode(kind, x.numpy()), x.shape, x.dtype, x.device)


def encodable_format(name: str) -> BlockFormat:
    kind = as_format(name)
    if kind.name not in _ENCODED:
        raise ValueError(f"lazyml reads {kind}, but only quantises to {' and '.join(_ENCODED)}")
    return kind


def dequantize(x: TensorLike) -> Tensor:
    """The values of `x` as a plain tensor, which takes up its full size once it is realised."""
    x = as_tensor(x)
    if under_reshapes(x.node).op is not Op.DEQUANTIZE:
        return copy(x)
    return apply(Op.ELEMENTWISE, (x,), x.shape, x.dtype, "cast")


def from_blocks(
    data: Any, format: str, dtype: DTypeLike = dtypes.float32, *, device: DeviceLike | None = None
) -> Tensor:
    """A quantised tensor from ggml's bytes: a uint8 array whose last axis is a row's blocks."""
    kind, array, home = as_format(format), np.asarray(data), get_device(device)
    _check_dtype(as_dtype(dtype))
    if array.dtype != np.uint8 or not array.ndim or array.shape[-1] % kind.block_bytes:
        raise ValueError(
            f"rows of {kind} are multiples of {kind.block_bytes} bytes of uint8, "
            f"and this is {array.dtype} of shape {array.shape}"
        )
    blocks = ggml.Blocks(kind, array)
    return _from_fields(kind, ggml.to_fields(blocks), blocks.shape, as_dtype(dtype), home)


def to_blocks(x: Tensor) -> Array:
    """The bytes that ggml has for a quantised tensor; the inverse of `from_blocks`."""
    node = x.node
    if node.op is not Op.DEQUANTIZE:
        raise ValueError("this tensor is not quantised; a view or a result of one is not either")
    fields = node.arg.unpack(download(node.inputs[0], x.device), node.size)
    return ggml.from_fields(node.arg, fields, node.shape).data


def with_blocks_of(x: Tensor, dtype: DType, device: Device) -> Tensor:
    """The blocks of a quantised tensor on some device, decoded to some dtype."""
    _check_dtype(dtype)
    device.require(dtype)
    node = x.node
    (words,) = node.inputs
    if device is not x.device:
        words = upload(download(words, x.device), words.dtype, device)
    return Tensor(Node(Op.DEQUANTIZE, (words,), node.shape, dtype, node.arg), device)


def _from_fields(
    format: BlockFormat, fields: Fields, shape: Shape, dtype: DType, device: Device
) -> Tensor:
    device.require(dtype)
    words = upload(format.pack(fields), dtypes.uint32, device)
    return Tensor(Node(Op.DEQUANTIZE, (words,), shape, dtype, format), device)


def _check_dtype(dtype: DType) -> None:
    if dtype not in (dtypes.float32, *dtypes.HALVES):
        raise TypeError(f"a quantised tensor is float32, float16 or bfloat16, not {dtype}")
