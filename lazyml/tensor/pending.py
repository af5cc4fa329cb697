"""Bounds the work that is pending on a device, and the memory that it keeps alive.

Each new operation is listed, weakly. Work is run unasked on three occasions:

- Memory in use has grown, and a good part of it is held by pending work alone, or by history that
  has expired (`expiry.py`).
- Many operations have been built since the last read. The cut waits for a *landmark*, an operation
  that recurs once in each round of the loop, so that the pieces are alike and share a plan. The
  count starts again at each read, so a long training step is cut at the same places each time.
- Reads have left much work behind, as they do a running total.

Each occasion comes only after growth in proportion to what a review costs, so time stays linear.
"""

from __future__ import annotations

import contextlib
import weakref
from collections import Counter
from collections.abc import Hashable, Iterable

from lazyml import ambient
from lazyml.errors import CaptureError, CompileError, DeviceLimitError, OutOfMemoryError
from lazyml.ir.node import Node, Op, has_several_results
from lazyml.runtime.counters import totals
from lazyml.runtime.device import Device
from lazyml.runtime.lock import lock
from lazyml.runtime.memory import bytes_in_use
from lazyml.schedule.snapshot import take_snapshot
from lazyml.tensor.expiry import expire_history
from lazyml.tensor.launching import run_unasked

#: The operations after a read that stay whole. Work that is longer goes on in smaller pieces, since
#: planning takes far longer than building, and a loop's pieces are planned only once.
LIMIT, PIECE = 24_000, 3_000
#: The growth of memory that prompts a review. It is less on a small device, more in a large job.
_GROWTH_BYTES = 128 << 20
#: What a pending operation is taken to cost in bytes, for its objects and its planning.
_OPERATION_BYTES = 4096
#: Fewer operations than this are not worth a stored result, and more than that always are.
_SHORT, _LONG = 8, 512

References = list["weakref.ref[Node]"]


class Backlog:
    """The pending work of one device."""

    def __init__(self, device: Device) -> None:
        self._device = device
        #: What has been built since the last read or cut, and what was still pending after those.
        self.recent: References = []
        self._older: References = []
        #: The lengths at which `_older` is rid of finished work, and at which it is reviewed.
        self._prune_at, self._older_limit = 0, LIMIT
        #: The length at which `recent` is cut, the landmark, and whether that is being waited for.
        self._length = LIMIT
        self._landmark: Hashable = None
        self._waiting = False
        #: Nothing needs looking at until `recent` has this length, or memory leaves these bounds.
        self.due = LIMIT
        self.low = self.high = 0

    def extend(self, nodes: Iterable[Node]) -> None:
        """List operations that `apply` has not made. It lists its own, and calls `review`."""
        if not ambient.keep_pending.get() and ambient.trace.get() is None:
            self.recent += map(weakref.ref, nodes)

    def restart(self) -> None:
        """Begin to count again, after a read."""
        self._retire()
        self._length, self._landmark, self._waiting = LIMIT, None, False
        self.due = 0 if len(self._older) > self._older_limit else LIMIT

    def _retire(self) -> None:
        count = len(self.recent)  # other threads may be adding to it
        self._older += _still_pending(self.recent[:count])
        del self.recent[:count]
        if len(self._older) > self._prune_at:
            self._prune()

    def _prune(self) -> None:
        self._older = _still_pending(self._older)
        self._prune_at = 2 * len(self._older) + 16

    def review(self, newest: Node) -> None:
        """Run the work that is due, before `newest` is listed."""
        with lock:
            self._review(newest)

    def _review(self, newest: Node) -> None:
        if not self.low <= totals.bytes_in_use <= self.high:
            self._review_memory()
        if len(self.recent) >= self._length and self._is_place_to_cut(newest):
            self._run(self.recent, _OPERATION_BYTES)
            self._retire()
            self._length, self._waiting = PIECE, False
        if not self.due:  # a read has left much behind
            self._prune()
            if len(self._older) > self._older_limit // 2:
                self._run(self._older, _OPERATION_BYTES)
                self._prune()
                self._older_limit = 2 * len(self._older) + LIMIT
        self.due = self._length

    def _review_memory(self) -> None:
        in_use = bytes_in_use()
        growth = min(_GROWTH_BYTES, self._device.info.memory_bytes // 16 or _GROWTH_BYTES)
        if in_use > self.high:
            expire_history(least_bytes=growth // 4)
            self._prune()
            self._run(self._older + self.recent, 0, least_freed=growth // 4)
            in_use = bytes_in_use()
        elif in_use >= self.low:
            return
        if memory := self._device.info.memory_bytes:
            growth = max(growth, min(in_use // 8, (memory - in_use) // 4))
        self.low, self.high = in_use - growth // 2, in_use + growth

    def _is_place_to_cut(self, node: Node) -> bool:
        if not self._waiting:
            self._waiting = True
            self._landmark = _rarest(_nodes(self.recent[-PIECE:]), self._landmark)
        is_overdue = len(self.recent) >= self._length + PIECE
        return is_overdue or self._landmark in (None, _signature(node))

    def _run(self, references: References, operation_bytes: int, least_freed: int = 0) -> None:
        roots = _worth_running(_ends(_nodes(references)), operation_bytes, least_freed)
        # Work that cannot run says so when it is read, and not at another tensor's operation.
        with contextlib.suppress(CaptureError, CompileError, DeviceLimitError, OutOfMemoryError):
            run_unasked(roots, self._device)


class _Backlogs(dict[Device, Backlog]):
    def __missing__(self, device: Device) -> Backlog:
        return self.setdefault(device, Backlog(device))


backlogs = _Backlogs()


def _still_pending(references: References) -> References:
    return [known for known in references if (node := known()) is not None and node.inputs]


def _nodes(references: References) -> list[Node]:
    return [node for known in references if (node := known()) is not None and node.inputs]


def _signature(node: Node) -> Hashable:
    return node.origin and node.origin[:2], node.op, node.arg, node.shape, node.dtype


def _rarest(nodes: Iterable[Node], preferred: Hashable) -> Hashable:
    """The signature that recurs least often, if any does. Ties go to `preferred`, then by size."""
    # `apply` makes no RESULT, so it would wait for one in vain.
    counts = Counter((x.nbytes, _signature(x)) for x in nodes if x.op is not Op.RESULT)
    fewest = min((count for count in counts.values() if count > 1), default=0)
    rare = [key for key, count in counts.items() if 1 < count <= fewest + 1]
    return min(rare, key=lambda key: (key[1] != preferred, key[0]))[1] if rare else None


def _ends(nodes: list[Node]) -> list[Node]:
    """The nodes that no other reads. A view is replaced by its source, unless that is larger."""
    read = {source for node in nodes for source in node.inputs}
    ends = []
    for node in nodes:
        if node not in read:
            while node.op is Op.VIEW and node.size >= node.inputs[0].size:
                node = node.inputs[0]
            if node.inputs and not has_several_results(node):
                ends.append(node)
    return ends


def _worth_running(ends: list[Node], operation_bytes: int, least_freed: int) -> list[Node]:
    """The ends that would free more than they take. The rest are better left to fuse."""
    snapshot = take_snapshot(ends)
    if any(node.op is Op.HOST for node in snapshot.nodes):
        return []  # all processes must reach an exchange in the same order
    pairs = zip(snapshot.nodes, snapshot.held, strict=True)
    pinned = {node for node, held in pairs if node.op is Op.BUFFER and not held}
    if sum(node.nbytes for node in pinned) < least_freed:
        return []
    claimed: set[Node] = set()
    chosen = []
    for end in ends:
        # Each operation counts for the first end that reads it, which keeps this pass linear.
        operations, freed, stack = 0, set(), [end]
        while stack:
            node = stack.pop()
            if node in pinned:
                freed.add(node)
            elif node.inputs and node not in claimed:
                claimed.add(node)
                operations += 1
                stack += node.inputs
        gain = sum(node.nbytes for node in freed)
        if operations >= _SHORT:
            gain += operations * operation_bytes
        is_long = operation_bytes and operations > _LONG
        if is_long or gain >= max(2 * end.nbytes, _OPERATION_BYTES):
            chosen.append(end)
    return chosen
