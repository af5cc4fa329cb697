"""From ONNX's protobuf messages to a `Graph`. All that is unsupported is reported together."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx import AttributeProto, defs, helper, numpy_helper

from lazyml.ir.dtypes import as_dtype
from lazyml.ir.views import Shape
from lazyml.onnx.files import external_bytes
from lazyml.onnx.graph import Graph, Node, Port, UnsupportedError, Value, dtype_of
from lazyml.onnx.operators import EXPANDED, OPERATORS
from lazyml.onnx.upgrading import STANDARD_DOMAINS, all_nodes, definition, is_outdated, upgraded
from lazyml.random import default_rng
from lazyml.tensor.realize import Array

NEWEST_OPSET = 29
#: onnxruntime writes these into the standard's domain, whatever the opset.
_IN_ANY_OPSET = ("LayerNormalization", "SimplifiedLayerNormalization")
#: Weights of these types are widened to int8, if they are only decoded.
_NARROW = ("INT4", "UINT4", "INT2", "UINT2")
_MAX_BODIES = 64
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "output_type")


def read_graph(model: onnx.ModelProto, path: Path | None) -> Graph:
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    obstacles = []
    try:
        model = upgraded(model, _opset(model.opset_import))
    except UnsupportedError as error:
        obstacles.append(str(error))
    reader = _Reader(model.opset_import, path)
    reader.lacking.update(obstacles)
    graph = reader.graph(model.graph)
    reader.finish()
    if missing := graph.free_names():
        raise ValueError(f"the value {missing[0]!r} is read before anything defines it")
    return graph


def function_body(node: Node, values: Sequence[Value]) -> Graph:
    """The standard's definition of an operator through others, for inputs like these."""
    types = tuple((str(x.dtype), x.shape) if hasattr(x, "dtype") else None for x in values)
    if types not in node.bodies:
        if len(node.bodies) >= _MAX_BODIES:
            node.bodies.clear()
        node.bodies[types] = _expand(node, types)
    return node.bodies[types]


def _expand(node: Node, types: Sequence[tuple[str, Shape] | None]) -> Graph:
    schema: Any = defs.get_schema(node.op, node.version)
    if schema.has_context_dependent_function:
        versions = schema.context_dependent_function_opset_versions
        protos = [_type_proto(*kind) if kind else onnx.TypeProto() for kind in types]
        text = schema.get_context_dependent_function_with_opset_version(
            max(versions), node.proto, [proto.SerializeToString() for proto in protos]
        )
    else:
        text = schema.get_function_with_opset_version(max(schema.function_opset_versions))
    function = onnx.FunctionProto.FromString(text)
    if not function.node:
        raise UnsupportedError(f"unsupported: {node.op} has no definition for the inputs {types}")
    bound = {name: a.default_value for name, a in schema.attributes.items() if a.default_value.name}
    bound |= {given.name: given for given in onnx.NodeProto.FromString(node.proto).attribute}
    reader = _Reader(function.opset_import, None, bound)
    outputs = [Port(name) for name in function.output[: len(node.outputs)]]
    graph = reader.assemble(function.node, [Port(name) for name in function.input], outputs, {})
    reader.finish()
    # An output that the node leaves out may have no definition.
    graph.constants |= dict.fromkeys(graph.free_names(), np.zeros(0))
    return graph


def _type_proto(dtype: str, shape: Shape) -> onnx.TypeProto:
    element = helper.np_dtype_to_tensor_dtype(as_dtype(dtype).dtype)
    return helper.make_tensor_type_proto(element, shape)


def _opset(opsets: Iterable[onnx.OperatorSetIdProto]) -> int:
    return max((o.version for o in opsets if o.domain in STANDARD_DOMAINS), default=0)


def _type_name(tensor: onnx.TensorProto) -> str:
    return str(onnx.TensorProto.DataType.Name(tensor.data_type))


def _only_decoded(graph: onnx.GraphProto) -> set[str]:
    """The values that nothing reads but to scale them."""
    readers: dict[bool, set[str]] = {True: set(), False: {x.name for x in graph.output}}
    for node in all_nodes(graph):
        readers[node.op_type in ("DequantizeLinear", "GatherBlockQuantized")].update(node.input)
    return readers[True] - readers[False]


class _Reader:
    def __init__(
        self,
        opsets: Iterable[onnx.OperatorSetIdProto],
        path: Path | None,
        bound: Mapping[str, AttributeProto] | None = None,
    ) -> None:
        self.opset = _opset(opsets)
        self.path = path
        #: In a function's body, the attributes of the node that calls it.
        self.bound = bound or {}
        self.lacking: Counter[str] = Counter()
        if self.opset > (newest := min(NEWEST_OPSET, defs.onnx_opset_version())):
            self.lacking[f"opset {self.opset} (the newest known is {newest})"] += 1

    def finish(self) -> None:
        if self.lacking:
            listed = (what + f" ({n} times)" * (n > 1) for what, n in sorted(self.lacking.items()))
            raise UnsupportedError(f"unsupported: {'; '.join(listed)}")

    def dtype(self, element_type: int) -> Any:
        try:
            return dtype_of(element_type) if element_type else None
        except UnsupportedError as error:
            self.lacking[str(error).removeprefix("unsupported ")] = 1
            return None

    def array(self, tensor: onnx.TensorProto) -> Array:
        if (dtype := self.dtype(tensor.data_type)) is None:
            return np.zeros(0)
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            try:
                return numpy_helper.to_array(tensor)
            except ValueError as error:
                raise ValueError(f"the data of {tensor.name!r} is damaged: {error}") from None
        data, needed = external_bytes(tensor, self.path), math.prod(tensor.dims) * dtype.itemsize
        if len(data) < needed:
            raise ValueError(f"the data of {tensor.name!r} has {len(data)} of {needed} bytes")
        return np.frombuffer(data, dtype.dtype, math.prod(tensor.dims)).reshape(tensor.dims)

    def widened(self, tensor: onnx.TensorProto) -> Array:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            data = external_bytes(tensor, self.path)
            tensor = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data)
        return numpy_helper.to_array(tensor).astype(np.int8)

    def port(self, value: onnx.ValueInfoProto) -> Port:
        kind = value.type
        if is_optional := kind.HasField("optional_type"):
            kind = kind.optional_type.elem_type
        if is_sequence := kind.HasField("sequence_type"):
            kind = kind.sequence_type.elem_type
        if (other := kind.WhichOneof("value")) not in ("tensor_type", None):
            self.lacking[f"values of {other}"] = 1
        shape = tuple(
            dim.dim_value
            if dim.HasField("dim_value") and dim.dim_value >= 0
            else dim.dim_param or None
            for dim in kind.tensor_type.shape.dim
        )
        declared = shape if kind.tensor_type.HasField("shape") else None
        dtype = self.dtype(kind.tensor_type.elem_type)
        return Port(value.name, dtype, declared, is_sequence, is_optional)

    def graph(self, proto: onnx.GraphProto) -> Graph:
        if proto.sparse_initializer:
            self.lacking["sparse initializers"] = 1
        narrow = [x for x in proto.initializer if _type_name(x) in _NARROW]
        widened = {x.name for x in narrow} & _only_decoded(proto) if narrow else set()
        constants = {
            tensor.name: self.widened(tensor) if tensor.name in widened else self.array(tensor)
            for tensor in proto.initializer
        }
        inputs = [self.port(value) for value in proto.input if value.name not in constants]
        graph = self.assemble(proto.node, inputs, list(map(self.port, proto.output)), constants)
        graph.widened = frozenset(widened)
        return graph

    def assemble(
        self,
        protos: Iterable[onnx.NodeProto],
        inputs: list[Port],
        outputs: list[Port],
        constants: dict[str, Array],
    ) -> Graph:
        graph = Graph([], inputs, outputs, constants, initializers=frozenset(constants))
        for node in map(self.node, protos):
            if node.op == "Constant":
                constants[node.outputs[0]] = self.constant(node)
            else:
                graph.nodes.append(node)
        graph.prune()
        return graph

    def constant(self, node: Node) -> Array:
        for name, value in node.attributes.items():
            if name == "value":
                return np.asarray(value)
            if name.startswith(("value_float", "value_int")):
                return np.asarray(value, np.float32 if "float" in name else np.int64)
        self.lacking[f"Constant with {', '.join(node.attributes)}"] += 1
        return np.zeros(0)

    def attribute(self, proto: AttributeProto) -> Any:
        value = helper.get_attribute_value(proto)
        if proto.name == "seed" and isinstance(value, int | float):
            return default_rng(list(np.float64(value).tobytes()))
        match proto.type:
            case AttributeProto.TENSOR:
                return self.array(value)
            case AttributeProto.GRAPH:
                return self.graph(value)
            case AttributeProto.STRING:
                return value.decode(errors="replace")
            case AttributeProto.STRINGS:
                return [text.decode(errors="replace") for text in value]
        return value

    def node(self, proto: onnx.NodeProto) -> Node:
        op = (
            proto.op_type if proto.domain in STANDARD_DOMAINS else f"{proto.domain}.{proto.op_type}"
        )
        inputs = list(proto.input)
        while "." in op and inputs and not inputs[-1]:  # onnxruntime keeps adding optional ones
            inputs.pop()
        node = Node(op, tuple(inputs), tuple(proto.output), name=proto.name)
        resolved = []
        for given in proto.attribute:
            source = self.bound.get(given.ref_attr_name) if given.ref_attr_name else given
            if source is not None:
                resolved.append((given.name, source))
                name = re.sub("[A-Z]", lambda capital: f"_{capital[0].lower()}", given.name)
                name = name.lstrip("_")
                node.attributes[name] = self.attribute(source)
                if name in _TYPE_ATTRIBUTES and source.type == AttributeProto.INT:
                    self.dtype(source.i)
        if op in EXPANDED:
            call = helper.make_node(op, node.inputs, node.outputs)
            for name, source in resolved:
                call.attribute.append(source)
                call.attribute[-1].name = name
            node.proto = call.SerializeToString()
        if op != "Constant":
            node.version = definition(op, self.opset)
            if problem := self.problem(node):
                self.lacking[problem] += 1
        return node

    def problem(self, node: Node) -> str | None:
        if node.op.startswith("com.microsoft.nchwc."):
            return "operators for one processor (optimise no further than ORT_ENABLE_EXTENDED)"
        if node.op not in OPERATORS and node.op not in EXPANDED:
            return node.op
        if not (node.version or "." in node.op or node.op in _IN_ANY_OPSET):
            return f"{node.op} in opset {self.opset}, which does not define it"
        if is_outdated(node.op, self.opset):
            return f"{node.op} of opset {self.opset}"
        return OPERATORS[node.op].problem(node) if node.op in OPERATORS else None
