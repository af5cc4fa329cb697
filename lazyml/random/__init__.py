"""Random numbers. These functions draw from one shared stream, and `default_rng` makes others.

Every device has its own counter for the shared stream, and one seed gives the same numbers on all
of them. `Generator` says what the distributions have in common.
"""

from __future__ import annotations

import operator
import secrets
from typing import Any

from lazyml.ir.dtypes import DTypeLike
from lazyml.ops.arguments import ShapeLike, shape_first
from lazyml.ops.conversion import TensorLike
from lazyml.random.generator import Generator, default_rng
from lazyml.random.multivariate import Multivariate
from lazyml.random.sampling import Sampling
from lazyml.random.streams import Stream
from lazyml.runtime.device import Device
from lazyml.runtime.lock import lock
from lazyml.runtime.registry import DeviceLike, get_device
from lazyml.tensor import tracing
from lazyml.tensor.tensor import Tensor

__all__ = [
    "Generator",
    "beta",
    "binomial",
    "bytes",
    "categorical",
    "chisquare",
    "choice",
    "default_rng",
    "dirichlet",
    "exponential",
    "f",
    "gamma",
    "geometric",
    "get_state",
    "gumbel",
    "hypergeometric",
    "laplace",
    "logistic",
    "lognormal",
    "logseries",
    "multinomial",
    "multivariate_normal",
    "negative_binomial",
    "noncentral_chisquare",
    "noncentral_f",
    "normal",
    "pareto",
    "permutation",
    "poisson",
    "power",
    "rand",
    "randint",
    "randn",
    "random",
    "rayleigh",
    "seed",
    "set_state",
    "shuffle",
    "standard_cauchy",
    "standard_exponential",
    "standard_gamma",
    "standard_normal",
    "standard_t",
    "triangular",
    "uniform",
    "vonmises",
    "wald",
    "weibull",
    "zipf",
]

_seed = secrets.randbits(64)
_start = 0
_streams: dict[Device, Stream] = {}


def stream(device: Device) -> Stream:
    """The shared stream on a device."""
    if device not in _streams:
        with tracing.outside():
            _streams[device] = Stream.at(_seed, _start, device)
    return _streams[device]


def seed(seed: int | None = None) -> None:
    """Restart the stream of random numbers on every device, so that a program repeats its draws.

    `seed` is an integer from 0 to 2**64 - 1. With None, it comes from the system's entropy, as it
    does when a program starts.

        >>> lm.random.seed(0)
        >>> first = lm.random.rand(3).tolist()
        >>> lm.random.seed(0)
        >>> lm.random.rand(3).tolist() == first
        True
    """
    value = secrets.randbits(64) if seed is None else operator.index(seed)
    if not 0 <= value < 1 << 64:
        raise ValueError(f"a seed must be between 0 and 2**64 - 1, not {seed}")
    set_state({"seed": value, "counter": 0})


def get_state(device: DeviceLike | None = None) -> dict[str, Any]:
    """The seed and the number of draws so far on a device, for `set_state` to go back to.

    The result is a dict of plain integers, which `lm.save` can store in a checkpoint.
    """
    return {"seed": _seed, "counter": int(stream(get_device(device)).counter)}


def set_state(state: dict[str, Any]) -> None:
    """Restore a state from `get_state`, on every device, so that the same draws follow again."""
    global _seed, _start
    with lock:
        _seed, _start = int(state["seed"]), int(state["counter"])
        for current in _streams.values():
            current.move_to(_seed, _start)


class _Shared(Sampling, Multivariate):
    def _stream(self, device: Device) -> Stream:
        return stream(device)


_shared = _Shared()

beta = _shared.beta
binomial = _shared.binomial
bytes = _shared.bytes
categorical = _shared.categorical
chisquare = _shared.chisquare
choice = _shared.choice
dirichlet = _shared.dirichlet
exponential = _shared.exponential
f = _shared.f
gamma = _shared.gamma
geometric = _shared.geometric
gumbel = _shared.gumbel
hypergeometric = _shared.hypergeometric
laplace = _shared.laplace
logistic = _shared.logistic
lognormal = _shared.lognormal
logseries = _shared.logseries
multinomial = _shared.multinomial
multivariate_normal = _shared.multivariate_normal
negative_binomial = _shared.negative_binomial
noncentral_chisquare = _shared.noncentral_chisquare
noncentral_f = _shared.noncentral_f
normal = _shared.normal
pareto = _shared.pareto
permutation = _shared.permutation
poisson = _shared.poisson
power = _shared.power
rayleigh = _shared.rayleigh
shuffle = _shared.shuffle
standard_cauchy = _shared.standard_cauchy
standard_exponential = _shared.standard_exponential
standard_gamma = _shared.standard_gamma
standard_normal = _shared.standard_normal
standard_t = _shared.standard_t
triangular = _shared.triangular
uniform = _shared.uniform
vonmises = _shared.vonmises
wald = _shared.wald
weibull = _shared.weibull
zipf = _shared.zipf


@shape_first
def random(
    size: ShapeLike | None = None,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceLike | None = None,
) -> Tensor:
    """Draw floats uniformly from [0, 1).

    The result has the shape `size`, or no axes without one, and is float32 unless `dtype` says
    otherwise.

        >>> lm.random.random((4, 8)).shape
        (4, 8)
    """
    return _shared.random(size, dtype, device=device)


def rand(*shape: int, device: DeviceLike | None = None) -> Tensor:
    """Draw float32 values uniformly from [0, 1). `rand(4, 8)` is `random((4, 8))`."""
    return random(shape, device=device)


def randn(*shape: int, device: DeviceLike | None = None) -> Tensor:
    """Draw float32 values with mean 0 and variance 1. `randn(4, 8)` is `normal(size=(4, 8))`."""
    return normal(size=shape, device=device)


def randint(
    low: TensorLike,
    high: TensorLike = None,
    size: ShapeLike | None = None,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceLike | None = None,
) -> Tensor:
    """Draw integers uniformly from [low, high), or from [0, low) if there is no `high`.

    The result has the shape `size`, or no axes without one. Its `dtype`, by default int64, must
    hold the whole range.

        >>> dice = lm.random.randint(1, 7, size=10)
        >>> set(dice.tolist()) <= {1, 2, 3, 4, 5, 6}
        True
    """
    return _shared.integers(low, high, size, dtype, device=device)
