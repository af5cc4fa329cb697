"""A pass of a Fourier transform (`ir/fourier.py`). A workgroup takes whole lines.

It runs Stockham's algorithm again, in *stages* whose butterflies fit a thread's registers. The
first loads, the last stores, and between stages the numbers change threads through shared memory.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from lazyml.codegen.evaluate import Coordinates, Evaluator
from lazyml.codegen.kernel_builder import KernelBuilder
from lazyml.codegen.kernel_ir.builder import Value, all_of
from lazyml.codegen.kernel_ir.types import Memory
from lazyml.codegen.math.butterflies import Complex, butterfly, twiddled
from lazyml.ir.fourier import (
    FourierPass,
    most_threads,
    numbers_in_thread,
    numbers_in_workgroup,
    radices,
    registers_for,
)
from lazyml.ir.index import Index, ravel, unravel
from lazyml.ir.node import Node
from lazyml.ir.sizes import ceil_div, power_of_two_below, round_up

_BANKS = 32
#: Threads should touch so many neighbouring bytes together, and at least a quarter as many.
_RUN_BYTES = 128
#: The threads of a workgroup whose lines are short.
_THREADS = 128


class Tiling(NamedTuple):
    #: The lines of a workgroup.
    lines: int
    #: The numbers that a thread holds, and so the largest radix.
    numbers: int


class _Stage(NamedTuple):
    radix: int
    #: The product of the radices before it.
    done: int
    #: Consecutive threads take this many lines, before they go on to the next butterfly of each.
    width: int


class _Butterfly(NamedTuple):
    """The one that a thread works on in a turn."""

    #: Where its numbers begin in the thread's array.
    first: Value
    #: Its line in the workgroup, and its number in that line.
    line: Value
    number: Value
    #: False for a spare thread, which repeats another's work and stores nothing.
    is_own: Value | None


class _Layout(NamedTuple):
    """Where numbers lie in shared memory: with a gap after each block, to spread over the banks."""

    #: So many lines are interleaved.
    width: int
    block: int
    gap: int
    #: The places that each such set of lines takes.
    pitch: int

    def offset(self, at: int) -> int:
        return (at + at // self.block * self.gap) * self.width

    def place(self, line: Value, at: Value) -> Value:
        within = (at + at // self.block * self.gap) * self.width + line % self.width
        return line // self.width * self.pitch + within


def fourier_pass(builder: KernelBuilder, node: Node) -> None:
    _Pass(builder, node).build()


class _Pass:
    def __init__(self, builder: KernelBuilder, node: Node) -> None:
        self.builder, self.evaluator, self.dtype = builder, Evaluator(builder), node.dtype
        self.how: FourierPass = node.arg
        (self.operand,) = node.inputs
        shape, axis = self.operand.shape, self.how.axis
        self.axis = len(shape) + axis
        self.length: int = self.how.radix
        self.step = shape[axis] // self.length
        self.lines_shape = (*shape[:axis], self.step, *shape[axis + 1 : -1])
        self.all_lines = math.prod(self.lines_shape)
        #: So many consecutive lines lie side by side in the operand, and in the result.
        self.neighbours = [n * math.prod(shape[axis + 1 : -1]) for n in (self.step, self.how.done)]
        self.run = _RUN_BYTES // (2 * self.dtype.itemsize)

        default = self._default_tiling()
        self.tiling: Tiling = builder.choose(default, lambda: self._other_tilings(default))
        self.lines: int = self.tiling.lines
        self.stages = self._stages(self.tiling)
        self.threads = self._threads(self.tiling.numbers)
        self.first_line = builder.launch(ceil_div(self.all_lines, self.lines), self.threads)
        self.first_line *= self.lines

    # Sizes

    def _default_tiling(self) -> Tiling:
        capabilities = self.builder.capabilities
        numbers = numbers_in_thread(capabilities, self.dtype)
        spread = power_of_two_below(self.all_lines // capabilities.compute_units)
        lines = min(power_of_two_below(_THREADS * numbers // self.length), spread)
        lines = max(lines, min(max(self.neighbours), self.run))
        most = numbers_in_workgroup(capabilities, self.dtype) // self.length
        lines = min(lines, power_of_two_below(most))
        # Only one workgroup of 512 threads runs at a time, so nothing would hide its waits.
        is_large = lines * self.length > 256 * numbers and not capabilities.emulated
        registers = registers_for(2 * numbers, self.dtype)
        if is_large and registers < 256 and capabilities.holds(registers, 256):
            numbers *= 2
        while True:
            few = min(*self.neighbours, lines)
            tiling = Tiling(lines // few * few, numbers)
            shared = self._shared_length(tiling) * self.dtype.itemsize
            if lines == 1 or shared <= capabilities.max_shared_bytes:
                return tiling
            lines //= 2

    def _other_tilings(self, default: Tiling) -> Iterator[Tiling]:
        for lines in (default.lines // 2, default.lines, default.lines * 2):
            yield from (Tiling(lines, numbers) for numbers in (8, 16, 32) if lines)

    def _stages(self, tiling: Tiling) -> list[_Stage]:
        """Where butterflies would load or store too few neighbours, a stage of radix 1 does."""
        lines, factors = tiling.lines, list(radices(self.length, tiling.numbers))
        first, last = (lines if n >= lines else math.gcd(n, lines) for n in self.neighbours)

        def is_scattered(neighbours: int, radix: int) -> bool:
            return neighbours < lines and neighbours * (self.length // radix) < self.run // 4

        if is_scattered(self.neighbours[0], factors[0]):
            factors.insert(0, 1)
        if is_scattered(self.neighbours[1], factors[-1]):
            factors.append(1)
        widths = [first] * (len(factors) - 1) + [last]
        return [_Stage(n, math.prod(factors[:at]), widths[at]) for at, n in enumerate(factors)]

    def _threads(self, numbers: int) -> int:
        """So many that none holds more than `numbers`, if the device allows it."""
        most = most_threads(self.builder.capabilities, self.dtype, numbers)
        needs = (
            max(ceil_div(self._count(stage), max(held // stage.radix, 1)) for stage in self.stages)
            for held in itertools.count(numbers)
        )
        return min(round_up(next(threads for threads in needs if threads <= most), 32), most)

    def _count(self, stage: _Stage) -> int:
        """The butterflies of a stage in a workgroup."""
        return self.lines * self.length // stage.radix

    def _layout(self, writer: _Stage, reader: _Stage) -> _Layout:
        """A butterfly's results lie in one block, and its operands whole blocks apart."""
        width = writer.width if writer.width == reader.width else 1
        merged = writer.done * writer.radix
        rest = self.length // (merged * reader.radix)
        block = merged * math.gcd(rest, max(_BANKS // (merged * width), 1))
        collides = writer.radix % 2 == 0 and writer.done * width < _BANKS
        layout = _Layout(width, block, writer.done * collides, 0)
        crosses_lines = writer.width != reader.width or writer.radix == 1
        return layout._replace(pitch=layout.offset(self.length) | crosses_lines)

    def _shared_length(self, tiling: Tiling) -> int:
        layouts = itertools.starmap(self._layout, itertools.pairwise(self._stages(tiling)))
        return max((tiling.lines // x.width * x.pitch for x in layouts), default=0)

    # Code

    def build(self) -> None:
        held = self._load(self.stages[0])
        if len(self.stages) > 1:
            shared = self.builder.shared("exchange", self.dtype, self._shared_length(self.tiling))
        for stage, following in itertools.pairwise(self.stages):
            with self._turns(stage) as at:
                for slot, value in enumerate(itertools.chain(*self._results(stage, held, at))):
                    self.builder.store(held, at.first + slot, value)
            held = self._exchange(held, shared, stage, following)
        self._store(self.stages[-1], held)

    def _array(self, stage: _Stage) -> Memory:
        turns = ceil_div(self._count(stage), self.threads)
        return self.builder.local("held", self.dtype, turns * stage.radix * 2)

    @contextlib.contextmanager
    def _turns(self, stage: _Stage) -> Iterator[_Butterfly]:
        builder, count, width = self.builder, self._count(stage), stage.width
        with builder.loop(ceil_div(count, self.threads), "turn", unroll=True) as turn:
            which, is_own = turn * self.threads + builder.thread, None
            if count % self.threads:
                which, is_own = builder.min(which, count - 1), which < count
            in_line = self.length // stage.radix
            line = which % width
            if width < self.lines:
                line += which // (width * in_line) * width
            number = which // width % in_line
            yield _Butterfly(turn * stage.radix * 2, line.named("line"), number, is_own)

    def _line(self, at: _Butterfly) -> Coordinates:
        """The coordinates of a line, with `j` along the axis."""
        line = self.builder.clamp("line", self.first_line + at.line, self.all_lines, self.lines)
        return unravel(line, self.lines_shape)

    def _along(self, line: Coordinates, place: Index) -> Coordinates:
        return (*line[: self.axis], place, *line[self.axis + 1 :])

    def _load(self, stage: _Stage) -> Memory:
        builder, evaluator, held = self.builder, self.evaluator, self._array(stage)
        apart = self.length // stage.radix
        with self._turns(stage) as at:
            line, number = self._line(at), builder.bind("butterfly", at.number, apart)
            with builder.loop(stage.radix, "operand", unroll=True, transparent=True) as operand:
                within = number + builder.bind("operand", operand, stage.radix) * apart
                place = self._along(line, line[self.axis] + within * self.step)
                with evaluator.lanes(2) as part:
                    value = evaluator.value(self.operand, (*place, part))
                    # With the parts swapped before and after it, a transform is its inverse.
                    slot = 1 - evaluator.lane if self.how.inverse else evaluator.lane
                    builder.store(held, at.first + operand * 2 + slot, value)
        return held

    def _results(self, stage: _Stage, held: Memory, at: _Butterfly) -> list[Complex]:
        """The twiddles are those that the stage would have as a pass of the whole transform."""
        builder, done = self.builder, self.how.done
        parts = [builder.load(held, at.first + slot) for slot in range(stage.radix * 2)]
        numbers = list(map(Complex, parts[::2], parts[1::2]))
        if done * stage.done > 1:
            earlier = builder.index(self._line(at)[self.axis] % done)
            number = at.number % stage.done * done + earlier
            numbers = twiddled(numbers, number, done * stage.done * stage.radix)
        return butterfly(numbers)

    def _exchange(self, held: Memory, shared: Memory, writer: _Stage, reader: _Stage) -> Memory:
        """Move the real parts and then the imaginary ones, which halves the shared memory."""
        builder, layout, taken = self.builder, self._layout(writer, reader), self._array(reader)
        for part in (0, 1):
            if part or writer is not self.stages[0]:
                builder.barrier()
            with self._turns(writer) as at, builder.when(at.is_own):
                start = layout.place(at.line, _first_result(at.number, writer))
                with builder.loop(writer.radix, "result", unroll=True) as k:
                    value = builder.load(held, at.first + k * 2 + part)
                    builder.store(shared, start + k * (writer.done * layout.width), value)
            builder.barrier()
            with self._turns(reader) as at:
                start = layout.place(at.line, at.number)
                with builder.loop(reader.radix, "operand", unroll=True) as k:
                    place = start + k * layout.offset(self.length // reader.radix)
                    builder.store(taken, at.first + k * 2 + part, builder.load(shared, place))
        return taken

    def _store(self, stage: _Stage, held: Memory) -> None:
        builder, how = self.builder, self.how
        ((result, buffer),) = builder.outputs.items()
        with self._turns(stage) as at:
            results, line = self._results(stage, held, at), self._line(at)
            j, number = line[self.axis], builder.bind("butterfly", at.number, stage.done)
            start = j // how.done * (how.done * how.radix) + j % how.done + number * how.done
            exists = builder.below(self.first_line + at.line, self.all_lines, self.lines)
            with builder.when(all_of(at.is_own, exists)):
                for k, value in enumerate(results):
                    place = start + k * stage.done * how.done
                    if place.low >= how.kept:
                        break
                    wanted = (value[::-1] if how.inverse else value)[: how.parts]
                    parts = [part if how.scale == 1 else part * how.scale for part in wanted]
                    position = builder.index(ravel(self._along(line, place), result.shape[:-1]))
                    is_kept = builder.guard([how.kept - 1 - place] * (place.high >= how.kept))
                    with builder.when(is_kept):
                        builder.store(buffer, position, builder.vector(parts))


def _first_result(number: Value, stage: _Stage) -> Value:
    """Where in its line a butterfly's first result belongs."""
    return number // stage.done * (stage.done * stage.radix) + number % stage.done
