"""Work on sections of a product's rows, as its epilogue."""

import random

import numpy as np
import pytest

import lazyml as lm
from lazyml.ir.capabilities import Capabilities
from tests.support.comparing import assert_all_same, each_dtype, needs, whole_numbers

GPU = Capabilities(compute_units=64, subgroup_size=32)


def gates(count):
    def work(m, y):
        first, *others = m.split(y, count, -1)
        return [first + sum(m.maximum(first, other) * 2 for other in others), others[-1] - first]

    return work


#: For each: the product's columns, and a function of (module, product).
FUSED = {
    "two": (24, gates(2)),
    "three": (21, gates(3)),
    "four": (72, gates(4)),
    "wider": (20, lambda m, y: [m.concatenate([y, -y, y + 1], -1), y * 2]),
    "swapped": (32, lambda m, y: [m.concatenate(m.split(y, 2, -1)[::-1], -1)]),
    "padded": (16, lambda m, y: [m.pad(m.split(y, 2, -1)[1], [(0, 0), (8, 16)]), y]),
}
APART = {
    "five": (20, gates(5)),
    "uneven": (24, lambda m, y: [m.split(y, [1, 13], -1)[1] + y[:, :12]]),
    "run-time start": (24, lambda m, y: [y[:, :12] + y[:, 12:]]),
    "strided": (24, lambda m, y: [y[:, ::2] + y[:, :12]]),
    "rows": (24, lambda m, y: [sum(m.split(y[:-1], 2, -1))]),
    "heads": (24, lambda m, y: [sum(m.split(y.reshape(-1, 12), 2, -1))]),
}


def check(rng, columns, work, dtype, rows=19):
    x, weight = whole_numbers(rng, (rows, 6)), whole_numbers(rng, (columns, 6)) // 2
    found = work(lm, lm.asarray(x, dtype) @ lm.asarray(weight, dtype).T)
    pairs = zip(found, work(np, x @ weight.T), strict=True)
    assert_all_same({at: (a, b.astype(dtype.name)) for at, (a, b) in enumerate(pairs)})


@pytest.mark.parametrize("name", FUSED | APART)
def test_work_within_a_unit_is_an_epilogue(name):
    columns, work = (FUSED | APART)[name]
    results = work(lm, lm.ones((19, 6)).realize() @ lm.ones((columns, 6)).realize().T)
    assert (len(lm.schedule(*results, capabilities=GPU).kernels) == 1) == (name in FUSED)


@each_dtype([lm.float32, lm.float16, lm.float64])
@pytest.mark.parametrize("name", FUSED)
def test_each_unit_gets_its_own_sums(device, rng, name, dtype):
    needs(device, dtype)
    check(rng, *FUSED[name], dtype)


def random_work(seed, units):
    def work(m, y):
        draw, values = random.Random(seed), [y]
        for _ in range(6):
            x, other = draw.choice(values), draw.choice(values)
            part, last = (draw.choice(m.split(z, z.shape[-1] // units, -1)) for z in (x, other))
            choices = (
                part - last,
                m.concatenate([part, -other], -1),
                m.pad(part, [(0, 0), (units, 0)]),
                m.abs(x.reshape(-1)).reshape(x.shape),
            )
            values.append(draw.choice(choices))
        return values[-2:]

    return work


@pytest.mark.parametrize("seed", range(6))
def test_random_work_on_sections(vulkan, rng, seed):
    units, count = (9, 12, 16)[seed % 3], 1 + seed % 4
    check(rng, count * units, random_work(seed, units), lm.float32)
