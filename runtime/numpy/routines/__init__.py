"""What each routine (`lazyml/ir/routine.py`) means, in NumPy: a module for each family.

Each is a function of the routine and its operands, and returns a list of arrays.
"""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any

from lazyml.ir.routine import Routine


def run_routine(routine: Routine, operands: Sequence[Any]) -> Any:
    family = importlib.import_module(f"{__name__}.{routine.family}")
    return getattr(family, routine.name)(routine, *operands)
