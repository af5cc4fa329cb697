"""`tools/bench` at tiny sizes: its checks, its table and its workers. No time is looked at."""

import argparse
import dataclasses
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import lazyml as lm
from tools.benchmarks import operations
from tools.benchmarks.contest import Contest
from tools.benchmarks.main import named_rows
from tools.benchmarks.rows import (
    CAPTURED,
    COMPILED,
    COMPILED_GRAPH,
    EAGER,
    GRAPH,
    PLAIN,
    ROWS,
    Outcome,
)
from tools.benchmarks.side import Side, WrongResultError
from tools.benchmarks.table import Table
from tools.benchmarks.torch_side import TorchSide, check, results_of
from tools.benchmarks.workers import measure

BENCH = Path(__file__).parent.parent / "tools" / "bench"
#: Rows that take seconds even at their tiny sizes.
SLOW = {"16", "17"}


@pytest.fixture(autouse=True)
def pytorch_on_the_cpu(monkeypatch):
    """With CUDA the tool sets cuDNN's flags, which importing PyTorch's samples has frozen."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] if name in SLOW else [])
        for name, row in ROWS.items()
        if row.in_mean or name == "12"
    ],
)
def test_both_sides_of_a_row_compute_the_same(name):
    row = ROWS[name]
    with torch.backends.mkldnn.flags(False, allow_tf32=None):  # its bfloat16 LSTM needs AVX-512
        ours, theirs = (results_of(row.step(side(), tiny=True)) for side in (Side, TorchSide))
    check("lazyml", ours, theirs, row.tolerance)


def test_a_captured_step_that_does_not_replay_still_does_its_work():
    x = lm.ones(3).realize()
    step = Side().expression(lambda x: x * random.random(), x)
    for _ in range(8):
        before = lm.stats().submits
        step()
        assert lm.stats().submits > before


def test_decoding_reads_the_cache_up_to_the_position_and_no_further():
    class Poisoned(TorchSide):
        def normal(self, *shape, dtype):
            values = super().normal(*shape, dtype=dtype)
            values[..., ROWS["11"].tiny[0] :, :] = float("nan")
            return values

    clean, poisoned = (ROWS["11"].step(side(), tiny=True)()[0] for side in (TorchSide, Poisoned))
    assert clean.equal(poisoned)


def wrong_values(side, *shape):
    factor = 1.001 if side.library is lm else 1.0
    return side.expression(lambda x: x * factor, side.normal(*shape))


def wrong_shape(side, *shape):
    return side.expression(lambda x: x[None] if side.library is lm else x, side.normal(*shape))


def dying(side, *shape):
    os._exit(1)


@pytest.mark.parametrize("workload", [wrong_values, wrong_shape])
def test_a_wrong_result_is_not_timed(workload):
    with pytest.raises(WrongResultError, match="plain"):
        Contest(dataclasses.replace(ROWS["1"], workload=workload), tiny=True)


def test_a_training_step_that_does_not_learn_is_not_timed(monkeypatch):
    monkeypatch.setattr(lm.optim.Adam, "step", lambda self: None)
    with pytest.raises(WrongResultError, match="captured differs"):
        Contest(ROWS["9"], tiny=True)


def test_the_table_has_the_best_reference_and_the_opponent_of_the_target(capsys):
    table = Table(ROWS)
    theirs = {EAGER: 6e-3, GRAPH: 5e-3, COMPILED: 2e-3, COMPILED_GRAPH: 4e-3}
    table.add("1", Outcome({PLAIN: 3e-3, CAPTURED: 1e-3, **theirs}))
    table.add("10", Outcome({PLAIN: 10e-3, **theirs}))
    table.add("M1", Outcome({CAPTURED: 4e-3, **theirs}))
    table.add("M2", ValueError("no good"))
    table.summarise()
    text = capsys.readouterr().out
    assert "| 1 | 6 | 5 | 2 | 4 | compiled | 2.00 | 2.4 | eager, 6 | **2.000** |" in text
    assert "| compiled | 0.20 | 0.4 | eager, 6 | 0.60 |" in text
    assert "| compiled | 0.50 | 0.88 | graph, 5 | 1.25 |" in text
    assert "geometric mean 1.00 of 2 rows; best 2.00 (row 1); worst 0.50 (row M1)" in text
    assert re.search(r"0\.20 \(row 10\)\n.*targets: 1\n.*failed: M2\n", text)


def test_rows_are_named_singly_or_in_ranges():
    assert named_rows(list(ROWS), "M6-A1, 9,2-3,9") == ["2", "3", "9", "M6", "M7", "A1"]
    with pytest.raises(argparse.ArgumentTypeError, match="not '3-99'"):
        named_rows(list(ROWS), "1,3-99")


@pytest.mark.slow
def test_a_row_that_ends_its_worker_loses_no_other():
    rows = {
        name: dataclasses.replace(ROWS["1"], workload=workload)
        for name, workload in (("good", operations.chain), ("dying", dying))
    }
    outcomes = dict(measure(rows, 1, {}, tiny=True))
    assert outcomes["good"].seconds.keys() >= {PLAIN, CAPTURED, EAGER}
    assert "terminated abruptly" in str(outcomes["dying"])


@pytest.mark.slow
def test_the_command_prints_a_line_for_each_row():
    command = [sys.executable, BENCH, "--tiny", "--rows", "11-12,18", "--jobs", "2"]
    text = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert re.findall(r"^\| (\d+) \|", text, re.MULTILINE) == ["11", "12", "18"]
    assert re.search(r"lazyml in row 11, [\d.]+ \|", text)
