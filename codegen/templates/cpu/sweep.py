"""The loops over a range of positions: in pieces, line by line, and a vector at a time."""

from __future__ import annotations

from collections.abc import Iterator

from lazyml.codegen.kernel_builder import KernelBuilder
from lazyml.codegen.kernel_ir.builder import Value
from lazyml.ir.index import Index
from lazyml.ir.sizes import ceil_div

#: The additions of vectors that are worth a workgroup: some microseconds of a core.
WORKGROUP_COST = 1 << 13
#: Below this many elements, a second copy of a loop's body takes longer to compile than it saves.
_LARGE = 1 << 15


def evenly(count: int, most: int) -> int:
    """The size of the fewest equal parts, of at most `most`, that cover `count`."""
    return ceil_div(count, ceil_div(count, max(most, 1)))


def share(builder: KernelBuilder, first: Value, most: int, count: int) -> Value:
    """How many of `count` things a part has that starts at `first`, a multiple of `most`."""
    if not builder.generic and (count % most == 0 or count < most):
        return builder.size(min(most, count))
    return builder.min(builder.size(count) - first, builder.size(most))


def columns(
    builder: KernelBuilder, length: int, lanes: int, first: Value, most: int
) -> Iterator[Index]:
    """The columns of a line, in up to `most` vectors from vector number `first` on.

    The caller's loop body is generated for each thing that this yields: for the whole vectors, and
    for a last one in which only some lanes run.
    """
    whole, rest = divmod(length, lanes)
    is_small = max(node.size for node in (*builder.kernel.inputs, *builder.kernel.outputs)) < _LARGE
    if builder.generic or (rest and is_small):
        count = share(builder, first, most, ceil_div(length, lanes))
        with builder.loop(count, "vector") as vector:
            column = (first + vector) * lanes + builder.thread
            with builder.when(column < builder.size(length)):
                yield builder.bind("column", column, length)
        return
    is_cut = most < ceil_div(length, lanes)
    if whole:
        count = (
            builder.min(whole - first, most)
            if is_cut and rest
            else share(builder, first, most, whole)
        )
        with builder.loop(count, "vector", transparent=True) as vector:
            start = builder.bind("vector", first + vector, whole) * lanes
            yield start + builder.bind("lane", builder.thread, lanes)
    if rest:
        with builder.when(first + most > whole if is_cut else None):
            with builder.when(builder.thread < rest):
                yield builder.bind("lane", builder.thread, rest) + whole * lanes


class Sweep:
    """`extent` positions that form lines of `length`, cut into pieces of about `size` vectors.

    A piece has at least `height` lines. With 1, it is a range of consecutive positions.
    """

    def __init__(
        self,
        builder: KernelBuilder,
        extent: int,
        length: int,
        lanes: int,
        size: int,
        height: int = 1,
    ) -> None:
        self.builder, self.length, self.lanes = builder, length, lanes
        self.lines, vectors = extent // length, ceil_div(length, lanes)
        #: A piece's vectors in each line, and its lines.
        self.width = evenly(vectors, size // min(height, self.lines))
        self.height = evenly(self.lines, size // vectors if self.width == vectors else height)
        self._across = ceil_div(vectors, self.width)
        self.pieces = ceil_div(self.lines, self.height) * self._across

    def _corner(self, piece: Value) -> tuple[Value, Value]:
        """A piece's first line, and its first vector in each."""
        size, across = self.builder.size, self.builder.size(self._across)
        if self.lines == 1:
            return self.builder.coerce(0), piece * size(self.width)
        return piece // across * size(self.height), piece % across * size(self.width)

    def positions(self, piece: Value) -> Iterator[Index]:
        """Loop over a piece. `columns` explains what is yielded."""
        builder, (top, left) = self.builder, self._corner(piece)
        count = 1 if self.lines == 1 else share(builder, top, self.height, self.lines)
        with builder.loop(count, "line") as line:
            start = builder.bind("line", top + line, self.lines) * self.length
            for column in columns(builder, self.length, self.lanes, left, self.width):
                yield start + column

    @property
    def longest(self) -> int:
        """The most positions in a piece."""
        return self.height * min(self.width * self.lanes, self.length)

    def range(self, piece: Value) -> tuple[Value, Value]:
        """The first of a piece's consecutive positions, and how many there are."""
        builder, (top, left) = self.builder, self._corner(piece)
        first, length = left * self.lanes, builder.size(self.length)
        count = share(builder, first, self.width * self.lanes, self.length)
        return top * length + first, count * share(builder, top, self.height, self.lines)
