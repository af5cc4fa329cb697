"""Finds what an exporter has spelt out, and makes one node of it.

Attention gets its own kernels that way. The norms, GELU and log-softmax would fuse as they are,
but as one node they stay in float32 inside, and take less Python. Each new node keeps the nodes
that it replaces, for shapes or dtypes that its operator in `operators.spelt_out` declines.
"""

from __future__ import annotations

import math

from lazyml.onnx.graph import Graph, Node, Port
from lazyml.onnx.matching import Either, Host, Made, Match, Matcher, Number, Pattern, Weight


def _maybe(op: str, x: Pattern, *others: Pattern) -> Pattern:
    return Either(Made(op, x, *others), x)


def _attention() -> Pattern:
    """`softmax(query @ keys * scale + mask) @ value`."""

    def scaled(x: Pattern, name: str) -> Pattern:
        return Either(Made("Mul", x, Host(f"{name}_factor")), _maybe("Div", x, Host(f"{name}_by")))

    product = Made("MatMul", scaled("query", "query"), scaled("keys", "keys"))
    scores = scaled(_maybe("Cast", product), "scores")
    scores = Either(
        Made("Where", "hidden", Host("fill"), scores),
        Made("Where", "visible", scores, Host("fill")),
        scores,
    )
    weights = _maybe("Cast", Made("Softmax", _maybe("Cast", _maybe("Add", scores, "mask"))))
    # A query that sees no key gets zeros: in PyTorch's spelling, and in the standard's.
    weights = Either(
        Made("Where", Made("IsNaN", weights), Host("zero"), weights),
        Made("Where", "blind", Host("zero"), weights),
        weights,
    )
    return Made("MatMul", weights, "value")


def _standardized(x: Pattern) -> Pattern:
    """`x / sqrt(mean(x * x) + epsilon)`."""
    square = Either(Made("Pow", x, Number(2)), Made("Mul", x, x))
    root = Made("Sqrt", Made("Add", Made("ReduceMean", square), Host("epsilon")))
    inverse = Either(Made("Reciprocal", root), Made("Div", Number(1), root))
    return _maybe("Mul", Either(Made("Div", x, root), Made("Mul", x, inverse)), Weight("weight"))


def _gelu(step: Pattern) -> Pattern:
    """`x * (1 + step) / 2`."""
    rise, half = Made("Add", step, Number(1)), Number(0.5)
    orders = (("x", rise, half), ("x", half, rise), (rise, half, "x"))
    return Either(*(Made("Mul", Made("Mul", a, b), c) for a, b, c in orders))


def _angle() -> Pattern:
    """`atan2(y, x)`, for which ONNX has no operator."""
    slope = Made("Atan", Made("Div", "y", "x"))
    turned = (Made(op, slope, Number(math.pi)) for op in ("Add", "Sub"))
    behind = Made("Where", Made("Greater", "y", Number(0)), *turned)
    return Made("Where", Made("Less", "x", Number(0)), behind, slope)


_OVER_ROOT_2 = Either(Made("Div", "x", Number(2**0.5)), Made("Mul", "x", Number(2**-0.5)))
_CUBE = Either(Made("Pow", "x", Number(3)), Made("Mul", "x", Made("Mul", "x", "x")))
_CUBIC = Made("Add", "x", Made("Mul", _CUBE, Number(0.044715)))
_CENTRED = Made("Sub", "x", Made("ReduceMean", "x"))

#: The variables of a pattern are the keywords of the operator of that name.
PATTERNS: dict[str, Pattern] = {
    "lazyml.Attention": _attention(),
    "lazyml.LayerNorm": _maybe("Add", _standardized(_CENTRED), Weight("bias")),
    "lazyml.RMSNorm": _standardized("x"),
    "lazyml.Gelu": _gelu(Made("Erf", _OVER_ROOT_2)),
    "lazyml.TanhGelu": _gelu(Made("Tanh", Made("Mul", _CUBIC, Number(math.sqrt(2 / math.pi))))),
    "lazyml.LogSoftmax": Made("Sub", "x", Made("Log", Made("ReduceSum", Made("Exp", "x")))),
    "lazyml.Angle": _angle(),
}
#: The operators that a pattern can end in.
_ENDS = ("Add", "Div", "MatMul", "Mul", "Sub", "Where")


def fuse_patterns(graph: Graph) -> None:
    _bypass_identities(graph)
    matcher, nodes = Matcher(graph), list(graph.nodes)
    positions = {node: at for at, node in enumerate(nodes)}
    taken: set[Node] = set()
    for node in reversed(nodes):  # so that the longest match wins
        for op, pattern in PATTERNS.items():
            if node.op in _ENDS and node not in taken and (match := matcher.find(pattern, node)):
                taken |= match.nodes
                parts = sorted(match.nodes, key=positions.__getitem__)
                graph.nodes[positions[node]] = _fused(op, match, parts)
    graph.prune()


def _bypass_identities(graph: Graph) -> None:
    sources: dict[str, str] = {}
    for node in graph.nodes:
        node.inputs = tuple(sources.get(name, name) for name in node.inputs)
        if node.op == "Identity":
            sources[node.outputs[0]] = node.inputs[0]
    graph.prune()


def _fused(op: str, match: Match, parts: list[Node]) -> Node:
    last = parts[-1]
    original = Graph([part.copy() for part in parts], [], [Port(last.outputs[0])], {})
    inputs = tuple(dict.fromkeys(original.free_names()))
    original.inputs = list(map(Port, inputs))
    original.prune()
    attributes = {"variables": match.variables}
    return Node(op, inputs, last.outputs, attributes, last.name, original=original)
