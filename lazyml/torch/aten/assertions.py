"""Conditions on values. The device checks them, and a later read raises."""

from __future__ import annotations

from lazyml.ops.checks import unless
from lazyml.tensor.index_checks import new_value_check
from lazyml.tensor.tensor import Tensor


def asserted(x: Tensor, holds: Tensor, problem: str) -> Tensor:
    """`x`, which raises `RuntimeError` at a read unless `holds`, of its first axes or none."""
    return unless(~holds, new_value_check(problem, RuntimeError, x.device), x)
