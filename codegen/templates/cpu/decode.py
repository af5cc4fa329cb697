"""Attention for a few queries, as in generating a token. A workgroup takes one query of one head.

The lanes run along the depth while it reads keys and values, and across a step's keys while it
computes their weights.
"""

from __future__ import annotations

import functools
import math
import operator

from lazyml.codegen.kernel_ir.builder import Value, all_of
from lazyml.codegen.templates.attention.problem import LOWEST, Problem
from lazyml.codegen.templates.cpu.lanes import across_lanes, lanes_of, zero_unless
from lazyml.ir import dtypes
from lazyml.ir.index import Index
from lazyml.ir.node import Node
from lazyml.ir.sizes import ceil_div


def decode(problem: Problem) -> None:
    builder, given, sizes = problem.builder, problem.given, problem.sizes
    lanes, thread = lanes_of(builder), builder.thread
    number, head = problem.launch(sizes.queries, sizes.heads, lanes)
    query, key_head = builder.bind("query", number, sizes.queries), head // sizes.group

    def parts(depth: int) -> list[tuple[Index, Value | None]]:
        """The vectors of a row, and for a last one that is not whole, the lanes that it has."""
        return [
            (builder.bind("lane", thread, count) + first, thread < count if count < lanes else None)
            for first in range(0, depth, lanes)
            for count in [min(depth - first, lanes)]
        ]

    def row_of(node: Node, head: Index, position: Index) -> list[Value]:
        return [
            zero_unless(
                builder,
                inside,
                functools.partial(problem.element, node, head, position, at),
                dtypes.float32,
            )
            for at, inside in parts(node.shape[3])
        ]

    zero, held = builder.literal(0, dtypes.float32), row_of(given.query, head, query)
    sums = [builder.variable("sums", zero) for _ in range(ceil_div(sizes.value_depth, lanes))]
    peak = builder.variable("peak", builder.literal(LOWEST, dtypes.float32))
    total, weights = (
        builder.variable("total", zero),
        builder.shared("weights", dtypes.float32, lanes),
    )
    end = problem.visibility.keys_seen(number + 1)
    start = builder.min(problem.visibility.first_key(number), end)
    with builder.loop((end - start).ceil_div(lanes), "step") as step:
        first = start + step * lanes
        count, products = builder.min(end - first, lanes), builder.variable("products", zero)
        with builder.loop(count, "key") as key:
            keys = row_of(given.key, key_head, builder.bind("key", first + key, sizes.keys))
            terms = functools.reduce(operator.add, map(operator.mul, held, keys))
            product = across_lanes("add", [terms], lanes)
            builder.store(
                products, None, builder.select(thread.equals(key), product, builder.load(products))
            )

        own = builder.bind("key", builder.min(first + thread, end - 1), sizes.keys)
        score, allowed = problem.score(problem.capped(builder.load(products)), head, query, own)
        score = problem.only_if(all_of(allowed, thread < count), score, -math.inf)
        higher = builder.max(builder.load(peak), across_lanes("maximum", [score], lanes))
        decay, weight = problem.weight(builder.load(peak), higher), problem.weight(score, higher)
        builder.store(peak, None, higher)
        builder.store(total, None, builder.fma(builder.load(total), decay, weight))
        builder.store(weights, thread, problem.dropped(weight, head, query, own))

        for part in sums:
            builder.store(part, None, builder.load(part) * decay)
        with builder.loop(count, "key") as key:
            values = row_of(given.value, key_head, builder.bind("key", first + key, sizes.keys))
            weight = builder.load(weights, key)
            for part, value in zip(sums, values, strict=True):
                builder.store(part, None, builder.fma(weight, value, builder.load(part)))

    whole = across_lanes("add", [builder.load(total)], lanes)
    for at, result in problem.results.items():
        if at:
            problem.write(result, problem.statistic(at, builder.load(peak), whole), head, query)
            continue
        for part, (depth, inside) in zip(sums, parts(sizes.value_depth), strict=True):
            with builder.when(inside):
                problem.write(
                    result, builder.load(part) * problem.normaliser(whole), query, head, depth
                )
