"""Irregular shapes beside eager PyTorch, so that speed holds away from round sizes."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch

import lazyml as lm
from tools.benchmarks.clock import Result, seconds
from tools.benchmarks.side import Side, Step
from tools.benchmarks.torch_side import checked_pair

#: The card is already at speed after the first case.
_WARM_UP_SECONDS = 0.04
_ELEMENTS = 1 << 25

Case = tuple[str, Callable[[], Result]]


def _case(
    name: str, function: Callable[..., Any], *shapes: tuple[int, ...], dtype: str = "float32"
) -> Case:
    """`function(nn.functional, *tensors)`, which is built anew at every call on both sides."""

    def workload(side: Side) -> Step:
        return side.step(function, side.functional, *(side.normal(*s, dtype=dtype) for s in shapes))

    def run() -> Result:
        ours, theirs = checked_pair(workload, 1e-4 if dtype == "float32" else 2e-3)
        return Result(
            seconds(ours, lm.synchronize, _WARM_UP_SECONDS),
            seconds(theirs, torch.cuda.synchronize, _WARM_UP_SECONDS),
        )

    return f"{name} {' '.join('x'.join(map(str, shape)) for shape in shapes)} {dtype}", run


def _transposed(functional: Any, x: Any) -> Any:
    """Our method `contiguous` leaves the layout to the scheduler, so it would copy nothing."""
    return lm.contiguous(x.T) if isinstance(x, lm.Tensor) else x.T.contiguous()


def memory_bound() -> Iterator[Case]:
    for length in (7, 100, 1000, 4099, 50257, 131072):
        shape = (_ELEMENTS // length, length)
        yield _case("softmax", lambda f, x: f.softmax(x, -1), shape)
        yield _case("row sums", lambda f, x: x.sum(-1), shape)
    yield _case("layer norm", lambda f, x: f.layer_norm(x, (768,)), (65536, 768), dtype="float16")
    for shape in ((8192, 4096), (1_000_003, 33), (100, 333_333)):
        yield _case("column sums", lambda f, x: x.sum(0), shape)
    for shape in ((8192, 4096), (5003, 7001)):
        yield _case("transpose", _transposed, shape)
    yield _case("add", lambda f, a, b: a + b, (5003, 7001), (7001,))
    yield _case("gelu", lambda f, x: f.gelu(x), (_ELEMENTS * 2 + 1,), dtype="float16")


def matmuls() -> Iterator[Case]:
    for dtype in ("float32", "float16"):
        for name, product, *shapes in (
            ("odd", lambda f, a, b: a @ b, (2047, 2049), (2049, 2051)),
            ("uneven", lambda f, a, b: a @ b.T, (3000, 1000), (5000, 1000)),
            ("transposed", lambda f, a, b: a.T @ b, (8192, 768), (8192, 3072)),
            ("skinny", lambda f, a, b: a @ b.T, (32, 8192), (16384, 8192)),
            ("deep", lambda f, a, b: a @ b, (256, 65536), (65536, 256)),
            ("vector", lambda f, a, b: a @ b.T, (1, 8192), (16384, 8192)),
            ("vector", lambda f, a, b: a @ b, (4, 8192), (8192, 16384)),
            ("batched", lambda f, a, b: a @ b.mT, (256, 512, 64), (256, 512, 64)),
        ):
            yield _case(name, product, *shapes, dtype=dtype)


def run_sweep() -> None:
    for title, cases in (("memory-bound", memory_bound()), ("matmul", matmuls())):
        ratios = {}
        for name, run in cases:
            result = run()
            ratios[name] = result.ratio
            times = f"{result.ours * 1e3:8.3f} ms {result.reference * 1e3:8.3f} ms"
            print(f"  {name:50} {times} {result.ratio:5.2f}", flush=True)
        worst = min(ratios, key=ratios.__getitem__)
        mean = statistics.geometric_mean(ratios.values())
        print(f"{title}: geometric mean {mean:.2f}; worst {ratios[worst]:.2f} ({worst})")
