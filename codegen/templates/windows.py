"""Reductions over windows that slide on a channels-last image: pooling and depthwise convolution.

Neighbouring windows overlap, so a thread takes a block of neighbouring results. Its taps are
written out one by one with constant offsets. The index algebra then finds the loads that results
share, and the taps that can never meet padding or a gap between strides.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lazyml.codegen import storage
from lazyml.codegen.evaluate import Coordinates, Evaluator
from lazyml.codegen.functions import combine
from lazyml.codegen.kernel_builder import KernelBuilder
from lazyml.codegen.kernel_ir.builder import Value
from lazyml.codegen.kernel_ir.types import Memory, register_dtype, register_words
from lazyml.codegen.templates.vectors import vector_width
from lazyml.ir import dtypes
from lazyml.ir.elementwise import identity
from lazyml.ir.index import ZERO, Index, ravel, unravel, variable
from lazyml.ir.node import Node, Op
from lazyml.ir.sizes import ceil_div, largest_divisor
from lazyml.ir.views import Shape, View

_THREADS = 128
#: The most partial results of a thread, and the registers that it needs beside them.
_MAX_PARTIALS, _BESIDE_PARTIALS = 64, 56
#: The most taps that are written out for a block.
_MAX_TAPS = 64
#: A thread reduces no more than this alone.
_LONGEST = 1024


class Blocks(NamedTuple):
    """How much of each axis of the reductions' input a thread takes at once."""

    sizes: Shape
    threads: int = _THREADS


def _first_window(node: Node) -> tuple[View, Coordinates] | None:
    """A view of windows that `node` reads, and where, in terms of `axis0`, `axis1` and so on."""
    at = tuple(variable(f"axis{n}", extent) for n, extent in enumerate(node.shape))
    pending, seen = [(node, at)], set()
    while pending:
        node, at = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        if node.op is Op.ELEMENTWISE:
            pending += [(source, at) for source in node.inputs if source.shape]
        elif node.op is Op.VIEW and node.arg.kind in ("window", "unwindow"):
            return node.arg, at
        elif node.op is Op.VIEW and len(node.inputs) == 1:
            pending.append((node.inputs[0], node.arg.apply(at)[0]))
    return None


def choose(builder: KernelBuilder, least_threads: int) -> Blocks | None:
    """The blocks for a kernel of reductions, or None if the row kernel suits it better.

    Blocks grow only while each compute unit keeps `least_threads`.
    """
    kernel, limits = builder.kernel, builder.capabilities
    assert kernel.leader is not None
    frame, source, reduced = kernel.frame, kernel.leader.inputs[0], kernel.leader.arg.axes
    if (
        builder.generic
        or frame.rows_are_contiguous
        or frame.length > _LONGEST
        or any(node.size != frame.rows for node in kernel.outputs)
        or (found := _first_window(source)) is None
    ):
        return None
    (view, at), shape = found, source.shape
    kept = {f"axis{n}": n for n, extent in enumerate(shape) if n not in reduced and extent > 1}
    channels = kept.pop(next(reversed(kept)))
    words = sum(register_words(node.dtype) for node in kernel.nodes if node.op is Op.REDUCE)
    sizes = [1] * len(shape)

    def fits(axis: int, size: int) -> bool:
        results = math.prod(sizes) // sizes[axis] * size
        return (
            shape[axis] % size == 0
            and results * words <= _MAX_PARTIALS
            and frame.rows // results >= least_threads * limits.compute_units
            and limits.holds(results * words + _BESIDE_PARTIALS, _THREADS)
        )

    def grow(axis: int, *candidates: int) -> None:
        sizes[axis] = next((size for size in candidates if fits(axis, size)), sizes[axis])

    taps = [kept.get(tap.text) for tap in at[-len(view.parameters) :]]
    width = vector_width((*kernel.inputs, *kernel.outputs), shape[channels])
    # In a weight's gradient the taps are kept, and sharing their loads is worth more than width.
    grow(channels, width if taps[-1] is None else min(width, 4))
    if sizes[channels] == 1:
        return None
    for window, tap in reversed(list(zip(view.parameters, taps, strict=True))):
        axis = next((kept[name] for name in at[window.axis].names if name in kept), None)
        if tap is not None:
            grow(tap, shape[tap])
        elif axis is None:
            continue
        elif view.kind == "unwindow" and window.stride > 1:
            grow(axis, window.stride)
        elif window.size > window.stride and window.dilation == 1:
            grow(axis, *{1: (2, 3, 5, 7), 2: (2,)}.get(math.prod(sizes) // sizes[channels], ()))
    # Compilers start the loads of all these taps together, and each holds a few registers.
    taps_at_once = _MAX_TAPS if limits.registers is None else min(_MAX_TAPS, limits.registers // 4)
    room = taps_at_once * sizes[channels] // math.prod(sizes)
    for axis in reversed(reduced):
        sizes[axis] = largest_divisor(shape[axis], room)
        room = room // shape[axis]
    return Blocks(tuple(sizes))


def build(builder: KernelBuilder, blocks: Blocks) -> None:
    _WindowKernel(builder, blocks).build()


class _WindowKernel:
    def __init__(self, builder: KernelBuilder, blocks: Blocks) -> None:
        leader = builder.kernel.leader
        assert leader is not None
        self.builder, self.evaluator, self.sizes = builder, Evaluator(builder), blocks.sizes
        self.shape, self.result, self.reduced = (
            leader.inputs[0].shape,
            leader.shape,
            leader.arg.axes,
        )
        block = [1 if axis in self.reduced else size for axis, size in enumerate(self.sizes)]
        counts = [extent // size for extent, size in zip(self.result, block, strict=True)]
        self.channels = max(axis for axis, extent in enumerate(self.result) if extent > 1)
        self.width = block[self.channels]

        count, threads = math.prod(counts), blocks.threads
        thread = builder.launch(ceil_div(count, threads), threads) * threads + builder.thread
        with builder.when(thread >= count):
            builder.finish()
        numbers = unravel(builder.bind("block", thread, count), counts)
        corner = [
            builder.bind("first", builder.index(number), extent) * size
            for number, extent, size in zip(numbers, counts, block, strict=True)
        ]
        block[self.channels] = 1
        #: The coordinates of each of the thread's vectors of results.
        self.places = [_moved(corner, by) for by in itertools.product(*map(range, block))]
        self.partials: dict[Node, list[Memory]] = {}

    def build(self) -> None:
        kernel = self.builder.kernel
        for node in kernel.nodes:
            if node.op is Op.REDUCE:
                self._reduce(node)
        for number, place in enumerate(self.places):
            self._provide(number)
            first = ravel(place, self.result)
            self.evaluator.store(kernel.outputs, first.__add__, self.width)

    def _provide(self, number: int) -> None:
        """Give the evaluator the finished reductions of one of the thread's places."""
        for node, partials in self.partials.items():
            self.evaluator.computed[node] = functools.partial(self._total, node, partials[number])

    def _total(self, node: Node, partial: Memory) -> Value:
        return storage.normalise(self.builder.load(partial, self.evaluator.lane), node.dtype)

    @contextlib.contextmanager
    def _taps(self) -> Iterator[list[Coordinates]]:
        """Loop over the reduced axes. Yields the offsets of the taps that one round takes."""
        builder, first = self.builder, [ZERO] * len(self.shape)
        with contextlib.ExitStack() as loops:
            for axis in self.reduced:
                rounds = self.shape[axis] // self.sizes[axis]
                counter = loops.enter_context(builder.loop(rounds, "round"))
                first[axis] = builder.bind("round", counter, rounds) * self.sizes[axis]
            steps = (range(n if axis in self.reduced else 1) for axis, n in enumerate(self.sizes))
            yield [_moved(first, by) for by in itertools.product(*steps)]

    def _reduce(self, node: Node) -> None:
        builder, evaluator = self.builder, self.evaluator
        start = builder.literal(identity(node.arg.combine, node.dtype), register_dtype(node.dtype))
        partials = [builder.filled(node.label, start, self.width) for _ in self.places]
        with self._taps() as taps:
            for tap in taps:
                with evaluator.lanes(self.width) as lane:
                    for number, partial in enumerate(partials):
                        self._provide(number)
                        position = ravel(_moved(self.places[number], tap), self.shape) + lane
                        total = self._combined(
                            node, builder.load(partial, evaluator.lane), position
                        )
                        builder.store(partial, evaluator.lane, total)
        self.partials[node] = partials

    def _combined(self, node: Node, total: Value, position: Index) -> Value:
        """`total` with one more element of a reduction's input."""
        (source,), how, evaluator = node.inputs, node.arg.combine, self.evaluator
        is_product = source.op is Op.ELEMENTWISE and source.arg == "multiply"
        if is_product and how == "add" and node.dtype is dtypes.float32:
            left, right = (evaluator.flat(factor, position) for factor in source.inputs)
            return self.builder.fma(left, right, total)
        value = evaluator.flat(source, position)
        return total if how == "add" and value.constant == 0 else combine(how, total, value)


def _moved(at: Sequence[Index], by: Sequence[Index | int]) -> Coordinates:
    return tuple(coordinate + offset for coordinate, offset in zip(at, by, strict=True))
