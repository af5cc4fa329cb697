"""A card with fewer registers than we thought, whose driver reports what each kernel spills."""

import dataclasses
import re

import numpy as np
import pytest

import lazyml as lm
from lazyml.runtime import registry
from lazyml.runtime.spills import TOLERATED
from lazyml.runtime.vulkan.statistics import interpret

LEFT = np.arange(256 * 16, dtype=np.float32).reshape(256, 16) % 7
RIGHT = LEFT[:128].T.copy()


@pytest.fixture
def card(vulkan, monkeypatch, tmp_path):
    """Opens a device whose spills follow from a thread's sums. It lists those that it compiles."""
    monkeypatch.setenv("LAZYML_CACHE_DIR", str(tmp_path))

    def card(spills, registers=None):
        device = registry.backend_module("vulkan").open_device(vulkan.info)
        device.capabilities = dataclasses.replace(
            device.capabilities, emulated=False, compute_units=1, registers=registers
        )
        compile, sums_of = device.compile, {}
        device.compiled, device.reports_spills = [], True

        def noting(source, needs):
            binary = compile(source, needs)
            sums_of[id(binary)] = sums_in(source)
            device.compiled.append(sums_in(source))
            return binary

        device.compile = noting
        device.spills = lambda dispatch: spills(sums_of[id(dispatch.binary)])
        return device

    return card


def sums_in(source):
    return int(re.search(r"float sums\w*\[(\d+)\]", source)[1])


def multiply(device):
    """Checks a product's values, and gives the sums that a thread of its kernel has."""
    with lm.default_device(device):
        # With a long epilogue, the default tile is the one with the most sums.
        product = lm.fmod(lm.asarray(LEFT) @ lm.asarray(RIGHT), 100.0)
        (kernel,) = lm.schedule(product).kernels
        np.testing.assert_array_equal(product.numpy(), LEFT @ RIGHT % 100)
        return sums_in(kernel.source)


def past(most):
    return lambda sums: 100 * max(0, sums - most)


@pytest.mark.parametrize("most", [64, 32])
def test_the_largest_variant_that_does_not_spill_is_used_and_remembered(card, most):
    first, later = card(past(most)), card(past(most))
    assert multiply(first) == most
    assert first.compiled[0] == 128
    assert multiply(later) == most
    assert later.compiled == [most]


def test_a_variant_that_the_budget_rules_out_is_never_compiled(card):
    device = card(past(64), registers=128)
    assert multiply(device) == 64
    assert device.compiled == [64]


def test_a_few_spills_are_left_alone(card):
    device = card(lambda sums: TOLERATED)
    assert multiply(device) == 128
    assert device.compiled == [128]


def test_where_no_smaller_variant_helps_the_search_is_not_repeated(card):
    first, later = card(lambda sums: 500), card(lambda sums: 500)
    assert multiply(first) == multiply(later) == 128
    assert len(first.compiled) > 1
    assert later.compiled == [128]


#: What Mesa 26.1 says of one product, with the subgroup size; then its spills and registers.
FIGURES = {
    "amd": ({"VGPRs": 256, "Spilled VGPRs": 312, "Scratch size": 19456}, 64, 312, 256),
    "intel": ({"Spills": 3159, "Scratch Memory Size": 0, "Max live registers": 923}, 16, 3159, 461),
    "apple": ({"GPRs": 255, "Scratch": 312, "Spills": 697}, 32, 697, 127),
    "adreno": ({"Registers used": 48, "Half-registers used": 0, "STP Count": 866}, 64, 866, 192),
    "nvidia": ({"Spills to memory": 0, "Number of GPRs": 200, "SLM size": 0}, 32, 0, 200),
    "an array in memory": ({"VGPRs": 40, "Spilled VGPRs": 0, "Scratch size": 8192}, 32, 64, 40),
    "an unknown driver": ({"Cycles": 9000}, 32, 0, None),
}


@pytest.mark.parametrize("name", FIGURES)
def test_each_driver_has_its_own_names_and_units(name):
    figures, subgroup_size, spills, registers = FIGURES[name]
    statistics = interpret(figures, subgroup_size)
    assert (statistics.spills, statistics.registers) == (spills, registers)
