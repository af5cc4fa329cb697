"""Reads the operands of a product: by element, a slab of the depth at a time, and ahead of time."""

from __future__ import annotations

from collections.abc import Iterable

from lazyml.codegen.evaluate import Coordinates, static_address, trace_views
from lazyml.codegen.kernel_ir.builder import Value
from lazyml.codegen.kernel_ir.operations import Basic, Load
from lazyml.codegen.kernel_ir.types import register_dtype
from lazyml.codegen.templates.cpu.lanes import lanes_of
from lazyml.codegen.templates.cpu.lines import accesses, best_line
from lazyml.codegen.templates.cpu.panels import Place
from lazyml.codegen.templates.cpu.sweep import Sweep
from lazyml.codegen.templates.matmul.product import Factor, Product, multiply_add
from lazyml.ir import dtypes
from lazyml.ir.index import Index, unravel, variable
from lazyml.ir.node import Node, Op
from lazyml.schedule.node_kinds import is_widening_cast, prologue_source


def prefetch(value: Value) -> None:
    """Start to fetch what a value is loaded from. If nothing uses it, it is never computed."""
    pending, seen = [value], set()
    while pending:
        value = pending.pop()
        if isinstance(value.op, Load) and value not in seen:
            value.builder.prefetch(value.op.memory, value.operands[0] * value.lanes)
        elif value not in seen:
            pending += value.operands
        seen.add(value)


def _fits_int16(operand: Node) -> bool:
    while operand.op is Op.VIEW or (is_widening_cast(operand) and operand.dtype.is_integer):
        operand = operand.inputs[0]
    return operand.dtype in (dtypes.bool, dtypes.int8, dtypes.uint8, dtypes.int16)


class Operands:
    """A product's factors.

    If `paired`, two neighbours along the depth count as one element. That is for small integers,
    of which one instruction multiplies and adds two.
    """

    def __init__(self, product: Product, may_pair: bool) -> None:
        self.product, self.builder = product, product.builder
        self.lanes = lanes_of(product.builder, product.dtype)
        self.paired = (
            may_pair
            and product.depth % 2 == 0
            and product.dtype in (dtypes.int8, dtypes.int16, dtypes.int32)
            and all(map(_fits_int16, product.node.inputs[:2]))
        )
        self.depth = product.depth // (1 + self.paired)

    def element(self, factor: Factor, outer: Index, depth: Index) -> Value:
        evaluator, batch = self.product.evaluator, self.product.batch
        if not self.paired:
            return evaluator.value(factor.node, factor.at(batch, outer, depth))
        low, high = (
            evaluator.value(factor.node, factor.at(batch, outer, depth * 2 + n)) for n in (0, 1)
        )
        return low & 0xFFFF | high << 16

    def multiply_add(self, a: Value, b: Value, total: Value) -> Value:
        if self.paired:
            return self.builder.pure(Basic.DOT_PAIRS, dtypes.int32, a, b) + total
        return multiply_add(a, b, total)

    def anywhere(
        self, factor: Factor, outer: Index | None = None, depth: Index | None = None
    ) -> Coordinates:
        """Coordinates whose variables nothing binds, to ask how an operand lies in memory."""
        batch = unravel(variable("batch", self.product.batches), self.product.node.shape[:-2])
        outer, depth = (
            outer or variable("outer", factor.extent),
            depth or variable("depth", self.depth),
        )
        return factor.at(batch, outer, depth * (1 + self.paired))

    def strides(self, factor: Factor) -> tuple[int, ...]:
        """The steps across lines and along the depth, if it is a plain matrix in memory."""
        anywhere = self.anywhere(factor)
        node, at, conditions = trace_views(factor.node, anywhere)
        address = static_address(node.inputs[0] if is_widening_cast(node) else node, at)
        if address is None or conditions or address.conditions:
            return ()
        across, along = address.position.stride("outer"), address.position.stride("depth")
        return () if across is None or along is None else (across, along)

    def is_packed(self, factor: Factor) -> bool:
        """Whether its lines lie in memory just as `copy_line` would leave them."""
        stored = prologue_source(factor.node).dtype is register_dtype(self.product.dtype)
        return stored and factor.runs_along_depth and bool(self.strides(factor))

    def prefetch(self, factor: Factor, outer: Value, depth: Value) -> None:
        """Start to fetch an element, which need not exist."""
        bind = self.builder.bind
        prefetch(
            self.element(
                factor, bind("ahead", outer, factor.extent), bind("ahead", depth, self.depth)
            )
        )

    def odd_run(self, factor: Factor) -> int:
        """The length of the runs in which its lines are neighbours, as one tap's channels are.

        It is 0 unless vectors of lines would straddle runs, and so have to be gathered.
        """
        if self.builder.generic or factor.runs_along_depth or self.strides(factor):
            return 0

        def probe(outer: Index) -> set[Index]:
            return accesses([(factor.node, self.anywhere(factor, outer))])

        run = best_line(factor.extent, self.lanes, probe).length
        return run if run % self.lanes and run < factor.extent else 0

    def slabs(self, factors: Iterable[Factor], most: int) -> Sweep:
        """The depth in pieces of up to `most`. In a convolution, a line is one tap's channels."""
        along = [factor for factor in factors if factor.runs_along_depth]

        def probe(depth: Index) -> set[Index]:
            return accesses((factor.node, self.anywhere(factor, depth=depth)) for factor in along)

        length = best_line(self.depth, self.lanes, probe).length
        return Sweep(self.builder, self.depth, length, self.lanes, most // self.lanes)

    def copy_line(
        self,
        factor: Factor,
        outer: Index,
        slabs: Sweep,
        slab: Value,
        target: Place,
        ahead: Value | None = None,
    ) -> None:
        """Put a slab's part of a row or column into `target`, and prefetch that of one `ahead`."""
        builder, (first, _) = self.builder, slabs.range(slab)
        for depth in slabs.positions(slab):
            at = target.at(0, builder.index(depth) - first)
            builder.store(target.memory, at, self.element(factor, outer, depth))
            if ahead is not None:
                prefetch(self.element(factor, builder.bind("ahead", ahead, factor.extent), depth))
