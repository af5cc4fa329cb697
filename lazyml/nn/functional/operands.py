"""What the functions of this package share: float32 inside, and numbers that are kernel text."""

from __future__ import annotations

from collections.abc import Sequence

from lazyml.ir import dtypes, views
from lazyml.ir.dtypes import DType
from lazyml.ops.arguments import as_integers, is_sequence
from lazyml.ops.creation import TensorLike, as_tensor, cast
from lazyml.tensor.aliasing import view_of
from lazyml.tensor.building import constant
from lazyml.tensor.gradients.table import Rule
from lazyml.tensor.history import grad_enabled, own_record
from lazyml.tensor.tensor import Tensor

#: One value for all spatial axes, or one for each.
Sizes = int | Sequence[int]


def widened(value: TensorLike) -> tuple[Tensor, DType]:
    """`value` in float32 or wider, and the dtype that a result made from it should have."""
    x = as_tensor(value)
    result = x.dtype if x.dtype.is_float else dtypes.float32
    return cast(x, dtypes.accumulator(result)), result


def fixed(value: float, like: Tensor) -> Tensor:
    """A number that is part of a function's definition."""
    return constant(value, like.dtype, like.device)


def is_tracked(x: Tensor) -> bool:
    return x.requires_grad and grad_enabled.get()


def with_gradient(result: Tensor, x: Tensor, rule: Rule) -> Tensor:
    """`result`, which was computed from `x.detach()`, with `rule` as its whole backward pass."""
    if is_tracked(x):
        result._history = own_record(rule, result.node, [x._history])
    return result


def with_operands(result: Tensor, operands: Sequence[Tensor], rule: Rule) -> Tensor:
    """Like `with_gradient`, for a rule that reads several operands and not the result."""
    if any(map(is_tracked, operands)):
        record = own_record(rule, result.node, [operand._history for operand in operands])
        record.inputs, record.output = [operand.node for operand in operands], None
        result._history = record
    return result


def batched(x: Tensor, rank: int) -> Tensor:
    """An input with `rank` spatial axes as (N, C, ...), whether or not it had a batch axis."""
    if x.ndim not in (rank + 1, rank + 2):
        raise ValueError(
            f"the input needs an optional batch axis, a channel axis and {rank} spatial axes, "
            f"and has the shape {x.shape}"
        )
    return x if x.ndim == rank + 2 else x[None]


def channels_last(x: Tensor) -> Tensor:
    """(N, C, ...) as (N, ..., C). The scheduler cancels this against `channels_first`."""
    return view_of(x, views.permute(x.shape, (0, *range(2, x.ndim), 1)))


def channels_first(x: Tensor) -> Tensor:
    return view_of(x, views.permute(x.shape, (0, x.ndim - 1, *range(1, x.ndim - 1))))


def per_axis(name: str, sizes: Sizes, rank: int, lowest: int = 1) -> tuple[int, ...]:
    values = as_integers(sizes)
    if not is_sequence(sizes) or len(values) == 1:
        values *= rank
    if len(values) != rank or min(values) < lowest:
        raise ValueError(f"{name} must be one or {rank} integers of at least {lowest}, not {sizes}")
    return values
