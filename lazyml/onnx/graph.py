"""An ONNX graph as plain Python objects, and the values that flow along it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import onnx

from lazyml.ir import dtypes
from lazyml.ir.dtypes import DType
from lazyml.tensor.realize import Array

#: A Tensor; a NumPy array, for what is known on the host; a list, for a sequence; or None.
Value = Any

_DTYPES: dict[int, DType] = {
    onnx.helper.np_dtype_to_tensor_dtype(dtype.dtype): dtype for dtype in dtypes.ALL
}


class UnsupportedError(NotImplementedError):
    """A valid model needs an operator, an attribute or a type that lazyml does not have."""


def dtype_of(element_type: int) -> DType:
    if element_type not in _DTYPES:
        raise UnsupportedError(f"unsupported type {onnx.TensorProto.DataType.Name(element_type)}")
    return _DTYPES[element_type]


@dataclass(frozen=True)
class Port:
    """An input or an output of a graph, with as much of its type as the model declares."""

    name: str
    dtype: DType | None = None
    #: An extent is a number, a name such as "batch", or None.
    shape: tuple[int | str | None, ...] | None = None
    is_sequence: bool = False
    is_optional: bool = False

    def __str__(self) -> str:
        extents = ["..."] if self.shape is None else ["?" if n is None else n for n in self.shape]
        kind = "optional " * self.is_optional + "sequence of " * self.is_sequence
        return f"{self.name}: {kind}{self.dtype or 'any'}[{', '.join(map(str, extents))}]"


@dataclass(eq=False)
class Node:
    op: str
    #: An empty name stands for an optional input or output that is left out.
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    #: Under their names in snake case.
    attributes: dict[str, Any] = field(default_factory=dict)
    name: str = ""
    #: The opset that introduced the definition of `op` which applies.
    version: int = 0
    #: The NodeProto, kept where the standard defines the operator through others.
    proto: bytes = b""
    #: That definition, for each combination of input types that has been seen.
    bodies: dict[Any, Graph] = field(default_factory=dict)
    #: The values that nothing after this node reads.
    last_reads: tuple[str, ...] = ()
    #: The nodes that this one replaces, if `patterns` made it.
    original: Graph | None = None

    def copy(self) -> Node:
        """For use in another graph, where other values may be last read here."""
        return replace(self)

    @property
    def subgraphs(self) -> list[Graph]:
        return [value for value in self.attributes.values() if isinstance(value, Graph)]

    @property
    def reads(self) -> list[str]:
        """Its inputs, and what its subgraphs take from around them."""
        outer = (name for graph in self.subgraphs for name in graph.free_names())
        return [name for name in (*self.inputs, *outer) if name]


@dataclass(eq=False)
class Graph:
    nodes: list[Node]
    inputs: list[Port]
    outputs: list[Port]
    #: Values that stay on the host.
    constants: dict[str, Array]
    #: Values that the module holds, and its keys for them.
    weights: dict[str, str] = field(default_factory=dict)
    #: The constants that the file lists as initializers, and not as Constant nodes.
    initializers: frozenset[str] = frozenset()
    #: Those of them that have 2 or 4 bits in the file, and are int8 here.
    widened: frozenset[str] = frozenset()

    def free_names(self) -> list[str]:
        """The names that it reads before defining them."""
        known = {*(port.name for port in self.inputs), *self.constants, *self.weights}
        free = []
        for node in self.nodes:
            free += [name for name in node.reads if name not in known]
            known.update(node.outputs)
        return free + [port.name for port in self.outputs if port.name not in known]

    def walk(self) -> Iterator[Graph]:
        """This graph and all within it."""
        yield self
        for node in self.nodes:
            for graph in node.subgraphs:
                yield from graph.walk()

    def prune(self) -> None:
        """Drop the nodes that no output needs, and note where each value is last read."""
        needed, kept = {port.name for port in self.outputs}, []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                node.last_reads = tuple(set(node.reads) - needed)
                needed.update(node.last_reads)
                kept.append(node)
        self.nodes = kept[::-1]
