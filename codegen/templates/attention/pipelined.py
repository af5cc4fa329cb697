"""Half-precision attention in which each subgroup keeps its rows of a block as one tile.

Scores and weights never leave the registers. The rows of the next step are read from memory while
this step multiplies, and go to the other half of a shared array, so a step needs one barrier.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from lazyml.codegen.kernel_ir.builder import Value
from lazyml.codegen.kernel_ir.program import Placement
from lazyml.codegen.kernel_ir.types import Tile
from lazyml.codegen.storage import narrowed
from lazyml.codegen.templates.attention import pressure
from lazyml.codegen.templates.attention.loads import read_words
from lazyml.codegen.templates.attention.problem import Lines, Problem
from lazyml.codegen.templates.attention.scores_in_tiles import ScoresInTiles
from lazyml.codegen.templates.attention.strided import aligned
from lazyml.codegen.templates.attention.tier import BlockValues, StepInputs, Sums
from lazyml.codegen.templates.vectors import RUN
from lazyml.ir import dtypes
from lazyml.ir.index import ZERO, Index
from lazyml.ir.node import Node
from lazyml.ir.sizes import round_up

#: The most `StepInputs.numbers` that a column has.
_NUMBERS = 4
#: The share of subgroups with rows, up to which the others skip their steps.
_WORTH_SKIPPING = 0.875


class Staging(NamedTuple):
    """The tiling of this tier."""

    subgroups: int
    #: The rows that one subgroup owns.
    height: int
    columns: int
    unroll: int = 1


def _granule(problem: Problem) -> int | None:
    """The multiple to which a tile's extents are rounded; None if the device lacks this tier."""
    limits = problem.builder.capabilities
    unit = limits.matrix_unit(problem.dtype)
    return max(unit.rows, unit.columns, unit.depth) if unit and limits.tile_functions else None


def _pitch(depth: int, granule: int) -> int:
    """The distance between lines of the slab. A run of padding avoids bank conflicts."""
    return round_up(depth, granule) + RUN


def _step_length(problem: Problem, tiling: Staging, granule: int) -> int:
    """The elements that one step's rows of both operands take in the slab."""
    return tiling.columns * sum(_pitch(depth, granule) for depth in problem.sizes[-2:])


def _slab_length(problem: Problem, tiling: Staging, granule: int) -> int:
    """The slab holds the rows of two steps, and before those the workgroup's own rows."""
    own = tiling.subgroups * tiling.height * _pitch(max(problem.sizes[-2:]), granule)
    return max(2 * _step_length(problem, tiling, granule), own)


def _fits(problem: Problem, tiling: Staging) -> bool:
    limits, granule = problem.builder.capabilities, _granule(problem)
    unit, threads = limits.matrix_unit(problem.dtype), tiling.subgroups * limits.subgroup_size
    if unit is None or granule is None:
        return False
    block = pressure.Block(tiling.subgroups * tiling.height, tiling.columns, granule, threads)
    # A subgroup loads all of a step's rows of an operand as one tile.
    loaded = tiling.columns * max(problem.sizes[-2:]) // (2 * limits.subgroup_size)
    return (
        (limits.tall_reductions or tiling.height == unit.rows)
        and tiling.columns <= threads <= limits.max_workgroup_size
        and 2 * _slab_length(problem, tiling, granule) + 8 * _NUMBERS * tiling.columns
        <= limits.max_shared_bytes
        and limits.holds(pressure.on_matrix_units(problem, block) + loaded, threads)
    )


def choose(problem: Problem, preferred: Staging | None) -> Staging | None:
    """The `preferred` tiling, or else the best for the shape. None if the device cannot run it.

    Taller tiles read less shared memory, so they are used where the sums leave enough registers.
    """
    if preferred is not None:
        return preferred if _fits(problem, preferred) else None
    sizes, limits = problem.sizes, problem.builder.capabilities
    tilings = [Staging(4, 16, 32), Staging(4, 16, 16)]
    depth, computes = max(sizes.depth, sizes.value_depth), problem.how.computes
    rows_a_unit = sizes.batch * sizes.heads * sizes.queries / limits.compute_units
    is_busy = rows_a_unit >= 4 * 128
    is_large = is_busy and sizes.keys >= 1024
    if depth > 64:
        if is_large and computes == "forward":
            tilings.insert(0, Staging(8, 16, 32, 2))
    elif computes == "key_value":
        tilings.insert(0, Staging(4, 16, 64))
    elif is_large:
        tilings.insert(0, Staging(4, 32, 32))
    elif is_busy and sizes.queries > 128:  # twice the rows share each fetch of the keys
        tilings.insert(0, Staging(8, 16, 32))
    elif rows_a_unit <= 32 and computes == "forward":  # few steps, on as many units as can be
        tilings.insert(0, Staging(2, 16, 64, 2))
    return next((tiling for tiling in tilings if _fits(problem, tiling)), None)


def variants(problem: Problem) -> list[Staging]:
    shapes = itertools.product((4, 8), (16, 32), (32, 64), (1, 2))
    tilings = itertools.starmap(Staging, shapes)
    return [tiling for tiling in tilings if _fits(problem, tiling)]


class PipelinedTier(ScoresInTiles):
    def __init__(self, problem: Problem, tiling: Staging) -> None:
        builder, granule = problem.builder, _granule(problem)
        assert granule is not None
        block = Tile(dtypes.float32, tiling.height, tiling.columns, "accumulator", "subgroup")
        super().__init__(problem, block, granule)
        size = builder.capabilities.subgroup_size
        self.rows, self.columns = tiling.subgroups * tiling.height, tiling.columns
        self.threads, self.unroll = tiling.subgroups * size, tiling.unroll
        self.first_row = (builder.thread // size * tiling.height).named("first_row")
        words = _slab_length(problem, tiling, granule) // 2
        self.slab = builder.shared("slab", dtypes.uint32, words, lanes=4)
        self.half_size = _step_length(problem, tiling, granule)
        if problem.how.computes == "key_value" or problem.given.factors is not None:
            self.numbers = builder.shared("numbers", dtypes.uint32, 2 * _NUMBERS * self.columns)
        self.number_dtypes: list[dtypes.DType] = []
        #: The half of the shared arrays that this step reads, and where each operand is in a half.
        self.half = builder.coerce(0)
        self.starts: dict[Node, int] = {}

    def _fetch(self, lines: Lines, count: int) -> Callable[[Value], None]:
        """Load `count` lines into registers. Returns a function that stores them in the slab."""
        builder, depth = self.builder, self.padded(lines.depth)
        runs, total = depth // RUN, count * depth // RUN
        fetched = []
        for first in range(0, total, self.threads):
            spare = first + self.threads > total
            if self.threads % runs or spare:
                run = (builder.thread + first) % total if spare else builder.thread + first
                line, start = run // runs, run % runs
            else:  # in a form that makes the addresses differ by constants
                line, start = builder.thread // runs + first // runs, builder.thread % runs
            words = read_words(self.problem, lines, line, start * RUN, depth)
            wanted = builder.thread < total - first if spare else None
            fetched.append((wanted, line * (runs + 1) + start, words))

        def write(start: Value) -> None:
            for wanted, place, words in fetched:
                with builder.when(wanted):
                    builder.store(self.slab, start + place, words)

        return write

    def _fetch_step(self, inputs: StepInputs) -> Callable[[Value], None]:
        """Load all of a step's inputs. Returns a function that stores them in a given half."""
        builder, writers, start = self.builder, {}, 0
        for lines in inputs.operands:
            if lines.node not in writers:
                self.starts[lines.node] = start
                writers[lines.node] = self._fetch(lines, self.columns)
                start += self.columns * _pitch(lines.depth, self.granule)
        column = builder.thread % self.columns
        numbers = inputs.numbers(column)
        self.number_dtypes = [number.dtype for number in numbers]

        def write(half: Value) -> None:
            for node, writer in writers.items():
                writer(half * (self.half_size // RUN) + self.starts[node] // RUN)
            if numbers:
                with builder.when(builder.thread < self.columns):
                    for at, number in enumerate(numbers):
                        word = number.bitcast(dtypes.uint32)
                        builder.store(self.numbers, self._number(half, at, column), word)

        return write

    def _number(self, half: Value, at: int, column: Value) -> Value:
        return (half * _NUMBERS + at) * self.columns + column

    def start_walk(self, walks: Value, first: Callable[[], StepInputs]) -> None:
        self.builder.barrier()
        with self.builder.when(walks):
            self._fetch_step(first())(self.builder.coerce(0))

    @contextlib.contextmanager
    def step(self, count: Value, following: Callable[[], StepInputs]) -> Iterator[None]:
        self.half = (count & 1).named("half")
        write = self._fetch_step(following())
        self.builder.barrier()
        yield
        write(self.half ^ 1)

    def has_rows(self, first: Value, count: int) -> Value | None:
        """Subgroups past the end only help to fetch, if there are enough to be worth a branch."""
        busy, launched = round_up(count, self.block.rows), round_up(count, self.rows)
        if self.builder.generic or busy > _WORTH_SKIPPING * launched:
            return None
        return first + self.first_row < count

    def prefetched_numbers(self, column: Value) -> list[Value]:
        return [
            self.builder.load(self.numbers, self._number(self.half, at, column)).bitcast(dtype)
            for at, dtype in enumerate(self.number_dtypes)
        ]

    def _from_slab(self, type: Tile, start: Value, depth: int, transposed: bool = False) -> Value:
        pitch = self.builder.coerce(_pitch(depth, self.granule))
        return self.builder.tile_load(type, self.slab, Placement(start, pitch, transposed))

    def hold(self, own: Lines) -> Value:
        builder = self.builder
        write = self._fetch(own, self.rows)
        builder.barrier()
        write(builder.coerce(0))
        builder.barrier()
        type = self.operand(self.block.rows, self.padded(own.depth), left=True)
        return self._from_slab(type, self.first_row * _pitch(own.depth, self.granule), own.depth)

    def load(self, lines: Lines, type: Tile, transposed: bool = False) -> Value:
        start = self.half * self.half_size + self.starts[lines.node]
        return self._from_slab(type, start, lines.depth, transposed)

    def store(self, result: Node, head: Index, first: Value, sums: Sums) -> None:
        builder, problem = self.builder, self.problem
        (count, heads, depth), tile = result.shape[-3:], builder.load(sums.memory)
        first = first + self.first_row

        def element(row: Value, column: Value, x: Value) -> Value:
            with builder.when(first + row < builder.size(count), column < depth):
                position = builder.bind("position", first + row, count)
                problem.write(result, x, position, head, builder.bind("column", column, depth))
            return x

        if depth % self.granule:
            builder.tile_map("write_at", element, tile)
            return
        inside = builder.below(first + (self.block.rows - 1), count, self.rows)
        with builder.when(inside):
            start = problem.position(result, builder.bind("position", first, count), head, ZERO)
            place = Placement(aligned(builder, start), aligned(builder, ZERO + heads * depth))
            builder.tile_store(builder.outputs[result], place, narrowed(tile, result.dtype))
        if inside is not None:
            with builder.otherwise():
                builder.tile_map("write_at", element, tile)

    def store_rows(self, result: Node, head: Index, first: Value, values: BlockValues) -> None:
        builder, count = self.builder, result.shape[-1]

        def element(row: Value, column: Value, x: Value) -> Value:
            with builder.when(column.equals(0), builder.below(first + row, count, self.rows)):
                self.problem.write(result, x, head, builder.bind("query", first + row, count))
            return x

        self.map("write", element, values)
