"""The table of operators.

An operator is a function. Its positional parameters are the node's inputs, and its keywords are the
attributes, in snake case; one named `node` receives the node. The annotation of an input says how
it arrives: `Static` as a NumPy array, read from the device if need be; `Value` as it is; any other
as a Tensor. Several results are a tuple.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from lazyml import ops
from lazyml.onnx.graph import Graph, Node, Value
from lazyml.tensor.tensor import Tensor

#: An input that the host must know, or the attribute that it was in an earlier opset.
Static = Any
Kind = Literal["static", "value", "tensor"]
Refusal = Callable[[Node], str | None]
F = TypeVar("F", bound=Callable[..., Any])


class Subgraph(NamedTuple):
    """A graph attribute, bound to the values around its node."""

    graph: Graph
    run: Callable[..., list[Value]]


def on_device(value: Value) -> Value:
    if not isinstance(value, np.ndarray):
        return value
    if value.size and value.tobytes() == value.reshape(-1)[:1].tobytes() * value.size:
        return ops.full(value.shape, value.reshape(-1)[0], value.dtype)  # needs no upload
    return ops.asarray(value, value.dtype)


def on_host(value: Value) -> Value:
    return value.numpy() if isinstance(value, Tensor) else value


def integers(value: Static) -> list[int]:
    return [] if value is None else [int(number) for number in np.asarray(value).reshape(-1)]


def integer(value: Static) -> int:
    return int(np.asarray(value).item())


class Operator:
    def __init__(
        self,
        function: Callable[..., Any],
        refuses: Refusal | None,
        sized_by_data: bool,
        draws: Callable[[Node], bool],
    ) -> None:
        self.draws = draws
        self.function, self._refuses, self.sized_by_data = function, refuses, sized_by_data
        self._signature = inspect.signature(function)
        kinds: dict[str, Kind] = {"Static": "static", "Value": "value"}
        self._kinds = [
            kinds.get(str(parameter.annotation), "tensor")
            for parameter in self._signature.parameters.values()
            if parameter.kind < parameter.KEYWORD_ONLY
        ]
        self._wants_node = "node" in self._signature.parameters
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in self._signature.parameters.values())

    def kind(self, position: int) -> Kind:
        return self._kinds[min(position, len(self._kinds) - 1)]

    def problem(self, node: Node) -> str | None:
        """What the node asks for that this implementation lacks."""
        unknown = sorted(set(node.attributes).difference(self._signature.parameters))
        if unknown and not self._takes_any:
            return f"{node.op} with {', '.join(unknown)}"
        if self._refuses and (refusal := self._refuses(node)):
            return refusal
        try:
            self._signature.bind(*node.inputs, **node.attributes, **self._extras(node))
        except TypeError as error:
            raise ValueError(f"the {node.op} node {node.name!r} is malformed: {error}") from None
        return None

    def _extras(self, node: Node) -> dict[str, Node]:
        return {"node": node} if self._wants_node else {}

    def call(
        self,
        node: Node,
        values: Sequence[Value],
        attributes: dict[str, Any],
        as_tensor: Callable[[Value], Value],
    ) -> Any:
        inputs = [
            as_tensor(x)
            if (kind := self.kind(at)) == "tensor"
            else on_host(x)
            if kind == "static"
            else x
            for at, x in enumerate(values)
        ]
        return self.function(*inputs, **attributes, **self._extras(node))


OPERATORS: dict[str, Operator] = {}

#: Operators that run as the standard defines them, through others. One that is also in OPERATORS
#: does so where its function returns NotImplemented.
EXPANDED = frozenset(
    """AffineGrid Attention BlackmanWindow CausalConvWithState Celu CenterCropPad DepthToSpace
    DynamicQuantizeLinear GeGLU GroupNormalization GroupedMatMul HammingWindow HannWindow
    LinearAttention LogCumSumExp MeanVarianceNormalization NegativeLogLikelihoodLoss Pack
    RotaryEmbedding Shrink SoftmaxCrossEntropyLoss SpaceToDepth SwiGLU Unpack""".split()
)


def operator(
    *names: str,
    refuses: Refusal | None = None,
    sized_by_data: bool = False,
    draws: Callable[[Node], bool] = lambda node: False,
) -> Callable[[F], F]:
    """Enter a function in the table.

    `refuses` names, at load, a use that it does not support. `sized_by_data` says that the shape of
    a result depends on the elements of an input that is not `Static`. `draws` tells whether a node
    may draw random numbers.
    """

    def enter(function: F) -> F:
        OPERATORS.update(dict.fromkeys(names, Operator(function, refuses, sized_by_data, draws)))
        return function

    return enter


def choose(what: str, name: str, options: dict[str, Any]) -> Any:
    """The option that a string attribute names."""
    if name not in options:
        raise ValueError(f"{what} must be one of {', '.join(options)}, not {name!r}")
    return options[name]
