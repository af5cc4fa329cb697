"""How a workload is checked and timed."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import lazyml as lm

#: A GPU idles at a low clock, and short kernels measure over twice too slow until it has risen.
_WARM_UP_SECONDS = 0.25
_REPEATS = 7


@dataclass
class Result:
    ours: float
    reference: float
    note: str = ""

    @property
    def ratio(self) -> float:
        return self.reference / self.ours


def seconds(run: Callable[[], Any], wait: Callable[[], None], calls: int, warm_up: float) -> float:
    """The median time of one call, with `calls` of them to each synchronisation."""

    def batch() -> float:
        start = time.perf_counter()
        for _ in range(calls):
            run()
        wait()
        return (time.perf_counter() - start) / calls

    batch()  # compiles
    until = time.perf_counter() + warm_up
    while time.perf_counter() < until:
        batch()
    return statistics.median(batch() for _ in range(_REPEATS))


def time_ours(run: Callable[[], Any], calls: int = 20, warm_up: float = _WARM_UP_SECONDS) -> float:
    return seconds(run, lm.synchronize, calls, warm_up)


def time_torch(run: Callable[[], Any], calls: int = 20, warm_up: float = _WARM_UP_SECONDS) -> float:
    return seconds(run, torch.cuda.synchronize, calls, warm_up)


def check(ours: lm.Tensor, theirs: torch.Tensor, tolerance: float) -> None:
    """Compare by the norm of the difference, over the norm of PyTorch's result."""
    got = torch.from_numpy(ours.astype(lm.float32).numpy()).cuda()
    expected = theirs.detach().float()
    error = float((got - expected).norm() / expected.norm())
    if not error <= tolerance:
        raise AssertionError(f"the result differs from PyTorch's by {error:.1e}")


def random_pair(*shape: int, dtype: str = "float32") -> tuple[lm.Tensor, torch.Tensor]:
    """The same normal values in both libraries."""
    theirs = torch.randn(shape, device="cuda").to(getattr(torch, dtype))
    return from_torch(theirs), theirs


def from_torch(tensor: torch.Tensor) -> lm.Tensor:
    tensor = tensor.detach()
    if tensor.dtype is torch.bfloat16:
        return lm.asarray(tensor.float().cpu().numpy(), lm.bfloat16)
    return lm.asarray(np.asarray(tensor.cpu()))


def compare(
    ours: Callable[..., lm.Tensor],
    theirs: Callable[..., torch.Tensor],
    *pairs: tuple[lm.Tensor, torch.Tensor],
    tolerance: float = 1e-5,
    warm_up: float = _WARM_UP_SECONDS,
) -> Result:
    """Check and time one expression, which is built anew at every call on both sides."""
    mine, other = zip(*pairs, strict=True)
    check(ours(*mine), theirs(*other), tolerance)
    return Result(
        time_ours(lambda: ours(*mine).realize(), warm_up=warm_up),
        time_torch(lambda: theirs(*other), warm_up=warm_up),
    )


def graphed(run: Callable[[], Any]) -> Callable[[], None]:
    """A PyTorch function as a CUDA graph."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            run()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph.replay


def copy_weights(ours: lm.nn.Module, theirs: torch.nn.Module) -> None:
    ours.load_state_dict({name: from_torch(value) for name, value in theirs.state_dict().items()})
