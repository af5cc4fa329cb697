"""The routines of `lazyml/ir/sorts.py`: a bitonic network, and a pass of a radix sort.

Where the keys are stored, sizes are arguments, so one build serves all lengths and passes.
"""

from __future__ import annotations

import itertools

from lazyml.codegen.evaluate import Evaluator
from lazyml.codegen.kernel_builder import KernelBuilder
from lazyml.codegen.kernel_ir.builder import Operand, Value
from lazyml.codegen.kernel_ir.types import Memory
from lazyml.codegen.templates.teams import Teams
from lazyml.ir import dtypes
from lazyml.ir.node import Node, Op
from lazyml.ir.sizes import ceil_div, power_of_two_above
from lazyml.schedule.rewrites.sorting import short_row

#: A thread's words for counting 16 digits, two to a word. One is spare, to make the number odd.
_COUNTERS = 9


def _key(evaluator: Evaluator, node: Node, position: Value, exists: Value) -> Value:
    """A key of the operand, or else the largest, which stays behind all the others."""
    builder, source = evaluator.builder, node.inputs[0]
    at = builder.bind("position", builder.select(exists, position, 0), source.size)
    return builder.select(exists, evaluator.flat(source, at), dtypes.uint64.highest)


def sort(builder: KernelBuilder, node: Node) -> None:
    """A bitonic network. Rows are padded to a power of two, and short ones share a workgroup."""
    builder.generic |= node.inputs[0].op is Op.BUFFER
    (result,) = builder.outputs.values()
    length, block = node.shape[-1], short_row(builder.capabilities)
    rows, padded = node.size // length, power_of_two_above(length)
    threads = min(256, builder.capabilities.max_workgroup_size, block // 2)
    start = builder.launch(ceil_div(rows * padded, block), threads) * block
    row_count, row_length = builder.size(rows), builder.size(length)
    stages = builder.size(padded.bit_length() - 1)
    keys = builder.shared("keys", dtypes.uint64, block)

    def place(slot: Value) -> tuple[Value, Value]:
        """Where a slot's key lies in the tensor, and whether it is a key and not padding."""
        row, column = start + slot >> stages, start + slot & (1 << stages) - 1
        return row * row_length + column, (row < row_count) & (column < row_length)

    with builder.loop(block // threads, "turn") as turn:
        slot = turn * threads + builder.thread
        builder.store(keys, slot, _key(Evaluator(builder), node, *place(slot)))
    builder.barrier()

    most = block.bit_length() - 1
    with builder.loop(stages, "stage", at_most=most) as stage:
        with builder.loop(stage + 1, "step", at_most=most) as step:
            distance = (1 << stage - step).named("distance")
            # A stage opens by comparing mirror images, so that every comparison points one way.
            partner = builder.select(step.equals(0), distance * 2 - 1, distance)
            with builder.loop(block // 2 // threads, "turn") as turn:
                pair = turn * threads + builder.thread
                low = pair * 2 - (pair & distance - 1)
                _order(builder, keys, low.named("low"), (low ^ partner).named("high"))
            builder.barrier()

    with builder.loop(block // threads, "turn") as turn:
        slot = turn * threads + builder.thread
        position, real = place(slot)
        with builder.when(real):
            builder.store(result, position, builder.load(keys, slot))


def _order(builder: KernelBuilder, keys: Memory, low: Value, high: Value) -> None:
    first, second = builder.load(keys, low), builder.load(keys, high)
    with builder.when(second < first):
        builder.store(keys, low, second)
        builder.store(keys, high, first)


def radix_sort(builder: KernelBuilder, node: Node) -> None:
    """Sort a tile in shared memory, four bits at a time, and then write each digit's run."""
    builder.generic |= node.inputs[0].op is Op.BUFFER
    _Tile(builder, node).build()


class _Tile:
    def __init__(self, builder: KernelBuilder, node: Node) -> None:
        self.builder, self.node, self.how = builder, node, node.arg
        self.evaluator, self.length = Evaluator(builder), node.shape[-1]
        self.tiles = ceil_div(self.length, self.how.tile)
        units = node.size // self.length * self.tiles
        self.unit = builder.bind("tile", builder.launch(units, self.how.threads), units)
        self.teams = Teams(builder, self.how.threads, 1, adjacent=True)
        self.keys = builder.shared("keys", dtypes.uint64, self.how.tile)
        self.counters = builder.shared("counters", dtypes.uint32, _COUNTERS * self.how.threads)
        self.shift = builder.size(self.how.low % 32)

    def _digit(self, key: Value, shift: Value, bits: int) -> Value:
        word = key >> 32 if self.how.low >= 32 else key
        return (word.to(dtypes.uint32) >> shift & (1 << bits) - 1).named("digit")

    def build(self) -> None:
        builder, how, (result,) = self.builder, self.how, self.builder.outputs.values()
        row = builder.index(self.unit // self.tiles * self.length).named("row")
        first = builder.index(self.unit % self.tiles * how.tile).named("first")
        count = builder.size(self.length) - first
        with builder.loop(how.keys_each, "turn", unroll=True) as turn:
            slot = turn * how.threads + builder.thread
            key = _key(self.evaluator, self.node, row + first + slot, slot < count)
            builder.store(self.keys, slot, key)
        offsets = self._offsets() if self.tiles > 1 else None
        builder.barrier()
        with builder.loop(builder.size(how.bits // 4), "step", at_most=8) as step:
            self._sort_by(self.shift + step * 4)
        with builder.loop(how.keys_each, "turn", unroll=True) as turn:
            place = slot = turn * how.threads + builder.thread
            key = builder.load(self.keys, slot)
            if offsets is not None:
                place = slot + builder.load(offsets, self._digit(key, self.shift, how.bits))
            with builder.when(slot < count):
                builder.store(result, row + place, key)

    def _scan(self, values: list[Value]) -> tuple[list[Value], Value]:
        """The workgroup's sum before each of this thread's values, and its whole sum."""
        *own, mine = itertools.accumulate(values, initial=self.builder.coerce(0))
        before, total = self.teams.scan("add", mine, self.builder.coerce(0))
        return [before + value for value in own], total

    def _offsets(self) -> Memory:
        """For each digit, how far its keys move from the sorted tile to their places in the row."""
        builder, digits, (_, counts, ends) = self.builder, 1 << self.how.bits, self.node.inputs
        offsets, each = builder.shared("offsets", dtypes.uint32, digits), digits // self.how.threads
        thread = builder.bind("thread", builder.thread, self.how.threads)
        own = [thread * each + at for at in range(each)]
        earlier, elsewhere = [], []
        for digit in own:
            line = (self.unit // self.tiles * digits + digit) * self.tiles
            here, so_far, in_row = (
                self.evaluator.flat(*where).to(dtypes.uint32)
                for where in (
                    (counts, self.unit * digits + digit),
                    (ends, line + self.unit % self.tiles),
                    (ends, line + (self.tiles - 1)),
                )
            )
            earlier.append(so_far - here)
            elsewhere.append(in_row - here)
        for digit, equal, lower in zip(own, earlier, self._scan(elsewhere)[0], strict=True):
            builder.store(offsets, builder.index(digit), lower + equal)
        return offsets

    def _sort_by(self, shift: Value) -> None:
        """A counting sort by four bits. Each thread counts a run of keys in counters of its own.

        Those lie by digit and then by thread, so their running sum is where each key belongs.
        """
        builder, counters, thread = self.builder, self.counters, self.builder.thread
        threads, each = self.how.threads, self.how.keys_each

        def counter(key: Value) -> tuple[Value, Value]:
            digit = self._digit(key, shift, 4)
            return (digit & 7) * threads + thread, (digit & 8) << 1

        def half(word: Value, low: Operand) -> Value:
            return word >> low & 0xFFFF

        keys = builder.local("run", dtypes.uint64, each)
        ranks = builder.local("ranks", dtypes.uint32, each)
        for line in range(_COUNTERS):
            builder.store(counters, line * threads + thread, 0)
        with builder.loop(each, "turn", unroll=True) as turn:
            builder.store(keys, turn, builder.load(self.keys, thread * each + turn))
        with builder.loop(each, "turn", unroll=True) as turn:
            at, low = counter(builder.load(keys, turn))
            word = builder.load(counters, at)
            builder.store(ranks, turn, half(word, low))
            builder.store(counters, at, word + (1 << low))
        builder.barrier()
        places = [thread * _COUNTERS + at for at in range(_COUNTERS)]
        sums, total = self._scan([builder.load(counters, place) for place in places])
        for place, value in zip(places, sums, strict=True):
            builder.store(counters, place, value + (total << 16))  # digits 8-15 follow all of 0-7
        builder.barrier()
        with builder.loop(each, "turn", unroll=True) as turn:
            at, low = counter(key := builder.load(keys, turn))
            place = half(builder.load(counters, at), low) + builder.load(ranks, turn)
            builder.store(self.keys, place, key)
        builder.barrier()
