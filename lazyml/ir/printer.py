"""A graph as text, one node a line."""

from __future__ import annotations

from collections.abc import Sequence

from lazyml.ir.node import Node, Op, topological


def format_graph(outputs: Sequence[Node]) -> str:
    names: dict[Node, str] = {}
    lines = []
    for node in topological(outputs):
        names[node] = f"%{len(names)}"
        operands = [names[source] for source in node.inputs]
        if node.arg is not None and node.op is not Op.ELEMENTWISE:
            operands.append(str(node.arg))
        kind = f"{node.dtype}{list(node.shape)}"
        lines.append(f"{names[node]}: {kind} = {node.label}({', '.join(operands)})")
    return "\n".join([*lines, f"return {', '.join(names[node] for node in outputs)}", ""])
