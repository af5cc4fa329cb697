"""The parts common to the attention templates: operands, masking, the softmax and the results."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from lazyml.codegen import storage
from lazyml.codegen.evaluate import Evaluator
from lazyml.codegen.kernel_builder import KernelBuilder
from lazyml.codegen.kernel_ir.builder import Operand, Value
from lazyml.codegen.math.exponential import rough_exp2, rough_log2
from lazyml.codegen.math.hyperbolic import tanh
from lazyml.codegen.templates.attention.visibility import Visibility
from lazyml.ir import dtypes
from lazyml.ir.attention import Attention, Operands
from lazyml.ir.index import ZERO, Index, ravel
from lazyml.ir.node import Node

LOG2_E = math.log2(math.e)
#: A running maximum starts here and not at -inf, so that it can be subtracted from a hidden score.
LOWEST = float(np.finfo(np.float32).min)


class Lines(NamedTuple):
    """Consecutive rows of one head of a (batch, head, position, depth) operand."""

    node: Node
    head: Index
    first: Value
    #: Rows from here on count as zeros and are not read. None if there are no such rows.
    end: Value | None
    #: The same for the rows before this one.
    start: Value | None = None

    @property
    def depth(self) -> int:
        return self.node.shape[3]


class Problem:
    """The attention that leads a kernel, and the code that does not depend on its tiling."""

    def __init__(self, builder: KernelBuilder) -> None:
        node = builder.kernel.leader
        assert node is not None
        self.builder = builder
        self.evaluator = Evaluator(builder)
        self.how: Attention = node.arg
        self.given = given = Operands.of(node.arg, node.inputs)
        self.sizes = given.sizes
        self.dtype = given.query.dtype
        #: By number. Results that nothing reads are missing.
        self.results: dict[int, Node] = {result.arg: result for result in builder.kernel.outputs}
        self.batch = self.piece = ZERO

        self.scale = self.evaluator.value(given.scale, ()).named("scale")
        #: What turns a product, once `capped`, into a score.
        self.gain = self.scale
        if given.softcap is not None:
            self.gain = self.evaluator.value(given.softcap, ()).named("softcap")
            self._steepness = (self.scale / self.gain).named("steepness")
        #: What a score is multiplied by before `exp`. Without a mask to add, it stays unscaled.
        self.unit = builder.literal(1, dtypes.float32) if given.additive else self.gain
        self.base_two = (self.unit * LOG2_E).named("base_two")
        #: What dropout multiplies the sums of the kept weights by.
        self.dropout_gain = builder.literal(1, dtypes.float32)
        if given.threshold is not None and given.gain is not None:
            self._threshold = self.evaluator.value(given.threshold, ()).named("threshold")
            self.dropout_gain = self.evaluator.value(given.gain, ()).named("dropout_gain")
        if not given.has_offset_per_sequence:  # otherwise `launch` tells which to read
            self.visibility = Visibility(self.evaluator, self.how, given)

    def launch(self, blocks: int, heads: int, threads: int) -> tuple[Value, Index]:
        """Launch a workgroup per block, head, sequence and piece. Returns its block and head."""
        builder, counts = self.builder, (heads, self.sizes.batch, self.how.pieces)
        number = builder.launch(blocks * math.prod(counts), threads)
        digits = []
        for name, count in zip(("head", "batch", "piece"), counts, strict=True):
            radix = builder.size(count) if count > 1 else 1
            digits.append(builder.bind(name, number % radix, count))
            number = number // radix
        head, self.batch, self.piece = digits
        if self.given.has_offset_per_sequence:
            self.visibility = Visibility(self.evaluator, self.how, self.given, self.batch)
        return number, head

    def share(self, first: Value, last: Value) -> tuple[Value, Value]:
        """The part of a range that this workgroup takes, when the work is split into pieces."""
        if self.how.pieces == 1:
            return first, last
        builder, pieces = self.builder, self.builder.size(self.how.pieces)
        length = (last - first + pieces - 1) // pieces
        start = builder.min(first + builder.index(self.piece) * length, last)
        return start, builder.min(start + length, last)

    def element(self, node: Node, head: Index, *at: Index) -> Value:
        return self.evaluator.value(node, (self.batch, head, *at))

    def capped(self, product: Value) -> Value:
        """Under a soft cap, the capped score as a fraction of the cap. Otherwise the product."""
        return product if self.given.softcap is None else tanh(product * self._steepness)

    def score(self, product: Value, *at: Index) -> tuple[Value, Value | None]:
        """A `capped` product's score in `unit`s at (head, query, key), and whether it counts."""
        if self.given.mask is None:
            return product, None
        mask = self.element(self.given.mask, *at)
        if self.given.additive:
            return self.builder.fma(product, self.gain, mask), None
        return product, mask

    def weight(self, score: Value, peak: Value) -> Value:
        """exp(score - peak). Subtracting first makes the greatest weight exactly 1 at any scale."""
        return rough_exp2((score - peak) * self.base_two)

    def factor(self, head: Index, position: Index, of_key: bool) -> Value:
        """The random factor of a query or a key, for dropout."""
        assert self.given.factors is not None
        return self.element(self.given.factors, head, position + of_key * self.sizes.queries)

    def if_kept(self, value: Value, factor: Value, other_factor: Value) -> Value:
        """`value`, or 0 if dropout removes the weight of a query and a key with these factors."""
        return self.builder.select(factor * other_factor > self._threshold, value, 0)

    def dropped(self, value: Value, head: Index, query: Index, key: Index) -> Value:
        """`value`, or 0 where dropout removes that weight."""
        if self.given.factors is None:
            return value
        return self.if_kept(value, self.factor(head, query, False), self.factor(head, key, True))

    def only_if(self, condition: Value | None, value: Value, otherwise: Operand) -> Value:
        return value if condition is None else self.builder.select(condition, value, otherwise)

    def normaliser(self, total: Value) -> Value:
        """What the forward pass multiplies its weighted sums by."""
        if self.how.pieces > 1:
            return self.dropout_gain
        return self.builder.select(total.equals(0), 1, self.dropout_gain / total)

    def statistic(self, number: int, peak: Value, total: Value) -> Value:
        """A row's value in the forward pass's result `number`; see `ir.attention.result_types`."""
        builder, peak = self.builder, peak * self.unit
        if self.how.pieces > 1:
            return peak if number == 1 else total
        logarithm = rough_log2(total) * math.log(2)
        log_total = peak + logarithm
        wanted = log_total if number == 1 else peak - log_total + logarithm
        return builder.select(total.equals(0), 0, wanted)

    def position(self, result: Node, *at: Index) -> Index:
        """Where an element of this workgroup's piece and sequence lies in a result."""
        return ravel((self.piece, self.batch, *at)[-len(result.shape) :], result.shape)

    def write(self, result: Node, value: Value, *at: Index) -> None:
        stored = storage.encode(storage.normalise(value, result.dtype), result.dtype)
        where = self.builder.index(self.position(result, *at))
        self.builder.store(self.builder.outputs[result], where, stored)


def run_width(depth: int, most: int) -> int:
    """The longest vector, up to `most`, that rows of this depth consist of."""
    return math.gcd(depth, most)
