"""Runs llama.cpp's own benchmarks, with flash attention, on the card that lazyml uses."""

from __future__ import annotations

import json
import os
import re
import shutil
import statistics
import subprocess
from pathlib import Path

import lazyml as lm

RUNS = 8


def output_of(*command: object, environment: dict[str, str] | None = None) -> str:
    result = subprocess.run(
        list(map(str, command)),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        env=os.environ | (environment or {}),
    )
    if result.returncode:
        raise RuntimeError(f"{command[0]} ended with {result.returncode}:\n{result.stderr[-2000:]}")
    return result.stdout


class LlamaCpp:
    def __init__(self, folder: str | None, device: lm.Device) -> None:
        self._folder, info = folder, device.info
        # It passes over a software driver unless it is given the driver's number.
        is_hidden = info.kind == "software" and info.backend == "vulkan"
        self._environment = {"GGML_VK_VISIBLE_DEVICES": str(info.index)} if is_hidden else {}
        listed = self._run("llama-bench", "--list-devices")
        found = re.search(rf"(Vulkan\d+): {re.escape(info.model)}", listed)
        if found is None:
            raise SystemExit(f"llama.cpp has no Vulkan device named {info.model!r}.\n{listed}")
        self._options = ("--device", found[1], "-ngl", 999)
        #: Known after its first run.
        self.build = "?"

    def _run(self, name: str, *arguments: object) -> str:
        if (program := shutil.which(name, path=self._folder)) is None:
            raise FileNotFoundError(f"{name} is not in {self._folder or 'the PATH'}")
        return output_of(program, *arguments, environment=self._environment)

    def bench(self, path: Path, *arguments: object, runs: int = RUNS, warm_up: int = 0) -> float:
        """The median seconds of one test of `llama-bench`, after `warm_up` more runs."""
        options = ("-m", path, *self._options, "-fa", 1, "-r", warm_up + runs, "-o", "json")
        (test,) = json.loads(self._run("llama-bench", *options, *arguments))
        self.build = f"{test['build_number']} ({test['build_commit']})"
        return statistics.median(test["samples_ns"][warm_up:]) / 1e9

    def batched(self, path: Path, batch: int, depth: int, count: int) -> float:
        """The seconds for `count` steps of a batch. Its first round compiles, and is left out."""
        options = ("-m", path, *self._options, "-fa", "on", "--output-format", "jsonl")
        sizes = ("-npp", depth, "-ntg", count, "-npl", f"{batch},{batch}")
        lines = self._run("llama-batched-bench", *options, *sizes, "-c", batch * (depth + count))
        _, second = (json.loads(line) for line in lines.splitlines() if line.startswith("{"))
        return second["t_tg"]
