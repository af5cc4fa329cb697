"""`--arrays`: everyday array work outside deep learning."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import lazyml as lm
from tools.benchmarks.clock import Result, time_ours
from tools.benchmarks.timing import from_torch, graphed, random_pair, time_torch


def at_best(
    ours: Callable[..., tuple[lm.Tensor, ...]],
    theirs: Callable[..., tuple[torch.Tensor, ...]],
    *pairs: tuple[lm.Tensor, torch.Tensor],
    tolerance: float = 0,
    replays: bool = True,
) -> Result:
    """Check and time both. If the work `replays`, each side is timed plain and recorded."""
    mine, other = zip(*pairs, strict=True)
    for got, wanted in zip(ours(*mine), theirs(*other), strict=True):
        expected = wanted.cpu().numpy()
        error = np.linalg.norm(got.numpy() - expected) / np.linalg.norm(expected)
        if not error <= tolerance:
            raise AssertionError(f"the result differs from PyTorch's by {error:.1e}")

    def run_theirs() -> object:
        return theirs(*other)

    def timed(function: Callable[..., tuple[lm.Tensor, ...]]) -> float:
        return time_ours(lambda: lm.realize(*function(*mine)))

    result = Result(timed(ours), time_torch(run_theirs))
    if replays:
        result.note = f"plain: {result.milliseconds.replace(' |', ',')}"
        result.ours = min(result.ours, timed(lm.capture(ours)))
        result.reference = min(result.reference, time_torch(graphed(run_theirs)))
    return result


def _integers(count: int, high: int) -> tuple[lm.Tensor, torch.Tensor]:
    theirs = torch.randint(high, (count,), device="cuda")
    return from_torch(theirs), theirs


def sort(*shape: int) -> Result:
    pair = random_pair(*shape or (1 << 24,))
    return at_best(lambda x: (lm.sort(x), lm.argsort(x)), lambda x: x.sort(stable=True), pair)


def top(rows: int = 64, length: int = 128_256, count: int = 50) -> Result:
    distinct = torch.rand(rows, length, device="cuda").argsort().float()  # PyTorch's ties vary
    pair = from_torch(distinct), distinct
    return at_best(lambda x: tuple(lm.topk(x, count)), lambda x: x.topk(count), pair)


def cumsum(*shape: int) -> Result:
    pair = random_pair(*shape or (1 << 26,))
    return at_best(lambda x: (x.cumsum(-1),), lambda x: (x.cumsum(-1),), pair, tolerance=1e-5)


def mask(*shape: int) -> Result:
    pair = random_pair(*shape or (1 << 24,))
    return at_best(lambda x: (x[x > 0],), lambda x: (x[x > 0],), pair, replays=False)


def unique(count: int = 1 << 22, values: int = 50_000) -> Result:
    pair = _integers(count, values)
    return at_best(lambda x: (lm.unique(x),), lambda x: (x.unique(),), pair, replays=False)


def bincount(count: int = 1 << 24, bins: int = 4096) -> Result:
    pair = _integers(count, bins)
    return at_best(lambda x: (lm.bincount(x),), lambda x: (x.bincount(),), pair, replays=False)


def stencil(*shape: int) -> Result:
    def relax(start: Any) -> tuple[Any]:
        u = start.clone()
        for _ in range(10):
            around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
            u[1:-1, 1:-1] = 0.2 * (u[1:-1, 1:-1] + around)
        return (u,)

    return at_best(relax, relax, random_pair(*shape or (4096, 4096)), tolerance=1e-5)


def matmul(side: int = 4096) -> Result:
    pairs = [random_pair(side, side, dtype="float64") for _ in range(2)]
    return at_best(lambda a, b: (a @ b,), lambda a, b: (a @ b,), *pairs, tolerance=1e-13)
