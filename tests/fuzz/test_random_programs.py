"""Seeded random programs against NumPy and PyTorch. `tools/fuzz` runs more of the same."""

import pytest

from lazyml.runtime.numpy.functions import IMPLEMENTATIONS
from tests.support import fuzz
from tests.support.fuzz.running import InvalidProgramError


def check_seeds(seeds, backend, setup, flavour="values", length=12):
    for seed in seeds:
        source = fuzz.generate(seed, flavour, length).source()
        try:
            fuzz.check(source, backend, setup)
        except Exception as error:
            raise AssertionError(f"seed {seed} fails:\n{source}") from error


@pytest.mark.parametrize("setup", ["plain", "limited"])
def test_the_scheduler_keeps_the_values_of_long_programs(setup):
    check_seeds(range(120), "numpy", setup, length=40)


@pytest.mark.parametrize("setup", fuzz.SETUPS)
def test_a_device_gives_the_values_of_numpy(device, setup):
    first = 1000 * (1 + fuzz.SETUPS.index(setup))
    check_seeds(range(first, first + 12), str(device), setup)


def test_gradients_are_those_of_pytorch(device):
    check_seeds(range(80 if device == "numpy:0" else 6), str(device), "plain", "gradients")


def test_a_gradient_that_float32_cannot_reach_is_not_compared():
    # Every element ties for the minimum, and their rounded shares of its gradient should cancel.
    source = """
        shift = leaf(data(1, (1, 1), 'float32'))
        x = shift + data(2, (3, 8200), 'float32') * 0
        y = x - xp.min(x, axis=(0, 1), keepdims=True)
        compare(gradients(xp.sum(xp.sin(y + 1) * data(3, (3, 8200), 'float32', 1, 2000)), shift))
    """
    with pytest.raises(InvalidProgramError, match="InexactError"):
        fuzz.check(source, "numpy")


def test_a_gradient_that_is_slightly_wrong_is_found(replace_on_numpy):
    source = """
        x = leaf(data(1, (3, 8200), 'float32'))
        compare(gradients(xp.sum(xp.sin(x)), x))
    """
    fuzz.check(source, "numpy")
    right = IMPLEMENTATIONS["cos"]
    replace_on_numpy("cos", lambda x: right(x) * 1.0002)
    with pytest.raises(AssertionError, match="gradient 0"):
        fuzz.check(source, "numpy")


def test_a_fault_is_found_and_shrunk_to_a_few_lines(replace_on_numpy):
    right = IMPLEMENTATIONS["subtract"]
    replace_on_numpy("subtract", lambda a, b: right(b, a))

    def fails(source):
        return isinstance(fuzz.difference(source, "numpy"), AssertionError)

    programs = (fuzz.generate(seed, length=30) for seed in range(200))
    program = next(p for p in programs if len(p.statements) > 20 and fails(p.source()))
    small = fuzz.shrink(program, fails)
    assert fails(small.source())
    assert len(small.statements) <= 4
