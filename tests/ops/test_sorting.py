import numpy as np
import pytest

import lazyml as lm
from lazyml.schedule.scheduler import make_plan
from lazyml.schedule.snapshot import take_snapshot
from tests.support.devices import require


def stable_order(a, axis=-1, descending=False):
    if not descending:
        return np.argsort(a, axis, kind="stable")
    backwards = np.argsort(np.flip(a, axis), axis, kind="stable")
    return a.shape[axis] - 1 - np.flip(backwards, axis)


@pytest.mark.parametrize("shape", [(1,), (2,), (0, 3), (3, 0), (700, 3), (3, 2049), (70_001,)])
def test_argsort_is_stable_at_any_length(device, rng, shape):
    a = rng.integers(-50, 50, shape).astype(np.float32)
    np.testing.assert_array_equal(lm.argsort(a).numpy(), stable_order(a))


def test_a_sort_fits_a_device_with_low_limits(rng):
    a = rng.normal(size=(3, 5003)).astype(np.float32)
    x = lm.asarray(a, device=require("limited"))
    np.testing.assert_array_equal(lm.sort(x).numpy(), np.sort(a))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint32", "int64", "float16", "float64"])
def test_every_kind_of_dtype_sorts_both_ways(device, rng, dtype):
    if dtype == "float64" and lm.float64 not in device.capabilities.dtypes:
        pytest.skip("the device has no float64")
    bits = rng.integers(0, 256, (40, 3 * np.dtype(dtype).itemsize), np.uint8)
    a = np.tile(bits > 128 if dtype == "bool" else bits.view(dtype), (2, 1))
    x = lm.asarray(a, dtype)
    up, down = lm.argsort(x, 0), lm.argsort(x, 0, descending=True)
    lm.realize(up, down)
    np.testing.assert_array_equal(up.numpy(), stable_order(a, 0))
    np.testing.assert_array_equal(down.numpy(), stable_order(a, 0, descending=True))


def test_nan_sorts_last_and_zeros_keep_their_order_and_sign(device):
    a = np.array([np.nan, 0.0, -np.inf, -0.0, 1e-42, -np.nan, np.inf, 0.0, -1e-42], np.float32)
    np.testing.assert_array_equal(lm.argsort(a).numpy(), stable_order(a))
    assert lm.sort(a).numpy().tobytes() == a[stable_order(a)].tobytes()


@pytest.mark.parametrize(("k", "largest"), [(0, True), (50, True), (200, False), (3000, True)])
def test_topk_gives_the_best_first_and_the_earlier_of_equals(device, rng, k, largest):
    a = rng.integers(0, 2000, (2, 50_257)).astype(np.float32)
    values, indices = lm.topk(a, k, largest=largest)
    lm.realize(values, indices)
    expected = stable_order(a, descending=largest)[:, :k]
    np.testing.assert_array_equal(indices.numpy(), expected)
    np.testing.assert_array_equal(values.numpy(), np.take_along_axis(a, expected, -1))


def test_topk_refuses_more_than_there_are():
    with pytest.raises(ValueError, match=r"4 elements.*\(3,\)"):
        lm.topk(lm.zeros(3), 4)


def test_later_radix_passes_of_all_lengths_share_a_kernel(vulkan):
    sources = set()
    for length in (100_000, 300_001):
        x = lm.zeros(length).realize()
        plan = make_plan(take_snapshot([lm.argsort(x).node]), vulkan.capabilities)
        sources |= {vulkan.source(s.kernel) for s in plan.steps if s.kernel.name == "radix_sort"}
    assert len(sources) == 1


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8", "int32", "bool"])
def test_sorted_values_keep_their_bits(device, rng, dtype):
    bits = rng.integers(0, 2 if dtype == "bool" else 256, 300 * np.dtype(dtype).itemsize, np.uint8)
    x = bits.view(dtype)
    if x.dtype.kind == "f":
        x[:6] = 0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf
    if dtype == "float16":  # registers hold it as float32, which need not keep a NaN's payload
        x[np.isnan(x)] = 1
    for descending in (False, True):
        order = lm.argsort(x, descending=descending).numpy()
        assert lm.sort(x, descending=descending).numpy().tobytes() == x[order].tobytes()


@pytest.mark.parametrize("span", [200, 60_000, 2**31, 2**40])
def test_many_integers_in_a_range_have_numpys_distinct_values(rng, span):
    x = rng.integers(0, span, 1 << 18) - 2**62
    np.testing.assert_array_equal(lm.unique(x).numpy(), np.unique(x))
    for pair in zip(lm.unique(x, True, True, True), np.unique(x, True, True, True), strict=True):
        np.testing.assert_array_equal(pair[0].numpy(), pair[1])


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64"])
@pytest.mark.parametrize("span", [1, 256, 257, 300_000, 300_001])
def test_integers_that_lie_close_keep_both_ends_of_their_range(device, rng, dtype, span):
    offsets = rng.integers(0, span, 300_000).astype(dtype)
    offsets[[7, -1]] = span - 1, 0
    for x in (np.iinfo(dtype).min + offsets, np.iinfo(dtype).max - offsets):
        np.testing.assert_array_equal(lm.unique(x).numpy(), np.unique(x), strict=True)


def test_a_permutation_holds_each_element_once_and_follows_the_seed(device):
    lm.random.seed(3)
    first, second = lm.random.permutation(500).numpy(), lm.random.permutation(500).numpy()
    np.testing.assert_array_equal(np.sort(first), np.arange(500))
    assert (first != second).mean() > 0.9
    lm.random.seed(3)
    with lm.default_device("numpy"):
        np.testing.assert_array_equal(lm.random.permutation(500).numpy(), first)


def test_shuffle_moves_whole_rows_in_place():
    a = np.arange(60).reshape(20, 3)
    x = lm.asarray(a)
    lm.random.shuffle(x)
    assert (x.numpy() != a).any()
    np.testing.assert_array_equal(np.sort(x.numpy(), axis=0), a)
    np.testing.assert_array_equal(np.diff(x.numpy()), 1)


def test_choice_follows_its_probabilities(device):
    lm.random.seed(0)
    p = [0.0, 0.1, 0.0, 0.6, 0.3, 0.0]
    counts = np.bincount(lm.random.choice(6, 20_000, p=p).numpy(), minlength=6)
    np.testing.assert_allclose(counts / 20_000, p, atol=0.015)
    assert not counts[[0, 2, 5]].any()
    assert sorted(lm.random.choice(6, 3, replace=False, p=p).tolist()) == [1, 3, 4]


def test_choice_refuses_what_numpy_refuses():
    for options in ({"p": [0.5, 0.6]}, {"p": [1.0]}, {"p": [-1, 2]}, {"size": 3, "replace": False}):
        with pytest.raises(ValueError):
            lm.random.choice(2, **options)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_numbers_are_ordered_as_in_numpy(rng, dtype):
    parts = rng.choice([-1, 0, 2, np.nan], (2, 60))
    z = np.empty(60, dtype)
    z.real, z.imag = parts
    order = np.argsort(z, kind="stable")
    np.testing.assert_array_equal(lm.argsort(z).numpy(), order)
    for side in ("left", "right"):
        found = lm.searchsorted(z[order], z, side)
        np.testing.assert_array_equal(found.numpy(), np.searchsorted(z[order], z, side))
    np.testing.assert_array_equal(lm.isin(z, z[:9]).numpy(), np.isin(z, z[:9]))
    for equal_nan in (True, False):
        found = lm.unique(z, return_counts=True, equal_nan=equal_nan)
        wanted = np.unique(z, return_counts=True, equal_nan=equal_nan)
        np.testing.assert_array_equal(found[0].numpy(), wanted[0])
        np.testing.assert_array_equal(found[1].numpy(), wanted[1])


def test_bincount_refuses_a_value_that_32_bits_would_put_in_another_bin():
    with pytest.raises(OverflowError, match="bins"):
        lm.bincount([2**32 + 1])


@pytest.mark.parametrize("function", [lm.sort, lm.argsort, lm.nonzero, lambda x: x[x]])
def test_more_positions_than_32_bits_hold_are_refused(function):
    with pytest.raises(lm.DeviceLimitError, match="2,147,483,647"):
        function(lm.zeros(2**31, lm.bool))
