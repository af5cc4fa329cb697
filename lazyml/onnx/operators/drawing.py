"""Operators that draw random numbers. The reader has made a generator of each `seed`."""

from __future__ import annotations

from collections.abc import Sequence

from lazyml import ops, random
from lazyml.ir import dtypes
from lazyml.ir.dtypes import DType
from lazyml.nn.functional.operands import widened
from lazyml.onnx.graph import Node, Value, dtype_of
from lazyml.onnx.operators.table import Static, operator
from lazyml.ops.conversion import cast
from lazyml.random import Generator
from lazyml.tensor.tensor import Tensor


def _always(node: Node) -> bool:
    return True


def _dtype(given: int | None, like: Value) -> DType:
    if given:
        return dtype_of(given)
    return dtypes.float32 if like is None else dtypes.as_dtype(like.dtype)


@operator("RandomUniform", "RandomUniformLike", draws=_always)
def uniform(
    like: Value = None,
    *,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: Generator | None = None,
) -> Tensor:
    return (seed or random).uniform(
        low, high, shape if like is None else like.shape, _dtype(dtype, like)
    )


@operator("RandomNormal", "RandomNormalLike", draws=_always)
def normal(
    like: Value = None,
    *,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: Generator | None = None,
) -> Tensor:
    return (seed or random).normal(
        mean, scale, shape if like is None else like.shape, _dtype(dtype, like)
    )


@operator("Bernoulli", draws=_always)
def bernoulli(chance: Tensor, *, dtype: int | None = None, seed: Generator | None = None) -> Tensor:
    return cast((seed or random).random(chance.shape) < chance, _dtype(dtype, chance))


@operator("Multinomial", draws=_always)
def multinomial(
    logits: Tensor, *, dtype: int = 6, sample_size: int = 1, seed: Generator | None = None
) -> Tensor:
    """Each class draws an exponential time at its own rate, and the first wins."""
    wide, _ = widened(logits)
    times = -ops.log((seed or random).random((len(logits), sample_size, logits.shape[1])))
    return cast(ops.argmax(wide[:, None] - ops.log(times), -1), dtype_of(dtype))


@operator("Dropout", draws=lambda node: any(node.inputs[2:]))
def dropout(
    x: Tensor, ratio: Static = None, training_mode: Static = None, *, seed: Generator | None = None
) -> tuple[Tensor, Tensor]:
    share = 0.0 if not training_mode else 0.5 if ratio is None else ratio.item()
    if not 0 <= share < 1:
        raise ValueError(f"the ratio must be at least 0 and less than 1, not {share}")
    if not share:
        return x, ops.ones(x.shape, dtypes.bool)
    kept = (seed or random).random(x.shape) >= share
    return x * kept / (1 - share), kept
