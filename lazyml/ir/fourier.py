"""Fourier transforms in the graph, and the sizes on which planning and lowering agree.

Their operands are real. The last axis holds a number's real and imaginary parts, or only the first.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Literal

from lazyml.ir.capabilities import Capabilities
from lazyml.ir.dtypes import DType
from lazyml.ir.node import Node
from lazyml.ir.routine import Routine
from lazyml.ir.views import Shape

#: The spectrum of real numbers is its own conjugate, backwards. So only its first half is kept.
Form = Literal["complex", "from_real", "to_real"]

_PRIMES = (2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31)
_MOST_THREADS = 512


def resized(shape: Shape, axis: int, length: int, parts: int) -> Shape:
    """`shape` with other extents along `axis` and the last axis."""
    return (*shape[:axis], length, *shape[axis + 1 : -1], parts)


@dataclass(frozen=True)
class Fourier(Routine):
    """A whole transform, of any length. For a GPU, planning turns it into passes."""

    name = "fourier"

    #: Counted from the end, so at most -2.
    axis: int
    length: int
    #: Whether the exponent is positive.
    inverse: bool
    #: The result is divided by this power of the length: 0, 0.5 or 1.
    power: float
    form: Form

    def results(self, *operands: Node) -> list[tuple[Shape, DType]]:
        (x,) = operands
        kept = self.length // 2 + 1 if self.form == "from_real" else self.length
        return [(resized(x.shape, self.axis, kept, 1 if self.form == "to_real" else 2), x.dtype)]

    def flops(self, *operands: Node) -> int:
        return round(2.5 * operands[0].size * math.log2(self.length))


@dataclass(frozen=True)
class FourierPass(Routine):
    """A pass of Stockham's algorithm, which merges each `radix` transforms of length `done`.

    With `step = length / radix`, line `j` is `x[j + i * step]` for all `i`. It is multiplied by the
    powers of the root of unity `j % done` of `done * radix`, and transformed. Its result `i` goes
    to `j // done * done * radix + j % done + i * done`. After the last pass, all is in order.
    """

    name = "fourier_pass"

    axis: int
    radix: int
    done: int
    inverse: bool
    scale: float
    #: The first so many results are written, and so many parts of each.
    kept: int
    parts: int

    def results(self, *operands: Node) -> list[tuple[Shape, DType]]:
        (x,) = operands
        return [(resized(x.shape, self.axis, self.kept, self.parts), x.dtype)]

    def flops(self, *operands: Node) -> int:
        return round(2.5 * operands[0].size * math.log2(self.radix))


def registers_for(numbers: int, dtype: DType) -> int:
    """An estimate for a thread that transforms so many complex numbers."""
    return numbers * dtype.itemsize + 28


def numbers_in_thread(capabilities: Capabilities, dtype: DType) -> int:
    """The complex numbers that a thread should hold. Fewer compile faster on a software driver."""
    choices = (8, 4) if capabilities.emulated else (16, 8, 4)
    return next((n for n in choices if capabilities.holds(registers_for(n, dtype), 64)), 2)


def most_threads(capabilities: Capabilities, dtype: DType, numbers: int) -> int:
    """The largest workgroup in which each thread can hold so many numbers."""
    threads = min(capabilities.max_workgroup_size, _MOST_THREADS)
    while threads > 64 and not capabilities.holds(registers_for(numbers, dtype), threads):
        threads //= 2
    return threads


def numbers_in_workgroup(capabilities: Capabilities, dtype: DType) -> int:
    """The most that a workgroup transforms. It shares one part at a time, with some padding."""
    numbers = numbers_in_thread(capabilities, dtype)
    shared = capabilities.max_shared_bytes // dtype.itemsize * 4 // 5 - 1
    return min(shared, numbers * most_threads(capabilities, dtype, numbers))


def has_radices(length: int, capabilities: Capabilities, dtype: DType) -> bool:
    """Whether each prime factor of `length` is short enough for a thread to transform."""
    most = 2 * max(numbers_in_thread(capabilities, dtype), 4)
    return pow(math.prod(p for p in _PRIMES if p < most), length.bit_length(), length) == 0


@functools.lru_cache(maxsize=4096)
def radices(length: int, most: int) -> tuple[int, ...]:
    """The fewest and most even factors of `length`, largest first. Only primes exceed `most`."""
    if length <= most or length in _PRIMES:
        return (length,)
    firsts = [n for n in range(2, most + 1) if length % n == 0]
    firsts = firsts or [p for p in _PRIMES if length % p == 0]
    ways = (tuple(sorted((n, *radices(length // n, most)), reverse=True)) for n in firsts)
    return min(ways, key=lambda way: (len(way), sum(way)))
