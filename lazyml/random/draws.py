"""One call for random numbers: its shape and parameters, and the variates that all others use."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from lazyml import ops
from lazyml.ambient import grad_enabled
from lazyml.ir import dtypes
from lazyml.ir.dtypes import DType, DTypeLike, as_dtype
from lazyml.ir.views import Shape
from lazyml.ops.arguments import ShapeLike, as_shape, broadcast_shapes
from lazyml.ops.checks import required
from lazyml.ops.conversion import TensorLike, cast, common_device
from lazyml.ops.creation import iota
from lazyml.ops.float_functions import series
from lazyml.random.streams import Stream
from lazyml.runtime.device import Device
from lazyml.runtime.registry import DeviceLike, get_device
from lazyml.tensor.tensor import Tensor

Size = ShapeLike | None
Kind = DTypeLike | None
Home = DeviceLike | None


class Rule(NamedTuple):
    """What a parameter must be. The test takes a number, an array or a tensor."""

    words: str
    test: Callable[[Any], Any]


POSITIVE = Rule("positive", lambda x: x > 0)
NOT_NEGATIVE = Rule("0 or more", lambda x: x >= 0)
PROBABILITY = Rule("in [0, 1]", lambda x: (x >= 0) & (x <= 1))
POSITIVE_PROBABILITY = Rule("in (0, 1]", lambda x: (x > 0) & (x <= 1))


def obeying(name: str, value: TensorLike, rule: Rule) -> TensorLike:
    """A parameter, checked at once if it is on the host, and otherwise when a result is read."""
    if isinstance(value, Tensor):
        return required(value, rule.test(value), f"{name} must be {rule.words}")
    is_number = isinstance(value, int | float)
    if not (rule.test(value) if is_number else rule.test(np.asarray(value)).all()):
        raise ValueError(f"{name} must be {rule.words}, and is {value}")
    return value


def without_gradient(parameter: Tensor) -> Tensor:
    """A parameter that decides what is rejected. A gradient for it would leave that out."""
    if parameter.requires_grad and grad_enabled.get():
        raise NotImplementedError(
            "a draw by rejection has no gradient for the parameter of its shape; detach() that"
        )
    return parameter


def float_dtype(dtype: Kind) -> DType:
    result = as_dtype(dtypes.float32 if dtype is None else dtype)
    if not result.is_float:
        raise TypeError(f"this distribution needs a floating-point dtype, not {result}")
    return result


class Draw(NamedTuple):
    """Makes variates of one shape, in the dtype `wide` of the work for a result of `dtype`."""

    stream: Stream
    shape: Shape
    dtype: DType

    @property
    def device(self) -> Device:
        return self.stream.counter.device

    @property
    def wide(self) -> DType:
        return dtypes.accumulator(self.dtype)

    def tensor(self, value: TensorLike) -> Tensor:
        return ops.asarray(value, self.wide, device=self.device)

    def result(self, values: Tensor) -> Tensor:
        return cast(values, self.dtype)

    def bits(self) -> Tensor:
        return self.stream.bits(self.shape)

    def wide_bits(self) -> Tensor:
        return cast(self.bits(), dtypes.uint64) << 32 | self.bits()

    def unit(self, dtype: DType | None = None) -> Tensor:
        """Uniform in [0, 1), on the finest even grid that `dtype` holds exactly."""
        dtype = dtype or self.wide
        digits = {dtypes.bfloat16: 8, dtypes.float16: 11, dtypes.float64: 53}.get(dtype, 24)
        if isinstance(dtype, dtypes.Format):
            digits = dtype.digits_below_one
        words = self.wide_bits() if digits > 32 else self.bits()
        steps = cast(words >> words.dtype.bits - digits, dtypes.accumulator(dtype))
        return cast(steps * 2.0**-digits, dtype)

    def open_unit(self) -> Tensor:
        """Uniform in (0, 1). Small values keep all the bits drawn, for the tails made of them."""
        words = self.wide_bits() if self.wide is dtypes.float64 else self.bits()
        middles = (cast(words, self.wide) + 0.5) * 2.0**-words.dtype.bits
        return ops.minimum(middles, 1 - ops.finfo(self.wide).eps / 2)

    def exponential(self) -> Tensor:
        return -ops.log(self.open_unit())

    def normal(self) -> Tensor:
        """By the Box-Muller transform."""
        radius = ops.sqrt(ops.log(1 - self.unit()) * -2)
        return radius * ops.cos(self.unit() * math.tau)

    def accepted(self, tries: int, propose: Callable[[Draw], tuple[Tensor, Tensor]]) -> Tensor:
        """Rejection sampling with no loop: the first of some proposals that is accepted, or else 0.

        `propose` gives values and whether each is accepted, with the tries along a new last axis.
        There must be enough of them that all fail less than once in 10**7 times.
        """
        several = self._replace(shape=(*self.shape, tries))
        values, is_good = propose(several)
        turn = iota(several.shape, len(self.shape), self.device)
        first = ops.where(is_good, turn, tries).min(-1, keepdims=True)
        return ops.where(turn == first, values, 0).sum(-1)

    def log_gamma(self, shape: TensorLike) -> Tensor:
        """The logarithm of a gamma variate, which for a small `shape` would itself underflow."""
        core, log_factor = self._gamma_parts(shape)
        return ops.log(core) + log_factor

    def gamma(self, shape: TensorLike) -> Tensor:
        core, log_factor = self._gamma_parts(shape)
        return core * ops.exp(log_factor)

    def _gamma_parts(self, shape: TensorLike) -> tuple[Tensor, Tensor]:
        """Marsaglia and Tsang's method, which accepts 95 in 100. Below 1 it needs a factor."""
        alpha = without_gradient(self.tensor(shape))
        d = ops.where(alpha < 1, alpha + 1, alpha) - 1 / 3

        def propose(draw: Draw) -> tuple[Tensor, Tensor]:
            t = draw.normal() * ops.rsqrt(9 * d)[..., None]
            # The bound is x**2 / 2 + d * (1 - v + log(v)) for v = (1 + t)**3, without cancellation.
            bound = 3 * d[..., None] * log1p_remainder(t, 4)
            return t, (t > -1) & (ops.log(draw.open_unit()) < bound)

        core = d * (1 + self.accepted(8, propose)) ** 3
        return core, ops.where(alpha < 1, -self.exponential() / alpha, 0)


def log1p_remainder(t: Tensor, start: int) -> Tensor:
    """The power series of `log(1 + t)` from the term `t ** start` on, accurate for small `t`."""
    terms = [0, *((-1) ** (k + 1) / k for k in range(1, start + 8))]
    direct = ops.log1p(t) - series(terms[:start], t)
    return ops.where(abs(t) < 0.125, series([0] * start + terms[start:], t), direct)


class Source:
    """What the families of distributions need of a generator."""

    def _stream(self, device: Device) -> Stream:
        raise NotImplementedError

    def _begin(
        self, size: Size, dtype: Kind, device: Home, *parameters: TensorLike
    ) -> tuple[Draw, list[TensorLike]]:
        """A draw, and its parameters as Python numbers or as tensors of the dtype of its work."""
        kind = float_dtype(dtype)
        home = common_device(*parameters) if device is None else get_device(device)

        def converted(value: TensorLike) -> TensorLike:
            if isinstance(value, int | float):
                return value
            place = None if isinstance(value, Tensor) else home
            return ops.asarray(value, dtypes.accumulator(kind), device=place)

        values = list(map(converted, parameters))
        needed = broadcast_shapes(*(value.shape for value in values if isinstance(value, Tensor)))
        shape = needed if size is None else as_shape(size)
        if broadcast_shapes(needed, shape) != shape:
            raise ValueError(f"parameters of shape {needed} do not broadcast to the size {shape}")
        return Draw(self._stream(home), shape, kind), values
