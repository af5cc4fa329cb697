"""Runs a script as the ranks of an MPI job on this machine."""

import importlib.util
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.support.processes import PYTHON_PATH

_PRELUDE = """\
import os, sys
import numpy as np
import pytest
import lazyml as lm
import lazyml.distributed as dist
"""


def _mpiexec():
    beside_python = shutil.which("mpiexec", path=str(Path(sys.executable).parent))
    found = beside_python or shutil.which("mpiexec")
    if not (found and importlib.util.find_spec("mpi4py")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs mpi4py and mpiexec")
    return found


def launch(*arguments, ranks=2, **environment):
    """The finished job. One that hangs fails the test."""
    job = subprocess.Popen(
        [_mpiexec(), "-n", str(ranks), sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": PYTHON_PATH, "HYDRA_IFACE": "lo", **environment},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    try:
        output, errors = job.communicate(timeout=180)
    finally:
        job.terminate()  # mpiexec passes this on to the ranks
    return subprocess.CompletedProcess(job.args, job.returncode, output, errors)


def launch_script(script, **options):
    return launch("-c", _PRELUDE + textwrap.dedent(script), **options)


def run_on_ranks(module, ranks=2, **environment):
    """Calls every `check_` function of a module on all ranks, in one job since starting is slow."""
    job = launch_script(
        f"""
        import runpy
        dist.init()
        checks = [f for n, f in runpy.run_path({str(module)!r}).items() if n.startswith("check_")]
        for check in checks:
            check(dist.rank(), dist.world_size())
        sys.stdout.write(f"{{len(checks)}} ")
        """,
        ranks=ranks,
        **environment,
    )
    assert job.returncode == 0 and "Validation" not in job.stdout, job.stdout + job.stderr
    assert job.stdout.split() == [str(Path(module).read_text().count("\ndef check_"))] * ranks
