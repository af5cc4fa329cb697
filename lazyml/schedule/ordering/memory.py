"""Memory planning: gives every stored value a place, and finds where barriers are needed."""

from __future__ import annotations

import bisect
import heapq
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from lazyml.ir.capabilities import Capabilities
from lazyml.ir.node import Node
from lazyml.ir.sizes import round_up
from lazyml.schedule.fusion.custom import initial_value, is_custom_result
from lazyml.schedule.node_kinds import IN_PLACE
from lazyml.schedule.plan import Place

#: Temporaries share allocations of up to this size. Larger ones fragment a device's memory.
_ARENA_BYTES = 1 << 30


class Traffic(NamedTuple):
    """The values that one kernel reads and writes, and the wave in which it runs."""

    wave: int
    reads: Sequence[Node]
    writes: Sequence[Node]
    #: For each write, the inputs that it could overwrite: those read only at the element written.
    aligned: Sequence[Sequence[Node]]


def place_values(
    kernels: Sequence[Traffic],
    inputs: Sequence[Node],
    outputs: Sequence[Node],
    joins: Sequence[Node],
    donated: Collection[Node],
    capabilities: Capabilities,
) -> tuple[dict[Node, Place], list[int]]:
    """The place of each value, and the bytes of each slot after the inputs."""
    owner = _share_storage(kernels, set(outputs), donated)
    owner |= {piece: join for join in joins for piece in join.inputs}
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
    for join in joins:
        slot, offset, _ = places[join]
        for piece in join.inputs:
            places[piece] = Place(slot, offset, piece.nbytes)
            offset += piece.nbytes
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
    """A best-fit allocator for the temporaries in one slot."""

    def __init__(self, slot: int, nbytes: int) -> None:
        self.slot = slot
        #: Pairs of a length and a start, in order; and each gap's other edge, by start and by end.
        self._gaps: list[tuple[int, int]] = []
        self._ends: dict[int, int] = {}
        self._starts: dict[int, int] = {}
        self.release(0, nbytes)

    def fits(self, nbytes: int) -> bool:
        return bool(self._gaps) and self._gaps[-1][0] >= nbytes

    def take(self, nbytes: int) -> int:
        """Occupy the start of the tightest gap that fits, and return it."""
        length, start = self._gaps[bisect.bisect_left(self._gaps, (nbytes, 0))]
        self._remove(start, start + length)
        self.release(start + nbytes, start + length)
        return start

    def release(self, start: int, end: int) -> None:
        if start == end:
            return
        if (before := self._starts.get(start)) is not None:
            self._remove(before, start)
            start = before
        if (after := self._ends.get(end)) is not None:
            self._remove(end, after)
            end = after
        bisect.insort(self._gaps, (end - start, start))
        self._ends[start], self._starts[end] = end, start

    def _remove(self, start: int, end: int) -> None:
        del self._gaps[bisect.bisect_left(self._gaps, (end - start, start))]
        del self._ends[start], self._starts[end]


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
            _, number, start, end = heapq.heappop(live)
            arenas[number].release(start, end)
        nbytes = round_up(node.nbytes, limits.alignment)
        number = 0
        while number < len(arenas) and not arenas[number].fits(nbytes):
            number += 1
        if number == len(arenas):
            room = max(min(_ARENA_BYTES, limits.max_buffer_bytes), nbytes)
            arenas.append(_Arena(first_slot + len(sizes), room))
            sizes.append(0)
        arena = arenas[number]
        offset = arena.take(nbytes)
        heapq.heappush(live, (last, number, offset, offset + nbytes))
        sizes[arena.slot - first_slot] = max(sizes[arena.slot - first_slot], offset + nbytes)
        places[node] = Place(arena.slot, offset, node.nbytes)
    return places


class _Touched:
    """The byte ranges that kernels have accessed.

    For each slot, the starts and ends of the ranges alternate in one sorted list.
    """

    def __init__(self) -> None:
        self._edges: defaultdict[int, list[int]] = defaultdict(list)

    def meets(self, place: Place) -> bool:
        edges = self._edges[place.slot]
        at = bisect.bisect_right(edges, place.offset)
        return bool(at % 2) or (at < len(edges) and edges[at] < place.offset + place.nbytes)

    def add(self, place: Place) -> None:
        edges, start, end = self._edges[place.slot], place.offset, place.offset + place.nbytes
        first, last = bisect.bisect_left(edges, start), bisect.bisect_right(edges, end)
        edges[first:last] = [edge for edge, at in ((start, first), (end, last)) if not at % 2]


def derive_barriers(accesses: Iterable[tuple[Sequence[Place], Sequence[Place]]]) -> list[bool]:
    """For each kernel's reads and writes, whether a barrier must come before it.

    One must if they conflict with those of any kernel since the last barrier.
    """
    barriers = []
    read, written = _Touched(), _Touched()
    for reads, writes in accesses:
        barriers.append(any(map(written.meets, (*reads, *writes))) or any(map(read.meets, writes)))
        if barriers[-1]:
            read, written = _Touched(), _Touched()
        for places, record in ((reads, read), (writes, written)):
            for place in places:
                record.add(place)
    return barriers
