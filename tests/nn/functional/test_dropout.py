"""Dropout's masks, by themselves and inside attention."""

import numpy as np
import pytest
from scipy import stats

import lazyml as lm
import lazyml.nn.functional as F
from lazyml.random import masks
from tests.support.attention import Case, check

LARGE = (4, 128, 512)


def _attention_mask(scores, p=0.3):
    """With equal scores and the identity for values, the output shows the mask."""
    query = scores[..., :1] * 0
    identity = lm.eye(scores.shape[-1])
    return F.scaled_dot_product_attention(query, identity[:, :1], identity, dropout_p=p) != 0


def _large_mask(p=0.3):
    return F.dropout(lm.ones(LARGE), p) != 0


def _assert_uniform(p_values):
    assert stats.kstest(np.ravel(p_values), "uniform").pvalue > 1e-3


def _assert_normal(scores):
    _assert_uniform(stats.norm.cdf(scores))


@pytest.fixture(scope="module", params=[0.1, 0.5, 0.9])
def standardised(request):
    """Many masks, whose elements have a mean of 0 and a variance of 1 if the rate is right."""
    p = request.param
    lm.random.seed(1)
    kept = masks.factored(lm.random.stream(lm.get_device("numpy")), (64, 256, 256), p).numpy()
    return ((kept - (1 - p)) / np.sqrt(p * (1 - p))).astype(np.float32)


def test_rates_vary_as_those_of_independent_elements_do(standardised):
    _assert_normal(standardised.sum((1, 2)) / 256)
    for axis in (1, 2):
        assert (standardised.sum(axis) / 16).var() == pytest.approx(1, abs=0.05)


def test_no_two_rows_or_columns_are_alike(standardised):
    for x in (standardised, standardised.swapaxes(1, 2)):
        correlations = (x @ x.swapaxes(1, 2) / 16)[:, ~np.eye(256, dtype=bool)]
        assert correlations.var() == pytest.approx(1, abs=0.02)
        assert np.abs(correlations).max() < 8  # equal rows would give 16


def test_three_corners_of_a_rectangle_say_nothing_of_the_fourth(standardised):
    """This fails if factors are combined by a sum or by exclusive or."""
    corners = standardised.reshape(64, 128, 2, 128, 2).prod((2, 4))
    _assert_normal(corners.sum((1, 2)) / 128)


@pytest.mark.parametrize("queries", [2, 24])
def test_attention_has_the_hosts_mask_in_both_passes(device, queries):
    check(Case(queries, 29, 8, batch=2, key_heads=1, dropout=0.25), lm.float32)


def test_a_large_mask_is_the_same_on_every_back_end_and_in_the_gradient(device):
    lm.random.seed(2)
    with lm.default_device("numpy"):
        wanted = _large_mask().numpy()
    lm.random.seed(2)
    x = lm.ones(LARGE, requires_grad=True)
    y = F.dropout(x, 0.3)
    y.sum().backward()
    for result in (y, x.grad):
        np.testing.assert_allclose(result.numpy(), wanted / 0.7, rtol=1e-6)
    assert wanted.mean() == pytest.approx(0.7, abs=0.004)


def test_a_large_mask_draws_few_numbers():
    plan = lm.schedule(_large_mask()).plan
    drawn = [x.size for step in plan.steps for x in step.kernel.nodes if x.label == "threefry"]
    assert drawn == [4 * 128 + 512]


@pytest.mark.parametrize("shape", [(5, 7), LARGE, (1 << 18,), (2, 1 << 17)], ids=str)
def test_a_mask_takes_one_draw_and_leaves_later_ones_alone(shape):
    def after(draw):
        lm.random.seed(3)
        draw()
        return lm.random.rand(3).tolist()

    wanted = after(lambda: lm.random.rand(1))
    assert after(lambda: F.dropout(lm.ones(shape))) == wanted
    assert after(lambda: _attention_mask(lm.ones((2, 5, 7)))) == wanted


def test_dropping_everything_gives_zeros():
    assert not _attention_mask(lm.ones((3, 4)), 1.0).any()
    assert not _large_mask(1.0).any()


def test_a_gain_beyond_float16_is_no_harm(device):
    x = lm.ones((1, 1, 8, 4), lm.float16, requires_grad=True)
    output = F.scaled_dot_product_attention(x, x, x, dropout_p=1 - 1e-9)
    output.sum().backward()
    assert not output.numpy().any() and not x.grad.numpy().any()


def test_each_replay_draws_the_masks_that_a_plain_call_would(device):
    def masks_of(function):
        lm.random.seed(4)
        x = lm.ones((2, 9, 16)).realize()
        return [function(x).numpy().tobytes() for _ in range(5)]

    captured = lm.capture(_attention_mask)
    found = masks_of(captured)
    assert found == masks_of(_attention_mask) and len(set(found)) == 5
    assert captured.replay_count


@pytest.mark.parametrize(("randomness", "count"), [("different", 3), ("same", 1)])
@pytest.mark.parametrize("draw", [_attention_mask, lambda x: _large_mask()])
def test_samples_of_vmap_have_their_own_masks_if_asked(draw, randomness, count):
    found = lm.vmap(draw, randomness=randomness)(lm.ones((3, 2, 9, 16))).numpy()
    assert len({mask.tobytes() for mask in found}) == count


def test_gradients_under_vmap_see_each_sample_s_mask(device):
    def weights_and_gradient(value):
        zeros = lm.zeros((8, 1))
        weights = F.scaled_dot_product_attention(zeros, zeros, value, dropout_p=0.5)
        return weights, lm.autograd.grad(weights, [value], lm.eye(8))[0]

    values = lm.asarray(np.tile(np.eye(8), (3, 1, 1)), lm.float32, requires_grad=True)
    weights, gradients = lm.vmap(weights_and_gradient)(values)
    np.testing.assert_allclose(gradients.numpy(), weights.numpy().swapaxes(1, 2), rtol=1e-5)
    assert len({x.tobytes() for x in weights.numpy()}) == 3
