"""Multiplies one vector by the lines of a quantised matrix, without computing the weights.

Such a product is bound by the arithmetic of decoding. But the elements of a group share a scale
and an offset, so their sum of products is `scale * dot(steps, vector) + offset * sum(vector)`.
That leaves three instructions for an element: it is masked, made a float, and multiplied. Where
codes can be read as subnormal halves, one mask serves two.
"""

from __future__ import annotations

import functools
import operator

from lazyml.codegen.dequantize import CODES, Element, steps_in_book
from lazyml.codegen.evaluate import LANE, Address, trace_views, vector_position
from lazyml.codegen.kernel_ir.builder import Value
from lazyml.codegen.kernel_ir.types import Memory, register_dtype
from lazyml.codegen.templates.matmul.product import Factor, Product
from lazyml.ir import dtypes, index
from lazyml.ir.index import Index, ravel, unravel
from lazyml.ir.node import Op
from lazyml.ir.sizes import ceil_div


def has_block_lines(product: Product, matrix: Factor, width: int) -> bool:
    """Whether a matrix is quantised, with each `width` along its depth in an aligned run."""
    if product.depth % width or register_dtype(product.dtype) is not dtypes.float32:
        return False
    batch = unravel(index.variable("batch", product.batches), product.node.shape[:-2])
    depth = index.variable("run", product.depth // width) * width + index.variable(LANE, width)
    at = matrix.at(batch, index.variable("line", matrix.extent), depth)
    node, at, conditions = trace_views(matrix.node, at)
    position = ravel(at, node.shape)
    return (
        node.op is Op.DEQUANTIZE
        and not conditions
        and not any(name.startswith("unbound") for name in position.names)
        and vector_position(Address(node, position, ()), width) is not None
    )


def element_of(product: Product, matrix: Factor, line: Index, depth: Index, width: int) -> Element:
    """An element of a matrix that `has_block_lines`. Making it starts the loads of its run."""
    node, at, _ = trace_views(matrix.node, matrix.at(product.batch, line, depth))
    return Element(product.builder, node, ravel(at, node.shape), width)


class BlockLines:
    """A matrix that `has_block_lines`, of which a thread takes `width` elements at a time."""

    def __init__(self, product: Product, matrix: Factor, width: int, threads: int) -> None:
        self.product, self.matrix, self.width = product, matrix, width
        self.builder, self._threads = product.builder, threads
        self.node, *_ = trace_views(matrix.node, (index.ZERO,) * len(matrix.node.shape))
        #: How many elements of a run share their scale and offset.
        self.span = min(width, *(field.span for field in self.node.arg.fields if field.span > 1))
        format, limits = self.node.arg, self.builder.capabilities
        #: Only a float16 vector is sure not to underflow in products with such small numbers.
        self._reads_halves = (
            product.dtype is dtypes.float16
            and not (format.zero or format.code_book)
            and limits.is_gpu
            and limits.half_conversion
            and not limits.flushes_halves
        )
        self._book: Memory | None = None
        self._sums: dict[tuple[Memory, int], Value] = {}

    def share_code_book(self) -> None:
        """Put the code book, if there is one, in shared memory: a load beats a tree of choices."""
        builder = self.builder
        if book := self.node.arg.code_book:
            self._book = builder.shared("code_book", dtypes.float32, len(book))
            with builder.loop(ceil_div(len(book), self._threads), "turn", unroll=True) as turn:
                code = turn * self._threads + builder.thread
                with builder.when(code < len(book)):
                    builder.store(self._book, code, steps_in_book(book, code))
            builder.barrier()

    def element(self, line: Index, depth: Index) -> Element:
        return element_of(self.product, self.matrix, line, depth, self.width)

    def awaited(self, line: Index, first: Index) -> list[Value]:
        """The words of a line's run. None with a code book, whose barrier holds their loads."""
        return [] if self._book else self.element(line, first).words

    def add_products(
        self, total: Value, line: Index, first: Index, vector: Memory, zero: Value
    ) -> Value:
        """`total`, plus the products of `vector` with a line's run from the depth `first`.

        Each group's sum starts from `zero`.
        """
        builder = self.builder
        for start in range(0, self.width, self.span):
            group = self.element(line, first + start)
            dot = self._dot(line, first, vector, start, zero)
            total = builder.fma(group.scale(), dot, total)
            if (offset := group.offset()) is not None:
                total = builder.fma(offset, self._sum(vector, start), total)
        return total

    def _dot(self, line: Index, first: Index, vector: Memory, start: int, zero: Value) -> Value:
        """The sum of a group's steps times the vector. Halves have a sum for each place."""
        builder, evaluator = self.builder, self.product.evaluator
        low, second = self.node.arg.fields[:2]
        spacing = 2 * low.bits if second.name == "high" else low.bits
        places = range(0, 8, spacing if self._reads_halves else 8)
        dots = builder.filled("dots", zero, len(places))
        for run in range(start, start + self.span, CODES):
            with evaluator.lanes(CODES) as lane:
                steps, place = self._steps(self.element(line, first + run + lane))
                factor, slot = builder.load(vector, evaluator.lane + run), place // places.step
                builder.store(dots, slot, builder.fma(steps, factor, builder.load(dots, slot)))
        dot = builder.load(dots, 0)
        for at in places[1:]:
            dot = builder.fma(builder.load(dots, at // places.step), 2.0**-at, dot)
        return dot * 2.0**24 if self._reads_halves else dot

    def _steps(self, element: Element) -> tuple[Value, Value]:
        if self._reads_halves:
            return element.subnormal()
        steps = self.builder.load(self._book, element.code()) if self._book else element.steps()
        return steps, self.builder.coerce(0)

    def _sum(self, vector: Memory, start: int) -> Value:
        """The sum of a group's part of the vector. All lines share it."""
        if (vector, start) not in self._sums:
            terms = (self.builder.load(vector, start + at) for at in range(self.span))
            self._sums[vector, start] = functools.reduce(operator.add, terms)
        return self._sums[vector, start]
