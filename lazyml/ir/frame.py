"""How a reduction divides a tensor into rows, each of which gives one result.

A broadcast of the results back to the tensor's shape has the same rows, and so the same frame.
"""

from __future__ import annotations

import math
from collections.abc import Container
from typing import NamedTuple

from lazyml.ir.index import Index, ravel, unravel
from lazyml.ir.node import Node
from lazyml.ir.views import Shape, broadcast_axes


class Frame(NamedTuple):
    """A shape with its reduced axes marked, in a normal form: equal frames have the same rows.

    Axes of extent 1 are dropped and neighbouring axes of one kind are merged, so reduced and kept
    axes alternate.
    """

    shape: Shape
    reduced: tuple[bool, ...]

    @staticmethod
    def of(shape: Shape, axes: Container[int]) -> Frame:
        extents: list[int] = []
        reduced: list[bool] = []
        for axis, extent in enumerate(shape):
            if extent == 1:
                continue
            if reduced and reduced[-1] == (axis in axes):
                extents[-1] *= extent
            else:
                extents.append(extent)
                reduced.append(axis in axes)
        return Frame(tuple(extents), tuple(reduced))

    @staticmethod
    def of_reduction(node: Node) -> Frame:
        return Frame.of(node.inputs[0].shape, node.arg.axes)

    @staticmethod
    def of_broadcast(node: Node) -> Frame:
        return Frame.of(node.shape, broadcast_axes(node.arg))

    def _extents(self, reduced: bool) -> list[int]:
        return [n for n, flag in zip(self.shape, self.reduced, strict=True) if flag == reduced]

    @property
    def rows(self) -> int:
        """How many results the reduction has."""
        return math.prod(self._extents(False))

    @property
    def length(self) -> int:
        """How many elements are reduced into each result."""
        return math.prod(self._extents(True))

    @property
    def rows_are_contiguous(self) -> bool:
        """Whether the innermost axis is reduced, so that neighbours in memory share a row."""
        return self.reduced[-1]

    def position(self, row: Index, column: Index) -> Index:
        """The row-major position, in the whole tensor, of one element of a row."""
        kept = iter(unravel(row, self._extents(False)))
        within = iter(unravel(column, self._extents(True)))
        return ravel([next(within if flag else kept) for flag in self.reduced], self.shape)
