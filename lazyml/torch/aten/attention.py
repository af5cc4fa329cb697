"""`scaled_dot_product_attention`, on our attention nodes.

PyTorch's own fused operators each lack something that we need: grouped heads, a mask's gradient, or
room for both statistics of a row. So the two passes are operators of our own, `lazyml::attention`
and `lazyml::attention_backward`. All that passes between them is tensors that autograd has saved,
which lets `torch.compile`, checkpointing and saved-tensor hooks treat them as any others.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from lazyml import ops
from lazyml.autograd.transforms import vjp
from lazyml.ir import dtypes
from lazyml.nn.functional.attention import attention_operands, dropout_operands
from lazyml.ops.attention import backward_pass, forward_pass
from lazyml.ops.conversion import cast
from lazyml.random import masks
from lazyml.random.streams import Stream
from lazyml.tensor.tensor import Tensor
from lazyml.torch import private
from lazyml.torch.aten.defining import define, is_transformed, overrides
from lazyml.torch.generators import Keyed

_ROLES = ("query", "key", "value", "mask")
_OPERANDS = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? seed, "
    "float dropout, bool causal, float? scale, bool grouped"
)


class _Call(NamedTuple):
    """The arguments of `_OPERANDS`, as PyTorch's tensors or as ours."""

    query: Any
    key: Any
    value: Any
    mask: Any
    #: Both passes draw dropout's mask from this, so that the mask need not be saved.
    seed: Any
    dropout: float
    causal: bool
    scale: float | None
    grouped: bool

    def operands(self) -> tuple[dict[str, Tensor], tuple[int, ...]]:
        """Those of our node, and the output's axes up to its heads."""
        operands, leading = attention_operands(*self[:4], self.scale, self.grouped)
        if self.seed is not None:
            operands |= dropout_operands(operands, _stream(self.seed), self.dropout)
        return operands, leading


# What the results are like


def _leading_axes(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, grouped: bool
) -> Any:
    shapes = [tuple(x.shape[:-2]) for x in (key, value)]
    if grouped:
        shapes = [(*shape[:-1], 1) for shape in shapes]
    return torch.broadcast_shapes(query.shape[:-2], *shapes)


def _laid_out_as(x: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """A result has its heads inside its rows if `x` has, as those of PyTorch's fused kernels do."""
    if len(shape) != 4 or x.dim() != 4 or x.is_contiguous():
        return x.new_empty(shape)
    return x.new_empty((shape[0], shape[2], shape[1], shape[3])).transpose(1, 2)


def _forward_on_meta(*arguments: Any) -> list[torch.Tensor]:
    call, saves = _Call(*arguments[:-1]), arguments[-1]
    query, key, value, mask = call[:4]
    if not (query.dtype == key.dtype == value.dtype and query.is_floating_point()):
        raise RuntimeError(
            "Expected query, key, and value to have the same floating-point dtype, but got "
            f"{query.dtype}, {key.dtype} and {value.dtype}"
        )
    if (
        min(query.dim(), key.dim(), value.dim()) < 2 + call.grouped
        or query.shape[-1] != key.shape[-1]
        or key.shape[-2] != value.shape[-2]
    ):
        raise RuntimeError(
            "query, key and value must have the shapes (..., L, D), (..., S, D) and (..., S, E), "
            f"not {query.shape}, {key.shape} and {value.shape}"
        )
    rows = (*_leading_axes(query, key, value, call.grouped), query.shape[-2])
    count = saves * (1 + (mask is not None and mask.is_floating_point()))
    wide = torch.promote_types(query.dtype, torch.float32)
    statistics = [query.new_empty(rows, dtype=wide) for _ in range(count)]
    return [_laid_out_as(query, (*rows, value.shape[-1])), *statistics]


def _backward_on_meta(gradient: Any, results: Any, needs: Any, *operands: Any) -> list[Any]:
    return [_laid_out_as(x, x.shape) for x, needed in zip(operands, needs, strict=False) if needed]


def _kept_on_meta(seed: torch.Tensor, shape: Sequence[int], dropout: float) -> torch.Tensor:
    return seed.new_empty(shape, dtype=torch.bool)


# Their values


def _forward(*arguments: Any) -> list[Tensor]:
    call, saves = _Call(*arguments[:-1]), arguments[-1]
    operands, leading = call.operands()
    results = forward_pass(operands, call.causal)
    return [x.reshape(*leading, *x.shape[2:]) for x in (results if saves else results[:1])]


def _backward(gradient: Tensor, results: list[Tensor], needs: Any, *arguments: Any) -> list[Tensor]:
    call = _Call(*arguments)
    roles = [role for role, needed in zip(_ROLES, needs, strict=True) if needed]

    def prepared(*given: Tensor) -> list[Tensor]:
        operands, _ = call._replace(**dict(zip(roles, given, strict=True))).operands()  # type: ignore[arg-type]
        return [operands[role] for role in roles]

    operands, leading = call.operands()
    gradient, *results = (
        x.reshape(*operands["query"].shape[:2], *x.shape[len(leading) :])
        for x in (gradient, *results)
    )
    found = backward_pass(operands, call.causal, results, gradient, set(roles))
    _, pull_back = vjp(prepared, *(getattr(call, role) for role in roles))
    return [x.detach() for x in pull_back([found[role] for role in roles])]


def _stream(seed: Tensor) -> Stream:
    return Keyed(*ops.unstack(cast(seed, dtypes.uint32))).stream


def _kept(seed: Tensor, shape: Sequence[int], dropout: float) -> Tensor:
    return masks.factored(_stream(seed), tuple(shape), dropout)


_attention = define(f"attention({_OPERANDS}, bool saves) -> Tensor[]", _forward_on_meta, _forward)
_attention_backward = define(
    f"attention_backward(Tensor gradient, Tensor[] saved, bool[4] needs, {_OPERANDS}) -> Tensor[]",
    _backward_on_meta,
    _backward,
)
_attention_keep = define(
    "attention_keep(Tensor seed, SymInt[] shape, float dropout) -> Tensor", _kept_on_meta, _kept
)


# Autograd


def _spelt_out(call: _Call) -> torch.Tensor:
    """Attention in operators that have every derivative. It stores the scores."""
    wide = torch.promote_types(call.query.dtype, torch.float32)
    query, key, value = (x.to(wide) for x in call[:3])
    if call.grouped:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scale = 1 / math.sqrt(query.shape[-1]) if call.scale is None else call.scale
    scores = query @ key.mT * scale
    if call.mask is not None:
        is_additive = call.mask.is_floating_point()
        scores = scores + call.mask if is_additive else scores.where(call.mask, -math.inf)
    if call.causal:
        scores = scores.where(
            scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril(), -math.inf
        )
    is_blind = (scores == -math.inf).all(-1, keepdim=True)
    weights = scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0)
    if call.seed is not None:
        shape = (*_leading_axes(*call[:3], call.grouped), *scores.shape[-2:])
        kept = _attention_keep(call.seed, shape, call.dropout)
        weights = weights * kept * masks.gain(call.dropout)
    return (weights @ value).to(call.query.dtype)  # type: ignore[no-any-return]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *arguments: Any) -> torch.Tensor:
        results = _attention(*arguments, True)
        context.save_for_backward(*arguments[:5], *results)
        context.options = arguments[5:]
        return results[0]  # type: ignore[no-any-return]

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        saved, needs = context.saved_tensors, context.needs_input_grad
        call = _Call(*saved[:5], *context.options)
        is_tracked = torch.is_grad_enabled()
        if is_tracked or private.is_batched_gradient(gradient) or is_transformed((gradient,)):
            # A view for each role keeps their gradients apart, if one tensor has several.
            roles = zip(_ROLES, saved, needs, strict=False)
            with torch.enable_grad():
                views = {role: x.view_as(x) for role, x, needed in roles if needed}
                output = _spelt_out(call._replace(**views))
            found = torch.autograd.grad(
                output, [*views.values()], gradient, create_graph=is_tracked
            )
        else:
            found = _attention_backward(gradient, saved[5:], needs[:4], *call)
        gradients = iter(found)
        return tuple(next(gradients) if needed else None for needed in needs)


@overrides("scaled_dot_product_attention")
def scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    seed = None
    if dropout_p:
        if not 0 < dropout_p <= 1:
            raise RuntimeError(
                f"dropout probability has to be between 0 and 1, but got {dropout_p}"
            )
        seed = torch.randint(1 << 31, (2,), dtype=torch.int32, device=query.device)
    if enable_gqa and key.shape[-3] != value.shape[-3]:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    arguments = query, key, value, attn_mask, seed, dropout_p, is_causal, scale, enable_gqa
    operands = (query, key, value) if attn_mask is None else (query, key, value, attn_mask)
    if is_transformed(operands):
        return _spelt_out(_Call(*arguments))
    if torch.is_grad_enabled() and any(x.requires_grad for x in operands):
        return _Attention.apply(*arguments)  # type: ignore[no-any-return,no-untyped-call]
    return _attention(*arguments, False)[0]  # type: ignore[no-any-return]
