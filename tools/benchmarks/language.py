"""Language models beside llama.cpp's Vulkan back end, on the same GGUF files."""

from __future__ import annotations

import functools
import math
import os
import statistics
import sys
import tempfile
import time
import timeit
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

import lazyml as lm
from lazyml.models import LanguageModel
from tools.benchmarks import llama_files
from tools.benchmarks.clock import Result, keeping_bytecode
from tools.benchmarks.llama_cpp import RUNS, LlamaCpp, output_of

#: Prompts are made of the first tokens, and the first logits are compared with NumPy's.
_TOKENS = 256
#: The card idles while a model is checked, and eight short calls end before its clock has risen.
_WARM_UP_SECONDS = 1.0


class Row(NamedTuple):
    """Each sequence has `depth` tokens in the cache, `prompt` to read, `new` to make."""

    title: str
    target: float
    size: str = "8B"
    mix: str = "Q4_K_M"
    batch: int = 1
    depth: int = 0
    prompt: int = 1
    new: int = 128
    from_start: bool = False

    def tiny(self) -> Row:
        depth, prompt, new = (-(-n // 32) for n in (self.depth, self.prompt, self.new))
        title = f"as for {self.title}"
        return self._replace(title=title, size="tiny", depth=depth, prompt=prompt, new=new)


ROWS = {
    "L1": Row("from start to first token", 0.4, prompt=512, new=1, from_start=True),
    "L2": Row("128 tokens", 1.2),
    "L3": Row("prompt of 512", 1.2, prompt=512, new=1),
    "L4": Row("128 tokens at position 8,192", 1.2, depth=8192),
    "L5": Row("8 sequences", 1.6, batch=8, depth=128),
    "L6": Row("32 sequences", 1.6, batch=32, depth=128),
    "L7": Row("128 tokens", 1.2, "1B"),
    "L8": Row("128 tokens", 1.4, "1B", "F16"),
}


def _median_seconds(run: Callable[[], object], warm_up: int) -> float:
    times = []
    for _ in range(warm_up + RUNS):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times[warm_up:])


@functools.cache
def _known_logits(size: str, mix: str) -> tuple[np.ndarray, np.ndarray]:
    ids = np.random.default_rng(0).integers(_TOKENS, size=16)
    return ids, llama_files.expected_logits(llama_files.SIZES[size], mix, ids, _TOKENS)


def checked_model(path: Path, row: Row) -> LanguageModel:
    """The model, once its logits have been compared with NumPy's."""
    model = lm.models.from_pretrained(path, dtype=lm.float16)
    ids, expected = _known_logits(row.size, row.mix)
    with lm.no_grad():
        found = model(ids[None]).numpy()[0, :, :_TOKENS].astype(np.float32)
    if not (error := np.linalg.norm(found - expected) / np.linalg.norm(expected)) <= 2e-2:
        raise AssertionError(f"the logits differ from NumPy's by {error:.1e}")
    return model


def _check_tokens(model: LanguageModel, texts: lm.Tensor, count: int) -> None:
    """Each new token must be the likeliest, or all but, when the text is read without a cache."""
    with lm.no_grad():
        logits = model.logits(model.hidden_states(texts[:, :-1])[:, -count:]).astype(lm.float32)
        chosen = lm.take_along_axis(logits, texts[:, -count:, None], -1)[..., 0]
        behind = ((logits.max(-1) - chosen) / logits.std(-1)).numpy().max()
    if not behind <= 0.1:
        raise AssertionError(f"a token is {behind:.2f} deviations behind the likeliest")


def _warm_up_runs(row: Row, seconds: float) -> int:
    """How many untimed runs of that length raise the card's clock."""
    return 1 if row.size == "tiny" else math.ceil(_WARM_UP_SECONDS / seconds)


def time_generating(model: LanguageModel, row: Row) -> float:
    """The seconds of a whole call. Its prompt differs from the last call's from `depth` on."""
    ids = np.random.default_rng(0).integers(_TOKENS, size=(row.batch, row.depth + row.prompt))

    def run() -> lm.Tensor:
        ids[:, row.depth] = (ids[:, row.depth] + 1) % _TOKENS
        return model.generate(ids, row.new, eos_token_id=())

    run(), run(), run()
    _check_tokens(model, run(), row.new)
    return _median_seconds(run, _warm_up_runs(row, timeit.timeit(run, number=1)))


def _ours(path: Path, row: Row) -> float:
    model = checked_model(path, row)
    if not row.from_start:
        return time_generating(model, row)
    del model
    lm.empty_cache()
    prompt = "1" * (row.prompt - 1)  # a token each, after the start token
    command = ("-m", "lazyml", "generate", path, prompt, "-n", 1, "--device", lm.get_device())
    with tempfile.TemporaryDirectory() as bytecode:
        settings = {"PYTHONPATH": os.pathsep.join(sys.path), **keeping_bytecode(bytecode)}
        return _median_seconds(lambda: output_of(sys.executable, *command, environment=settings), 1)


def _theirs(peer: LlamaCpp, path: Path, row: Row, warm_up: int) -> float:
    if row.batch > 1:
        return peer.batched(path, row.batch, row.depth, row.new)
    test = ("-p", row.prompt, "-n", 0) if row.new == 1 else ("-p", 0, "-n", row.new)
    if row.from_start:
        return _median_seconds(lambda: peer.bench(path, *test, "--no-warmup", runs=1), 1)
    return peer.bench(path, *test, "-d", row.depth, warm_up=warm_up)


def _figure(row: Row, seconds: float) -> str:
    if row.from_start:
        return f"{seconds:.2f} s"
    return f"{row.batch * max(row.prompt, row.new) / seconds:,.0f} tokens/s"


def run_language(names: list[str], programs: str | None, files: Path | None, tiny: bool) -> int:
    """Print a table of these rows, and return how many failed."""
    peer, failures = LlamaCpp(programs, lm.get_device()), 0
    print("\n| # | Workload | lazyml | llama.cpp | Ratio | Target |\n" + "| --- " * 6 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        (folder := files or Path(scratch)).mkdir(parents=True, exist_ok=True)
        for name in names:
            row = ROWS[name].tiny() if tiny else ROWS[name]
            path = folder / f"{row.size}-{row.mix}.gguf"
            try:
                if not path.exists():
                    llama_files.write(path, llama_files.SIZES[row.size], row.mix)
                ours = _ours(path, row)
                lm.empty_cache()  # the card may not have room for both
                result = Result(ours, _theirs(peer, path, row, _warm_up_runs(row, ours)))
            except Exception:
                traceback.print_exc()
                failures += 1
                continue
            figures = f"{_figure(row, result.ours)} | {_figure(row, result.reference)}"
            verdict = f"{result.ratio:.2f} | {row.target}"
            print(
                f"| {name} | {row.size} {row.mix}, {row.title} | {figures} | {verdict} |",
                flush=True,
            )
    print(f"\nllama.cpp build {peer.build}")
    return failures
