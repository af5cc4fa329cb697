"""Brings a model of an early opset to the oldest that lazyml's operators follow."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import onnx
from onnx import defs, helper, version_converter

from lazyml.onnx.graph import UnsupportedError

OLDEST_OPSET = 11
STANDARD_DOMAINS = ("", "ai.onnx")


@functools.cache
def definition(op: str, opset: int) -> int:
    """The opset that introduced the definition which `opset` uses; 0 if there is none."""
    try:
        return int(defs.get_schema(op, opset).since_version)
    except defs.SchemaError:
        return 0


def is_outdated(op: str, opset: int) -> bool:
    return 0 < definition(op, opset) < definition(op, OLDEST_OPSET)


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """With those of its subgraphs."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g)


def upgraded(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    """The model itself if none of its operators has changed since `opset`."""
    if not 0 < opset < OLDEST_OPSET:
        return model
    used = {node.op_type for node in all_nodes(model.graph) if node.domain in STANDARD_DOMAINS}
    if not any(is_outdated(op, opset) or op == "Upsample" for op in used - {"Constant"}):
        return model
    if "Scan" in used and opset == 8:
        raise UnsupportedError("Scan of opset 8, whose batch axis onnx's converter would drop")
    try:
        result = version_converter.convert_version(model, OLDEST_OPSET)
    except (RuntimeError, version_converter.ConvertError) as error:
        reason = " ".join(str(error).rpartition("` failed: ")[2].split())
        raise UnsupportedError(f"opset {opset}, as onnx cannot convert it: {reason}") from None
    # An old Resize rounded up where it shrank an axis. Older converters lose its coordinates too.
    old = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "simple"}
    for node in all_nodes(result.graph):
        if node.op_type == "Resize":
            kept = [attribute for attribute in node.attribute if attribute.name not in old]
            del node.attribute[:]
            node.attribute.extend([*kept, *(helper.make_attribute(*pair) for pair in old.items())])
    return result
