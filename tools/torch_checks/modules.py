"""Compares each module of PyTorch's module database on our device and on the CPU.

A module passes if all its float32 samples agree in outputs, buffers and gradients, in training and
evaluation. One that tells these apart also runs under `no_grad`, where it may take a fast path.
Outputs that are random are compared in shape and dtype. The exit status is 1 if any module gives a
wrong result, crashes, or raises anything but NotImplementedError.
"""

from __future__ import annotations

import argparse
import fnmatch
from collections.abc import Sequence

from tools.torch_checks.outcomes import Outcome, in_workers, new_worker, report

# Only workers import PyTorch, which takes seconds.


def _names() -> list[str]:
    from tools.torch_checks import module_db

    return list(module_db.ENTRIES)


def _check(name: str) -> Outcome:
    from tools.torch_checks import module_db

    return module_db.check(name)


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("tools/torch-check modules", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", default=["*"], help="names, or patterns such as 'Conv*'")
    add("-j", "--jobs", type=int, default=1, help="processes")
    add("-v", "--verbose", action="store_true", help="list every name, with samples that fail")
    options = parser.parse_args(arguments)
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    workers = [new_worker() for _ in range(options.jobs)]
    known = workers[0].submit(_names).result()
    if unknown := [x for x in options.names if not fnmatch.filter(known, x)]:
        parser.error(f"no module is named {' or '.join(unknown)}")
    names = [x for x in known if any(fnmatch.fnmatchcase(x, y) for y in options.names)]
    return report(in_workers(_check, names, workers), options.verbose)
