"""Distributions of integers."""

from __future__ import annotations

import builtins
import math
import operator

import numpy as np

from lazyml import ops
from lazyml.ir import dtypes
from lazyml.ir.dtypes import DType, as_dtype
from lazyml.ops.checks import required
from lazyml.ops.conversion import TensorLike, cast
from lazyml.ops.operands import integers
from lazyml.random.counts import binomial_counts, hypergeometric_counts, poisson_counts
from lazyml.random.draws import (
    NOT_NEGATIVE,
    POSITIVE,
    POSITIVE_PROBABILITY,
    PROBABILITY,
    Draw,
    Home,
    Kind,
    Rule,
    Size,
    Source,
    obeying,
)
from lazyml.tensor.tensor import Tensor

#: The largest float that is safe to convert to int64.
_MOST = 2.0**63 - 2.0**39

_RATE = Rule("from 0 to 2**62", lambda x: (x >= 0) & (x <= 2.0**62))
_BELOW_ONE = Rule("in [0, 1)", lambda x: (x >= 0) & (x < 1))
_ABOVE_ONE = Rule("more than 1", lambda x: x > 1)


def _below(draw: Draw, count: int | Tensor, is_narrow: bool) -> Tensor:
    """Unsigned integers below `count`. As a uint64 tensor, a count of 0 stands for 2**64."""
    is_known = isinstance(count, int)
    # A remainder favours small values by count / 2**bits, so wide ranges take more bits.
    words = draw.bits() if is_known and count <= 1 << 12 and is_narrow else draw.wide_bits()
    spare: int | Tensor
    if isinstance(count, Tensor):
        spare, tries = -count % count, 0 if is_narrow else 16
    else:
        spare = (1 << 64) % count
        tries = 16 if spare and count > 1 << 44 else 0
    for _ in range(tries):  # draw again where the value is in the uneven part
        words = ops.where(words < spare, draw.wide_bits(), words)
    if isinstance(count, Tensor):
        return ops.where(count == 0, words, words % count)
    return words % count if count < 1 << 64 else words


def _trials(log_unit: Tensor, log_failure: Tensor) -> Tensor:
    """How many trials it takes to succeed once."""
    return cast(ops.minimum(ops.floor(log_unit / log_failure), _MOST), dtypes.int64) + 1


def count_parameter(name: str, value: TensorLike, draw: Draw) -> Tensor:
    """A parameter that counts things, as int64."""
    x = obeying(name, value, NOT_NEGATIVE)
    return cast(integers(name, x, draw.stream.counter), dtypes.int64)


class Discrete(Source):
    """The methods of `Generator` that draw integers."""

    def integers(
        self,
        low: TensorLike,
        high: TensorLike = None,
        size: Size = None,
        dtype: Kind = None,
        endpoint: bool = False,
        *,
        device: Home = None,
    ) -> Tensor:
        """Draw integers uniformly from [low, high), or from [0, low) if there is no `high`.

        With `endpoint`, the upper bound is included. The `dtype`, by default int64, must hold the
        whole range.

            >>> dice = lm.random.default_rng(0).integers(1, 7, size=10)
            >>> set(dice.tolist()) <= {1, 2, 3, 4, 5, 6}
            True
        """
        low, high = (0, low) if high is None else (low, high)
        if any(isinstance(x, Tensor) or np.ndim(x) for x in (low, high)):
            draw, _ = self._begin(size, None, device, low, high)
            return _within_tensors(draw, low, high, as_dtype(dtype or int), endpoint)
        low, high = operator.index(low), operator.index(high) + endpoint
        if low >= high:
            raise ValueError(f"there are no integers in [{low}, {high})")
        kind = dtypes.of_scalar(high - 1) if dtype is None else as_dtype(dtype)
        if kind.is_inexact or low < kind.lowest or high - 1 > kind.highest:
            raise ValueError(f"{kind} does not hold the integers in [{low}, {high})")
        fits = kind.bits > 32 and dtypes.int32.lowest <= low and high - 1 <= dtypes.int32.highest
        narrow = dtypes.int32 if fits else kind
        offsets = _below(self._begin(size, None, device)[0], high - low, narrow.bits <= 32)
        return cast(cast(offsets + low % (1 << offsets.dtype.bits), narrow), kind)

    def bytes(self, length: int, *, device: Home = None) -> builtins.bytes:
        """Random bytes, on the host."""
        words = self._begin(-(-operator.index(length) // 4), None, device)[0].bits()
        return words.tobytes()[:length]

    def poisson(self, lam: TensorLike = 1.0, size: Size = None, *, device: Home = None) -> Tensor:
        """Draw the numbers of independent events, of which `lam` are expected."""
        draw, (lam,) = self._begin(size, None, device, obeying("lam", lam, _RATE))
        return poisson_counts(draw, lam)

    def binomial(
        self, n: TensorLike, p: TensorLike, size: Size = None, *, device: Home = None
    ) -> Tensor:
        """Draw the numbers of successes in `n` trials that each have the chance `p`."""
        p = obeying("p", p, PROBABILITY)
        q = 1 - (np.asarray(p) if isinstance(p, list | tuple) else p)
        draw, (_, p, q) = self._begin(size, None, device, n, p, q)
        trials = count_parameter("n", n, draw)
        return binomial_counts(draw, n if isinstance(n, int) else trials, p, q)

    def negative_binomial(
        self, n: TensorLike, p: TensorLike, size: Size = None, *, device: Home = None
    ) -> Tensor:
        """Draw the numbers of failures before `n` successes that each have the chance `p`."""
        n, p = obeying("n", n, POSITIVE), obeying("p", p, POSITIVE_PROBABILITY)
        draw, (n, p) = self._begin(size, None, device, n, p)
        rate = draw.gamma(draw.tensor(n).detach()) * ((1 - p) / p)
        return poisson_counts(draw, obeying("the rate that n and p give", rate, _RATE))

    def geometric(self, p: TensorLike, size: Size = None, *, device: Home = None) -> Tensor:
        """Draw the numbers of trials up to and with the first success, which has the chance `p`."""
        draw, (p,) = self._begin(size, None, device, obeying("p", p, POSITIVE_PROBABILITY))
        return _trials(-draw.exponential(), ops.log1p(-draw.tensor(p)))

    def hypergeometric(
        self,
        ngood: TensorLike,
        nbad: TensorLike,
        nsample: TensorLike,
        size: Size = None,
        *,
        device: Home = None,
    ) -> Tensor:
        """Draw the numbers of good items among `nsample` that are taken without replacement."""
        draw, _ = self._begin(size, None, device, ngood, nbad, nsample)
        good, bad = count_parameter("ngood", ngood, draw), count_parameter("nbad", nbad, draw)
        taken = count_parameter("nsample", nsample, draw)
        left = obeying("ngood + nbad - nsample", good + bad - taken, NOT_NEGATIVE)
        return hypergeometric_counts(draw, good, bad, good + bad - left)

    def logseries(self, p: TensorLike, size: Size = None, *, device: Home = None) -> Tensor:
        """Draw integers `k` from 1 up, with chances that go as `p ** k / k`."""
        draw, (p,) = self._begin(size, None, device, obeying("p", p, _BELOW_ONE))
        # Kemp's mixture of geometric distributions.
        failure = -ops.expm1(ops.log1p(-draw.tensor(p)) * draw.open_unit())
        return _trials(-draw.exponential(), ops.log(failure))

    def zipf(self, a: TensorLike, size: Size = None, *, device: Home = None) -> Tensor:
        """Draw integers `k` from 1 to the largest int64, with chances that go as `k ** -a`."""
        draw, (a,) = self._begin(size, None, device, obeying("a", a, _ABOVE_ONE))
        slope = draw.tensor(a - 1)[..., None]

        def propose(tries: Draw) -> tuple[Tensor, Tensor]:
            # Devroye's method: the floor of a Pareto variate, of which 69 in 100 are accepted.
            least = ops.exp(-slope * math.log(_MOST))
            tail = least + (1 - least) * tries.open_unit()
            k = ops.floor(ops.minimum(tail ** (-1 / slope), _MOST))
            mass = k * ops.expm1(-slope * ops.log1p(1 / k))
            return k - 1, tries.unit() * mass >= ops.expm1(-slope * math.log(2))

        return cast(draw.accepted(16, propose), dtypes.int64) + 1


def _within_tensors(
    draw: Draw, low: TensorLike, high: TensorLike, kind: DType, endpoint: bool
) -> Tensor:
    if kind.is_inexact:
        raise ValueError(f"{kind} is no dtype of integers")
    whole = dtypes.uint64 if kind is dtypes.uint64 else dtypes.int64
    first, stop = (cast(integers("a bound", x, draw.stream.counter), whole) for x in (low, high))
    last = stop if endpoint else stop - 1
    fits = (first <= last) & (last <= stop) & (first >= kind.lowest) & (last <= kind.highest)
    problem = f"the bounds must ascend, and lie within {kind}"
    count = cast(required(last - first + 1, fits, problem), dtypes.uint64)
    return cast(_below(draw, count, kind.bits <= 32) + cast(first, dtypes.uint64), kind)
