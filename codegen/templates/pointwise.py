"""Kernels in which every element is independent: elementwise work, updates and scatters."""

from __future__ import annotations

import math
from typing import NamedTuple

from lazyml.codegen import storage
from lazyml.codegen.evaluate import Evaluator, trace_views
from lazyml.codegen.functions import combine
from lazyml.codegen.kernel_builder import KernelBuilder
from lazyml.codegen.kernel_ir.builder import Value
from lazyml.codegen.kernel_ir.operations import AtomicKind
from lazyml.codegen.kernel_ir.types import Memory, register_words
from lazyml.codegen.templates.vectors import vector_width
from lazyml.errors import DeviceLimitError
from lazyml.ir import dtypes
from lazyml.ir.index import Index, ravel, unravel, variable
from lazyml.ir.node import Node, Op
from lazyml.ir.sizes import ceil_div
from lazyml.schedule.kernel import Kernel

#: From this many elements, an odd count is worth a vector part and a scalar tail.
_LARGE = 1 << 16
#: A subgroup covers several lines that are shorter than this, with no help.
_SHORTEST_LINE = 24
#: The registers for addresses, scalars and intermediate values.
_BESIDE_OPERANDS = 56


class _Spread(NamedTuple):
    """The variant of a pointwise kernel: how its elements are spread over threads."""

    threads: int
    #: If not, a thread takes one element.
    vectors: bool = True
    #: Whether loads that are not aligned make a thread take elements a workgroup apart.
    interleaves: bool = True


def _spread(builder: KernelBuilder) -> _Spread:
    threads = min(256, builder.capabilities.max_workgroup_size)
    others = [_Spread(threads, vectors=False), *map(_Spread, (64, 128, 512, 1024))]
    if _is_shifted(builder.kernel):
        others.append(_Spread(threads, interleaves=False))
    return builder.choose(_Spread(threads), lambda: others)


class _Part(NamedTuple):
    """A range of the elements of outputs that have one size."""

    outputs: list[Node]
    start: int
    vectors: int
    width: int
    #: If not 0, the elements form lines of this many vectors, and a workgroup takes a patch.
    line: int = 0
    #: How far apart a thread's elements are.
    spacing: int = 1

    def workgroups(self, threads: int) -> int:
        if not self.line:
            return ceil_div(self.vectors, threads)
        down, across = _patch(self, threads)
        return ceil_div(self.vectors // self.line, down) * ceil_div(self.line, across)


def pointwise(builder: KernelBuilder) -> None:
    """Compute elementwise outputs. Those of different sizes get different ranges of workgroups."""
    kernel = builder.kernel
    by_size: dict[int, list[Node]] = {}
    for node in kernel.outputs:
        by_size.setdefault(node.size, []).append(node)
    parts, (threads, vectors, interleaves) = [], _spread(builder)
    for size, outputs in by_size.items():
        if not vectors:
            parts.append(_Part(outputs, 0, size, 1))
            continue
        if size >= _LARGE and (line := _transposed_line(kernel, size)):
            width = _width(builder, outputs, line, threads)
            parts.append(_Part(outputs, 0, size // width, width, line // width))
            continue
        spacing = threads if interleaves and size >= _LARGE and _is_shifted(kernel) else 1
        tail = size % (4 * spacing) if size >= _LARGE else 0
        width = _width(builder, outputs, (size - tail) // spacing, threads)
        parts.append(_Part(outputs, 0, (size - tail) // width, width, spacing=spacing))
        if tail:
            parts.append(_Part(outputs, size - tail, tail, 1))

    counts = [part.workgroups(threads) for part in parts]
    thread = builder.launch(sum(counts), threads) * threads + builder.thread
    for number, part in enumerate(parts):
        first = sum(counts[:number]) * threads
        own = thread - builder.size(first) if number else thread
        # Threads of earlier parts have wrapped around, so one comparison covers both ends.
        if part.line:
            with builder.when(own < builder.size(counts[number] * threads)):
                _run_patch(builder, part, own // threads, threads)
        else:
            _run_part(builder, part, own)


def _width(builder: KernelBuilder, outputs: list[Node], extent: int, threads: int) -> int:
    """The widest vector of which a thread holds one for each operand, as an optimiser has many."""
    inputs = builder.kernel.inputs
    width = vector_width((*inputs, *outputs), extent)
    whole = [node for node in inputs if node.size == outputs[0].size]
    words = max(sum(register_words(node.dtype) for node in side) for side in (whole, outputs))
    while width > 1 and not builder.capabilities.holds(width * words + _BESIDE_OPERANDS, threads):
        width //= 2
    return width


def _is_shifted(kernel: Kernel) -> bool:
    """Whether it mostly reads runs that start off a vector's boundary, as a stencil does.

    Those take single loads, which are quick only if neighbouring threads read neighbours.
    """
    largest = max(node.size for node in (*kernel.inputs, *kernel.outputs))
    for node in kernel.nodes:
        if node.op is Op.VIEW and node.arg.kind in ("slice", "embed") and node.shape:
            span, lengths = node.arg.parameters[-1], (node.shape[-1], node.inputs[0].shape[-1])
            is_whole = lengths[0] == lengths[1] and not span.low
            is_aligned = not any(n % 4 for n in (span.low, span.granule, *lengths))
            if span.step == 1 and 2 * node.size > largest and not (is_whole or is_aligned):
                return True
    return False


def _transposed_line(kernel: Kernel, size: int) -> int:
    """If a view of `size` elements is a transpose, how far apart it puts neighbours; else 0."""
    for view in reversed(kernel.nodes):
        if view.op is not Op.VIEW or view.size != size:
            continue
        at = tuple(variable(f"axis{n}", extent) for n, extent in enumerate(view.shape))
        source, inner, _ = trace_views(view, at)
        position = ravel(inner, source.shape)
        for axis in range(len(at)):
            line = math.prod(view.shape[axis + 1 :])
            moves = position.stride(f"axis{axis}") == 1 and 4 * source.size >= size
            if moves and line >= _SHORTEST_LINE:
                return line
    return 0


def _patch(part: _Part, threads: int) -> tuple[int, int]:
    """The lines in a workgroup's patch, and the vectors of each. Reads run down, writes across."""
    across = min(8 if part.width > 1 else 16, threads // 8)
    return threads // across, across


def _run_patch(builder: KernelBuilder, part: _Part, patch: Value, threads: int) -> None:
    (down, across), lines = _patch(part, threads), part.vectors // part.line
    patches_across = builder.size(ceil_div(part.line, across))
    # Neighbours go down as far as 32 bytes reach, the least that memory hands out.
    run, thread = min(down, max(8, 2 * part.width)), builder.thread
    line = patch // patches_across * down + thread // (run * across) * run + thread % run
    vector = patch % patches_across * across + thread // run % across
    with builder.when(builder.below(line, lines, down), builder.below(vector, part.line, across)):
        first = builder.bind("line", line, lines) * part.line
        first = (first + builder.bind("vector", vector, part.line)) * part.width
        Evaluator(builder).store(part.outputs, lambda lane: first + lane, part.width)


def _run_part(builder: KernelBuilder, part: _Part, thread: Value) -> None:
    with builder.when(thread < builder.size(part.vectors)):
        element, spacing = builder.bind("element", thread, part.vectors), part.spacing
        first = element // spacing * (spacing * part.width) + element % spacing + part.start
        Evaluator(builder).store(part.outputs, lambda lane: first + lane * spacing, part.width)


def _first_element(builder: KernelBuilder, threads: int, size: int, width: int) -> Index:
    """Launch a thread per `width` elements, and return the position of this thread's first."""
    vectors = size // width
    thread = builder.launch(ceil_div(vectors, threads), threads) * threads + builder.thread
    with builder.when(thread >= builder.size(vectors)):
        builder.finish()
    return builder.bind("element", thread, vectors) * width


def update(builder: KernelBuilder) -> None:
    """Write a slice in place. The output is the base's own storage, so the rest is left alone."""
    (node,) = builder.kernel.outputs
    _, values, *offsets = node.inputs
    threads, vectors, _ = _spread(builder)
    width = vector_width([values], values.size) if vectors else 1
    first, evaluator = _first_element(builder, threads, values.size, width), Evaluator(builder)
    starts = evaluator.offsets(node, offsets)
    array = evaluator.result_arrays([node], width)[node]
    with evaluator.lanes(width) as lane:
        at = unravel(first + lane, values.shape)
        builder.store(array, evaluator.lane, evaluator.value(values, at))
    evaluator.write(node, array, ravel(node.arg.apply(at, starts)[0], node.shape))


def scatter(builder: KernelBuilder) -> None:
    """Store or combine each value at its indices, in the storage of the base."""
    (node,) = builder.kernel.outputs
    _, values, *indices = node.inputs
    element = _first_element(builder, _spread(builder).threads, values.size, 1)
    at, evaluator = unravel(element, values.shape), Evaluator(builder)
    target = evaluator.addressed(node.arg, node, at, [evaluator.value(i, at) for i in indices])
    position, value = builder.index(ravel(target, node.shape)), evaluator.value(values, at)
    if node.arg.combine == "store":
        builder.store(builder.outputs[node], position, storage.encode(value, node.dtype))
    else:
        _combine_atomically(builder, node.arg.combine, builder.outputs[node], position, value)


def _combine_atomically(
    builder: KernelBuilder, how: str, buffer: Memory, position: Value, value: Value
) -> None:
    """Combine a value into a buffer: by an atomic if there is one, else by compare-and-swap."""
    dtype, limits = value.dtype, builder.capabilities
    if dtype.itemsize == 8 and not limits.wide_atomics:
        if how != "add" or dtype.is_float:
            raise DeviceLimitError(
                f"the device has no 64-bit atomics, so it cannot scatter {dtype} with {how}"
            )
        # Each addition that wraps the low word carries, whatever the order of the additions.
        low, high = value.to(dtypes.uint32), (value >> 32).to(dtypes.uint32)
        carry = builder.atomic(AtomicKind.ADD, buffer, position * 2, low) + low < low
        builder.atomic(AtomicKind.ADD, buffer, position * 2 + 1, high + carry.to(dtypes.uint32))
        return
    if (dtype.is_integer and how != "multiply") or (
        dtype is dtypes.float32 and how == "add" and limits.float_atomics
    ):
        builder.atomic(AtomicKind(how), buffer, position, value)
        return
    word = dtypes.uint64 if dtype.itemsize == 8 else dtypes.uint32
    guess = builder.variable("expected", builder.literal(0, word))
    with builder.loop(None, "attempt"):
        expected = builder.load(guess)
        wanted = combine(how, expected.bitcast(dtype), value).bitcast(word)
        found = builder.atomic(AtomicKind.COMPARE_SWAP, buffer, position, expected, wanted)
        with builder.when(found.equals(expected)):
            builder.leave()
        builder.store(guess, None, found)
