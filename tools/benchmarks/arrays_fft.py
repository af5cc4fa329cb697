"""Fourier transforms, beside cuFFT."""

from __future__ import annotations

import torch

import lazyml as lm
from tools.benchmarks.timing import Result, check, from_torch, graphed, time_ours, time_torch


def transform(name: str, *shape: int, dtype: str = "complex64", **options: int) -> Result:
    """Ours is built anew at every call. PyTorch's time is the better of eager and a CUDA graph."""
    other = torch.randn(shape, device="cuda", dtype=getattr(torch, dtype))
    mine = from_torch(other)

    def ours() -> lm.Tensor:
        return getattr(lm.fft, name)(mine, **options).realize()

    def theirs() -> torch.Tensor:
        return getattr(torch.fft, name)(other, **options)

    got, expected = ours(), theirs()
    check(lm.real(got), expected.real, 1e-6)
    if expected.is_complex():
        check(lm.imag(got), expected.imag, 1e-6)
    return Result(time_ours(ours), min(time_torch(theirs), time_torch(graphed(theirs))))


def rows() -> Result:
    return transform("fft", 4096, 4096)


def plane() -> Result:
    return transform("fft2", 4096, 4096)
