"""Kernels in which every element is independent: elementwise work, updates and scatters."""

from __future__ import annotations

from collections.abc import Sequence

from lazyml.codegen import storage
from lazyml.codegen.evaluate import Coordinates, Evaluator
from lazyml.codegen.functions import combine
from lazyml.codegen.kernel_builder import KernelBuilder
from lazyml.codegen.templates.cpu.lanes import lanes_of
from lazyml.codegen.templates.cpu.lines import Probe, arithmetic, best_line, has_gathers, reading
from lazyml.codegen.templates.cpu.sweep import WORKGROUP_COST, Sweep
from lazyml.ir import index
from lazyml.ir.index import Index, ravel, unravel
from lazyml.ir.node import Node, topological

#: The lines of a piece that gathers, as a transpose does. They share what it brings into the cache.
_GATHERING_LINES = 32
#: A tensor with this many elements is not in a core's own caches.
UNCACHED = 1 << 18
#: With this much arithmetic, a core does not run far enough ahead by itself to keep memory busy.
_BUSY, _AHEAD = 8, 512


def write(evaluator: Evaluator, outputs: Sequence[Node], position: Index) -> None:
    """Compute outputs at a row-major position. All are computed first, as one may be in place."""
    builder = evaluator.builder
    values = [storage.encode(evaluator.flat(node, position), node.dtype) for node in outputs]
    for node, value in zip(outputs, values, strict=True):
        builder.store(builder.outputs[node], builder.index(position), value)


def prefetch_buffers(
    builder: KernelBuilder, nodes: Sequence[Node], size: int, position: Index
) -> None:
    """Start to fetch an element of each of those inputs and outputs that have `size` elements."""
    for node in nodes:
        if node.size == size:
            buffer = builder.outputs.get(node) or builder.inputs[node.arg]
            builder.prefetch(buffer, builder.index(position))


def _sweep(builder: KernelBuilder, nodes: Sequence[Node], probe: Probe) -> Sweep:
    lanes, size, needed = lanes_of(builder), nodes[0].size, topological(nodes)
    work = arithmetic(needed) + sum(not node.inputs and node.size == size for node in needed)
    line = best_line(size, lanes, probe, work)
    height = _GATHERING_LINES if has_gathers(line, lanes, work) else 1
    return Sweep(builder, size, line.length, lanes, int(WORKGROUP_COST / line.cost / lanes), height)


def pointwise(builder: KernelBuilder) -> None:
    """Compute elementwise outputs. Those of different sizes get different ranges of workgroups."""
    by_size: dict[int, list[Node]] = {}
    for node in builder.kernel.outputs:
        by_size.setdefault(node.size, []).append(node)

    def sweep_of(outputs: list[Node]) -> Sweep:
        return _sweep(builder, outputs, lambda position: reading(outputs, position))

    sweeps = list(map(sweep_of, by_size.values()))
    piece = builder.launch(sum(sweep.pieces for sweep in sweeps), sweeps[0].lanes)
    for outputs, sweep in zip(by_size.values(), sweeps, strict=True):
        # Workgroups of earlier parts have wrapped around, so one comparison covers both ends.
        with builder.when(piece < builder.size(sweep.pieces) if len(sweeps) > 1 else None):
            evaluator = Evaluator(builder)
            for position in sweep.positions(piece):
                write(evaluator, outputs, position)
                if outputs[0].size >= UNCACHED and arithmetic(topological(outputs)) >= _BUSY:
                    prefetch_buffers(
                        builder,
                        [*builder.kernel.inputs, *outputs],
                        outputs[0].size,
                        position + _AHEAD,
                    )
        piece = piece - builder.size(sweep.pieces)


def update(builder: KernelBuilder) -> None:
    """Write a slice in place. The output is the base's own storage, so the rest is left alone."""
    (node,) = builder.kernel.outputs
    _, values, *offsets = node.inputs

    def target(at: Coordinates, starts: Sequence[Index]) -> Index:
        return ravel(node.arg.apply(at, starts)[0], node.shape)

    def probe(position: Index) -> set[Index]:
        written = target(unravel(position, values.shape), [index.ZERO] * len(offsets))
        return {written, *reading([values], position)}

    sweep, evaluator = _sweep(builder, [values], probe), Evaluator(builder)
    piece, starts = builder.launch(sweep.pieces, sweep.lanes), evaluator.offsets(node, offsets)
    for position in sweep.positions(piece):
        at = unravel(position, values.shape)
        value = storage.encode(evaluator.value(values, at), node.dtype)
        builder.store(builder.outputs[node], builder.index(target(at, starts)), value)


def scatter(builder: KernelBuilder) -> None:
    """Store or combine each value at its indices, in order, so that duplicates need no atomics.

    Values that differ along an axis that passes through to the base never meet. If the last axis
    does, the lanes run along it, and if the first does, workgroups divide it.
    """
    (node,) = builder.kernel.outputs
    _, values, *indices = node.inputs
    shape, passing, evaluator = values.shape, node.arg.axes, Evaluator(builder)
    lanes, length = (
        (lanes_of(builder), shape[-1]) if len(shape) - 1 in passing else (1, values.size)
    )
    rows = shape[0] if 0 in passing and len(shape) > 1 and values.size > WORKGROUP_COST else 1
    extent = values.size // rows
    sweep = Sweep(builder, extent, min(length, extent), lanes, extent)
    first = builder.bind("row", builder.launch(rows, lanes), rows) * extent
    for position in sweep.positions(builder.coerce(0)):
        at = unravel(first + position, shape)
        target = evaluator.addressed(node.arg, node, at, [evaluator.value(i, at) for i in indices])
        where, value = builder.index(ravel(target, node.shape)), evaluator.value(values, at)
        if node.arg.combine not in ("set", "store"):
            value = combine(node.arg.combine, builder.load(builder.outputs[node], where), value)
        builder.store(builder.outputs[node], where, storage.encode(value, node.dtype))
