"""Matrix-vector kernels, with the norms, siblings and updates that are folded into them."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import lazyml as lm
import lazyml.nn.functional as F
from lazyml.ops.indexing import narrow
from tests.support.devices import BACKENDS, require, variant


@pytest.fixture(params=[*(name for name in BACKENDS if name != "numpy"), "limited"])
def compiled(request):
    with lm.default_device(require(request.param)) as chosen:
        yield chosen


def normal(rng, *shapes):
    return [rng.standard_normal(shape).astype(np.float32) for shape in shapes]


def kernels(*tensors):
    return len(lm.schedule(*tensors).kernels)


def folds(device):
    """A CPU gains nothing from sharing launches, and low limits leave no room for it."""
    return device.capabilities.is_gpu and device.capabilities.max_bindings > 8


def layer_norm(x, *affine):
    tensors = map(torch.as_tensor, affine)
    return torch.nn.functional.layer_norm(torch.as_tensor(x), x.shape[-1:], *tensors).numpy()


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("count", "depth", "lines"), [(1, 96, 100), (3, 37, 41), (2, 1100, 12), (8, 4, 200), (1, 1, 9)]
)
def test_products_of_every_layout_match_numpy(compiled, rng, count, depth, lines, transposed):
    x, w, bias = normal(rng, (2, count, depth), (2, depth, lines), (lines,))
    weight = lm.asarray(w.swapaxes(1, 2)).mT if transposed else lm.asarray(w)
    assert_allclose((lm.asarray(x) @ weight + bias).numpy(), x @ w + bias, atol=2e-4)
    assert_allclose((weight.mT @ lm.asarray(x).mT).numpy(), (x @ w).swapaxes(1, 2), atol=2e-4)


@pytest.mark.parametrize(("depth", "lines"), [(96, 70), (1056, 35)])
def test_the_tilings_of_a_real_gpu_match_numpy(rng, depth, lines):
    x, w = (a.astype(np.float16) for a in normal(rng, (1, depth), (lines, depth)))
    with lm.default_device(variant("vulkan", emulated=False, compute_units=1)):
        y = F.linear(F.layer_norm(lm.asarray(x), depth), lm.asarray(w))
        assert kernels(y) == 1
    expected = layer_norm(x.astype(np.float32)).astype(np.float16) @ w.T.astype(np.float32)
    assert_allclose(y.numpy(), expected, rtol=1e-3, atol=1e-2)


def test_an_infinity_at_the_end_of_a_line_is_counted_once(compiled):
    w = np.ones((20, 44), np.float32)
    w[:, -1] = np.inf
    assert_array_equal(F.linear(lm.ones(44), lm.asarray(w)).numpy(), np.inf)


@pytest.mark.parametrize(("count", "transposed"), [(1, True), (3, True), (2, False)])
def test_a_norm_is_folded_into_the_product(compiled, rng, count, transposed):
    x, gain, shift, w = normal(rng, (count, 1, 72), (72,), (72,), (72, 50))
    weight = lm.asarray(w.T).T if transposed else lm.asarray(w)
    y = F.layer_norm(lm.asarray(x), 72, lm.asarray(gain), lm.asarray(shift)) @ weight
    assert kernels(y) == 1 or not folds(compiled)
    assert_allclose(y.numpy(), layer_norm(x, gain, shift) @ w, atol=1e-4)


def test_a_norm_that_others_need_is_still_stored(compiled, rng):
    x, w = normal(rng, (2, 40), (40, 40))
    expected = layer_norm(x)
    normed = F.layer_norm(lm.asarray(x), 40)
    product, residual, gram = normed @ w, normed + normed @ (2 * w), normed @ normed.T
    lm.realize(normed, product, residual, gram)
    assert_allclose(normed.numpy(), expected, atol=1e-5)
    assert_allclose(product.numpy(), expected @ w, atol=1e-4)
    assert_allclose(residual.numpy(), expected + expected @ (2 * w), atol=1e-4)
    assert_allclose(gram.numpy(), expected @ expected.T, atol=1e-4)


def test_reductions_over_other_axes_are_not_taken_for_a_norm(compiled, rng):
    x, w = normal(rng, (4, 4), (30, 4))
    columns, rows = (lm.asarray(x) - lm.asarray(x).max(axis, keepdims=True) for axis in (0, 1))
    assert_allclose((columns @ w.T).numpy(), (x - x.max(0)) @ w.T, atol=1e-5)
    assert_allclose((lm.asarray(w) @ rows).numpy(), w @ (x - x.max(1)[:, None]), atol=1e-5)


def test_a_gated_layer_with_its_norm_is_one_kernel(vulkan, rng):
    x, gate, up = normal(rng, (2, 64), (48, 64), (48, 64))
    normed = F.rms_norm(lm.asarray(x), 64, eps=0.0)
    y = F.relu(F.linear(normed, lm.asarray(gate))) * F.linear(normed, lm.asarray(up))
    del normed
    assert kernels(y) == 1
    x /= np.sqrt((x * x).mean(1, keepdims=True))
    assert_allclose(y.numpy(), np.maximum(x @ gate.T, 0) * (x @ up.T), atol=1e-3)


@pytest.mark.parametrize(("count", "first_transposed"), [(1, True), (3, True), (2, False)])
def test_siblings_of_any_size_layout_and_format_share_a_launch(
    compiled, rng, count, first_transposed
):
    x, query, key, value, bias = normal(rng, (count, 64), (41, 64), (64, 12), (20, 64), (12,))
    weights = [
        lm.asarray(query).T if first_transposed else lm.asarray(query.T.copy()),
        lm.asarray(key),
        lm.asarray(value).quantize("Q8_0").T,
    ]
    normed, cache = F.layer_norm(lm.asarray(x), 64), lm.zeros((5, 20)).realize()
    found = [normed @ weights[0], F.relu(normed @ weights[1] + bias)]
    narrow(cache, 0, lm.asarray(1), count)[...] = normed @ weights[2]
    del normed
    assert kernels(*found, cache) == 1 or not folds(compiled)
    lm.realize(*found, cache)
    x = layer_norm(x)
    assert_allclose(found[0].numpy(), x @ query.T, atol=1e-4)
    assert_allclose(found[1].numpy(), np.maximum(x @ key + bias, 0), atol=1e-4)
    written = np.pad(x @ weights[2].numpy(), ((1, 4 - count), (0, 0)))
    assert_allclose(cache.numpy(), written, atol=1e-4)


def test_siblings_that_are_large_together_all_read_one_stored_norm(rng):
    """If the small ones repeated the norm, the large one would be a launch of its own."""
    x, *weights = normal(rng, (1, 256), (480, 256), (40, 256), (40, 256))
    with lm.default_device(variant("vulkan", emulated=False, compute_units=1)):
        normed = F.layer_norm(lm.asarray(x), 256)
        found = [F.linear(normed, lm.asarray(weight)) for weight in weights]
        del normed
        assert kernels(*found) == 2
        with lm.profile():  # it copies kernels, to name their lines
            lm.realize(*found)
    for result, weight in zip(found, weights, strict=True):
        assert_allclose(result.numpy(), layer_norm(x) @ weight.T, atol=1e-4)


def test_many_siblings_in_a_batch_with_sizes_as_arguments(compiled, rng):
    for lines in range(9, 14):
        x, *weights = normal(rng, (2, 1, 24), *((2, 24, lines + 7 * n) for n in range(4)))
        vectors = lm.asarray(x)
        found = [vectors @ lm.asarray(weight) for weight in weights]
        assert kernels(*found) == (2 if compiled.capabilities.is_gpu else 4)
        lm.realize(*found)
        for result, weight in zip(found, weights, strict=True):
            assert_allclose(result.numpy(), x @ weight, atol=1e-4)


@pytest.mark.parametrize(
    "arrange",
    [
        lambda xp, y: xp.split(y, [8], 1)[1].reshape(2, 4, 4),
        lambda xp, y: xp.flip(xp.stack(xp.split(y, 3, 1)[::2]), 2).reshape(4, 2, 4).swapaxes(0, 1),
        lambda xp, y: xp.concatenate(xp.split(y, 3, 1)[:0:-1], axis=1).reshape(2, 4, 4),
    ],
)
def test_results_are_written_straight_into_a_cache(compiled, rng, arrange):
    x, w, expected = normal(rng, (2, 32), (24, 32), (2, 9, 4))
    cache, y = lm.asarray(expected), F.linear(lm.asarray(x), lm.asarray(w)) * 2
    narrow(cache, 1, lm.asarray(3), 4)[...] = arrange(lm, y)
    assert kernels(cache, y) <= (1 if folds(compiled) else 2)
    lm.realize(cache, y)
    expected[:, 3:7] = arrange(np, x @ w.T * 2)
    assert_allclose(cache.numpy(), expected, atol=1e-4)
    assert_allclose(y.numpy(), x @ w.T * 2, atol=1e-4)


def test_a_product_that_reads_the_tensor_that_it_updates_sees_the_old_values(compiled, rng):
    (expected,) = normal(rng, (40, 40))
    state = lm.asarray(expected)
    for row in range(3):
        state[row] = state @ state[row + 1] / 8
        expected[row] = expected @ expected[row + 1] / 8
    assert_allclose(state.numpy(), expected, atol=1e-4)


def test_a_cache_position_out_of_range_is_reported(compiled):
    cache = lm.zeros((4, 20)).realize()
    narrow(cache, 0, lm.asarray(4), 1)[...] = lm.ones((1, 8)).realize() @ lm.ones((8, 20)).realize()
    with pytest.raises(IndexError):
        cache.numpy()
