"""The row kernel: reductions over the same rows, and the elementwise work between and after them.

A team of threads sweeps each row once per level of dependence between reductions. What one sweep
has loaded or computed for an element stays in registers for the next, if the row is short enough.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from lazyml.codegen import storage
from lazyml.codegen.evaluate import Evaluator, Request
from lazyml.codegen.functions import combine
from lazyml.codegen.kernel_builder import KernelBuilder
from lazyml.codegen.kernel_ir.builder import Value
from lazyml.codegen.kernel_ir.program import Block, Declare, Store
from lazyml.codegen.kernel_ir.types import Memory, register_dtype, register_words
from lazyml.codegen.templates.teams import Teams
from lazyml.codegen.templates.vectors import RUN, vector_width
from lazyml.ir.build import is_view
from lazyml.ir.elementwise import identity
from lazyml.ir.frame import Frame
from lazyml.ir.index import ZERO, Index
from lazyml.ir.node import Node, Op
from lazyml.ir.sizes import ceil_div, power_of_two_above, power_of_two_below, round_up

#: The most elements of a row that one thread keeps between sweeps.
_MAX_KEPT = 32
#: Vectors that a thread has in flight, which it takes to saturate memory.
_IN_FLIGHT = 4
#: The same for single elements, with some to spare for a row that just passes a power of two.
_SINGLES_IN_FLIGHT = 20
#: The bytes that memory moves at the least.
_SECTOR = 32
#: The registers that a sweep needs beside the elements that it keeps, and the fewest for a thread.
_BESIDE_KEPT, _LEAST_REGISTERS = 40, 64
#: From this length, a row that starts off a vector's boundary is still loaded in vectors.
_LONG = 8192
_COLUMN = "column"


def _most_threads(builder: KernelBuilder, max_threads: int) -> int:
    limits = builder.capabilities
    most = min(max_threads, limits.max_workgroup_size, limits.max_shared_bytes // 32)
    if limits.workgroup_registers is not None:
        most = min(most, limits.workgroup_registers // _LEAST_REGISTERS)
    return power_of_two_below(most)


def choose_teams(
    builder: KernelBuilder, rows: int, vectors: int, adjacent: bool, max_threads: int
) -> Teams:
    """A workgroup's teams, for `rows` rows that take `vectors` loads each."""
    limits = builder.capabilities
    most = _most_threads(builder, max_threads)
    if builder.generic:
        size = (32 if vectors <= 1024 else 256) if adjacent else 16
        size = min(size, most)
        return Teams(builder, size, max(1, min(128 if adjacent else 256, most) // size), adjacent)
    # With little work, more threads shorten the wait. With much, fewer threads combine less often.
    busy = rows * vectors >= 2048 * limits.compute_units
    size = power_of_two_above(ceil_div(vectors, _IN_FLIGHT if busy else 1))
    if adjacent:
        crowded = rows >= 4 * limits.compute_units and vectors > 8192
        size = min(max(size, min(power_of_two_above(vectors), 4)), 512 if crowded else 1024, most)
        return Teams(builder, size, max(1, min(128, most) // size), True)
    threads = min(256, most)
    count = min(power_of_two_above(rows), 32 if rows >= 32 * limits.compute_units else 8, threads)
    size = 1 if busy and vectors <= 4 * _IN_FLIGHT else min(size, threads // count)
    return Teams(builder, size, min(power_of_two_above(rows), threads // size), False)


def _for_single_loads(default: Teams, frame: Frame) -> Teams:
    """Smaller teams for many rows that cannot be loaded in vectors."""
    builder, length = default.builder, frame.length
    if builder.generic or frame.rows * length < 8192 * builder.capabilities.compute_units:
        return default
    kernel = builder.kernel
    per_sector = _SECTOR // max(node.dtype.itemsize for node in (*kernel.inputs, *kernel.outputs))
    # The cache gathers what a team reads piecemeal, but not what it writes.
    if any(node.size > frame.rows for node in kernel.outputs):
        least = min(power_of_two_below(length), per_sector)
    else:
        least = 1 if length <= per_sector else 4
    size = min(max(power_of_two_above(ceil_div(length, _SINGLES_IN_FLIGHT)), least), default.size)
    return Teams(builder, size, max(1, min(128, default.threads) // size), True)


class _Shape(NamedTuple):
    team_size: int
    teams: int


def tuned(default: Teams, vectors: int) -> Teams:
    """`default`, or the teams that tuning found faster for rows of that many loads."""

    def others() -> list[_Shape]:
        sizes = [1 << n for n in range(11) if vectors / 256 <= 1 << n < 2 * vectors]
        return [
            _Shape(n, total // n)
            for total in (64, 128, 256, 512, 1024)
            for n in sizes
            if n <= total
        ]

    chosen = default.builder.choose(_Shape(default.size, default.count), others)
    return Teams(default.builder, *chosen, default.adjacent)


class _Sweep(NamedTuple):
    """A finished or running pass over the row: its blocks, and its element's index in `kept`."""

    blocks: set[Block]
    innermost: Block
    slot: Value


def row_kernel(builder: KernelBuilder, max_threads: int) -> None:
    _RowKernel(builder, max_threads).build()


class _RowKernel:
    def __init__(self, builder: KernelBuilder, max_threads: int) -> None:
        self.builder = builder
        self.evaluator = Evaluator(builder)
        kernel = builder.kernel
        self.frame: Frame = kernel.frame
        self.along = self.frame.rows_are_contiguous
        #: Lanes run along a row where that is contiguous, and otherwise across neighbouring rows.
        self.width = vector_width((*kernel.inputs, *kernel.outputs), self.frame.shape[-1])
        #: The elements of a row that lie before its first aligned vector, or after its last.
        self.edges = 0
        if self.along and self.width == 1 and self.frame.shape[-1] == self.frame.length >= _LONG:
            self.width = vector_width((*kernel.inputs, *kernel.outputs), RUN)
            self.edges = (self.frame.length + 1) % self.width + self.width - 1
        self.row_width = 1 if self.along else self.width
        self.rows = self.frame.rows // self.row_width
        self.vectors = (self.frame.length - self.edges) * self.row_width // self.width
        teams = choose_teams(builder, self.rows, self.vectors, self.along, max_threads)
        if self.along and self.width == 1:
            teams = _for_single_loads(teams, self.frame)
        self.teams = tuned(self._widened(teams, max_threads), self.vectors)
        self.steps = ceil_div(self.vectors, self.teams.size)
        self.keeps = self._is_short(self.teams) and self._holds(self.teams, self.steps)
        self.unrolled = self.steps if self.keeps else self._steps_in_round()

        workgroup = builder.launch(ceil_div(self.rows, self.teams.count), self.teams.threads)
        row = workgroup * self.teams.count + self.teams.team
        self.row_exists = builder.below(row, self.rows, self.teams.count)
        self.first_row = builder.clamp("row", row, self.rows, self.teams.count) * self.row_width
        self.sweeps: list[_Sweep] = []
        self.kept: dict[Value, Memory] = {}
        self.evaluator.recall = self._recall
        self.head = self._align() if self.edges else ZERO

    def _align(self) -> Index:
        """Find how many elements come before the row's first aligned vector."""
        builder, width, start = self.builder, self.width, self.first_row * self.frame.length
        head = builder.bind("head", 0 - builder.index(start) & width - 1, width)
        vectors = self.frame.rows * self.frame.length // width
        first = builder.bind("first", builder.index(start + head) // width, vectors)
        self.evaluator.aligned = start + head, first * width
        return head

    def _steps_in_round(self) -> int:
        """How many vectors a thread loads at once. The last round should not be mostly idle."""
        counts = [n for n in range(_IN_FLIGHT, 2 * _IN_FLIGHT) if self._holds(self.teams, n)]
        if not counts:
            return 2 if self._holds(self.teams, 2) else 1
        if self.builder.generic or self.steps > 8 * _IN_FLIGHT:
            return _IN_FLIGHT
        return min(counts, key=lambda n: round_up(self.steps, n))

    def _is_short(self, teams: Teams) -> bool:
        elements = ceil_div(self.vectors, teams.size) * self.width
        return not self.builder.generic and elements <= _MAX_KEPT

    def _holds(self, teams: Teams, vectors: int) -> bool:
        """Whether a thread has registers for `vectors` of each operand that varies along a row."""
        fixed = {1, self.frame.rows} - {self.frame.length}
        operands = (x for x in self.builder.kernel.inputs if x.size not in fixed)
        # A vector's address takes one more.
        words = sum(self.width * register_words(x.dtype) + 1 for x in operands)
        return self.builder.capabilities.holds(vectors * words + _BESIDE_KEPT, teams.threads)

    def _widened(self, teams: Teams, max_threads: int) -> Teams:
        """Larger teams, if a short row then fits their registers."""
        most, wider = _most_threads(self.builder, max_threads), teams
        while self.along and self._is_short(wider) and wider.size <= most:
            if self._holds(wider, ceil_div(self.vectors, wider.size)):
                return wider
            wider = Teams(self.builder, 2 * wider.size, max(1, wider.count // 2), True)
        return teams

    def build(self) -> None:
        kernel = self.builder.kernel
        # How many sweeps must have ended before a node is known.
        level: dict[Node, int] = {}
        for node in kernel.nodes:
            below = max((level[source] for source in node.inputs), default=0)
            level[node] = below + (node.op is Op.REDUCE)
        per_row = [node for node in kernel.outputs if node.size == self.frame.rows]
        for number in range(max(level.values()) + 1):
            reductions = [n for n in kernel.nodes if n.op is Op.REDUCE and level[n] == number + 1]
            outputs = [n for n in kernel.outputs if n not in per_row and level[n] == number]
            if reductions or outputs:
                self._sweep(reductions, outputs)
        if per_row:
            with self.builder.when(self.teams.is_first_member, self.row_exists):
                self.evaluator.store(per_row, lambda lane: self.first_row + lane, self.row_width)

    @contextlib.contextmanager
    def _steps(self) -> Iterator[tuple[Value, Index, Value | None]]:
        """Loop over a thread's vectors: the step, the vector's number, and whether it exists."""
        builder, size, unrolled = self.builder, self.teams.size, self.unrolled
        rounds = ceil_div(self.steps, unrolled)
        with (
            builder.loop(builder.size(rounds), "round", at_most=rounds) as outer,
            builder.loop(unrolled, "step", unroll=True) as step,
        ):
            vector = (outer * unrolled + step) * size + self.teams.member
            exists = builder.below(vector, self.vectors, size * unrolled)
            yield (
                step,
                builder.clamp(_COLUMN, vector, self.vectors, size * unrolled, unique=False),
                exists,
            )

    def _position(self, vector: Index, lane: Index) -> Index:
        if self.along:
            return self.frame.position(self.first_row, self.head + vector * self.width + lane)
        return self.frame.position(self.first_row + lane, vector)

    @contextlib.contextmanager
    def _edges(self) -> Iterator[Index]:
        """Loop over the positions of this thread's elements that are in no vector."""
        builder, size = self.builder, self.teams.size
        with builder.loop(ceil_div(2 * self.width - 2, size), "edge") as turn:
            edge = turn * size + self.teams.member
            with builder.when(edge < builder.size(self.edges)):
                tail = edge + builder.size(self.vectors * self.width)
                column = builder.select(edge < builder.index(self.head), edge, tail)
                at = builder.bind("edge", column, self.frame.length)
                yield self.frame.position(self.first_row, at)

    def _sweep(self, reductions: list[Node], outputs: list[Node]) -> None:
        """One pass over the row, which accumulates `reductions` and writes `outputs`."""
        builder, evaluator = self.builder, self.evaluator
        starts = {
            node: builder.literal(
                identity(node.arg.combine, node.dtype), register_dtype(node.dtype)
            )
            for node in reductions
        }
        partials = {node: builder.filled(node.label, starts[node], self.width) for node in starts}

        def visit(
            width: int, place: Callable[[Index], Index], exists: Value | None, step: Value | None
        ) -> None:
            arrays, outer = evaluator.result_arrays(outputs, width), builder.block
            with evaluator.lanes(width) as lane:
                position = place(lane)
                if self.keeps and step is not None and builder.block is not builder.body:
                    slot = step * width + evaluator.lane
                    self.sweeps.append(_Sweep({outer, builder.block}, builder.block, slot))
                for node, partial in partials.items():
                    value = evaluator.flat(node.inputs[0], position)
                    before = builder.load(partial, evaluator.lane)
                    total = combine(node.arg.combine, before, value)
                    total = total if exists is None else builder.select(exists, total, before)
                    builder.store(partial, evaluator.lane, total)
                for node, array in arrays.items():
                    builder.store(array, evaluator.lane, evaluator.flat(node, position))
            if arrays:
                with builder.when(exists, self.row_exists):
                    for node, array in arrays.items():
                        evaluator.write(node, array, position)

        if self.along:
            self._compute_once([*(node.inputs[0] for node in reductions), *outputs])
        with self._steps() as (step, vector, exists):
            visit(self.width, functools.partial(self._position, vector), exists, step)
        if self.edges:
            with self._edges() as position:
                visit(1, lambda lane: position, None, None)
        for node, partial in partials.items():
            self._finish(node, partial)

    def _compute_once(self, roots: list[Node]) -> None:
        """Ahead of a sweep, compute what `roots` need that is the same all along the row."""
        start, nodes = self.frame.position(self.first_row, ZERO), list(roots)
        for node in nodes:
            if node.op is Op.ELEMENTWISE or is_view(node, "reshape"):
                nodes += (x for x in node.inputs if x.size == node.size and x not in nodes)
            elif is_view(node, "broadcast") and Frame.of_broadcast(node) == self.frame:
                self.evaluator.flat(node, start)

    def _finish(self, node: Node, partial: Memory) -> None:
        """Combine the threads' partial results, and hand the evaluator the total."""
        builder, how = self.builder, node.arg.combine
        if not self.along:
            self.teams.combine(how, partial)
            self.evaluator.computed[node] = lambda: storage.normalise(
                builder.load(partial, self.evaluator.lane), node.dtype
            )
            return
        values = [builder.load(partial, lane) for lane in range(self.width)]
        while len(values) > 1:
            values = [combine(how, *pair) for pair in zip(values[::2], values[1::2], strict=True)]
        single = builder.filled(f"row_{node.label}", values[0], 1)
        self.teams.combine(how, single)
        total = storage.normalise(builder.load(single, 0), node.dtype).named(node.label)
        self.evaluator.computed[node] = lambda: total

    def _recall(self, request: Request, value: Value) -> Value | None:
        """Reuse a value from an earlier sweep, by making that sweep save it in a local array."""
        builder = self.builder
        earlier = next((sweep for sweep in self.sweeps if value.block in sweep.blocks), None)
        if earlier is None or builder.block is not self.sweeps[-1].innermost:
            return None
        if not any(_COLUMN in coordinate.names for coordinate in request.at):
            return None
        if value not in self.kept:
            array = self.kept[value] = Memory("kept", value.type, "local", self.steps * self.width)
            builder.body.statements.insert(0, Declare(array))
            earlier.innermost.statements.append(Store(array, earlier.slot, value, value.type))
        return builder.load(self.kept[value], self.sweeps[-1].slot)
