"""The Fourier transform of real tensors whose last axis holds each number's parts."""

from __future__ import annotations

from lazyml.ir.fourier import Fourier, resized
from lazyml.ir.node import Op
from lazyml.ops.movement import pad_constant
from lazyml.tensor.building import apply
from lazyml.tensor.tensor import Tensor


def fourier(x: Tensor, how: Fourier) -> Tensor:
    """The axis is first cut or padded with zeros to the length that `how` takes."""
    taken = how.length // 2 + 1 if how.form == "to_real" else how.length
    x = _fitted(x, resized(x.shape, how.axis, taken, x.shape[-1]))
    ((shape, dtype),) = how.results(x._node)
    if not x.size:
        return _fitted(x, shape)
    return apply(Op.RESULT, (apply(Op.ROUTINE, (x,), shape, dtype, how),), shape, dtype, 0)


def _fitted(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    if any(wanted < extent for wanted, extent in zip(shape, x.shape, strict=True)):
        x = x[tuple(map(slice, shape))]
    padding = [(0, wanted - extent) for wanted, extent in zip(shape, x.shape, strict=True)]
    return x if x.shape == shape else pad_constant(x, padding, 0)
