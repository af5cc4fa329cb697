"""Attention in terms of matrix products and reductions.

This form stores the scores. It is what the NumPy back end runs, what a device runs outside the
limits of the templates, and what the templates are checked against.
"""

from __future__ import annotations

from lazyml.ir import build, dtypes
from lazyml.ir.attention import Attention, Operands, result_types
from lazyml.ir.build import elementwise
from lazyml.ir.node import Node


def dense_results(how: Attention, inputs: tuple[Node, ...], narrow: bool = True) -> list[Node]:
    """The results of an attention node with these options and inputs.

    With `narrow`, weights are rounded to the operands' dtype, so that matrix units can take them.
    """
    dense = _Dense(how, Operands.of(how, inputs), narrow)
    types = result_types(how, dense.sizes, inputs[0].dtype)
    if 0 in dense.square:
        return [build.full(shape, 0, dtype) for shape, dtype in types]
    results = dense.forward() if how.computes == "forward" else dense.backward()
    return [build.cast(result, dtype) for result, (_, dtype) in zip(results, types, strict=True)]


def floored(peak: Node) -> Node:
    """Clamp a row's maximum score to a finite number, so that subtracting it never gives NaN."""
    lowest = float(peak.dtype.finfo.min)
    return elementwise("maximum", peak, build.constant(lowest, peak.dtype))


def normalised(sums: Node, peak: Node, total: Node) -> list[Node]:
    """The results of the forward pass, from sums with the weights `exp(score - peak)`."""
    zero, one = (build.constant(number, total.dtype) for number in (0, 1))
    empty = elementwise("equal", total, zero)
    total, peak = elementwise("where", empty, one, total), elementwise("where", empty, zero, peak)
    logarithm = elementwise("log", total)
    log_total = elementwise("add", peak, logarithm)
    error = elementwise("add", elementwise("subtract", peak, log_total), logarithm)
    return [elementwise("divide", sums, total), log_total, error]


class _Dense:
    """Builds the nodes of one attention pass."""

    def __init__(self, how: Attention, given: Operands, narrow: bool) -> None:
        self.how, self.given = how, given
        self.factor_dtype = given.query.dtype if narrow else given.scale.dtype
        self.sizes = sizes = given.sizes
        self.wide = given.scale.dtype
        self.zero = build.constant(0, self.wide)
        self.square = (sizes.batch, sizes.heads, sizes.queries, sizes.keys)
        self.key, self.value = self._visible_rows(given.key), self._visible_rows(given.value)

    def _hidden(self, key: Node, first: Node, last: Node) -> Node:
        """Whether causality or the window hides a key from the queries `first` to `last`.

        The offset may be any int32, so nothing is added to it.
        """
        offset = self.given.offset or build.constant(0, dtypes.int32)
        if offset.shape:
            offset = build.reshape(offset, (self.sizes.batch, 1, 1, 1))
        later = elementwise("less", offset, elementwise("subtract", key, last))
        if self.how.window is None:
            return later
        reached = build.apply("add", elementwise("subtract", key, first), self.how.window - 1)
        return elementwise("bitwise_or", later, elementwise("less", reached, offset))

    def _visible_rows(self, cache: Node) -> Node:
        """Keys or values, with zeros for those that no query sees: they may hold anything."""
        queries, keys = self.sizes.queries, self.sizes.keys
        if not self.how.causal or (self.given.offset is None and keys <= queries):
            return cache
        first, last = (build.constant(query, dtypes.int32) for query in (0, queries - 1))
        unseen = self._hidden(build.iota((keys, 1), 0), first, last)
        return elementwise("where", unseen, build.constant(0, cache.dtype), cache)

    def _grouped(self, rows: Node) -> Node:
        """Reshape (B, H, L, n) to (B, G, rows, n), stacking the heads that share their keys."""
        sizes = self.sizes
        shape = (sizes.batch, sizes.key_heads, sizes.group * sizes.queries, rows.shape[-1])
        return build.reshape(build.cast(rows, self.factor_dtype), shape)

    def _by_query(self, rows: Node, right: Node) -> Node:
        product = build.matmul(self._grouped(rows), build.cast(right, self.factor_dtype), self.wide)
        return build.reshape(product, (*self.square[:3], right.shape[-1]))

    def _by_key(self, weights: Node, rows: Node) -> Node:
        transposed = build.swap_axes(self._grouped(weights), 2, 3)
        return build.matmul(transposed, self._grouped(rows), self.wide)

    def _products(self) -> Node:
        """The scaled products. Under a soft cap, they are capped and as fractions of it."""
        given = self.given
        products = self._by_query(given.query, build.swap_axes(self.key, 2, 3))
        scaled = elementwise("multiply", products, given.scale)
        if given.softcap is None:
            return scaled
        return elementwise("tanh", elementwise("divide", scaled, given.softcap))

    def _scores(self, products: Node) -> Node:
        given, hidden = self.given, build.constant(self.wide.lowest, self.wide)
        scores = products
        if given.softcap is not None:
            scores = elementwise("multiply", products, given.softcap)
        if given.mask is not None and given.additive:
            scores = elementwise("add", scores, build.cast(given.mask, self.wide))
        elif given.mask is not None:
            scores = elementwise("where", given.mask, scores, hidden)
        if self.how.causal:
            query, key = build.iota(self.square, 2), build.iota(self.square, 3)
            scores = elementwise("where", self._hidden(key, query, query), hidden, scores)
        return scores

    def _dropped(self, square: Node) -> Node:
        factors, threshold, queries = self.given.factors, self.given.threshold, self.sizes.queries
        if factors is None or threshold is None:
            return square
        factors = build.reshape(factors, (*self.square[:2], 1, factors.shape[2]))
        of_queries = build.swap_axes(build.narrow(factors, 3, 0, queries), 2, 3)
        of_keys = build.narrow(factors, 3, queries, self.sizes.keys)
        kept = elementwise("less", threshold, elementwise("multiply", of_queries, of_keys))
        return elementwise("where", kept, square, self.zero)

    def _with_gain(self, sums: Node) -> Node:
        """Dropout's gain applies after a product, since a narrow weight might not hold it."""
        return sums if self.given.gain is None else elementwise("multiply", sums, self.given.gain)

    def _by_row(self, name: str, square: Node, rows: Node | None) -> Node:
        if rows is None:
            return square
        return elementwise(name, square, build.reshape(rows, (*rows.shape, 1)))

    def forward(self) -> list[Node]:
        scores = self._scores(self._products())
        peak = floored(build.reduce(scores, "maximum", [3]))
        weights = elementwise("exp", elementwise("subtract", scores, peak))
        sums = self._with_gain(self._by_query(self._dropped(weights), self.value))
        output, *rows = normalised(sums, peak, build.reduce(weights, "add", [3]))
        return [build.swap_axes(output, 1, 2), *(build.reshape(r, self.square[:3]) for r in rows)]

    def backward(self) -> list[Node]:
        given = self.given
        assert given.upstream is not None
        products = self._products()
        shifted = self._by_row("subtract", self._scores(products), given.log_total)
        weights = elementwise("exp", self._by_row("subtract", shifted, given.log_total_error))
        pull = self._dropped(self._by_query(given.upstream, build.swap_axes(self.value, 2, 3)))
        pull = self._by_row("subtract", self._with_gain(pull), given.delta)
        slopes = elementwise("multiply", weights, pull)
        if self.how.computes == "mask":
            return [slopes]
        if given.softcap is not None:
            damping = build.apply("subtract", 1, elementwise("multiply", products, products))
            slopes = elementwise("multiply", slopes, damping)
        if self.how.computes == "query":
            results = [elementwise("multiply", self._by_query(slopes, self.key), given.scale)]
        else:
            results = [
                elementwise("multiply", self._by_key(slopes, given.query), given.scale),
                self._with_gain(self._by_key(self._dropped(weights), given.upstream)),
            ]
        return [build.swap_axes(result, 1, 2) for result in results]
