"""The command line, and the table of workloads."""

from __future__ import annotations

import argparse
import functools
import gc
import importlib
import shutil
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import lazyml as lm

#: Those of `language.py`, which is slow to import, and the row of `formats.py`.
LANGUAGE_ROWS = [*(f"L{number}" for number in range(1, 9)), "formats"]
PYTORCH_ROWS = [f"T{number}" for number in range(1, 8)]


class Row(NamedTuple):
    title: str
    reference: str
    #: The ratio of our speed to the reference's that the project holds itself to.
    target: float
    #: A function of this package, and its arguments.
    function: str
    arguments: tuple[object, ...] = ()


ROWS = dict(
    enumerate(
        [
            Row("relu(a*b+c)*2, 2^26 f32", "eager", 2.4, "kernels.chain"),
            Row("Sum, 2^26 f32", "eager", 0.95, "kernels.total"),
            Row("Softmax, 8192x4096 f32", "eager", 1.3, "kernels.softmax"),
            Row("Layer norm, 8192x4096 f32", "eager", 1.1, "kernels.layer_norm"),
            Row("Matmul 4096^3 f32", "cuBLAS", 0.8, "kernels.matmul", ("float32",)),
            Row("Matmul 4096^3 f16", "cuBLAS", 0.55, "kernels.matmul", ("float16",)),
            Row("Causal attention 4x16x2048x64 f16", "FlashAttention-2", 0.8, "kernels.attention"),
            Row(
                "The same, with gradients",
                "FlashAttention-2",
                0.6,
                "kernels.attention_with_gradients",
            ),
            Row("MLP Adam step, captured", "CUDA graph", 1.3, "mlp.captured"),
            Row("The same, not captured", "eager", 0.4, "mlp.plain"),
            Row("GPT-2 124M f16 decode step", "compiled, graph", 1.0, "transformers.decode"),
            Row("The same, Q4_0 weights", "our f16", 1.0, "transformers.decode_quantised"),
            Row("Encoder 12x768 f16, 1x128", "CUDA graph", 0.8, "transformers.encode", (1,)),
            Row("The same, 32x128", "CUDA graph", 0.6, "transformers.encode", (32,)),
            Row("GPT-2 124M training step, 8x1024", "eager", 0.8, "transformers.train"),
            Row("ResNet-18 f16 inference, batch 128", "cuDNN eager", 0.7, "resnet.infer"),
            Row("ResNet-18 training step, batch 128", "cuDNN eager", 0.5, "resnet.train"),
            Row("First GPT-2 step, empty caches", "torch.compile", 2.0, "transformers.first_step"),
        ],
        start=1,
    )
)

ARRAY_ROWS = {
    name: Row(title, "eager or graph", target, function)
    for name, title, target, function in [
        ("A1", "Sort with positions, 2^24 f32", 0.6, "arrays.sort"),
        ("A2", "Top 50 of 64x128,256", 0.8, "arrays.top"),
        ("A3", "Cumulative sum, 2^26 f32", 0.7, "arrays.cumsum"),
        ("A4", "x[x > 0], 2^24 f32", 0.5, "arrays.mask"),
        ("A5", "unique, 2^22 int64 of 50,000 values", 0.4, "arrays.unique"),
        ("A6", "bincount, 2^24 into 4,096", 0.8, "arrays.bincount"),
        ("A7", "Ten steps of a five-point stencil, 4096^2", 3, "arrays.stencil"),
        ("A8", "Matmul 4096^3 f64", 0.3, "arrays.matmul"),
        ("A9a", "FFT of 4,096 rows of 4,096 complex64", 0.5, "arrays_fft.rows"),
        ("A9b", "2-D FFT of 4096^2 complex64", 0.5, "arrays_fft.plane"),
        ("A10a", "solve of 10,000 systems of 16", 0.4, "arrays_linalg.small_systems"),
        ("A10b", "Cholesky of 4096^2 f32", 0.4, "arrays_linalg.cholesky"),
    ]
}


def _row_numbers(text: str) -> list[int]:
    numbers = []
    for part in text.split(","):
        first, _, last = part.partition("-")
        numbers += range(int(first), int(last or first) + 1)
    if not set(numbers) <= ROWS.keys():
        raise argparse.ArgumentTypeError(f"the rows are 1 to {len(ROWS)}")
    return numbers


def _named_rows(known: list[str], text: str) -> list[str]:
    if not set(names := text.split(",")) <= set(known):
        raise argparse.ArgumentTypeError(f"the rows are {', '.join(known)}")
    return names


def _run_language(options: argparse.Namespace) -> int:
    failures = 0
    if names := [name for name in options.language if name != "formats"]:
        language = importlib.import_module("tools.benchmarks.language")
        failures += language.run_language(names, options.llama_cpp, options.files, options.tiny)
    if "formats" in options.language:
        failures += importlib.import_module("tools.benchmarks.formats").run_formats(options.tiny)
    return failures


def _run_cpu(options: argparse.Namespace) -> int:
    with lm.default_device(options.device or "cpu") as device:
        print(f"lazyml {lm.__version__} on {device} ({device.info.model})")
        if options.cpu:
            importlib.import_module("tools.benchmarks.cpu").run_cpu()
        if options.cpu_models:
            importlib.import_module("tools.benchmarks.cpu_models").run_cpu_models()
    return 0


def _run_rows(rows: Mapping[Any, Row]) -> int:
    import torch

    print(f"PyTorch {torch.__version__} on {torch.cuda.get_device_name()}\n")
    print("| # | Workload | lazyml | Reference | | Ratio | Target | |\n" + "| --- " * 8 + "|")
    failures = 0
    for number, row in rows.items():
        module, name = row.function.split(".")
        torch.manual_seed(0)
        try:
            result = getattr(importlib.import_module(f"tools.benchmarks.{module}"), name)(
                *row.arguments
            )
        except Exception:
            traceback.print_exc()
            failures += 1
        else:
            times = result.milliseconds.replace("|", f"| {row.reference} |")
            verdict = f"{result.ratio:.2f} | {row.target} | {result.note}"
            print(f"| {number} | {row.title} | {times} | {verdict} |", flush=True)
        gc.collect()
        lm.empty_cache()
        torch.cuda.empty_cache()
    return failures


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="tools/bench",
        description="Time lazyml beside PyTorch and llama.cpp on the same card; a ratio above 1 is "
        "a win. With no option it runs everything, or only --host where PyTorch has no GPU.",
    )
    parser.add_argument("--rows", type=_row_numbers, help="workloads, such as 1-6,9")
    parser.add_argument("--arrays", action="store_true", help="sorts, scans, FFTs and so on")
    parser.add_argument("--sweep", action="store_true", help="irregular shapes")
    parser.add_argument("--onnx", action="store_true", help="imported models beside lm.models")
    parser.add_argument(
        "--pytorch",
        nargs="?",
        const=PYTORCH_ROWS,
        type=functools.partial(_named_rows, PYTORCH_ROWS),
        metavar="ROWS",
        help="PyTorch programs on our device: all, or some such as T1,T7",
    )
    parser.add_argument("--host", action="store_true", help="the host's share of the work")
    parser.add_argument("--cpu", action="store_true", help="the CPU back end beside PyTorch's")
    parser.add_argument("--cpu-models", action="store_true", help="published models on the CPU")
    parser.add_argument("--device", help="a lazyml device, such as vulkan or cuda:1")
    group = parser.add_argument_group("language models, beside llama.cpp")
    group.add_argument(
        "--language",
        nargs="?",
        const=LANGUAGE_ROWS,
        type=functools.partial(_named_rows, LANGUAGE_ROWS),
        metavar="ROWS",
        help="all, or some such as L2,L7,formats",
    )
    group.add_argument("--llama-cpp", metavar="FOLDER", help="its programs, if not on the PATH")
    group.add_argument("--files", type=Path, metavar="FOLDER", help="keep the model files here")
    group.add_argument("--tiny", action="store_true", help="try the rows at a size of no interest")
    options = parser.parse_args()
    if options.cpu or options.cpu_models:
        return _run_cpu(options)
    has_llama_cpp = shutil.which("llama-bench", path=options.llama_cpp)
    needs_gpu = options.rows or options.arrays or options.sweep or options.onnx or options.pytorch
    if not (needs_gpu or options.host or options.language):
        options.host = True
        if _torch_has_gpu():
            options.rows = list(ROWS)
            options.arrays = options.sweep = options.onnx = True
            options.pytorch = PYTORCH_ROWS
            options.language = LANGUAGE_ROWS if has_llama_cpp else ["formats"]
    elif needs_gpu and not _torch_has_gpu():
        parser.error("that compares with PyTorch on a CUDA card, and there is none")
    if set(options.language or ()) - {"formats"} and not has_llama_cpp:
        parser.error("llama-bench is not on the PATH; name its folder with --llama-cpp")

    with lm.default_device(lm.get_device(options.device)) as device:
        print(f"lazyml {lm.__version__} on {device} ({device.info.model})")
        if options.host:
            importlib.import_module("tools.benchmarks.host").run_host()
        failures = _run_rows({n: ROWS[n] for n in options.rows}) if options.rows else 0
        failures += _run_rows(ARRAY_ROWS) if options.arrays else 0
        if options.sweep:
            importlib.import_module("tools.benchmarks.sweep").run_sweep()
        if options.onnx:
            importlib.import_module("tools.benchmarks.imported").run_imported()
        if options.pytorch:
            programs = importlib.import_module("tools.benchmarks.programs")
            programs.run_programs(options.pytorch, str(device))
        failures += _run_language(options) if options.language else 0
    return int(failures > 0)


def _torch_has_gpu() -> bool:
    try:
        import torch
    except ImportError:
        return False
    return torch.cuda.is_available()
