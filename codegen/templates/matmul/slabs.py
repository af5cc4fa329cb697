"""Moves a product's operands to the matrix units, one step's slab at a time, by shared memory.

A slab moves in runs of 16 bytes, and keeps the orientation that it has in its buffer. The evaluator
loads it, so the operand can be any view, such as the patches of a convolution.
"""

from __future__ import annotations

import abc
import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from lazyml.codegen import storage
from lazyml.codegen.evaluate import LANE, Address, Coordinates, vector_position
from lazyml.codegen.kernel_ir.builder import Operand, Value, all_of
from lazyml.codegen.kernel_ir.program import Copy, Placement
from lazyml.codegen.kernel_ir.types import Memory, Tile
from lazyml.codegen.templates.matmul.patch_addresses import DEPTH, LINE, PatchAddresses
from lazyml.codegen.templates.matmul.product import Factor, Product
from lazyml.codegen.templates.vectors import RUN
from lazyml.ir import dtypes, index
from lazyml.ir.index import Index
from lazyml.ir.sizes import ceil_div

#: A buffer, the index of a vector in it, and whether that vector exists.
Location = tuple[Memory, Value, Value | None]


def whole_width(product: Product, factor: Factor) -> int | None:
    """The widest vector in which an operand can be loaded as it is; None if there is none."""
    batch = index.unravel(index.variable("batch", product.batches), product.node.shape[:-2])
    return next((n for n in (8, 4, 2, 1) if _vector_address(product, factor, batch, n)), None)


def _vector_address(
    product: Product, factor: Factor, batch: Coordinates, width: int
) -> Address | None:
    """An operand's address in vectors of `width`, in terms of the variables `LINE` and `DEPTH`.

    Whichever of the two runs along memory counts vectors too.
    """
    line_width, depth_width = (1, width) if factor.runs_along_depth else (width, 1)
    if factor.extent % line_width or factor.depth % depth_width:
        return None
    line, depth = (
        index.variable(name, extent // lanes) * lanes + index.variable(LANE, lanes)
        for name, extent, lanes in (
            (LINE, factor.extent, line_width),
            (DEPTH, factor.depth, depth_width),
        )
    )
    address = product.evaluator.vector_address(factor.node, factor.at(batch, line, depth), width)
    vector = vector_position(address, width) if address else None
    return None if address is None or vector is None else address._replace(position=vector)


class SlabShape(NamedTuple):
    """How a slab lies in shared memory: in lines that run the same way as in its buffer."""

    lines: int
    #: The elements of a line.
    length: int

    @classmethod
    def of(cls, factor: Factor, extent: int, depth: int) -> SlabShape:
        return cls(extent, depth) if factor.runs_along_depth else cls(depth, extent)

    @property
    def pitch(self) -> int:
        """The distance between lines. A run of padding spreads them over the banks."""
        return self.length + RUN

    @property
    def runs(self) -> int:
        return self.lines * self.pitch // RUN


@dataclass(eq=False)
class Slab(abc.ABC):
    """Moves one operand's slabs from its buffer to shared memory, and from there into tiles."""

    product: Product
    factor: Factor
    first: Value
    #: The slab's extent and depth.
    tile: tuple[int, int]
    threads: int
    shared: Memory
    #: The run of `shared` at which its buffers start.
    start: int

    def __post_init__(self) -> None:
        self.builder, self.along_depth = self.product.builder, self.factor.runs_along_depth
        shape = SlabShape.of(self.factor, *self.tile)
        (self.lines, self.length), self.pitch, self.runs = shape, shape.pitch, shape.runs

    @property
    def is_strided(self) -> bool:
        """Whether its runs are loaded as they are, from addresses that are known to step evenly."""
        address = _vector_address(self.product, self.factor, self.product.batch, RUN)
        if address is None or self.builder.generic:
            return False
        return None not in map(address.position.stride, (LINE, DEPTH))

    @abc.abstractmethod
    def fetch(self, first_depth: Operand) -> None:
        """Start loading a step's slab into registers."""

    @abc.abstractmethod
    def stage(self, copy: Operand) -> None:
        """Move what was fetched into one of the slab's buffers."""

    def read(self, type: Tile, copy: Operand, outer: Value, depth: Value) -> Value:
        """Load a tile from one of the slab's buffers."""
        line, start = (outer, depth) if self.along_depth else (depth, outer)
        offset = (copy * self.lines + line) * self.pitch + start + self.start * RUN
        transposed = self.along_depth != self.factor.is_left
        placement = Placement(offset, self.builder.coerce(self.pitch), transposed)
        return self.builder.tile_load(type, self.shared, placement)

    def _run(self, copy: Operand, line: Value, run: Value) -> Value:
        """The index in the shared array, in runs, of a run of one of the slab's buffers."""
        return (copy * self.lines + line) * (self.pitch // RUN) + run + self.start


class PlainSlab(Slab):
    """The slabs of any operand."""

    def __post_init__(self) -> None:
        super().__post_init__()
        product, factor, length, threads = self.product, self.factor, self.length, self.threads
        #: The threads form a patch, so a thread's runs lie at fixed distances from its first.
        self.across = math.gcd(length // RUN, threads)
        self.down, self.spans = threads // self.across, length // RUN // self.across
        self.loads = ceil_div(self.lines, self.down) * self.spans
        # Failing a whole load, a part of a run at least stays inside the operand.
        extent = factor.depth if self.along_depth else factor.extent
        self.width = whole_width(product, factor) or math.gcd(extent, RUN)
        self.addresses = self._patch_addresses()
        #: Runs wait here, in the vectors in which they are loaded.
        side, lanes = "left" if factor.is_left else "right", max(self.width // 2, 1)
        self.fetched = self.builder.local(f"{side}_fetched", dtypes.uint32, 4 * self.loads, lanes)

    def _patch_addresses(self) -> PatchAddresses | None:
        builder, product = self.builder, self.product
        address = _vector_address(product, self.factor, product.batch, self.width)
        if builder.generic or not self.along_depth or not address:
            return None
        addresses = PatchAddresses.of(builder, address, self.loads)
        if addresses:
            with self._share() as (load, line, _):
                extent = self.factor.extent
                addresses.keep(load, builder.clamp("line", self.first + line, extent, self.tile[0]))
        return addresses

    @property
    def _first_line(self) -> Value:
        line = self.builder.thread // self.across
        if self.across != 4 or self.down % 8:
            return line
        # Eight threads write at once. Two lines that are four apart put them in different banks.
        return line // 8 * 8 + line % 2 * 4 + line // 2 % 4

    @contextlib.contextmanager
    def _share(self) -> Iterator[tuple[Value, Value, Value]]:
        """Loop over the runs that this thread moves. Yields the counter, the line and the run."""
        builder = self.builder
        with builder.loop(self.loads, "load", unroll=True, transparent=True) as load:
            line = self._first_line + load // self.spans * self.down
            run = builder.thread % self.across + load % self.spans * self.across
            with builder.when(line < self.lines if self.lines % self.down else None):
                yield load, line, run

    def fetch(self, first_depth: Operand) -> None:
        builder, lanes = self.builder, self.fetched.lanes
        with self._share() as (load, line, run):
            for part in range(4 // lanes):
                slot, start = load * (4 // lanes) + part, run * RUN + 2 * lanes * part
                if found := self._locate(load, *self._place(line, start, first_depth)):
                    buffer, where, inside = found
                    # Selecting between the loaded words and zeros would wait for the load.
                    if inside is not None:
                        builder.store(
                            self.fetched, slot, builder.vector([builder.coerce(0)] * lanes)
                        )
                    with builder.when(inside):
                        words = builder.load(buffer, where, lanes, stored=dtypes.uint32)
                        builder.store(self.fetched, slot, words)
                    continue
                elements = [
                    element
                    for offset in range(0, 2 * lanes, self.width)
                    for element in self._elements(*self._place(line, start + offset, first_depth))
                ]
                builder.store(self.fetched, slot, storage.pack_vector(elements, self.product.dtype))

    def stage(self, copy: Operand) -> None:
        builder, lanes = self.builder, self.fetched.lanes
        with self._share() as (load, line, run):
            count = 4 // lanes
            parts = [builder.load(self.fetched, load * count + n, lanes) for n in range(count)]
            words = [builder.lane(part, lane) for part in parts for lane in range(lanes)]
            whole = parts[0] if count == 1 else builder.vector(words)
            builder.store(self.shared, self._run(copy, line, run), whole)

    def copy(self, first_depth: Operand, copy: Operand) -> None:
        """Do `fetch` and `stage` as one asynchronous copy, which `AwaitCopies` completes."""
        builder = self.builder
        with self._share() as (load, line, run):
            found = self._locate(load, *self._place(line, run * RUN, first_depth))
            assert found is not None
            buffer, where, inside = found
            if inside is None:
                inside = builder.literal(True, dtypes.bool)
            else:
                where = builder.select(inside, where, 0)
            builder.emit(Copy(self.shared, self._run(copy, line, run), buffer, where, inside))

    def _place(self, line: Value, start: Value, first_depth: Operand) -> tuple[Value, Value]:
        """The outer coordinate and the depth, in the operand, of an element of the slab."""
        outer, depth = (line, start) if self.along_depth else (start, line)
        return self.first + outer, first_depth + depth

    def _coordinates(
        self, outer: Value, depth: Value
    ) -> tuple[Callable[[Index], Coordinates], Value | None]:
        return self.product.load(self.factor, outer, depth, self.width, self.along_depth, self.tile)

    def _locate(self, load: Value, outer: Value, depth: Value) -> Location | None:
        """Where a vector is, if it can be moved unchanged. Its index is only valid if it exists."""
        builder, evaluator, width = self.builder, self.product.evaluator, self.width
        at, exists = self._coordinates(outer, depth)
        if self.addresses:
            vector = builder.clamp(
                "depth", depth // width, self.factor.depth // width, self.tile[1] // width
            )
            buffer, where, inside = self.addresses.at(load, vector)
            return buffer, where, all_of(exists, inside)
        address = evaluator.vector_address(self.factor.node, at(index.variable(LANE, width)), width)
        position = vector_position(address, width) if address else None
        if address is None or position is None or address.buffer.size < width:
            return None
        inside = all_of(exists, builder.guard(address.conditions))
        return builder.inputs[address.buffer.arg], builder.index(position), inside

    def _elements(self, outer: Value, depth: Value) -> list[Value]:
        """Evaluate a vector element by element, with zeros past the depth."""
        builder, evaluator, width = self.builder, self.product.evaluator, self.width
        at, exists = self._coordinates(outer, depth)
        elements = builder.local("elements", dtypes.float32, width)
        with evaluator.lanes(width) as lane:
            value = evaluator.value(self.factor.node, at(lane))
            builder.store(
                elements,
                evaluator.lane,
                value if exists is None else builder.select(exists, value, 0),
            )
        return [builder.load(elements, lane) for lane in range(width)]
