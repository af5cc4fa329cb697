"""Decides whether the installed PyTorch will do, before anything private is touched."""

from __future__ import annotations

import importlib.util
import os
import subprocess
import sys
import warnings
from pathlib import Path

from lazyml.runtime import disk_cache

TESTED = ("2.11", "2.12", "2.13")
#: An option of the interpreter, which tells the self-test's own process to go ahead.
_ON_TRIAL = "lazyml_self_test"
_PROGRAM = "import sys; sys.path[:] = sys.argv[1:]; import lazyml.torch.self_test as t; t.main()"


def require_usable_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise ModuleNotFoundError(
            "lazyml.torch needs PyTorch: pip install 'lazyml[torch]'", name="torch"
        )
    import torch

    if ".".join(torch.__version__.split(".")[:2]) in TESTED or _ON_TRIAL in sys._xoptions:
        return
    untested = f"lazyml.torch supports PyTorch {TESTED[0]} to {TESTED[-1]}. {torch.__version__}"
    # The test takes seconds, so a pass stands for this build of PyTorch and these sources of ours.
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))]
    key = "self-tests", torch.__version__, torch.version.git_version, sys.version, sources
    if not disk_cache.read(*key):
        if failure := self_test_failure():
            raise ImportError(f"{untested} fails its self-test: {failure}")
        disk_cache.write(b"passed", *key)
    warnings.warn(f"{untested} passes its self-test, and is used.", stacklevel=3)


def self_test_failure() -> str | None:
    """Run `self_test.py` in a process of its own, since a hook that has changed may crash."""
    done = subprocess.run(
        [sys.executable, "-X", _ON_TRIAL, "-c", _PROGRAM, *sys.path],
        env=os.environ | {"LAZYML_BACKEND": "numpy"},
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if not done.returncode:
        return None
    step = (done.stdout.splitlines() or ["importing"])[-1]
    cause = (done.stderr.strip().splitlines() or ["no message"])[-1]
    return f"{step} ended with status {done.returncode} ({cause})"
