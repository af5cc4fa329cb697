"""The table of the workloads that are set against PyTorch. Importing it needs no PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum

from tools.benchmarks import models, operations, training
from tools.benchmarks.side import Side, Step


class Way(Enum):
    """How a side runs a step."""

    PLAIN = "plain"
    CAPTURED = "captured"
    EAGER = "eager"
    GRAPH = "graph"
    COMPILED = "compiled"
    COMPILED_GRAPH = "compiled graph"
    FLASH = "FlashAttention-2"

    def side(self) -> Side:
        """A graph has none: it is recorded from the eager or the compiled step."""
        if self in (PLAIN, CAPTURED):
            return Side(self is CAPTURED)
        from tools.benchmarks.torch_side import CompiledSide, FlashSide, TorchSide

        return {EAGER: TorchSide, COMPILED: CompiledSide, FLASH: FlashSide}[self]()


PLAIN, CAPTURED, EAGER, GRAPH, COMPILED, COMPILED_GRAPH, FLASH = Way
_UNCOMPILED = (EAGER, GRAPH)


@dataclass(frozen=True)
class Row:
    title: str
    workload: Callable[..., Step]
    #: The workload's arguments, and those for trying the tool without a GPU.
    sizes: tuple[object, ...]
    tiny: tuple[object, ...]
    #: The most that the norm of the sides' difference may be, over the norm of PyTorch's result.
    tolerance: float
    #: The ratio that the project holds itself to, and what to: the fastest of some ways of
    #: PyTorch's, or our own time in another row.
    target: float | None
    against: tuple[Way, ...] | str = _UNCOMPILED
    ours: tuple[Way, ...] = (PLAIN, CAPTURED)
    theirs: tuple[Way, ...] = (EAGER, GRAPH, COMPILED, COMPILED_GRAPH)
    #: False for a row that repeats another's workload, which the mean would then count twice.
    in_mean: bool = True
    #: For a row that times the first step of a new process: how many have filled its disk caches.
    earlier_runs: int | None = None

    def step(self, side: Side | None = None, tiny: bool = False) -> Step:
        """By default it is lazyml's, captured if the row is."""
        side = side or Side(CAPTURED in self.ours)
        return self.workload(side, *(self.tiny if tiny else self.sizes))


@dataclass(frozen=True)
class Outcome:
    """What was measured of a row."""

    seconds: dict[Way, float]
    note: str = ""

    def fastest(self, ways: Iterable[Way]) -> Way | None:
        return min((way for way in ways if way in self.seconds), key=self.seconds.get, default=None)


_MODEL = {"ours": (CAPTURED,)}
_WITH_FLASH = {"theirs": (*Row.theirs, FLASH)}
#: A shape that depends on the data can be neither captured nor put into a graph.
_UNRECORDED = {"ours": (PLAIN,), "theirs": (EAGER, COMPILED)}
#: A CUDA graph could only add to the time of a first step.
_FIRST_STEP = {**_MODEL, "theirs": (EAGER, COMPILED), "in_mean": False}
#: Width, layers and vocabulary. GPT-2's is rounded up, as is usual for training.
_GPT, _BERT, _TINY = (768, 12, 50304), (768, 12, 30522), (64, 1, 96)
_CUBE, _TINY_CUBE = (4096, 4096, 4096), (32, 32, 32)

# fmt: off
ROWS = {
    "1": Row("relu(a*b+c)*2, 2^26 f32", operations.chain,
             (1 << 26,), (64,), 1e-5, 2.4, (EAGER,)),
    "2": Row("Sum, 2^26 f32", operations.total,
             (1 << 26,), (64,), 1e-3, 0.95, (EAGER,)),
    "3": Row("Softmax, 8192x4096 f32", operations.softmax,
             (8192, 4096), (8, 64), 1e-5, 1.3, (EAGER,)),
    "4": Row("Layer norm, 8192x4096 f32", operations.layer_norm,
             (8192, 4096), (8, 64), 1e-5, 1.1, (EAGER,)),
    "5": Row("Matmul 4096^3 f32", operations.linear,
             (*_CUBE, "float32"), (*_TINY_CUBE, "float32"), 1e-5, 0.9),
    "6": Row("Matmul 4096^3 f16", operations.linear,
             (*_CUBE, "float16"), (*_TINY_CUBE, "float16"), 1e-3, 0.55),
    "7": Row("Causal attention 4x16x2048x64 f16", operations.attention,
             (4, 16, 2048, 64), (1, 2, 16, 64), 2e-3, 0.8, (FLASH,), **_WITH_FLASH),
    "8": Row("The same, with gradients", operations.attention_gradients,
             (4, 16, 2048, 64), (1, 2, 16, 64), 4e-3, 0.6, (FLASH,), **_WITH_FLASH),
    "9": Row("MLP Adam step, batch 128", training.mlp,
             (128,), (8,), 1e-3, 1.3, (GRAPH,), **_MODEL),
    "10": Row("The same, not captured", training.mlp,
              (128,), (8,), 1e-3, 0.4, (EAGER,), ours=(PLAIN,), in_mean=False),
    "11": Row("GPT-2 124M f16, decode step at position 128", models.gpt_decoding,
              (128, *_GPT), (4, *_TINY), 1e-2, 1.0, (COMPILED_GRAPH,), **_MODEL),
    "12": Row("The same, Q4_0 weights", models.gpt_decoding,
              (128, *_GPT, "Q4_0"), (4, *_TINY, "Q4_0"), 1e-2, 1.0, "11", **_MODEL, in_mean=False),
    "13": Row("Encoder 12x768 f16, 1x128", models.encoding,
              (1, 128, *_BERT), (1, 8, *_TINY), 5e-3, 1.05, (GRAPH,), **_MODEL),
    "14": Row("The same, 32x128", models.encoding,
              (32, 128, *_BERT), (2, 8, *_TINY), 5e-3, 0.72, (GRAPH,), **_MODEL),
    "15": Row("GPT-2 124M training step, 8x1024", models.gpt_training,
              (8, 1024, *_GPT), (2, 8, *_TINY), 2e-3, 0.85, (COMPILED,), **_MODEL),
    "16": Row("ResNet-18 f16 inference, batch 128", models.resnet_inference,
              (128, 224), (1, 32), 5e-3, 0.8, (COMPILED_GRAPH,), **_MODEL),
    "17": Row("ResNet-18 training step, batch 128", models.resnet_training,
              (128, 224), (16, 64, 0.001), 1e-2, 0.5, (EAGER,), **_MODEL),
    "18": Row("First step of row 15 in a new process, empty caches", models.gpt_training,
              (8, 1024, *_GPT), (2, 8, *_TINY), 2e-3, 2, (COMPILED,), **_FIRST_STEP,
              earlier_runs=0),
    "19": Row("The same in a second run, warm caches", models.gpt_training,
              (8, 1024, *_GPT), (2, 8, *_TINY), 2e-3, None, (COMPILED,), **_FIRST_STEP,
              earlier_runs=1),
    "M1": Row("Training 6 encoder layers, 768 wide, 64x197", training.encoder_layers,
              (64, 197, 768, 6), (2, 8, 64, 1), 1e-2, 0.88, **_MODEL),
    "M2": Row("The same with dropout 0.1, 32x512", training.encoder_layers,
              (32, 512, 768, 6, 0.1), (64, 32, 64, 1, 0.01), 1e-2, 0.9, **_MODEL),
    "M3": Row("Training inverted residual blocks, 64x3x224x224", training.mobile_net,
              (64, 224, 6), (4, 16, 2), 1e-2, 1.3, **_MODEL),
    "M4": Row("Training a U-Net, 128 to 512 channels, 32x4x64x64", training.u_net,
              (32, 64, 128, 256, 512), (2, 8, 32, 64), 1e-2, 1.22, **_MODEL),
    "M5": Row("Training a two-layer LSTM, 512 wide, 64x100", training.lstm,
              (64, 100, 512), (4, 3, 16), 1e-2, 0.7, **_MODEL),
    "M6": Row("Causal attention 1x32x4096x128 f16", operations.attention,
              (1, 32, 4096, 128), (1, 2, 16, 128), 2e-3, 0.52),
    "M7": Row("Matmul 16x4096 by 14336x4096 transposed, f16", operations.linear,
              (16, 4096, 14336, "float16"), (4, 32, 48, "float16"), 1e-3, 0.85),
    "A1": Row("Sort with positions, 2^24 f32", operations.sort,
              (1 << 24,), (64,), 0, 0.6),
    "A2": Row("Top 50 of 64x128,256", operations.top,
              (64, 128_256, 50), (2, 64, 5), 0, 0.8),
    "A3": Row("Cumulative sum, 2^26 f32", operations.cumsum,
              (1 << 26,), (64,), 1e-5, 0.7),
    "A4": Row("x[x > 0], 2^24 f32", operations.mask,
              (1 << 24,), (64,), 0, 0.5, **_UNRECORDED),
    "A5": Row("unique, 2^22 int64 of 50,000 values", operations.unique,
              (1 << 22, 50_000), (64, 20), 0, 0.4, **_UNRECORDED),
    "A6": Row("bincount, 2^24 into 4,096", operations.bincount,
              (1 << 24, 4096), (64, 8), 0, 0.8, **_UNRECORDED),
    "A7": Row("Ten steps of a five-point stencil, 4096^2", operations.stencil,
              (4096, 4096), (8, 8), 1e-5, 3),
    "A8": Row("Matmul 4096^3 f64", operations.matmul,
              (*_CUBE, "float64"), (*_TINY_CUBE, "float64"), 1e-13, 0.3),
    "A9a": Row("FFT of 4,096 rows of 4,096 complex64", operations.transform,
               ("fft", 4096, 4096), ("fft", 8, 8), 1e-6, 0.5),
    "A9b": Row("2-D FFT of 4096^2 complex64", operations.transform,
               ("fft2", 4096, 4096), ("fft2", 8, 8), 1e-6, 0.5),
    "A10a": Row("solve of 10,000 systems of 16", operations.small_systems,
                (10_000, 16), (4, 4), 1e-5, 0.4),
    "A10b": Row("Cholesky of 4096^2 f32", operations.cholesky,
                (4096,), (8,), 1e-5, 0.4),
}
# fmt: on
