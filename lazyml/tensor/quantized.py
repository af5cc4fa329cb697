"""How a quantised tensor is stored: a buffer of blocks, under a node that decodes them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from lazyml.ir import dtypes, ggml
from lazyml.ir.blocks import BlockFormat, Fields, as_format
from lazyml.ir.dtypes import DType, DTypeLike, as_dtype
from lazyml.ir.node import Node, Op
from lazyml.ir.repacking import repacking
from lazyml.ir.views import Shape
from lazyml.runtime.device import Device
from lazyml.runtime.registry import DeviceLike, get_device
from lazyml.tensor import filling
from lazyml.tensor.realize import Array, download, realize_nodes, upload
from lazyml.tensor.tensor import Tensor


def to_blocks(x: Tensor) -> Array:
    """The bytes that ggml has for a quantised tensor; the inverse of `from_blocks`."""
    node = x.node
    if node.op is not Op.DEQUANTIZE:
        raise ValueError("this tensor is not quantised; a view or a result of one is not either")
    fields = node.arg.unpack(download(node.inputs[0], x.device), node.size)
    return ggml.from_fields(node.arg, fields, node.shape).data


def with_blocks_of(x: Tensor, dtype: DType, device: Device) -> Tensor:
    """The blocks of a quantised tensor on some device, decoded to some dtype."""
    check_dtype(dtype)
    device.require(dtype)
    node = x.node
    (words,) = node.inputs
    if device is not x.device:
        words = upload(download(words, x.device), words.dtype, device)
    return Tensor(Node(Op.DEQUANTIZE, (words,), node.shape, dtype, node.arg), device)


def from_fields(
    format: BlockFormat, fields: Fields, shape: Shape, dtype: DType, device: Device
) -> Tensor:
    device.require(dtype)
    words = upload(format.pack(fields), dtypes.uint32, device)
    return Tensor(Node(Op.DEQUANTIZE, (words,), shape, dtype, format), device)


def check_dtype(dtype: DType) -> None:
    if dtype not in (dtypes.float32, *dtypes.HALVES):
        raise TypeError(f"a quantised tensor is float32, float16 or bfloat16, not {dtype}")


def from_blocks(
    data: Any, format: str, dtype: DTypeLike = dtypes.float32, *, device: DeviceLike | None = None
) -> Tensor:
    """A quantised tensor from ggml's bytes: a uint8 array whose last axis is a row's blocks."""
    kind, array, home = as_format(format), np.asarray(data), get_device(device)
    check_dtype(as_dtype(dtype))
    if array.dtype != np.uint8 or not array.ndim or array.shape[-1] % kind.block_bytes:
        raise ValueError(
            f"rows of {kind} are multiples of {kind.block_bytes} bytes of uint8, "
            f"and this is {array.dtype} of shape {array.shape}"
        )
    blocks, dtype = ggml.Blocks(kind, array), as_dtype(dtype)
    if not filling.is_large(math.prod(blocks.shape)):
        return from_fields(kind, ggml.to_fields(blocks), blocks.shape, dtype, home)
    home.require(dtype)
    return Tensor(Node(Op.DEQUANTIZE, (_planes(blocks, home),), blocks.shape, dtype, kind), home)


def _planes(blocks: ggml.Blocks, device: Device) -> Node:
    """A buffer with the planes of many blocks. Each piece of them gives a part of every plane."""
    format = blocks.format
    starts, count = format.planes(math.prod(blocks.shape))
    words = filling.Filling(count, dtypes.uint32, device)
    rows = blocks.data.reshape(-1, format.block_bytes)
    for first, piece in filling.pieces(rows, format.block_size):
        size = len(piece) * format.block_size
        places = [start + first // plane.span * plane.bits // 32 for plane, start in starts.items()]
        if filling.has_kernels(device, size):
            words.write(dict(zip(places, _repacked(format, piece, device), strict=True)))
        else:
            packed = format.pack(ggml.to_fields(ggml.Blocks(format, piece)))
            _, *cuts = format.planes(size)[0].values()
            for place, part in zip(places, np.split(packed, cuts), strict=True):
                words.send(place, part)
    return words.result((count,))


def _repacked(format: BlockFormat, rows: Array, device: Device) -> list[Node]:
    """The planes of some blocks. They are computed now, by a plan that all tensors share."""
    body = repacking(format, len(rows))
    data = upload(rows, dtypes.uint8, device)
    whole = Node(Op.COMPOSITE, (data,), body.results[0].shape, dtypes.uint32, body)
    planes = [Node(Op.RESULT, (whole,), x.shape, x.dtype, n) for n, x in enumerate(body.results)]
    realize_nodes(planes, device)
    return planes
