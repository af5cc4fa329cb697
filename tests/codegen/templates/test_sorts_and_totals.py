"""Sorts, selections, scans, compactions and histograms that take several workgroups."""

import numpy as np
import pytest

import lazyml as lm
from lazyml.ir.capabilities import Capabilities
from tests.support.devices import BACKENDS, require


@pytest.fixture(params=dict.fromkeys([*BACKENDS, "limited"]))
def device(request):
    with lm.default_device(require(request.param)) as chosen:
        yield chosen


def kernel_names(*results):
    return [k.name for k in lm.schedule(*results, capabilities=Capabilities()).kernels]


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((9001,), "float32"),
        ((3, 1500), "float16"),
        pytest.param((2, 4000), "int64", marks=pytest.mark.slow),
        ((5000,), "int8"),
    ],
)
def test_long_rows_are_sorted_stably(device, rng, shape, dtype):
    x = (rng.normal(size=shape) * 30).round(1).astype(dtype)
    if dtype == "int64":
        x *= (1 << 40) + 1
    elif dtype != "int8":
        x[..., rng.integers(0, 1500, 40)] = np.repeat([np.nan, np.inf, -np.inf, -0.0], 10)
    np.testing.assert_array_equal(lm.argsort(x).numpy(), np.argsort(x, kind="stable"))


@pytest.mark.parametrize(
    ("shape", "count"),
    [
        ((3, 20_011), 50),
        ((1, 5000), 1),
        pytest.param((2, 3000), 256, marks=pytest.mark.slow),
        pytest.param((80_001,), 300, marks=pytest.mark.slow),
    ],
)
def test_the_first_few_are_those_of_a_stable_sort(device, rng, shape, count):
    x = rng.integers(0, shape[-1] // 7, shape).astype(np.float32)
    x[..., -1] = x.max()  # beside the padding
    wanted = np.argsort(-x, kind="stable")[..., :count]
    np.testing.assert_array_equal(lm.topk(x, count).indices.numpy(), wanted)


def test_many_short_rows_are_narrowed_down_too(rng):
    x = rng.integers(0, 300, (1100, 1000)).astype(np.float32)
    wanted = np.argsort(-x, kind="stable")[:, :5]
    np.testing.assert_array_equal(lm.topk(x, 5).indices.numpy(), wanted)


def test_selection_among_keys_that_equal_the_padding(device):
    x = np.full(2049, 2**32 - 1, np.uint32)
    assert lm.topk(x, 3, largest=False).indices.tolist() == [0, 1, 2]


def test_the_first_few_of_a_long_row_take_no_full_sort():
    names = kernel_names(lm.topk(lm.zeros((64, 128_256)).realize(), 50).values)
    assert len(names) <= 8 and not any("radix" in name for name in names)


@pytest.mark.parametrize("shape", [(5, 17), (3, 1000), (2, 4099), (50_000,), (2, 20_001)])
def test_running_sums_of_integers_are_exact(device, rng, shape):
    x = rng.integers(-(2**40), 2**40, shape)
    np.testing.assert_array_equal(lm.cumsum(x, -1).numpy(), np.cumsum(x, -1))


@pytest.mark.parametrize("dtype", ["float32", "bool", "uint8"])
def test_running_maxima_cross_blocks(device, rng, dtype):
    x = (rng.random(20_000) * np.linspace(0, 1.2 if dtype == "bool" else 200, 20_000)).astype("f")
    x = x > 1 if dtype == "bool" else x.astype(dtype)
    if dtype == "float32":
        x[19_000] = np.nan
    found = lm.ops.reduction.scan(lm.asarray(x), "maximum", 0)
    np.testing.assert_array_equal(found.numpy(), np.maximum.accumulate(x))


def test_a_long_running_sum_takes_three_kernels():
    assert len(kernel_names(lm.cumsum(lm.zeros((1 << 24) + 1).realize()))) == 3


@pytest.mark.parametrize(
    ("shape", "share"), [((10_003,), 0.5), ((96, 128), 0.01), ((8192,), 1), ((8192,), 0), ((3,), 1)]
)
def test_a_mask_picks_in_order(device, rng, shape, share):
    x = rng.random(shape, np.float32)
    tensor = lm.asarray(x)
    np.testing.assert_array_equal(tensor[tensor < share].numpy(), x[x < share])


@pytest.mark.parametrize(("count", "bins"), [(20_001, 1), (40_000, 200)])
def test_many_values_are_counted_in_few_bins(device, rng, count, bins):
    x = rng.integers(0, bins, count)
    counts = lm.bincount(x)
    assert any("tally" in name for name in kernel_names(counts))
    np.testing.assert_array_equal(counts.numpy(), np.bincount(x))


def relaxed_in_place(xp, u):
    u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    return u


def relaxed_by_rolls(xp, u):
    return 0.25 * (xp.roll(u, 1, 0) + xp.roll(u, -1, 0) + xp.roll(u, 1, 1) + xp.roll(u, -1, 1))


def relaxed_by_padding(xp, u):
    u = xp.pad(u, 1)
    return 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])


@pytest.mark.parametrize("step", [relaxed_in_place, relaxed_by_rolls, relaxed_by_padding])
def test_each_step_of_a_stencil_is_one_kernel(device, rng, step):
    wanted = rng.random((259, 257), np.float32)
    found = lm.asarray(wanted)
    for _ in range(4):
        found, wanted = step(lm, found), step(np, wanted)
    assert len(kernel_names(found)) == 4
    np.testing.assert_allclose(found.numpy(), wanted, rtol=1e-6)
