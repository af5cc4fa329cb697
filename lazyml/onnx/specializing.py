"""Makes later calls with the same input shapes take less Python than the first.

Half of an exported transformer's nodes are shape arithmetic. The first call notes their results,
and later calls skip them. If the model reads no data, draws nothing and needs no gradient, even the
operators are skipped: a call copies the pending nodes that an earlier one built.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lazyml import ambient
from lazyml.ambient import autocast, grad_enabled
from lazyml.onnx.graph import Graph, Node, Value
from lazyml.onnx.interpreter import Interpreter
from lazyml.onnx.operators import OPERATORS
from lazyml.onnx.reader import function_body
from lazyml.onnx.stencil import Stencil
from lazyml.runtime.registry import get_device
from lazyml.tensor.tensor import Tensor

#: For how many sets of input shapes a model remembers.
_MOST = 64


class Specializations:
    """Runs one graph."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._known: dict[Hashable, _Specialization] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Specializations, (self._graph,)

    def run(self, interpreter: Interpreter, inputs: list[Value]) -> list[Value]:
        weights = list(interpreter.weights.values())
        key = (interpreter.precision, autocast.get(), get_device(), _signature([*inputs, *weights]))
        if known := self._known.get(key):
            return known.run(interpreter, inputs)
        watcher = _Watcher(self._graph)
        results = interpreter.run(self._graph, None, *inputs, observe=watcher.observe)
        for oldest in list(self._known)[: 1 - _MOST]:
            self._known.pop(oldest, None)
        plain = all(isinstance(x, Tensor | np.ndarray) for x in (*inputs, *results))
        can_copy = plain and not (watcher.varying or watcher.draws)
        self._known[key] = _Specialization(watcher.remainder(), can_copy)
        return results


def _signature(value: Value) -> Hashable:
    """All that an operator can learn about a value without reading it."""
    if isinstance(value, list):
        return tuple(map(_signature, value))
    return None if value is None else (value.shape, value.dtype)


class _Specialization:
    def __init__(self, graph: Graph, can_copy: bool) -> None:
        self._graph, self._can_copy = graph, can_copy
        self._stencil: Stencil | None = None

    def run(self, interpreter: Interpreter, inputs: list[Value]) -> list[Value]:
        arguments: list[Any] = [*inputs, *interpreter.weights.values()]
        if (
            not self._can_copy
            or ambient.trace.get() is not None
            or (grad_enabled.get() and any(x.requires_grad for x in arguments))
        ):
            return interpreter.run(self._graph, None, *inputs)

        def build(*tensors: Tensor) -> list[Tensor]:
            weights = dict(zip(interpreter.weights, tensors[len(inputs) :], strict=True))
            results = replace(interpreter, weights=weights).run(
                self._graph, None, *tensors[: len(inputs)]
            )
            return list(map(interpreter.tensor, results))

        self._stencil = self._stencil or Stencil(build, arguments, get_device())
        return self._stencil(arguments)


class _Watcher:
    """Sees one run, and tells what is left of the graph for inputs of the same shapes."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._nodes: list[Node] = []
        self._constants = dict(graph.constants)
        #: The values whose shapes, or whose elements on the host, may depend on the data.
        self.varying: set[str] = set()
        #: A copy of the nodes that draw random numbers would draw the same ones.
        self.draws = False

    def observe(self, node: Node, values: Sequence[Value], results: Sequence[Value]) -> None:
        self.draws |= node.op in OPERATORS and OPERATORS[node.op].draws(node)
        if self.varying.intersection(node.inputs) or _reads_data(node, values):
            self.varying.update(filter(None, node.outputs))
        elif all(isinstance(result, np.ndarray) for result in results):
            self._constants.update(p for p in zip(node.outputs, results, strict=False) if p[0])
            return
        self._nodes.append(node.copy())

    def remainder(self) -> Graph:
        graph = replace(self._graph, nodes=self._nodes, constants={})
        graph.prune()
        read = set(graph.free_names())
        graph.constants = {name: x for name, x in self._constants.items() if name in read}
        return graph


def _reads_data(node: Node, values: Sequence[Value]) -> bool:
    if node.op not in OPERATORS:  # it is defined by others, of whose inputs nothing is known here
        inner = function_body(node, list(values)).nodes
        return any(_may_read(x, range(len(x.inputs))) for x in inner)
    return _may_read(node, [at for at, value in enumerate(values) if isinstance(value, Tensor)])


def _may_read(node: Node, tensors: Iterable[int]) -> bool:
    """Whether it may need values on the host, given which of its inputs are on the device."""
    operator = OPERATORS.get(node.op)
    if operator is None or operator.sized_by_data or node.subgraphs:
        return True
    return any(operator.kind(at) == "static" for at in tensors)
