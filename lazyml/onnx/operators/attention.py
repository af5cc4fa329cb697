"""The standard's Attention operator."""

from __future__ import annotations

from typing import Any

from lazyml import ops
from lazyml.ir import dtypes
from lazyml.nn import functional as F
from lazyml.onnx.graph import Node, dtype_of
from lazyml.onnx.operators.table import (
    operator,
)
from lazyml.tensor.tensor import Tensor


def split_heads(x: Tensor, count: int | None) -> Tensor:
    if x.ndim == 4:
        return x
    if not count:
        raise ValueError("inputs with three axes need q_num_heads and kv_num_heads")
    return x.reshape(*x.shape[:2], count, x.shape[2] // count).swapaxes(1, 2)


def joined_heads(x: Tensor) -> Tensor:
    return x.swapaxes(1, 2).flatten(2)


@operator("Attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    key_counts: Tensor | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    node: Node,
) -> Any:
    """Use the attention kernel, or for options that it lacks, the standard's own definition."""
    heads = split_heads(query, q_num_heads)
    key, value, past = split_heads(key, kv_num_heads), split_heads(value, kv_num_heads), 0
    if past_key is not None and past_value is not None:
        key, value = ops.concat([past_key, key], 2), ops.concat([past_value, value], 2)
        past = past_key.shape[2]
    if (
        softcap
        or any(node.outputs[3:])
        or key_counts is not None
        or max(left_window_size, right_window_size) >= 0
        or query.dtype is not value.dtype
        or (softmax_precision and dtype_of(softmax_precision) is dtypes.float64)
        or (mask is not None and (mask.dtype.is_integer or mask.shape[-1:] != key.shape[2:3]))
    ):
        return NotImplemented
    result = F.scaled_dot_product_attention(
        heads,
        key,
        value,
        mask,
        is_causal=bool(is_causal),
        scale=scale,
        enable_gqa=True,
        query_offset=past if is_causal else None,
    )
    return (result if query.ndim == 4 else joined_heads(result)), key, value
