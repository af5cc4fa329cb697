"""`--cpu`: everyday workloads in float32, beside eager PyTorch's CPU build with all its threads."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tools.benchmarks import operations
from tools.benchmarks.clock import Result, in_turns
from tools.benchmarks.side import Side, Step
from tools.benchmarks.torch_side import checked_pair
from tools.benchmarks.training import classifying


def laplacian(side: Side, *shape: int) -> Step:
    def five_points(x: Any) -> Any:
        return x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:] - 4 * x[1:-1, 1:-1]

    return side.expression(five_points, side.normal(*shape))


def _training(side: Side, make: Callable[[Any], Any], inputs: Any, count: int) -> Step:
    """`make(nn)` builds a model that gives `count` rows of logits."""
    model = side.model(lambda library: make(library.nn))
    # A small rate keeps the gradients from vanishing, as they would once the batch is learnt.
    adam, labels = side.optimiser("AdamW", model, lr=1e-5), side.integers(10, count)
    return side.training(classifying(side, model), adam, inputs, labels, autocast=False)


def mlp(side: Side, batch: int, inputs: int, width: int) -> Step:
    def make(nn: Any) -> Any:
        hidden = nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
        return nn.Sequential(*hidden, nn.Linear(width, 10))

    return _training(side, make, side.normal(batch, inputs), batch)


def cnn(side: Side, batch: int, size: int, channels: int) -> Step:
    def make(nn: Any) -> Any:
        layers = []
        for before, after in ((3, channels), (channels, 2 * channels)):
            layers += nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after)
            layers += nn.ReLU(), nn.MaxPool2d(2)
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(after * (size // 4) ** 2, 10))

    return _training(side, make, side.images(batch, 3, size, size), batch)


def encoder(side: Side, batch: int, length: int, width: int) -> Step:
    def make(nn: Any) -> Any:
        return nn.TransformerEncoderLayer(width, width // 64, 4 * width, 0.0, batch_first=True)

    return _training(side, make, side.normal(batch, length, width), batch * length)


class Row(NamedTuple):
    title: str
    workload: Callable[..., Step]
    #: The sizes that the headline figure is for, and then two others.
    sizes: tuple[tuple[int, ...], ...]
    tolerance: float = 1e-5

    def measure(self, sizes: tuple[int, ...]) -> Result:
        pair = checked_pair(lambda side: self.workload(side, *sizes), self.tolerance, "cpu")
        return in_turns(*pair)


_attention = functools.partial(operations.attention, dtype="float32")

ROWS = [
    Row("relu(a*b+c)*2", operations.chain, ((1 << 23,), (100_003,), (300, 50, 70))),
    Row("Exact GELU", operations.gelu, ((2000, 3000), (64, 1001), (8, 197, 3072))),
    Row("Softmax", operations.softmax, ((2000, 3000), (100_000, 10), (16, 50_257))),
    Row("Five-point stencil", laplacian, ((2000, 2000), (301, 503), (20_000, 50))),
    Row("Matmul", operations.matmul, ((1000, 1200, 900), (64, 4096, 1000), (2048, 2048, 2048))),
    Row("Causal attention", _attention, ((1, 8, 1000, 64), (16, 4, 77, 32), (1, 4, 2048, 128))),
    Row("AdamW step of an MLP", mlp, ((256, 784, 512), (32, 100, 100), (1024, 1000, 1000)), 1e-3),
    Row("The same, CNN with batch norm", cnn, ((64, 32, 32), (16, 28, 20), (8, 96, 64)), 1e-3),
    Row("The same, encoder layer", encoder, ((8, 128, 256), (32, 20, 128), (2, 500, 512)), 1e-3),
]


def run_cpu() -> None:
    """Print a table for each set of sizes."""
    print(f"PyTorch {torch.__version__} with {torch.get_num_threads()} threads")
    for table in zip(*(row.sizes for row in ROWS), strict=True):
        print("\n| Workload | Sizes | lazyml | PyTorch | Ratio |\n" + "| --- " * 5 + "|")
        ratios = []
        for row, sizes in zip(ROWS, table, strict=True):
            result = row.measure(sizes)
            ratios.append(result.ratio)
            cells = row.title, "x".join(map(str, sizes)), result.milliseconds
            print(f"| {' | '.join(cells)} | {result.ratio:.2f} |", flush=True)
        print(f"| Geometric mean | | | | {statistics.geometric_mean(ratios):.2f} |")
