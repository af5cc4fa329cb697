"""Routines that count and add up. Each cuts its rows into blocks that do not wait for others."""

from __future__ import annotations

from dataclasses import dataclass

from lazyml.ir import dtypes
from lazyml.ir.dtypes import DType
from lazyml.ir.node import Node
from lazyml.ir.routine import Routine
from lazyml.ir.sizes import ceil_div
from lazyml.ir.views import Shape


@dataclass(frozen=True)
class _Blocks(Routine):
    #: The elements of a block: a multiple of 4, or a whole row.
    block: int

    def flops(self, *operands: Node) -> int:
        return operands[0].size


@dataclass(frozen=True)
class Accumulate(_Blocks):
    """Running totals. With several blocks, a second operand has the total before each."""

    name = "accumulate"
    combine: str

    def results(self, *operands: Node) -> list[tuple[Shape, DType]]:
        return [(operands[0].shape, operands[0].dtype)]


@dataclass(frozen=True)
class Compact(_Blocks):
    """The positions of the flags that are set, with zeros after them; and how many are set.

    On a GPU, a second operand says how many are set up to the end of each block.
    """

    name = "compact"
    block: int = 4096

    def results(self, *operands: Node) -> list[tuple[Shape, DType]]:
        return [(operands[0].shape, dtypes.int32), (operands[0].shape[:-1], dtypes.int32)]


@dataclass(frozen=True)
class Tally(_Blocks):
    """For each block and each bin, the sum of the weights. It takes int32 bins and weights."""

    name = "tally"
    bins: int

    def results(self, *operands: Node) -> list[tuple[Shape, DType]]:
        *batch, length = operands[0].shape
        return [((*batch, ceil_div(length, self.block), self.bins), dtypes.int32)]
