"""Lowers complex numbers to real ones, so that no later pass and no kernel meets them.

A complex value is stored as *pairs*: real numbers with a last axis of 2, as NumPy lays them out.
The rule turns each complex node into the function `complex` of two real nodes, which its readers
take apart again. Arithmetic works on those parts, and fuses as any other. Where the parts are the
two halves of some pairs, whatever only moves elements works on the pairs, and copies nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from lazyml.ir import build, dtypes, views
from lazyml.ir.node import Addressing, HostWork, Node, Op, topological, under_reshapes
from lazyml.ir.views import Shape, Span, View
from lazyml.schedule.node_kinds import is_pairing
from lazyml.schedule.rewrites.complex_functions import FORMULAS, Complex, Real, multiply
from lazyml.schedule.rewrites.rewriter import rewrite


def lower_complex(outputs: Sequence[Node]) -> Sequence[Node]:
    """A graph of real nodes, whose outputs have the same bytes as `outputs`."""
    if not any(node.dtype.is_complex for node in topological(outputs)):
        return outputs
    return list(map(_stored, rewrite(outputs, _lower)))


def _lower(node: Node) -> Node:
    if node.op is Op.ELEMENTWISE and (node.dtype.is_complex or node.inputs[0].dtype.is_complex):
        return _elementwise(node)
    if node.op is Op.CONCAT and not node.dtype.is_complex:
        return _rejoined(node)
    if not node.dtype.is_complex:  # it may wait for something complex
        return node.with_inputs(tuple(map(_stored, node.inputs)))
    match node.op:
        case Op.BUFFER | Op.BOUNDARY | Op.UPDATE | Op.SCATTER | Op.HOST:
            return _on_pairs(node)
        case Op.VIEW | Op.GATHER | Op.CONCAT if _moves_pairs(node):
            return _on_pairs(node)
        case Op.REDUCE if node.arg.combine == "multiply":
            return _product(node.inputs[0], node.arg.axes, node.shape)
        case Op.SCAN if node.arg.combine == "multiply":
            (axis,) = node.arg.axes
            running = _running_product(_each(build.swap_axes, node.inputs[0], 0, axis))
            return _each(build.swap_axes, running, 0, axis)
        case Op.MATMUL:
            return _matmul(*node.inputs)
        case Op.CONV | Op.CONV_INPUT_GRAD | Op.CONV_WEIGHT_GRAD:
            return _bilinear(node)
    return _joined(*(_on_part(node, part) for part in range(2)))  # it is linear


# Parts and pairs


def _joined(real: Node, imag: Node) -> Node:
    return Node(Op.ELEMENTWISE, (real, imag), real.shape, real.dtype.complex, "complex")


def _each(function: Callable[..., Node], z: Node, *arguments: Any) -> Node:
    return _joined(*(function(part, *arguments) for part in z.inputs))


def _half(pairs: Node, part: int) -> Node:
    return build.reshape(build.narrow(pairs, len(pairs.shape) - 1, part, 1), pairs.shape[:-1])


def _from_pairs(pairs: Node) -> Node:
    return _joined(_half(pairs, 0), _half(pairs, 1))


def _whole(halves: Sequence[Node]) -> Node | None:
    """The pairs of which two nodes are the halves, apart from their shape, if there are any."""
    first, second = map(under_reshapes, halves)
    if not all(build.is_view(x, "slice") for x in (first, second)) or first.inputs != second.inputs:
        return None
    pairs = first.inputs[0]
    rest = tuple(Span(0, 1, extent) for extent in pairs.shape[:-1])
    halved = [first.arg.parameters, second.arg.parameters] == [
        (*rest, Span(n, 1, 1)) for n in (0, 1)
    ]
    return pairs if halved and pairs.shape[-1] == 2 else None


def _rejoined(concat: Node) -> Node:
    """The pairs themselves, if a concatenation only puts their halves together again."""
    if is_pairing(concat) and (pairs := _whole(concat.inputs)):
        return build.reshape(pairs, concat.shape)
    return concat


def _stacked(pieces: Sequence[Node], axis: int) -> Node:
    shape = (*pieces[0].shape[:axis], 1, *pieces[0].shape[axis:])
    return build.concat([build.reshape(piece, shape) for piece in pieces], axis)


def _pairs(z: Node) -> Node:
    pairs = _rejoined(_stacked(z.inputs, len(z.shape)))
    for node in (pairs, *pairs.inputs):
        node.origin = node.origin or z.origin
    return pairs


def _stored(node: Node) -> Node:
    return _pairs(node) if node.dtype.is_complex else node


def _on_part(node: Node, part: int) -> Node:
    inputs = tuple(x.inputs[part] if x.dtype.is_complex else x for x in node.inputs)
    return Node(node.op, inputs, node.shape, node.dtype.real, node.arg)


def _moves_pairs(node: Node) -> bool:
    if node.op is Op.VIEW and node.arg.kind not in ("reshape", "permute", "slice", "embed"):
        return False
    return all(_whole(x.inputs) for x in node.inputs if x.dtype.is_complex)


def _on_pairs(node: Node) -> Node:
    """The same operation with one more axis, which it leaves alone."""
    inputs, arg = list(map(_stored, node.inputs)), node.arg
    if isinstance(arg, View):
        arg = _view_of_pairs(arg)
    elif isinstance(arg, Addressing):
        first = 2 if node.op is Op.SCATTER else 1
        shape = node.inputs[1].shape if node.op is Op.SCATTER else node.shape
        arg = arg._replace(axes=(*arg.axes, len(shape)))
        inputs[first:] = (_for_both(index, shape) for index in inputs[first:])
    elif isinstance(arg, HostWork):
        work = (arg.function, node.dtype, *arg.arguments)
        arg = arg._replace(function=_as_complex, arguments=work)
    return _from_pairs(Node(node.op, tuple(inputs), (*node.shape, 2), node.dtype.real, arg))


def _view_of_pairs(view: View) -> View:
    source, shape = (*view.source_shape, 2), (*view.shape, 2)
    if view.kind == "reshape":
        return views.reshape(source, shape)
    if view.kind == "permute":
        return views.permute(source, (*view.parameters, len(view.shape)))
    spans = (*view.parameters, Span(0, 1, 2))
    return views.slice_of(source, spans) if view.kind == "slice" else views.embed(shape, spans)


def _for_both(index: Node, shape: Shape) -> Node:
    small = build.without_repeats(index)
    return build.broadcast(build.reshape(small, (*small.shape, 1)), (*shape, 2))


def _as_complex(pairs: Any, function: Callable[..., None], dtype: Any, *arguments: Any) -> None:
    function(pairs.view(dtype.dtype), *arguments)


# Arithmetic


def _operand(node: Node) -> Any:
    return Complex(*map(Real, node.inputs)) if node.dtype.is_complex else Real(node)


def _result(value: Complex | Real, shape: Shape) -> Node:
    if isinstance(value, Real):
        return build.broadcast(value.node, shape) if value.node.shape != shape else value.node
    return _joined(*(_result(part, shape) for part in value))


def _elementwise(node: Node) -> Node:
    if node.arg != "cast":
        return _result(FORMULAS[node.arg](*map(_operand, node.inputs)), node.shape)
    source, real = node.inputs[0], node.dtype.real
    if not source.dtype.is_complex:
        return _joined(build.cast(source, real), build.full(node.shape, 0, real))
    if node.dtype is dtypes.bool:
        return build.elementwise("bitwise_or", *(build.cast(x, real) for x in source.inputs))
    return _each(build.cast, source, real)


def _times(z: Node, w: Node) -> Node:
    return _result(multiply(_operand(z), _operand(w)), z.shape)


def _rows(z: Node, start: int, count: int, step: int = 1) -> Node:
    return _each(build.narrow, z, 0, start, count, step)


def _chained(z: Node, w: Node) -> Node:
    if not z.size or not w.size:
        return z if z.size else w
    return _joined(*(build.concat(both, 0) for both in zip(z.inputs, w.inputs, strict=True)))


def _product(z: Node, axes: tuple[int, ...], shape: Shape) -> Node:
    """Reductions combine one number at a time, so this multiplies neighbours until one is left."""
    if not z.size:
        return _joined(*(build.full(shape, value, z.dtype.real) for value in (1, 0)))
    z = _each(build.permute, z, [*axes, *(at for at in range(len(z.shape)) if at not in axes)])
    z = _each(build.reshape, z, (z.size // math.prod(shape), math.prod(shape)))
    while (count := z.shape[0]) > 1:
        halved = _times(_rows(z, 0, count // 2, 2), _rows(z, 1, count // 2, 2))
        z = _each(build.boundary, _chained(halved, _rows(z, count - 1, count % 2)))
    return _each(build.reshape, z, shape)


def _running_product(z: Node) -> Node:
    """Along the first axis. That of neighbours' products gives every other place."""
    count, half = z.shape[0], z.shape[0] // 2
    if count < 2 or not z.size:
        return z
    odd = _running_product(
        _each(build.boundary, _times(_rows(z, 0, half, 2), _rows(z, 1, half, 2)))
    )
    later = count - half - 1
    even = _chained(_rows(z, 0, 1), _times(_rows(odd, 0, later), _rows(z, 2, later, 2)))
    parts = []
    for first, second in zip(even.inputs, odd.inputs, strict=True):
        woven = _stacked([first, build.pad(second, 0, 0, count % 2)], 1)
        woven = build.reshape(woven, (count + count % 2, *z.shape[1:]))
        parts.append(build.boundary(build.narrow(woven, 0, 0, count)))
    return _joined(*parts)


def _bilinear(node: Node) -> Node:
    def product(first: int, second: int) -> Real:
        inputs = (node.inputs[0].inputs[first], node.inputs[1].inputs[second])
        return Real(Node(node.op, inputs, node.shape, node.dtype.real, node.arg))

    return _result(
        Complex(product(0, 0) - product(1, 1), product(0, 1) + product(1, 0)), node.shape
    )


def _is_real(z: Node) -> bool:
    imag = z.inputs[1]
    while imag.op is Op.VIEW:
        imag = imag.inputs[0]
    return imag.op is Op.CONSTANT and build.constant_value(imag) == 0


def _wide(z: Node) -> Node:
    """Matrices of pairs as real matrices with twice the columns."""
    return build.reshape(_pairs(z), (*z.shape[:-1], 2 * z.shape[-1]))


def _matmul(left: Node, right: Node) -> Node:
    """One real product, which reads the larger operand as it is stored."""
    batch, rank = left.shape[:-2], len(left.shape)
    (rows, depth), columns = left.shape[-2:], right.shape[-1]
    shape = (*batch, rows, columns)

    def matrices(z: Node, function: Callable[[Node], Node]) -> Node:
        """Rearranges only once what a batch repeats."""
        small = _each(build.without_repeats, z)
        if small.inputs[1].shape != small.shape or small.shape[-2:] != z.shape[-2:]:
            return function(z)
        result = function(small)
        return build.broadcast(result, (*batch, *result.shape[-2:]))

    def blocks(z: Node) -> Node:
        """Each element as the 2 x 2 real matrix that multiplies a pair by it."""
        turned = _joined((-Real(z.inputs[1])).node, z.inputs[0])
        both = _stacked([_wide(z), _wide(turned)], rank - 1)
        return build.reshape(both, (*z.shape[:-2], 2 * depth, 2 * columns))

    if _is_real(left):
        product = build.matmul(left.inputs[0], matrices(right, _wide))
    elif _is_real(right):
        return _each(build.matmul, left, right.inputs[0])
    elif rows >= columns or depth <= rows:
        product = build.matmul(matrices(left, _wide), matrices(right, blocks))
    else:
        tall = matrices(left, lambda z: build.concat(z.inputs, rank - 2))
        product = build.matmul(tall, matrices(right, _wide))
        first, second = (
            _operand(
                _from_pairs(build.reshape(build.narrow(product, rank - 2, at, rows), (*shape, 2)))
            )
            for at in (0, rows)
        )
        return _result(Complex(first.re - second.im, first.im + second.re), shape)
    return _from_pairs(build.reshape(product, (*shape, 2)))
