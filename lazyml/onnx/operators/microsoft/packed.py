"""Operators whose weights have a few bits each, packed into bytes, and a scale for each block.

`onnx.repacking` moves most such weights into lazyml's own formats. They then come with no scales.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from lazyml import ops
from lazyml.ir.sizes import ceil_div
from lazyml.onnx.graph import Node, Value
from lazyml.onnx.operators.microsoft.entry import microsoft, only
from lazyml.onnx.operators.quantization import dequantize
from lazyml.ops.arguments import as_axis
from lazyml.ops.conversion import cast
from lazyml.tensor.tensor import Tensor


def _unpacked(data: Value, bits: int) -> Value:
    """The codes in the bytes along the last axis, lowest bits first."""
    if bits == 8:
        return data
    arange: Any = np.arange if isinstance(data, np.ndarray) else ops.arange
    codes = data[..., None] >> arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
    return codes.reshape(*data.shape[:-1], data.shape[-1] * (8 // bits))


class Blocks(NamedTuple):
    """The operands of a blocked DequantizeLinear, as tensors or as arrays."""

    codes: Value
    scales: Value
    #: Or one number for all.
    zeros: Value
    axis: int
    size: int

    def decoded(self) -> Tensor:
        zeros = ops.asarray(self.zeros)
        return dequantize(self.codes, self.scales, zeros, axis=self.axis, block_size=self.size)


def matrix_blocks(
    data: Value,
    scales: Value,
    zeros: Value,
    *,
    k: int,
    n: int,
    block_size: int,
    bits: int = 4,
    **_: Any,
) -> Blocks:
    """The (n, k) weight of MatMulNBits."""
    count = ceil_div(k, block_size)
    if scales is None or (scales.size, data.size * 8) != (n * count, n * count * block_size * bits):
        raise ValueError(f"the weight and its scales are not {n} rows of {count} blocks")
    scales = scales.reshape(n, count)
    if zeros is None:
        zeros = 1 << bits - 1
    elif zeros.dtype == np.uint8:
        zeros = _unpacked(zeros.reshape(n, -1), bits)[:, : scales.shape[1]]
    else:
        zeros = zeros.reshape(scales.shape)
    return Blocks(_unpacked(data.reshape(n, -1), bits)[:, :k], scales, zeros, 1, block_size)


def table_blocks(
    data: Value,
    scales: Value,
    zeros: Value,
    *,
    bits: int = 4,
    block_size: int = 128,
    quantize_axis: int = 1,
    **_: Any,
) -> Blocks:
    """The table of GatherBlockQuantized. One of 4-bit integers has been widened to int8."""
    if data.dtype != np.uint8:
        return Blocks(data, scales, 0 if zeros is None else zeros, quantize_axis, block_size)
    zeros = 1 << bits - 1 if zeros is None else _unpacked(zeros, bits)[..., : scales.shape[-1]]
    return Blocks(_unpacked(data, bits), scales, zeros, quantize_axis, block_size)


def _refuses(node: Node) -> str | None:
    if node.attributes.get("block_size", 1) < 1:
        return f"{node.op} without blocks"
    if (bits := node.attributes.get("bits", 4)) not in (2, 4, 8):
        return f"{node.op} with {bits} bits"
    return only(weight_prepacked=0)(node)


@microsoft("MatMulNBits", refuses=_refuses)
def matmul_bits(
    a: Tensor,
    weight: Tensor,
    scales: Tensor | None,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    k: int,
    n: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    """`accuracy_level` permits a rounding of `a`, which is not done."""
    if not weight.size:
        weight = ops.zeros((n, k), a.dtype)
    elif not weight.dtype.is_float:
        blocks = matrix_blocks(weight, scales, zeros, k=k, n=n, block_size=block_size, bits=bits)
        if groups is not None:  # each column names its block
            zeros = blocks.zeros if zeros is None else blocks.zeros[:, groups[:k]]
            blocks = Blocks(blocks.codes, blocks.scales[:, groups[:k]], zeros, 1, 1)
        weight = blocks.decoded()
    product = a @ cast(weight, a.dtype).mT
    return product if bias is None else product + bias


@microsoft("GatherBlockQuantized", refuses=_refuses)
def gather_blocks(
    table: Tensor,
    indices: Tensor,
    scales: Tensor | None,
    zeros: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """An index out of range gives zeros."""
    if scales is not None:
        layout = {"bits": bits, "block_size": block_size, "quantize_axis": quantize_axis}
        table = table_blocks(table, scales, zeros, **layout).decoded()
    axis = as_axis(gather_axis, table.ndim)
    inside = (indices >= -table.shape[axis]) & (indices < table.shape[axis])
    rows = ops.take(table, ops.where(inside, indices, 0), axis)
    return ops.where(inside.reshape(*indices.shape, *[1] * (table.ndim - axis - 1)), rows, 0)
