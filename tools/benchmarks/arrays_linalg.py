"""Linear algebra, beside cuSOLVER and cuBLAS."""

from __future__ import annotations

from collections.abc import Callable

import torch

import lazyml as lm
from tools.benchmarks.timing import Result, check, from_torch, graphed, time_ours, time_torch


def _compare(
    ours: Callable[..., lm.Tensor], theirs: Callable[..., torch.Tensor], *operands: torch.Tensor
) -> Result:
    """Ours is built anew at every call. PyTorch's time is the better of eager and a CUDA graph.

    PyTorch runs its `_ex` functions, which like ours do not wait to learn whether they have failed.
    """
    mine = [from_torch(operand.contiguous()) for operand in operands]

    def reference() -> torch.Tensor:
        return theirs(*operands)[0]

    check(ours(*mine), reference(), 1e-5)
    best = min(time_torch(reference), time_torch(graphed(reference)))
    return Result(time_ours(lambda: ours(*mine).realize()), best)


def small_systems() -> Result:
    """Shuffled rows of a well-conditioned matrix, so that the pivots have to be searched for."""
    a = torch.randn(10_000, 16, 16, device="cuda") + 12 * torch.eye(16, device="cuda")
    a, b = a[:, torch.randperm(16)].contiguous(), torch.randn(10_000, 16, 1, device="cuda")
    return _compare(lm.linalg.solve, torch.linalg.solve_ex, a, b)


def cholesky() -> Result:
    x = torch.randn(4096, 4096, device="cuda")
    a = x @ x.T / 4096 + torch.eye(4096, device="cuda")
    return _compare(lm.linalg.cholesky, torch.linalg.cholesky_ex, a)
