"""Which kernels attention takes, and how much memory."""

import numpy as np
import pytest

import lazyml as lm
import lazyml.nn.functional as F
from tests.support.attention import TIERS, Case, assert_close, check, on_tier
from tests.support.devices import require, variant

attention = F.scaled_dot_product_attention


@pytest.fixture
def large_gpu():
    """For plans only: the driver may still have its loop cap."""
    with lm.default_device(variant("vulkan", max_loop_iterations=None, compute_units=132)):
        yield


def _stored(*shape, dtype=lm.float32):
    return lm.asarray(np.zeros(shape, dtype.dtype), requires_grad=True)


def _names(*tensors):
    return [kernel.name for kernel in lm.schedule(*tensors).kernels]


def _training_plan(length, **options):
    operands = [_stored(1, 2, length, 16) for _ in range(3)]
    attention(*operands, is_causal=True, **options).sum().backward()
    return lm.schedule(*(x.grad for x in operands))


def test_the_transposes_around_attention_cost_no_kernel(large_gpu):
    fused = _stored(2, 40, 3, 4, 16).detach()
    mixed = attention(*(fused[:, :, n].swapaxes(1, 2) for n in range(3)), is_causal=True)
    projected = mixed.swapaxes(1, 2).reshape(2, 40, 64) @ _stored(64, 64)
    assert _names(projected) == ["attention", "matmul"]
    assert len(lm.schedule(projected).kernels[0].step.writes) == 1  # no unread statistics


@pytest.mark.parametrize("keys, kernels", [(256, 1), (1024, 1), (32768, 2)])
def test_only_long_caches_are_split(large_gpu, keys, kernels):
    query, cache = (_stored(1, 12, n, 64, dtype=lm.float16).detach() for n in (1, keys))
    output = attention(query, cache, cache, is_causal=True, query_offset=128)
    assert len(_names(output)) == kernels


def test_decoding_costs_what_the_window_does_however_long_the_cache(large_gpu):
    def costs(keys, window=None):
        query, key, value = (_stored(1, 2, n, 64).detach() for n in (1, keys, keys))
        output = attention(query, key, value, is_causal=True, query_offset=128, window=window)
        return [(kernel.flops, kernel.bytes_moved) for kernel in lm.schedule(output).kernels]

    assert costs(32768, window=256) == costs(256)
    assert costs(32768, window=4096) == costs(4096)


@pytest.mark.parametrize(
    "options", [{}, {"window": 4096, "softcap": 50.0}, {"dropout_p": 0.1}], ids=str
)
def test_memory_grows_linearly_with_length(large_gpu, options):
    short, long = (sum(_training_plan(n, **options).plan.allocations) for n in (8192, 32768))
    assert long <= 4 * short
    assert long < 8 * 2 * 32768 * 16 * 4  # eight operands, where the scores would be 2,048


@pytest.mark.parametrize("window", [None, 1, 20, 100])
def test_flops_count_the_pairs_that_are_seen(large_gpu, window):
    plan = _training_plan(64, window=window)
    kernels = [k for k in plan.kernels if k.name.startswith("attention")]
    product = 2 * 2 * 16 * (np.tri(64) - np.tri(64, k=-(window or 64))).sum()
    assert sorted(kernel.flops for kernel in kernels) == [2 * product, 3 * product, 4 * product]


def test_reading_the_loss_first_does_not_repeat_the_forward_pass(vulkan):
    x = _stored(1, 1, 6, 4)
    loss = attention(x, x, x).sum()
    assert loss.item() == 0
    loss.backward()
    assert "attention" not in _names(x.grad)


@pytest.mark.parametrize("tier", TIERS)
def test_prompts_of_many_lengths_share_their_kernels(tier):
    with on_tier(tier, lm.float16):
        counts = []
        for length in (9, 10, 11, 13, 19, 32, 47, 64, 77):
            case = Case(length, 80, 8, causal=True, offset=3)
            check(case, lm.float16, gradients=False)
            counts.append(lm.stats().kernels_compiled)
    assert counts[-1] == counts[3]


@pytest.mark.slow
@pytest.mark.parametrize("tier", TIERS)
def test_gradients_are_right_with_sizes_as_arguments(tier):
    with on_tier(tier, lm.float16):
        for length in (9, 10, 11, 13, 64, 150):
            check(Case(length, length + 5, 8, key_heads=1, causal=True, dropout=0.2), lm.float16)


@pytest.mark.slow
def test_windows_are_right_with_sizes_as_arguments(vulkan):
    for n in (9, 10, 11, 13, 64, 150):
        options = {"causal": True, "offset": (5, -2), "window": n // 3, "softcap": 2.0}
        check(Case(n, n + 5, 8, batch=2, **options), lm.float32)


@pytest.mark.parametrize("queries", [1, 9])
def test_a_device_with_low_limits_runs_the_templates(queries):
    with lm.default_device(require("limited")):
        assert "attention" in check(Case(queries, 40, 40, heads=60, causal=True), lm.float32)


@pytest.mark.parametrize("queries, keys", [(1, 200_000), (5, 200_000), (200_000, 5)])
def test_long_walks_outlast_no_loop_cap(vulkan, queries, keys):
    check(Case(queries, keys, 4, heads=1), lm.float32)


@pytest.mark.slow
@pytest.mark.parametrize("tier", TIERS)
def test_32768_tokens_train_in_linear_memory_and_repeat_exactly(tier, rng):
    with on_tier(tier, lm.float16) as device:
        if device.capabilities.emulated:
            pytest.skip("too large for a software driver")
        arrays = rng.standard_normal((3, 1, 2, 32768, 64), np.float32).astype(np.float16)
        runs = []
        for _ in range(2):
            operands = [lm.asarray(x, requires_grad=True) for x in arrays]
            lm.reset_peak_bytes()
            before = lm.stats().bytes_in_use
            output = attention(*operands, is_causal=True)
            output.sum().backward()
            lm.realize(output, *(x.grad for x in operands))
            assert lm.stats().peak_bytes - before < 10 * arrays[0].nbytes
            runs.append([x.numpy() for x in (output, *(x.grad for x in operands))])
        query, key, value = arrays[:, 0, 1].astype(np.float64)
        weights = np.exp(key @ query[-1] / 8)
        assert_close(output[0, 1, -1] * 64, 64 * weights @ value / weights.sum())
    np.testing.assert_array_equal(*runs)
    # Each query's weights sum to 1, and so do its shares of the values' gradient.
    np.testing.assert_allclose(runs[0][3].sum(2, np.float64), 32768, rtol=1e-3)
