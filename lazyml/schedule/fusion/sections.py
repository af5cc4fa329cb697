"""Fuses work on sections of a small product's rows into its epilogue.

That work runs over other numbers of elements than the product, so `merging.py` leaves it apart. But
a step of a recurrent layer takes about as long as a launch does, and should be one.
"""

from __future__ import annotations

import math

from lazyml.ir.capabilities import Capabilities
from lazyml.ir.node import Node, Op, topological
from lazyml.schedule.fusion.inlining import MAX_KERNEL_COST
from lazyml.schedule.fusion.merging import Group, absorb, reaches
from lazyml.schedule.node_kinds import is_transposed, quantized_source
from lazyml.schedule.sections import units_of
from lazyml.schedule.vector_products import vector_side

#: The results for each compute unit up to which a long epilogue costs less than a launch.
_SMALL = 1 << 12
#: The most sections in a row of the product, and in one of a result.
_MAX_READ, _MAX_WRITTEN = 4, 8
#: A thread finishes neighbouring sums of at least this many bytes, which must hold a unit's.
_VECTOR_BYTES = 16


def fold_sections(groups: list[Group], limits: Capabilities) -> list[Group]:
    """Let each small product do the work that follows it, and then what only that work needs."""
    rank = {group: at for at, group in enumerate(groups)}
    folded: set[Group] = set()
    for group in groups if limits.is_gpu else ():
        product = group.leader
        if product is None or product.op is not Op.MATMUL or vector_side(product) is not None:
            continue
        if product.size > _SMALL * limits.compute_units:
            continue
        neighbours = group.after
        while other := next(
            (
                x
                for x in sorted((x for x in neighbours if x.is_pointwise), key=rank.__getitem__)
                if _can_fold(x, group, product, limits)
            ),
            None,
        ):
            absorb(group, other)
            folded.add(other)
            neighbours = group.after | {x for x in group.before if _is_for(x, group, product)}
    return [group for group in groups if group not in folded]


def _is_for(earlier: Group, group: Group, product: Node) -> bool:
    """Whether only the epilogue, and kernels that wait for it in any case, need `earlier`."""
    if not earlier.is_pointwise or not earlier.after <= group.after | {group}:
        return False
    loading = [product, *topological(product.inputs, stop=group.sources)]
    return {source for node in loading for source in node.inputs}.isdisjoint(earlier.members)


def _can_fold(other: Group, group: Group, product: Node, limits: Capabilities) -> bool:
    members = {*group.members, *other.members}
    sources = (group.sources | other.sources) - members
    if group.cost + other.cost > MAX_KERNEL_COST or len(members | sources) >= limits.max_bindings:
        return False
    units = units_of(product, topological(members, stop=sources))
    if units is None:
        return False
    right, read = product.inputs[1], product.shape[-1] // units
    if read > min(_MAX_READ, _VECTOR_BYTES // product.dtype.itemsize):
        return False
    # The right operand's columns are loaded in another order, which is free if they are its lines.
    if read > 1 and (not is_transposed(right) or quantized_source(right)):
        return False
    section = math.prod(product.shape[:-1]) * units
    if any(node.size % section or node.size > _MAX_WRITTEN * section for node in members):
        return False
    return not reaches(group, other.before) and not reaches(other, group.before)
