"""Compares tiny models of transformers, timm and diffusers on our device and on the CPU.

A model passes if its loss and all its gradients agree. It has "no samples" if it cannot be shrunk
so that the CPU runs it. The exit status is 1 if any gives a wrong result, crashes, or raises
anything but NotImplementedError.
"""

from __future__ import annotations

import argparse
import fnmatch
import functools
import importlib
import importlib.util
import itertools
import os
import warnings
from collections.abc import Sequence

from tools.torch_checks.outcomes import Outcome, in_workers, new_worker, report

_LIBRARIES = ("transformers", "timm", "diffusers")
#: Some default configurations name a model on the hub. Workers do not share their cores.
_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "TRANSFORMERS_VERBOSITY": "critical", "OMP_NUM_THREADS": "1"}

# Only workers import PyTorch, which takes seconds.


def _names(library: str) -> list[str]:
    builder = importlib.import_module(f"{__package__}.tiny_{library}")
    return [f"{library}/{name}" for name in builder.names()]


def _check(compiled: bool, name: str) -> Outcome:
    from tools.torch_checks import gradients

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return gradients.check(name, compiled)


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("tools/torch-check models", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help="names such as bert, or patterns such as 'timm/*'")
    add("--compile", action="store_true", help='with torch.compile(backend="lazyml")')
    add("-j", "--jobs", type=int, default=1, help="processes")
    add("-v", "--verbose", action="store_true", help="list every name, and why it fails")
    options = parser.parse_args(arguments)
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    os.environ.update(_ENVIRONMENT)
    workers, known = [new_worker() for _ in range(options.jobs)], []
    for library in _LIBRARIES:
        if importlib.util.find_spec(library):
            known += workers[0].submit(_names, library).result()
        else:
            print(f"{library} is not installed")
    patterns = [x if "/" in x else f"*/{x}" for x in options.names or ["*"]]
    if unknown := [x for x in patterns if not fnmatch.filter(known, x)]:
        parser.error(f"no model is named {' or '.join(unknown)}")
    names = [x for x in known if any(fnmatch.fnmatchcase(x, y) for y in patterns)]
    outcomes = in_workers(functools.partial(_check, options.compile), names, workers)
    status = 0
    for library, group in itertools.groupby(outcomes, lambda x: x.name.partition("/")[0]):
        print(f"== {library}")
        status |= report(group, options.verbose)
    return status
