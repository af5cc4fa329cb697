"""Routines that put the uint64 keys of each row in ascending order."""

from __future__ import annotations

from dataclasses import dataclass

from lazyml.ir.dtypes import DType
from lazyml.ir.node import Node
from lazyml.ir.routine import Routine
from lazyml.ir.views import Shape


@dataclass(frozen=True)
class _Sort(Routine):
    def results(self, *operands: Node) -> list[tuple[Shape, DType]]:
        return [(operands[0].shape, operands[0].dtype)]


@dataclass(frozen=True)
class SortRows(_Sort):
    """Sorts by whole keys. On a GPU, a row must fit a workgroup's shared memory."""

    name = "sort"

    def flops(self, *operands: Node) -> int:
        return operands[0].size * operands[0].shape[-1].bit_length() ** 2 // 2


@dataclass(frozen=True)
class RadixPass(_Sort):
    """Sorts by a *digit*, and keeps the order of keys with equal digits.

    A workgroup takes a *tile* of a row. If there are several, two more operands say how often each
    digit occurs: in each tile, (..., tiles, digits), and up to its end, (..., digits, tiles).
    """

    name = "radix_sort"
    #: The digit's lowest bit, and its bits: a multiple of 4, all in one half of the key.
    low: int
    bits: int
    threads: int
    #: An odd number, which spreads the threads' runs of keys over the banks of shared memory.
    keys_each: int

    @property
    def tile(self) -> int:
        return self.threads * self.keys_each

    def flops(self, *operands: Node) -> int:
        return operands[0].size * self.bits * 4
