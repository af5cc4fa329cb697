"""Fourier transforms, beside cuFFT."""

from __future__ import annotations

import torch

import lazyml as lm
from tools.benchmarks.arrays import at_best
from tools.benchmarks.timing import Result, from_torch


def transform(name: str, *shape: int, dtype: str = "complex64") -> Result:
    ours, theirs = getattr(lm.fft, name), getattr(torch.fft, name)
    given = torch.randn(shape, device="cuda", dtype=getattr(torch, dtype))
    pair = from_torch(given), given
    return at_best(lambda x: (ours(x),), lambda x: (theirs(x),), pair, tolerance=1e-6)


def rows() -> Result:
    return transform("fft", 4096, 4096)


def plane() -> Result:
    return transform("fft2", 4096, 4096)
