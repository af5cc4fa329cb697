"""Products in which one side has only a few rows or columns.

The time goes into reading the other side, the matrix. So that is read once, where it lies and in
its own order, and half precision or quantised blocks are decoded in registers. A workgroup collects
the sums of some of the matrix's lines in scratch memory, and then runs the epilogue on them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator

from lazyml.codegen import storage
from lazyml.codegen.dequantize import CODES
from lazyml.codegen.kernel_ir.builder import Operand, Value
from lazyml.codegen.kernel_ir.types import Memory, register_dtype
from lazyml.codegen.templates.cpu.lanes import across_lanes, lanes_of, processor_of
from lazyml.codegen.templates.cpu.operands import Operands, prefetch
from lazyml.codegen.templates.cpu.panels import Place
from lazyml.codegen.templates.cpu.pointwise import write
from lazyml.codegen.templates.cpu.sweep import WORKGROUP_COST, Sweep, columns, evenly, share
from lazyml.codegen.templates.matmul.block_lines import BlockLines, has_block_lines
from lazyml.codegen.templates.matmul.product import Factor, Product, multiply_add
from lazyml.ir.index import Index
from lazyml.ir.node import Op
from lazyml.ir.sizes import ceil_div
from lazyml.schedule.vector_products import vector_side

#: The most depth of the vectors that is packed at a time, and the most lines of a workgroup.
_SLAB, _MOST_LINES = 1 << 13, 1 << 12
#: The lines of the matrix that are read side by side. More streams keep more of memory busy.
_STREAMS = 4

#: Loads the element of one of the vectors that meets a code of the present run.
_Codes = Callable[[Operand, Value], Value]


def matrix_vector(product: Product) -> None:
    _MatrixVector(product).build()


class _MatrixVector:
    def __init__(self, product: Product) -> None:
        self.product, self.builder, self.evaluator = product, product.builder, product.evaluator
        builder, side = product.builder, vector_side(product.node)
        assert side is not None
        self.few = Factor.of(product.node, side)
        self.operands = Operands(product, may_pair=False)
        #: A gated layer has two.
        self.matrices = {x: Factor.of(x, 1 - side) for x in product.nodes if x.op is Op.MATMUL}
        matrix = self.matrices[product.node]
        self.lanes, self.dtype = lanes_of(builder, product.dtype), register_dtype(product.dtype)
        self.extent, self.count = matrix.extent, self.few.extent

        # Where the lanes run across lines, wide parts read longer runs of memory.
        parts = processor_of(builder).cores * (8 if matrix.runs_along_depth else 1)
        vectors = ceil_div(self.extent, self.lanes)
        least = WORKGROUP_COST // (product.depth * self.count)
        wanted = max(ceil_div(vectors * product.batches, parts), least)
        self.vectors = evenly(vectors, min(wanted, _MOST_LINES // self.lanes))
        part = product.launch(ceil_div(vectors, self.vectors), self.lanes)
        self.first_vector = part * builder.size(self.vectors)
        self.first = (self.first_vector * self.lanes).named("first_line")

    def _scratch(self, name: str, length: int) -> Place:
        """A row for each of the few vectors. An odd stride spreads them over the cache."""
        stride = length + 5 * self.lanes
        return Place(self.builder.shared(name, self.dtype, self.count * stride), 0, stride)

    def _own_lines(self) -> Iterator[tuple[Index, Value]]:
        """The workgroup's lines, a lane to each, with their places among the sums."""
        for line in columns(self.builder, self.extent, self.lanes, self.first_vector, self.vectors):
            yield line, self.builder.index(line) - self.first

    def _each_vector(self, unroll: bool = False) -> Iterator[tuple[Value, Index]]:
        with self.builder.loop(self.count, "which", unroll=unroll) as which:
            yield which, self.builder.bind("which", which, self.count)

    def build(self) -> None:
        builder, product = self.builder, self.product
        sums = {node: self._scratch("sums", _MOST_LINES) for node in self.matrices}
        for node, matrix in self.matrices.items():
            target = sums[node]
            for which, _ in self._each_vector():
                with builder.loop(builder.size(self.vectors), "vector") as vector:
                    builder.store(
                        target.memory, target.at(which, vector * self.lanes + builder.thread), 0
                    )
            if has_block_lines(product, matrix, CODES):
                self._add_blocks(matrix, target)
            else:
                (self._add_along if matrix.runs_along_depth else self._add_across)(matrix, target)
        for which, vector_at in self._each_vector():
            for line, at in self._own_lines():
                for node, (memory, _, stride) in sums.items():
                    total = storage.normalise(builder.load(memory, which * stride + at), node.dtype)
                    self.evaluator.computed[node] = lambda total=total: total  # type: ignore[misc]
                pair = (vector_at, line) if self.few.is_left else (line, vector_at)
                write(self.evaluator, product.outputs, product.position(*pair))

    def _add_across(self, matrix: Factor, sums: Place) -> None:
        """For a matrix whose lines are neighbours in memory: add a few steps to all the sums."""
        builder, depth = self.builder, self.product.depth
        steps = math.gcd(depth, 2 * _STREAMS if self.count == 1 else _STREAMS)
        with builder.loop(builder.size(depth // steps), "round") as round_:
            first = builder.bind("round", round_, depth // steps) * steps
            for line, at in self._own_lines():
                elements = [
                    self.operands.element(matrix, line, first + step) for step in range(steps)
                ]
                for which, vector_at in self._each_vector(unroll=True):
                    factors = (
                        self.operands.element(self.few, vector_at, first + n) for n in range(steps)
                    )
                    where = sums.at(which, at)
                    # A step by itself goes straight into the sum. Several are added first.
                    before = builder.load(sums.memory, where)
                    total = before if steps == 1 else builder.literal(0, self.dtype)
                    for element, factor in zip(elements, factors, strict=True):
                        total = multiply_add(element, factor, total)
                    builder.store(sums.memory, where, total if steps == 1 else before + total)

    def _groups(self, sums: Place) -> Iterator[tuple[list[Index], Memory]]:
        """Groups of the workgroup's lines, with partial sums that are then added to `sums`."""
        builder, lanes = self.builder, self.lanes
        fitting = processor_of(builder).registers // 2 // self.count
        size = min(_STREAMS, lanes, 1 << fitting.bit_length() - 1)
        own = share(builder, self.first, self.vectors * lanes, self.extent)
        with builder.loop(own.ceil_div(size), "group") as group:
            first = self.first + group * size
            partials = builder.filled("partials", builder.literal(0, self.dtype), self.count * size)
            yield (
                [builder.clamp("line", first + n, self.extent, size) for n in range(size)],
                partials,
            )
            for which, _ in self._each_vector(unroll=True):
                vectors = [builder.load(partials, which * size + n) for n in range(size)]
                totals = across_lanes("add", vectors, lanes)
                with builder.when(builder.thread < size):
                    where = sums.at(which, group * size + builder.thread)
                    builder.store(sums.memory, where, builder.load(sums.memory, where) + totals)

    def _prefetch(self, matrix: Factor, lines: list[Index], depth: Index) -> None:
        """Fetch the same place in the next group. Lines are too short for the hardware to do it."""
        for line in lines:
            ahead = self.builder.index(line) + len(lines)
            prefetch(
                self.operands.element(matrix, self.builder.bind("ahead", ahead, self.extent), depth)
            )

    def _add_along(self, matrix: Factor, sums: Place) -> None:
        """For a matrix whose lines run along the depth: the lanes do too."""
        builder, slabs = self.builder, self.operands.slabs([matrix], _SLAB)
        packed = self._scratch("vectors", _SLAB)
        with builder.loop(builder.size(slabs.pieces), "slab") as slab:
            first, _ = slabs.range(slab)
            for which, vector_at in self._each_vector():
                self.operands.copy_line(self.few, vector_at, slabs, slab, packed.moved(which, 0))
            for lines, partials in self._groups(sums):
                for depth in slabs.positions(slab):
                    elements = [self.operands.element(matrix, line, depth) for line in lines]
                    self._prefetch(matrix, lines, depth)
                    for which, _ in self._each_vector(unroll=True):
                        factor = builder.load(
                            packed.memory, packed.at(which, builder.index(depth) - first)
                        )
                        for slot, element in enumerate(elements):
                            at = which * len(lines) + slot
                            builder.store(
                                partials,
                                at,
                                multiply_add(element, factor, builder.load(partials, at)),
                            )

    def _add_blocks(self, matrix: Factor, sums: Place) -> None:
        """For quantised lines: a lane takes a run of codes, and the vectors are packed to match."""
        builder, runs = self.builder, self.product.depth // CODES
        room, blocks = (
            _SLAB // CODES + self.lanes,
            BlockLines(self.product, matrix, CODES, self.lanes),
        )
        slabs = Sweep(builder, runs, runs, self.lanes, _SLAB // CODES // self.lanes)
        packed = self._scratch("vectors", CODES * room)
        with builder.loop(builder.size(slabs.pieces), "slab") as slab:
            first, _ = slabs.range(slab)

            def place(run: Index, which: Operand, code: Value) -> Operand:
                return packed.at(which, code * room + builder.index(run) - first)

            def load(run: Index, which: Operand, code: Value) -> Value:
                return builder.load(packed.memory, place(run, which, code))

            for which, vector_at in self._each_vector():
                for run in slabs.positions(slab):
                    with builder.loop(CODES, "code") as code:
                        depth = run * CODES + builder.bind("code", code, CODES)
                        element = self.operands.element(self.few, vector_at, depth)
                        builder.store(packed.memory, place(run, which, code), element)
            for lines, partials in self._groups(sums):
                for run in slabs.positions(slab):
                    self._prefetch(matrix, lines, run * CODES)
                    vectors = functools.partial(load, run)
                    if self.count == 1:
                        self._add_groups(blocks, lines, run * CODES, vectors, partials)
                    else:
                        self._add_weights(blocks, lines, run * CODES, vectors, partials)

    def _add_groups(
        self,
        blocks: BlockLines,
        lines: list[Index],
        first: Index,
        vectors: _Codes,
        partials: Memory,
    ) -> None:
        """With one vector, a run's sum is scaled, and the weights are never computed."""
        builder = self.builder
        vector, zero = builder.local("vector", self.dtype, CODES), builder.literal(0, self.dtype)
        with builder.loop(CODES, "code", unroll=True) as code:
            builder.store(vector, code, vectors(0, code))
        for at, line in enumerate(lines):
            total = blocks.add_products(builder.load(partials, at), line, first, vector, zero)
            builder.store(partials, at, total)

    def _add_weights(
        self,
        blocks: BlockLines,
        lines: list[Index],
        first: Index,
        vectors: _Codes,
        partials: Memory,
    ) -> None:
        """Several vectors share the work of computing each weight."""
        builder = self.builder
        for slot, line in enumerate(lines):
            with self.evaluator.lanes(CODES) as code:
                element = blocks.element(line, first + code)
                weight = element.scaled(element.steps())
                for which, _ in self._each_vector(unroll=True):
                    at, factor = which * len(lines) + slot, vectors(which, self.evaluator.lane)
                    builder.store(
                        partials, at, builder.fma(weight, factor, builder.load(partials, at))
                    )
