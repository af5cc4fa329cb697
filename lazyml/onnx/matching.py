"""A small language for patterns of nodes, and the search for them.

A pattern describes how a value is made. A string is a variable: it matches any value, and the same
one wherever it appears.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from lazyml.ir.dtypes import as_dtype
from lazyml.onnx.folding import host_names
from lazyml.onnx.graph import Graph, Node

_COMMUTATIVE = ("Add", "Mul")


class Made:
    """The first output of an `op` node. Inputs beyond those given must be on the host."""

    def __init__(self, op: str, *inputs: Pattern) -> None:
        self.op, self.inputs = op, inputs


class Either:
    """The earlier options are preferred."""

    def __init__(self, *options: Pattern) -> None:
        self.options = options


@dataclass(frozen=True)
class Number:
    """A floating-point constant with no axes, equal to `value` but for its rounding."""

    value: float


@dataclass(frozen=True)
class Host:
    """A variable for a value that follows from constants and shapes."""

    name: str


@dataclass(frozen=True)
class Weight:
    """A variable for a value that the file holds."""

    name: str


Pattern = str | Made | Either | Number | Host | Weight


@dataclass(frozen=True)
class Match:
    variables: dict[str, str] = field(default_factory=dict)
    nodes: frozenset[Node] = frozenset()


class Matcher:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._on_host = graph, host_names(graph)
        self._producers = {node.outputs[0]: node for node in graph.nodes}
        #: For each value, the nodes that need its elements. None stands for the caller.
        self._readers: dict[str, set[Node | None]] = {port.name: {None} for port in graph.outputs}
        for node in graph.nodes:
            if node.op not in ("Shape", "Size"):
                for name in node.inputs[:1] if node.op == "CastLike" else node.reads:
                    self._readers.setdefault(name, set()).add(node)

    def find(self, pattern: Pattern, last: Node) -> Match | None:
        """The first match that ends in `last`, and whose inner values nothing else needs."""
        for match in self._matches(pattern, last.outputs[0], Match()):
            inner = [name for node in match.nodes - {last} for name in node.outputs]
            if all(self._readers.get(name, set()) <= match.nodes for name in inner):
                return match
        return None

    def _matches(self, pattern: Pattern, value: str, so_far: Match) -> Iterator[Match]:
        match pattern:
            case str():
                if so_far.variables.get(pattern, value) == value:
                    yield replace(so_far, variables={**so_far.variables, pattern: value})
            case Host(name) if value in self._on_host:
                yield from self._matches(name, value, so_far)
            case Weight(name) if value in self._graph.weights or value in self._graph.constants:
                yield from self._matches(name, value, so_far)
            case Number(number) if self._is_number(value, number):
                yield so_far
            case Either():
                for option in pattern.options:
                    yield from self._matches(option, value, so_far)
            case Made() if (node := self._producers.get(value)) and node.op == pattern.op:
                so_far = replace(so_far, nodes=so_far.nodes | {node})
                yield from self._all(pattern.inputs, node.inputs, so_far)
                if node.op in _COMMUTATIVE:
                    yield from self._all(pattern.inputs, node.inputs[::-1], so_far)

    def _all(
        self, patterns: Sequence[Pattern], values: Sequence[str], so_far: Match
    ) -> Iterator[Match]:
        if not patterns and self._on_host.issuperset(values):
            yield so_far
        elif patterns and values:
            for match in self._matches(patterns[0], values[0], so_far):
                yield from self._all(patterns[1:], values[1:], match)

    def _is_number(self, value: str, number: float) -> bool:
        array = self._graph.constants.get(value)
        if array is None or array.ndim or not as_dtype(array.dtype).is_float:
            return False
        return abs(float(array) - number) <= abs(number) * float(as_dtype(array.dtype).finfo.eps)
