"""Distributions of real numbers. Most are a function of uniform, normal or gamma variates."""

from __future__ import annotations

import math

from lazyml import ops
from lazyml.ops.conversion import TensorLike, cast
from lazyml.random.counts import poisson_counts
from lazyml.random.draws import (
    NOT_NEGATIVE,
    POSITIVE,
    Draw,
    Home,
    Kind,
    Size,
    Source,
    obeying,
    without_gradient,
)
from lazyml.tensor.tensor import Tensor


def _noncentral_chisquare(draw: Draw, df: TensorLike, nonc: TensorLike) -> Tensor:
    return 2 * draw.gamma(df / 2 + cast(poisson_counts(draw, nonc / 2), draw.wide))


class Continuous(Source):
    """The methods of `Generator` that draw floats."""

    def random(self, size: Size = None, dtype: Kind = None, *, device: Home = None) -> Tensor:
        """Draw uniformly from [0, 1)."""
        draw, _ = self._begin(size, dtype, device)
        return draw.unit(draw.dtype)

    def uniform(
        self,
        low: TensorLike = 0.0,
        high: TensorLike = 1.0,
        size: Size = None,
        dtype: Kind = None,
        *,
        device: Home = None,
    ) -> Tensor:
        """Draw uniformly from [low, high). As in NumPy, rounding can give `high` itself.

        >>> lm.random.uniform(-1, lm.asarray([1.0, 2.0, 3.0])).shape
        (3,)
        """
        draw, (low, high) = self._begin(size, dtype, device, low, high)
        unit = cast(draw.unit(draw.wide if draw.dtype.is_format else draw.dtype), draw.wide)
        return draw.result(unit * (high - low) + low)

    def normal(
        self,
        loc: TensorLike = 0.0,
        scale: TensorLike = 1.0,
        size: Size = None,
        dtype: Kind = None,
        *,
        device: Home = None,
    ) -> Tensor:
        """Draw from the normal distribution with mean `loc` and standard deviation `scale`.

        Only a `scale` that is a number is checked. In a tensor, its sign makes no difference.

            >>> lm.random.normal(0, 0.02, size=(4, 8)).shape
            (4, 8)
        """
        draw, (loc, scale) = self._begin(size, dtype, device, loc, scale)
        if not isinstance(scale, Tensor) and scale < 0:
            raise ValueError(f"the scale must not be negative, and is {scale}")
        return draw.result(draw.normal() * scale + loc)

    def standard_normal(
        self, size: Size = None, dtype: Kind = None, *, device: Home = None
    ) -> Tensor:
        """Draw from the normal distribution with mean 0 and variance 1."""
        return self.normal(0.0, 1.0, size, dtype, device=device)

    def lognormal(
        self,
        mean: TensorLike = 0.0,
        sigma: TensorLike = 1.0,
        size: Size = None,
        dtype: Kind = None,
        *,
        device: Home = None,
    ) -> Tensor:
        """Draw numbers whose logarithm is normal, with this mean and standard deviation."""
        sigma = obeying("sigma", sigma, NOT_NEGATIVE)
        draw, (mean, sigma) = self._begin(size, dtype, device, mean, sigma)
        return draw.result(ops.exp(draw.normal() * sigma + mean))

    def exponential(
        self, scale: TensorLike = 1.0, size: Size = None, dtype: Kind = None, *, device: Home = None
    ) -> Tensor:
        """Draw from the exponential distribution with mean `scale`."""
        scale = obeying("scale", scale, NOT_NEGATIVE)
        draw, (scale,) = self._begin(size, dtype, device, scale)
        return draw.result(draw.exponential() * scale)

    def standard_exponential(
        self, size: Size = None, dtype: Kind = None, *, device: Home = None
    ) -> Tensor:
        """Draw from the exponential distribution with mean 1."""
        return self.exponential(1.0, size, dtype, device=device)

    def laplace(
        self,
        loc: TensorLike = 0.0,
        scale: TensorLike = 1.0,
        size: Size = None,
        dtype: Kind = None,
        *,
        device: Home = None,
    ) -> Tensor:
        """Draw from the distribution whose density falls as `exp(-abs(x - loc) / scale)`."""
        scale = obeying("scale", scale, NOT_NEGATIVE)
        draw, (loc, scale) = self._begin(size, dtype, device, loc, scale)
        return draw.result((draw.exponential() - draw.exponential()) * scale + loc)

    def logistic(
        self,
        loc: TensorLike = 0.0,
        scale: TensorLike = 1.0,
        size: Size = None,
        dtype: Kind = None,
        *,
        device: Home = None,
    ) -> Tensor:
        """Draw from the distribution whose cumulative function is `sigmoid((x - loc) / scale)`."""
        scale = obeying("scale", scale, NOT_NEGATIVE)
        draw, (loc, scale) = self._begin(size, dtype, device, loc, scale)
        return draw.result(ops.log(ops.expm1(draw.exponential())) * scale + loc)

    def gumbel(
        self,
        loc: TensorLike = 0.0,
        scale: TensorLike = 1.0,
        size: Size = None,
        dtype: Kind = None,
        *,
        device: Home = None,
    ) -> Tensor:
        """Draw from the Gumbel distribution of maxima, with its mode at `loc`."""
        scale = obeying("scale", scale, NOT_NEGATIVE)
        draw, (loc, scale) = self._begin(size, dtype, device, loc, scale)
        return draw.result(loc - ops.log(-ops.log1p(-draw.open_unit())) * scale)

    def standard_cauchy(
        self, size: Size = None, dtype: Kind = None, *, device: Home = None
    ) -> Tensor:
        """Draw from the Cauchy distribution with median 0 and quartiles at -1 and 1."""
        draw, _ = self._begin(size, dtype, device)
        return draw.result(1 / ops.tan(draw.open_unit() * math.pi))

    def rayleigh(
        self, scale: TensorLike = 1.0, size: Size = None, dtype: Kind = None, *, device: Home = None
    ) -> Tensor:
        """Draw the lengths of vectors of two normal variates with deviation `scale`."""
        scale = obeying("scale", scale, NOT_NEGATIVE)
        draw, (scale,) = self._begin(size, dtype, device, scale)
        return draw.result(ops.sqrt(2 * draw.exponential()) * scale)

    def weibull(
        self, a: TensorLike, size: Size = None, dtype: Kind = None, *, device: Home = None
    ) -> Tensor:
        """Draw from the Weibull distribution with shape `a` and scale 1."""
        a = obeying("a", a, POSITIVE)
        draw, (a,) = self._begin(size, dtype, device, a)
        return draw.result(draw.exponential() ** (1 / a))

    def pareto(
        self, a: TensorLike, size: Size = None, dtype: Kind = None, *, device: Home = None
    ) -> Tensor:
        """Draw from the Lomax distribution with shape `a`, which is Pareto's less 1."""
        a = obeying("a", a, POSITIVE)
        draw, (a,) = self._begin(size, dtype, device, a)
        return draw.result(ops.expm1(draw.exponential() / a))

    def power(
        self, a: TensorLike, size: Size = None, dtype: Kind = None, *, device: Home = None
    ) -> Tensor:
        """Draw from [0, 1] with a density that grows as `x ** (a - 1)`."""
        a = obeying("a", a, POSITIVE)
        draw, (a,) = self._begin(size, dtype, device, a)
        return draw.result(ops.exp(-draw.exponential() / a))

    def triangular(
        self,
        left: TensorLike,
        mode: TensorLike,
        right: TensorLike,
        size: Size = None,
        dtype: Kind = None,
        *,
        device: Home = None,
    ) -> Tensor:
        """Draw from between `left` and `right`, with a density that rises straight to `mode`."""
        draw, (left, mode, right) = self._begin(size, dtype, device, left, mode, right)
        rise = obeying("mode - left", mode - left, NOT_NEGATIVE)
        fall = obeying("right - mode", right - mode, NOT_NEGATIVE)
        width, unit = obeying("right - left", right - left, POSITIVE), draw.open_unit()
        is_rising = unit * width < rise
        reach = ops.sqrt(ops.where(is_rising, unit * rise, (1 - unit) * fall) * width)
        return draw.result(ops.where(is_rising, left + reach, right - reach))

    def wald(
        self,
        mean: TensorLike,
        scale: TensorLike,
        size: Size = None,
        dtype: Kind = None,
        *,
        device: Home = None,
    ) -> Tensor:
        """Draw from the inverse Gaussian distribution, whose variance is `mean ** 3 / scale`."""
        mean = obeying("mean", mean, POSITIVE)
        scale = obeying("scale", scale, POSITIVE)
        draw, (mean, scale) = self._begin(size, dtype, device, mean, scale)
        # Michael, Schucany and Haas: the roots of a quadratic are the mean times and over `ratio`.
        half = draw.normal() ** 2 * (mean / (2 * scale))
        ratio = 1 + half + ops.sqrt(half * (half + 2))
        return draw.result(ops.where(draw.unit() * (1 + ratio) <= ratio, 1 / ratio, ratio) * mean)

    def gamma(
        self,
        shape: TensorLike,
        scale: TensorLike = 1.0,
        size: Size = None,
        dtype: Kind = None,
        *,
        device: Home = None,
    ) -> Tensor:
        """Draw from the gamma distribution, whose mean is `shape * scale`."""
        shape = obeying("shape", shape, NOT_NEGATIVE)
        scale = obeying("scale", scale, NOT_NEGATIVE)
        draw, (shape, scale) = self._begin(size, dtype, device, shape, scale)
        return draw.result(draw.gamma(shape) * scale)

    def standard_gamma(
        self, shape: TensorLike, size: Size = None, dtype: Kind = None, *, device: Home = None
    ) -> Tensor:
        """Draw from the gamma distribution with scale 1."""
        return self.gamma(shape, 1.0, size, dtype, device=device)

    def beta(
        self,
        a: TensorLike,
        b: TensorLike,
        size: Size = None,
        dtype: Kind = None,
        *,
        device: Home = None,
    ) -> Tensor:
        """Draw from the beta distribution on [0, 1], whose mean is `a / (a + b)`."""
        a = obeying("a", a, POSITIVE)
        b = obeying("b", b, POSITIVE)
        draw, (a, b) = self._begin(size, dtype, device, a, b)
        return draw.result(1 / (1 + ops.exp(draw.log_gamma(b) - draw.log_gamma(a))))

    def chisquare(
        self, df: TensorLike, size: Size = None, dtype: Kind = None, *, device: Home = None
    ) -> Tensor:
        """Draw sums of the squares of `df` standard normal variates."""
        df = obeying("df", df, POSITIVE)
        draw, (df,) = self._begin(size, dtype, device, df)
        return draw.result(2 * draw.gamma(df / 2))

    def noncentral_chisquare(
        self,
        df: TensorLike,
        nonc: TensorLike,
        size: Size = None,
        dtype: Kind = None,
        *,
        device: Home = None,
    ) -> Tensor:
        """Like `chisquare`, where the squares of the normal variates' means add up to `nonc`."""
        df = obeying("df", df, POSITIVE)
        nonc = obeying("nonc", nonc, NOT_NEGATIVE)
        draw, (df, nonc) = self._begin(size, dtype, device, df, nonc)
        return draw.result(_noncentral_chisquare(draw, df, nonc))

    def standard_t(
        self, df: TensorLike, size: Size = None, dtype: Kind = None, *, device: Home = None
    ) -> Tensor:
        """Draw from Student's t distribution with `df` degrees of freedom."""
        df = obeying("df", df, POSITIVE)
        draw, (df,) = self._begin(size, dtype, device, df)
        return draw.result(draw.normal() * ops.exp(draw.log_gamma(df / 2) / -2) * (df / 2) ** 0.5)

    def f(
        self,
        dfnum: TensorLike,
        dfden: TensorLike,
        size: Size = None,
        dtype: Kind = None,
        *,
        device: Home = None,
    ) -> Tensor:
        """Draw ratios of two chi-square variates, each over its degrees of freedom."""
        dfnum = obeying("dfnum", dfnum, POSITIVE)
        dfden = obeying("dfden", dfden, POSITIVE)
        draw, (dfnum, dfden) = self._begin(size, dtype, device, dfnum, dfden)
        ratio = ops.exp(draw.log_gamma(dfnum / 2) - draw.log_gamma(dfden / 2))
        return draw.result(ratio * (dfden / dfnum))

    def noncentral_f(
        self,
        dfnum: TensorLike,
        dfden: TensorLike,
        nonc: TensorLike,
        size: Size = None,
        dtype: Kind = None,
        *,
        device: Home = None,
    ) -> Tensor:
        """Like `f`, with a numerator from `noncentral_chisquare`."""
        dfnum = obeying("dfnum", dfnum, POSITIVE)
        dfden = obeying("dfden", dfden, POSITIVE)
        nonc = obeying("nonc", nonc, NOT_NEGATIVE)
        draw, (dfnum, dfden, nonc) = self._begin(size, dtype, device, dfnum, dfden, nonc)
        ratio = _noncentral_chisquare(draw, dfnum, nonc) / (2 * draw.gamma(dfden / 2))
        return draw.result(ratio * (dfden / dfnum))

    def vonmises(
        self,
        mu: TensorLike,
        kappa: TensorLike,
        size: Size = None,
        dtype: Kind = None,
        *,
        device: Home = None,
    ) -> Tensor:
        """Draw angles in [-pi, pi], with a density that goes as `exp(kappa * cos(x - mu))`."""
        kappa = obeying("kappa", kappa, NOT_NEGATIVE)
        draw, (mu, kappa) = self._begin(size, dtype, device, mu, kappa)
        twice = 2 * without_gradient(draw.tensor(kappa))[..., None]
        # Best and Fisher propose a wrapped Cauchy variate of this width, and accept 65 in 100.
        squared = 1 / (ops.hypot(twice, 1) + twice)

        def propose(tries: Draw) -> tuple[Tensor, Tensor]:
            half = ops.atan(ops.sqrt(squared) * ops.tan((tries.open_unit() - 0.5) * math.pi))
            level = twice * ops.sin(half) ** 2 + (1 + squared) / 2
            return 2 * half, tries.unit() < level * ops.exp(1 - level)

        angle = draw.accepted(16, propose) + mu
        return draw.result((angle + math.pi) % math.tau - math.pi)
