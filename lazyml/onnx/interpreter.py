"""Runs a graph's nodes in order. That builds tensors, and computes nothing on the device."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass

import numpy as np

from lazyml import ops
from lazyml.ir import dtypes
from lazyml.ir.dtypes import DType
from lazyml.onnx.folding import fold
from lazyml.onnx.graph import Graph, Node, Value
from lazyml.onnx.operators import OPERATORS
from lazyml.onnx.operators.table import Subgraph, on_device
from lazyml.onnx.reader import function_body
from lazyml.tensor.tensor import Tensor

Scope = MutableMapping[str, Value]
#: Sees each node with its inputs and its results.
Observer = Callable[[Node, Sequence[Value], Sequence[Value]], None]


@dataclass(frozen=True)
class Interpreter:
    weights: Mapping[str, Tensor | None]
    #: What stands for float32 since the module was converted, as by `half()`.
    precision: DType

    def run(
        self, graph: Graph, outer: Scope | None, *inputs: Value, observe: Observer | None = None
    ) -> list[Value]:
        own: Scope = {"": None, **graph.constants}
        own.update((name, self.weights[key]) for name, key in graph.weights.items())
        own.update(dict.fromkeys(port.name for port in graph.inputs))
        own.update(zip((port.name for port in graph.inputs), inputs, strict=False))
        scope = own if outer is None else ChainMap(own, outer)
        for node in graph.nodes:
            values = [scope[name] for name in node.inputs]
            try:
                results = self._results(node, values, scope)
            except (ValueError, TypeError, IndexError) as error:
                kind = next(k for k in (ValueError, TypeError, IndexError) if isinstance(error, k))
                raise kind(f"{node.op} node {node.name or node.outputs[0]!r}: {error}") from error
            if observe:
                observe(node, values, results)
            own.update(pair for pair in zip(node.outputs, results, strict=False) if pair[0])
            # A value that is still held when its readers run would have to be stored.
            for name in node.last_reads:
                own.pop(name, None)
        return [scope[port.name] for port in graph.outputs]

    def _results(self, node: Node, values: list[Value], scope: Scope) -> Sequence[Value]:
        if (folded := fold(node, values)) is not None:
            return (folded,)
        result = NotImplemented
        if operator := OPERATORS.get(node.op):
            attributes = {
                name: Subgraph(value, functools.partial(self.run, value, scope))
                if isinstance(value, Graph)
                else value
                for name, value in node.attributes.items()
            }
            result = operator.call(node, values, attributes, self.tensor)
        if result is NotImplemented:
            return self.run(node.original or function_body(node, values), None, *values)
        results = result if isinstance(result, tuple) else (result,)
        if self.precision is dtypes.float32:
            return results
        return [self.tensor(x) if isinstance(x, Tensor) else x for x in results]

    def tensor(self, value: Value) -> Value:
        """A value on the device, in the module's precision."""
        if self.precision is dtypes.float32 or getattr(value, "dtype", None) != np.float32:
            return on_device(value)
        if isinstance(value, np.ndarray) and self.precision in dtypes.HALVES:
            # Masks are made by multiplying the lowest float32 by 0 or 1, so it must stay finite.
            limit = ops.finfo(self.precision).max
            value = np.where(np.isfinite(value), value.clip(-limit, limit), value)
        return ops.astype(on_device(value), self.precision)
