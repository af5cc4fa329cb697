"""Worker processes prepare rows side by side, and then time them one at a time."""

from __future__ import annotations

import multiprocessing
import os
import queue
import traceback
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from typing import TYPE_CHECKING

from tools.benchmarks.rows import PLAIN, Outcome, Row
from tools.benchmarks.side import WrongResultError

if TYPE_CHECKING:
    from tools.benchmarks.contest import Contest

#: Prepared rows keep their tensors on the card, so a round has this many for each worker.
_ROWS_A_WORKER = 3

#: In a worker, the rows that wait to be timed.
_prepared: dict[str, Contest] = {}


def new_worker(environment: Mapping[str, str]) -> ProcessPoolExecutor:
    """A new Python, which gets these variables before it opens a device or imports PyTorch."""
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, context, _set_variables, (environment,))


def _set_variables(environment: Mapping[str, str]) -> None:
    os.environ.update(environment)


def _prepare(name: str, row: Row, tiny: bool) -> None:
    from tools.benchmarks.contest import Contest

    _prepared[name] = Contest(row, tiny)


def _time(name: str) -> Outcome:
    from tools.benchmarks.contest import release_memory

    outcome = _prepared.pop(name).time()
    release_memory()
    return outcome


def _round(
    rows: Mapping[str, Row], jobs: int, environment: Mapping[str, str], tiny: bool
) -> Iterator[tuple[str, Outcome | Exception]]:
    idle: queue.SimpleQueue[ProcessPoolExecutor] = queue.SimpleQueue()

    def prepare(name: str) -> ProcessPoolExecutor:
        worker = idle.get()
        try:
            worker.submit(_prepare, name, rows[name], tiny).result()
        finally:
            idle.put(worker)
        return worker

    with ExitStack() as stack:
        for _ in range(jobs):
            idle.put(stack.enter_context(new_worker(environment)))
        with ThreadPoolExecutor(jobs) as threads:
            slowest_first = sorted(rows, key=lambda name: PLAIN in rows[name].ours)
            holders = {name: threads.submit(prepare, name) for name in slowest_first}
        for name in rows:
            try:
                yield name, holders[name].result().submit(_time, name).result()
            except Exception as error:
                yield name, error


def measure(
    rows: Mapping[str, Row], jobs: int, environment: Mapping[str, str], tiny: bool
) -> Iterator[tuple[str, Outcome | Exception]]:
    """Each row's outcome, or why it has none.

    A row may fail because another has taken the memory, or brought their worker down. So it gets
    a second try in a process of its own, unless its result was wrong.
    """
    # Inductor would otherwise start a compiler on every core, for each worker.
    compilers = max(4, (os.cpu_count() or 1) // jobs)
    environment = {**environment, "TORCHINDUCTOR_COMPILE_THREADS": str(compilers)}
    names, size, again = list(rows), jobs * _ROWS_A_WORKER, []
    for start in range(0, len(names), size):
        some = {name: rows[name] for name in names[start : start + size]}
        for name, outcome in _round(some, jobs, environment, tiny):
            if isinstance(outcome, Outcome | WrongResultError) or len(some) == 1:
                yield name, outcome
            else:
                traceback.print_exception(outcome)
                again.append(name)
    for name in again:
        yield from _round({name: rows[name]}, 1, environment, tiny)
