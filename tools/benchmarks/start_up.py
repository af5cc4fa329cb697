"""The first step of a new process, with empty disk caches and with those of an earlier run."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import NamedTuple

from tools.benchmarks.rows import CAPTURED, EAGER, Outcome, Row, Way
from tools.benchmarks.side import CHECKED_STEPS, Step
from tools.benchmarks.workers import new_worker

#: Where each library, and NVIDIA's driver for CUDA and for Vulkan, keep what they compile.
_CACHES = (
    "LAZYML_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "CUDA_CACHE_PATH",
    "__GL_SHADER_DISK_CACHE_PATH",
)

#: In a worker, the step that has been built and has yet to run.
_built: list[Step] = []


class _Run(NamedTuple):
    losses: list[float]
    #: When each was known, from the start of the first step.
    seconds: list[float]


def _build(row: Row, way: Way, tiny: bool, start: float) -> float:
    """Returns the seconds since `start`."""
    side = way.side()
    _built.append(row.step(side, tiny))
    side.synchronize()
    return time.time() - start


def _run() -> _Run:
    step, run, start = _built.pop(), _Run([], []), time.perf_counter()
    for _ in range(CHECKED_STEPS):
        run.losses.append(step()[0].item())
        run.seconds.append(time.perf_counter() - start)
    return run


def _outcome(row: Row, folder: str, environment: Mapping[str, str], tiny: bool) -> Outcome:
    """Each way has a process and caches of its own. They build at once, and run in turn."""
    import torch

    from tools.benchmarks.torch_side import check

    with ExitStack() as stack:
        workers = {}
        for way in (*row.ours, *(row.theirs if torch.cuda.is_available() else (EAGER,))):
            os.makedirs(caches := os.path.join(folder, way.name), exist_ok=True)
            variables = {**environment, **dict.fromkeys(_CACHES, caches)}
            workers[way] = stack.enter_context(new_worker(variables))
        builds = {way: w.submit(_build, row, way, tiny, time.time()) for way, w in workers.items()}
        setting_up = {way: build.result() for way, build in builds.items()}
        runs = {way: worker.submit(_run).result() for way, worker in workers.items()}
    for way, run in runs.items():
        check(way.value, torch.tensor(run.losses), torch.tensor(runs[EAGER].losses), row.tolerance)
    note = (
        f"lazyml starts and builds the model in {setting_up[CAPTURED]:.2f} s, and its first "
        f"{CHECKED_STEPS} steps take {runs[CAPTURED].seconds[-1]:.2f} s"
    )
    return Outcome({way: run.seconds[0] for way, run in runs.items()}, note)


def measure_start_up(
    rows: Mapping[str, Row], environment: Mapping[str, str], tiny: bool
) -> Iterator[tuple[str, Outcome | Exception]]:
    """Each row's outcome, or why it has none. They are successive runs of one workload."""
    with tempfile.TemporaryDirectory() as folder:
        outcomes: list[Outcome] = []
        for name, row in rows.items():
            try:
                while len(outcomes) <= row.earlier_runs:
                    outcomes.append(_outcome(row, folder, environment, tiny))
            except Exception as error:
                yield name, error
            else:
                yield name, outcomes[row.earlier_runs]
