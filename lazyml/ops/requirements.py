"""Conditions on the arguments of a function, which raise `ValueError` when a result is read."""

from __future__ import annotations

from lazyml.ops.checks import unless
from lazyml.tensor.index_checks import new_value_check
from lazyml.tensor.tensor import Tensor


def required(x: Tensor, holds: Tensor, problem: str) -> Tensor:
    """`x`, but what comes of it cannot be read unless `holds`, which has its first axes or none."""
    return unless(~holds, new_value_check(problem, ValueError, x.device), x)
