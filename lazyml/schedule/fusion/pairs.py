"""Fuses elementwise work into the kernel that interleaves its results, as complex ones are stored.

That kernel runs over twice as many elements, so `merging.py` leaves the two apart. But a thread
writes both numbers of a pair, and can compute once what they share.
"""

from __future__ import annotations

from collections.abc import Collection

from lazyml.ir.capabilities import Capabilities
from lazyml.ir.frame import Frame
from lazyml.ir.node import Node
from lazyml.schedule.fusion.inlining import MAX_KERNEL_COST, ReadPattern
from lazyml.schedule.fusion.merging import Group, absorb


def fold_pairs(groups: list[Group], outputs: Collection[Node], limits: Capabilities) -> list[Group]:
    """Let each kernel that reads by pairs compute the values that no other kernel needs."""
    rank, wanted = {group: at for at, group in enumerate(groups)}, set(outputs)
    folded: set[Group] = set()
    for group in groups:
        size = group.members[0].size
        by_pairs = Frame.of((size // 2, 2), (1,))
        if not group.is_pointwise or all(access != by_pairs for _, access in group.reads):
            continue
        while ready := [x for x in group.before if _can_fold(x, group, by_pairs, wanted, limits)]:
            earlier = max(ready, key=rank.__getitem__)
            earlier.reads = {
                (source, by_pairs if access is ReadPattern.SAME else ReadPattern.OTHER)
                for source, access in earlier.reads
            }
            absorb(group, earlier)
            folded.add(earlier)
    return [group for group in groups if group not in folded]


def _can_fold(
    earlier: Group, group: Group, by_pairs: Frame, wanted: set[Node], limits: Capabilities
) -> bool:
    members = set(earlier.members)
    return (
        earlier.is_pointwise
        and earlier.after == {group}
        and wanted.isdisjoint(members)
        and all(access == by_pairs for source, access in group.reads if source in members)
        and earlier.cost + group.cost <= MAX_KERNEL_COST
        and len({*group.members, *group.sources, *earlier.sources}) < limits.max_bindings
    )
