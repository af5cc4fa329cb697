"""Attention for a few queries, as when a language model generates from its cache.

The work is reading keys and values, so all threads of a workgroup share one query's. A team of
neighbouring threads reads a row, and keeps a softmax of its own over the rows that it has read.
The teams' results are merged once, at the end.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from lazyml.codegen.kernel_ir.builder import Value, all_of
from lazyml.codegen.kernel_ir.types import Memory
from lazyml.codegen.templates.attention.problem import LOWEST, Problem, run_width
from lazyml.codegen.templates.teams import Teams
from lazyml.ir import dtypes
from lazyml.ir.index import Index
from lazyml.ir.node import Node
from lazyml.ir.sizes import ceil_div, power_of_two_above, power_of_two_below


class Tiling(NamedTuple):
    threads: int
    #: The keys that a team reads at once, so that their loads overlap.
    keys: int
    #: The query heads of a workgroup, which share what it reads.
    heads: int = 1


def _run(problem: Problem) -> int:
    """The elements of a row that a thread has: 16 bytes, or more if teams would be too large."""
    limits, sizes = problem.builder.capabilities, problem.sizes
    most = limits.subgroup_size if limits.subgroup_size > 1 else 8
    depth = power_of_two_above(max(sizes.depth, sizes.value_depth))
    return max(16 // problem.dtype.itemsize, depth // most)


def _registers(problem: Problem, tiling: Tiling) -> int:
    """A run of each query, sum, key and value. The rest is fitted to Mesa's compilers."""
    _, keys, heads = tiling
    return 2 * _run(problem) * (heads + keys) + 4 * heads + keys * (heads + 1) + 24


def choose(problem: Problem, preferred: Tiling | None) -> Tiling:
    """The most heads that suit the shape, and then the most keys that the registers hold.

    A `preferred` tiling gives the threads, and the most keys.
    """
    limits, sizes = problem.builder.capabilities, problem.sizes
    workgroups = sizes.batch * sizes.heads * sizes.queries * problem.how.pieces

    def threads(heads: int) -> int:
        """Few workgroups need many threads each to keep enough loads in flight."""
        is_few = workgroups <= 2 * heads * limits.compute_units
        usual = (512 if heads == 1 else 256) if is_few else 128
        wanted = preferred.threads if preferred else usual
        return min(wanted, power_of_two_below(limits.max_workgroup_size))

    tilings = [
        Tiling(threads(heads), keys, heads)
        for heads in (4, 3, 2, 1)
        if sizes.group % heads == 0 and (heads == 1 or workgroups >= heads * limits.compute_units)
        for keys in (4, 2, 1)
        if preferred is None or keys <= preferred.keys
    ]
    held = (t for t in tilings if limits.holds(_registers(problem, t), t.threads))
    return next(held, tilings[-1])


class _Row(NamedTuple):
    """The query, the running softmax and the weighted sums of one head, in one thread."""

    head: Index
    query: Memory | None
    peak: Memory
    total: Memory
    sums: Memory


class Decoder:
    """Builds the kernel, with a workgroup for each query and bundle of `tiling.heads` heads."""

    def __init__(self, problem: Problem, tiling: Tiling) -> None:
        self.problem, self.tiling = problem, tiling
        self.builder = builder = problem.builder
        limits, sizes = builder.capabilities, problem.sizes
        self.run = _run(problem)
        size = ceil_div(power_of_two_above(max(sizes.depth, sizes.value_depth)), self.run)
        #: The teams of a subgroup, which merge their results without shared memory.
        self.neighbours = max(limits.subgroup_size // size, 1)
        #: What shared memory holds for each such set of teams: sums, a peak and a total.
        self.pitch = size * self.run + 2
        room = 3 * limits.max_shared_bytes // 4 // (4 * self.pitch)
        count = min(tiling.threads // size, power_of_two_below(room) * self.neighbours)
        self.teams = Teams(builder, size, max(count, self.neighbours), adjacent=True)
        self.parts = self.teams.count // self.neighbours
        #: Without room, as for a deep head on small subgroups, a step reads each run as it is used.
        self.has_room = limits.holds(_registers(problem, tiling), self.teams.threads)

        query, bundle = problem.launch(
            sizes.queries, sizes.heads // tiling.heads, self.teams.threads
        )
        self.query = builder.bind("query", query, sizes.queries)
        self.key_head = bundle // (sizes.group // tiling.heads)
        seen = problem.visibility.first_key(query), problem.visibility.keys_seen(query + 1)
        self.first, self.last = problem.share(*seen)
        self.rows = [self._start(bundle * tiling.heads + n) for n in range(tiling.heads)]

    def _start(self, head: Index) -> _Row:
        builder = self.builder
        zero = builder.literal(0, dtypes.float32)
        return _Row(
            head,
            self._query(head) if self.has_room else None,
            builder.variable("peak", builder.literal(LOWEST, dtypes.float32)),
            builder.variable("total", zero),
            builder.filled("sums", zero, self.run),
        )

    def _query(self, head: Index) -> Memory:
        return self._read("query", self.problem.given.query, head, self.query)

    def _value(self, key: Index) -> Memory:
        return self._read("value", self.problem.given.value, self.key_head, key)

    def _read(self, name: str, node: Node, head: Index, position: Index) -> Memory:
        """This thread's run of a row, with zeros past its end."""
        builder, evaluator, depth = self.builder, self.problem.evaluator, node.shape[3]
        width = run_width(depth, 16 // self.problem.dtype.itemsize)
        values = builder.local(name, dtypes.float32, self.run)
        with builder.loop(self.run // width, "part", unroll=True) as part:
            start = self.teams.member * self.run + part * width
            inside = start < depth if depth < self.teams.size * self.run else None
            run = builder.bind(
                "run", self.problem.only_if(inside, start, 0) // width, depth // width
            )
            with evaluator.lanes(width) as lane:
                value = self.problem.element(node, head, position, run * width + lane)
                slot = part * width + evaluator.lane
                builder.store(values, slot, self.problem.only_if(inside, value, 0))
        return values

    def build(self) -> None:
        builder, how = self.builder, self.problem.how
        span = self.teams.count * self.tiling.keys
        most = ceil_div(how.reach(1, self.problem.sizes.keys), span * how.pieces)
        with builder.loop((self.last - self.first).ceil_div(span), "step", at_most=most) as n:
            self._step(self.first + n * span + self.teams.team)
        partials = builder.shared("partials", dtypes.float32, self.parts * self.pitch)
        for row in self.rows:
            if row is not self.rows[0]:
                builder.barrier()
            self._publish(row, partials)
            builder.barrier()
            self._finish(row, partials)

    def _step(self, first: Value) -> None:
        builder, problem, given = self.builder, self.problem, self.problem.given
        wanted = [first + number * self.teams.count for number in range(self.tiling.keys)]
        # Past the end, the last key that the query sees is read again, and gets no weight.
        places = [
            builder.bind("key", builder.min(key, self.last - 1), problem.sizes.keys)
            for key in wanted
        ]
        keys = [self._read("key", given.key, self.key_head, place) for place in places]
        early = [self._value(place) for place in places] if self.has_room else None
        for row in self.rows:
            products = self._products(row.query or self._query(row.head), keys)
            scores = []
            for number, (key, place) in enumerate(zip(wanted, places, strict=True)):
                product = problem.capped(builder.load(products, number))
                score, allowed = problem.score(product, row.head, self.query, place)
                scores.append(problem.only_if(all_of(allowed, key < self.last), score, -math.inf))
            peak = builder.load(row.peak)
            for score in scores:
                peak = builder.max(peak, score)
            self._raise_peak(row, peak)
            values = early or map(self._value, places)
            for score, place, value in zip(scores, places, values, strict=True):
                weight = problem.weight(score, peak)
                builder.store(row.total, None, builder.load(row.total) + weight)
                weight = problem.dropped(weight, row.head, self.query, place)
                with builder.loop(self.run, "lane", unroll=True) as lane:
                    operands = weight, builder.load(value, lane), builder.load(row.sums, lane)
                    builder.store(row.sums, lane, builder.fma(*operands))

    def _products(self, query: Memory, keys: list[Memory]) -> Memory:
        builder = self.builder
        products = builder.filled("products", builder.literal(0, dtypes.float32), len(keys))
        with builder.loop(self.run, "lane", unroll=True) as lane:
            for number, key in enumerate(keys):
                factors = builder.load(query, lane), builder.load(key, lane)
                total = builder.fma(*factors, builder.load(products, number))
                builder.store(products, number, total)
        self.teams.combine("add", products)
        return products

    def _raise_peak(self, row: _Row, peak: Value) -> None:
        builder = self.builder
        decay = self.problem.weight(builder.load(row.peak), peak).named("decay")
        builder.store(row.peak, None, peak)
        builder.store(row.total, None, builder.load(row.total) * decay)
        with builder.loop(self.run, "lane", unroll=True) as lane:
            builder.store(row.sums, lane, builder.load(row.sums, lane) * decay)

    def _publish(self, row: _Row, partials: Memory) -> None:
        """Merge the teams of each subgroup, and leave the result in shared memory."""
        builder, teams = self.builder, self.teams
        masks = [teams.size << bit for bit in range(self.neighbours.bit_length() - 1)]

        def summed(value: Value) -> Value:
            for mask in masks:
                value = value + builder.shuffle_xor(value, mask)
            return value

        peak = builder.load(row.peak)
        for mask in masks:
            peak = builder.max(peak, builder.shuffle_xor(peak, mask))
        self._raise_peak(row, peak)
        total = summed(builder.load(row.total))
        with builder.loop(self.run, "lane", unroll=True) as lane:
            builder.store(row.sums, lane, summed(builder.load(row.sums, lane)))
        start = teams.team // self.neighbours * self.pitch
        with builder.when((teams.team % self.neighbours).equals(0)):
            with builder.when(teams.is_first_member):
                builder.store(partials, start, peak)
                builder.store(partials, start + 1, total)
            with builder.loop(self.run, "lane", unroll=True) as lane:
                slot = start + 2 + teams.member * self.run + lane
                builder.store(partials, slot, builder.load(row.sums, lane))

    def _finish(self, row: _Row, partials: Memory) -> None:
        """Merge the subgroups' results and write them, with a thread for each output element."""
        builder, problem, threads = self.builder, self.problem, self.teams.threads
        depth = problem.sizes.value_depth
        with builder.loop(ceil_div(depth, threads), "round") as round:
            column = round * threads + builder.thread
            with builder.when(column < depth):
                starts = range(0, self.parts * self.pitch, self.pitch)
                peaks = [builder.load(partials, start) for start in starts]
                peak = peaks[0]
                for other in peaks[1:]:
                    peak = builder.max(peak, other)
                total = sum = builder.literal(0, dtypes.float32)
                for start, own in zip(starts, peaks, strict=True):
                    weight = problem.weight(own, peak)
                    total = builder.fma(weight, builder.load(partials, start + 1), total)
                    sum = builder.fma(weight, builder.load(partials, column + (start + 2)), sum)
                for number, result in problem.results.items():
                    if number == 0:
                        at = self.query, row.head, builder.bind("column", column, depth)
                        problem.write(result, sum * problem.normaliser(total), *at)
                        continue
                    with builder.when(column.equals(0)):
                        value = problem.statistic(number, peak, total)
                        problem.write(result, value, row.head, self.query)
