"""Irregular shapes, so that speed holds away from round sizes."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator

import torch.nn.functional as TF

import lazyml as lm
import lazyml.nn.functional as F
from tools.benchmarks.timing import Result, compare, random_pair

#: The card is already at speed after the first case.
_WARM_UP_SECONDS = 0.04
_ELEMENTS = 1 << 25

Case = tuple[str, Callable[[], Result]]


def _case(name: str, ours, theirs, *shapes: tuple[int, ...], dtype: str = "float32") -> Case:
    def run() -> Result:
        pairs = [random_pair(*shape, dtype=dtype) for shape in shapes]
        tolerance = 1e-4 if dtype == "float32" else 2e-3
        return compare(ours, theirs, *pairs, tolerance=tolerance, warm_up=_WARM_UP_SECONDS)

    return f"{name} {' '.join('x'.join(map(str, shape)) for shape in shapes)} {dtype}", run


def memory_bound() -> Iterator[Case]:
    for length in (7, 100, 1000, 4099, 50257, 131072):
        shape = (_ELEMENTS // length, length)
        yield _case("softmax", lambda x: F.softmax(x, -1), lambda x: x.softmax(-1), shape)
        yield _case("row sums", lambda x: x.sum(-1), lambda x: x.sum(-1), shape)
    yield _case(
        "layer norm",
        lambda x: F.layer_norm(x, (768,)),
        lambda x: TF.layer_norm(x, (768,)),
        (65536, 768),
        dtype="float16",
    )
    for shape in ((8192, 4096), (1_000_003, 33), (100, 333_333)):
        yield _case("column sums", lambda x: x.sum(0), lambda x: x.sum(0), shape)
    for shape in ((8192, 4096), (5003, 7001)):
        yield _case("transpose", lambda x: lm.contiguous(x.T), lambda x: x.T.contiguous(), shape)
    yield _case("add", lambda a, b: a + b, lambda a, b: a + b, (5003, 7001), (7001,))
    yield _case("gelu", F.gelu, TF.gelu, (_ELEMENTS * 2 + 1,), dtype="float16")


def matmuls() -> Iterator[Case]:
    for dtype in ("float32", "float16"):
        for name, product, *shapes in (
            ("odd", lambda a, b: a @ b, (2047, 2049), (2049, 2051)),
            ("uneven", lambda a, b: a @ b.T, (3000, 1000), (5000, 1000)),
            ("transposed", lambda a, b: a.T @ b, (8192, 768), (8192, 3072)),
            ("skinny", lambda a, b: a @ b.T, (32, 8192), (16384, 8192)),
            ("deep", lambda a, b: a @ b, (256, 65536), (65536, 256)),
            ("vector", lambda a, b: a @ b.T, (1, 8192), (16384, 8192)),
            ("vector", lambda a, b: a @ b, (4, 8192), (8192, 16384)),
            ("batched", lambda a, b: a @ b.mT, (256, 512, 64), (256, 512, 64)),
        ):
            yield _case(name, product, product, *shapes, dtype=dtype)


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
