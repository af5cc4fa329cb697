"""The parts of `tools/vendors` that need none of Mesa's drivers."""

import dataclasses
import sys

import numpy as np
import pytest

import lazyml as lm
from lazyml.codegen.lowering import lower
from lazyml.codegen.templates.matmul import registers, subgroup_tiling
from tools.vendor_checks import main, results, validation
from tools.vendor_checks.chips import CHIPS
from tools.vendor_checks.mesa import Mesa, UnavailableError
from tools.vendor_checks.report import report
from tools.vendor_checks.results import GRADIENT, Result, Row
from tools.vendor_checks.reuse import Reuse, reuse
from tools.vendor_checks.unplugged import kernels_of
from tools.vendor_checks.workloads import WORKLOADS

FIT = Row("square", "matmul", "matmul", "64 by 64", registers=90, spills=0, seconds=0.5)


def row(**changes):
    return dataclasses.replace(FIT, **changes)


@pytest.fixture
def command(monkeypatch):
    """Runs the tool as if the drivers gave one row for each chip, and returns its exit status."""
    monkeypatch.setattr(Mesa, "fetch", lambda *_: None)

    def command(*arguments, **rows):
        def check(mesa, job):
            return Result(job.chip, rows=[rows.get(job.chip, FIT)])

        monkeypatch.setattr(main, "_check", check)
        monkeypatch.setattr(sys, "argv", ["vendors", *arguments])
        try:
            return main.main()
        except SystemExit as stop:
            return stop.code

    return command


@pytest.mark.parametrize(
    ("found", "status"),
    [
        (row(seconds=results.MAX_SECONDS), 0),
        (row(seconds=results.MAX_SECONDS + 0.1), 1),
        (row(spills=1), 1),
        (row(kind=GRADIENT, spills=results.MAX_GRADIENT_SPILLS), 0),
        (row(kind=GRADIENT, spills=results.MAX_GRADIENT_SPILLS + 1), 1),
        (row(is_default=False, spills=999, seconds=99.0), 0),
        (row(is_default=False, errors=["it is invalid"]), 1),
    ],
)
def test_one_kernel_past_a_bound_fails_the_run_and_names_its_chip(command, capsys, found, status):
    assert command("m1", "vega", "adreno", vega=found) == status
    assert capsys.readouterr().err == "Failed: vega\n" * status


def test_drivers_that_cannot_be_fetched_are_not_taken_for_a_failed_check(
    command, monkeypatch, capsys
):
    def fetch(*_):
        raise UnavailableError("there is no gcc")

    monkeypatch.setattr(Mesa, "fetch", fetch)
    assert command() == 2
    assert "there is no gcc" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="the drivers are for Linux")
def test_a_missing_program_is_named_before_anything_is_fetched(monkeypatch, tmp_path):
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setattr("shutil.which", lambda program: program != "xz")
    with pytest.raises(UnavailableError, match="needs xz, from the package xz-utils"):
        Mesa(tmp_path).fetch()


def test_names_match_as_patterns_once_each_and_in_their_own_order():
    assert main.matching(["m1", "rdna[34]", "*4"], ["rdna3", "rdna4", "vega", "m1"]) == [
        "rdna3",
        "rdna4",
        "m1",
    ]


@pytest.mark.parametrize("arguments", [["m1", "typo"], ["-w", "conv*", "typo"]])
def test_a_name_that_matches_nothing_is_refused(command, capsys, arguments):
    assert command(*arguments) == 2
    assert "nothing is named typo" in capsys.readouterr().err


def test_the_list_has_every_name(command, capsys):
    assert command("--list") == 0
    assert {*CHIPS, *WORKLOADS} <= set(capsys.readouterr().out.split())


def test_a_short_report_lists_each_kernel_and_an_error_of_the_chip_fails_it():
    found = Result("m1", "Apple", [row(threads=64, reuse=Reuse(32.0, None))], ["it\ncrashed"])
    title, _, kernel, *rest = report(found, everything=False).splitlines()
    assert title == "== m1: Apple"
    assert kernel.split() == "square matmul 64 - 90 0 0.5 32.0 - 64 by 64".split()
    assert rest == ["! it", "! crashed", "m1 FAILS: 0 of 1 kernels at fault"]


def test_a_long_report_lists_only_faults_and_sums_up_the_default_variants():
    rows = [row(reuse=Reuse(float(n), 2.0)) for n in range(8, 58)]
    rows += [row(workload="spilling", spills=7), row(is_default=False, registers=256)]
    text = report(Result("m1", rows=rows), everything=False)
    *_, summary, verdict = text.splitlines()
    assert "! spilling" in text and "square" not in text
    assert summary.split() == "matmul 51 90 7 0.5 8.0 to 57.0 2.0".split()
    assert verdict == "m1 FAILS: 1 of 52 kernels at fault"
    assert report(Result("m1", rows=rows), everything=True).count("square") == 51


def test_each_message_of_the_validation_layer_is_reported_once(monkeypatch, tmp_path):
    path = tmp_path / "log"
    for name, value in validation.environment(tmp_path, path).items():
        monkeypatch.setenv(name, value)
    log, found = validation.Log(), []
    for text in ("", "first\n", "first\n", "first\nsecond\n"):
        path.write_text(text)
        found.append(log.news())
    assert found == [[], ["first"], [], ["second"]]


def reuse_of(work, tiling=None):
    capabilities = CHIPS["rdna3"].capabilities
    (kernel,) = kernels_of(work, capabilities)
    program = lower(kernel, capabilities, chooser=lambda default, others: tiling or default)
    return reuse(program, capabilities.subgroup_size)


@pytest.mark.parametrize(
    ("dtype", "tiling", "tile", "share"),
    [
        (np.float32, registers.Tiling(64, 64, 16, 4, 4), (64, 64), (4, 4)),
        (np.float32, registers.Tiling(128, 64, 16, 8, 4), (128, 64), (8, 4)),
        (np.float16, subgroup_tiling.Tiling(64, 128, 32, 2, 2), (64, 128), (32, 64)),
    ],
)
def test_the_reuse_of_a_product_is_its_tiles_area_over_their_sides(dtype, tiling, tile, share):
    def work():
        return [lm.asarray(np.zeros((2048, 256), dtype)) @ lm.asarray(np.zeros((256, 2048), dtype))]

    assert reuse_of(work, tiling) == pytest.approx([m * n / (m + n) for m, n in (tile, share)])


def test_a_kernel_without_running_sums_has_no_reuse():
    assert reuse_of(lambda: [lm.asarray(np.zeros(1000, np.float32)) * 2 + 1]) is None


def test_every_workload_plans():
    capabilities = CHIPS["lunar-lake"].capabilities  # which has every dtype
    assert [name for name, x in WORKLOADS.items() if not kernels_of(x.work, capabilities)] == []
