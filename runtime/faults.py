"""Indices out of range, and the results that were computed from them.

Each run of a plan gives each of its index checks a word of the device's fault table, in which a
kernel notes a bad index. Nothing waits for that. Runs are only listed, and the next read looks at
the table and, if it must, follows the list to find the buffers that are tainted.
"""

from __future__ import annotations

import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

from lazyml.ir.dtypes import Number
from lazyml.ir.node import IndexCheck, source_line
from lazyml.runtime.memory import Buffer
from lazyml.schedule.lineage import Reach, spread
from lazyml.schedule.plan import Plan

if TYPE_CHECKING:
    from lazyml.runtime.device import Device

#: The words of the table. A plan with more checks than this lets some of them share a word.
TABLE_WORDS = 1024
#: With this many runs or buffers on the list, the host waits for the device in order to clear it.
_MAX_RUNS = 1024
_MAX_BUFFERS = 1 << 18

_reference_of = operator.attrgetter("reference")


@dataclass(eq=False)
class Fault:
    """One run of a check that met an index out of range."""

    check: IndexCheck
    thread: int
    reported: bool = False

    def __str__(self) -> str:
        operation, extent, code, offset = self.check
        file, line = source_line((code, offset, None, False)) or ("", 0)
        return f"an index is out of range for extent {extent} in {operation} at {file}, line {line}"


Taint = dict[Fault, Reach]

#: Called before a fault is raised, to keep what must outlive it readable.
rescuers: list[Callable[[FaultLog, Fault], None]] = []


class FaultLog:
    """The faults of one device. Its callers hold the lock."""

    def __init__(self, device: Device) -> None:
        self.device = device
        #: Each run's plan, buffers, first word, checks and thread.
        self.runs: list[tuple[Plan, list[weakref.ref[Buffer]], int, list[Any], int]] = []
        self.tainted: dict[weakref.ref[Buffer], Taint] = {}
        #: While true, work starts whatever its inputs, since nobody has asked for it.
        self.muted = False
        self._words = self._buffers = 0

    def begin(
        self, plan: Plan, slots: Sequence[Buffer], scalars: Sequence[Any]
    ) -> Sequence[Number]:
        """List a run that is about to start. Returns its scalars, with a word for each check."""
        places = plan.lineage.checks
        words = min(len(places), TABLE_WORDS)
        if (
            self._words + words > TABLE_WORDS
            or len(self.runs) >= _MAX_RUNS
            or self._buffers > _MAX_BUFFERS
        ):
            self.collect()
        if self.tainted and not self.muted:  # a loop that never reads must not train in silence
            for buffer in slots[: len(plan.inputs)]:
                for fault, reach in self.tainted.get(buffer.reference, {}).items():
                    if reach is Reach.TRAINED and not fault.reported:
                        self._report(fault, reach)
        first, checks = self._words, []
        if places:
            scalars = list(scalars)
            for number, place in enumerate(places):
                checks.append(scalars[place])
                scalars[place] = first + number % TABLE_WORDS
        self._words += words
        self._buffers += len(slots)
        references = list(map(_reference_of, slots))
        self.runs.append((plan, references, first, checks, threading.get_ident()))
        return scalars

    def collect(self) -> None:
        """Wait for the runs on the list, and work out what they have tainted."""
        if not self.runs:
            return
        fired = set(self.device.read_faults(self._words)) if self._words else set()
        if fired or self.tainted:
            tainted = self.tainted.copy()
            for run in self.runs:
                _follow(tainted, fired, *run)
            self.tainted = {key: taint for key, taint in tainted.items() if key() is not None}
        self.runs = []
        if fired:
            self.device.clear_faults()
        self._words = self._buffers = 0

    def check(self, buffer: Buffer) -> None:
        """Raise IndexError if `buffer` must not be read."""
        self.collect()
        for fault, reach in self.tainted.get(buffer.reference, {}).items():
            if reach is not Reach.TRAINED or not fault.reported:
                self._report(fault, reach)

    def check_unreported(self) -> None:
        """Raise IndexError for a fault of this thread that no read has met."""
        self.collect()
        for reference, taint in list(self.tainted.items()):
            for fault, reach in taint.items():
                if reference() and not fault.reported and fault.thread == threading.get_ident():
                    self._report(fault, reach)

    def pardon(self, buffers: Iterable[Buffer], check: IndexCheck) -> None:
        """Let buffers be read in spite of the faults of one check."""
        self.collect()
        for buffer in buffers:
            taint = self.tainted.pop(buffer.reference, {})
            if rest := {fault: reach for fault, reach in taint.items() if fault.check != check}:
                self.tainted[buffer.reference] = rest

    def _report(self, fault: Fault, reach: Reach) -> NoReturn:
        for rescue in rescuers:
            rescue(self, fault)
        # A loop with one bad label meets it again in each epoch. One report stands for all so far.
        for taint in self.tainted.values():
            for other in taint:
                other.reported |= other.check == fault.check and other.thread == fault.thread
        fault.reported = True
        if reach is Reach.TRAINED:
            raise IndexError(
                f"{fault}. A training step has taken it for 0. The weights can be read and "
                "trained from now on"
            )
        raise IndexError(f"{fault}, and this result was computed from it")


def _follow(
    tainted: dict[weakref.ref[Buffer], Taint],
    fired: set[int],
    plan: Plan,
    slots: list[weakref.ref[Buffer]],
    first: int,
    checks: list[IndexCheck],
    thread: int,
) -> None:
    """Pass the taints of a run's inputs, and its own faults, on to its results."""
    pairs = zip(plan.inputs, slots, strict=False)
    sources = {at: tainted[slot] for at, slot in pairs if slot in tainted}
    for number, (place, check) in enumerate(zip(plan.lineage.checks, checks, strict=True)):
        if first + number % TABLE_WORDS in fired:
            sources[plan.scalars[place]] = {Fault(check, thread): Reach.VALUE}
    found = spread(plan.lineage, sources) if sources else {}
    for at, slot in plan.results:
        # One fault stands for all from its check, so that a taint does not grow with each step.
        distinct = {
            (fault.check, reach): fault
            for fault, reach in found.get(at, {}).items()
            if reach is not Reach.TRAINED or not fault.reported
        }
        if distinct:
            tainted[slots[slot]] = {fault: reach for (_, reach), fault in distinct.items()}
        else:
            tainted.pop(slots[slot], None)
