"""The command line. What needs PyTorch is imported late, since some tables need none."""

from __future__ import annotations

import argparse
import functools
import itertools
import shutil
from collections.abc import Sequence
from pathlib import Path

import lazyml as lm
from tools.benchmarks.host import run_host
from tools.benchmarks.rows import ROWS
from tools.benchmarks.start_up import measure_start_up
from tools.benchmarks.table import Table
from tools.benchmarks.workers import measure

#: Those of `language.py` and the row of `formats.py`; those of `programs.py`.
_LANGUAGE_ROWS = [*(f"L{number}" for number in range(1, 9)), "formats"]
_PYTORCH_ROWS = [f"T{number}" for number in range(1, 8)]
#: An exchange by itself, and within the training steps of these rows.
_EXCHANGES = ["alone", "15", "17"]
_ARRAY_ROWS = [name for name in ROWS if name.startswith("A")]


def named_rows(known: Sequence[str], text: str) -> list[str]:
    """The rows of a list such as `1-6,9,M1-M3`, in the order of the table."""
    chosen: set[str] = set()
    for part in text.split(","):
        ends = [end.strip() for end in part.split("-", 1)]
        if not set(ends) <= set(known):
            raise argparse.ArgumentTypeError(f"the rows are {', '.join(known)}; not {part!r}")
        places = [known.index(end) for end in ends]
        chosen.update(known[min(places) : max(places) + 1])
    return [name for name in known if name in chosen]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tools/bench",
        description="Time lazyml beside PyTorch and llama.cpp on the same card; a ratio above 1 is "
        "a win. With no option it runs everything, or only --host where PyTorch has no GPU.",
    )

    def add_rows(option: str, known: list[str], title: str, example: str) -> None:
        kind, text = functools.partial(named_rows, known), f"{title}: all, or some as in {example}"
        parser.add_argument(
            option, nargs="?", const=known, default=[], type=kind, metavar="ROWS", help=text
        )

    add_rows("--rows", list(ROWS), "workloads beside PyTorch at its best", "1-6,9,M1-M7")
    parser.add_argument("--arrays", action="store_true", help="the rows whose names start with A")
    parser.add_argument(
        "--jobs", type=int, default=1, help="processes that prepare those rows side by side"
    )
    parser.add_argument("--sweep", action="store_true", help="irregular shapes")
    parser.add_argument("--onnx", action="store_true", help="imported models beside lm.models")
    add_rows("--pytorch", _PYTORCH_ROWS, "PyTorch programs on our device", "T1,T7")
    add_rows("--language", _LANGUAGE_ROWS, "language models beside llama.cpp", "L2,L7,formats")
    parser.add_argument("--llama-cpp", metavar="FOLDER", help="its programs, if not on the PATH")
    parser.add_argument("--files", type=Path, metavar="FOLDER", help="keep the GGUF files here")
    add_rows("--exchange", _EXCHANGES, "two MPI ranks exchanging gradients", "alone,17")
    parser.add_argument("--host", action="store_true", help="the host's share of the work")
    parser.add_argument("--cpu", action="store_true", help="the CPU back end beside PyTorch's")
    parser.add_argument("--cpu-models", action="store_true", help="published models on the CPU")
    parser.add_argument("--device", help="a lazyml device, such as vulkan or cuda:1")
    parser.add_argument(
        "--tiny",
        action="store_true",
        help="try a table at sizes that need no GPU",
    )
    return parser


def _options() -> argparse.Namespace:
    parser = _parser()
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs is at least 1")
    if options.arrays:
        options.rows = [name for name in ROWS if name in options.rows + _ARRAY_ROWS]
    has_llama_cpp = shutil.which("llama-bench", path=options.llama_cpp)
    needs_gpu = (
        (options.rows and not options.tiny) or options.sweep or options.onnx or options.pytorch
    )
    others = options.rows or options.language or options.host or options.cpu or options.cpu_models
    if (options.cpu or options.cpu_models) and (needs_gpu or options.rows or options.language):
        parser.error("the CPU's tables run on another device, so give them a run of their own")
    if needs_gpu and not _torch_has_gpu():
        parser.error("that compares with PyTorch on a CUDA card, and there is none")
    if not (needs_gpu or others or options.exchange):
        options.host = True
        if _torch_has_gpu():
            options.rows, options.pytorch = list(ROWS), _PYTORCH_ROWS
            options.sweep = options.onnx = True
            options.language = _LANGUAGE_ROWS if has_llama_cpp else ["formats"]
    if set(options.language) - {"formats"} and not has_llama_cpp:
        parser.error("llama-bench is not on the PATH; name its folder with --llama-cpp")
    return options


def _torch_has_gpu() -> bool:
    try:
        import torch
    except ImportError:
        return False
    return torch.cuda.is_available()


def _run_rows(names: list[str], jobs: int, tiny: bool) -> int:
    """Print a table of these rows, and return how many failed."""
    import torch

    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU"
    print(f"PyTorch {torch.__version__} on {card}")
    steady = {name: ROWS[name] for name in names if ROWS[name].earlier_runs is None}
    first_steps = {name: ROWS[name] for name in names if name not in steady}
    table, environment = Table(ROWS), {"LAZYML_BACKEND": str(lm.get_device())}
    for name, outcome in itertools.chain(
        measure(steady, jobs, environment, tiny), measure_start_up(first_steps, environment, tiny)
    ):
        table.add(name, outcome)
    table.summarise()
    return len(table.failed)


def _run_tables(options: argparse.Namespace) -> int:
    """Returns how many rows failed."""
    failures = 0
    if options.host:
        run_host()
    if options.rows:
        failures += _run_rows(options.rows, options.jobs, options.tiny)
    if options.sweep:
        from tools.benchmarks.sweep import run_sweep

        run_sweep()
    if options.onnx:
        from tools.benchmarks.imported import run_imported

        run_imported()
    if options.pytorch:
        from tools.benchmarks.programs import run_programs

        run_programs(options.pytorch, str(lm.get_device()))
    if names := [name for name in options.language if name != "formats"]:
        from tools.benchmarks.language import run_language

        failures += run_language(names, options.llama_cpp, options.files, options.tiny)
    if "formats" in options.language:
        from tools.benchmarks.formats import run_formats

        failures += run_formats(options.tiny)
    if options.exchange:
        from tools.benchmarks.exchange import run_exchange

        failures += run_exchange(options.exchange, options.device, options.tiny)
    if options.cpu:
        from tools.benchmarks.cpu import run_cpu

        run_cpu()
    if options.cpu_models:
        from tools.benchmarks.cpu_models import run_cpu_models

        run_cpu_models()
    return failures


def main() -> int:
    options = _options()
    on_cpu = options.cpu or options.cpu_models
    with lm.default_device(lm.get_device(options.device or ("cpu" if on_cpu else None))) as device:
        print(f"lazyml {lm.__version__} on {device} ({device.info.model})")
        return int(_run_tables(options) > 0)
