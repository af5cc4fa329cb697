"""How a workload is checked against PyTorch, and timed beside it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import lazyml as lm
from tools.benchmarks.clock import WARM_UP_SECONDS, Result, seconds, time_ours


def time_torch(run: Callable[[], Any], calls: int = 20, warm_up: float = WARM_UP_SECONDS) -> float:
    return seconds(run, torch.cuda.synchronize, calls, warm_up)


def check(ours: lm.Tensor, theirs: torch.Tensor, tolerance: float) -> None:
    """Compare by the norm of the difference, over the norm of PyTorch's result."""
    got = torch.from_numpy(ours.astype(lm.float32).numpy()).to(theirs.device)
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
    warm_up: float = WARM_UP_SECONDS,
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
