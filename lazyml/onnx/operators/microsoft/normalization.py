"""Normalisations, with the sums that come before them."""

from __future__ import annotations

from dataclasses import replace

from lazyml import ops
from lazyml.ir import dtypes
from lazyml.nn import functional as F
from lazyml.nn.functional.operands import widened
from lazyml.onnx.graph import Node
from lazyml.onnx.operators.microsoft.entry import microsoft, only
from lazyml.onnx.operators.normalization import rms_norm
from lazyml.onnx.operators.quantization import dequantize
from lazyml.onnx.operators.table import operator
from lazyml.ops.conversion import cast
from lazyml.tensor.tensor import Tensor

# onnxruntime keeps this one in the standard's domain.
operator("SimplifiedLayerNormalization", refuses=only(outputs=1))(rms_norm)


def _sum(x: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    return x + skip if bias is None else x + skip + bias


def _refuses_statistics(node: Node) -> str | None:
    return only(outputs=1)(replace(node, outputs=node.outputs[:3]))


@microsoft("SkipLayerNormalization", refuses=_refuses_statistics)
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor | None, ...]:
    total = _sum(x, skip, bias)
    return F.layer_norm(total, x.shape[-1], scale, shift, epsilon), None, None, total


@microsoft("SkipSimplifiedLayerNormalization", refuses=_refuses_statistics)
def skip_rms_norm(
    x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> tuple[Tensor | None, ...]:
    total = _sum(x, skip, bias)
    return F.rms_norm(total, x.shape[-1], scale, epsilon), None, None, total


@microsoft("EmbedLayerNormalization")
def embed(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Tensor, ...]:
    """BERT's first layer. It also counts each sequence's tokens, for `Attention` to mask by."""
    places = ops.arange(ids.shape[1]) if position_ids is None else position_ids
    total = words[ids] + positions[places]
    if segments is not None and segment_ids is not None:
        total = total + segments[segment_ids]
    counts = (ops.zeros_like(ids) if mask is None else mask == 1).sum(1, dtype=dtypes.int32)
    return F.layer_norm(total, total.shape[-1], scale, shift, epsilon), counts, total


@microsoft("QEmbedLayerNormalization")
def embed_quantized(
    ids: Tensor, segment_ids: Tensor | None, *rest: Tensor, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    """`rest` has the five weights, the mask, the weights' scales and their zero points."""
    words, positions, segments, scale, shift = (
        codes if codes is None else dequantize(codes, step, zero)
        for codes, step, zero in zip(rest[:5], rest[6:11], rest[11:], strict=True)
    )
    return embed(
        ids, segment_ids, words, positions, segments, scale, shift, rest[5], epsilon=epsilon
    )


@microsoft("GroupNorm", "SkipGroupNorm")
def group_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    skip: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> tuple[Tensor, ...]:
    axis = -1 if channels_last else 1
    total = ops.moveaxis(x, axis, -1)
    if skip is not None:
        skip = skip[:, None, None] if skip.ndim == 2 else ops.moveaxis(skip, axis, -1)
        total = _sum(total, skip, bias)
    wide, dtype = widened(ops.moveaxis(total, -1, 1))
    result = F.group_norm(wide, groups, cast(scale, wide.dtype), cast(shift, wide.dtype), epsilon)
    result = cast(F.silu(result) if activation else result, dtype)
    return ops.moveaxis(result, 1, axis), ops.moveaxis(total, -1, axis)
