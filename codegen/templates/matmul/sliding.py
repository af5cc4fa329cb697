"""Slabs for a convolution's patches, in which the taps along an image's row share their loads.

What a pixel reads at its second tap, its neighbour reads at its first. So a tile takes a few
neighbouring pixels from each of a *band* of image rows, and a step takes a few channels of all the
taps in a row. The tile's lines are ordered by pixel, and then by image row:

    slab of patches   | band at x | band at x+1 | band at x+2 | band at x+3 |
    first tap         [ pixel x   | pixel x+1   ]
    second tap                    [ pixel x   | pixel x+1   ]
    third tap                                   [ pixel x   | pixel x+1   ]

Each further tap then costs one more band of lines, in memory and in the matrix units' registers.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from lazyml.codegen.evaluate import Coordinates, trace_views
from lazyml.codegen.kernel_ir.builder import Operand, Value
from lazyml.codegen.templates.matmul.product import Product
from lazyml.codegen.templates.matmul.slabs import PlainSlab
from lazyml.ir import index
from lazyml.ir.build import is_view
from lazyml.ir.index import Index
from lazyml.ir.node import Op


class Windows(NamedTuple):
    """A product's rows as (image rows, `width`), and its depth as (others, `taps`, `channels`)."""

    width: int
    taps: int
    channels: int

    @classmethod
    def of(cls, product: Product) -> Windows | None:
        """None unless the left operand depends on a pixel and a tap only through their sum."""
        left, node = product.left, product.left.node
        while node.op is Op.VIEW and not is_view(node, "window"):
            node = node.inputs[0]
        if node.op is not Op.VIEW or product.builder.generic or not product.sections.is_plain:
            return None
        last, sizes = node.arg.parameters[-1], [window.size for window in node.arg.parameters]
        found = cls(node.shape[last.axis], last.size, left.depth // math.prod(sizes))
        if left.extent % found.width or left.depth % math.prod(sizes) or not left.runs_along_depth:
            return None
        line, depth = found.place(
            index.variable("row", left.extent // found.width),
            index.variable("pixel", found.width),
            index.variable("other", math.prod(sizes[:-1])),
            index.variable("tap", found.taps),
            index.variable("channel", found.channels),
        )
        batch = index.unravel(index.variable("batch", product.batches), product.node.shape[:-2])
        _, at, conditions = trace_views(left.node, left.at(batch, line, depth))
        strides = [(x.stride("pixel"), x.stride("tap")) for x in (*at, *conditions)]
        return found if all(a is not None and a == b for a, b in strides) else None

    def place(
        self, row: Index, pixel: Index, other: Index, tap: Index, channel: Index
    ) -> tuple[Index, Index]:
        """The line and the depth in the matrix of patches."""
        return row * self.width + pixel, (other * self.taps + tap) * self.channels + channel


@dataclass(eq=False)
class _SlidingSlab(PlainSlab):
    windows: Windows

    @property
    def is_strided(self) -> bool:
        return False

    def _patch_addresses(self) -> None:
        """A thread keeps to one image row, so its addresses differ by constants."""
        return None


class PatchSlab(_SlidingSlab):
    """The left operand. It is addressed by the slab's line, and by a depth without the taps."""

    def _place(self, line: Value, start: Value, first_depth: Operand) -> tuple[Value, Value]:
        return line, self.builder.coerce(first_depth) // self.windows.taps + start

    def _coordinates(
        self, outer: Value, depth: Value
    ) -> tuple[Callable[[Index], Coordinates], Value | None]:
        builder, factor, band = self.builder, self.factor, self.product.order.band
        width, taps, channels = self.windows
        # The bands after the last pixel's are its later taps.
        pixel = builder.min(outer // band, self.lines // band - taps)
        row = self.first // width + outer % band
        line, first = self.windows.place(
            builder.clamp("image_row", row, factor.extent // width, band),
            builder.bind("pixel", self.first % width + pixel, width),
            builder.bind("other", depth // channels, factor.depth // channels // taps),
            builder.bind("tap", outer // band - pixel, taps),
            builder.bind("run", depth % channels // self.width, channels // self.width)
            * self.width,
        )
        return lambda lane: factor.at(self.product.batch, line, first + lane), None


class TapSlab(_SlidingSlab):
    """The right operand. A step has the same few channels of each tap, one tap after another."""

    def _place(self, line: Value, start: Value, first_depth: Operand) -> tuple[Value, Value]:
        _, taps, channels = self.windows
        outer, depth = (line, start) if self.along_depth else (start, line)
        few, done = self.tile[1] // taps, self.builder.coerce(first_depth) // taps
        first = done // channels * (taps * channels) + done % channels
        return self.first + outer, first + (depth // few * channels + depth % few)
