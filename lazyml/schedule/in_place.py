"""Makes updates and scatters safe to run in the storage of their base.

The old version must be dead afterwards, and all its other readers must run first. Where that cannot
be had, the kernel works on a copy.
"""

from __future__ import annotations

from collections.abc import Collection

from lazyml.ir import build
from lazyml.ir.node import Node, Op
from lazyml.schedule.fusion import Group, reaches
from lazyml.schedule.inlining import IN_PLACE, Order


def order_updates(
    groups: list[Group], outputs: Collection[Node], donated: Collection[Node]
) -> list[Group]:
    """Add orderings to `groups`, and return them with the copies that are needed."""
    readers: dict[Node, set[Group]] = {}
    producer = {member: group for group in groups for member in group.members}
    for group in groups:
        for source in group.sources:
            readers.setdefault(source, set()).add(group)

    result = []
    overwritten = set()
    for group in groups:
        update = group.leader
        if update is not None and update.op in IN_PLACE:
            base = update.inputs[0]
            survives = base in outputs or (base.op is Op.BUFFER and base not in donated)
            # A second writer has become one of the first one's predecessors, so it must copy.
            if (
                survives
                or base in overwritten
                or base in update.inputs[1:]
                or reaches(group, readers[base])
            ):
                copy = _copy_base(group, update)
                if base in producer:
                    copy.run_after(producer[base])
                readers[base].add(copy)
                result.append(copy)
            else:
                overwritten.add(base)
                for reader in readers[base] - {group}:
                    group.run_after(reader)
        result.append(group)
    return result


def _copy_base(group: Group, update: Node) -> Group:
    base, *operands = update.inputs
    copy = build.boundary(base)
    copy.origin = update.origin
    update.inputs = (copy, *operands)  # the scheduler's own node, not the user's
    group.reads.add((copy, Order.OTHER))
    if base not in operands:
        group.reads.discard((base, Order.OTHER))
    copier = Group([copy], {(base, Order.SAME)}, 0)
    group.run_after(copier)
    return copier
