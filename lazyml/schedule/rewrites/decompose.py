"""Rewrites nodes that a device has no kernel for into nodes that it has.

The other nodes are narrowed to 32 bits where they can be.
"""

from __future__ import annotations

import math

from lazyml.ir import build, dtypes, views
from lazyml.ir.capabilities import Capabilities
from lazyml.ir.fourier import Fourier
from lazyml.ir.index import strides_of
from lazyml.ir.node import Addressing, Node, Op
from lazyml.ir.totals import Compact
from lazyml.schedule.rewrites import (
    attention,
    convolution,
    exact_sums,
    fourier,
    grouped,
    joins,
    sorting,
    totals,
)
from lazyml.schedule.rewrites.narrowing import narrow_to_int32

#: The least elements, and the most functions above a slice, for which an update is a stencil.
_LARGE, _STENCIL_DEPTH = 1 << 12, 12


def decompose(node: Node, capabilities: Capabilities) -> Node:
    match node.op:
        case Op.CONV:
            return convolution.forward(node)
        case Op.CONV_INPUT_GRAD:
            return convolution.input_gradient(node)
        case Op.CONV_WEIGHT_GRAD:
            return convolution.weight_gradient(node, capabilities)
        case Op.GROUPED_MATMUL:
            return grouped.product(node, capabilities)
        case Op.GROUPED_MATMUL_GRAD:
            sums = grouped.gradient(node, capabilities)
            return build.cast(decompose(sums, capabilities), node.dtype)
        case Op.RESULT if node.inputs[0].op in (Op.ATTENTION, Op.ATTENTION_GRAD):
            return attention.decompose_result(node, capabilities)
        case Op.SORT:
            return sorting.sort(node, capabilities)
        case Op.UPDATE if capabilities.parallel and _is_stencil(node):
            return _as_choice(node)
        case Op.RESULT if isinstance(node.inputs[0].arg, Fourier):
            return fourier.in_passes(node, capabilities)
        case Op.RESULT if isinstance(node.inputs[0].arg, Compact) and capabilities.is_gpu:
            return totals.compact(node)
        case Op.CONCAT if join := joins.as_join(node, capabilities):
            return join
        case Op.CONCAT:
            most = capabilities.max_bindings - 2
            return (
                _concat_in_stages(node, most) if len(node.inputs) > most else narrow_to_int32(node)
            )
        case Op.SCATTER if node.arg.combine == "set" and not capabilities.processor:
            return _scatter_last_wins(node)
        case Op.SCATTER if node.arg.combine != "store" and node.dtype.itemsize < 4:
            # Atomics work on whole words.
            wide = dtypes.float32 if node.dtype.is_float else dtypes.int32
            base, values = (build.cast(operand, wide) for operand in node.inputs[:2])
            inputs = (base, values, *node.inputs[2:])
            widened = Node(Op.SCATTER, inputs, node.shape, wide, node.arg)
            return build.cast(decompose(widened, capabilities), node.dtype)
        case Op.SCATTER if node.arg.combine == "add" and node.dtype is dtypes.float32:
            if capabilities.parallel and capabilities.wide_atomics:
                return exact_sums.scatter_add(node)
    return narrow_to_int32(node)


def _is_stencil(update: Node) -> bool:
    """Whether most of a large tensor is replaced by values that are computed from its slices."""
    base, values = update.inputs[:2]
    if base.size < _LARGE or 4 * values.size < 3 * base.size:
        return False
    reached = {values}
    for _ in range(_STENCIL_DEPTH):
        if any(build.is_view(node, "slice") and node.inputs[0] is base for node in reached):
            return True
        reached = {x for node in reached if node.op is Op.ELEMENTWISE for x in node.inputs}
    return False


def _as_choice(update: Node) -> Node:
    """Write a new tensor in one pass. In place, the values would have to be stored first."""
    base, values, *offsets = update.inputs
    how = views.embed(base.shape, update.arg.parameters)
    inside = build.view(build.full(values.shape, True, dtypes.bool), how, *offsets)
    return build.elementwise("where", inside, build.view(values, how, *offsets), base)


def _concat_in_stages(node: Node, most: int) -> Node:
    """Join at most `most` pieces at a time."""
    pieces, axis = node.inputs, node.arg
    while len(pieces) > most:
        runs = [pieces[start : start + most] for start in range(0, len(pieces), most)]
        pieces = tuple(build.concat(run, axis) for run in runs)
    return node.with_inputs(pieces)


def _scatter_last_wins(node: Node) -> Node:
    """Rewrite a scatter so that the last of several writes to one element wins.

    Threads store in any order, so all the duplicates are first given the last one's value.
    """
    base, values, *indices = node.inputs
    axes = node.arg.axes
    # Duplicates can only differ along axes that do not pass through to the base.
    free = [at for at, extent in enumerate(values.shape) if at not in axes and extent > 1]
    if free:
        keys = [build.without_repeats(index) for index in indices]
        shape = tuple(max(extents) for extents in zip(*(key.shape for key in keys), strict=True))
        shape = tuple(values.shape[at] if at in free else n for at, n in enumerate(shape))
        keys = [build.broadcast(key, shape) for key in keys]
        extents = [values.shape[at] for at in free]
        count = Node(Op.IOTA, (), (math.prod(extents),), dtypes.int32)
        turn = build.reshape(count, [n if at in free else 1 for at, n in enumerate(shape)])

        table = tuple(n if a is None else shape[a] for a, n in zip(axes, base.shape, strict=True))
        inputs = (build.full(table, 0, dtypes.int32), build.broadcast(turn, shape), *keys)
        last = Node(Op.SCATTER, inputs, table, dtypes.int32, Addressing(axes, "maximum"))
        winner = Node(Op.GATHER, (last, *keys), shape, dtypes.int32, Addressing(axes))
        coordinates = []
        for extent, stride in zip(extents, strides_of(extents), strict=True):
            digit = winner
            for name, number in (("floor_divide", stride), ("remainder", extent)):
                if len(free) > 1:
                    digit = build.elementwise(name, digit, build.constant(number, dtypes.int32))
            coordinates.append(build.broadcast(digit, values.shape))
        pick = Addressing(tuple(None if at in free else at for at in range(len(values.shape))))
        values = Node(Op.GATHER, (values, *coordinates), values.shape, values.dtype, pick)
    inputs = (base, values, *indices)
    return Node(Op.SCATTER, inputs, node.shape, node.dtype, Addressing(axes, "store"))
