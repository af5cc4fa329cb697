"""ONNX's own node cases: each passes or is refused, and none gives a wrong value."""

import re

import pytest

import lazyml as lm
from tests.support.devices import require
from tests.support.onnx_cases import load_cases, outcome
from tests.support.processes import ROOT

#: Of the 2,228 cases of onnx 1.24.0. docs/onnx.md has the same figure.
PASSING = 1940
PARTS = 4


def wrong(outcomes):
    fine = ("passed", "random", "unsupported")
    return {name: how for name, how in outcomes.items() if how not in fine}


def test_the_count_holds_on_numpy():
    outcomes = {case.name: outcome(case, calls=2) for case in load_cases()}
    assert wrong(outcomes) == {}
    assert list(outcomes.values()).count("passed") >= PASSING


@pytest.mark.slow
@pytest.mark.parametrize("part", range(PARTS))
def test_vulkan_passes_what_numpy_does(vulkan, part):
    cases = load_cases()[part::PARTS]
    outcomes = {case.name: outcome(case) for case in cases}
    with lm.default_device("numpy"):
        assert outcomes == {case.name: outcome(case) for case in cases}


@pytest.mark.slow
@pytest.mark.parametrize("part", range(PARTS))
def test_the_cpu_passes_what_numpy_does(part):
    with lm.default_device(require("cpu")) as cpu:
        test_vulkan_passes_what_numpy_does(cpu, part)


def test_the_manual_lists_the_operators():
    table = (
        (ROOT / "docs" / "onnx.md").read_text().partition("## Operators")[2].partition("\n## ")[0]
    )
    listed = re.findall(r"\b[A-Z]\w*", "".join(re.findall(r"^\|[^|]*\|(.*)\|$", table, re.M)[2:]))
    assert sorted(listed) == sorted(lm.onnx.supported_operators())
