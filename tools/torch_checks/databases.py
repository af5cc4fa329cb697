"""The command line of a check that has a verdict for each entry of one of PyTorch's databases."""

from __future__ import annotations

import argparse
import fnmatch
import functools
import importlib
from collections.abc import Sequence
from types import ModuleType

from tools.torch_checks.outcomes import Outcome, in_workers, new_worker, report


def _imported(database: str) -> ModuleType:
    """Only workers call this, since importing PyTorch takes seconds."""
    return importlib.import_module(f"{__package__}.{database}")


def _names(database: str) -> list[str]:
    return list(_imported(database).ENTRIES)


def _check(database: str, name: str) -> Outcome:
    return _imported(database).check(name)


def run(command: str, description: str | None, database: str, arguments: Sequence[str]) -> int:
    """`database` is a module here, with `ENTRIES` and `check(name)`."""
    parser = argparse.ArgumentParser(f"tools/torch-check {command}", description=description)
    add = parser.add_argument
    add("names", nargs="*", default=["*"], help="classes, or patterns with *")
    add("-j", "--jobs", type=int, default=1, help="processes")
    add("-v", "--verbose", action="store_true", help="list every name, with samples that fail")
    options = parser.parse_args(arguments)
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    workers = [new_worker() for _ in range(options.jobs)]
    known = workers[0].submit(_names, database).result()
    if unknown := [x for x in options.names if not fnmatch.filter(known, x)]:
        parser.error(f"none of the {command} is named {' or '.join(unknown)}")
    names = [x for x in known if any(fnmatch.fnmatchcase(x, y) for y in options.names)]
    return report(in_workers(functools.partial(_check, database), names, workers), options.verbose)
