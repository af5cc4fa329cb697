"""Random numbers. They follow PyTorch's distributions, but not its streams."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from lazyml import ops
from lazyml.ir import dtypes
from lazyml.ir.dtypes import DType
from lazyml.ir.views import Shape
from lazyml.ops.complex_numbers import from_pairs
from lazyml.ops.conversion import cast
from lazyml.random import masks
from lazyml.random.counts import binomial_counts, poisson_counts
from lazyml.random.draws import Draw, float_dtype
from lazyml.random.generator import Generator
from lazyml.tensor.tensor import Tensor
from lazyml.torch.aten.assertions import asserted
from lazyml.torch.aten.promotion import wide
from lazyml.torch.generators import Keyed, new_key
from lazyml.torch.lowering import Result
from lazyml.torch.table import in_one_step, lowers

in_one_step("rand rand.generator randn randn.generator normal.float_float")
in_one_step("randint randint.generator randint.low randint.low_generator")
in_one_step("bernoulli bernoulli.p bernoulli.Tensor")


def _draw(generator: Generator, shape: Shape, dtype: DType = dtypes.float32) -> Draw:
    return generator._begin(shape, dtype, None)[0]


def _demand(holds: bool, problem: str) -> None:
    if not holds:
        raise RuntimeError(problem)


def _fill(x: Tensor, generator: Generator, variates: Callable[[Draw], Tensor]) -> None:
    """A complex number gets a variate for each of its parts."""
    if not x.dtype.is_inexact:
        raise NotImplementedError(f"this distribution needs a floating-point dtype, not {x.dtype}")
    draw = _draw(generator, (*x.shape, 2) if x.dtype.is_complex else x.shape, x.dtype.real)
    values = draw.result(variates(draw))
    x[...] = from_pairs(values) if x.dtype.is_complex else values


@lowers("uniform_", meta=False)
def uniform_(x: Tensor, low: float, high: float, *, generator: Generator) -> None:
    def variates(draw: Draw) -> Tensor:
        most = float(ops.finfo(draw.dtype).max)
        _demand(low <= high, f"uniform_ expects a [from, to) range, but found {low} > {high}")
        _demand(max(-low, high, high - low) <= most, f"the range is too wide for {draw.dtype}")
        values = draw.result(draw.unit() * (high - low) + low)
        return ops.where(values < high, values, low)  # rounding can reach the open end

    _fill(x, generator, variates)


def _require_deviation(std: float) -> None:
    _demand(std >= 0, f"normal expects std >= 0.0, but found std {std}")


@lowers("normal_", meta=False)
def normal_(x: Tensor, mean: float, std: float, *, generator: Generator) -> None:
    _require_deviation(std)
    scale = std / math.sqrt(2) if x.dtype.is_complex else std
    _fill(x, generator, lambda draw: draw.normal() * scale + mean)


@lowers("normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor")
def normal(mean: Any, std: Any, *, generator: Generator, result: Result) -> Tensor:
    if isinstance(std, Tensor):
        std = asserted(std, std >= 0, "normal expects all elements of std >= 0.0")
    else:
        _require_deviation(std)
    noise = ops.zeros(result.shape, dtypes.accumulator(result.dtype))
    normal_(noise, 0.0, 1.0, generator=generator)
    return ops.add(noise * std, mean)


@lowers("log_normal_", meta=False)
def log_normal_(x: Tensor, mean: float, std: float, *, generator: Generator) -> None:
    _demand(std > 0, f"log_normal_ expects std > 0.0, but found std={std}")
    x[...] = generator.lognormal(mean, std, x.shape, x.dtype)


@lowers("exponential_", meta=False)
def exponential_(x: Tensor, rate: float, *, generator: Generator) -> None:
    """Programs divide by these to choose among many, so the small ones keep all their bits."""
    _demand(rate > 0, f"exponential_ expects lambda > 0.0, but found lambda={rate}")
    draw = _draw(generator, x.shape, x.dtype)
    least = ops.finfo(x.dtype).smallest_normal * ops.finfo(x.dtype).eps
    values = ops.log1p(-draw.open_unit()) * (-1 / rate)
    x[...] = draw.result(ops.maximum(values, float(least)) if rate < math.inf else values)


@lowers("cauchy_", meta=False)
def cauchy_(x: Tensor, median: float, sigma: float, *, generator: Generator) -> None:
    _demand(sigma > 0, f"cauchy_ expects sigma > 0.0, but found sigma={sigma}")
    x[...] = generator.standard_cauchy(x.shape, dtypes.accumulator(x.dtype)) * sigma + median


@lowers("geometric_", meta=False)
def geometric_(x: Tensor, p: float, *, generator: Generator) -> None:
    _demand(0 < p < 1, f"geometric_ expects p to be in (0, 1), but got p={p}")
    x[...] = ops.ceil(_draw(generator, x.shape).exponential() * (-1 / math.log1p(-p)))


@lowers("bernoulli_.float bernoulli_.Tensor", meta=False, host=("p",))
def bernoulli_(x: Tensor, p: Any, *, generator: Generator) -> None:
    draw = _draw(generator, x.shape, p.dtype if isinstance(p, Tensor) else dtypes.float32)
    if isinstance(p, Tensor):
        p = asserted(p, (p >= 0) & (p <= 1), "a probability must be in [0, 1]")
    else:
        _demand(0 <= p <= 1, f"bernoulli_ expects p to be in [0, 1], but got p={p}")
    x[...] = draw.open_unit() < p


@lowers("native_dropout")
def native_dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    _demand(0 <= p <= 1, f"dropout probability has to be between 0 and 1, but got {p}")
    if train is False:
        return x, ops.ones_like(x, dtypes.bool)
    if p == 1:
        return ops.zeros_like(x), ops.zeros_like(x, dtypes.bool)
    kept = masks.kept(Keyed(*new_key(None, x.device)).stream, x.shape, p)
    return native_dropout_backward(x, kept, masks.gain(p)), kept


@lowers("native_dropout_backward")
def native_dropout_backward(y: Tensor, kept: Tensor, scale: float) -> Tensor:
    y = wide(y)
    return y * (cast(kept, y.dtype.real) * scale)


@lowers("rrelu_with_noise")
def rrelu(
    x: Tensor, noise: Tensor, low: float, high: float, train: bool, generator: Generator
) -> Tensor:
    _demand(low <= high, f"the lower bound {low} must not exceed the upper bound {high}")
    if not train:
        return ops.where(x > 0, x, wide(x) * ((low + high) / 2))
    slopes = generator.uniform(low, high, x.shape, dtypes.accumulator(x.dtype))
    noise[...] = ops.where(x <= 0, slopes, 1)
    return x * noise


@lowers("rrelu_with_noise_")
def rrelu_(x: Tensor, *arguments: Any) -> None:
    x[...] = rrelu(x, *arguments)


# Integers


def _exact_integers(dtype: DType) -> range:
    if dtype.is_inexact:
        most = round(2 / float(ops.finfo(dtype).eps))
        return range(-most, most + 1)
    return range(int(dtype.lowest), int(dtype.highest) + 1)


@lowers("random_ random_.to random_.from", meta=False)
def random_(x: Tensor, *bounds: Any, generator: Generator) -> None:
    exact = _exact_integers(x.dtype)
    low = bounds[0] if len(bounds) == 2 else 0
    high = bounds[-1] if bounds and bounds[-1] is not None else exact.stop
    _demand(low < high, f"random_ expects 'from' to be less than 'to', but got {low} >= {high}")
    most = float(ops.finfo(x.dtype).max) if x.dtype.is_inexact else exact.stop - 1
    least = -most if x.dtype.is_inexact else exact.start
    _demand(least <= low and high - 1 <= most, f"[{low}, {high}) is out of bounds for {x.dtype}")
    kind = dtypes.int32 if -(2**31) <= low and high <= 2**31 else None
    values = cast(generator.integers(low, high, x.shape, kind), x.dtype)
    if x.dtype.is_inexact and not (low in exact and high - 1 in exact):
        values = ops.where(values < high, values, low)  # rounding can reach the open end
    x[...] = values


@lowers("randperm.generator")
def randperm(n: int, *, generator: Generator, dtype: DType) -> Tensor:
    _demand(n >= 0, f"n must be non-negative, got {n}")
    _demand(n <= _exact_integers(dtype).stop, f"n is too large for {dtype}")
    return generator.permutation(n)


@lowers("multinomial")
def multinomial(weights: Tensor, count: int, replace: bool, *, generator: Generator) -> Tensor:
    _demand(weights.dtype.is_float, f"multinomial needs floating-point input, not {weights.dtype}")
    _demand(count > 0, "cannot sample n_sample <= 0 samples")
    _demand(
        count <= weights.shape[-1] or (replace and weights.shape[-1] > 0),
        "cannot sample n_sample > prob_dist.size(-1) samples without replacement",
    )
    scores = ops.log(wide(weights))
    is_valid = ops.isfinite(scores.max(-1))
    scores = ops.where(is_valid[..., None], scores, 0)
    if replace and count > 1:
        drawn = generator.categorical(scores[..., None, :], (*weights.shape[:-1], count))
    else:  # after Gumbel noise, the largest win
        scores = scores + generator.gumbel(size=scores.shape, dtype=scores.dtype)
        drawn = scores.argmax(-1, keepdims=True) if count == 1 else ops.topk(scores, count).indices
    problem = "probability tensor contains either `inf`, `nan` or element < 0, or sums to 0"
    return asserted(drawn, is_valid, problem)


# Those of `torch.distributions`


@lowers("poisson")
def poisson(rate: Tensor, generator: Generator) -> Tensor:
    draw = _draw(generator, rate.shape, rate.dtype)
    rate = asserted(rate, rate >= 0, "a Poisson rate must not be negative")
    counts = cast(poisson_counts(draw, ops.minimum(draw.tensor(rate), 2.0**62)), draw.wide)
    return ops.where(draw.tensor(rate) < 2.0**62, counts, rate)


@lowers("binomial", meta=False)
def binomial(count: Tensor, p: Tensor, generator: Generator) -> Tensor:
    draw = _draw(generator, ops.broadcast_shapes(count.shape, p.shape), count.dtype)
    trials, chance = cast(ops.maximum(count, 0), dtypes.int64), ops.clip(draw.tensor(p), 0, 1)
    counts = draw.result(binomial_counts(draw, trials, chance, 1 - chance))
    return ops.where(ops.isnan(count) | ops.isnan(p), math.nan, counts)


@lowers("_standard_gamma", meta=False)
def standard_gamma(alpha: Tensor, generator: Generator) -> Tensor:
    values = _draw(generator, alpha.shape, alpha.dtype).gamma(alpha)
    return ops.maximum(values, float(ops.finfo(alpha.dtype).smallest_normal))


@lowers("_sample_dirichlet", meta=False)
def sample_dirichlet(alpha: Tensor, generator: Generator) -> Tensor:
    """No share is 0 or 1, since the density takes their logarithms."""
    limits = ops.finfo(float_dtype(alpha.dtype))
    logs = _draw(generator, alpha.shape, alpha.dtype).log_gamma(alpha)
    shares = ops.exp(logs - logs.max(-1, keepdims=True))
    shares = cast(shares / shares.sum(-1, keepdims=True), alpha.dtype)
    return ops.clip(shares, float(limits.smallest_normal), 1 - float(limits.eps) / 2)
