"""Conditions on values. The device checks them, and a later read raises."""

from __future__ import annotations

import torch

from lazyml.ir import dtypes
from lazyml.ops.checks import unless
from lazyml.ops.conversion import cast
from lazyml.tensor.index_checks import new_value_check
from lazyml.tensor.tensor import Tensor
from lazyml.torch import storages, verdicts
from lazyml.torch.pending import recording, work
from lazyml.torch.recipes import repeatable
from lazyml.torch.table import kernel

#: A program that never reads waits for the device once in this many assertions.
_MOST_UNREAD = 1024


def asserted(x: Tensor, holds: Tensor, problem: str) -> Tensor:
    """`x`, which raises `RuntimeError` at a read unless `holds`, of its first axes or none."""
    return unless(~holds, new_value_check(problem, RuntimeError, x.device), x)


def _verdict(condition: torch.Tensor, problem: str) -> torch.Tensor:
    holds = cast(storages.value_of(condition), dtypes.bool).reshape(())
    return storages.new_tensor(asserted(cast(holds, dtypes.int32), holds, problem))


_checked = repeatable(_verdict, "aten._assert_async")


@kernel("_assert_async _assert_async.msg")
def assert_async(condition: torch.Tensor, problem: str = "an assertion has failed") -> None:
    if condition.numel() != 1:
        raise RuntimeError(f"Boolean value of Tensor with {condition.numel()} values is ambiguous")
    if recording.get():
        condition.item()  # a replay would leave the assertion out, and a read rules replays out
    if len(verdicts.unread) >= _MOST_UNREAD:
        work.run_unasked()
        verdicts.read_all()
    verdicts.unread.append(_checked(condition, problem).untyped_storage())


@kernel("_functional_assert_async.msg")
def functional_assert(condition: torch.Tensor, problem: str, token: torch.Tensor) -> torch.Tensor:
    assert_async(condition, problem)
    return token.clone()
