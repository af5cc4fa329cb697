"""The epilogue of a product whose rows, or whose outputs' rows, consist of equal sections.

The gates of an LSTM or of a gated layer are sections of one product's rows, and a *unit* needs its
element of each. So the columns are computed unit by unit, which puts those elements in one thread.
That only changes the order in which the right operand's lines are loaded. The other way round, a
thread that has a unit's sum writes that unit's element of each section of a wider output.
`schedule/fusion/sections.py` decides where this is done.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from lazyml.codegen.evaluate import Coordinates, Evaluator
from lazyml.codegen.kernel_ir.builder import Operand, Value
from lazyml.ir import build
from lazyml.ir.index import Index
from lazyml.ir.node import Node
from lazyml.ir.sizes import power_of_two_above
from lazyml.schedule.sections import units_of
from lazyml.schedule.vector_products import vector_side


class Sectioning(NamedTuple):
    """How a product's rows are cut. Most have one section, and outputs of their own size."""

    product: Node
    outputs: Sequence[Node]
    sections: int

    @classmethod
    def of(cls, product: Node, nodes: Sequence[Node], outputs: Sequence[Node]) -> Sectioning:
        units = units_of(product, nodes) if vector_side(product) is None else None
        return cls(product, outputs, product.shape[-1] // units if units else 1)

    @property
    def is_plain(self) -> bool:
        return self.sections == 1 and all(node.size == self.product.size for node in self.outputs)

    @property
    def slots(self) -> int:
        """The neighbouring columns that a unit takes. One thread must finish all of them."""
        return power_of_two_above(self.sections)

    def right_operand(self) -> Node:
        """The product's right operand with its columns in the order of the units."""
        right = self.product.inputs[1]
        if self.sections == 1:
            return right
        *leading, columns = right.shape
        axis, units = len(leading), columns // self.sections
        cut = build.reshape(right, (*leading, self.sections, units))
        by_unit = build.swap_axes(
            build.pad(cut, axis, 0, self.slots - self.sections), axis, axis + 1
        )
        return build.reshape(by_unit, (*leading, units * self.slots))

    def store(
        self,
        evaluator: Evaluator,
        row: Index,
        column: Index,
        width: int,
        total: Callable[[Value], Value],
        guard: Value | None,
    ) -> None:
        """Finish the units of `width` columns, whose values are `total(0)` and so on.

        `row` counts through the batch. `column` and `width` are multiples of `slots`.
        """
        assert width % self.slots == 0
        builder, units = evaluator.builder, self.product.shape[-1] // self.sections
        rows, lanes = math.prod(self.product.shape[:-1]), width // self.slots

        def value(at: Coordinates) -> Value:
            section = at[-1] // units
            number: Operand = section.offset
            if section.terms:  # where padding hides the value, it may be out of range
                number = builder.min(builder.index(section), self.sections - 1)
            return total(evaluator.lane * self.slots + (number if self.sections > 1 else 0))

        evaluator.computed_at[self.product] = value
        targets = [
            (node, row * length + start + column // self.slots, array)
            for node in self.outputs
            for length in [node.size // rows]
            for start in range(0, length, units)
            for array in evaluator.result_arrays([node], lanes).values()
        ]
        with evaluator.lanes(lanes) as lane:
            for node, first, array in targets:
                builder.store(array, evaluator.lane, evaluator.flat(node, first + lane))
        with builder.when(guard):
            for node, first, array in targets:
                evaluator.write(node, array, first + lane)
