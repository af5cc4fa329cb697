"""Compares each optimiser of PyTorch's database on our device and on the CPU, over several steps.

Every input that the database has for CUDA is tried in each implementation: single-tensor, foreach,
fused and differentiable. The exit status is 1 if any gives a wrong result, crashes, or raises
anything but NotImplementedError.
"""

from __future__ import annotations

from collections.abc import Sequence

from tools.torch_checks import databases


def main(arguments: Sequence[str]) -> int:
    return databases.run("optimizers", __doc__, "optiminfo", arguments)
