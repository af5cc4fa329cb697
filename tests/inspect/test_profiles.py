"""A profile gives a warm loop's times and this run's lines and memory, and changes nothing."""

import dataclasses
import gc
import inspect
import json
import re
import types

import numpy as np
import pytest

import lazyml as lm
import lazyml.nn.functional as F
from lazyml import nn
from lazyml.ir.node import HostWork, Op
from lazyml.runtime import stopwatch
from lazyml.runtime.plan_cache import plan_cache
from lazyml.schedule.reports import attribution
from lazyml.schedule.snapshot import take_snapshot
from lazyml.tensor.building import apply
from tests.support.devices import variant


def ones(*shape):
    return lm.asarray(np.ones(shape, np.float32))


def train(wrap):
    lm.random.seed(0)
    model = nn.Sequential(nn.Embedding(9, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 9))
    optimizer = lm.optim.Adam(model.parameters(), 0.1)
    counts, position = lm.zeros(4).realize(), lm.zeros(1, lm.int32).realize()

    @wrap
    def step(ids):
        optimizer.zero_grad()
        F.cross_entropy(model(ids), ids).backward()
        optimizer.step()
        counts[position] += 1  # one more run than there should be goes out of range
        position[...] += 1

    for _ in range(4):
        step(lm.asarray([1, 1, 2, 5]))
        lm.realize(counts, position)
    return [x.tolist() for x in (counts, *model.state_dict().values())]


def counted(function):
    gc.collect()  # or what an earlier run left could go during this one
    lm.empty_cache()
    lm.reset_peak_bytes()
    before, result, after = lm.stats(), function(), lm.stats()
    return result, after.kernels_run - before.kernels_run, after.peak_bytes - before.peak_bytes


@pytest.mark.parametrize("wrap", [lambda f: f, lm.capture], ids=["plain", "captured"])
def test_profiling_changes_no_result_and_no_counter(device, wrap):
    train(wrap)
    expected = counted(lambda: train(wrap))
    with lm.profile() as profile:
        assert counted(lambda: train(wrap)) == expected
    assert sum(kernel.calls for kernel in profile.kernels) == expected[1]


def test_a_host_step_runs_once_between_kernels_that_are_rehearsed(device):
    calls = []

    def double(array):
        calls.append(array.tolist())
        array *= 2

    x = ones(4)
    y = apply(Op.HOST, [x + 1], (4,), x.dtype, HostWork("double", double, ()))
    x += y.cumsum(0)
    del y
    with lm.profile():
        assert x.tolist() == [5, 9, 13, 17]
    assert calls == [[2] * 4]


class Card:
    """A simulated GPU and clock: six times as slow until it has worked for 0.3 s without a rest."""

    def __init__(self, monkeypatch):
        self.now = self.worked = self.last = 0.0
        self.device = variant.__wrapped__("numpy")  # its own, since other tests share the usual one
        self.device.info = dataclasses.replace(self.device.info, kind="integrated")
        prepare = self.device.prepare
        self.device.prepare = lambda plan, specialise: self.slowed(plan, prepare(plan, specialise))
        monkeypatch.setattr(stopwatch, "time", types.SimpleNamespace(perf_counter=lambda: self.now))

    def slowed(self, plan, executable):
        compiling = [0.5]

        def run(slots, scalars):
            if self.now > self.last + 1:
                self.worked = 0.0
            times = [1e-3 * (1 if self.worked > 0.3 else 6) for _ in plan.steps]
            self.worked += sum(times)
            times[0] += compiling.pop() if compiling else 0
            self.now = self.last = self.now + sum(times)
            return times

        executable.run = executable.run_timed = run
        return executable


def test_times_are_those_of_the_full_clock_and_leave_out_the_first_run(monkeypatch, capsys):
    card = Card(monkeypatch)
    with lm.default_device(card.device):
        x = ones(4)
        with lm.profile() as profile:
            for _ in range(3):
                (x * 2).realize()
                card.now += 5
        assert [run.times for run in profile.runs] == [[pytest.approx(1e-3)]] * 3
        monkeypatch.setenv("LAZYML_DEBUG", "2")
        (x + 2).realize()
        assert " 1000.0 us" in capsys.readouterr().err


def test_a_card_that_is_warm_is_not_warmed_again_for_each_plan(monkeypatch):
    card = Card(monkeypatch)
    with lm.default_device(card.device), lm.profile():
        x = (ones(4) * 2).realize()
        start = card.now
        for _ in range(100):
            (x * 2).realize()
            card.now += 0.02
    assert card.now - start < 100 * 0.025 + 0.6


def lines(plan):
    found = (line for step in plan.steps for line in attribution.lines_of(step.kernel))
    return {int(line.rpartition(":")[2]) for line in found}


def here():
    return inspect.currentframe().f_back.f_lineno


def records(page):
    return json.JSONDecoder().raw_decode(page, re.search(r'\{"plans"', page).start())[0]["plans"]


def test_a_reused_plan_names_the_lines_of_each_run():
    x = ones(4, 4)
    F.softmax(x @ x, -1).realize()
    with lm.profile() as profile:
        for _ in range(2):
            _, first = F.softmax(x @ x, -1).realize(), here()
            _, second = F.softmax(x @ x, -1).realize(), here()
    assert [lines(run.plan) for run in profile.runs] == [{first}, {second}] * 2
    assert [record["runs"] for record in records(profile.to_html())] == [2, 2]
    planned, third = lm.schedule(F.softmax(x @ x, -1)), here()
    assert lines(planned.plan) == {third}


def test_a_reused_plan_names_the_modules_of_each_run():
    class Eager(nn.Sequential):
        def forward(self, x):
            for layer in self:
                x = layer(x).realize()
            return x

    model, x = Eager(nn.Linear(4, 4), nn.Linear(4, 4)), ones(4, 4)
    lm.realize(*model.parameters())
    with lm.no_grad(), lm.profile() as profile:
        model(x)
    owners = [record["kernels"][0]["module"][-1][0] for record in records(profile.to_html())]
    assert owners == ["0", "1"]


def test_a_launcher_that_is_kept_keeps_its_lines():
    x = ones(4)
    (x * 7).realize()
    snapshot, line = take_snapshot([(x * 7).node]), here()
    launcher = plan_cache.own_launcher(snapshot, x.device)
    with lm.profile():
        (x * 7).realize()
    assert lines(launcher.plan) == {line}


def test_the_pages_peak_is_that_of_the_counters(device):
    x, bystander = ones(70, 70), ones(300, 300)
    y = F.softmax(x @ x, -1) @ x
    gc.collect()  # or what earlier tests left could be freed in between
    planned = lm.schedule(y)
    lm.reset_peak_bytes()
    with lm.profile() as profile:
        y.realize()
    (record,) = records(profile.to_html())
    assert record["memory"]["peak"] == profile.peak_bytes == lm.stats().peak_bytes
    assert record["memory"]["others"] >= bystander.nbytes
    assert records(planned.to_html())[0]["memory"]["peak"] == pytest.approx(
        profile.peak_bytes, rel=0.01
    )


def test_a_profiled_index_fault_belongs_to_its_result_alone(device):
    x = ones(4)
    with lm.profile():
        bad, good = x[lm.asarray([7])].realize(), x[lm.asarray([3])].realize()
    assert good.tolist() == [1]
    with pytest.raises(IndexError):
        bad.tolist()


def test_captured_functions_that_share_a_plan_name_their_own_lines():
    x = ones(4)
    first, line = lm.capture(lambda x: x * 9), here()
    second = lm.capture(lambda x: x * 9)
    for function in (first, second) * 4:
        function(x).realize()
    with lm.profile() as profile:
        second(x).realize()
        first(x).realize()
    assert [lines(run.plan) for run in profile.runs] == [{line + 1}, {line}]
