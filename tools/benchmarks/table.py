"""Prints each row beside its best reference and its target's opponent, and then a summary."""

from __future__ import annotations

import statistics
import traceback
from collections.abc import Mapping

from tools.benchmarks.rows import COMPILED_GRAPH, GRAPH, PLAIN, Outcome, Row

_COLUMNS = (
    *("#", "Workload", "lazyml", *(way.value for way in Row.theirs)),
    *("Best", "Ratio", "Target", "Against", "Ratio to it", "Notes"),
)


def _milliseconds(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds * 1e3:,.0f}" if seconds >= 1 else f"{seconds * 1e3:.4g}"


class Table:
    def __init__(self, rows: Mapping[str, Row]) -> None:
        self._rows = rows
        self._ours: dict[str, float] = {}
        #: To the best reference.
        self._ratios: dict[str, float] = {}
        self._missed: list[str] = []
        self.failed: list[str] = []
        print("\nTimes are in milliseconds. A ratio in bold misses its target.\n")
        print(f"| {' | '.join(_COLUMNS)} |\n" + "| --- " * len(_COLUMNS) + "|", flush=True)

    def add(self, name: str, outcome: Outcome | Exception) -> None:
        row = self._rows[name]
        if isinstance(outcome, Exception):
            traceback.print_exception(outcome)
            self.failed.append(name)
            print(f"| {name} | {row.title} | failed |", flush=True)
            return
        seconds, best = outcome.seconds, outcome.fastest(row.theirs)
        ours = self._ours[name] = seconds[outcome.fastest(row.ours)]
        self._ratios[name] = seconds[best] / ours
        both = ", ".join(f"{way.value} {_milliseconds(seconds[way])}" for way in row.ours)
        cells = (
            *(name, row.title, _milliseconds(ours)),
            *(_milliseconds(seconds.get(way)) for way in Row.theirs),
            *(best.value, f"{self._ratios[name]:.2f}", *self._verdict(name, outcome)),
            both if len(row.ours) > 1 else outcome.note,
        )
        print(f"| {' | '.join(cells)} |", flush=True)

    def _verdict(self, name: str, outcome: Outcome) -> tuple[str, str, str]:
        """The target, its opponent, and our ratio to that if it was measured."""
        row, ours = self._rows[name], self._ours[name]
        target = str(row.target or "")
        if isinstance(row.against, str):
            opponent, theirs = f"lazyml in row {row.against}", self._ours.get(row.against)
        else:
            way = outcome.fastest(row.against) or row.against[0]
            opponent, theirs = way.value, outcome.seconds.get(way)
            if PLAIN in row.ours and not {GRAPH, COMPILED_GRAPH} & {*row.against}:
                ours = outcome.seconds[PLAIN]  # neither side may replay
        if theirs is None:
            return target, opponent, ""
        ratio = f"{theirs / ours:.2f}"
        if row.target and theirs / ours < row.target:
            self._missed.append(name)
            ratio = f"**{theirs / ours:.3f}**"
        return target, f"{opponent}, {_milliseconds(theirs)}", ratio

    def summarise(self) -> None:
        counted = {name: r for name, r in self._ratios.items() if self._rows[name].in_mean}
        arrays = {name: ratio for name, ratio in counted.items() if name.startswith("A")}
        learning = {name: ratio for name, ratio in counted.items() if name not in arrays}
        groups = {"All": counted, "Deep learning": learning, "Arrays": arrays}
        print("\nAgainst the best reference:")
        for title, ratios in groups.items():
            if ratios and (title == "All" or ratios != counted):
                best, worst = max(ratios, key=ratios.get), min(ratios, key=ratios.get)
                print(
                    f"{title}: geometric mean {statistics.geometric_mean(ratios.values()):.2f} of "
                    f"{len(ratios)} rows; best {ratios[best]:.2f} (row {best}); "
                    f"worst {ratios[worst]:.2f} (row {worst})"
                )
        others = [f"{r:.2f} (row {n})" for n, r in self._ratios.items() if n not in counted]
        for title, items in (
            ("Left out of those, since they repeat a workload", others),
            ("Rows under their targets", self._missed),
            ("Rows that failed", self.failed),
        ):
            if items:
                print(f"{title}: {', '.join(items)}")
