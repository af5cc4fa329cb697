"""The scheduler's passes, in order."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from lazyml.ir import build
from lazyml.ir.capabilities import Capabilities
from lazyml.ir.node import Node, Op, topological
from lazyml.ir.verifier import verify
from lazyml.schedule.fusion.custom import complete_custom_kernels, is_custom_result
from lazyml.schedule.fusion.folding import fold_rows, fold_updates
from lazyml.schedule.fusion.inlining import ReadPattern, find_anchors
from lazyml.schedule.fusion.merging import Group, fuse
from lazyml.schedule.fusion.pairs import fold_pairs
from lazyml.schedule.fusion.sections import fold_sections
from lazyml.schedule.kernel import cut_kernel
from lazyml.schedule.lineage import lineage_of
from lazyml.schedule.ordering.in_place import order_updates
from lazyml.schedule.ordering.memory import Traffic, derive_barriers, place_values
from lazyml.schedule.ordering.phases import split_at_exchanges
from lazyml.schedule.ordering.waves import Launch, arrange
from lazyml.schedule.plan import Plan, Step
from lazyml.schedule.retention import decide_retention
from lazyml.schedule.rewrites.complex import lower_complex
from lazyml.schedule.rewrites.decompose import decompose
from lazyml.schedule.rewrites.formats import accumulate_wide
from lazyml.schedule.rewrites.joins import own_pieces
from lazyml.schedule.rewrites.rewriter import CompositeOpener, rewrite
from lazyml.schedule.rewrites.simplify import simplify, under_boundaries
from lazyml.schedule.rewrites.splitting import split
from lazyml.schedule.snapshot import Snapshot


def make_plan(snapshot: Snapshot, capabilities: Capabilities) -> Plan:
    """Schedule a graph for a device: rewrite it, fuse it, order the kernels, and place values."""
    retention = decide_retention(snapshot)
    position = {node: at for at, node in enumerate(snapshot.nodes)}
    # The passes work on a copy, whose leaves carry their position instead of their data.
    leaves = {
        node: Node(node.op, (), node.shape, node.dtype, at)
        for node, at in position.items()
        if node.op in (Op.BUFFER, Op.SCALAR)
    }
    outputs = lower_complex(rewrite(retention.results, CompositeOpener(), leaves))
    if any(node.dtype.is_format for node in snapshot.nodes):
        outputs = rewrite(outputs, lambda node: accumulate_wide(node, capabilities))
    outputs = rewrite(outputs, lambda node: decompose(simplify(node), capabilities))
    outputs = rewrite(outputs, simplify)
    outputs = _distinct(rewrite(outputs, lambda node: split(node, capabilities)))

    order = topological(node for node in outputs if node.size)
    if joins := [node for node in order if node.op is Op.JOIN]:
        own_pieces(joins, outputs)
        order = topological(node for node in outputs if node.size)
    verify(order)
    inputs = [node for node in order if node.op is Op.BUFFER]
    # By position, because each rewrite makes its own copies of the leaves.
    donated = {node for node in inputs if snapshot.nodes[node.arg] in retention.donated}
    groups = fuse(find_anchors(order, outputs, capabilities), capabilities)
    groups = fold_sections(fold_pairs(groups, outputs, capabilities), capabilities)
    groups = fold_rows(complete_custom_kernels(groups), outputs, capabilities)
    kept = {*outputs, *joins, *(piece for join in joins for piece in join.inputs)}
    groups = fold_updates(order_updates(groups, kept, donated), capabilities)
    stored = _stored_members(groups, outputs)
    phases = split_at_exchanges(groups)
    waves = [wave for phase in phases for wave in arrange(phase, stored, capabilities)]

    scalars = [node for node in order if node.op is Op.SCALAR]
    launches = [launch for wave in waves for launch in wave]
    cuts = [
        cut_kernel(_parts(launch, stored), set().union(*(group.sources for group in launch)))
        for launch in launches
    ]
    wave_numbers = [number for number, wave in enumerate(waves) for _ in wave]
    traffic = [
        _traffic(number, launch, reads, stored)
        for number, launch, (_, reads, _) in zip(wave_numbers, launches, cuts, strict=True)
    ]
    places, allocations = place_values(traffic, inputs, outputs, joins, donated, capabilities)
    accesses = [
        (
            tuple(places[node] for node in kernel.reads),
            tuple(places[node] for node in kernel.writes),
        )
        for kernel in traffic
    ]

    scalar_number = {node: at for at, node in enumerate(scalars)}
    step_of = {
        node: at for at, launch in enumerate(launches) for group in launch for node in group.members
    }
    producer = step_of | {join: step_of[join.inputs[0]] for join in joins}
    steps = tuple(
        Step(
            kernel,
            *access,
            scalars=tuple(scalar_number[node] for node in used),
            barrier=barrier,
            producers=tuple(map(producer.get, reads)),
            refusals={
                step_of[node]: reason
                for group in launch
                for node, reason in group.refusals.items()
                if node in group.sources and node in step_of
            },
        )
        for launch, (kernel, reads, used), access, barrier in zip(
            launches, cuts, accesses, derive_barriers(accesses), strict=True
        )
    )
    written = {place.slot for step in steps for place in step.writes}
    return Plan(
        steps,
        inputs=tuple(node.arg for node in inputs),
        scalars=tuple(node.arg for node in scalars),
        scalar_dtypes=tuple(node.dtype for node in scalars),
        allocations=tuple(allocations),
        results=tuple(
            (position[result], places[output].slot)
            for result, output in zip(retention.results, outputs, strict=True)
        ),
        overwritten=tuple(sorted(slot for slot in written if slot < len(inputs))),
        dropped=tuple(position[node] for node in retention.dropped),
        lineage=lineage_of(snapshot, [node.arg for node in scalars]),
    )


def _distinct(outputs: Sequence[Node]) -> list[Node]:
    """Give each output storage of its own, where rewrites made it an input or another output."""
    result: dict[Node, None] = {}
    for output in outputs:
        node = under_boundaries(output)
        if node.op is Op.BUFFER or node in result:
            node = build.boundary(node)
            node.origin = output.origin
        result[node] = None
    return list(result)


def _stored_members(groups: Sequence[Group], outputs: Collection[Node]) -> dict[Group, list[Node]]:
    """For each group, the members that are written to memory."""
    wanted = set(outputs).union(*(group.sources for group in groups))
    return {
        group: [node for node in group.members if node in wanted or is_custom_result(node)]
        for group in groups
    }


def _parts(launch: Launch, stored: dict[Group, list[Node]]) -> list[list[Node]]:
    """A launch's outputs: those of products each apart, and pointwise ones all together."""
    parts = [stored[group] for group in launch]
    return [[node for part in parts for node in part]] if launch[0].is_pointwise else parts


def _traffic(
    wave: int, launch: Launch, reads: Sequence[Node], stored: dict[Group, list[Node]]
) -> Traffic:
    """What a launch reads and writes, and which inputs each output could overwrite."""
    writes: list[Node] = []
    aligned: list[list[Node]] = []
    for group in launch:
        # Threads of other groups in the launch run at any time, so what they read is out of bounds.
        scattered = {source for source, access in group.reads if access is not ReadPattern.SAME}
        scattered.update(*(other.sources for other in launch if other is not group))
        safe = group.sources - scattered if group.is_pointwise else set()
        writes += stored[group]
        aligned += [[node for node in reads if node in safe]] * len(stored[group])
    return Traffic(wave, reads, writes, aligned)
