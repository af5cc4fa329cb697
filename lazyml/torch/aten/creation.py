"""New tensors."""

from __future__ import annotations

from typing import Any

from lazyml.tensor.tensor import Tensor
from lazyml.torch.table import lowers


@lowers("fill_.Scalar fill_.Tensor zero_", meta=False)
def fill_(x: Tensor, value: Any = 0) -> None:
    x[...] = value
