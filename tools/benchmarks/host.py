"""The host's share of the work, which needs no GPU."""

from __future__ import annotations

import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable

import numpy as np

import lazyml as lm
from tools.benchmarks.clock import keeping_bytecode

_IMPORT = (
    "import numpy, time; t = time.perf_counter(); import lazyml; print(time.perf_counter() - t)"
)


def _median(run: Callable[[], float], repeats: int = 15) -> float:
    return statistics.median(run() for _ in range(repeats))


def _chain(x: lm.Tensor, y: lm.Tensor, operations: int) -> lm.Tensor:
    for _ in range(operations // 2):
        x = x * y + y
    return x


def _timed(run: Callable[[], object]) -> float:
    lm.synchronize()
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _import_seconds() -> float:
    with tempfile.TemporaryDirectory() as bytecode:
        environment = os.environ | keeping_bytecode(bytecode)

        def run() -> float:
            return float(subprocess.check_output([sys.executable, "-c", _IMPORT], env=environment))

        run()  # compiles
        return _median(run, 5)


def run_host() -> None:
    x, y = (lm.asarray(np.full(64, 0.5, np.float32)) for _ in range(2))
    build = _median(lambda: _timed(lambda: _chain(x, y, 1000))) / 1000
    print(f"building an operation         {build * 1e6:7.2f} us  (must be at most 5)")
    again = _median(lambda: _timed(_chain(x, y, 200).realize)) / 200
    print(f"realising a known graph, a node {again * 1e6:5.2f} us  (must be at most 10)")
    captured = lm.capture(lambda a: _chain(a, y, 4))
    replay = _median(lambda: _timed(lambda: captured(x)), 200)
    print(f"replaying a capture           {replay * 1e6:7.2f} us  (must be at most 50)")
    start_up = _import_seconds()
    print(f"import lazyml, over NumPy's   {start_up * 1e3:7.2f} ms  (must be at most 150)")

    for operations in (1_000, 10_000, 100_000):
        lm.empty_cache()  # so that each size is scheduled anew
        gc.collect()
        seconds = _timed(lambda: _chain(x, y, operations).numpy())  # noqa: B023
        tracemalloc.start()
        pending = _chain(x, y, operations)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        del pending
        each = f"{seconds / operations * 1e6:.0f} us and {peak / operations:.0f} bytes a node"
        print(f"a new graph of {operations:,} nodes: {each}")
