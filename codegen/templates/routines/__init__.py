"""The templates of routines (`lazyml/ir/routine.py`): a module for each family.

Each is a function of the builder and the ROUTINE node. It reads operands through an `Evaluator`,
and writes the results that the kernel keeps, which may not be all.
"""

from __future__ import annotations

import importlib

from lazyml.codegen.kernel_builder import KernelBuilder


def routine(builder: KernelBuilder) -> None:
    node = builder.kernel.leader
    assert node is not None
    getattr(importlib.import_module(f"{__name__}.{node.arg.family}"), node.arg.name)(builder, node)
