"""Reports indices out of range and other bad values, without waiting after every run.

Each run of a plan gives each of its index checks a word of the device's *fault table*. A kernel
that meets a bad index sets that word. The host only logs the runs. The next read looks at the
table, and if a word is set, goes through the log to find the *tainted* buffers: those that were
computed from the bad index. Other bad values, such as singular matrices, use such checks too.
"""

from __future__ import annotations

import contextlib
import itertools
import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

from lazyml.ir.dtypes import Number
from lazyml.ir.node import IndexCheck, source_line
from lazyml.runtime.interrupts import Uninterrupted
from lazyml.runtime.memory import Buffer
from lazyml.schedule.lineage import Exposure, spread
from lazyml.schedule.plan import Plan

#: The words of the table. A plan with more checks than this lets some of them share a word.
TABLE_WORDS = 1024
#: With this many runs or buffers in the log, the host waits for the device in order to clear it.
_MAX_RUNS = 1024
_MAX_BUFFERS = 1 << 18

_reference_of = operator.attrgetter("reference")


class FaultTable(Protocol):
    """What a log needs of its device: access to the words that kernels set."""

    def read_faults(self, count: int) -> Iterable[int]: ...

    def clear_faults(self) -> None: ...


@dataclass(eq=False)
class Fault:
    """One run of a check that met an index out of range, or another bad value."""

    check: IndexCheck
    thread: int
    reported: bool = False

    def __str__(self) -> str:
        operation, extent, code, offset, problem, _ = self.check
        file, line = source_line((code, offset, None, False)) or ("", 0)
        problem = problem or f"an index is out of range for extent {extent}"
        return f"{problem} in {operation} at {file}, line {line}"


Taint = dict[Fault, Exposure]

#: Called before a fault is raised. They can `pardon` what must stay readable, such as weights.
rescuers: list[Callable[[FaultLog, Fault], None]] = []


class FaultLog:
    """The runs on one device that are not yet checked, and the buffers that are tainted.

    Its callers hold the lock.
    """

    def __init__(self, table: FaultTable) -> None:
        self._table = table
        #: The plan and thread of each run, then the buffers and the checks of all. They are flat,
        #: since an object for each run would keep the garbage collector busy.
        self.runs: list[Any] = []
        self._slots: list[weakref.ref[Buffer]] = []
        self._checks: list[IndexCheck] = []
        self.tainted: dict[weakref.ref[Buffer], Taint] = {}
        #: While true, a run starts even on tainted inputs. It is for work that no user asked for.
        self.muted = False

    def begin(
        self, plan: Plan, slots: Sequence[Buffer], scalars: Sequence[Any]
    ) -> Sequence[Number]:
        """Log a run that is about to start.

        Returns its scalars, in which each index check is replaced by its word's position in the
        table.
        """
        places = plan.lineage.checks
        is_full = len(self._checks) + len(places) > TABLE_WORDS or len(self._slots) > _MAX_BUFFERS
        if is_full or len(self.runs) >= 2 * _MAX_RUNS:
            self.collect()
        if self.tainted and not self.muted:  # a loop that never reads must not train in silence
            for buffer in slots[: len(plan.inputs)]:
                for fault, exposure in self.tainted.get(buffer.reference, {}).items():
                    if exposure is Exposure.TRAINED and not fault.reported:
                        self._report(fault, exposure)
        checks = []
        if places:
            scalars = list(scalars)
            for word, place in enumerate(places, len(self._checks)):
                checks.append(scalars[place])
                scalars[place] = word % TABLE_WORDS
        run, references = (plan, threading.get_ident()), map(_reference_of, slots)
        # No call comes between these, so Ctrl-C cannot separate them.
        self.runs += run
        self._slots += references
        self._checks += checks
        return scalars

    def collect(self) -> None:
        """Wait for the logged runs, find the buffers that they tainted, and clear the log."""
        if not self.runs:
            return
        words = min(len(self._checks), TABLE_WORDS)
        fired = set(self._table.read_faults(words)) if words else set()
        tainted = self.tainted.copy()
        if fired or tainted:
            slots, checks = iter(self._slots), enumerate(self._checks)
            for plan, thread in zip(self.runs[::2], self.runs[1::2], strict=True):
                own = list(itertools.islice(slots, len(plan.inputs) + len(plan.allocations)))
                sources = {
                    plan.scalars[place]: {Fault(check, thread): Exposure.VALUE}
                    for place, (word, check) in zip(plan.lineage.checks, checks, strict=False)
                    if word % TABLE_WORDS in fired
                }
                _follow(tainted, plan, own, sources)
            tainted = {key: taint for key, taint in tainted.items() if key() is not None}
        with Uninterrupted() if fired else contextlib.nullcontext():
            if fired:
                self._table.clear_faults()
            self.tainted, self.runs, self._slots, self._checks = tainted, [], [], []

    def check(self, buffer: Buffer) -> None:
        """Raise the error of a fault if `buffer` must not be read."""
        self.collect()
        for fault, exposure in self.tainted.get(buffer.reference, {}).items():
            if exposure is not Exposure.TRAINED or not fault.reported:
                self._report(fault, exposure)

    def check_unreported(self) -> None:
        """Raise the error of a fault of this thread that has not been reported yet."""
        self.collect()
        for reference, taint in list(self.tainted.items()):
            for fault, exposure in taint.items():
                if reference() and not fault.reported and fault.thread == threading.get_ident():
                    self._report(fault, exposure)

    def pardon(self, buffers: Iterable[Buffer], check: IndexCheck) -> None:
        """Let buffers be read in spite of the faults of one check."""
        self.collect()
        for buffer in buffers:
            taint = self.tainted.pop(buffer.reference, {})
            if rest := {
                fault: exposure for fault, exposure in taint.items() if fault.check != check
            }:
                self.tainted[buffer.reference] = rest

    def _report(self, fault: Fault, exposure: Exposure) -> NoReturn:
        for rescue in rescuers:
            rescue(self, fault)
        # A loop with one bad label meets it again in each epoch. One report stands for all so far.
        for taint in self.tainted.values():
            for other in taint:
                other.reported |= other.check == fault.check and other.thread == fault.thread
        fault.reported = True
        error, what = fault.check.error, "the result" if fault.check.problem else "it"
        if exposure is Exposure.TRAINED:
            raise error(
                f"{fault}. A training step has taken {what} for 0. The weights can be read and "
                "trained from now on"
            )
        raise error(f"{fault}, and this result was computed from it")


def _follow(
    tainted: dict[weakref.ref[Buffer], Taint],
    plan: Plan,
    slots: list[weakref.ref[Buffer]],
    sources: dict[int, Taint],
) -> None:
    """Propagate taints through one run: from its inputs and from `sources` to its results.

    `sources` holds the faults of the run's own checks.
    """
    pairs = zip(plan.inputs, slots, strict=False)
    sources.update((at, tainted[slot]) for at, slot in pairs if slot in tainted)
    found = spread(plan.lineage, sources) if sources else {}
    for at, slot in plan.results:
        # One fault stands for all from its check, so that a taint does not grow with each step.
        distinct = {
            (fault.check, exposure): fault
            for fault, exposure in found.get(at, {}).items()
            if exposure is not Exposure.TRAINED or not fault.reported
        }
        if distinct:
            tainted[slots[slot]] = {fault: exposure for (_, exposure), fault in distinct.items()}
        else:
            tainted.pop(slots[slot], None)
