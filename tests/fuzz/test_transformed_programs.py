"""Random programs give the same under `vmap` and `checkpoint` as in a plain loop."""

import numpy as np
import pytest

import lazyml as lm
from tests.support.devices import require
from tests.support.fuzz.generator import generate
from tests.support.fuzz.reference import HOST_NAMES, host_data
from tests.support.transforms import assert_close, looped


def as_function(program):
    inputs = [s for s in program.statements if s.is_input]
    defined = {s.name for s in program.statements}
    lines = [f"{s.name} = xp.copy({s.name})" for s in inputs]  # the program may write to it
    lines += [s.text for s in program.statements if not s.is_input]
    lines.append(f"return [{', '.join(name for name in program.results if name in defined)}]")
    names = {
        **HOST_NAMES,
        "xp": lm,
        "data": lambda *arguments: lm.asarray(host_data(*arguments)),
        "own": lambda x: x,
        "read": lambda x: None,
        "realize": lm.realize,
    }
    exec("\n    ".join([f"def run({', '.join(s.name for s in inputs)}):", *lines]), names)
    return names["run"], inputs


def outcome(function, arrays):
    args = [lm.asarray(x, requires_grad=x.dtype == np.float32) for x in arrays]
    results = function(*args)
    loss = sum(lm.sin(x).sum() for x in results if x.dtype is lm.float32)
    if getattr(loss, "requires_grad", False):
        loss.backward()
    return results, [lm.zeros_like(x) if x.grad is None else x.grad for x in args]


def check(seed, device):
    function, inputs = as_function(generate(seed, "gradients"))
    rng = np.random.default_rng(seed)
    in_axes = [
        0 if at == seed % len(inputs) else rng.choice([0, None]) for at in range(len(inputs))
    ]
    arrays = [
        np.stack([host_data(seed + n, s.shape, s.dtype) for n in range(3)])[
            0 if axis is None else ...
        ]
        for s, axis in zip(inputs, in_axes, strict=True)
    ]
    with lm.default_device("numpy"):
        expected = outcome(looped(function, in_axes), arrays)
    mapped = lm.vmap(function, in_axes)
    versions = [
        mapped,
        lambda *args: lm.checkpoint(mapped, *args),
        lm.vmap(lambda *args: lm.checkpoint(function, *args), in_axes),
    ]
    with lm.default_device(device):
        assert_close(outcome(versions[seed % 3], arrays), expected, 1e-3)


@pytest.mark.parametrize("seed", range(15))
def test_programs(seed):
    check(seed, require("numpy"))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30, 33))
def test_programs_on_a_device(device, seed):
    check(seed, device)
