"""Attention block by block, so that no more than one block of scores exists at a time.

The forward pass keeps a running maximum and total for each query. The backward passes compute the
weights again from the logarithm of that total: one owns queries and one owns keys, so each gradient
is summed by one workgroup, in a fixed order.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from lazyml.codegen.kernel_ir.builder import Value, all_of
from lazyml.codegen.math.exponential import rough_exp2
from lazyml.codegen.templates.attention.pipelined import PipelinedTier
from lazyml.codegen.templates.attention.problem import LOG2_E, Lines
from lazyml.codegen.templates.attention.softmax import EagerSoftmax, LazySoftmax
from lazyml.codegen.templates.attention.tier import BlockValues, StepInputs, Sums, Tier
from lazyml.ir.index import Index
from lazyml.ir.node import Node
from lazyml.ir.sizes import ceil_div


class _Pass:
    """The loop of one workgroup over the blocks of scores in its rows, which all passes share.

    A step is an *edge* if its block crosses the causal diagonal, the start of the window or the end
    of an operand. The others need no bounds checks.
    """

    def __init__(self, tier: Tier) -> None:
        self.tier = tier
        self.problem = problem = tier.problem
        self.builder, self.given, self.sizes = problem.builder, problem.given, problem.sizes
        self.owns_keys = problem.how.computes == "key_value"
        builder, sizes, rows = self.builder, self.sizes, tier.rows
        if self.owns_keys:
            blocks = ceil_div(sizes.keys, rows)
            block, self.key_head = problem.launch(blocks, sizes.key_heads, tier.threads)
            visibility = problem.visibility
            self.own_start, self.own_end = visibility.keys_start(), visibility.keys_end(rows)
            self.other_start, self.other_end = None, visibility.queries_end(tier.columns)
            if problem.how.causal and sizes.keys > sizes.queries:
                self.own_end = visibility.keys_seen(builder.size(sizes.queries))
        else:
            blocks = ceil_div(sizes.queries, rows)
            block, self.head = problem.launch(blocks, sizes.heads, tier.threads)
            self.key_head = self.head // sizes.group
            if problem.how.causal:  # the longest walks start first, and short ones fill the gaps
                block = builder.size(blocks - 1) - block
            visibility = problem.visibility
            self.own_start, self.own_end = None, visibility.queries_end(rows)
            self.other_start = visibility.keys_start()
            self.other_end = visibility.keys_end(tier.columns)
        self.first_own = (block * rows).named("first_own")
        self.first_other = builder.coerce(0)
        self.edge = False

    def hold(self, node: Node | None) -> Any:
        """Have the tier hold the workgroup's own rows of an operand."""
        assert node is not None
        head = self.key_head if self.owns_keys else self.head
        return self.tier.hold(Lines(node, head, self.first_own, self.own_end, self.own_start))

    def _other_from(self, node: Node | None, first: Value) -> Lines:
        assert node is not None
        head = self.head if self.owns_keys else self.key_head
        return Lines(node, head, first, self.other_end, self.other_start)

    def other(self, node: Node | None) -> Lines:
        """The present step's rows of an operand that the workgroup loops over."""
        lines = self._other_from(node, self.first_other)
        return lines if self.edge else lines._replace(start=None, end=None)

    def products(self, held: Any, other: Lines) -> BlockValues:
        """The products of queries and keys, `Problem.capped`."""
        products = self.tier.product(held, other)
        if self.given.softcap is None:
            return products
        return self.tier.map("capped", lambda row, column, x: self.problem.capped(x), products)

    def _pair(self, row: Value, column: Value) -> tuple[Value, Value]:
        """The query and the key of an element of the block."""
        own, other = self.first_own + row, self.first_other + column
        return (other, own) if self.owns_keys else (own, other)

    def at(self, row: Value, column: Value) -> tuple[Index, Index, Index]:
        """An element's head, query and key, kept inside the operands."""

        def bound(name: str, value: Value, count: int, own: bool) -> Index:
            if own or self.edge:
                step = self.tier.rows if own else self.tier.columns
                return self.builder.clamp(name, value, count, step)
            return self.builder.bind(name, value, count)

        query, key = self._pair(row, column)
        return (
            self.head,
            bound("query", query, self.sizes.queries, not self.owns_keys),
            bound("key", key, self.sizes.keys, self.owns_keys),
        )

    def score(self, row: Value, column: Value, product: Value) -> tuple[Value, Value | None]:
        """An element's score, and whether its query sees its key."""
        score, allowed = self.problem.score(product, *self.at(row, column))
        if not self.edge:
            return score, allowed
        exists = None if self.other_end is None else self.first_other + column < self.other_end
        seen = self.problem.visibility.sees(*self._pair(row, column))
        return score, all_of(allowed, exists, seen)

    def walk(self, step: Callable[[], None]) -> None:
        """Generate the loops over the steps. `step` generates the body of one."""
        builder, how, visibility = self.builder, self.problem.how, self.problem.visibility
        rows, columns, unroll = self.tier.rows, self.tier.columns, self.tier.unroll
        others = self.sizes.queries if self.owns_keys else self.sizes.keys
        own = self.sizes.keys if self.owns_keys else self.sizes.queries
        # A window may begin anywhere in a step.
        most = ceil_div(how.reach(rows + columns - 1, others), columns * how.pieces)
        steps = visibility.steps_over_queries if self.owns_keys else visibility.steps_over_keys
        first, last, low, high = steps(self.first_own, rows, columns)
        first, last = self.problem.share(first, last)
        if builder.capabilities.registers is not None:
            # Mesa lifts every address out of a loop whose count it knows, and keeps them all.
            last = builder.disguised(last)
        total, done = last - first, builder.coerce(0)
        if unroll:
            low = builder.min(builder.max(low, first), last)
            high = builder.min(builder.max(high, low), last)
            rounds = (high - low) // unroll
            done = rounds * unroll

        def edge_number(count: Value) -> Value:
            """Which step is taken as number `count`, among the edges, which are taken last."""
            return builder.select(first + count < low + done, first - done, first) + count

        def inputs(count: Value) -> StepInputs:
            if not unroll:
                return self._inputs_of(first + count)
            return self._inputs_of(builder.select(count < done, low + count, edge_number(count)))

        def run(count: Value, number: Value, edge: bool) -> None:
            with self.tier.step(count, lambda: inputs(builder.min(count + 1, total - 1))):
                self.first_other, self.edge = (number * columns).named("first_other"), edge
                with builder.when(self.tier.has_rows(self.first_own, own)):
                    step()

        self.tier.start_walk(first < last, lambda: inputs(builder.coerce(0)))
        if not unroll:
            with builder.loop(total, "step", at_most=most) as count:
                run(count, first + count, True)
            return
        with (
            builder.loop(rounds, "round", at_most=most // unroll) as outer,
            builder.loop(unroll, "step", unroll=True) as inner,
        ):
            run(outer * unroll + inner, low + outer * unroll + inner, False)
        if how.causal or how.pieces > 1 or builder.ragged(others, columns * unroll):
            with builder.loop(total - done, "edge", at_most=most) as count:
                run(done + count, edge_number(done + count), True)

    def _inputs_of(self, number: Value) -> StepInputs:
        given, first = self.given, number * self.tier.columns
        nodes = (given.query, given.upstream) if self.owns_keys else (given.key, given.value)

        def numbers(column: Value) -> list[Value]:
            count = self.sizes.queries if self.owns_keys else self.sizes.keys
            at = self.builder.clamp("position", first + column, count, self.tier.columns)
            found = self._statistics(at) if self.owns_keys else []
            if given.factors is not None:
                found.append(self.problem.factor(self.head, at, not self.owns_keys))
            return found

        return StepInputs([self._other_from(node, first) for node in nodes], numbers)

    def _statistics(self, query: Index) -> list[Value]:
        given = self.given
        nodes = (given.delta, given.log_total, given.log_total_error)
        delta, *shifts = (self.problem.element(node, self.head, query) for node in nodes if node)
        return [delta, *shifts] if given.additive else [delta, shifts[0] * -LOG2_E]

    def statistics(self, row: Value, column: Value) -> list[Value]:
        """The delta of an element's query, then the terms that turn its score into a weight."""
        if self.owns_keys and (numbers := self.tier.prefetched_numbers(column)):
            return numbers[: 2 + self.given.additive]
        return self._statistics(self.at(row, column)[1])

    def weight(self, row: Value, column: Value, product: Value, *shifts: Value) -> Value:
        """An element's weight in the forward pass, before dropout."""
        builder, problem = self.builder, self.problem
        score, seen = self.score(row, column, product)
        if self.given.additive:
            weight = problem.weight(score - shifts[0], shifts[1])
        else:
            weight = rough_exp2(builder.fma(score, problem.base_two, shifts[0]))
        return problem.only_if(seen, weight, 0)

    def damped(self, weights: BlockValues, products: BlockValues) -> BlockValues:
        """The weights times the derivative of the soft cap, for the `slope` of a product."""
        if self.given.softcap is None:
            return weights

        def damp(row: Value, column: Value, weight: Value, capped: Value) -> Value:
            return weight * self.builder.fma(-capped, capped, 1)

        return self.tier.map("damped", damp, weights, products)

    def slope(self, row: Value, column: Value, weight: Value, pull: Value, delta: Value) -> Value:
        """The gradient of an element's scaled product, given its `damped` weight."""
        if self.given.factors is None:
            return weight * (pull - delta)
        pull = self._if_kept(row, column, pull)
        return weight * self.builder.fma(pull, self.problem.dropout_gain, -delta)

    def _if_kept(self, row: Value, column: Value, value: Value) -> Value:
        problem, (head, query, key) = self.problem, self.at(row, column)
        if not (numbers := self.tier.prefetched_numbers(column)):
            return problem.dropped(value, head, query, key)
        own = problem.factor(head, key if self.owns_keys else query, self.owns_keys)
        return problem.if_kept(value, own, numbers[-1])

    def dropped(self, weights: BlockValues) -> BlockValues:
        """The weights that dropout keeps, without its gain."""
        if self.given.factors is None:
            return weights
        return self.tier.map("dropped", lambda *x: self._if_kept(*x), weights)

    def store(self, number: int, sums: Sums, factors: BlockValues | None = None) -> None:
        if factors is not None:
            self.tier.rescale(sums, factors)
        head = self.key_head if self.owns_keys else self.head
        self.tier.store(self.problem.results[number], head, self.first_own, sums)

    def store_scaled(self, number: int, sums: Sums, scale: Value) -> None:
        is_one = scale.constant == 1
        self.store(number, sums, None if is_one else self.tier.map("scales", lambda r, c: scale))


def forward(tier: Tier) -> None:
    """The output, by a softmax with a running maximum, and the statistics for the gradients."""
    work, problem, given = _Pass(tier), tier.problem, tier.problem.given
    queries = work.hold(given.query)
    sums = tier.start_sums("sums", problem.sizes.value_depth)
    softmax = (
        LazySoftmax(tier, sums) if isinstance(tier, PipelinedTier) else EagerSoftmax(tier, sums)
    )

    def masked(row: Value, column: Value, product: Value) -> Value:
        score, seen = work.score(row, column, product)
        return problem.only_if(seen, score, -math.inf)

    def step() -> None:
        scores = work.products(queries, work.other(given.key))
        if work.edge or given.mask is not None:
            scores = tier.map("masked", masked, scores)
        tier.accumulate(sums, work.dropped(softmax.weights(scores)), work.other(given.value))

    work.walk(step)
    peaks, totals = softmax.finish()
    if 0 in problem.results:
        work.store(0, sums, tier.map("factors", lambda r, c, x: problem.normaliser(x), totals))

    def store_statistic(number: int) -> None:
        values = tier.map(
            "statistic", lambda r, c, *x: problem.statistic(number, *x), peaks, totals
        )
        tier.store_rows(problem.results[number], work.head, work.first_own, values)

    for number in sorted(problem.results.keys() - {0}):
        store_statistic(number)


def query_gradient(tier: Tier) -> None:
    """The gradient of the queries. A workgroup owns queries, and loops over keys."""
    work, given = _Pass(tier), tier.problem.given
    queries, upstream = work.hold(given.query), work.hold(given.upstream)
    sums = tier.start_sums("query_sums", work.sizes.depth)

    def statistic(number: int) -> BlockValues:
        return tier.map("statistic", lambda row, column: work.statistics(row, column)[number])

    deltas, *shifts = map(statistic, range(2 + given.additive))

    def step() -> None:
        keys = work.other(given.key)
        products = work.products(queries, keys)
        weights = tier.map("weights", lambda *x: work.weight(*x), products, *shifts)
        weights = work.damped(weights, products)
        pulls = tier.product(upstream, work.other(given.value))
        slopes = tier.map("slopes", lambda *x: work.slope(*x), weights, pulls, deltas)
        tier.accumulate(sums, slopes, keys)

    work.walk(step)
    work.store_scaled(0, sums, tier.problem.scale)


def key_value_gradients(tier: Tier) -> None:
    """The gradients of keys and values. Blocks are transposed here: a row is a key."""
    work, problem, builder = _Pass(tier), tier.problem, tier.builder
    given, sizes = problem.given, problem.sizes
    keys = work.hold(given.key)
    values = work.hold(given.value) if 0 in problem.results else None
    depths = (sizes.depth, sizes.value_depth)

    def weight(row: Value, column: Value, product: Value) -> Value:
        return work.weight(row, column, product, *work.statistics(row, column)[1:])

    def slope(row: Value, column: Value, weight: Value, pull: Value) -> Value:
        return work.slope(row, column, weight, pull, work.statistics(row, column)[0])

    def step(sums: dict[int, Sums]) -> None:
        queries, upstream = work.other(given.query), work.other(given.upstream)
        weights = tier.map("weights", weight, work.products(keys, queries))
        if 1 in sums:
            tier.accumulate(sums[1], work.dropped(weights), upstream)
        if 0 in sums:
            slopes = tier.map("slopes", slope, weights, tier.product(values, upstream))
            tier.accumulate(sums[0], slopes, queries)

    def capped_step(sums: dict[int, Sums]) -> None:
        """Slopes need the products too. They come first, so that one block outlives their sum."""
        queries, upstream = work.other(given.query), work.other(given.upstream)
        pulls = tier.product(values, upstream)
        products = work.products(keys, queries)
        weights = tier.map("weights", weight, products)
        slopes = tier.map("slopes", slope, work.damped(weights, products), pulls)
        tier.accumulate(sums[0], slopes, queries)
        if 1 in sums:
            tier.accumulate(sums[1], work.dropped(weights), upstream)

    wanted = sorted(problem.results)
    for numbers in [[number] for number in wanted] if tier.apart else [wanted]:
        sums = {number: tier.start_sums("sums", depths[number]) for number in numbers}
        group = builder.size(sizes.group) if sizes.group > 1 else 1
        with builder.loop(group, "member", at_most=sizes.group) as member:
            work.head = work.key_head * sizes.group + builder.bind("member", member, sizes.group)
            is_damped = given.softcap is not None and 0 in sums
            work.walk(functools.partial(capped_step if is_damped else step, sums))
        for number, total in sums.items():
            work.store_scaled(number, total, problem.dropout_gain if number else problem.scale)


PASSES = {"forward": forward, "query": query_gradient, "key_value": key_value_gradients}
