"""Orders groups into waves: sets of kernels that can run at once, with no barrier between them."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Hashable, Sequence

from lazyml.ir.capabilities import Capabilities
from lazyml.ir.node import Node, Op
from lazyml.schedule.fusion.inlining import MAX_KERNEL_COST
from lazyml.schedule.fusion.merging import Group
from lazyml.schedule.vector_products import shared_operands

#: How much memory one wave may take up to start work early, and how much all of them together.
_EARLY_BYTES, _AHEAD_BYTES = 32 << 20, 256 << 20
#: How many ready groups a wave passes over before it closes, which keeps ordering linear.
_LOOKAHEAD = 16
#: Pointwise work up to this many elements costs about as much as launching it.
_SMALL = 1 << 18
#: Sibling products in one launch. Each may take a quarter of the shared memory, as may a norm.
_MAX_SIBLINGS = 3

#: Independent groups that share one launch: small pointwise ones, or sibling products.
Launch = list[Group]


def arrange(
    groups: Sequence[Group], stored: dict[Group, list[Node]], capabilities: Capabilities
) -> list[list[Launch]]:
    """The waves in the order in which they run, each as a list of launches."""
    # Pointwise work that nothing waits for, such as an optimiser's, goes last. By then the old
    # values have no other readers, so it can run in place, and its small pieces can merge.
    last = [group for group in groups if group.is_pointwise and not group.after]
    waves = _waves([group for group in groups if group.after or not group.is_pointwise], stored)
    if waves and {earlier for group in last for earlier in group.before}.isdisjoint(waves[-1]):
        waves[-1] += last
    elif last:
        waves.append(last)
    return [_share_launches(_deepest_first(wave), stored, capabilities) for wave in waves]


def _deepest_first(wave: list[Group]) -> list[Group]:
    """Sort a wave so that the products with the longest inner dimension start first.

    Short workgroups then fill the compute units that the long ones leave idle. A weight's gradient
    is a few tiles with a long inner dimension, and if they started last they would finish alone.
    """

    def depth(group: Group) -> int:
        product = group.leader
        return product.inputs[0].shape[-1] if product and product.op is Op.MATMUL else 0

    return sorted(wave, key=depth, reverse=True)


def _waves(groups: Sequence[Group], stored: dict[Group, list[Node]]) -> list[list[Group]]:
    """List scheduling: each wave takes the groups that are ready, up to a bound on new memory."""
    rank = {group: at for at, group in enumerate(groups)}
    waiting = {group: len(group.before) for group in groups}
    unread = Counter(source for group in groups for source in group.sources if source.inputs)
    ready = [rank[group] for group in groups if not group.before]
    waves = []
    #: The rank and growth of the groups that have run before their turn, and the sum of that.
    early: list[tuple[int, int]] = []
    ahead = 0
    while ready:
        while early and early[0][0] < ready[0]:
            ahead -= heapq.heappop(early)[1]
        wave: list[Group] = []
        passed: list[int] = []
        allowance = max(min(_EARLY_BYTES, _AHEAD_BYTES - ahead), 0)
        while ready and len(passed) < _LOOKAHEAD:
            group = groups[heapq.heappop(ready)]
            freed = sum(source.nbytes for source in group.sources if unread[source] == 1)
            growth = sum(node.nbytes for node in stored[group]) - freed
            if wave and growth > allowance:
                passed.append(rank[group])
                continue
            if wave:
                allowance -= max(growth, 0)
                ahead += growth
                heapq.heappush(early, (rank[group], growth))
            unread.subtract(group.sources)
            wave.append(group)
        for group in wave:
            for later in group.after & rank.keys():
                waiting[later] -= 1
                if not waiting[later]:
                    passed.append(rank[later])
        for number in passed:
            heapq.heappush(ready, number)
        waves.append(wave)
    return waves


def _share_launches(
    wave: list[Group], stored: dict[Group, list[Node]], capabilities: Capabilities
) -> list[Launch]:
    """Turn a wave into launches. A group joins the last launch of its kind while that has room."""
    launches: list[Launch] = []
    last: dict[Hashable, tuple[Launch, int, int]] = {}
    for group in wave:
        if group.leader and group.leader.op is Op.JOIN:
            continue  # its pieces are in place
        kind = _kind(group, capabilities)
        launch, cost, bindings = last.get(kind, ([], 0, 0))
        needs = len(group.sources) + len(stored[group])
        cost, bindings = cost + group.cost, bindings + needs
        is_full = not group.is_pointwise and len(launch) == _MAX_SIBLINGS
        if not launch or is_full or cost > MAX_KERNEL_COST or bindings >= capabilities.max_bindings:
            launch, cost, bindings = [], group.cost, needs
            launches.append(launch)
        launch.append(group)
        last[kind] = launch, cost, bindings
    return launches


def _kind(group: Group, capabilities: Capabilities) -> Hashable:
    """A key that is equal for groups that can share a launch."""
    if group.is_pointwise and group.members[0].size <= _SMALL:
        return "small"
    return (capabilities.is_gpu and shared_operands(group.leader)) or group
