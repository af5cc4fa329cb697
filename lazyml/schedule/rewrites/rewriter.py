"""Applies a rewrite rule to every node of a graph, and merges common subexpressions."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence

from lazyml.ir.node import Node, Op, has_several_results, topological

Rule = Callable[[Node], Node]


def rewrite(
    outputs: Sequence[Node], rule: Rule, replaced: Mapping[Node, Node] | None = None
) -> list[Node]:
    """A new graph for `outputs`. The rule sees each node with its inputs already rewritten."""
    new = dict(replaced or {})
    by_content: dict[Hashable, Node] = {}
    unique = {node: node for node in new.values()}

    def intern(root: Node, original: Node) -> Node:
        pending = [root]
        while pending:
            node = pending[-1]
            if missing := [source for source in node.inputs if source not in unique]:
                pending += missing
                continue
            pending.pop()
            if node not in unique:
                node.inputs = tuple(unique[source] for source in node.inputs)
                node.origin = node.origin or original.origin
                content = (node.op, node.arg, node.shape, node.dtype, node.inputs)
                unique[node] = by_content.setdefault(content, node)
        return unique[root]

    for node in topological(outputs, stop=new):
        new[node] = intern(rule(node.with_inputs(tuple(new[s] for s in node.inputs))), node)
    return [new[node] for node in outputs]


class CompositeOpener:
    """A rule that replaces a composite, or one of its results, by the body that computes it."""

    def __init__(self) -> None:
        #: For each composite, the copies of its body's nodes so far. Its results share them.
        self._copies: dict[Node, dict[Node, Node]] = {}

    def __call__(self, node: Node) -> Node:
        if node.op is Op.RESULT and node.inputs[0].op is Op.COMPOSITE:
            whole, number = node.inputs[0], node.arg
        elif node.op is Op.COMPOSITE and not has_several_results(node):
            whole, number = node, 0
        else:
            return node
        if (copies := self._copies.get(whole)) is None:
            copies = self._copies[whole] = dict(zip(whole.arg.leaves, whole.inputs, strict=True))
        result: Node = whole.arg.results[number]
        for part in topological([result], stop=copies):
            copies[part] = self(part.with_inputs(tuple(copies[s] for s in part.inputs)))
        return copies[result]
