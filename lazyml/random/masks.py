"""Dropout's masks, which cost one multiplication for each element.

Each row and each column of a mask draws an odd 32-bit *factor*. An element is kept if the product
of its two factors, modulo 2**32, is above a threshold. The odd numbers are a group under that
product, so the elements of a row are exactly independent, and so are those of a column, and any
three. The corners of a rectangle are related, but not in a way that their leading bits show.
"""

from __future__ import annotations

import math

from lazyml.ir.views import Shape
from lazyml.random.streams import Stream
from lazyml.tensor.tensor import Tensor

#: A smaller mask is drawn sooner than a kernel for its factors is launched.
_LEAST_FACTORED = 1 << 18
#: The elements that a factor must serve on average, to be worth storing.
_LEAST_SERVED = 8


def threshold(p: float) -> int:
    """What a uniform uint32 is at most with probability `p`."""
    return min(round(p * 2**32), 2**32 - 1)


def gain(p: float) -> float:
    """What the elements that are kept are multiplied by, so that the mean stays."""
    return 1 / (1 - p) if p < 1 else 0.0


def factors(stream: Stream, shape: Shape) -> Tensor:
    """For masks of shape (..., rows, columns): the factors of the rows, then of the columns."""
    return stream.bits((*shape[:-2], shape[-2] + shape[-1])) | 1


def factored(stream: Stream, shape: Shape, p: float) -> Tensor:
    """The masks that `factors` would stand for, with True for the elements that are kept."""
    drawn, rows = factors(stream, shape), shape[-2]
    return drawn[..., :rows, None] * drawn[..., None, rows:] > threshold(p)


def kept(stream: Stream, shape: Shape, p: float) -> Tensor:
    """A mask that is False with probability `p`. It takes one draw from the stream."""
    size = math.prod(shape)
    if size >= _LEAST_FACTORED:
        matrices = ((math.prod(shape[:at]), math.prod(shape[at:])) for at in range(len(shape)))
        matrix = min(matrices, key=sum)
        if _LEAST_SERVED * sum(matrix) <= size:
            return factored(stream, matrix, p).reshape(shape)
    return stream.bits(shape) >= threshold(p)
