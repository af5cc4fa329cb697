"""Attention, in onnxruntime's three forms, and rotary embeddings."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from lazyml import ops
from lazyml.ir import dtypes
from lazyml.nn import functional as F
from lazyml.onnx.operators.attention import joined_heads, split_heads
from lazyml.onnx.operators.indexing import write_cache
from lazyml.onnx.operators.microsoft.entry import microsoft, only
from lazyml.onnx.operators.microsoft.quantized import matmul_to_float
from lazyml.onnx.operators.table import Static, integer
from lazyml.ops.conversion import cast
from lazyml.tensor.tensor import Tensor


def _parts(x: Tensor, widths: Sequence[int]) -> list[Tensor]:
    if sum(widths) != x.shape[-1]:
        raise ValueError(f"queries, keys and values of widths {widths} do not make up {x.shape}")
    return ops.split(x, list(itertools.accumulate(widths))[:-1], -1)


def _visible(mask: Tensor, batch: int, queries: int, keys: int) -> Tensor:
    """Which keys each query sees, from any of the forms that a mask may take."""
    if mask.ndim == 4:  # a square for the longest sequence
        return mask[:, :, keys - queries : keys, :keys] > 0
    if mask.ndim > 1:
        return (mask[:, None, None] if mask.ndim == 2 else mask[:, None]) > 0
    if len(mask) not in (batch, 2 * batch, 3 * batch + 2):
        raise ValueError(f"a mask of shape {mask.shape} does not fit {batch} sequences")
    # Where each sequence ends. Then where it starts, or offsets that follow from the ends.
    bounds, places = mask.reshape(-1, 1, 1, 1), ops.arange(keys, dtype=mask.dtype)
    before_end = places < bounds[:batch]
    return before_end & (places >= bounds[batch:]) if len(mask) == 2 * batch else before_end


def _attend(
    operands: Sequence[Tensor],
    past: Sequence[Tensor],
    mask: Tensor | None,
    bias: Tensor | None,
    *,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
    **refused_at_load: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and the keys and values with the past's before them."""
    query, key, value = operands
    if past:
        key, value = ops.concat([past[0], key], 2), ops.concat([past[1], value], 2)
    if mask is not None:
        visible = _visible(mask, len(query), query.shape[2], key.shape[2])
        penalty = ops.where(visible, 0.0, mask_filter_value)
        bias = penalty if bias is None else penalty + bias
    is_causal = bool(unidirectional) and query.shape[2] > 1
    offset = past[0].shape[2] if past and is_causal else None
    result = F.scaled_dot_product_attention(
        query, key, value, bias, is_causal=is_causal, scale=scale or None, query_offset=offset
    )
    return joined_heads(result), key, value


def _attend_to_itself(
    projected: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    bias: Tensor | None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    parts = _parts(projected, qkv_hidden_sizes or [projected.shape[-1] // 3] * 3)
    operands = [split_heads(part, num_heads) for part in parts]
    result, key, value = _attend(
        operands, () if past is None else list(past), mask, bias, **options
    )
    return result, ops.stack([key, value]) if key.shape == value.shape else None


_PLAIN = only(do_rotary=0, past_present_share_buffer=0)


@microsoft("Attention", refuses=_PLAIN)
def attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_length: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    projected = x @ weight if bias is None else x @ weight + bias
    return _attend_to_itself(projected, mask, past, score_bias, **options)


@microsoft("QAttention", refuses=_PLAIN)
def attention_quantized(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    projected = matmul_to_float(x, weight, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _attend_to_itself(projected, mask, past, None, **options)


@microsoft("MultiHeadAttention", refuses=only(inputs=8, outputs=3))
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Tensor, ...]:
    operands = []
    for x in (x for x in (query, key, value) if x is not None):
        # With five axes, it is (batch, sequence, heads, two or three operands, depth).
        operands += [part.flatten(2) for part in ops.unstack(x, axis=3)] if x.ndim == 5 else [x]
    if len(operands) != 3:
        raise ValueError(f"it needs a query, a key and a value, and has {len(operands)} operands")
    if bias is not None:
        width = operands[0].shape[-1]
        shifts = _parts(bias, [width, width, len(bias) - 2 * width])
        # Keys and values that are split into heads come from a cache, and have had theirs.
        operands = [x + b if x.ndim == 3 else x for x, b in zip(operands, shifts, strict=True)]
    return _attend(
        [split_heads(x, num_heads) for x in operands],
        [x for x in (past_key, past_value) if x is not None],
        mask,
        score_bias,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
    )


def _rotated(x: Tensor, places: Tensor, cosines: Tensor, sines: Tensor, interleaved: int) -> Tensor:
    """Turn pairs of the first features in (batch, heads, sequence, depth)."""
    cos, sin = (cast(table[places][:, None], x.dtype) for table in (cosines, sines))
    count, axis = cos.shape[-1], -1 if interleaved else -2
    pairs = x[..., : 2 * count].reshape(*x.shape[:3], *((count, 2) if interleaved else (2, count)))
    a, b = ops.unstack(pairs, axis=axis)
    turned = ops.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(3)
    return turned if turned.shape == x.shape else ops.concat([turned, x[..., 2 * count :]], -1)


@microsoft("RotaryEmbedding", refuses=only(is_packed_batching=0, scale=1.0))
def rotate(
    x: Tensor,
    places: Tensor,
    cosines: Tensor,
    sines: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    heads = split_heads(x, num_heads or x.shape[-1] // (2 * cosines.shape[1]))
    if places.ndim < 2:  # where the sequence starts
        places = places.reshape(1, 1) + ops.arange(heads.shape[2])
    count = (rotary_embedding_dim or heads.shape[-1]) // 2
    result = _rotated(heads, places, cosines[:, :count], sines[:, :count], interleaved)
    return result if x.ndim == 4 else joined_heads(result)


def _with_sinks(
    key: Tensor, value: Tensor, scores: Tensor, sinks: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """One more key, whose score is the head's sink and whose value is zero."""
    rows = (len(scores), len(sinks), scores.shape[2])
    scores = ops.broadcast_to(scores, (*rows, key.shape[2]))
    last = ops.broadcast_to(cast(sinks, scores.dtype)[:, None, None], (*rows, 1))
    widths = [(0, 0), (0, 0), (0, 1), (0, 0)]
    return ops.pad(key, widths), ops.pad(value, widths), ops.concat([scores, last], -1)


@microsoft(
    "GroupQueryAttention",
    refuses=only(
        inputs=12, outputs=3, k_quant_type="NONE", v_quant_type="NONE", sliding_window_cache=0
    ),
)
def grouped_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_places: Tensor,
    longest: Static,
    cosines: Tensor | None = None,
    sines: Tensor | None = None,
    position_ids: Tensor | None = None,
    score_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> tuple[Tensor, ...]:
    """Each sequence has its own length, and its tokens lie at the start of the cache.

    The cache grows to `longest`, unless it has that room already.
    """
    counts = (num_heads, kv_num_heads, kv_num_heads)
    if key is None or value is None:
        query, key, value = _parts(query, [n * query.shape[-1] // sum(counts) for n in counts])
    query, key, value = map(split_heads, (query, key, value), counts)
    queries, total = query.shape[2], integer(longest)
    ends = last_places.reshape(-1) + 1
    # Only a first prompt may be padded at its end.
    starts = ops.zeros_like(ends) if queries == total else ends - queries
    places = starts[:, None] + ops.arange(queries, dtype=ends.dtype)
    if do_rotary:
        if cosines is None or sines is None:
            raise ValueError("do_rotary needs the tables of cosines and sines")
        turns = places if position_ids is None else position_ids
        if position_ids is not None and queries == total:
            turns = position_ids.reshape(-1)[0] + places
        query, key = (_rotated(x, turns, cosines, sines, rotary_interleaved) for x in (query, key))

    def appended(past: Tensor | None, new: Tensor) -> Tensor:
        past = new[:, :, :0] if past is None else past
        if queries == total >= past.shape[2]:
            return new
        room = [(0, 0), (0, 0), (0, max(total - past.shape[2], 0)), (0, 0)]
        return write_cache(ops.pad(past, room), new, starts)

    present = appended(past_key, key), appended(past_value, value)
    key, value = (cache[:, :, :total] for cache in present)
    window = local_window_size if local_window_size > 0 else None
    options: dict[str, Any] = {"is_causal": True, "query_offset": starts, "window": window}
    if smooth_softmax == 1 and sinks is None:
        sinks = ops.zeros(num_heads)
    if sinks is not None or not causal:  # the kernel's own mask cannot say these
        keys, limits = ops.arange(total, dtype=ends.dtype), places[:, None, :, None]
        seen = keys <= limits if causal else keys < ends[:, None, None, None]
        seen = seen & (keys > limits - (window or total))
        given = 0.0 if score_bias is None else cast(score_bias, dtypes.float32)
        score_bias, options = ops.where(seen, given, -math.inf), {}
        if sinks is not None:
            key, value, score_bias = _with_sinks(key, value, score_bias, sinks)
    options |= {"scale": scale or None, "softcap": softcap or None, "enable_gqa": True}
    result = F.scaled_dot_product_attention(query, key, value, score_bias, **options)
    return joined_heads(result), *present
