"""Reductions over the same rows, with the elementwise work between and after them; and scans.

The lanes run along a row, or across neighbouring rows, whichever loads better. A row is swept once
for each level of dependence between reductions, and after the first time it is in the cache.
"""

from __future__ import annotations

from collections.abc import Iterator

from lazyml.codegen import storage
from lazyml.codegen.evaluate import Evaluator
from lazyml.codegen.functions import combine
from lazyml.codegen.kernel_builder import KernelBuilder
from lazyml.codegen.kernel_ir.types import Memory, register_dtype
from lazyml.codegen.templates.cpu.lanes import across_lanes, lanes_of
from lazyml.codegen.templates.cpu.lines import arithmetic, best_line, reading
from lazyml.codegen.templates.cpu.pointwise import UNCACHED, prefetch_buffers, write
from lazyml.codegen.templates.cpu.sweep import WORKGROUP_COST, Sweep
from lazyml.ir import dtypes, index
from lazyml.ir.elementwise import identity
from lazyml.ir.frame import Frame
from lazyml.ir.index import Index
from lazyml.ir.node import Node, Op, topological, under_reshapes

#: What it costs to combine the lanes of a reduction, in additions.
_COMBINING = 12
#: A function that costs this much is kept for later sweeps, in rows up to this long.
_WORTH_KEEPING, _LONGEST_KEPT = 8, 1 << 16
_MOST_KEPT = 4
#: Rows up to this long, as the windows of pooling are, get no loop when lanes run across them.
_UNROLLED = 9
#: A kernel with this many elements gets several vectors of lanes, whose sums overlap in time.
_LARGE = 1 << 15


def row_kernel(builder: KernelBuilder) -> None:
    _RowKernel(builder).build()


class _RowKernel:
    def __init__(self, builder: KernelBuilder) -> None:
        self.builder, self.evaluator = builder, Evaluator(builder)
        kernel, lanes = builder.kernel, lanes_of(builder)
        self.frame = frame = kernel.frame
        self.reductions = [node for node in kernel.nodes if node.op is Op.REDUCE]
        self.per_row = [node for node in kernel.outputs if node.size == frame.rows]
        self.whole = [node for node in kernel.outputs if node not in self.per_row]
        swept = [*self.whole, *(node.inputs[0] for node in self.reductions)]

        def probe(row: Index, column: Index) -> set[Index]:
            position = frame.position(row, column)
            return reading(swept, position) | ({position} if self.whole else set())

        self.work = work = arithmetic(kernel.nodes) + len(swept)
        row, column = index.variable("row", frame.rows), index.variable("column", frame.length)
        along = best_line(frame.length, lanes, lambda column: probe(row, column), work)
        across = best_line(frame.rows, lanes, lambda row: probe(row, column), work)
        self.along = along.cost + _COMBINING * len(self.reductions) / frame.length <= across.cost
        cost, length = along if self.along else across
        if not builder.generic and frame.rows * frame.length >= _LARGE:
            widest = lanes * (2 if self.along or work > 16 else 4)
            while lanes < widest and (length % (2 * lanes) == 0 or length >= 16 * lanes):
                lanes *= 2
        self.lanes, rows = lanes, int(WORKGROUP_COST / cost / frame.length)
        if self.along:
            self.rows = Sweep(builder, frame.rows, 1, 1, rows)
            self.columns = Sweep(builder, frame.length, length, lanes, frame.length)
        else:
            self.rows = Sweep(builder, frame.rows, length, lanes, rows // lanes)

    def _rows(self) -> Iterator[Index]:
        builder, rows = self.builder, self.rows
        piece = builder.launch(rows.pieces, self.lanes)
        if not self.along:
            yield from rows.positions(piece)
            return
        first, count = rows.range(piece)
        with builder.loop(count, "row") as row:
            yield builder.bind("row", first + row, self.frame.rows)

    def _columns(self) -> Iterator[Index]:
        builder, length = self.builder, self.frame.length
        if self.along:
            yield from self.columns.positions(builder.coerce(0))
        elif length <= _UNROLLED and length * self.work <= 64 and self.frame.rows >= _LARGE // 8:
            yield from map(index.constant, range(length))
        else:
            with builder.loop(builder.size(length), "column", transparent=True) as column:
                yield builder.bind("column", column, length)

    def build(self) -> None:
        builder, evaluator = self.builder, self.evaluator
        # How many sweeps must have ended before a node is known.
        level: dict[Node, int] = {}
        for node in builder.kernel.nodes:
            below = max((level[source] for source in node.inputs), default=0)
            level[node] = below + (node.op is Op.REDUCE)
        sweeps = [
            (
                [x for x in self.reductions if level[x] == n + 1],
                [x for x in self.whole if level[x] == n],
            )
            for n in range(max(level.values()) + 1)
        ]
        kept = self._kept([[*outputs, *(x.inputs[0] for x in sums)] for sums, outputs in sweeps])
        for row in self._rows():
            evaluator.computed.clear()
            for number, (reductions, outputs) in enumerate(sweeps):
                if reductions or outputs:
                    self._sweep(row, reductions, outputs, kept, number)
            with builder.when(builder.thread.equals(0) if self.along else None):
                write(evaluator, self.per_row, row)

    def _kept(self, sweeps: list[list[Node]]) -> dict[Node, tuple[int, Memory]]:
        """The costly values that several sweeps need, each with the first of those and an array."""
        if not self.along or self.frame.length > _LONGEST_KEPT:
            return {}
        needs = [set(topological(roots, stop=self.reductions)) for roots in sweeps]
        # What is read at other positions than the sweep's, or once for each row, cannot be kept.
        moving = (x for x in self.builder.kernel.nodes if x.op not in (Op.ELEMENTWISE, Op.REDUCE))
        sources = [source for x in moving if under_reshapes(x) is x for source in x.inputs]
        moved = set(topological([*sources, *self.per_row], stop=self.reductions))
        kept: dict[Node, tuple[int, Memory]] = {}
        for node in self.builder.kernel.nodes:
            numbers = [number for number, needed in enumerate(needs) if node in needed]
            if len(numbers) > 1 and node not in moved and arithmetic([node]) >= _WORTH_KEEPING:
                if node.shape and node.dtype.is_float and len(kept) < _MOST_KEPT:
                    dtype = register_dtype(node.dtype)
                    kept[node] = numbers[0], self.builder.shared("kept", dtype, _LONGEST_KEPT + 256)
        return kept

    def _sweep(
        self,
        row: Index,
        reductions: list[Node],
        outputs: list[Node],
        kept: dict[Node, tuple[int, Memory]],
        number: int,
    ) -> None:
        """One pass over the row, which accumulates `reductions` and writes `outputs`."""
        builder, evaluator = self.builder, self.evaluator
        partials = {
            node: builder.variable(
                node.label,
                builder.literal(identity(node.arg.combine, node.dtype), register_dtype(node.dtype)),
            )
            for node in reductions
        }
        for column in self._columns():
            position = self.frame.position(row, column)
            for node, (first, array) in kept.items():
                if first == number:
                    builder.store(array, builder.index(column), evaluator.flat(node, position))
                elif first < number:
                    value = builder.load(array, builder.index(column))
                    evaluator.computed[node] = lambda value=value: value  # type: ignore[misc]
            for node, partial in partials.items():
                value = evaluator.flat(node.inputs[0], position)
                builder.store(
                    partial, None, combine(node.arg.combine, builder.load(partial), value)
                )
            write(evaluator, outputs, position)
            size, length = self.frame.rows * self.frame.length, self.frame.length
            if number == 1 and self.along and size >= UNCACHED > 4 * length:
                # This sweep finds its row in the cache, which leaves memory free for what follows.
                prefetch_buffers(builder, builder.kernel.inputs, size, position + length)
                prefetch_buffers(builder, self.whole, size, position)
        for node, partial in partials.items():
            total = builder.load(partial)
            if self.along:
                total = across_lanes(node.arg.combine, [total], self.lanes)
            total = storage.normalise(total, node.dtype).named(node.label)
            evaluator.computed[node] = lambda total=total: total  # type: ignore[misc]


def scan(builder: KernelBuilder) -> None:
    """Running totals, a lane to a row. Floats are totalled in float64, since a row can be long."""
    (node,) = builder.kernel.outputs
    frame, how, evaluator = Frame.of_reduction(node), node.arg.combine, Evaluator(builder)
    lanes, length = (
        (1, frame.rows) if frame.rows_are_contiguous else (lanes_of(builder), frame.shape[-1])
    )
    sweep = Sweep(builder, frame.rows, length, lanes, WORKGROUP_COST // 4 // frame.length)
    register = register_dtype(node.dtype)
    wide = dtypes.float64 if register.is_float and how == "add" else register
    for row in sweep.positions(builder.launch(sweep.pieces, lanes)):
        total = builder.variable("total", builder.literal(identity(how, node.dtype), wide))
        with builder.loop(builder.size(frame.length), "column") as column:
            position = frame.position(row, builder.bind("column", column, frame.length))
            value = evaluator.flat(node.inputs[0], position).to(wide)
            builder.store(total, None, value := combine(how, builder.load(total), value))
            stored = storage.encode(storage.normalise(value.to(register), node.dtype), node.dtype)
            builder.store(builder.outputs[node], builder.index(position), stored)
