"""The routines of `lazyml/ir/totals.py`. A team walks through a block in rounds."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from lazyml.codegen import storage
from lazyml.codegen.evaluate import Evaluator
from lazyml.codegen.functions import combine
from lazyml.codegen.kernel_builder import KernelBuilder
from lazyml.codegen.kernel_ir.builder import Value
from lazyml.codegen.kernel_ir.operations import AtomicKind
from lazyml.codegen.kernel_ir.types import Memory, register_dtype
from lazyml.codegen.templates.teams import Teams
from lazyml.ir import dtypes
from lazyml.ir.dtypes import Number
from lazyml.ir.elementwise import identity
from lazyml.ir.node import Node
from lazyml.ir.sizes import ceil_div, power_of_two_above, power_of_two_below

#: The neighbours that a thread takes in a round.
_EACH = 8


class _Walk:
    """Launches a team for each block of a routine's rows. If `alone`, each has a workgroup."""

    def __init__(self, builder: KernelBuilder, node: Node, alone: bool) -> None:
        self.builder, self.evaluator, limits = builder, Evaluator(builder), builder.capabilities
        self.length, block = node.inputs[0].shape[-1], node.arg.block
        self.blocks, self.width = ceil_div(self.length, block), 1 if self.length % 4 else 4
        most = min(64 if limits.emulated else 256, limits.max_workgroup_size)
        most = power_of_two_below(min(most, limits.max_shared_bytes // (12 * _EACH)))
        size = most if alone else min(most, power_of_two_above(ceil_div(block, _EACH)))
        self.teams = Teams(builder, size, max(1, most // 2 // size), adjacent=True)
        self._rounds = ceil_div(min(block, self.length), size * _EACH)

        rows, count = node.inputs[0].size // self.length, self.teams.count
        workgroup = builder.launch(ceil_div(rows * self.blocks, count), self.teams.threads)
        unit = workgroup * count + self.teams.team
        self.exists = builder.below(unit, rows * self.blocks, count)
        #: The team's block among those of all rows.
        self.unit = builder.clamp("unit", unit, rows * self.blocks, count)
        self.row_start = self.unit // self.blocks * self.length
        self.start = builder.index(self.unit % self.blocks * block).named("start")
        self.stop = builder.min(self.start + builder.size(block), builder.size(self.length))

    @contextlib.contextmanager
    def rounds(self) -> Iterator[Value]:
        """Loop over the block, and yield the column at which the round starts."""
        with self.builder.loop(self.builder.size(self._rounds), "round", at_most=self._rounds) as n:
            yield (self.start + n * (self.teams.size * _EACH)).named("first")

    def load(self, source: Node, first: Value, fill: Number | None = None) -> list[Value]:
        """This thread's elements of a round, with `fill` or any of them past the block's end."""
        builder, evaluator, width = self.builder, self.evaluator, self.width
        array = builder.local("elements", register_dtype(source.dtype), _EACH)
        with builder.loop(_EACH // width, "part", unroll=True) as part:
            column = first + self.teams.member * _EACH + part * width
            vector = builder.min(column, self.stop - 1) // width
            position = self.row_start + builder.bind("vector", vector, self.length // width) * width
            with evaluator.lanes(width) as lane:
                value = evaluator.flat(source, position + lane)
                value = value if fill is None else builder.select(column < self.stop, value, fill)
                builder.store(array, part * width + evaluator.lane, value)
        return [builder.load(array, at) for at in range(_EACH)]

    def store(self, result: Node, first: Value, values: list[Value]) -> None:
        """Write this thread's elements of a round."""
        builder, buffer, size = self.builder, self.builder.outputs[result], self.teams.size
        if self.width > 1:
            for at in range(0, _EACH, self.width):
                column = first + self.teams.member * _EACH + at
                place = (builder.index(self.row_start) + column) // self.width
                with builder.when(column < self.stop, self.exists):
                    builder.store(buffer, place, builder.vector(values[at : at + self.width]))
            return
        # Single stores are quick only if neighbouring threads write neighbours.
        pitch = _EACH + 1
        staged = builder.shared("staged", values[0].dtype, self.teams.threads * pitch)
        builder.barrier()
        for at, value in enumerate(values):
            builder.store(staged, builder.thread * pitch + at, value)
        builder.barrier()
        with builder.loop(_EACH, "turn", unroll=True) as turn:
            slot = turn * size + self.teams.member
            value = builder.load(staged, self.teams.team * (size * pitch) + slot + slot // _EACH)
            with builder.when(first + slot < self.stop, self.exists):
                builder.store(buffer, builder.index(self.row_start) + first + slot, value)

    def running(self, how: str, values: list[Value], start: Value) -> tuple[list[Value], Value]:
        """The team's total before each of this thread's values and after its last, and in all."""
        own = [start]
        for value in values:
            own.append(combine(how, own[-1], value))
        before, total = self.teams.scan(how, own[-1], start)
        return [combine(how, before, value) for value in own], total


def _result(builder: KernelBuilder) -> Memory:
    (buffer,) = builder.outputs.values()
    return buffer


def accumulate(builder: KernelBuilder, node: Node) -> None:
    walk, how, (result,) = _Walk(builder, node, alone=False), node.arg.combine, builder.outputs
    evaluator, register = walk.evaluator, register_dtype(node.dtype)
    start = builder.literal(neutral := identity(how, node.dtype), register)
    given = [evaluator.flat(before, walk.unit) for before in node.inputs[1:]]
    carried = builder.variable("carried", given[0] if given else start)
    with walk.rounds() as first:
        running, total = walk.running(how, walk.load(node.inputs[0], first, neutral), start)
        earlier = builder.load(carried)
        builder.store(carried, None, combine(how, earlier, total))
        totals = [storage.normalise(combine(how, earlier, x), node.dtype) for x in running[1:]]
        walk.store(result, first, [storage.encode(value, node.dtype) for value in totals])


def compact(builder: KernelBuilder, node: Node) -> None:
    """A round's positions are gathered in shared memory, so that neighbours write neighbours."""
    walk, (flags, ends) = _Walk(builder, node, alone=True), node.inputs
    threads, row = walk.teams.size, builder.index(walk.row_start)
    staged = builder.shared("positions", dtypes.uint32, threads * _EACH)
    previous = builder.bind("previous", builder.max(builder.index(walk.unit), 1) - 1, ends.size)
    before = walk.evaluator.flat(ends, previous).to(dtypes.uint32)
    found = builder.variable("found", builder.select(walk.start.equals(0), 0, before))
    with walk.rounds() as first:
        are_set = walk.load(flags, first, False)
        ones = [flag.to(dtypes.uint32) for flag in are_set]
        ranks, total = walk.running("add", ones, builder.coerce(0))
        builder.barrier()
        for at, is_set in enumerate(are_set):
            with builder.when(is_set):
                builder.store(staged, ranks[at], first + builder.thread * _EACH + at)
        builder.barrier()
        earlier = builder.load(found)
        with builder.loop(_EACH, "turn", unroll=True) as turn:
            slot = turn * threads + builder.thread
            # Each flag that is not set puts a zero behind the last position, from the row's end.
            behind = builder.size(walk.length - 1) - (first - earlier) - (slot - total)
            position = builder.select(slot < total, builder.load(staged, slot), 0)
            place = row + builder.select(slot < total, earlier + slot, behind)
            with builder.when(first + slot < walk.stop):
                builder.store(_result(builder), place, position.to(dtypes.int32))
        builder.store(found, None, earlier + total)


def tally(builder: KernelBuilder, node: Node) -> None:
    walk, count = _Walk(builder, node, alone=True), node.arg.bins
    threads = walk.teams.size
    sums = builder.shared("sums", dtypes.int32, power_of_two_above(count))

    @contextlib.contextmanager
    def own_bins() -> Iterator[Value]:
        turns = ceil_div(count, threads)
        with builder.loop(builder.size(turns), "turn", at_most=turns) as turn:
            with builder.when(builder.below(at := turn * threads + builder.thread, count, threads)):
                yield at

    with own_bins() as at:
        builder.store(sums, at, 0)
    builder.barrier()
    with walk.rounds() as first:
        bins, weights = walk.load(node.inputs[0], first, -1), walk.load(node.inputs[1], first)
        for chosen, weight in zip(bins, weights, strict=True):
            with builder.when(chosen >= 0):
                builder.atomic(AtomicKind.ADD, sums, chosen.to(dtypes.uint32), weight)
    builder.barrier()
    with own_bins() as at:
        place = builder.index(walk.unit * count) + at
        builder.store(_result(builder), place, builder.load(sums, at))
