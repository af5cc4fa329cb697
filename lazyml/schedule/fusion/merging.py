"""The second step of fusion: merges anchors into groups, each of which becomes one kernel.

A merge is legal if every value that passes between the two groups can stay in a register of the
thread that computes it, and no third group has to run between them. `_why_illegal` checks that, and
`_why_unwise` checks whether the merge pays. The reason for each refusal is kept with the group.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field

from lazyml.ir.capabilities import Capabilities
from lazyml.ir.frame import Frame
from lazyml.ir.node import Node, Op
from lazyml.schedule.fusion.inlining import MAX_KERNEL_COST, Expression, ReadPattern, Reads
from lazyml.schedule.node_kinds import INLINED
from lazyml.schedule.vector_products import are_twins

#: An epilogue runs while a matmul's accumulators fill the registers.
_MAX_EPILOGUE_COST = 96
#: Matrix-vector products of one vector that share their threads, as a gated layer's two do.
_MAX_PRODUCTS = 2
#: How many earlier readers of a buffer are tried as siblings.
_SIBLINGS_TRIED = 3
#: How many edges the search for a path follows from each end.
_SEARCHED = 256


@dataclass(eq=False)
class Group:
    """Anchors that share a kernel, with the groups that must run before and after it."""

    members: list[Node]
    #: What the members read from outside the group.
    reads: Reads
    cost: int
    #: The rows of its reductions, if it has any.
    frame: Frame | None = None
    #: The member that dictates the kernel's loops: a matmul, a scan, a scatter and so on.
    leader: Node | None = None
    before: set[Group] = field(default_factory=set)
    after: set[Group] = field(default_factory=set)
    #: Greater than that of every group in `before`, which bounds the search for paths.
    level: int = 0
    #: Why it was not merged with the group of each of these nodes.
    refusals: dict[Node, str] = field(default_factory=dict)

    @property
    def sources(self) -> set[Node]:
        return {source for source, _ in self.reads}

    @property
    def is_pointwise(self) -> bool:
        return self.frame is None and self.leader is None

    def run_after(self, other: Group) -> None:
        """Record that this group must wait for `other`."""
        self.before.add(other)
        other.after.add(self)
        self.lift(other.level + 1)

    def lift(self, level: int) -> None:
        """Raise this group to at least `level`, and the groups after it as far as they need.

        They are visited in order of their old levels, so each is visited only once.
        """
        if self.level >= level:
            return
        pending, waiting = [(self.level, id(self), self)], {self}
        self.level = level
        while pending:
            group = heapq.heappop(pending)[2]
            for later in group.after:
                if later.level <= group.level:
                    if later not in waiting:
                        waiting.add(later)
                        heapq.heappush(pending, (later.level, id(later), later))
                    later.level = group.level + 1


def reaches(earlier: Group, targets: Collection[Group]) -> bool:
    """Whether any of `targets` may depend on `earlier`. False is certain, and True is not.

    It searches from both ends, and stops when either search runs out. If neither does soon, it
    answers True. That is nearly always right, and finding the path from each kernel of a backward
    pass to its forward kernel would take quadratic time.
    """
    top = max((x.level for x in targets), default=0) if len(targets) < _SEARCHED else math.inf
    if top <= earlier.level:
        return False
    forward = _edges(earlier.after, lambda group: group.after if group.level < top else ())
    backward = _edges(targets, lambda group: group.before if group.level > earlier.level else ())
    # Targets are where the backward search starts, so meeting `earlier` among them is no path.
    for count, (ahead, behind) in enumerate(zip(forward, backward, strict=False)):
        if ahead in targets or (behind is earlier and count >= len(targets)) or count == _SEARCHED:
            return True
    return False


def _edges(
    first: Iterable[Group], neighbours: Callable[[Group], Iterable[Group]]
) -> Iterator[Group]:
    """Walk breadth first from `first`, and yield a group each time that an edge reaches it."""
    pending, visited = [first], set()
    for groups in pending:
        for group in groups:
            yield group
            if group not in visited:
                visited.add(group)
                pending.append(neighbours(group))


def fuse(anchors: dict[Node, Expression], capabilities: Capabilities) -> list[Group]:
    """Merge `anchors` into groups, which are returned in the order of their first members."""
    group_of: dict[Node, Group] = {}
    readers: dict[Node, list[Node]] = {}
    position = {node: at for at, node in enumerate(anchors)}
    for node, expression in anchors.items():
        if node.op is Op.RESULT:
            group_of[node] = group_of[node.inputs[0]]
            group_of[node].members.append(node)
            continue
        group = group_of[node] = Group([node], set(expression.reads), expression.cost)
        if node.op is Op.REDUCE:
            group.frame = Frame.of_reduction(node)
        elif node.op not in INLINED:
            group.leader = node
        producers = [source for source in expression.sources if source in group_of]
        for producer in producers:
            group.run_after(group_of[producer])

        # Producers come first, by bytes saved. Siblings that stream the same buffer save a read.
        producers.sort(key=lambda producer: (-producer.nbytes, -position[producer]))
        siblings = []
        for source, access in expression.reads:
            # The sums of the two parts of complex numbers stream the same pairs.
            halves = node.op is Op.REDUCE and source.shape[-1:] == (2,)
            halves = halves and source.size == 2 * node.inputs[0].size
            if (access is ReadPattern.SAME or halves) and source.size > 1:
                siblings += readers.setdefault(source, [])[-_SIBLINGS_TRIED:]
                readers[source].append(node)
        for neighbour in (*producers, *sorted(siblings, key=position.__getitem__, reverse=True)):
            other = group_of[neighbour]
            if other is group:
                continue
            related = neighbour in producers
            if not related and other.level != group.level:
                continue  # one would have to wait for the other's inputs
            reason = _why_illegal(other, group) or _why_unwise(other, group, related, capabilities)
            if reason is None:
                group_of.update(dict.fromkeys(group.members, other))
                group = absorb(other, group)
            elif related:
                group.refusals[neighbour] = reason
    groups = list(dict.fromkeys(group_of.values()))
    for group in groups:
        group.members.sort(key=position.__getitem__)
    return groups


def _why_illegal(first: Group, second: Group) -> str | None:
    """The reason that two groups cannot be one kernel, or None if they can."""
    leaders = [group.leader for group in (first, second) if group.leader]
    for leader in leaders:
        if leader.op is not Op.MATMUL:
            return f"{leader.label} runs in a kernel of its own"
    frame = first.frame or second.frame
    if (len(leaders) == 2 and not are_twins(*leaders)) or (leaders and frame):
        return "a matmul only takes elementwise work, on its result"
    if first.frame and second.frame and first.frame != second.frame:
        return "they reduce over different rows"
    for reader, producer in ((first, second), (second, first)):
        members = set(producer.members)
        for source, access in reader.reads:
            if source in members and access is not ReadPattern.SAME and access != frame:
                return "a value is read at other positions than those that a thread computes"
    sizes = {frame.rows, frame.rows * frame.length} if frame else {first.members[0].size}
    if any(group.members[0].size not in sizes for group in (first, second)):
        return "they run over different numbers of elements"
    if reaches(first, second.before) or reaches(second, first.before):
        return "another kernel has to run between them"
    return None


def _why_unwise(first: Group, second: Group, related: bool, limits: Capabilities) -> str | None:
    """The reason not to make a legal merge, or None. If `related`, one group reads the other."""
    has_matmul = first.leader or second.leader
    if first.cost + second.cost > (_MAX_EPILOGUE_COST if has_matmul else MAX_KERNEL_COST):
        return "the kernel would be too long"
    members = {*first.members, *second.members}
    if has_matmul and sum(member.op is Op.MATMUL for member in members) > _MAX_PRODUCTS:
        return "the sums of more products would not fit in registers"
    if len(members | first.sources | second.sources) >= limits.max_bindings:
        return f"the kernel might need more than the device's {limits.max_bindings} buffers"
    if not related and has_matmul:
        return "one would have to wait for the other's inputs"
    return None


def absorb(group: Group, other: Group) -> Group:
    """Move the members and dependencies of `other` into `group`, and return `group`."""
    group.members += other.members
    members = set(group.members)
    group.reads = {read for read in group.reads | other.reads if read[0] not in members}
    group.cost += other.cost
    group.frame = group.frame or other.frame
    group.leader = group.leader or other.leader
    group.refusals = other.refusals | group.refusals
    for earlier in other.before:
        earlier.after.discard(other)
    for later in other.after:
        later.before.discard(other)
    for earlier in other.before - {group}:
        group.run_after(earlier)
    for later in other.after - {group}:
        later.run_after(group)
    return group
