"""Distributions of vectors. `size` counts the vectors, which lie along a new last axis."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Literal

import numpy as np

from lazyml import linalg, ops
from lazyml.ir.sizes import power_of_two_above
from lazyml.ops.checks import required
from lazyml.ops.conversion import TensorLike, common_device
from lazyml.random.counts import binomial_counts, hypergeometric_counts
from lazyml.random.discrete import count_parameter
from lazyml.random.draws import NOT_NEGATIVE, PROBABILITY, Draw, Home, Kind, Size, Source, obeying
from lazyml.tensor.tensor import Tensor

_METHODS = ("svd", "eigh", "cholesky")


def _first(vectors: TensorLike, name: str) -> TensorLike:
    """The first element of each vector, which has the shape of their batch."""
    x = vectors if isinstance(vectors, Tensor) else np.asarray(vectors)
    if not x.ndim or not x.shape[-1]:
        raise ValueError(f"{name} needs a last axis that is not empty, and has shape {x.shape}")
    return x[..., 0]


def _shared_out(
    draw: Draw,
    total: Tensor,
    sizes: Tensor,
    split: Callable[[Draw, Tensor, Tensor, Tensor], Tensor],
) -> Tensor:
    """Divide totals among classes by halves. `split` draws how many go to the first half."""
    classes = sizes.shape[-1]
    widths = [(0, 0)] * (sizes.ndim - 1) + [(0, power_of_two_above(classes) - classes)]
    sizes, counts = ops.pad(sizes, widths), ops.broadcast_to(total, draw.shape)[..., None]
    while (groups := counts.shape[-1]) < classes:
        halves = sizes.reshape(*sizes.shape[:-1], groups, 2, sizes.shape[-1] // (2 * groups)).sum(
            -1
        )
        left = split(draw._replace(shape=counts.shape), counts, halves[..., 0], halves[..., 1])
        counts = ops.flatten(ops.stack([left, counts - left], -1), -2)
    return counts[..., :classes].copy()


def _with_replacement(draw: Draw, count: Tensor, left: Tensor, right: Tensor) -> Tensor:
    both = ops.where(left + right > 0, left + right, 1)
    return binomial_counts(draw, count, left / both, right / both)


def _without_replacement(draw: Draw, count: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return hypergeometric_counts(draw, left, right, count)


def _square_root(cov: Tensor, check_valid: str, tol: float) -> Tensor:
    """The symmetric one, which unlike the eigenvectors is the same on every device."""
    values, vectors = linalg.eigh(cov)
    rounding = 10 * cov.shape[-1] * ops.finfo(cov).eps
    slack = tol + rounding * abs(values._snapshot()).max()
    is_valid = (values.min() >= -slack) & (abs(cov - cov.mT).max() <= slack)
    problem = "the covariance must be symmetric and positive semidefinite"
    if check_valid == "raise":
        values = required(values, is_valid, problem)
    elif check_valid == "warn" and not is_valid:
        warnings.warn(problem, RuntimeWarning, stacklevel=3)
    return vectors * ops.sqrt(ops.maximum(values, 0)) @ vectors.mT


class Multivariate(Source):
    """The methods of `Generator` that draw vectors."""

    def dirichlet(
        self, alpha: TensorLike, size: Size = None, dtype: Kind = None, *, device: Home = None
    ) -> Tensor:
        """Draw vectors of shares that add up to 1, with means in proportion to `alpha`."""
        alpha = obeying("alpha", alpha, NOT_NEGATIVE)
        draw, _ = self._begin(size, dtype, device, _first(alpha, "alpha"))
        alpha = draw.tensor(alpha)
        logs = draw._replace(shape=(*draw.shape, alpha.shape[-1])).log_gamma(alpha)
        shares = ops.exp(logs - logs.max(-1, keepdims=True))
        return draw.result(shares / shares.sum(-1, keepdims=True))

    def multinomial(
        self, n: TensorLike, pvals: TensorLike, size: Size = None, *, device: Home = None
    ) -> Tensor:
        """Draw how many of `n` trials end in each of the outcomes that have the chances `pvals`.

        As in NumPy, the last outcome has whatever chance the others leave.

            >>> int(lm.random.multinomial(20, [1 / 6] * 6).sum())
            20
        """
        pvals = obeying("pvals", pvals, PROBABILITY)
        draw, _ = self._begin(size, None, device, n, _first(pvals, "pvals"))
        chances = draw.tensor(pvals)._snapshot()
        others, last = chances[..., :-1], chances[..., -1:]
        rest = 1 - others.sum(-1, keepdims=True)
        # Within rounding, the given chance is the better one: it may be exactly 0.
        rest = ops.where(abs(rest - last) < 1e-5, last, rest)
        chances = ops.concat([others, obeying("1 - sum(pvals[:-1])", rest, NOT_NEGATIVE)], -1)
        return _shared_out(draw, count_parameter("n", n, draw), chances, _with_replacement)

    def multivariate_hypergeometric(
        self, colors: TensorLike, nsample: TensorLike, size: Size = None, *, device: Home = None
    ) -> Tensor:
        """Draw how many of each colour are among `nsample` items, taken without replacement."""
        draw, _ = self._begin(size, None, device, nsample, _first(colors, "colors"))
        stock = count_parameter("colors", colors, draw)
        taken = count_parameter("nsample", nsample, draw)
        taken = required(taken, taken <= stock.sum(-1), "nsample must be at most sum(colors)")
        return _shared_out(draw, taken, stock, _without_replacement)

    def multivariate_normal(
        self,
        mean: TensorLike,
        cov: TensorLike,
        size: Size = None,
        check_valid: Literal["raise", "warn", "ignore"] = "raise",
        tol: float = 1e-8,
        *,
        method: Literal["svd", "eigh", "cholesky"] = "svd",
        dtype: Kind = None,
        device: Home = None,
    ) -> Tensor:
        """Draw normal vectors with this mean and covariance matrix, which may be singular.

        A matrix that is no covariance, beyond `tol` and rounding, raises `ValueError` when the
        result is read. NumPy's default, `check_valid="warn"`, waits for the device. The `method`
        "cholesky" is quicker and has a gradient at repeated eigenvalues, but needs full rank.
        """
        if check_valid not in ("raise", "warn", "ignore") or method not in _METHODS:
            raise ValueError(f"there is no check_valid={check_valid!r} with method={method!r}")
        home = common_device(mean, cov) if device is None else device
        draw, _ = self._begin(size, dtype, home)
        mean, cov = draw.tensor(mean), draw.tensor(cov)
        if mean.ndim != 1 or cov.shape != mean.shape * 2:
            raise ValueError(
                f"a mean of shape {mean.shape} does not fit a cov of shape {cov.shape}"
            )
        factor = (
            linalg.cholesky(cov) if method == "cholesky" else _square_root(cov, check_valid, tol)
        )
        return draw.result(draw._replace(shape=draw.shape + mean.shape).normal() @ factor.mT + mean)
