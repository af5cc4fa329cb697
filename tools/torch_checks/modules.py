"""Compares each module of PyTorch's module database on our device and on the CPU.

A module passes if all its float32 samples agree in outputs, buffers and gradients, in training and
evaluation. One that tells these apart also runs under `no_grad`, where it may take a fast path.
Outputs that are random are compared in shape and dtype. The exit status is 1 if any module gives a
wrong result, crashes, or raises anything but NotImplementedError.
"""

from __future__ import annotations

from collections.abc import Sequence

from tools.torch_checks import databases


def main(arguments: Sequence[str]) -> int:
    return databases.run("modules", __doc__, "module_db", arguments)
