"""What an exchange of gradients costs, alone and within training steps.

`tools/bench --exchange` starts two ranks. For more, run
`mpiexec -n 8 python -m tools.benchmarks.exchange`.
"""

from __future__ import annotations

import argparse
import gc
import statistics
import subprocess
import sys
import time
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import lazyml as lm
from lazyml import distributed, nn
from tools.benchmarks.rows import ROWS
from tools.benchmarks.side import Side

#: The most seconds that two ranks may take to exchange 100 MiB of float32 gradients.
_TARGET = 0.03
_DTYPES = (lm.float32, lm.bfloat16)
#: All ranks must make the same calls, so the warm-up is counted and not timed.
_WARM_UP, _BATCHES, _CALLS = 5, 5, 3


def run_exchange(parts: Sequence[str], device: str | None, tiny: bool) -> int:
    """Run `main` on two ranks of this machine, and return 1 if that fails."""
    options = [*parts, *(["--device", device] if device else []), *["--tiny"] * tiny]
    command = ["mpiexec", "-n", "2", sys.executable, "-m", __name__, *options]
    sys.stdout.flush()
    return int(subprocess.run(command, cwd=Path(__file__).parents[2], check=False).returncode != 0)


def _say(line: str) -> None:
    if not distributed.rank():
        print(line, flush=True)


def _seconds(run: Callable[[], Any], ranks: int | None = None) -> float:
    """The median time of a call, until the slowest rank has it done. Only the first `ranks` run."""
    takes_part = ranks is None or distributed.rank() < ranks

    def batch(calls: int) -> float:
        distributed.barrier()
        start = time.perf_counter()
        for _ in range(calls * takes_part):
            run()
        lm.synchronize()
        distributed.barrier()
        return (time.perf_counter() - start) / calls

    batch(_WARM_UP)
    return statistics.median(batch(_CALLS) for _ in range(_BATCHES))


def _check_same_on_ranks(tensors: Sequence[lm.Tensor]) -> None:
    sums = lm.asarray([zlib.crc32(x.numpy().data) for x in tensors])
    everyone = distributed.all_gather(sums[None]).numpy()
    assert (everyone == everyone[0]).all(), "the ranks' weights differ"


def _gradients_alone(kibibytes: int, dtype: lm.DType, captured: bool) -> float:
    """A backward pass that only fills in the gradients of ten parameters, and exchanges them."""
    weights = nn.ParameterList([lm.zeros(kibibytes * 256 // 10) for _ in range(10)])
    model = distributed.DataParallel(weights, exchange_dtype=dtype)
    pattern = (lm.arange(weights[0].size) % 4).astype(lm.float32).realize()
    own = (pattern * distributed.rank()).realize()

    def step() -> None:
        model.zero_grad()
        lm.stack([(x * (own + n)).sum() for n, x in enumerate(weights)]).sum().backward()
        lm.realize(*(x.grad for x in weights))

    seconds = _seconds(lm.capture(step) if captured else step)
    mean = pattern * (distributed.world_size() - 1) / 2
    for n, x in enumerate(weights):
        error = lm.abs(x.grad - (mean + n)).max().item()
        assert error <= lm.finfo(dtype).eps * (mean.max().item() + n), "a mean is wrong"
    return seconds


def _time_alone(tiny: bool) -> None:
    sizes = [1, 512] if tiny else [1 << 10, 25 << 10, 100 << 10]
    _say("| Gradients | " + " | ".join(f"{size / 1024:.3g} MiB" for size in sizes) + " |")
    _say("| --- " * (len(sizes) + 1) + "|")
    for dtype, captured in ((lm.float32, True), (lm.float32, False), (lm.bfloat16, True)):
        cells = [f"{_gradients_alone(size, dtype, captured) * 1e3:.3g} ms" for size in sizes]
        _say(f"| {dtype}, {'captured' if captured else 'plain'} | {' | '.join(cells)} |")
    _say(f"\nThe target for 100 MiB of float32 on two ranks is {_TARGET * 1e3:.0f} ms.\n")


class _Rank(Side):
    """Each rank has data of its own. With no `dtype` it exchanges nothing."""

    def __init__(self, dtype: lm.DType | None) -> None:
        super().__init__()
        lm.random.seed(distributed.rank())
        self._dtype = dtype

    def model(self, make: Callable[[Any], Any]) -> Any:
        self.module = super().model(make)
        if self._dtype is None:
            return self.module
        return distributed.DataParallel(self.module, exchange_dtype=self._dtype)


def _beside_backward(timeline: lm.inspect.Timeline) -> float:
    """The seconds for which the host reduced gradients while its device ran the backward pass."""
    passes = [span for span in timeline.spans if span.name.endswith("backward")]
    sums = [span for span in timeline.spans if span.name == "all_reduce"]
    return sum(max(min(x.stop, y.stop) - max(x.start, y.start), 0) for x in passes for y in sums)


def _time_steps(row: str, dtype: lm.DType | None, tiny: bool, traces: Path | None) -> list[str]:
    side = _Rank(dtype)
    step = ROWS[row].step(side, tiny)
    if dtype is None:
        return [f"{_seconds(step, ranks) * 1e3:.3g} ms" for ranks in (1, None)]
    seconds = _seconds(step)
    with lm.timeline() as timeline:
        step()
    _check_same_on_ranks(list(side.module.parameters()))
    if traces:
        timeline.save_trace(traces / f"row-{row}-{dtype}-rank-{distributed.rank()}.json")
    summing = sum(span.stop - span.start for span in timeline.spans if span.name == "all_reduce")
    beside = f"{_beside_backward(timeline) * 1e3:.3g} of {summing * 1e3:.3g} ms"
    return [f"{seconds * 1e3:.3g} ms", beside]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["alone"], help="`alone`, or rows that train")
    parser.add_argument("--device", help="a lazyml device; by default, each rank's GPU")
    parser.add_argument("--traces", type=Path, metavar="FOLDER", help="keep the timelines here")
    parser.add_argument("--tiny", action="store_true", help="try it at a size of no interest")
    options = parser.parse_args()
    distributed.init(options.device)
    device = lm.get_device()
    _say(f"\n{distributed.world_size()} ranks; rank 0 is on {device} ({device.info.model})\n")
    if "alone" in options.parts:
        _time_alone(options.tiny)
    if rows := [part for part in options.parts if part != "alone"]:
        columns = "".join(f" {dtype} | Summed beside the backward pass |" for dtype in _DTYPES)
        _say(f"| Step | One rank | All, with no exchange |{columns}\n" + "| --- " * 7 + "|")
    for row in rows:
        cells = []
        for dtype in (None, *_DTYPES):
            cells += _time_steps(row, dtype, options.tiny, options.traces)
            gc.collect()
        _say(f"| {ROWS[row].title} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
