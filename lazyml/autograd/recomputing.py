"""`checkpoint`: the results are a copy of the function's graph, and each backward pass has another.

History holds only the pattern, so nothing keeps the values of the first copy. The second reads its
inputs through barriers, or the scheduler would merge the two.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

from lazyml import trees
from lazyml.ambient import grad_enabled, no_grad
from lazyml.autograd.rewriting import Call, Rewriting, walk
from lazyml.ir.node import BARRIER, Node, Op, has_several_results
from lazyml.runtime.device import Device
from lazyml.tensor.aliasing import rebind
from lazyml.tensor.gradient_rule import Forward, Gradients
from lazyml.tensor.history import History, Record
from lazyml.tensor.tensor import Tensor

R = TypeVar("R")

#: These cost nothing to make again, or are not worth storing in the form that they have.
_NOT_STORED = (Op.CONSTANT, Op.SCALAR, Op.IOTA, Op.DEQUANTIZE)

#: The history whose gradients `autograd.grad` is finding.
asked_for: ContextVar[Collection[History]] = ContextVar("asked_for", default=())


class _Checkpoint(Rewriting):
    def __init__(self, earlier: Rewriting | None = None, given: Sequence[Tensor] = ()) -> None:
        #: What is older than this is read through a barrier.
        self._saved_until = earlier.times[-1][1] if earlier else -1
        #: For each device, the gradient that the work waits for: the last to be made.
        self._awaited: dict[Device, Node] = {}
        for gradient in sorted(given, key=lambda x: x.node.born):
            node = gradient.node
            while node.op is Op.VIEW:
                node = node.inputs[0]
            if node.size and node.op not in _NOT_STORED:
                self._awaited[gradient.device] = node
        super().__init__(earlier)

    def _is_copied(self, node: Node) -> bool:
        if node.op in (Op.HOST, Op.DEQUANTIZE) or not node.inputs:
            return False  # other processes count on an exchange happening once
        return self.is_inside(node.born) or (node.op is Op.VIEW and node.born < self._saved_until)

    def rewritten(
        self, nodes: Sequence[Node], keys: Sequence[Any], outputs: Sequence[Tensor]
    ) -> list[Node]:
        copies: dict[Node, Node] = {}
        results = [self._copy(x, y.device, copies) for x, y in zip(nodes, outputs, strict=True)]
        with no_grad():  # a running mean, say, is then computed with the results, and not again
            for tensor in self.written:
                if tensor._alias is None:
                    node = self._copy(tensor.node, tensor.device, copies)
                    rebind(tensor, Tensor(node, tensor.device))
        return results

    def _copy(self, root: Node, device: Device, copies: dict[Node, Node]) -> Node:
        def under(node: Node) -> Sequence[Node]:
            return node.inputs if node not in copies and self._is_copied(node) else ()

        for node in walk([root], under):
            if inputs := [copies[source] for source in under(node)]:
                if node.op is Op.ELEMENTWISE and node.arg == "threefry":
                    # A mask is drawn from single numbers alone, and should not be kept either.
                    inputs[0] = self._behind_barrier(node.inputs[0], inputs[0], device)
                copies[node] = node.with_inputs(tuple(inputs))
            elif node not in copies:
                is_stored = node.size > 1 and not (
                    node.op in _NOT_STORED or has_several_results(node)
                )
                copies[node] = self._behind_barrier(node, node, device) if is_stored else node
        return copies[root]

    def _behind_barrier(self, original: Node, node: Node, device: Device) -> Node:
        if original.born > self._saved_until:
            return node
        inputs = (node, self._awaited[device]) if device in self._awaited else (node,)
        return Node(Op.BOUNDARY, inputs, node.shape, node.dtype, BARRIER)

    def gradients(self, call: Call, given: dict[int, Tensor], forward: Forward) -> Gradients:
        if any(type(x) is Record and self.is_inside(x.born) for x in asked_for.get()):
            # The pass needs a gradient from the middle, so it goes through the pattern itself.
            return [*[None] * len(call.wanted), *map(given.get, range(len(call.roots)))]
        return super().gradients(call, given, forward)

    def backward(self, given: list[Tensor], keys: list[Any]) -> tuple[Rewriting, list[Tensor]]:
        return _Checkpoint(self, given), given

    def parents(self, ends: list[History], roots: Sequence[History | None]) -> list[History | None]:
        # A tensor may leave the function by other ways, and a pass through it uses history up.
        # With that history among its parents, this call has its turn first.
        return [*ends, *roots]


def checkpoint(function: Callable[..., R], /, *args: Any, **kwargs: Any) -> R:
    """`function(*args, **kwargs)`, whose intermediate values the backward pass computes again.

    Only what the function reads is kept until then, which trades time for memory. Results and
    gradients are those of a plain call. The function's Python runs once, so dropout, autocast and
    running statistics need no care.

    >>> x = lm.asarray([0.0, 1.0], requires_grad=True)
    >>> lm.checkpoint(lambda x: (x * x) ** 2, x).sum().backward()
    >>> x.grad.tolist()
    [0.0, 4.0]
    """
    if not grad_enabled.get():
        return function(*args, **kwargs)
    region = _Checkpoint()
    leaves: list[Any] = []
    layout = trees.flatten(region.call(function, *args, **kwargs), leaves)
    made = (x for x in leaves if isinstance(x, Tensor) and region.is_inside(x._born))
    outputs = list(dict.fromkeys(made))
    results = dict(
        zip(map(id, outputs), region.finish(outputs, [None] * len(outputs)), strict=True)
    )
    result: R = trees.unflatten(layout, (results.get(id(x), x) for x in leaves))
    return result
