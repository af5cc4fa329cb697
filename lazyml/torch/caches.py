"""The two ends of a key-value cache: `cat` starts and continues its growth, and attention reads it.

`growing.py` explains the padded values, and has the rules for the operators in between.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lazyml.ir.node import Op, under_reshapes
from lazyml.nn import functional as F
from lazyml.ops.conversion import expand
from lazyml.tensor.tensor import Tensor
from lazyml.torch import growing, storages
from lazyml.torch.growing import Padded
from lazyml.torch.recipes import repeatable

#: The most queries of a head that are taken one by one.
_FEW = 16


@functools.lru_cache(maxsize=256)
def _joined(shape: torch.Size) -> set[int]:
    """The axes along which `cat` has lately made a tensor of this shape."""
    return set()


def growing_cat(cat: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Wrap the kernel of `cat`."""

    def kernel(tensors: Sequence[torch.Tensor], dim: int = 0) -> torch.Tensor:
        if len(tensors) == 2 and not tensors[0].is_cpu:
            first, tail = tensors
            grows = storages.growth_of(first) or _is_extended_again(first, tail, dim)
            if grows and (grown := _grown(first, tail, dim)) is not None:
                growing.grown_length.append(grown.shape[dim])
                return grown
        result = cat(tensors, dim)
        if len(tensors) == 2:
            _joined(result.shape).add(dim)
        return result

    return kernel


def _is_extended_again(first: torch.Tensor, tail: torch.Tensor, dim: int) -> bool:
    """A layer may join wider pieces several times, but not onto what an earlier round computed."""
    if dim not in _joined(first.shape):
        return False
    return tail.numel() * first.shape[dim] == first.numel() or _is_computed(first)


def _is_computed(x: torch.Tensor) -> bool:
    return under_reshapes(storages.content_of(x.untyped_storage())[0]).op is Op.BUFFER


def _grown(first: torch.Tensor, tail: torch.Tensor, dim: int) -> torch.Tensor | None:
    if (result := _appended(first, tail, dim)) is not None or not _fits(first, tail, dim):
        return result  # type: ignore[no-any-return]
    # Making room is a small plan of its own, so that the round's plan is that of later rounds.
    axis, length = dim % first.dim(), first.shape[dim]
    capacity = growing.capacity_for(length + tail.shape[dim], first.nbytes // length)
    roomy = Padded(storages.value_of(first), axis, length).resized(capacity)
    if _is_computed(first):
        roomy.value.realize()
    return _appended(roomy.tensor(), tail, dim)  # type: ignore[no-any-return]


def _fits(first: torch.Tensor, tail: torch.Tensor, dim: int) -> bool:
    """Whether `tail` is a short piece that joins `first` as it is."""
    rank = first.dim()
    if tail.is_cpu or (tail.dim(), tail.dtype) != (rank, first.dtype) or not -rank <= dim < rank:
        return False
    others = [at for at in range(rank) if at != dim % rank]
    return (
        all(first.shape[at] == tail.shape[at] for at in others)
        and 0 < tail.numel() < first.numel()
        and first.is_contiguous()  # or the result might be channels-last
    )


@functools.partial(repeatable, name="append")
def _appended(first: torch.Tensor, tail: torch.Tensor, dim: int) -> torch.Tensor | None:
    """None unless `first` has room for it."""
    cache = growing.padded(first)
    if cache is None or not _fits(first, tail, dim) or cache.axis != dim % first.dim():
        return None
    if (length := cache.length + tail.shape[dim]) > cache.capacity:
        return None
    value = cache.value._snapshot()
    value[cache.along(slice(cache.length, length))] = storages.value_of(tail)
    return Padded(value, cache.axis, length).tensor()


@growing.rule("lazyml.attention.default")
def _attention(call: Any, query: Any, key: Any, value: Any, mask: Any, *options: Any) -> Any:
    """Each of a few queries becomes a head, whose one query is the last of a causal mask."""
    keep, _, causal, scale, grouped, saves = options
    if keep is not None or causal or saves or {query.dim(), key.dim(), value.dim()} != {4}:
        return None
    batch, heads, rows, _ = query.shape
    is_plain = key.shape[0] == batch and (grouped or key.shape[1] == heads)
    cached = [growing.padded(x) for x in (key, value, mask) if x is not None]
    ends = (-2, -2, -1)
    found = [x for x, end in zip(cached, ends, strict=False) if x and x.axis - x.value.ndim == end]
    if not is_plain or rows > _FEW or len(found) < len(cached):
        return None
    if not (fitted := growing.alike(found)):
        return None

    def as_heads(x: Tensor) -> Tensor:
        return expand(x, (batch, heads, rows, x.shape[-1])).reshape(batch, heads * rows, 1, -1)

    output = F.scaled_dot_product_attention(
        as_heads(storages.value_of(query)),
        fitted[0].value,
        fitted[1].value,
        None if mask is None else as_heads(fitted[2].value),
        is_causal=True,
        scale=scale,
        enable_gqa=True,
        query_offset=fitted[0].length - 1,
    )
    return [storages.new_tensor(output.reshape(batch, heads, rows, -1))]
