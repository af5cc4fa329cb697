"""Turns an inlined node, at given coordinates, into a value.

This is where fusion happens: views change the coordinates, functions combine values, and buffers
become loads. Templates supply the loops, and the values of the nodes that they compute themselves.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import NamedTuple

from lazyml.codegen import storage
from lazyml.codegen.dequantize import Element
from lazyml.codegen.functions import apply_function, constant
from lazyml.codegen.kernel_builder import KernelBuilder
from lazyml.codegen.kernel_ir.builder import Value
from lazyml.codegen.kernel_ir.types import Memory, register_dtype
from lazyml.ir import build, dtypes, index
from lazyml.ir.index import ZERO, Index, ravel, unravel
from lazyml.ir.node import Addressing, Node, Op
from lazyml.schedule.node_kinds import is_pairing

Coordinates = tuple[Index, ...]
LANE = "lane"


class Request(NamedTuple):
    """Asks for the value of a node at some coordinates."""

    node: Node
    at: Coordinates
    #: Where one of these is negative, as in padding, `at` may be out of range and the value unused.
    conditions: tuple[Index, ...] = ()


#: Yields the values that it needs, and is sent them. That keeps deep graphs off Python's stack.
Steps = Generator[Request, Value, Value]


class Address(NamedTuple):
    """An element of an input buffer, which counts as zero where a condition is negative."""

    buffer: Node
    position: Index
    conditions: tuple[Index, ...]


class Evaluator:
    """Generates the code for elements of a kernel's nodes, once for each node and coordinates."""

    def __init__(self, builder: KernelBuilder) -> None:
        self.builder = builder
        #: How to get the values that the template computes, for the element now at hand.
        self.computed: dict[Node, Callable[[], Value]] = {}
        #: The same, for a node of which several elements are at hand.
        self.computed_at: dict[Node, Callable[[Coordinates], Value]] = {}
        #: Given a value from a block that has ended, may bring it into the present one.
        self.recall: Callable[[Request, Value], Value | None] = lambda request, value: None
        #: Two expressions that the template knows to be equal. The second is plainly aligned.
        self.aligned: tuple[Index, Index] | None = None
        self._known: dict[Request, Value] = {}
        self._width = 1
        self._lane = builder.coerce(0)

    @contextlib.contextmanager
    def lanes(self, width: int) -> Iterator[Index]:
        """A loop over the elements of a vector. Loads that follow the lane become vector loads."""
        with self.builder.loop(width, LANE, unroll=True, transparent=True) as lane:
            self._width, self._lane = width, lane
            yield self.builder.bind(LANE, lane, width, unique=False)
            self._width, self._lane = 1, self.builder.coerce(0)

    @property
    def lane(self) -> Value:
        """The counter of the present `lanes` loop; 0 outside one."""
        return self._lane

    def value(self, node: Node, at: Coordinates, conditions: tuple[Index, ...] = ()) -> Value:
        """The element of `node` at some coordinates. `Request` explains the conditions."""
        stack: list[tuple[Request, Steps]] = []
        request: Request | None = Request(node, at, conditions)
        result: Value | None = None
        while True:
            if request is not None and (result := self._lookup(request)) is None:
                stack.append((request, self._steps(*request)))
            if not stack:
                assert result is not None
                return result
            try:
                request = stack[-1][1].send(result)  # type: ignore[arg-type]
            except StopIteration as done:
                request, result = None, done.value
                self._known[stack.pop()[0]] = done.value

    def flat(self, node: Node, position: Index) -> Value:
        """The element of `node` at a row-major position."""
        return self.value(node, unravel(position, node.shape))

    def _lookup(self, request: Request) -> Value | None:
        if request.node in self.computed:
            return self.computed[request.node]()
        if request.node in self.computed_at:
            return self.computed_at[request.node](request.at)
        known = self._known.get(request)
        return known if known is None or known.block.is_open else self.recall(request, known)

    def _steps(self, node: Node, at: Coordinates, conditions: tuple[Index, ...]) -> Steps:
        builder = self.builder
        match node.op:
            case Op.BUFFER:
                return self.load(Address(node, ravel(at, node.shape), conditions))
            case Op.CONSTANT:
                number = build.constant_value(node)
                literal = constant(builder, number, node.dtype)
                # A program's other numbers arrive as scalars.
                return builder.disguised(literal) if number in (-1, 0, 1) else literal
            case Op.SCALAR:
                value: Value = builder.scalars[node.arg]
                if node.dtype is dtypes.bool:
                    return value.differs(0)
                return storage.normalise(value, node.dtype) if node.dtype.is_float else value
            case Op.IOTA:
                return builder.index(at[0]).to(dtypes.int32)
            case Op.BOUNDARY:
                return (yield Request(node.inputs[0], at, conditions))
            case Op.ELEMENTWISE:
                operands = []
                for source in node.inputs:
                    there = Request(source, at, conditions) if source.shape else Request(source, ())
                    operands.append((yield there))
                if node.arg == "check_index":
                    return self._check_index(operands, conditions)
                result = apply_function(node.arg, operands, node.inputs[-1].dtype, node.dtype)
                if node.arg in ("cast", "subtract"):  # a difference can cancel to a plain negation
                    result = builder.disguised(result)
                return result.named(node.arg)
            case Op.VIEW:
                offsets = []
                for source, count in zip(node.inputs[1:], node.arg.offset_counts, strict=True):
                    offsets.append(self._as_index((yield Request(source, ())), count))
                inner, inside = node.arg.apply(at, offsets)
                return (yield from self._masked(node.inputs[0], inner, inside, conditions))
            case Op.DEQUANTIZE:
                position = ravel(at, node.shape)
                return Element(builder, node, position, self._width, conditions).value()
            case Op.CONCAT:
                return (yield from self._concat(node, at, conditions))
            case Op.GATHER:
                indices = []
                for source in node.inputs[1:]:
                    indices.append((yield Request(source, at, conditions)))
                inner = self.addressed(node.arg, node.inputs[0], at, indices)
                return (yield Request(node.inputs[0], inner, conditions))
            case _:
                raise NotImplementedError(f"{node.label} cannot be inlined into a kernel")

    def _as_index(self, value: Value, count: int) -> Index:
        return self.builder.bind("position", value.to(dtypes.uint32), count)

    def offsets(self, node: Node, operands: Sequence[Node]) -> list[Index]:
        """The run-time offsets of an update."""
        pairs = zip(operands, node.arg.offset_counts, strict=True)
        return [self._as_index(self.value(source, ()), count) for source, count in pairs]

    def addressed(
        self, how: Addressing, target: Node, at: Coordinates, indices: Sequence[Value]
    ) -> Coordinates:
        """The coordinates in `target` that a gather reads or a scatter writes."""
        remaining = iter(indices)
        return tuple(
            self._as_index(next(remaining), extent) if axis is None else at[axis]
            for axis, extent in zip(how.axes, target.shape, strict=True)
        )

    def _masked(
        self, node: Node, at: Coordinates, inside: Sequence[Index], outer: tuple[Index, ...]
    ) -> Steps:
        zero = self.builder.literal(0, register_dtype(node.dtype))
        if any(condition.high < 0 for condition in inside):
            return zero
        inside = [self.by_vector(condition) for condition in inside]
        value = yield Request(node, at, (*outer, *inside))
        guard = self.builder.guard(inside)
        return value if guard is None else self.builder.select(guard, value, zero)

    def _concat(self, node: Node, at: Coordinates, outer: tuple[Index, ...]) -> Steps:
        axis, start, result = node.arg, 0, None
        for piece in node.inputs:
            inner = at[axis] - start
            start += piece.shape[axis]
            bounds = (inner, piece.shape[axis] - 1 - inner)
            if all(bound.high >= 0 for bound in bounds):
                inside = [self.by_vector(bound) for bound in bounds if bound.low < 0]
                there = Request(piece, (*at[:axis], inner, *at[axis + 1 :]), (*outer, *inside))
                # The two of a pair are asked for alike, so that they share their common work.
                value = yield Request(piece, (*at[:-1], ZERO), outer) if is_pairing(node) else there
                guard = None if result is None else self.builder.guard(inside[:1])
                result = value if guard is None else self.builder.select(guard, value, result)
        return self.builder.literal(0, register_dtype(node.dtype)) if result is None else result

    def by_vector(self, condition: Index, width: int | None = None) -> Index:
        """An equivalent condition that is the same for all lanes, if there is one."""
        coarse = condition // (width or self._width)
        return coarse if LANE in condition.names and LANE not in coarse.names else condition

    def vector_address(self, node: Node, at: Coordinates, width: int) -> Address | None:
        """Like `static_address`, but None unless the lanes are all in bounds or all out."""
        if (address := static_address(node, at)) is None:
            return None
        conditions = tuple(self.by_vector(condition, width) for condition in address.conditions)
        if any(LANE in condition.names for condition in conditions):
            return None
        return address._replace(conditions=conditions)

    def _check_index(self, operands: Sequence[Value], conditions: Sequence[Index]) -> Value:
        builder, (value, extent, word) = self.builder, operands
        limit = extent.to(value.dtype)
        if value.dtype.kind == "int":
            value = builder.select(value < 0, value + limit, value)
        inside = (value >= 0) & (value < limit)
        with builder.when(~inside, self.builder.guard(conditions)):
            builder.report_fault(word)
        return builder.select(inside, value, 0).to(dtypes.int32).named("checked")

    def _vector_position(self, address: Address, width: int) -> Index | None:
        if self.aligned is not None:
            hidden, plain = self.aligned
            if (rest := address.position - hidden).names.isdisjoint(hidden.names):
                address = address._replace(position=rest + plain)
        return vector_position(address, width)

    def load(self, address: Address) -> Value:
        """The element at an address. Where a condition fails, it is some other element."""
        node, position, conditions = address
        buffer = self.builder.inputs[node.arg]
        vector, lane = self._vector_position(address, self._width), self._lane
        if vector is None and (vector := _shuffled_vector(address, self._width)) is not None:
            lane = self.builder.index(position % self._width)
        if vector is None or node.size < self._width:
            value = self.builder.load(buffer, self.builder.safe_index(position, conditions))
            return storage.decode(value, node.dtype).named(f"{buffer.name}_value")
        first = self.builder.safe_index(vector, conditions)
        return storage.load_lane(buffer, node.dtype, first, self._width, lane)

    def store(
        self,
        outputs: Sequence[Node],
        position: Callable[[Index], Index],
        width: int,
        guard: Value | None = None,
    ) -> None:
        """Compute `outputs` at the row-major `position(lane)` of each lane, then write them."""
        arrays = self.result_arrays(outputs, width)
        with self.lanes(width) as lane:
            for node, array in arrays.items():
                self.builder.store(array, self._lane, self.flat(node, position(lane)))
        with self.builder.when(guard):
            for node, array in arrays.items():
                self.write(node, array, position(lane))

    def result_arrays(self, outputs: Sequence[Node], width: int) -> dict[Node, Memory]:
        """A local array for each output, to collect the `width` lanes that `write` stores."""
        builder = self.builder
        return {
            node: builder.local("result", register_dtype(node.dtype), width) for node in outputs
        }

    def write(self, node: Node, array: Memory, position: Index) -> None:
        """Write each lane of `array` to an output, at a position that may depend on the lane."""
        builder, buffer, width = self.builder, self.builder.outputs[node], array.length or 1
        vector = self._vector_position(Address(node, position, ()), width)
        if vector is not None:
            values = [builder.load(array, lane) for lane in range(width)]
            storage.store_lanes(buffer, node.dtype, builder.index(vector), values)
            return
        with self.lanes(width):
            value = storage.encode(builder.load(array, self._lane), node.dtype)
            builder.store(buffer, builder.index(position), value)


def vector_position(address: Address, width: int) -> Index | None:
    """The index of the aligned vector of `width` elements that the lanes cover, if they do."""
    if width == 1 or address.position.stride(LANE) != 1:
        return None
    first = address.position.substitute({LANE: ZERO})
    if not first.divisible_by(width) or any(LANE in c.names for c in address.conditions):
        return None
    return first // width


def _shuffled_vector(address: Address, width: int) -> Index | None:
    """The aligned vector that the lanes read in another order, as when they read half of a pair."""
    vector = address.position // width
    if LANE not in address.position.names or address.buffer.size % width:
        return None
    return None if any(LANE in x.names for x in (vector, *address.conditions)) else vector


def trace_views(node: Node, at: Coordinates) -> tuple[Node, Coordinates, tuple[Index, ...]]:
    """Follow views down from `node`. Run-time offsets appear as variables that nothing binds."""
    conditions: tuple[Index, ...] = ()
    while node.op in (Op.VIEW, Op.BOUNDARY):
        if node.op is Op.VIEW:
            counts = node.arg.offset_counts
            offsets = [index.variable(f"unbound{id(node)}_{n}", c) for n, c in enumerate(counts)]
            at, inside = node.arg.apply(at, offsets)
            conditions += inside
        node = node.inputs[0]
    return node, at, conditions


def static_address(node: Node, at: Coordinates) -> Address | None:
    """The buffer element that `node` reads, if it is only views with no run-time offsets."""
    source, inner, conditions = trace_views(node, at)
    position = ravel(inner, source.shape)
    names = position.names.union(*(condition.names for condition in conditions))
    if source.op is not Op.BUFFER or any(name.startswith("unbound") for name in names):
        return None
    return Address(source, position, conditions)
