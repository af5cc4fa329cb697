"""Compares each operator of PyTorch's OpInfo database on our device and on the CPU.

A name passes if all samples of all its variants agree in values, dtypes, shapes and gradients, and
the first few also agree in place and with `out=`. The exit status is 1 if any gives a wrong result,
crashes, or raises anything but NotImplementedError.
"""

from __future__ import annotations

import argparse
import fnmatch
import functools
from collections.abc import Iterator, Sequence

from tools.torch_checks.outcomes import Outcome, in_workers, new_worker, report

_DTYPES = (
    "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"
).split()

# Only workers import PyTorch, which takes seconds.


def _names() -> list[str]:
    from tools.torch_checks import opinfo

    return list(opinfo.ENTRIES)


def _check(dtype: str, limit: int | None, name: str) -> Outcome:
    from tools.torch_checks import opinfo

    return opinfo.check(name, dtype, limit)


def outcomes(
    patterns: Sequence[str], dtype: str = "float32", limit: int | None = None, jobs: int = 1
) -> Iterator[Outcome]:
    workers = [new_worker() for _ in range(jobs)]
    known = workers[0].submit(_names).result()
    if unknown := [x for x in patterns if not fnmatch.filter(known, x)]:
        raise LookupError(f"no operator is named {' or '.join(unknown)}")
    names = [x for x in known if any(fnmatch.fnmatchcase(x, pattern) for pattern in patterns)]
    return in_workers(functools.partial(_check, dtype, limit), names, workers)


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("tools/torch-check operators", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", default=["*"], help="names, or patterns such as 'linalg.*'")
    add("--dtype", default="float32", choices=_DTYPES, metavar="DTYPE", help="of the samples")
    add("--samples", type=int, help="take only so many of each variant, evenly spread")
    add("-j", "--jobs", type=int, default=1, help="processes")
    add("-v", "--verbose", action="store_true", help="list every name, with samples that fail")
    options = parser.parse_args(arguments)
    if options.jobs < 1 or (options.samples is not None and options.samples < 1):
        parser.error("--jobs and --samples must be at least 1")
    try:
        found = outcomes(options.names, options.dtype, options.samples, options.jobs)
    except LookupError as error:
        parser.error(str(error))
    return report(found, options.verbose)
