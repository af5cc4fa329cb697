"""Products of matrices and vectors."""

from __future__ import annotations

from lazyml.tensor.tensor import Tensor
from lazyml.torch.table import lowers


@lowers("mm bmm")
def mm(a: Tensor, b: Tensor) -> Tensor:
    return a @ b
