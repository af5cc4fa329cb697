"""Turns a Fourier transform into passes that each fit a workgroup.

Halves of spectra, padding and Bluestein's factors are ordinary nodes, which fuse into the loads.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from lazyml.ir import build, dtypes
from lazyml.ir.capabilities import Capabilities
from lazyml.ir.dtypes import DType
from lazyml.ir.fourier import (
    Fourier,
    FourierPass,
    has_radices,
    numbers_in_workgroup,
    radices,
    resized,
)
from lazyml.ir.node import Addressing, Node, Op
from lazyml.ir.sizes import ceil_div, power_of_two_above

#: The bytes of neighbouring lines that a workgroup must take, where a line is not contiguous.
_RUN_BYTES = 64


def in_passes(result: Node, capabilities: Capabilities) -> Node:
    """Rewrite the result of a `Fourier` routine."""
    if not capabilities.is_gpu:
        return result
    how: Fourier = result.inputs[0].arg
    (x,) = result.inputs[0].inputs
    axis, length = len(x.shape) + how.axis, how.length
    if how.form == "from_real":
        x = build.pad(x, len(x.shape) - 1, 0, 1)
    elif how.form == "to_real":
        x = _whole_spectrum(x, axis, length)
    wanted = _Wanted(axis, how.inverse, length**-how.power, result.shape[axis], result.shape[-1])
    method = _passes if has_radices(length, capabilities, x.dtype) else _bluestein
    return method(x, wanted, capabilities)


@dataclass(frozen=True)
class _Wanted:
    """A transform of complex numbers. The fields are those of `FourierPass`."""

    axis: int
    inverse: bool
    scale: float
    kept: int
    parts: int


def _passes(x: Node, wanted: _Wanted, capabilities: Capabilities) -> Node:
    length, axis = x.shape[wanted.axis], wanted.axis - len(x.shape)
    most = numbers_in_workgroup(capabilities, x.dtype)
    lines = _RUN_BYTES // (2 * x.dtype.itemsize)
    neighbours = math.prod(x.shape[wanted.axis + 1 : -1])
    fits = length * min(neighbours, lines) <= most
    *early, last = (length,) if fits else radices(length, most // lines)
    done = 1
    for radix in early:
        (x,) = FourierPass(axis, radix, done, wanted.inverse, 1.0, length, 2)(x)
        done *= radix
    final = FourierPass(axis, last, done, wanted.inverse, wanted.scale, wanted.kept, wanted.parts)
    return final(x)[0]


def _whole_spectrum(half: Node, axis: int, length: int) -> Node:
    """The first half of the spectrum of real numbers, followed by its conjugate backwards."""
    shape = resized(half.shape, axis, length, 2)
    place, part = _places(length, len(shape) - axis), _places(2, 1)
    mirrored = build.apply("subtract", length, place)
    nearer = build.broadcast(build.apply("minimum", place, mirrored), shape)
    others = Addressing(tuple(None if at == axis else at for at in range(len(shape))))
    x = Node(Op.GATHER, (half, nearer), shape, half.dtype, others)
    # The first and the middle are their own conjugates, so their imaginary parts are ignored.
    early = build.apply("less", 0, place), build.apply("less", place, mirrored)
    kept = build.apply(
        "bitwise_or", build.apply("bitwise_and", *early), build.apply("equal", part, 0)
    )
    late = build.apply("where", build.apply("less", mirrored, place), build.apply("negative", x), 0)
    return build.apply("where", kept, x, late)


def _bluestein(x: Node, wanted: _Wanted, capabilities: Capabilities) -> Node:
    """As `2jk = j² + k² - (k - j)²`, a transform is a convolution, which may have any padding."""
    axis, length = wanted.axis, x.shape[wanted.axis]
    least = 2 * length - 2
    padded = min(odd * power_of_two_above(ceil_div(least, odd)) for odd in (1, 3, 5, 7))
    chirp = _chirp(length, len(x.shape) - axis, wanted.inverse, x.dtype)

    ahead = build.pad(chirp, 0, 0, padded - length)
    behind = build.narrow(chirp, 0, 1, min(length - 1, padded - length), step=-1)
    around = build.apply("add", ahead, build.pad(behind, 0, padded - behind.shape[0], 0))
    # It is symmetric, so the spectrum of its conjugate is the conjugate of its spectrum.
    response = _passes(around, _Wanted(0, False, wanted.scale / padded, padded, 2), capabilities)

    forward = _Wanted(axis, False, 1.0, padded, 2)
    x = _passes(build.pad(_times(x, chirp), axis, 0, padded - length), forward, capabilities)
    back = replace(forward, inverse=True, kept=wanted.kept)
    x = _passes(_times(x, response, conjugate=True), back, capabilities)
    x = _times(x, build.narrow(chirp, 0, 0, wanted.kept))
    return build.narrow(x, len(x.shape) - 1, 0, wanted.parts)


def _chirp(length: int, rank: int, inverse: bool, dtype: DType) -> Node:
    """`exp(∓πi k² / length)`. Whole half turns are taken out in integers, where that is exact."""
    place = build.cast(_places(length, rank), dtypes.uint64)
    square = build.apply("add", build.apply("multiply", place, place), length // 2)
    turns = build.cast(build.apply("floor_divide", square, length), dtypes.int32)
    rest = build.cast(build.apply("remainder", square, length), dtypes.int32)
    rest = build.cast(build.apply("subtract", rest, length // 2), dtype)
    angle = build.apply("multiply", rest, (math.pi if inverse else -math.pi) / length)
    root = build.concat([build.apply(name, angle) for name in ("cos", "sin")], rank - 1)
    is_even = build.apply("equal", build.apply("bitwise_and", turns, 1), 0)
    return build.boundary(build.apply("where", is_even, root, build.apply("negative", root)))


def _places(length: int, rank: int) -> Node:
    return build.iota((length,) + (1,) * (rank - 1), 0)


def _times(x: Node, y: Node, conjugate: bool = False) -> Node:
    """The complex product of `x` with `y`, or with its conjugate."""
    a, b, c, d = (build.narrow(z, len(z.shape) - 1, part, 1) for z in (x, y) for part in (0, 1))
    ac, bd, bc, ad = (build.apply("multiply", *pair) for pair in ((a, c), (b, d), (b, c), (a, d)))
    real, imaginary = ("add", "subtract") if conjugate else ("subtract", "add")
    return build.concat(
        [build.apply(real, ac, bd), build.apply(imaginary, bc, ad)], len(x.shape) - 1
    )
