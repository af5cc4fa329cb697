"""Scaled dot-product attention."""

from __future__ import annotations

import math
import numbers
import operator

from lazyml import ops, random
from lazyml.ir import dtypes
from lazyml.ir.attention import MAX_WINDOW
from lazyml.ir.views import Shape
from lazyml.nn.functional.noise import check_probability
from lazyml.nn.functional.operands import as_input, beside
from lazyml.ops.arguments import broadcast_shapes, broadcasts_to
from lazyml.ops.attention import attend
from lazyml.ops.autocasting import for_product
from lazyml.ops.conversion import TensorLike, as_tensor, cast, common_device, expand
from lazyml.random import masks
from lazyml.random.streams import Stream
from lazyml.runtime.device import Device
from lazyml.tensor.aliasing import reshaped
from lazyml.tensor.building import scalar
from lazyml.tensor.tensor import Tensor

#: Scores are divided by the cap, and this keeps the quotients well within float32.
_MAX_SOFTCAP = 1e12


def scaled_dot_product_attention(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    attn_mask: TensorLike | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    query_offset: int | Tensor | None = None,
    window: int | None = None,
    softcap: float | None = None,
) -> Tensor:
    """`softmax(scale * query @ key.T + attn_mask) @ value`, without storing the scores.

    The operands are (..., heads, L, D), (..., heads, S, D) and (..., heads, S, E). A boolean mask
    says which keys a query sees, and a floating-point one is added to the scores. A query that
    sees no key gives zeros. With `enable_gqa`, consecutive query heads share a key and value head.

    With `is_causal`, query i sees the keys up to `query_offset + i`. A `window` leaves it that key
    and the `window - 1` before it. What a cache holds where no query sees it has no effect. An
    offset that is a tensor is read on the device. It is one number, or one for each sequence: then
    it broadcasts to the axes before the heads.

    With `softcap`, a scaled score x becomes `softcap * tanh(x / softcap)` before the mask applies.
    """
    device = common_device(query, key, value, attn_mask, query_offset)
    # Host data takes the dtype of the tensors, which must agree among themselves.
    given = (query, key, value)
    first = next((x for x in given if isinstance(x, Tensor)), None)
    first = as_tensor(query, device) if first is None else first
    query, key, value = (for_product(as_input(beside(x, first))) for x in given)
    _check_operands(query, key, value)
    dtype = query.dtype
    if dtype.is_format:
        query, key, value = (cast(x, dtypes.accumulator(dtype)) for x in (query, key, value))
    check_probability(dropout_p)
    mask = None if attn_mask is None else as_tensor(attn_mask, device)
    operands, leading = attention_operands(query, key, value, mask, scale, enable_gqa)
    batch, queries = leading[:-1], query.shape[-2]
    if softcap is not None:
        operands["softcap"] = scalar(_softcap(softcap), operands["scale"].dtype, device)
    for name, option in (("query_offset", query_offset), ("window", window)):
        if option is not None and not is_causal:
            raise ValueError(f"{name} places the causal mask, so it needs is_causal=True")
    if query_offset is not None and (isinstance(query_offset, Tensor) or query_offset != 0):
        operands["offset"] = _offset(query_offset, batch, device)
    if window is not None:
        window = _window(window)
        if window >= queries and "offset" not in operands:  # it hides nothing
            window = None
    if dropout_p:
        operands |= dropout_operands(operands, random.stream(device), dropout_p)
    output = attend(operands, bool(is_causal), window)
    return reshaped(cast(output, dtype), (*leading, queries, value.shape[-1]))


def attention_operands(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float | None,
    grouped: bool,
) -> tuple[dict[str, Tensor], Shape]:
    """The operands of an attention node, and the output's axes up to its heads."""
    leading, key_heads = _leading_axes(query, key, value, grouped)
    (queries, depth), keys = query.shape[-2:], key.shape[-2]
    batch, heads = leading[:-1], math.prod(leading[-1:])

    def flat(x: Tensor, heads: int, matrix: Shape) -> Tensor:
        return reshaped(expand(x, (*batch, heads, *matrix)), (math.prod(batch), heads, *matrix))

    scale = 1 / math.sqrt(max(depth, 1)) if scale is None else float(scale)
    if scale <= 0:  # kernels find the greatest score before they scale it
        query, scale = (-query, -scale) if scale else (query * 0, 1.0)
    operands = {
        "query": flat(query, heads, query.shape[-2:]),
        "key": flat(key, key_heads, key.shape[-2:]),
        "value": flat(value, key_heads, value.shape[-2:]),
        "scale": scalar(scale, dtypes.accumulator(query.dtype), query.device),
    }
    if mask is not None:
        mask = _mask(mask, (*leading, queries, keys), query.dtype)
        operands["mask"] = flat(mask, heads, (queries, keys))
    return operands, leading


def dropout_operands(operands: dict[str, Tensor], stream: Stream, p: float) -> dict[str, Tensor]:
    """The further operands of an attention node that drops weights with probability `p`."""
    query, key = operands["query"], operands["key"]
    return {
        "factors": masks.factors(stream, (*query.shape[:3], key.shape[2])),
        "threshold": scalar(masks.threshold(p), dtypes.uint32, query.device),
        "gain": scalar(masks.gain(p), operands["scale"].dtype, query.device),
    }


def _check_operands(query: Tensor, key: Tensor, value: Tensor) -> None:
    if not (query.dtype is key.dtype is value.dtype and query.dtype.is_float):
        raise TypeError(
            "query, key and value must have one floating-point dtype, "
            f"not {query.dtype}, {key.dtype} and {value.dtype}"
        )
    if (
        min(query.ndim, key.ndim, value.ndim) < 2
        or query.shape[-1] != key.shape[-1]
        or key.shape[-2] != value.shape[-2]
    ):
        raise ValueError(
            "query, key and value must have the shapes (..., L, D), (..., S, D) and (..., S, E), "
            f"not {query.shape}, {key.shape} and {value.shape}"
        )


def _leading_axes(query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> tuple[Shape, int]:
    """The output's axes up to its heads, and how many heads the keys and values have."""
    try:
        shared = broadcast_shapes(key.shape[:-2], value.shape[:-2])
        heads, key_heads = math.prod(query.shape[-3:-2]), math.prod(shared[-1:])
        if grouped and 1 < key_heads < heads and heads % key_heads == 0:
            shared = (*shared[:-1], heads)
        return broadcast_shapes(query.shape[:-2], shared), key_heads
    except ValueError:
        hint = "must divide the query's" if grouped else "can be fewer with enable_gqa=True"
        raise ValueError(
            f"the leading axes of query {query.shape}, key {key.shape} and value {value.shape} "
            f"do not broadcast; the heads of the key and the value {hint}"
        ) from None


def _mask(mask: Tensor, scores: Shape, dtype: dtypes.DType) -> Tensor:
    if not (mask.dtype is dtypes.bool or mask.dtype.is_float):
        raise TypeError(f"attn_mask must be boolean or floating-point, not {mask.dtype}")
    if not broadcasts_to(mask.shape, scores):
        raise ValueError(f"a mask of shape {mask.shape} does not broadcast to the scores {scores}")
    unusual = mask.dtype is dtypes.float64 or mask.dtype.is_format
    return cast(mask, dtypes.accumulator(dtype)) if unusual else mask


def _softcap(softcap: float) -> float:
    if not 1 / _MAX_SOFTCAP <= float(softcap) <= _MAX_SOFTCAP:
        raise ValueError(
            f"softcap must be from {1 / _MAX_SOFTCAP:g} to {_MAX_SOFTCAP:g}, or None for no cap, "
            f"not {softcap}"
        )
    return float(softcap)


def _window(window: int) -> int:
    if isinstance(window, bool) or not isinstance(window, numbers.Integral):
        raise TypeError(f"window must be an int or None, not {type(window).__name__}")
    if not 1 <= window <= MAX_WINDOW:
        raise ValueError(
            f"window must be from 1 to {MAX_WINDOW:,}, or None for no window, not {window}"
        )
    return int(window)


def _offset(offset: int | Tensor, batch: Shape, device: Device) -> Tensor:
    if not isinstance(offset, Tensor):
        return scalar(operator.index(offset), dtypes.int32, device)
    if not offset.dtype.is_integer:
        raise TypeError(f"query_offset must be an integer, not {offset.dtype}")
    if offset.size != 1 and not broadcasts_to(offset.shape, batch):
        raise ValueError(
            f"query_offset must be one number or one for each sequence, but its shape "
            f"{offset.shape} does not broadcast to {batch}, the axes before the heads"
        )
    if offset.dtype is not dtypes.int32 and offset.dtype.itemsize >= 4:
        lowest = max(offset.dtype.lowest, dtypes.int32.lowest)
        offset = ops.clip(offset, lowest, dtypes.int32.highest)
    if offset.size == 1:
        return cast(reshaped(offset, ()), dtypes.int32)
    return reshaped(expand(cast(offset, dtypes.int32), batch), (math.prod(batch),))
