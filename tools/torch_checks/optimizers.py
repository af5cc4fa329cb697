"""Compares each optimiser of PyTorch's database on our device and on the CPU, over several steps.

Every input that the database has for CUDA is tried in each implementation: single-tensor, foreach,
fused and differentiable. The exit status is 1 if any gives a wrong result, crashes, or raises
anything but NotImplementedError.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from tools.torch_checks.outcomes import Outcome, in_workers, new_worker, report

# Only workers import PyTorch, which takes seconds.


def _names() -> list[str]:
    from tools.torch_checks import optiminfo

    return list(optiminfo.ENTRIES)


def _check(name: str) -> Outcome:
    from tools.torch_checks import optiminfo

    return optiminfo.check(name)


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("tools/torch-check optimizers", description=__doc__)
    parser.add_argument("names", nargs="*", help="classes, such as AdamW")
    parser.add_argument("-v", "--verbose", action="store_true", help="show the inputs that fail")
    options = parser.parse_args(arguments)
    worker = new_worker()
    known = worker.submit(_names).result()
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"no optimiser is named {' or '.join(unknown)}")
    return report(in_workers(_check, options.names or known, [worker]), options.verbose)
