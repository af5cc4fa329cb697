"""What `nn.MultiheadAttention` and `nn.TransformerEncoder` call for inference.

An encoder turns a padded batch into a nested tensor, which our device lacks. Here the batch stays
padded, in a subclass of tensor that hands its mask from each operation to the next.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.nn import functional as F

from lazyml import trees
from lazyml.torch.table import kernel

#: The `mask_type` of a mask (N, S) of keys. Others broadcast to the scores as they are.
_OF_KEYS = 1


@kernel("_native_multi_head_attention")
def multi_head_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    width: int,
    heads: int,
    in_weight: torch.Tensor,
    in_bias: torch.Tensor,
    out_weight: torch.Tensor,
    out_bias: torch.Tensor,
    mask: torch.Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    if query is key is value:
        parts = F.linear(query, in_weight, in_bias).chunk(3, -1)
    else:
        parts = tuple(map(F.linear, (query, key, value), in_weight.chunk(3), in_bias.chunk(3)))
    query, key, value = (x.unflatten(-1, (heads, width // heads)).transpose(1, 2) for x in parts)
    seen, weights = None, None
    if mask is not None:
        seen = (mask[:, None, None] if mask_type == _OF_KEYS else mask).logical_not()
    if need_weights:
        scores = query @ key.mT / math.sqrt(width // heads)
        weights = (scores if seen is None else scores.where(seen, -math.inf)).softmax(-1)
        output, weights = weights @ value, weights.mean(1) if average_weights else weights
    else:
        output = F.scaled_dot_product_attention(query, key, value, seen)
    return F.linear(output.transpose(1, 2).flatten(2), out_weight, out_bias), weights


@kernel("_transformer_encoder_layer_fwd")
def encoder_layer(x: torch.Tensor, *arguments: Any) -> torch.Tensor:
    for_attention, (use_gelu, norm_first, eps) = arguments[:6], arguments[6:9]
    norms, linears = (arguments[9:11], arguments[11:13]), (arguments[13:15], arguments[15:17])
    mask, mask_type = (*arguments[17:], None, None)[:2]

    def attend(x: torch.Tensor) -> torch.Tensor:
        options: dict[str, Any] = {"mask": mask, "need_weights": False, "mask_type": mask_type}
        return multi_head_attention(x, x, x, *for_attention, **options)[0]

    def feed_forward(x: torch.Tensor) -> torch.Tensor:
        return F.linear((F.gelu if use_gelu else F.relu)(F.linear(x, *linears[0])), *linears[1])

    for block, (weight, bias) in zip((attend, feed_forward), norms, strict=True):
        if norm_first:
            x = x + block(F.layer_norm(x, x.shape[-1:], weight, bias, eps))
        else:
            x = F.layer_norm(x + block(x), x.shape[-1:], weight, bias, eps)
    return x


# Batches that stand for nested tensors

#: The functions of layers that keep the positions of a sequence apart.
_POSITION_WISE = {
    *(F.linear, F.layer_norm, F.rms_norm, F.dropout, F.relu, F.gelu, F.silu, F.leaky_relu, F.elu),
    *(torch.Tensor.add, torch.Tensor.mul, torch.Tensor.clone, torch.Tensor.detach),
}


class _Padded(torch.Tensor):
    """Other functions give plain tensors, so `to_padded_tensor` refuses what may have seen padding.

    For a subclass, layers take their ordinary path, which runs their hooks.
    """

    padding: torch.Tensor

    @classmethod
    def of(cls, x: torch.Tensor, padding: torch.Tensor) -> _Padded:
        x = x.as_subclass(cls)
        x.padding = padding
        return x

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves: list[Any] = []
        layout = trees.flatten((args, kwargs or {}), leaves)
        padding = next(x.padding for x in leaves if isinstance(x, cls))
        plain = (x.as_subclass(torch.Tensor) if isinstance(x, cls) else x for x in leaves)
        given, (args, kwargs) = args, trees.unflatten(layout, plain)
        if func is torch.Tensor.to_padded_tensor:
            return args[0].masked_fill(padding[..., None], args[1])
        if func is F.multi_head_attention_forward and all(isinstance(x, cls) for x in given[:3]):
            if given[0] is given[1] is given[2]:  # which then take one product
                args = (*args[:1] * 3, *args[3:])
            output, weights = func(*args, **kwargs | {"key_padding_mask": padding})
            return cls.of(output, padding), weights
        result = func(*args, **kwargs)
        swaps = func is torch.Tensor.transpose and {*args[1:]} == {0, 1}
        batches = (x for x in leaves if isinstance(x, torch.Tensor) and x.dim() > 2)
        if swaps or (func in _POSITION_WISE and all(isinstance(x, cls) for x in batches)):
            return cls.of(result, padding)
        return result


def _padding(mask: torch.Tensor) -> torch.Tensor:
    """What lies beyond each row's length, which is the count of its mask."""
    lengths = mask.sum(1, keepdim=True, dtype=torch.int32)
    return torch.arange(mask.shape[1], dtype=torch.int32, device=mask.device) >= lengths


@kernel("_nested_tensor_from_mask_left_aligned")
def is_left_aligned(x: torch.Tensor, mask: torch.Tensor) -> bool:
    return not (mask & _padding(mask)).any()


@kernel("_nested_tensor_from_mask")
def nested_from_mask(x: torch.Tensor, mask: torch.Tensor, check: bool = True) -> torch.Tensor:
    if check:  # an encoder has checked already, and other callers need a real nested tensor
        raise NotImplementedError("aten._nested_tensor_from_mask: lazyml has no nested tensors")
    padding = _padding(mask)
    return _Padded.of(x.masked_fill(padding[..., None], 0), padding)


@kernel("to_padded_tensor")
def to_padded_tensor(x: torch.Tensor, value: float, shape: Any = None) -> torch.Tensor:
    raise NotImplementedError(
        "aten.to_padded_tensor: lazyml has no nested tensors. A TransformerEncoder whose layers "
        "have an attention or functions of their own needs enable_nested_tensor=False."
    )
