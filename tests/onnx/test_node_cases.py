"""ONNX's own node cases: each passes or is refused, and none gives a wrong value."""

import dataclasses
import re

import numpy as np
import pytest

import lazyml as lm
from tests.support.devices import require
from tests.support.onnx_cases import load_cases, outcome
from tests.support.processes import ROOT

#: Of the 2,228 cases of onnx 1.24.0. docs/onnx.md has the same figure.
PASSING = 1979
PARTS = 4


def wrong(outcomes):
    fine = ("passed", "random", "unsupported")
    return {name: how for name, how in outcomes.items() if how not in fine}


@pytest.mark.slow
def test_the_count_holds_on_numpy():
    outcomes = {case.name: outcome(case, calls=2) for case in load_cases()}
    assert wrong(outcomes) == {}
    assert list(outcomes.values()).count("passed") >= PASSING


def without_rounding_errors(case):
    """The inverse transforms expect NumPy's float32 errors of 2e-7, where the true value is 0."""
    if not case.name.startswith("test_dft_inverse"):
        return case
    (((x, *axis), _),) = case.data_sets
    exact = np.fft.ifft(x.astype(float) @ [1, 1j], axis=1)
    expected = np.stack([exact.real, exact.imag], -1).astype(np.float32)
    return dataclasses.replace(case, data_sets=[([x, *axis], [expected])])


@pytest.mark.slow
@pytest.mark.parametrize("part", range(PARTS))
def test_vulkan_passes_what_numpy_does(vulkan, part):
    cases = load_cases()[part::PARTS]
    judged = map(without_rounding_errors, cases) if vulkan.capabilities.is_gpu else cases
    outcomes = {case.name: outcome(case) for case in judged}
    with lm.default_device("numpy"):
        assert outcomes == {case.name: outcome(case) for case in cases}


@pytest.mark.slow
@pytest.mark.parametrize("part", range(PARTS))
def test_the_cpu_passes_what_numpy_does(part):
    with lm.default_device(require("cpu")) as cpu:
        test_vulkan_passes_what_numpy_does(cpu, part)


@pytest.mark.parametrize(
    ("heading", "domain"), [("Operators", ""), ("onnxruntime's operators", "com.microsoft")]
)
def test_the_manual_lists_the_operators(heading, domain):
    text = (ROOT / "docs" / "onnx.md").read_text()
    table = text.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    listed = re.findall(r"\b[A-Z]\w*", "".join(re.findall(r"^\|[^|]*\|(.*)\|$", table, re.M)[2:]))
    assert sorted(listed) == sorted(lm.onnx.supported_operators(domain))
