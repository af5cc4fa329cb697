"""Sums of a value over the samples of `vmap`, which are the gradients of what the samples share.

A weight's gradient is itself a sum over rows. Samples can join those rows, and then no copy of it
is made for each. The sum over samples is therefore moved down through linear work to such nodes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lazyml.ir import build, dtypes
from lazyml.ir.batching import Batched
from lazyml.ir.node import Addressing, Node, Op
from lazyml.schedule.rewrites.rewriter import CompositeOpener

_LINEAR = ("add", "subtract", "negative", "cast", "conj", "real", "imag", "complex")


class Totals:
    """Sums nodes over the samples, given the function that batches them."""

    def __init__(self, batched: Callable[[Node], Batched]) -> None:
        self._batched = batched
        #: None where there is no better way than to compute the samples and add them.
        self._better: dict[Node, Node | None] = {}

    def of(self, root: Node) -> Node:
        stack: list[tuple[Node, Sequence[Node] | None]] = [(root, None)]
        while stack:
            node, terms = stack.pop()
            if terms is not None:
                self._better[node] = total = self._folded(node) or self._of_terms(node, terms)
                if total is not None:
                    total.origin = total.origin or node.origin
            elif node not in self._better:
                terms = self._terms(node)
                stack += [(node, terms), *((term, None) for term in terms)]
        return self._total(root)

    def _total(self, node: Node) -> Node:
        if (better := self._better[node]) is not None:
            return better
        source = node
        while source.op is Op.VIEW and not source.inputs[1:]:
            source = source.inputs[0]
        if source.op is Op.CONSTANT and not build.constant_value(source):
            return node
        wide = build.cast(self._batched(node).spread(), dtypes.accumulator(node.dtype))
        return build.reshape(build.cast(build.reduce(wide, "add", [0]), node.dtype), node.shape)

    def _terms(self, node: Node) -> Sequence[Node]:
        """Inputs in which `node` is linear, if its sum can be made of theirs."""
        if not self._batched(node).is_mapped or not node.dtype.is_inexact:
            return ()
        if (opened := CompositeOpener()(node)) is not node:
            return [opened]
        inputs, mapped = node.inputs, [self._batched(x).is_mapped for x in node.inputs]
        start = stop = 0
        match node.op:
            case Op.SCATTER if node.arg.combine == "add":
                return inputs[:1]
            case Op.ELEMENTWISE if node.arg in _LINEAR:
                stop = len(inputs)
            case Op.ELEMENTWISE if node.arg == "multiply":
                start, stop = (0, 1) if mapped[0] else (1, 2)
            case Op.CONCAT:
                stop = len(inputs)
            case Op.UPDATE:
                stop = 2
            case Op.VIEW | Op.BOUNDARY:
                stop = 1
            case Op.REDUCE if node.arg.combine == "add":
                stop = 1
        return () if any(mapped[stop:]) else inputs[start:stop]

    def _of_terms(self, node: Node, terms: Sequence[Node]) -> Node | None:
        if all(self._better[term] is None for term in terms):
            return None
        if node.op in (Op.COMPOSITE, Op.RESULT):
            return self._total(terms[0])
        totals = {term: self._total(term) for term in terms}
        return node.with_inputs(tuple(totals.get(x) or self._batched(x).node for x in node.inputs))

    def _folded(self, node: Node) -> Node | None:
        """The sum for a node that adds up rows itself."""
        if not self._batched(node).is_mapped or not node.dtype.is_inexact:
            return None
        inputs = list(map(self._batched, node.inputs))
        match node.op:
            case Op.MATMUL if all(x.is_mapped for x in inputs):
                left = build.swap_axes(inputs[0].transposed().folded(-2), -1, -2)
                return node.with_inputs((left, inputs[1].folded(-2)))
            case Op.CONV_WEIGHT_GRAD | Op.GROUPED_MATMUL_GRAD:
                return node.with_inputs(tuple(x.folded() for x in inputs))
            case Op.SCATTER if node.arg.combine == "add":
                return self._added_to(self._total(node.inputs[0]), node)
            case Op.VIEW if node.arg.kind == "embed" and any(x.is_mapped for x in inputs[1:]):
                return self._added_to(build.full(node.shape, 0, node.dtype), node)
        return None

    def _added_to(self, base: Node, node: Node) -> Node:
        """For a node that is batched as a scatter: the values of all samples, added to one base."""
        scatter = self._batched(node).node
        how = Addressing(scatter.arg.axes[1:], "add")
        return Node(Op.SCATTER, (base, *scatter.inputs[1:]), node.shape, node.dtype, how)
