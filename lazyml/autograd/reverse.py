"""Reverse mode: walks gradient history from results to leaves, applying the table's rules.

It only builds nodes; nothing runs. Records let go of their nodes as they are used, so that by the
time a training step is scheduled, nothing holds the forward pass and all of it is free to fuse.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from lazyml import ambient
from lazyml.ambient import autocast, grad_enabled, gradient_origin, no_grad
from lazyml.ambient.modes import Mode, restorer
from lazyml.autograd.rules import RULES
from lazyml.autograd.rules.complex_numbers import HOLOMORPHIC, Conjugated
from lazyml.ir import build
from lazyml.ir.node import Node, Op
from lazyml.ops.conversion import TensorLike, asarray, copy, expand
from lazyml.runtime.device import Device
from lazyml.runtime.lock import lock
from lazyml.tensor.aliasing import write
from lazyml.tensor.building import apply, constant
from lazyml.tensor.gradient_rule import Forward
from lazyml.tensor.history import History, Leaf, Record, Spent, clock
from lazyml.tensor.tensor import Tensor

Seed = tuple[History, Tensor]

_USED_UP = (
    "an earlier backward pass has used up this tensor's history. Compute it again, detach() it if "
    "no gradient should reach that far, or give the earlier pass retain_graph=True"
)


def seed_for(result: Tensor, gradient: TensorLike | None) -> Seed:
    """Where a backward pass from `result` starts, and with what."""
    if not result.requires_grad:
        raise RuntimeError(
            "this tensor does not require a gradient: none of its inputs does, "
            "or it was computed under no_grad"
        )
    assert result._history is not None
    if gradient is None:
        if result._node.dtype.is_complex:
            raise TypeError(
                f"a loss must be real, and this is {result.dtype}; "
                "take real() or abs(), or give its gradient"
            )
        if result._node.size != 1:
            raise ValueError(
                f"a result of shape {result.shape} is not a single number; "
                "sum it, or give its gradient"
            )
        return result._history, expand(constant(1, result.dtype, result.device), result.shape)
    given = asarray(gradient, result.dtype, device=result.device)
    if given.shape != result.shape:
        raise ValueError(f"a gradient of shape {given.shape} does not fit shape {result.shape}")
    return result._history, copy(given)


def ancestry(roots: Iterable[History], ends: Collection[History] = ()) -> list[History]:
    """All history under `roots`, each after its parents. It does not look behind `ends`."""
    order: list[History] = []
    visited: set[History | None] = {None}
    stack: list[tuple[Any, Any]] = [(None, iter(roots))]
    while stack:
        child, remaining = stack[-1]
        for history in remaining:
            if history not in visited:
                visited.add(history)
                if type(history) is Record and history not in ends:
                    stack.append((history, iter(history.parents)))
                    break
                order.append(history)
        else:
            stack.pop()
            order.append(child)
    return order[:-1]


def _leading_to(targets: Collection[History], order: Sequence[History]) -> set[History | None]:
    found: set[History | None] = set(targets)
    for history in order:
        if isinstance(history, Record) and not found.isdisjoint(history.parents):
            found.add(history)
    return found


def _add(first: Any, second: Any) -> Any:
    if isinstance(first, dict):
        return first | {k: _add(first[k], v) if k in first else v for k, v in second.items()}
    node = second._node
    if node.op is Op.SCATTER and second._history is None and _adds_to_zeros(node):
        # The gradient of a few rows, as of a tied embedding, goes straight into the total.
        operands = (first, *(Tensor(source, second._device) for source in node.inputs[1:]))
        return apply(Op.SCATTER, operands, node.shape, node.dtype, node.arg)
    return apply(Op.ELEMENTWISE, (first, second), first._node.shape, first._node.dtype, "add")


def _adds_to_zeros(scatter: Node) -> bool:
    base = scatter.inputs[0]
    base = base.inputs[0] if build.is_view(base, "broadcast") else base
    is_zeros = base.op is Op.CONSTANT and not build.constant_value(base)
    return is_zeros and scatter.arg.combine == "add"


def propagate(
    seeds: Sequence[Seed],
    targets: Collection[History] | None = None,
    *,
    retain_graph: bool = False,
    create_graph: bool = False,
    since: float = -1,
    ends: Collection[History] = (),
) -> dict[History, Tensor]:
    """The gradients that reach `targets`, which by default are all leaves.

    History that was spent before the time `since` is known not to lead to a target. History in
    `ends` is treated as a leaf.
    """
    order = ancestry((history for history, _ in seeds), ends)
    for history in order:
        if type(history) is Record and type(spent := history.arg) is Spent and spent.when >= since:
            if history not in ends:
                raise spent.error(spent.message)
    wanted = None if targets is None else _leading_to(targets, order)
    if (trace := ambient.trace.get()) is not None and not trace.foreign.isdisjoint(order):
        trace.give_up("a gradient passes into work that was done before the call")
    used_up = Spent(RuntimeError, _USED_UP, clock())
    results: dict[History, Tensor] = {}
    gradients: dict[Any, Any] = {}
    restore = restorer(grad_enabled.variable, autocast.variable, gradient_origin)
    try:
        grad_enabled.set(create_graph)
        autocast.set(None)
        gradient_origin.set(True)
        for history, gradient in seeds:
            known = gradients.get(history)
            gradients[history] = gradient if known is None else _add(known, gradient)
        while order:
            history = order.pop()
            if (gradient := gradients.pop(history, None)) is None:
                continue
            if type(history) is not Record or history in ends:
                results[history] = gradient
                continue
            if targets is not None and history in targets:
                results[history] = gradient
            parents = history.parents
            needs = parents if wanted is None else [parent in wanted for parent in parents]
            if not any(needs):
                if type(spent := history.arg) is Spent and spent.when > used_up.when:
                    raise spent.error(spent.message)  # it has expired while this pass ran
                continue
            origin = history.origin
            gradient_origin.set((origin[0], origin[1], origin[2], True) if origin else True)
            shares = _apply_rule(history, gradient, needs)
            for parent, needed, share in zip(parents, needs, shares, strict=False):
                if needed and share is not None:
                    known = gradients.get(parent)
                    gradients[parent] = share if known is None else _add(known, share)
            if not retain_graph:
                _release(history, used_up)
    finally:
        restore()
    return results


def _apply_rule(record: Record, gradient: Any, needs: Sequence[object]) -> Sequence[Any]:
    rule = record.arg if record.op is None else RULES.get(record.op)
    if rule is None:
        raise NotImplementedError(f"{record.output.label} has no gradient; detach() its result")
    some = next(iter(gradient.values())) if isinstance(gradient, dict) else gradient
    is_conjugated = some._node.dtype.is_complex and record.op in HOLOMORPHIC
    return rule(gradient, (Conjugated if is_conjugated else Forward)(record, needs, some._device))


def _release(record: Record, used_up: Spent) -> None:
    if record.op is Op.VIEW:
        record.output, record.inputs = None, [None, *record.inputs[1:]]
    else:
        record.spend(used_up)


def backward(
    result: Tensor, gradient: TensorLike | None, retain_graph: bool | None, create_graph: bool
) -> None:
    """Add the gradient of `result` to the `grad` of every leaf that it depends on."""
    for region in ambient.regions.get():
        region.accumulating()
    retain = create_graph if retain_graph is None else retain_graph
    found = propagate([seed_for(result, gradient)], retain_graph=retain, create_graph=create_graph)
    loss = result.node if result._node.size == 1 and ambient.trace.get() is None else None
    with lock:
        _hand_over(found, create_graph, loss, result._device)
    hooks = (leaf.after_backward for leaf in found if isinstance(leaf, Leaf))
    for hook in dict.fromkeys(filter(None, hooks)):
        hook()


def _hand_over(
    found: dict[History, Tensor], create_graph: bool, loss: Node | None, device: Device
) -> None:
    is_plain = not create_graph and ambient.trace.get() is None
    for leaf, share in found.items():
        assert isinstance(leaf, Leaf)
        tensor = leaf.tensor()
        if tensor is None or tensor._history is not leaf:
            continue
        if is_plain and tensor._grad is None and share._node.shape == tensor._node.shape:
            tensor._grad = share._snapshot()  # the usual case, with none of the checks
        else:
            _accumulate(tensor, share, create_graph)
        losses = leaf.losses
        if losses is not None and loss and tensor._device is device and loss not in losses:
            losses.append(loss)


def _accumulate(tensor: Tensor, share: Tensor, create_graph: bool) -> None:
    known = tensor.grad
    if known is None:
        # A handle of its own: the two operands of a sum get one gradient, and may be written to.
        tensor.grad = copy(share) if create_graph else share._snapshot()
        return
    if (known.shape, known.dtype) != (share.shape, share.dtype):
        raise RuntimeError(
            f"a gradient of {share.dtype} and shape {share.shape} cannot be added to the `grad` of "
            f"{known.dtype} and shape {known.shape}; set `grad` to None after assigning to `data`"
        )
    with Mode(gradient_origin, True):
        if create_graph:
            tensor.grad = known + share
        else:
            with no_grad():
                write(known, _add(known, share))
