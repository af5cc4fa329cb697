"""An ONNX model as a Module: its weights, and the checks on its inputs."""

from __future__ import annotations

import os
from collections.abc import Collection
from typing import Any, TypeVar

import numpy as np

from lazyml import ops
from lazyml.ir import dtypes
from lazyml.nn.module import Module
from lazyml.nn.parameter import Parameter
from lazyml.nn.quantization import quantize_weights
from lazyml.onnx.files import Source, read_model
from lazyml.onnx.folding import FOLDS, SMALL
from lazyml.onnx.graph import Graph, Port, Value
from lazyml.onnx.interpreter import Interpreter
from lazyml.onnx.operators import OPERATORS
from lazyml.onnx.patterns import fuse_patterns
from lazyml.onnx.reader import read_graph
from lazyml.onnx.repacking import repack
from lazyml.onnx.specializing import Specializations
from lazyml.ops.lossless import exactly
from lazyml.ops.quantization import encodable_format
from lazyml.runtime.registry import DeviceLike, default_device, get_device
from lazyml.tensor.support import require_doubles
from lazyml.tensor.tensor import Tensor

T = TypeVar("T")

#: The positions of the inputs that are statistics or scales, which training must leave alone.
_NOT_TRAINED = {
    "BatchNormalization": (3, 4),
    "DequantizeLinear": (1,),
    "QuantizeLinear": (1,),
    "RotaryEmbedding": (1, 2),
    "com.microsoft.GroupQueryAttention": (7, 8),
    "com.microsoft.RotaryEmbedding": (2, 3),
}
#: The operators that multiply by their second input.
_PRODUCTS = (
    "MatMul",
    "Gemm",
    *(f"com.microsoft.{name}" for name in ("Attention", "FusedGemm", "FusedMatMul")),
)
#: How the names begin of the operators on quantised weights, whose floats are left alone too.
_QUANTIZED = tuple(
    f"com.microsoft.{start}"
    for start in """Dequantize DynamicQuantize GatherBlock MatMulInteger MatMulNBits QAttention
    QEmbed QGemm QLinear Quantize""".split()
)


def load(path_or_model: Source, *, device: DeviceLike | None = None) -> Model:
    """Load an ONNX file, its bytes or a `ModelProto` as a `Model` on `device`.

    It raises `UnsupportedError`, listing everything that lazyml lacks for the model, or
    `ValueError` if the model is broken.
    """
    home = get_device(device)
    try:
        graph = read_graph(*read_model(path_or_model))
        with default_device(home):
            return Model(graph)
    except ValueError as error:
        name = path_or_model if isinstance(path_or_model, str | os.PathLike) else "the model"
        raise ValueError(f"cannot load {name!s}: {error}") from None


class Model(Module):
    """An ONNX graph as a module, which can be trained, captured and quantised. `load` makes one.

    `inputs` and `outputs` list the graph's, each with its `name`, `dtype` and `shape`. The keys of
    `state_dict` are the names of the file's initializers, and of a block format where one is used.
    """

    #: Follows `to()`, and so tells the device and the precision of a model with no weights too.
    _probe: Tensor

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._specializations = Specializations(graph)
        self.inputs, self.outputs = tuple(graph.inputs), tuple(graph.outputs)
        self.register_buffer("_probe", ops.zeros(()), persistent=False)
        for owner, name, tensor in repack(graph):
            self._buffers[self._key(owner, name)] = tensor
        structural, untrained = _special_constants(graph)
        for part in graph.walk():
            for name in [name for name in part.constants if name not in structural]:
                self._adopt(part, name, name in part.initializers and name not in untrained)
        for part in list(graph.walk()):
            fuse_patterns(part)

    def _adopt(self, graph: Graph, name: str, trained: bool) -> None:
        """Move a constant to the device, unless it is a small one that is no weight."""
        array = graph.constants[name]
        is_float = dtypes.as_dtype(array.dtype).is_float
        if array.size <= SMALL and not (is_float and array.ndim and name in graph.initializers):
            return
        key, tensor = self._key(graph, name), ops.asarray(graph.constants.pop(name))
        # The tables are written directly, since ONNX's names need not be attribute names.
        if trained and is_float:
            self._parameters[key] = Parameter(tensor)
        else:
            self._buffers[key] = tensor

    def _key(self, graph: Graph, name: str) -> str:
        """Have the graph look for a value among the module's weights, under the key returned."""
        key = name
        while key in self._parameters or key in self._buffers:  # subgraphs may repeat a name
            key += "_"
        graph.weights[name] = key
        return key

    def _lookup(self, target: str, kind: type[T]) -> T:
        found = self._parameters.get(target, self._buffers.get(target))
        return found if isinstance(found, kind) else super()._lookup(target, kind)

    def quantize(self, format: str, exclude: Collection[str] = ()) -> Model:
        """Quantise the weights that only matrix products read, in place; return the model.

        `format` is a block format such as "Q8_0", and `exclude` names weights to leave alone.
        """
        kind, excluded = (
            encodable_format(format),
            {exclude} if isinstance(exclude, str) else exclude,
        )
        if unknown := [name for name in excluded if name not in self._parameters]:
            raise ValueError(f"cannot exclude {unknown[0]!r}: there is no weight of that name")
        parts = list(self._graph.walk())
        otherwise_read = {
            name
            for part in parts
            for node in part.nodes
            for at, name in enumerate(node.inputs)
            if at != 1 or node.op not in _PRODUCTS
        }
        weights = {
            key: weight
            for part in parts
            for name, key in part.weights.items()
            if name not in otherwise_read and key not in excluded
            if (weight := self._parameters.get(key)) is not None and weight.ndim == 2
        }
        quantize_weights(weights, kind)
        return self

    def forward(self, /, *inputs: Any, **named: Any) -> tuple[Any, ...]:
        """Run the graph on tensors or arrays, given by position or by name.

        The result is a tuple in the order of `outputs`. Floating-point inputs are converted to the
        model's dtype.
        """
        interpreter = Interpreter(self._parameters | self._buffers, self._probe.dtype)
        with default_device(self._probe.device):
            values = list(map(interpreter.tensor, self._bind(inputs, named)))
            results = self._specializations.run(interpreter, values)
            return tuple(_fresh(interpreter.tensor(result)) for result in results)

    def _bind(self, inputs: tuple[Any, ...], named: dict[str, Any]) -> list[Value]:
        names = [port.name for port in self.inputs]
        given = dict(zip(names, inputs, strict=False))
        if len(inputs) > len(names):
            raise TypeError(f"got {len(inputs)} inputs; {self._expected()}")
        for name in named:
            if name not in names or name in given:
                fault = "is given twice" if name in given else "is no input"
                raise TypeError(f"{name!r} {fault}; {self._expected()}")
        given |= named
        return [self._checked(port, given.get(port.name)) for port in self.inputs]

    def _checked(self, port: Port, value: Any) -> Value:
        if value is None:
            if port.is_optional:
                return None
            raise TypeError(f"the input {port.name!r} is missing; {self._expected()}")
        if port.is_sequence:
            return [self._tensor(Port(port.name, port.dtype), item) for item in value]
        return self._tensor(port, value)

    def _tensor(self, port: Port, value: Any) -> Tensor:
        from_python = isinstance(value, int | float | list | tuple)
        value = value if isinstance(value, Tensor | np.ndarray) else np.asarray(value)
        own = dtypes.as_dtype(value.dtype)
        wanted = port.dtype or own
        wanted = self._probe.dtype if wanted is dtypes.float32 else wanted
        if wanted is dtypes.float64:
            require_doubles(self._probe.device, f"the input {port.name!r}")
        # Floats take the model's dtype, as in any layer. Of integers nothing may be lost.
        narrows = own is dtypes.int64 and wanted.is_integer and wanted is not own
        if not (
            (own.is_float and wanted.is_float)
            or (own.is_float == wanted.is_float and ops.can_cast(own, wanted))
            or narrows
            or (from_python and own.is_integer and wanted is not dtypes.bool)
        ):
            raise TypeError(f"the input {port.name!r} is {own}; {self._expected()}")
        if port.shape is not None and (
            value.ndim != len(port.shape)
            or any(type(n) is int and n != m for n, m in zip(port.shape, value.shape, strict=True))
        ):
            raise ValueError(f"the input {port.name!r} has shape {value.shape}; {self._expected()}")
        if isinstance(value, Tensor) and value.device is not self._probe.device:
            raise ValueError(
                f"the input {port.name!r} is on {value.device}, and the model on "
                f"{self._probe.device}; move one of them"
            )
        if narrows and isinstance(value, Tensor):
            return exactly(value, wanted)
        return ops.asarray(value.tolist() if from_python or narrows else value, wanted)

    def _expected(self) -> str:
        return f"the model expects {', '.join(map(str, self.inputs)) or 'no inputs'}"

    def extra_repr(self) -> str:
        lines = [f"input {port}" for port in self.inputs]
        return "\n".join(lines + [f"output {port}" for port in self.outputs])


def _fresh(value: Value) -> Value:
    """An output that shares no writes with an input or a weight."""
    if isinstance(value, list):
        return list(map(_fresh, value))
    return None if value is None else ops.copy(value)


def _special_constants(graph: Graph) -> tuple[set[str], set[str]]:
    """The values that decide a shape, such as the scales of a Resize; and those not to train."""
    structural: set[str] = set()
    untrained: set[str] = set()
    constants = {name: x for part in graph.walk() for name, x in part.constants.items()}
    for part in reversed(list(graph.walk())):
        for node in reversed(part.nodes):
            operator, passes = OPERATORS.get(node.op), node.op in FOLDS
            for at, name in enumerate(node.inputs):
                if (operator and operator.kind(at) == "static") or (
                    passes and node.outputs[0] in structural
                ):
                    structural.add(name)
                if at in _NOT_TRAINED.get(node.op, ()) or node.op.startswith(_QUANTIZED):
                    untrained.add(name)
    # A shape takes a few numbers. Anything larger is a weight, whatever depends on it.
    return {
        name for name in structural if name in constants and constants[name].size <= 16
    }, untrained
