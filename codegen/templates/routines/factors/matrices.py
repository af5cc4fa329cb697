"""How a routine's threads read their matrices, and write their results."""

from __future__ import annotations

import math

from lazyml.codegen import storage
from lazyml.codegen.evaluate import Evaluator
from lazyml.codegen.kernel_builder import KernelBuilder
from lazyml.codegen.kernel_ir.builder import Operand, Value
from lazyml.codegen.templates.routines.factors.entries import Entries, Entry
from lazyml.codegen.templates.vectors import vector_width
from lazyml.ir.index import ZERO, Index, unravel
from lazyml.ir.node import Node
from lazyml.ir.sizes import ceil_div

#: The threads of a workgroup that is shared by several small matrices.
WORKGROUP = 128


class Matrices:
    """The operands and results of a ROUTINE node. Each team of threads works on one matrix."""

    def __init__(self, builder: KernelBuilder, node: Node) -> None:
        self.builder, self.node, self.dtype = builder, node, node.inputs[0].dtype
        self.batch, self.rows, self.columns = node.arg.sizes(node.inputs[0])
        self.parts = 1 + node.arg.is_complex
        self.zero = Entry([builder.literal(0, self.dtype)] * self.parts)
        #: The results that the kernel keeps, by number.
        self.kept = {result.arg: result for result in builder.kernel.outputs}
        self._evaluator = Evaluator(builder)

    def launch(self, size: int, teams: int, pieces: int = 1) -> Value:
        """Start workgroups of `teams` teams of `size` threads, with `pieces` teams to a matrix.

        Returns the number of this thread's piece. Spare teams repeat the last piece and write
        nothing, since they must reach the barriers.
        """
        builder, count = self.builder, math.prod(self.batch)
        first = builder.launch(ceil_div(count * pieces, teams), size * teams) * teams
        self.team = (builder.thread // size).named("team") if teams > 1 else builder.coerce(0)
        self.member = (builder.thread % size).named("member")
        self._writes = builder.below(first + self.team, count * pieces, teams)
        number = builder.index(builder.clamp("task", first + self.team, count * pieces, teams))
        self._matrix = number // builder.size(pieces)
        self._batch_at = unravel(builder.bind("matrix", self._matrix, count), self.batch)
        return number % builder.size(pieces)

    def local(self, name: str, length: int) -> Entries:
        memory = self.builder.local(name, self.dtype, length * self.parts)
        return Entries(self.builder, memory, self.parts)

    def shared(self, name: str, length: int, lanes: int = 1) -> Entries:
        memory = self.builder.shared(name, self.dtype, length * self.parts, lanes)
        return Entries(self.builder, memory, self.parts)

    def _at(self, row: Index, column: Index, part: Index) -> tuple[Index, ...]:
        return (*self._batch_at, row, column, *[part][: self.parts - 1])

    def entry(self, operand: int, row: Value, column: Value) -> Entry:
        source = self.node.inputs[operand]
        _, rows, columns = self.node.arg.sizes(source)
        at = self.builder.bind("row", row, rows), self.builder.bind("column", column, columns)
        return Entry(
            self._evaluator.value(source, self._at(*at, ZERO + part)) for part in range(self.parts)
        )

    def load_row(self, row: Value, into: Entries) -> None:
        """Copy a row of the first operand, or its last row if there is no such row."""
        builder, evaluator, source = self.builder, self._evaluator, self.node.inputs[0]
        line = builder.bind("row", builder.min(row, builder.size(self.rows - 1)), self.rows)
        length = self.columns * self.parts
        width = vector_width([source], length)
        with builder.loop(length // width, "vector", unroll=True) as vector:
            first = builder.bind("vector", vector, length // width) * width
            with evaluator.lanes(width) as lane:
                at = self._at(line, (first + lane) // self.parts, (first + lane) % self.parts)
                place = vector * width + evaluator.lane + into.start
                builder.store(into.memory, place, evaluator.value(source, at))

    def _start(self, result: Node) -> Value:
        return self._matrix * self.builder.size(math.prod(result.shape[len(self.batch) :]))

    def store(self, number: int, at: Operand, value: Entry | Value) -> None:
        """Write to a result, at a row-major position among this matrix's entries."""
        if (result := self.kept.get(number)) is not None:
            parts = value.parts if isinstance(value, Entry) else [value]
            with self.builder.when(self._writes):
                first = self._start(result) + self.builder.coerce(at) * len(parts)
                for offset, part in enumerate(parts):
                    self.builder.store(self.builder.outputs[result], first + offset, part)

    def store_row(self, number: int, row: Value, source: Entries) -> None:
        """Write a row of a result that has the shape of the first operand."""
        if (result := self.kept.get(number)) is None:
            return
        builder, length = self.builder, self.columns * self.parts
        width = vector_width([result], length)
        first = (self._start(result) + row * length) // width
        with builder.when(self._writes), builder.loop(length // width, unroll=True) as vector:
            start = vector * width + source.start
            values = [builder.load(source.memory, start + lane) for lane in range(width)]
            storage.store_lanes(builder.outputs[result], self.dtype, first + vector, values)
