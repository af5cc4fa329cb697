"""What a check finds, and how many checks are run and reported. This does not import PyTorch."""

from __future__ import annotations

import enum
import faulthandler
import multiprocessing
import queue
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field

_PATIENCE_SECONDS = 600


class Verdict(enum.IntEnum):
    """Of the verdicts on a name's samples, the greatest stands."""

    NO_SAMPLES = enum.auto()  # the CPU runs none
    PASSES = enum.auto()
    UNJUDGED = enum.auto()  # the result is random, and no property is known for it
    RAISES = enum.auto()  # NotImplementedError, which names what the device lacks
    ERROR = enum.auto()  # any other exception
    WRONG = enum.auto()
    CRASH = enum.auto()

    @property
    def is_fault(self) -> bool:
        return self >= Verdict.ERROR

    def __str__(self) -> str:
        words = self.name.replace("_", " ")
        return words if self.is_fault else words.lower()


@dataclass
class Outcome:
    name: str
    verdict: Verdict = Verdict.NO_SAMPLES
    samples: int = 0
    #: The samples that the CPU itself refuses.
    refused: int = 0
    seconds: float = 0
    #: Each different failure, with the details of its first occurrence.
    failures: dict[tuple[Verdict, str], str] = field(default_factory=dict)

    def add(self, verdict: Verdict, summary: str = "", details: str = "") -> None:
        self.verdict = max(self.verdict, verdict)
        if verdict > Verdict.PASSES:
            self.failures.setdefault((verdict, summary), details)

    def describe(self, verbose: bool = False) -> str:
        head = f"{self.verdict!s:<11}{self.name}"
        worst = sorted(self.failures.items(), key=lambda item: -item[0][0])
        if not verbose:
            return f"{head}: {worst[0][0][1][:200]}" if worst else head
        refused = f" and {self.refused} that the CPU refuses" if self.refused else ""
        lines = [f"{head} ({self.samples} samples{refused}, {self.seconds:.1f} s)"]
        for (verdict, summary), details in worst[:3]:
            lines += [f"  {verdict!s}: {summary}", *(f"    {x}" for x in details.splitlines())]
        return "\n".join(lines)


def _timed(check: Callable[[str], Outcome], name: str) -> Outcome:
    faulthandler.enable()
    faulthandler.dump_traceback_later(_PATIENCE_SECONDS, exit=True)
    start = time.process_time()
    outcome = check(name)
    outcome.seconds = time.process_time() - start
    faulthandler.cancel_dump_traceback_later()
    return outcome


def new_worker() -> ProcessPoolExecutor:
    """A process that is spawned, since a GPU does not survive a fork."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def in_workers(
    check: Callable[[str], Outcome], names: Sequence[str], workers: list[ProcessPoolExecutor]
) -> Iterator[Outcome]:
    """`check` of each name, in order. A worker that dies or hangs is replaced. All end with it."""
    idle: queue.SimpleQueue[ProcessPoolExecutor] = queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def run(name: str) -> Outcome:
        worker = idle.get()
        try:
            return worker.submit(_timed, check, name).result()
        except BrokenProcessPool:
            worker, outcome = new_worker(), Outcome(name)
            outcome.add(Verdict.CRASH, f"the process died, or took over {_PATIENCE_SECONDS} s")
            return outcome
        finally:
            idle.put(worker)

    try:
        with ThreadPoolExecutor(len(workers)) as threads:
            yield from threads.map(run, names)
    finally:
        while not idle.empty():
            idle.get().shutdown(wait=False)


def report(outcomes: Iterable[Outcome], verbose: bool) -> int:
    """Print what does not pass as it arrives, and then the counts. Returns the exit status."""
    counts: Counter[Verdict] = Counter()
    samples = 0
    for outcome in outcomes:
        counts[outcome.verdict] += 1
        samples += outcome.samples
        if verbose or outcome.verdict > Verdict.PASSES:
            print(outcome.describe(verbose), flush=True)
    parts = ", ".join(f"{verdict!s} {counts[verdict]}" for verdict in Verdict if counts[verdict])
    print(f"{counts.total()} names, {samples} samples: {parts}")
    return int(any(verdict.is_fault for verdict in counts))
