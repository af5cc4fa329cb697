"""Choosing among given things, and putting them in a random order."""

from __future__ import annotations

import math

import numpy as np

from lazyml import ops
from lazyml.ir import dtypes
from lazyml.ops.arguments import as_axis, as_shape, broadcasts_to
from lazyml.ops.checks import required
from lazyml.ops.conversion import TensorLike, cast
from lazyml.ops.creation import as_positions
from lazyml.ops.reduction import scan
from lazyml.random.continuous import Continuous
from lazyml.random.discrete import Discrete
from lazyml.random.draws import Draw, Home, Size
from lazyml.tensor.aliasing import write
from lazyml.tensor.tensor import Tensor


def _population(a: TensorLike, device: Home) -> Tensor:
    if isinstance(a, int | np.integer):
        if a < 0:
            raise ValueError(f"a population cannot have {a} members")
        return ops.arange(int(a), device=device)
    population = ops.asarray(a, device=device)
    if not population.ndim:
        raise ValueError("a population is an integer, or a tensor with at least one axis")
    return population


def _weights(p: TensorLike, members: int, draw: Draw, distinct: int) -> Tensor:
    """Probabilities as a tensor. Those from the host are checked, as NumPy checks them."""
    weights = ops.asarray(p, dtypes.float32, device=draw.device)._snapshot()
    if weights.shape != (members,):
        raise ValueError(f"p has shape {weights.shape}, for {members} members")
    if not isinstance(p, Tensor):
        host = np.asarray(p, np.float64)
        if not ((host >= 0).all() and abs(host.sum() - 1) < 1e-3):
            raise ValueError(f"p must not be negative, and must sum to 1; it sums to {host.sum()}")
        if np.count_nonzero(host) < distinct:
            raise ValueError(f"p has fewer than {distinct} entries that are not zero")
    return weights


def _totals(weights: Tensor) -> Tensor:
    # A parallel sum rounds unevenly, which must not open a gap for a member of weight 0.
    return scan(ops.where(weights > 0, ops.cumsum(weights, -1), 0), "maximum", -1)


def _bisected(totals: Tensor, levels: Tensor) -> Tensor:
    """For each level, the first position in its row of `totals` that reaches it."""
    length = totals.shape[-1]
    rows = ops.reshape(totals, (1,) * (levels.ndim - totals.ndim) + totals.shape)
    found = ops.zeros(levels.shape, dtypes.int32, device=levels.device)
    for bit in reversed(range((length - 1).bit_length())):
        further = ops.minimum(found + (1 << bit), length - 1)
        found = ops.where(ops.take_along_axis(rows, further - 1, -1) < levels, further, found)
    return as_positions(found[..., 0], length)


class Sampling(Continuous, Discrete):
    """The methods of `Generator` that choose and shuffle."""

    def permutation(self, x: TensorLike, axis: int = 0, *, device: Home = None) -> Tensor:
        """The integers below `x` in a random order, or a copy of a tensor shuffled along `axis`.

        >>> sorted(lm.random.permutation(4).tolist())
        [0, 1, 2, 3]
        """
        population = _population(x, device)
        extent = population.shape[as_axis(axis, population.ndim)]
        # With 32-bit keys, ties would leave many pairs of a long tensor in their first order.
        order = ops.argsort(self._begin(extent, None, population.device)[0].wide_bits())
        return order if isinstance(x, int) else ops.take(population, order, axis)

    def shuffle(self, x: Tensor, axis: int = 0) -> None:
        """Shuffle the slices of a tensor along `axis`, in place."""
        if not isinstance(x, Tensor):
            raise TypeError(f"only a tensor can be shuffled in place, not a {type(x).__name__}")
        write(x, self.permutation(x, axis))

    def permuted(self, x: TensorLike, *, axis: int | None = None) -> Tensor:
        """A copy with each vector along `axis` shuffled on its own, or else with all elements."""
        x = ops.asarray(x)
        keys = self._begin(x.shape, None, x.device)[0].wide_bits()
        return ops.take_along_axis(x, ops.argsort(keys, axis), axis).reshape(x.shape)

    def choice(
        self,
        a: TensorLike,
        size: Size = None,
        replace: bool = True,
        p: TensorLike = None,
        axis: int = 0,
        shuffle: bool = True,
        *,
        device: Home = None,
    ) -> Tensor:
        """Draw from the integers below `a`, or from the slices of a tensor `a` along `axis`.

        `size` is the shape of the draw; without one, a single member is drawn. With
        `replace=False`, no member comes twice, and the order is random whatever `shuffle` says.
        `p` gives each member's probability, and all are equal without it. A list or an array must
        sum to 1, while a tensor may hold any weights that are not negative.

            >>> lm.random.choice(3, size=4, p=[0, 0, 1]).tolist()
            [2, 2, 2, 2]
        """
        population = _population(
            a, p.device if device is None and isinstance(p, Tensor) else device
        )
        draw, _ = self._begin(size, None, population.device)
        members, count = population.shape[as_axis(axis, population.ndim)], math.prod(draw.shape)
        if count > members and not (replace and members):
            raise ValueError(f"cannot draw {count} from a population of {members}")
        if p is None and replace:
            drawn = self.integers(max(members, 1), size=draw.shape, device=draw.device)
        elif p is None:
            drawn = self.permutation(members, device=draw.device)[:count]
        elif replace:
            totals = _totals(_weights(p, members, draw, 0))
            drawn = ops.searchsorted(totals, (1 - draw.unit()) * totals[-1])
        else:
            # Each member draws an exponential time with its weight as the rate, and the least win.
            weights = _weights(p, members, draw, count)
            clocks = -ops.log(1 - draw._replace(shape=(members,)).unit()) / weights
            drawn = ops.topk(clocks, count, largest=False).indices
        return ops.take(population, drawn.reshape(draw.shape), axis)

    def categorical(self, logits: TensorLike, size: Size = None, axis: int = -1) -> Tensor:
        """Draw positions along `axis`, with the chances `softmax(logits)`. -inf rules one out.

        The other axes hold independent distributions, and give the result its shape. A `size` that
        they broadcast to draws more from each. For probabilities, pass their logarithms.

            >>> lm.random.categorical(lm.log(lm.asarray([[0.0, 1.0], [1.0, 0.0]]))).tolist()
            [1, 0]
        """
        scores = ops.moveaxis(ops.asarray(logits)._snapshot(), axis, -1)
        batch = scores.shape[:-1]
        shape = batch if size is None else as_shape(size)
        if not broadcasts_to(batch, shape):
            raise ValueError(f"distributions of shape {batch} do not broadcast to the size {shape}")
        scores = cast(scores, dtypes.promote(scores.dtype, dtypes.float32))
        peak = scores.max(-1, keepdims=True)
        scores = scores - required(peak, ops.isfinite(peak), "the largest logit must be finite")
        if shape == batch:  # the largest wins, after Gumbel noise
            noise = self.gumbel(size=scores.shape, dtype=scores.dtype, device=scores.device)
            return ops.argmax(scores + noise, -1)
        totals = _totals(ops.exp(scores))
        draw, _ = self._begin((*shape, 1), scores.dtype, scores.device)
        return _bisected(totals, (1 - draw.unit()) * totals[..., -1:])
