"""Random numbers."""

from __future__ import annotations

from typing import Any

from lazyml.tensor.tensor import Tensor
from lazyml.torch.table import lowers


@lowers("uniform_", meta=False)
def uniform_(x: Tensor, low: float, high: float, *, generator: Any) -> None:
    x[...] = generator.uniform(low, high, x.shape, dtype=x.dtype)
