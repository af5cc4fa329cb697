"""Moves the weights that a file has quantised in blocks into lazyml's block formats.

A weight moves only if a format holds each of its values exactly. Then the products that read it
have kernels of their own. Any other stays as the file has it, and its operator decodes it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from lazyml.ir import dtypes
from lazyml.ir.blocks import Fields, as_format
from lazyml.ir.sizes import ceil_div
from lazyml.onnx.graph import Graph, Node
from lazyml.onnx.operators.microsoft.packed import Blocks, matrix_blocks, table_blocks
from lazyml.runtime.registry import get_device
from lazyml.tensor.quantized import from_fields
from lazyml.tensor.realize import Array
from lazyml.tensor.tensor import Tensor

#: Of the formats that have only a scale for each block: the bits of a code, and a block's size.
_WIDTHS = (4, 5, 8)
_SIZE = 32


def _standard_blocks(
    codes: Array,
    scales: Array,
    zeros: Array | None,
    *,
    axis: int = 1,
    block_size: int = 0,
    **_: Any,
) -> Blocks:
    return Blocks(codes, scales, 0 if zeros is None else zeros, axis, block_size)


#: Where an operator has its codes, scales and zero points, and how to read them.
_LAYOUTS: dict[str, tuple[tuple[int, ...], Callable[..., Blocks]]] = {
    "com.microsoft.GatherBlockQuantized": ((0, 2, 3), table_blocks),
    "com.microsoft.MatMulNBits": ((1, 2, 3), matrix_blocks),
    "DequantizeLinear": ((0, 1, 2), _standard_blocks),
}


class Repacked(NamedTuple):
    #: The graph that had the file's weight. Its subgraphs may read it too.
    owner: Graph
    name: str
    tensor: Tensor


def repack(model: Graph) -> list[Repacked]:
    """Have nodes read quantised tensors in place of constants, and give those tensors."""
    made: dict[Hashable, Repacked] = {}
    replaced: set[str] = set()
    for node, owners in _candidates(model, {}):
        places, read = _LAYOUTS[node.op]
        stored = [(*node.inputs, "", "")[at] for at in places]
        if not (all(stored[:2]) and all(name in owners for name in stored if name)):
            continue
        arrays = [owners[name].constants[name] if name else None for name in stored]
        if any(x is not None and not x.size for x in arrays):
            continue
        try:
            blocks = read(*arrays, **node.attributes)
        except ValueError as error:
            raise ValueError(f"the {node.op} node {node.name!r} is malformed: {error}") from None
        turned, owner = blocks.axis in (0, -2), owners[stored[0]]
        if turned and node.op != "DequantizeLinear":
            continue
        key = (*map(id, arrays), blocks.codes.shape, turned)
        if key not in made:
            if (tensor := _tensor(blocks)) is None:
                continue
            name, taken = f"{stored[0]}.{tensor.quantization}", {x.name for x in made.values()}
            while name in taken or name in owners:
                name += "_"
            made[key] = Repacked(owner, name, tensor)
        _redirect(node, made[key].name, places, turned)
        replaced.update(stored)
    for graph in reversed(list(model.walk())) if made else ():
        graph.prune()
        needed = {name for node in graph.nodes for name in node.reads}
        for name in replaced - needed - {port.name for port in graph.outputs}:
            graph.constants.pop(name, None)
    return list(made.values())


def _candidates(graph: Graph, outer: dict[str, Graph]) -> Iterator[tuple[Node, dict[str, Graph]]]:
    """The nodes that decode blocks, and the graph that has each constant which they can see."""
    owners = outer | dict.fromkeys(graph.constants, graph)
    for node in graph.nodes:
        for subgraph in node.subgraphs:
            yield from _candidates(subgraph, owners)
        if node.op == "DequantizeLinear":
            is_narrow = node.inputs[0] in owners.get(node.inputs[0], graph).widened
            if is_narrow and not node.attributes.get("output_dtype"):
                yield node, owners
        elif node.op in _LAYOUTS and not any(node.inputs[4:5]):  # that input shuffles the blocks
            yield node, owners


def _redirect(node: Node, name: str, places: tuple[int, ...], turned: bool) -> None:
    if node.op == "DequantizeLinear":
        node.op, node.inputs, node.attributes = "Transpose" if turned else "Identity", (name,), {}
    else:
        changed = dict(zip(places, (name, "", ""), strict=True))
        node.inputs = tuple(changed.get(at, own) for at, own in enumerate(node.inputs))


def _tensor(blocks: Blocks) -> Tensor | None:
    """A matrix whose rows run along the blocks, if it fits a format."""
    codes, scales, zeros, axis, size = blocks
    if not (size and size % _SIZE == 0 and codes.ndim == scales.ndim == 2):
        return None
    zeros = np.broadcast_to(np.asarray(zeros, np.float32), scales.shape)
    codes, scales, zeros = (np.moveaxis(x, axis, 1) for x in (codes, scales, zeros))
    if codes.shape[1] % _SIZE or scales.itemsize > 4 or not np.array_equal(zeros, np.rint(zeros)):
        return None
    if scales.shape != (len(codes), ceil_div(codes.shape[1], size)):
        return None
    parents = np.arange(codes.shape[1] // _SIZE) // (size // _SIZE)
    steps = (
        codes.reshape(len(codes), -1, _SIZE)
        - zeros.clip(-512, 512).astype(np.int16)[:, parents, None]
    )
    needed = max(~int(steps.min()), int(steps.max())).bit_length() + 1
    if (bits := next((n for n in _WIDTHS if n >= needed), None)) is None:
        return None
    with np.errstate(over="ignore"):
        is_half = np.array_equal(scales.astype(np.float16), scales)
    format = as_format(f"Q{bits}_{'0' if is_half else 'F'}")
    stored = np.ascontiguousarray(scales[:, parents], np.float16 if is_half else np.float32)
    whole = (steps + format.zero).astype(np.uint8, order="C")
    fields: Fields = {"low": whole, "scale": stored.view(f"u{stored.itemsize}")}
    if bits == 5:
        fields |= {"low": whole & 15, "high": whole >> 4}
    return from_fields(format, fields, codes.shape, dtypes.as_dtype(scales.dtype), get_device())
