"""The entries of a matrix in kernel IR, real or complex: their arithmetic, and arrays of them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable

from lazyml.codegen.kernel_ir.builder import Builder, Operand, Value
from lazyml.codegen.kernel_ir.types import Memory
from lazyml.codegen.math.arithmetic import divide, hypot
from lazyml.codegen.math.floats import absolute, fma, like, select


class Entry:
    """A number as its parts: the real one, then the imaginary one if the matrix is complex."""

    def __init__(self, parts: Iterable[Value]) -> None:
        self.parts = tuple(parts)
        self.real = self.parts[0]

    def map(self, function: Callable[[Value], Value]) -> Entry:
        return Entry(map(function, self.parts))

    def like(self, real: Value | float) -> Entry:
        """A real number with as many parts as this one."""
        first = real if isinstance(real, Value) else like(self.real, real)
        return Entry([first, like(first, 0)][: len(self.parts)])

    def where(self, condition: Value, otherwise: Entry | Value | float = 0) -> Entry:
        other = otherwise if isinstance(otherwise, Entry) else self.like(otherwise)
        return Entry(map(functools.partial(select, condition), self.parts, other.parts))

    def conjugate(self) -> Entry:
        return Entry([self.real, *map(operator.neg, self.parts[1:])])

    def __neg__(self) -> Entry:
        return self.map(operator.neg)

    def __add__(self, other: Entry) -> Entry:
        return Entry(map(operator.add, self.parts, other.parts))

    def __mul__(self, other: Entry | Value) -> Entry:
        if isinstance(other, Value) or len(self.parts) == 1:
            factor = other if isinstance(other, Value) else other.real
            return self.map(lambda part: part * factor)
        (a, b), (c, d) = self.parts, other.parts
        return Entry([a * c - b * d, a * d + b * c])

    def __truediv__(self, other: Entry | Value) -> Entry:
        """A number over itself is exactly 1, so that equal rows cancel."""
        if isinstance(other, Value) or len(self.parts) == 1:
            divisor = other if isinstance(other, Value) else other.real
            return self.map(lambda part: divide(part, divisor))
        top, bottom = self / other.largest_part(), other / other.largest_part()
        return top * bottom.conjugate() / bottom.square()

    def plus_product(self, left: Entry, right: Entry) -> Entry:
        if len(self.parts) == 1:
            return Entry([fma(left.real, right.real, self.real)])
        (a, b), (c, d), (real, imaginary) = left.parts, right.parts, self.parts
        return Entry([fma(-b, d, fma(a, c, real)), fma(b, c, fma(a, d, imaginary))])

    def square(self) -> Value:
        """The square of its magnitude."""
        return functools.reduce(operator.add, (part * part for part in self.parts))

    def magnitude(self) -> Value:
        return hypot(*self.parts) if len(self.parts) == 2 else absolute(self.real)

    def rough_magnitude(self) -> Value:
        """The sum of its parts' magnitudes, by which LAPACK compares pivots."""
        return functools.reduce(operator.add, map(absolute, self.parts))

    def largest_part(self) -> Value:
        return functools.reduce(self.real.builder.max, map(absolute, self.parts))


class Entries:
    """An array of entries, whose parts lie side by side."""

    def __init__(self, builder: Builder, memory: Memory, parts: int, start: Operand = 0) -> None:
        self.builder, self.memory, self.parts, self.start = builder, memory, parts, start

    def after(self, count: Operand) -> Entries:
        """The rest of the array, after `count` entries."""
        return Entries(self.builder, self.memory, self.parts, self._place(count))

    def _place(self, at: Operand) -> Value:
        return self.builder.coerce(at) * self.parts + self.start

    def __getitem__(self, at: Operand) -> Entry:
        return Entry(self.builder.load(self.memory, self._place(at) + n) for n in range(self.parts))

    def __setitem__(self, at: Operand, entry: Entry) -> None:
        for number, part in enumerate(entry.parts):
            self.builder.store(self.memory, self._place(at) + number, part)
