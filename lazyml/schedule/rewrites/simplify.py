"""Rewrites that change no value: empty tensors, views, copies, and the channels-last layout."""

from __future__ import annotations

from lazyml.ir import build, dtypes, views
from lazyml.ir.elementwise import identity
from lazyml.ir.node import BARRIER, Node, Op, under_reshapes
from lazyml.ir.views import Shape
from lazyml.schedule.node_kinds import IN_PLACE, is_pairing
from lazyml.schedule.rewrites.narrowing import passed_as

_SEVERAL_RESULTS = (Op.ATTENTION, Op.ATTENTION_GRAD, Op.ROUTINE, Op.CUSTOM)
_STORE_INPUTS = (Op.BOUNDARY, Op.CUSTOM, Op.HOST)


def simplify(node: Node) -> Node:
    if node.op in _STORE_INPUTS or node.op in IN_PLACE:
        stored = 1 if node.op in IN_PLACE else len(node.inputs)
        node = node.with_inputs((*map(_unbounded, node.inputs[:stored]), *node.inputs[stored:]))
    if not node.inputs or node.op in _SEVERAL_RESULTS:
        return node
    if node.size == 0:
        return build.full(node.shape, 0, node.dtype)
    if node.op is Op.RESULT:
        return node.with_inputs(node.inputs[:1])
    if any(source.size == 0 for source in node.inputs):
        return _from_empty(node)
    source = node.inputs[0]
    match node.op:
        case Op.VIEW if node.arg.kind == "reshape":
            return _reshape(source, node.shape)
        case Op.VIEW if node.arg.kind == "permute":
            return _permute(source, node.arg.parameters)
        case Op.VIEW if node.arg.kind == "broadcast":
            return build.broadcast(source, node.shape)
        case Op.VIEW if node.arg.kind in ("slice", "embed") and len(node.inputs) == 1:
            return _spans_in_channels_last(node)
        case Op.CONCAT if not is_pairing(node):
            images = sum(piece.size for piece in node.inputs if _channels_last_order(piece))
            return _in_channels_last(node) if 2 * images >= node.size else node
        case Op.REDUCE | Op.SCAN if all(source.shape[axis] == 1 for axis in node.arg.axes):
            return source
        case Op.REDUCE if order := _channels_last_order(source):
            axes = [order[axis] for axis in node.arg.axes]
            return build.permute(build.reduce(source.inputs[0], node.arg.combine, axes), order)
        case Op.BOUNDARY if node.arg == BARRIER:
            return _under_views(node)
        case Op.ELEMENTWISE:
            return passed_as(_in_channels_last(node), dtypes.int32)
    return node


def under_boundaries(node: Node) -> Node:
    """Skip reshapes, and boundaries other than barriers, to find the node to store for `node`.

    A boundary's input is stored already, so storing the boundary too would be a copy.
    """
    node = under_reshapes(node)
    while node.op is Op.BOUNDARY and node.arg != BARRIER:
        node = under_reshapes(node.inputs[0])
    return node


def _unbounded(node: Node) -> Node:
    if under_reshapes(node).op is not Op.BOUNDARY:
        return node
    return build.reshape(under_boundaries(node), node.shape)


def _under_views(barrier: Node) -> Node:
    """A barrier stores its inputs. It should not store one again, or in another layout."""
    source, *awaited = barrier.inputs
    if source.op is Op.BOUNDARY:  # that of an enclosing checkpoint
        source = source.inputs[0]
    for at, node in enumerate(awaited):
        while node.op is Op.VIEW:
            awaited[at] = node = node.inputs[0]
    if not build.is_view(source, "permute"):
        return barrier.with_inputs((source, *awaited))
    inner = source.inputs[0]
    return source.with_inputs(
        (Node(Op.BOUNDARY, (inner, *awaited), inner.shape, inner.dtype, BARRIER),)
    )


def _from_empty(node: Node) -> Node:
    """Simplify a node that has elements although one of its inputs has none."""
    if node.op is Op.CONCAT:
        return node.with_inputs(tuple(piece for piece in node.inputs if piece.size))
    if node.op in IN_PLACE:
        return node.inputs[0]
    value = identity(node.arg.combine, node.dtype) if node.op is Op.REDUCE else 0
    return build.full(node.shape, value, node.dtype)


def _permute(source: Node, order: tuple[int, ...]) -> Node:
    """Permute `source`. A broadcast is kept outermost, where fusion can recognise it."""
    if not build.is_view(source, "broadcast"):
        return build.permute(source, order)
    small = source.inputs[0]
    small = build.reshape(small, (1,) * (len(order) - len(small.shape)) + small.shape)
    return build.broadcast(build.permute(small, order), tuple(source.shape[a] for a in order))


def _channels_first(rank: int) -> tuple[int, ...]:
    return (0, rank - 1, *range(1, rank - 1))


def _channels_last_order(node: Node) -> tuple[int, ...] | None:
    """If `node` is a channels-first view of a computed channels-last image, its axis order."""
    order = _channels_first(len(node.shape))
    if build.is_view(node, "permute") and node.arg.parameters == order and node.inputs[0].inputs:
        return order
    return None


def _reshape(source: Node, shape: Shape) -> Node:
    """Reshape `source`. An image whose pixels are regrouped or repeated keeps its channels last."""
    image = source.inputs[0] if build.is_view(source, "broadcast") else source
    order = _channels_last_order(image)
    if not order or len(order) != len(source.shape) or shape[:2] != source.shape[:2]:
        return build.reshape(source, shape)
    stored = _permute(source, views.inverse_order(order))
    regrouped = build.reshape(stored, (shape[0], *shape[2:], shape[1]))
    return build.permute(regrouped, _channels_first(len(shape)))


def _spans_in_channels_last(node: Node) -> Node:
    """Slice or pad an image in the layout in which it is stored."""
    if (order := _channels_last_order(node.inputs[0])) is None:
        return node
    image, back = node.inputs[0].inputs[0], views.inverse_order(order)
    spans = tuple(node.arg.parameters[axis] for axis in back)
    shape = tuple(node.shape[axis] for axis in back)
    is_slice = node.arg.kind == "slice"
    how = views.slice_of(image.shape, spans) if is_slice else views.embed(shape, spans)
    return build.permute(build.view(image, how), order)


def _in_channels_last(node: Node) -> Node:
    """Do elementwise work, or join images, in the layout that convolutions produce.

    The work can then be a convolution's epilogue, and the permutation cancels at the next one.
    """
    order = next(filter(None, map(_channels_last_order, node.inputs)), None)
    if order is None:
        return node
    back = views.inverse_order(order)
    inputs = tuple(_permute(source, back) if source.shape else source for source in node.inputs)
    shape = tuple(node.shape[axis] for axis in back)
    arg = order[node.arg] if node.op is Op.CONCAT else node.arg
    return build.permute(Node(node.op, inputs, shape, node.dtype, arg), order)
