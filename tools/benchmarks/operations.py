"""Single operations: those of deep learning, and then everyday array work."""

from __future__ import annotations

from typing import Any

import lazyml as lm
from tools.benchmarks.side import Side, Step


def chain(side: Side, *shape: int) -> Step:
    operands = (side.normal(*shape) for _ in range(3))
    return side.expression(lambda a, b, c: side.functional.relu(a * b + c) * 2, *operands)


def total(side: Side, *shape: int) -> Step:
    return side.expression(lambda x: x.sum(), side.normal(*shape))


def softmax(side: Side, *shape: int) -> Step:
    return side.expression(lambda x: side.functional.softmax(x, -1), side.normal(*shape))


def gelu(side: Side, *shape: int) -> Step:
    return side.expression(lambda x: side.functional.gelu(x), side.normal(*shape))


def layer_norm(side: Side, rows: int, width: int) -> Step:
    def normalise(x: Any, weight: Any, bias: Any) -> Any:
        return side.functional.layer_norm(x, (width,), weight, bias)

    operands = side.normal(rows, width), side.normal(width), side.normal(width)
    return side.expression(normalise, *operands)


def linear(side: Side, rows: int, depth: int, columns: int, dtype: str) -> Step:
    operands = (side.normal(count, depth, dtype=dtype) for count in (rows, columns))
    return side.expression(lambda a, b: a @ b.T, *operands)


def matmul(side: Side, rows: int, depth: int, columns: int, dtype: str = "float32") -> Step:
    operands = side.normal(rows, depth, dtype=dtype), side.normal(depth, columns, dtype=dtype)
    return side.expression(lambda a, b: a @ b, *operands)


def _causal(side: Side) -> Any:
    attend = side.functional.scaled_dot_product_attention
    return side.compiled(lambda query, key, value: attend(query, key, value, is_causal=True))


def attention(side: Side, *shape: int, dtype: str = "float16") -> Step:
    return side.step(_causal(side), *(side.normal(*shape, dtype=dtype) for _ in range(3)))


def attention_gradients(side: Side, *shape: int) -> Step:
    causal, seed = _causal(side), side.normal(*shape, dtype="float16")
    operands = [side.normal(*shape, dtype="float16").requires_grad_() for _ in range(3)]
    return side.step(lambda: side.library.autograd.grad(causal(*operands), operands, seed))


def sort(side: Side, *shape: int) -> Step:
    def with_positions(x: Any) -> Any:
        return (lm.sort(x), lm.argsort(x)) if side.library is lm else x.sort(stable=True)

    return side.expression(with_positions, side.normal(*shape))


def top(side: Side, rows: int, length: int, count: int) -> Step:
    distinct = lm.argsort(lm.random.rand(rows, length)).astype(lm.float32)  # PyTorch's ties vary
    return side.expression(lambda x: tuple(side.library.topk(x, count)), side.tensor(distinct))


def cumsum(side: Side, *shape: int) -> Step:
    return side.expression(lambda x: x.cumsum(-1), side.normal(*shape))


def mask(side: Side, *shape: int) -> Step:
    return side.expression(lambda x: x[x > 0], side.normal(*shape))


def unique(side: Side, count: int, values: int) -> Step:
    return side.expression(lambda x: side.library.unique(x), side.integers(values, count))


def bincount(side: Side, count: int, bins: int) -> Step:
    return side.expression(lambda x: side.library.bincount(x), side.integers(bins, count))


def stencil(side: Side, *shape: int) -> Step:
    def relax(start: Any) -> Any:
        u = start.clone()
        for _ in range(10):
            around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
            u[1:-1, 1:-1] = 0.2 * (u[1:-1, 1:-1] + around)
        return u

    return side.expression(relax, side.normal(*shape))


def transform(side: Side, name: str, *shape: int) -> Step:
    """The function of `fft` with this name, on complex64."""
    function = getattr(side.library.fft, name)
    values = lm.random.randn(*shape) + 1j * lm.random.randn(*shape)
    return side.expression(lambda x: function(x), side.tensor(values))


def _linear_algebra(side: Side, name: str, *operands: lm.Tensor) -> Step:
    """PyTorch runs its `_ex` function, which like ours does not wait to learn if it has failed."""
    function = getattr(side.library.linalg, name if side.library is lm else f"{name}_ex")
    run = function if side.library is lm else lambda *operands: function(*operands)[0]
    return side.expression(run, *map(side.tensor, operands))


def small_systems(side: Side, count: int, size: int) -> Step:
    """Shuffled rows of a well-conditioned matrix, so that the pivots have to be searched for."""
    a = (lm.random.randn(count, size, size) + 12 * lm.eye(size))[:, lm.random.permutation(size)]
    return _linear_algebra(side, "solve", a, lm.random.randn(count, size, 1))


def cholesky(side: Side, size: int) -> Step:
    x = lm.random.randn(size, size)
    return _linear_algebra(side, "cholesky", x @ x.T / size + lm.eye(size))
