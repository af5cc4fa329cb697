"""What the entries of backward operators share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from lazyml.autograd.transforms import vjp
from lazyml.ops.conversion import cast
from lazyml.tensor.tensor import Tensor


def pulled_back(
    function: Callable[..., Tensor], gradient: Tensor, *operands: Tensor
) -> list[Tensor]:
    """The gradient of each operand. Forward work that none of them reads is never run."""
    output, pull_back = vjp(function, *operands)
    return [x.detach() for x in pull_back(cast(gradient, output.dtype))]


def wanted(gradients: Iterable[Tensor | None], mask: Sequence[bool]) -> tuple[Tensor | None, ...]:
    """Those that an `output_mask` asks for, and None for the others."""
    return tuple(x if needed else None for x, needed in zip(gradients, mask, strict=True))
