"""Attention nodes and their gradient. `nn.functional` gives them PyTorch's interface."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence, Set

from lazyml.ambient import grad_enabled
from lazyml.ir import views
from lazyml.ir.attention import Attention, Pass, Sizes, result_types
from lazyml.ir.node import Node, Op, topological, under_reshapes
from lazyml.ops.conversion import cast, expand
from lazyml.ops.reduction import reduce
from lazyml.schedule.rewrites.attention_dense import dense_results
from lazyml.tensor.aliasing import reshaped, view_of
from lazyml.tensor.building import apply
from lazyml.tensor.gradient_rule import Forward, Gradients
from lazyml.tensor.history import own_record
from lazyml.tensor.tensor import Tensor

_STATISTICS = ("log_total", "log_total_error")


def attend(operands: Mapping[str, Tensor], causal: bool, window: int | None) -> Tensor:
    """The output, (B, H, L, E), for checked operands, named as in `ir.attention.Operands`."""
    how = Attention(tuple(operands), causal, window=window)
    if not _is_heads_first(operands):
        return _swap_heads(_attend(operands, how))
    # With each head as a sequence of its own, the results come out in the operands' layout.
    batch, heads, queries, _ = operands["query"].shape

    def by_head(x: Tensor) -> Tensor:
        if x.ndim == 1:
            return reshaped(expand(reshaped(x, (batch, 1)), (batch, heads)), (batch * heads,))
        return reshaped(x, (batch * heads, 1, *x.shape[2:])) if x.ndim else x

    output = _attend({role: by_head(x) for role, x in operands.items()}, how)
    return reshaped(output, (batch, heads, queries, output.shape[3]))


def forward_pass(operands: Mapping[str, Tensor], causal: bool) -> list[Tensor]:
    """For callers with an autograd of their own: the output, then the statistics of its rows."""
    output, *statistics = _results(operands, Attention((), causal), "forward")
    return [_swap_heads(output), *_saved(operands, statistics).values()]


def backward_pass(
    operands: Mapping[str, Tensor],
    causal: bool,
    results: Sequence[Tensor],
    gradient: Tensor,
    needed: Set[str],
) -> dict[str, Tensor]:
    """The gradients of at least the `needed` operands, from the `results` of `forward_pass`."""
    given, how = {**operands, **_saved(operands, results[1:])}, Attention((), causal)
    return _backward(given, how, _swap_heads(results[0]), _swap_heads(gradient), needed, _results)


def _saved(operands: Mapping[str, Tensor], statistics: Sequence[Tensor]) -> dict[str, Tensor]:
    additive = "mask" in operands and operands["mask"].dtype.is_float
    return dict(zip(_STATISTICS[: 1 + additive], statistics, strict=False))


def _is_heads_first(operands: Mapping[str, Tensor]) -> bool:
    """Whether each head's rows lie together in memory, in every operand."""
    heads = operands["query"].shape[1]
    return all(
        x.shape[1] == heads and under_reshapes(x.node).op is not Op.VIEW
        for x in operands.values()
        if x.ndim > 1
    )


def _attend(operands: Mapping[str, Tensor], how: Attention) -> Tensor:
    """The output, (B, L, H, E)."""
    detached = {role: operand._snapshot() for role, operand in operands.items()}
    parents = [operand._history for operand in operands.values()]
    output, *statistics = _results(detached, how, "forward")
    if grad_enabled.get() and any(parents):
        saved = _saved(operands, statistics)
        nodes = [tensor.node for tensor in saved.values()]
        # Whatever computes the output then keeps these too, and the pass is not run twice.
        output.node.inputs += tuple(nodes)
        rule = functools.partial(_gradients, (*operands, *saved), how)
        output._history = own_record(rule, output.node, parents + [None] * len(saved))
        output._history.inputs = [*(operand.node for operand in detached.values()), *nodes]
    return output


def _swap_heads(x: Tensor) -> Tensor:
    if 1 in x.shape[1:3]:
        return reshaped(x, (x.shape[0], x.shape[2], x.shape[1], *x.shape[3:]))
    return view_of(x, views.permute(x.shape, (0, 2, 1, *range(3, x.ndim))))


def _results(operands: Mapping[str, Tensor], how: Attention, computes: Pass) -> list[Tensor]:
    how, query = how._replace(roles=tuple(operands), computes=computes), operands["query"]
    types = result_types(how, Sizes.of(query.shape, operands["value"].shape), query.dtype)
    op = Op.ATTENTION if computes == "forward" else Op.ATTENTION_GRAD
    whole = apply(op, list(operands.values()), *types[0], how)
    return [apply(Op.RESULT, (whole,), *type, number) for number, type in enumerate(types)]


def _dense_results(operands: Mapping[str, Tensor], how: Attention, computes: Pass) -> list[Tensor]:
    """The same from ordinary operations, which can be differentiated again."""
    standing_for = {Node(Op.BUFFER, (), x.shape, x.dtype): x for x in operands.values()}
    how, query = how._replace(roles=tuple(operands), computes=computes), operands["query"]
    roots = dense_results(how, tuple(standing_for))
    for node in topological(roots, stop=standing_for):
        if node.inputs:
            inputs = [standing_for[source] for source in node.inputs]
            standing_for[node] = apply(node.op, inputs, node.shape, node.dtype, node.arg)
        else:
            standing_for[node] = Tensor(node, query.device)
    return [standing_for[root] for root in roots]


def _gradients(
    roles: tuple[str, ...], how: Attention, gradient: Tensor, forward: Forward
) -> Gradients:
    operands = dict(zip(roles, forward.inputs(), strict=True))
    needed = {role for role, need in zip(roles, forward.needs, strict=True) if need}
    results = _results
    if grad_enabled.get():
        results = _dense_results
        given = {role: x for role, x in operands.items() if role not in _STATISTICS}
        operands.update(zip(_STATISTICS, results(given, how, "forward")[1:], strict=True))
    found = _backward(operands, how, forward.output, gradient, needed, results)
    return [found.get(role) for role in roles]


def _backward(
    operands: dict[str, Tensor],
    how: Attention,
    output: Tensor,
    gradient: Tensor,
    needed: Set[str],
    results: Callable[[Mapping[str, Tensor], Attention, Pass], list[Tensor]],
) -> dict[str, Tensor]:
    """Queries and keys get a pass each. Then no two workgroups add into one sum, in any order."""
    wide = operands["scale"].dtype
    delta = reduce(cast(gradient, wide) * cast(output, wide), "add", (3,))
    operands["upstream"] = _swap_heads(gradient)
    operands["delta"] = _swap_heads(reshaped(delta, gradient.shape[:3]))

    found: dict[str, Tensor] = {}
    if "query" in needed:
        found["query"] = _swap_heads(results(operands, how, "query")[0])
    if needed & {"key", "value"}:
        found["key"], found["value"] = map(_swap_heads, results(operands, how, "key_value"))
    if "mask" in needed:
        found["mask"] = cast(results(operands, how, "mask")[0], operands["mask"].dtype)
    return found
