"""`--cpu`: everyday workloads in float32, beside eager PyTorch's CPU build with all its threads."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

import lazyml as lm
from tools.benchmarks.clock import Run, in_turns
from tools.benchmarks.timing import check, copy_weights, from_torch


def _expression(function: Callable[..., Any], *shapes: tuple[int, ...]) -> tuple[Run, Run]:
    """`function(nn.functional, *tensors)`, which is built anew at every call on both sides."""
    other = [torch.randn(shape) for shape in shapes]
    mine = list(map(from_torch, other))
    theirs = functools.partial(function, torch.nn.functional, *other)
    check(function(lm.nn.functional, *mine), theirs(), 1e-5)
    return lambda: function(lm.nn.functional, *mine).realize(), theirs


def chain(*shape: int) -> tuple[Run, Run]:
    return _expression(lambda f, a, b, c: f.relu(a * b + c) * 2, shape, shape, shape)


def gelu(*shape: int) -> tuple[Run, Run]:
    return _expression(lambda f, x: f.gelu(x), shape)


def softmax(*shape: int) -> tuple[Run, Run]:
    return _expression(lambda f, x: f.softmax(x, -1), shape)


def stencil(*shape: int) -> tuple[Run, Run]:
    def laplacian(f: Any, x: Any) -> Any:
        return x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:] - 4 * x[1:-1, 1:-1]

    return _expression(laplacian, shape)


def matmul(rows: int, depth: int, columns: int) -> tuple[Run, Run]:
    return _expression(lambda f, a, b: a @ b, (rows, depth), (depth, columns))


def attention(*shape: int) -> tuple[Run, Run]:
    def causal(f: Any, *operands: Any) -> Any:
        return f.scaled_dot_product_attention(*operands, is_causal=True)

    return _expression(causal, shape, shape, shape)


def _training(make: Callable[[Any], Any], *shape: int) -> tuple[Run, Run]:
    """Steps on one batch, not captured. PyTorch's AdamW is the fused one, which is its fastest."""

    def step(library: Any, model: Any, optimiser: Any, inputs: Any, labels: Any) -> Any:
        optimiser.zero_grad()
        logits = model(inputs).reshape(len(labels), -1)
        loss = library.nn.functional.cross_entropy(logits, labels)
        loss.backward()
        optimiser.step()
        return loss.detach()

    mine, other = make(lm.nn), make(torch.nn)
    copy_weights(mine, other)
    inputs = torch.randn(shape)
    batch = inputs, torch.randint(10, (other(inputs).shape[:-1].numel(),))
    # A small rate keeps the gradients from vanishing, as they would once the batch is learnt.
    adam = lm.optim.AdamW(mine.parameters(), lr=1e-5)
    ours = functools.partial(step, lm, mine, adam, *map(from_torch, batch))
    adam = torch.optim.AdamW(other.parameters(), lr=1e-5, fused=True)
    theirs = functools.partial(step, torch, other, adam, *batch)
    for _ in range(3):
        check(ours(), theirs(), 1e-3)
    return lambda: ours().item(), lambda: theirs().item()


def mlp(batch: int, inputs: int, width: int) -> tuple[Run, Run]:
    def make(nn: Any) -> Any:
        hidden = nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
        return nn.Sequential(*hidden, nn.Linear(width, 10))

    return _training(make, batch, inputs)


def cnn(batch: int, side: int, channels: int) -> tuple[Run, Run]:
    def make(nn: Any) -> Any:
        layers = []
        for before, after in ((3, channels), (channels, 2 * channels)):
            layers += nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after)
            layers += nn.ReLU(), nn.MaxPool2d(2)
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(after * (side // 4) ** 2, 10))

    return _training(make, batch, 3, side, side)


def encoder(batch: int, length: int, width: int) -> tuple[Run, Run]:
    def make(nn: Any) -> Any:
        return nn.TransformerEncoderLayer(width, width // 64, 4 * width, 0.0, batch_first=True)

    return _training(make, batch, length, width)


class Row(NamedTuple):
    title: str
    workload: Callable[..., tuple[Run, Run]]
    #: The sizes that the headline figure is for, and then two others.
    sizes: tuple[tuple[int, ...], ...]


ROWS = [
    Row("relu(a*b+c)*2", chain, ((1 << 23,), (100_003,), (300, 50, 70))),
    Row("Exact GELU", gelu, ((2000, 3000), (64, 1001), (8, 197, 3072))),
    Row("Softmax", softmax, ((2000, 3000), (100_000, 10), (16, 50_257))),
    Row("Five-point stencil", stencil, ((2000, 2000), (301, 503), (20_000, 50))),
    Row("Matmul", matmul, ((1000, 1200, 900), (64, 4096, 1000), (2048, 2048, 2048))),
    Row("Causal attention", attention, ((1, 8, 1000, 64), (16, 4, 77, 32), (1, 4, 2048, 128))),
    Row("AdamW step of an MLP", mlp, ((256, 784, 512), (32, 100, 100), (1024, 1000, 1000))),
    Row("The same, CNN with batch norm", cnn, ((64, 32, 32), (16, 28, 20), (8, 96, 64))),
    Row("The same, encoder layer", encoder, ((8, 128, 256), (32, 20, 128), (2, 500, 512))),
]


def run_cpu(names: Iterable[str] = (), tables: Iterable[int] = (0, 1, 2)) -> None:
    """Print a table for each set of sizes, of the workloads with these functions, or of all."""
    print(f"PyTorch {torch.__version__} with {torch.get_num_threads()} threads")
    for table in tables:
        print("\n| Workload | Sizes | lazyml | PyTorch | Ratio |\n" + "| --- " * 5 + "|")
        ratios = []
        for title, workload, sizes in ROWS:
            if names and workload.__name__ not in names:
                continue
            torch.manual_seed(0)
            result = in_turns(*workload(*sizes[table]))
            ratios.append(result.ratio)
            cells = title, "x".join(map(str, sizes[table])), result.milliseconds
            print(f"| {' | '.join(cells)} | {result.ratio:.2f} |", flush=True)
        print(f"| Geometric mean | | | | {statistics.geometric_mean(ratios):.2f} |")
