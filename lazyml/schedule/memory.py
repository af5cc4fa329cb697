"""Gives every stored value a place, and derives the barriers that those places require."""

from __future__ import annotations

import bisect
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from lazyml.ir.capabilities import Capabilities
from lazyml.ir.node import Node
from lazyml.schedule.custom import initial_value, is_custom_result
from lazyml.schedule.inlining import IN_PLACE
from lazyml.schedule.plan import Place

#: Temporaries share allocations of up to this size. Larger ones fragment a device's memory.
_ARENA_BYTES = 1 << 30


class Traffic(NamedTuple):
    """What one kernel does to memory."""

    wave: int
    reads: Sequence[Node]
    writes: Sequence[Node]
    #: For each write, the inputs that are read only at the element that is being written.
    aligned: Sequence[Sequence[Node]]


def place_values(
    kernels: Sequence[Traffic],
    inputs: Sequence[Node],
    outputs: Sequence[Node],
    donated: Collection[Node],
    capabilities: Capabilities,
) -> tuple[dict[Node, Place], list[int]]:
    """The place of each value, and the bytes of each slot after the inputs."""
    owner = _share_storage(kernels, set(outputs), donated)
    places = {node: Place(slot, 0, node.nbytes) for slot, node in enumerate(inputs)}
    sizes: list[int] = []
    for output in outputs:
        if (node := owner.get(output, output)) not in places:
            places[node] = Place(len(inputs) + len(sizes), 0, node.nbytes)
            sizes.append(node.nbytes)

    lifetimes: dict[Node, tuple[int, int]] = {}
    for kernel in kernels:
        for value in (*kernel.reads, *kernel.writes):
            if (node := owner.get(value, value)) not in places:
                lifetimes[node] = (lifetimes.get(node, (kernel.wave,))[0], kernel.wave)
    places |= _pack(lifetimes, len(inputs), sizes, capabilities)
    places |= {node: places[first] for node, first in owner.items()}
    return places, sizes


def _share_storage(
    kernels: Sequence[Traffic], outputs: Collection[Node], donated: Collection[Node]
) -> dict[Node, Node]:
    """For each value that overwrites another, the first value that lived in that storage."""
    last_reader = {source: kernel for kernel in kernels for source in kernel.reads}
    owner: dict[Node, Node] = {}
    taken: set[Node] = set()
    for kernel in kernels:
        for node, aligned in zip(kernel.writes, kernel.aligned, strict=True):
            if node.op in IN_PLACE:
                owner[node] = owner.get(node.inputs[0], node.inputs[0])
            elif is_custom_result(node) and (filled := initial_value(node)):
                owner[node] = filled
            elif node in outputs:
                for source in aligned:
                    fits = source.dtype is node.dtype and source.size == node.size
                    if fits and source in donated and source not in taken:
                        if last_reader[source] is kernel:
                            owner[node] = source
                            taken.add(source)
                            break
    return owner


class _Arena:
    """The occupied ranges of one slot, in order."""

    def __init__(self, slot: int) -> None:
        self.slot = slot
        self.ranges: list[tuple[int, int]] = []

    def find(self, nbytes: int, limit: int) -> int | None:
        """The start of the tightest gap that fits."""
        ends = [0, *(end for _, end in self.ranges)]
        starts = [*(start for start, _ in self.ranges), limit]
        gaps = [(b - a, a) for a, b in zip(ends, starts, strict=True) if b - a >= nbytes]
        return min(gaps)[1] if gaps else None


def _pack(
    lifetimes: dict[Node, tuple[int, int]], first_slot: int, sizes: list[int], limits: Capabilities
) -> dict[Node, Place]:
    """Pack temporaries into arenas, which are appended to `sizes`.

    Lifetimes are counted in waves, so reuse never forces a barrier within one.
    """
    places: dict[Node, Place] = {}
    arenas: list[_Arena] = []
    live: list[tuple[int, int, int, int]] = []  # last wave, arena, start, end
    for node in sorted(lifetimes, key=lambda node: (lifetimes[node][0], -node.nbytes)):
        born, last = lifetimes[node]
        while live and live[0][0] < born:
            _, number, start, end = live.pop(0)
            arenas[number].ranges.remove((start, end))
        nbytes = -(-node.nbytes // limits.alignment) * limits.alignment
        for number, arena in enumerate(arenas):  # noqa: B007
            limit = max(min(_ARENA_BYTES, limits.max_buffer_bytes), sizes[arena.slot - first_slot])
            if (offset := arena.find(nbytes, limit)) is not None:
                break
        else:
            number, arena, offset = len(arenas), _Arena(first_slot + len(sizes)), 0
            arenas.append(arena)
            sizes.append(0)
        bisect.insort(arena.ranges, (offset, offset + nbytes))
        bisect.insort(live, (last, number, offset, offset + nbytes))
        sizes[arena.slot - first_slot] = max(sizes[arena.slot - first_slot], offset + nbytes)
        places[node] = Place(arena.slot, offset, node.nbytes)
    return places


def derive_barriers(accesses: Iterable[tuple[Sequence[Place], Sequence[Place]]]) -> list[bool]:
    """For each kernel's reads and writes, whether they conflict with any since the last barrier."""
    barriers = []
    read: dict[int, set[Place]] = {}
    written: dict[int, set[Place]] = {}

    def meets(places: Iterable[Place], earlier: dict[int, set[Place]]) -> bool:
        return any(place.overlaps(old) for place in places for old in earlier.get(place.slot, ()))

    for reads, writes in accesses:
        barriers.append(meets((*reads, *writes), written) or meets(writes, read))
        if barriers[-1]:
            read, written = {}, {}
        for places, record in ((reads, read), (writes, written)):
            for place in places:
                record.setdefault(place.slot, set()).add(place)
    return barriers
