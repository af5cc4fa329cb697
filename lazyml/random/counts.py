"""One sampler for the Poisson, binomial and hypergeometric distributions.

Each counts what falls in the first cell of a small table with fixed totals, so the other cells rise
or fall with it. The chance of a count is in proportion to the product of the cells' own Poisson
probabilities. A small mean inverts the cumulative distribution. A large one uses Stadlober's ratio
of uniforms, and works with distances from the means, which lose no digits.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from lazyml import ops
from lazyml.ambient import no_grad
from lazyml.ir import dtypes
from lazyml.ops.conversion import cast
from lazyml.random.draws import Draw, log1p_remainder
from lazyml.tensor.building import constant
from lazyml.tensor.tensor import Tensor

#: Up to this mean, the chance of a count of `_TERMS` or more is below 10**-12.
_SMALL, _TERMS = 10, 40
#: At least half of the proposals are accepted.
_TRIES = 24


class Cell(NamedTuple):
    """A cell of the table."""

    mean: Tensor
    #: What it holds when the count is 0, and whether it rises (1) or falls (-1) with the count.
    start: Tensor | int
    sign: int


def _by_inversion(draw: Draw, cells: Sequence[Cell]) -> Tensor:
    odds = functools.reduce(operator.mul, (cell.mean**cell.sign for cell in cells))
    odds = ops.where(cells[0].mean > 0, odds, 0)
    weight = constant(1, draw.wide, draw.device)
    totals = [weight]
    for count in range(_TERMS - 1):
        weight = weight * odds
        for _, start, sign in cells:
            step = constant(count + (sign > 0), draw.wide, draw.device)
            weight = weight / (start + step) if sign > 0 else weight * ops.maximum(start - step, 0)
        totals.append(totals[-1] + weight)
    # Scaling by the sum as it was rounded leaves no gap above the last total.
    level = draw.unit() * totals[-1]
    return functools.reduce(operator.add, (cast(level >= x, dtypes.int32) for x in totals[:-1]))


def _log_poisson(mean: Tensor, distance: Tensor) -> Tensor:
    """The logarithm of the Poisson probability of `mean + distance`, by Stirling's series."""
    count, t = mean + distance, distance / mean
    deviance = mean * (t * t + (1 + t) * log1p_remainder(t, 2))
    series = (1 / 12 - (1 / 360 - 1 / (1260 * count**2)) / count**2) / count
    some = -deviance - ops.log(count * math.tau) / 2 - series
    return ops.where(count > 0.5, some, ops.where(count > -0.5, -mean, -math.inf))


def _by_rejection(draw: Draw, cells: Sequence[Cell], variance: Tensor) -> Tensor:
    means = [cell.mean[..., None] for cell in cells]
    fraction = means[0] - ops.floor(means[0])
    width = ops.sqrt((variance[..., None] + 0.5) * (8 / math.e)) + (3 - 2 * math.sqrt(3 / math.e))

    def log_chance(offset: Tensor | int) -> Tensor:
        pairs = zip(means, cells, strict=True)
        terms = (_log_poisson(mean, (offset - fraction) * cell.sign) for mean, cell in pairs)
        return functools.reduce(operator.add, terms)

    def propose(tries: Draw) -> tuple[Tensor, Tensor]:
        height = tries.open_unit()
        offset = ops.floor(fraction + 0.5 + width * (tries.open_unit() - 0.5) / height)
        peak = ops.maximum(log_chance(0), log_chance(1))  # the mode is next to the mean
        return offset, 2 * ops.log(height) <= log_chance(offset) - peak

    return cast(cells[0].mean, dtypes.int64) + cast(draw.accepted(_TRIES, propose), dtypes.int64)


def _counts(draw: Draw, cells: Sequence[Cell], variance: Tensor, mean: object) -> Tensor:
    """The first cell must have the smallest mean. If `mean` is a number, one method is enough."""
    with no_grad():
        if isinstance(mean, int | float):
            if mean < _SMALL:
                return cast(_by_inversion(draw, cells), dtypes.int64)
            return _by_rejection(draw, cells, variance)
        few, many = _by_inversion(draw, cells), _by_rejection(draw, cells, variance)
        return ops.where(cells[0].mean < _SMALL, few, many)


def poisson_counts(draw: Draw, mean: Tensor | float) -> Tensor:
    rate = draw.tensor(mean)
    return _counts(draw, [Cell(rate, 0, 1)], rate, mean)


def binomial_counts(draw: Draw, n: Tensor | int, p: Tensor | float, q: Tensor | float) -> Tensor:
    """Successes in `n` trials. `q` is `1 - p`, given apart so that it keeps its digits."""
    is_known = not any(isinstance(x, Tensor) for x in (n, p, q))
    trials, chances = draw.tensor(n), (draw.tensor(p), draw.tensor(q))
    rare, common = ops.minimum(*chances), ops.maximum(*chances)
    cells = [Cell(trials * rare, 0, 1), Cell(trials * common, trials, -1)]
    counts = _counts(draw, cells, trials * rare * common, n * min(p, q) if is_known else None)
    return ops.where(chances[0] > chances[1], n - counts, counts)


def hypergeometric_counts(draw: Draw, good: Tensor, bad: Tensor, sample: Tensor) -> Tensor:
    """The good ones in a sample, for int64 parameters."""
    # Count the rarer kind, in the smaller of the sample and the rest.
    total = good + bad
    rare, taken = ops.minimum(good, bad), ops.minimum(sample, total - sample)
    kinds, parts = (rare, total - rare), (taken, total - taken)
    size = draw.tensor(ops.maximum(total, 1))
    (a, b), (c, d) = ([draw.tensor(x) * (draw.tensor(y) / size) for y in parts] for x in kinds)
    rare_left, common_taken, rest = map(draw.tensor, (rare, taken, total - rare - taken))
    cells = [Cell(a, 0, 1), Cell(b, rare_left, -1), Cell(c, common_taken, -1), Cell(d, rest, 1)]
    counts = _counts(draw, cells, a * (d / ops.maximum(size - 1, 1)), None)
    counts = ops.where(good > bad, taken - counts, counts)
    return ops.where(sample > taken, good - counts, counts)
