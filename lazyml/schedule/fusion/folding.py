"""Fuses the small kernels before and after a matrix-vector product into its kernel.

Generating a token with a language model is a chain of such products, and each takes about as long
as a launch does. So it pays to have every workgroup normalise the vector for itself, and to write
the results straight into the key-value cache.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable

from lazyml.ir.capabilities import Capabilities
from lazyml.ir.frame import Frame
from lazyml.ir.node import Node, Op, topological, under_reshapes
from lazyml.schedule.fusion.inlining import ReadPattern
from lazyml.schedule.fusion.merging import Group, absorb, reaches
from lazyml.schedule.node_kinds import prologue_source, quantized_source
from lazyml.schedule.vector_products import routes, shared_operands, vector_side

#: The most that is repeated for each element of a vector: a layer norm and a little more.
_MAX_PROLOGUE_COST = 64
#: For each compute unit, the matrix elements past which the repeats cost more than a launch.
_MAX_MATRIX = 1 << 17


def fold_rows(groups: list[Group], outputs: Collection[Node], limits: Capabilities) -> list[Group]:
    """Let each product recompute the row reduction, such as a norm, that makes its vectors.

    The reduction's own kernel stays only if others read it too, and the product no longer waits for
    it. Siblings all do so or none does, so that they can share a launch.
    """
    producer = {member: group for group in groups for member in group.members}
    folded: set[Group] = set()
    siblings: dict[Hashable, list[Group]] = {}
    for group in groups if limits.is_gpu else ():
        siblings.setdefault(shared_operands(group.leader), []).append(group)
    siblings.pop(None, None)
    for group in (group for some in siblings.values() if _is_small(some, limits) for group in some):
        if (rows := _row_producer(group, producer, limits)) is None:
            continue
        group.reads = {read for read in group.reads if read[0] not in rows.members}
        group.reads |= {(source, ReadPattern.OTHER) for source in rows.sources}
        group.before.discard(rows)
        rows.after.discard(group)
        for earlier in rows.before:
            group.run_after(earlier)
        folded.add(rows)
    wanted = set(outputs)
    unused = {rows for rows in folded if not rows.after and wanted.isdisjoint(rows.members)}
    for rows in unused:
        for earlier in rows.before:
            earlier.after.discard(rows)
    return [group for group in groups if group not in unused]


def _is_small(siblings: list[Group], limits: Capabilities) -> bool:
    """Whether repeating work on the vectors costs these products less than a launch."""
    products = [group.leader for group in siblings if group.leader]
    terms = sum(node.size * node.inputs[0].shape[-1] for node in products)
    # Fewer lines share the work if there are several vectors. And a kernel that decodes has no
    # arithmetic to spare.
    decodes = any(quantized_source(operand) for node in products for operand in node.inputs)
    weight = 4 if decodes else min(*products[0].shape[-2:], 4)
    return terms * weight <= _MAX_MATRIX * limits.compute_units


def _row_producer(group: Group, producer: dict[Node, Group], limits: Capabilities) -> Group | None:
    """The reduction group that makes a product's vectors, if the product should repeat it."""
    product, side = group.leader, vector_side(group.leader)
    if product is None or side is None:
        return None
    vectors = product.inputs[side]
    count, depth = min(product.shape[-2:]), product.inputs[0].shape[-1]
    rows = producer.get(under_reshapes(vectors))
    if (
        rows is None
        or rows.frame != Frame.of((count, depth), (1,))
        or not vectors.size == count * depth > count  # one batch, of more than a number each
        or (side and count > 1)
        or any(x.op is Op.MATMUL and x.size > 2 * vectors.size for x in rows.sources)  # its pieces
        or rows.cost > _MAX_PROLOGUE_COST
        or len({*group.members, *group.sources, *rows.sources}) >= limits.max_bindings
    ):
        return None
    # A row's sums are only at hand while its vector is, so nothing else may need them.
    products = [member for member in group.members if member.op is Op.MATMUL]
    others = [*group.members, *(prologue_source(node.inputs[1 - side]) for node in products)]
    others += product.inputs[2:]
    outside = (group.sources | rows.sources).difference(rows.members)
    needed = topological(others, stop=[*outside, *products])
    return None if any(node.op is Op.REDUCE for node in needed) else rows


def fold_updates(groups: list[Group], limits: Capabilities) -> list[Group]:
    """Fuse into a product each in-place update that only copies the product's results.

    `order_updates` must have run already.
    """
    producer = {member: group for group in groups for member in group.members}
    result = []
    for group in groups:
        hosts = {producer[source] for source in group.sources if source in producer}
        host = next((h for h in hosts if limits.is_gpu and _can_update(h, group, limits)), None)
        if host is None:
            result.append(group)
        else:
            producer[group.members[0]] = absorb(host, group)
    return result


def _can_update(host: Group, group: Group, limits: Capabilities) -> bool:
    """Whether the product in `host` can do the update in `group` itself."""
    update = group.leader
    if update is None or update.op is not Op.UPDATE or vector_side(host.leader) is None:
        return False
    base, values, *offsets = update.inputs
    addressing = topological(offsets, stop=group.sources)
    needed_first = {base, *offsets, *(source for node in addressing for source in node.inputs)}
    return (
        (found := routes(values)) is not None
        and all(source in host.members and source.op is not Op.UPDATE for source, _ in found)
        and needed_first.isdisjoint(host.members)
        and base not in host.sources
        and len({*host.members, *host.sources, update, *group.sources}) < limits.max_bindings
        and not reaches(host, group.before)
    )
