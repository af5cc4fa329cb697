"""The batching rules: for each kind of node, the same work for many samples at once.

A *mapped* value differs between samples, and its batched node has one more axis, the first. Any
other value keeps its shape, and is shared.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from lazyml.ir import build, views
from lazyml.ir.attention import Operands, result_types
from lazyml.ir.dtypes import DType
from lazyml.ir.node import Addressing, Composite, Node, Op, has_several_results, topological
from lazyml.ir.views import Shape, Span, View


class Batched(NamedTuple):
    """A value of one sample, and the node that has it for all `size` of them."""

    sample: Node
    node: Node
    size: int

    @property
    def is_mapped(self) -> bool:
        return len(self.node.shape) > len(self.sample.shape)

    def spread(self, shape: Shape | None = None) -> Node:
        """With the axis of samples in any case, and each sample broadcast to `shape`."""
        own, node = self.sample.shape, self.node
        shape = own if shape is None else shape
        if self.is_mapped and len(shape) > len(own):
            node = build.reshape(node, (self.size, *(1,) * (len(shape) - len(own)), *own))
        whole = (self.size, *shape)
        return node if node.shape == whole else build.broadcast(node, whole)

    def folded(self, axis: int = 0) -> Node:
        """The samples one after another along one of their own axes."""
        shape = list(self.sample.shape)
        axis %= len(shape)
        order = (*range(1, axis + 1), 0, *range(axis + 1, len(shape) + 1))
        shape[axis] *= self.size
        return build.reshape(build.permute(self.spread(), order), shape)

    def transposed(self) -> Batched:
        """With its last two axes swapped."""
        sample, node = (build.swap_axes(x, -1, -2) for x in (self.sample, self.node))
        return Batched(sample, node, self.size)


def batched(node: Node, inputs: Sequence[Batched]) -> Node:
    """The node that does for all samples what `node` does for one."""
    if any(x.is_mapped for x in (inputs[:1] if node.op is Op.BOUNDARY else inputs)):
        return _RULES[node.op](node, *inputs)
    if all(x.node is x.sample for x in inputs):
        return node
    return node.with_inputs(tuple(x.node for x in inputs))


def _like(node: Node, size: int, inputs: Sequence[Node], arg: Any = None) -> Node:
    arg = node.arg if arg is None else arg
    return Node(node.op, tuple(inputs), (size, *node.shape), node.dtype, arg)


def _on_folded(node: Node, size: int, axis: int, inputs: Sequence[Node], arg: Any) -> Node:
    """Apply the operation of `node` so that its results are folded along `axis`, and part them."""
    axis %= len(node.shape)
    before, extent, after = node.shape[:axis], node.shape[axis], node.shape[axis + 1 :]
    result = Node(node.op, tuple(inputs), (*before, size * extent, *after), node.dtype, arg)
    result = build.reshape(result, (*before, size, extent, *after))
    return build.permute(result, (axis, *range(axis), *range(axis + 1, len(node.shape) + 1)))


# Work that takes leading axes as they come


def _elementwise(node: Node, *inputs: Batched) -> Node:
    operands = [x.spread(node.shape) if x.node.shape else x.node for x in inputs]
    return _like(node, inputs[0].size, operands)


def _on_last_axes(node: Node, *inputs: Batched) -> Node:
    return _like(node, inputs[0].size, [x.spread() for x in inputs])


def _on_first_input(node: Node, *inputs: Batched) -> Node:
    """The other inputs only say what is kept with it, or runs before it."""
    if node.op is Op.RESULT and not has_several_results(inputs[0].node):
        return inputs[0].node  # it has become a composite with one result
    return _like(node, inputs[0].size, [inputs[0].spread(), *(x.node for x in inputs[1:])])


def _along_axes(node: Node, source: Batched) -> Node:
    axes = tuple(axis + 1 for axis in node.arg.axes)
    return _like(node, source.size, [source.node], node.arg._replace(axes=axes))


def _concat(node: Node, *pieces: Batched) -> Node:
    return build.concat([piece.spread() for piece in pieces], node.arg + 1)


# Moving elements


def _widened(view: View, size: int) -> View:
    """`view` for each place along a new first axis."""
    source, shape, given = (size, *view.source_shape), (size, *view.shape), view.parameters
    match view.kind:
        case "slice":
            return views.slice_of(source, (Span(0, 1, size), *given))
        case "embed":
            return views.embed(shape, (Span(0, 1, size), *given))
    windows = tuple(window._replace(axis=window.axis + 1) for window in given)
    if view.kind == "window":
        return views.window(source, windows)
    return views.unwindow(shape[: len(shape) - len(windows)], windows)


def _view(node: Node, source: Batched, *offsets: Batched) -> Node:
    view, size = node.arg, source.size
    match view.kind:
        case "reshape":
            return build.reshape(source.node, (size, *node.shape))
        case "permute":
            return build.permute(source.node, (0, *(axis + 1 for axis in view.parameters)))
        case "broadcast":
            return source.spread(node.shape)
    if not any(offset.is_mapped for offset in offsets):
        return build.view(source.node, _widened(view, size), *(x.node for x in offsets))
    if view.kind == "embed":
        zeros = build.full((size, *node.shape), 0, node.dtype)
        return _store(zeros, source, view.parameters, offsets)
    axes, indices = _places(view.parameters, view.source_shape, offsets)
    return _read(node, source, Addressing(axes), indices)


def _update(node: Node, base: Batched, values: Batched, *offsets: Batched) -> Node:
    if any(offset.is_mapped for offset in offsets):
        return _store(base.spread(), values, node.arg.parameters, offsets)
    inputs = [base.spread(), values.spread(), *(x.node for x in offsets)]
    return _like(node, base.size, inputs, _widened(node.arg, base.size))


def _places(
    spans: Sequence[Span], whole: Shape, offsets: Sequence[Batched]
) -> tuple[tuple[int | None, ...], list[Node]]:
    """A slice that starts elsewhere in each sample, as the axes and indices of a gather."""
    shape, remaining = tuple(span.length for span in spans), iter(offsets)
    axes: list[int | None] = []
    indices = []
    for axis, (span, extent) in enumerate(zip(spans, whole, strict=True)):
        axes.append(axis if span == Span(0, 1, extent) else None)
        if axes[-1] is None:
            steps = build.apply(
                "multiply", build.iota((offsets[0].size, *shape), axis + 1), span.step
            )
            index = build.apply("add", steps, span.low + span.reach * (span.step < 0))
            if span.granule:
                low = build.apply("multiply", next(remaining).spread(shape), span.granule)
                index = build.apply("add", index, low)
            indices.append(index)
    return tuple(axes), indices


def _store(base: Node, values: Batched, spans: Sequence[Span], offsets: Sequence[Batched]) -> Node:
    axes, indices = _places(spans, base.shape[1:], offsets)
    how = _behind_samples(Addressing(axes, "store"), True)
    return Node(Op.SCATTER, (base, values.spread(), *indices), base.shape, base.dtype, how)


def _behind_samples(how: Addressing, is_mapped: bool) -> Addressing:
    """`how` for indices with an axis of samples. The addressed tensor has one if it `is_mapped`."""
    axes = (None if axis is None else axis + 1 for axis in how.axes)
    return how._replace(axes=(0, *axes) if is_mapped else tuple(axes))


def _read(node: Node, source: Batched, how: Addressing, indices: Sequence[Node]) -> Node:
    shape, how = (source.size, *node.shape), _behind_samples(how, source.is_mapped)
    return Node(Op.GATHER, (source.node, *indices), shape, node.dtype, how)


def _gather(node: Node, source: Batched, *indices: Batched) -> Node:
    return _read(node, source, node.arg, [index.spread() for index in indices])


def _scatter(node: Node, *inputs: Batched) -> Node:
    return _like(
        node, inputs[0].size, [x.spread() for x in inputs], _behind_samples(node.arg, True)
    )


# Products. A shared operand is not repeated: the samples become more rows of the other.


def _matmul(node: Node, left: Batched, right: Batched) -> Node:
    if left.is_mapped and right.is_mapped:
        return _on_last_axes(node, left, right)
    if left.is_mapped:
        return _on_folded(node, left.size, -2, [left.folded(-2), right.node], None)
    left, right = right.transposed(), left.transposed()
    swapped = build.matmul(left.sample, right.sample, node.dtype)
    return build.swap_axes(_matmul(swapped, left, right), -1, -2)


def _own_groups(groups: Batched, count: int) -> Node:
    """Number the groups of all samples through, with `count` for each."""
    spread = groups.spread()
    first = build.apply("multiply", build.iota(spread.shape, 0), count)
    return build.reshape(build.apply("add", spread, first), (spread.size,))


def _grouped_matmul(node: Node, rows: Batched, matrices: Batched, groups: Batched) -> Node:
    if matrices.is_mapped:
        chosen = [matrices.folded(), _own_groups(groups, matrices.sample.shape[0])]
    else:
        chosen = [matrices.node, groups.folded()]
    return _on_folded(node, rows.size, 0, [rows.folded(), *chosen], None)


def _grouped_matmul_gradient(node: Node, left: Batched, right: Batched, groups: Batched) -> Node:
    inputs = [left.folded(), right.folded(), _own_groups(groups, node.shape[0])]
    return _on_folded(node, left.size, 0, inputs, None)


def _convolution(node: Node, image: Batched, other: Batched) -> Node:
    """Samples that share a weight are more images. Otherwise they are more groups of channels."""
    size, grouped = image.size, node.arg._replace(groups=node.arg.groups * image.size)
    if node.op is Op.CONV_WEIGHT_GRAD:
        return _on_folded(node, size, 0, [image.folded(-1), other.folded(-1)], grouped)
    if other.is_mapped:
        return _on_folded(node, size, -1, [image.folded(-1), other.folded()], grouped)
    return _on_folded(node, size, 0, [image.folded(), other.node], node.arg)


# Nodes with several results, each of which becomes a composite


def _as_composite(results: Callable[..., list[Node]]) -> Callable[..., Node]:
    """Make a rule of a function from a node's operation, `arg` and inputs to its results."""

    @functools.lru_cache(maxsize=1024)
    def body(op: Op, arg: Any, size: int, *types: tuple[Shape, Shape, DType]) -> Composite:
        inputs = [
            Batched(Node(Op.BUFFER, (), own, dtype), Node(Op.BUFFER, (), shape, dtype), size)
            for own, shape, dtype in types
        ]
        name = arg.name if op is Op.COMPOSITE else op.name.lower()
        return Composite(name, tuple(x.node for x in inputs), tuple(results(op, arg, inputs)))

    def rule(node: Node, *inputs: Batched) -> Node:
        types = [(x.sample.shape, x.node.shape, x.node.dtype) for x in inputs]
        found = body(node.op, node.arg, inputs[0].size, *types)
        first = found.results[0]
        return Node(Op.COMPOSITE, tuple(x.node for x in inputs), first.shape, first.dtype, found)

    return rule


def _results_of(
    op: Op, arg: Any, inputs: list[Node], types: Sequence[tuple[Shape, DType]]
) -> list[Node]:
    whole = Node(op, tuple(inputs), *types[0], arg)
    return [Node(Op.RESULT, (whole,), *type, number) for number, type in enumerate(types)]


@_as_composite
def _composite(op: Op, body: Composite, inputs: list[Batched]) -> list[Node]:
    size = inputs[0].size
    known = {leaf: x._replace(sample=leaf) for leaf, x in zip(body.leaves, inputs, strict=True)}
    for part in topological(body.results, stop=known):
        known[part] = Batched(part, batched(part, [known[x] for x in part.inputs]), size)
    return [known[result].spread() for result in body.results]


@_as_composite
def _attention(op: Op, how: Any, inputs: list[Batched]) -> list[Node]:
    """The samples become more sequences."""
    size, query = inputs[0].size, Operands.of(how, tuple(x.sample for x in inputs)).query
    sequences = query.shape[0]

    def folded(x: Batched) -> Node:
        if x.sample.shape or not x.is_mapped:
            return x.folded() if x.sample.shape else x.node
        return build.reshape(x.spread((sequences,)), (size * sequences,))

    operands = list(map(folded, inputs))
    types = result_types(how, Operands.of(how, tuple(operands)).sizes, query.dtype)
    results = _results_of(op, how, operands, types)
    return [build.reshape(x, (size, sequences, *x.shape[1:])) for x in results]


@_as_composite
def _custom(op: Op, call: Any, inputs: list[Batched]) -> list[Node]:
    """Nothing is known of the user's kernel, so it runs once for each sample."""

    def sample(x: Batched, at: int) -> Node:
        if not x.is_mapped:
            return x.node
        return build.reshape(build.narrow(x.node, 0, at, 1), x.sample.shape)

    size, types = inputs[0].size, [((max(x.size, 1),), x.dtype) for x in call.outputs]
    if not size:
        return [build.full((0, *shape), 0, dtype) for shape, dtype in types]
    runs = [_results_of(op, call, [sample(x, at) for x in inputs], types) for at in range(size)]
    stacks = (build.concat(pieces, 0) for pieces in zip(*runs, strict=True))
    return [build.reshape(x, (size, x.size // size)) for x in stacks]


_RULES: dict[Op, Callable[..., Node]] = {
    Op.ELEMENTWISE: _elementwise,
    **dict.fromkeys((Op.SORT, Op.ROUTINE), _on_last_axes),
    **dict.fromkeys((Op.BOUNDARY, Op.HOST, Op.RESULT), _on_first_input),
    **dict.fromkeys((Op.REDUCE, Op.SCAN), _along_axes),
    Op.CONCAT: _concat,
    Op.VIEW: _view,
    Op.UPDATE: _update,
    Op.GATHER: _gather,
    Op.SCATTER: _scatter,
    Op.MATMUL: _matmul,
    Op.GROUPED_MATMUL: _grouped_matmul,
    Op.GROUPED_MATMUL_GRAD: _grouped_matmul_gradient,
    **dict.fromkeys((Op.CONV, Op.CONV_INPUT_GRAD, Op.CONV_WEIGHT_GRAD), _convolution),
    Op.COMPOSITE: _composite,
    **dict.fromkeys((Op.ATTENTION, Op.ATTENTION_GRAD), _attention),
    Op.CUSTOM: _custom,
}
