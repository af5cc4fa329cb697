"""Products in which one side has only a few rows or columns.

The time goes into reading the other side, the matrix, so that is read once and in vectors. A team
of threads shares a few of its lines. With a small matrix the time is rather that of waiting for
memory, so every load starts before anything waits: the matrix's, the vector's and the epilogue's.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from lazyml.codegen import storage
from lazyml.codegen.functions import combine
from lazyml.codegen.kernel_ir.builder import Operand, Value, all_of
from lazyml.codegen.kernel_ir.types import Memory, register_dtype
from lazyml.codegen.templates.matmul.block_lines import BlockLines
from lazyml.codegen.templates.matmul.product import Factor, Product, multiply_add
from lazyml.codegen.templates.matmul.routed_updates import RoutedUpdate
from lazyml.codegen.templates.matmul.vector_tiling import Operands, Preferences, Tiling, tilings
from lazyml.codegen.templates.teams import Teams
from lazyml.codegen.templates.vectors import RUN
from lazyml.ir import dtypes
from lazyml.ir.elementwise import identity
from lazyml.ir.index import ZERO, Index
from lazyml.ir.node import Node, Op, topological
from lazyml.ir.sizes import ceil_div, power_of_two_above


class _Step(NamedTuple):
    """The elements along the depth that a thread takes in one step.

    A step past the end reads the last one again, and its result is discarded.
    """

    first: Index
    exists: Value | None

    def pick(self, after: Value, before: Value) -> Value:
        return after if self.exists is None else after.builder.select(self.exists, after, before)


def matrix_vector(products: Sequence[Product], preferences: Preferences) -> None:
    """Sibling products get ranges of the workgroups, as if their matrices were stacked."""
    builder, parts = products[0].builder, [Operands(product) for product in products]
    along = parts[0].matrix.runs_along_depth
    chosen = tilings(parts, along, preferences)
    teams = Teams(builder, chosen[0].team_size, chosen[0].teams, along)
    counts = [
        ceil_div(part.matrix.extent, tiling.teams * tiling.lines)
        for part, tiling in zip(parts, chosen, strict=True)
    ]
    workgroup = products[0].launch(sum(counts), teams.threads)
    for number, (part, tiling) in enumerate(zip(parts, chosen, strict=True)):
        part.product.batch = products[0].batch
        # Workgroups of earlier parts wrap around, so one comparison covers both ends.
        own = workgroup - builder.size(sum(counts[:number])) if number else workgroup
        with builder.when(own < builder.size(counts[number]) if len(parts) > 1 else None):
            _MatrixVector(part, tiling, teams, own).build()


class _MatrixVector:
    def __init__(self, part: Operands, tiling: Tiling, teams: Teams, workgroup: Value) -> None:
        self.product = product = part.product
        self.builder = builder = product.builder
        self.evaluator, self.few, self.matrices = product.evaluator, part.few, part.matrices
        #: Those of a row kernel that has been folded into this one.
        self.reductions = [node for node in product.nodes if node.op is Op.REDUCE]
        self.tiling, self.teams = tiling, teams
        self.along, self.extent = teams.adjacent, part.matrix.extent
        self.run = tiling.width if self.along else 1
        self.blocks = {
            node: BlockLines(product, matrix, self.run, teams.threads)
            for node, matrix in self.matrices.items()
            if part.has_block_lines(self.run)
        }
        self.vectors = product.depth // self.run
        steps = ceil_div(self.vectors, tiling.team_size)
        self.unrolled = tiling.steps if builder.generic else min(steps, tiling.steps)
        self.rounds = ceil_div(steps, self.unrolled)

        self.span = tiling.teams * tiling.lines
        self.team = (workgroup * tiling.teams + teams.team).named("team")
        #: Which of the few vectors is at hand.
        self.which = builder.coerce(0)
        self.slots = power_of_two_above(self.few.extent) * tiling.lines

    def build(self) -> None:
        builder = self.builder
        zero = builder.literal(0, register_dtype(self.product.dtype))
        epilogue = _Epilogue(self)
        if self.rounds == 1 and not builder.generic:
            with self._steps() as steps:
                self._start_loads(steps)
        epilogue.start_loads()
        for blocks in self.blocks.values():
            blocks.share_code_book()
        for node in self.reductions:
            self._reduce(node)
        sums = {node: builder.filled("sums", zero, self.slots) for node in self.matrices}
        with self._steps() as steps:
            self._start_loads(steps)
            for step in steps:
                (self._accumulate_blocks if self.blocks else self._accumulate)(step, sums)
        epilogue.finish({node: self.teams.share_out(array) for node, array in sums.items()})

    @contextlib.contextmanager
    def _steps(self) -> Iterator[list[_Step]]:
        builder, size = self.builder, self.teams.size
        with builder.loop(builder.size(self.rounds), "round", at_most=self.rounds) as round_:
            steps = []
            for step in range(self.unrolled):
                vector = (round_ * self.unrolled + step) * size + self.teams.member
                end = ((self.rounds - 1) * self.unrolled + step + 1) * size
                exists = None
                if builder.generic or end > self.vectors:
                    exists = vector < builder.size(self.vectors)
                    vector = builder.min(vector, builder.size(self.vectors - 1))
                steps.append(_Step(builder.bind("depth", vector, self.vectors) * self.run, exists))
            yield steps

    @contextlib.contextmanager
    def _each_vector(self) -> Iterator[Index]:
        with self.builder.loop(self.few.extent, "which", unroll=True) as self.which:
            yield self.builder.bind("which", self.which, self.few.extent)

    def _lines(self) -> Iterator[Index]:
        """The team's lines, of a matrix that runs along the depth."""
        lines = self.tiling.lines
        for line in range(lines):
            yield self.builder.clamp("line", self.team * lines + line, self.extent, self.span)

    def _depths(self, step: _Step) -> Iterator[tuple[Value, Index]]:
        """A step's places along the depth, each with its number, in loops over vectors' lanes."""
        width = min(self.run, RUN)
        for start in range(0, self.run, width):
            with self.evaluator.lanes(width) as lane:
                yield self.evaluator.lane + start, step.first + start + lane

    def _elements(self, matrix: Factor, step: _Step) -> Iterator[tuple[Value, Value]]:
        """A step's elements of the matrix, each with its place among `lines * run`."""
        builder, evaluator, lines = self.builder, self.evaluator, self.tiling.lines
        for line in range(lines if self.along else 1):
            if self.along:
                first = builder.clamp("line", self.team * lines + line, self.extent, self.span)
            else:
                first = builder.clamp("line", self.team, self.extent // lines, self.teams.count)
            with evaluator.lanes(self.tiling.width) as lane:
                at = (
                    (first, step.first + lane) if self.along else (first * lines + lane, step.first)
                )
                value = evaluator.value(matrix.node, matrix.at(self.product.batch, *at))
                yield evaluator.lane + line * self.run, value

    def _start_loads(self, steps: list[_Step]) -> None:
        """Ask for the steps' operands early. Later requests reuse these loads; unused ones go."""
        for step in steps:
            for node, matrix in self.matrices.items():
                if blocks := self.blocks.get(node):
                    [blocks.element(line, step.first) for line in self._lines()]
                else:
                    list(self._elements(matrix, step))
        if self.few.extent == 1 and self.reductions:
            operands = _early_operands(self.few.node, self.reductions, self.product.depth)
            for step in steps:
                for _, depth in self._depths(step):
                    for node in operands:
                        self.evaluator.flat(node, depth)

    def _reduce(self, node: Node) -> None:
        """Compute a reduction over each vector, such as a norm's. Every team repeats it."""
        builder, evaluator, how = self.builder, self.evaluator, node.arg.combine
        start = builder.literal(identity(how, node.dtype), register_dtype(node.dtype))
        totals = builder.filled(node.label, start, self.few.extent)
        with self._steps() as steps, self._each_vector() as which:
            for step in steps:
                partial = builder.variable("partial", start)
                for _, depth in self._depths(step):
                    value = evaluator.flat(node.inputs[0], which * self.product.depth + depth)
                    builder.store(partial, None, combine(how, builder.load(partial), value))
                self._add(how, totals, self.which, builder.load(partial), step)
        self.teams.combine(how, totals)
        if self.few.extent == 1:
            total = storage.normalise(builder.load(totals, 0), node.dtype).named(node.label)
            evaluator.computed[node] = lambda: total
        else:
            evaluator.computed[node] = lambda: storage.normalise(
                builder.load(totals, self.which), node.dtype
            )

    def _add(self, how: str, array: Memory, slot: Operand, value: Value, step: _Step) -> None:
        before = self.builder.load(array, slot)
        self.builder.store(array, slot, step.pick(combine(how, before, value), before))

    def _vector(self, which: Index, step: _Step) -> Memory:
        """A step's elements of one of the vectors."""
        vector = self.builder.local("vector", register_dtype(self.product.dtype), self.run)
        for number, depth in self._depths(step):
            at = self.few.at(self.product.batch, which, depth)
            self.builder.store(vector, number, self.evaluator.value(self.few.node, at))
        return vector

    def _accumulate_blocks(self, step: _Step, sums: dict[Node, Memory]) -> None:
        builder, vector = self.builder, self._vector(ZERO, step)
        with builder.when(step.exists):
            runs = itertools.product(self.blocks.values(), self._lines())
            words = [word for blocks, line in runs for word in blocks.awaited(line, step.first)]
            zero = builder.zero_after(words).bitcast(dtypes.float32)
            for node, array in sums.items():
                for slot, line in enumerate(self._lines()):
                    total = builder.load(array, slot)
                    total = self.blocks[node].add_products(total, line, step.first, vector, zero)
                    builder.store(array, slot, total)

    def _accumulate(self, step: _Step, sums: dict[Node, Memory]) -> None:
        builder, lines = self.builder, self.tiling.lines
        zero = builder.literal(0, register_dtype(self.product.dtype))
        elements = {node: builder.local("matrix", zero.dtype, lines * self.run) for node in sums}
        for node, matrix in self.matrices.items():
            for slot, value in self._elements(matrix, step):
                builder.store(elements[node], slot, value)
        with self._each_vector() as which:
            vector = self._vector(which, step)
            for node, array in sums.items():
                with builder.loop(lines, "line", unroll=True) as line:
                    slot = self.which * lines + line
                    before = builder.load(array, slot)
                    total = builder.variable("total", before)
                    with builder.loop(self.run, "lane", unroll=True) as lane_:
                        element = builder.load(elements[node], line * self.run + lane_)
                        factors = element, builder.load(vector, lane_)
                        builder.store(total, None, multiply_add(*factors, builder.load(total)))
                    builder.store(array, slot, step.pick(builder.load(total), before))


def _early_operands(result: Node, awaited: Collection[Node], size: int) -> list[Node]:
    """The operands on the way from `awaited` to `result` that can be loaded before `awaited`."""
    late = set(awaited)
    operands: list[Node] = []
    for node in topological([result], stop=awaited):
        if not late.isdisjoint(node.inputs):
            late.add(node)
            operands += node.inputs if node.op is Op.ELEMENTWISE else ()
    return [node for node in operands if node not in late and node.size == size]


class _Epilogue:
    """Finishes a team's results, which are divided among its first members."""

    def __init__(self, main: _MatrixVector) -> None:
        self.main, self.builder, self.evaluator = main, main.builder, main.evaluator
        outputs = main.product.outputs
        self.outputs = [node for node in outputs if node.op is not Op.UPDATE]
        self.updates = [RoutedUpdate(self.evaluator, x) for x in outputs if x.op is Op.UPDATE]
        self.finishers = min(main.slots, main.teams.shuffled)
        self.held = main.slots // self.finishers

    def _place(self, number: Operand) -> tuple[Index, Value | None]:
        """The position of one of this thread's results, and whether it is to write it."""
        main, builder, lines = self.main, self.builder, self.main.tiling.lines
        member, count = main.teams.member, main.few.extent
        slot = builder.coerce(number) * self.finishers + member % self.finishers
        line, which = main.team * lines + slot % lines, slot // lines
        guard = all_of(
            member < self.finishers if main.teams.size > self.finishers else None,
            builder.below(line, main.extent, main.span),
            which < count if count * lines < main.slots else None,
        )
        pair = (
            builder.bind("which", builder.min(which, count - 1), count),
            builder.clamp("line", line, main.extent, main.span),
        )
        return main.product.position(*(pair if main.few.is_left else pair[::-1])), guard

    def start_loads(self) -> None:
        if self.held == 1:
            position, _ = self._place(0)
            for output in self.outputs:
                for node in _early_operands(output, self.main.matrices, output.size):
                    self.evaluator.flat(node, position)

    def finish(self, sums: dict[Node, Memory]) -> None:
        builder, evaluator = self.builder, self.evaluator
        with builder.loop(self.held, "result", unroll=True) as number:
            position, guard = self._place(number)
            for node, array in sums.items():
                total = storage.normalise(builder.load(array, number), node.dtype)
                evaluator.computed[node] = lambda total=total: total  # type: ignore[misc]
            if self.outputs:
                evaluator.store(self.outputs, lambda _: position, 1, guard)
            for update in self.updates:
                update.write(position, guard)
