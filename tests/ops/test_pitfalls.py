"""Wrong numbers that other libraries of this kind have given."""

import numpy as np
import pytest
from numpy import inf, nan

import lazyml as lm
import lazyml.nn.functional as F
from tests.support.comparing import assert_all_same, assert_same, needs


def test_tanh_saturates(device):
    assert lm.tanh(lm.asarray([-200.0, 200.0])).tolist() == [-1, 1]


@pytest.mark.parametrize("approximate", ["tanh", "none"])
def test_gelu_and_its_gradient_saturate(device, approximate):
    x = lm.asarray([-60.0, 60.0], requires_grad=True)
    y = F.gelu(x, approximate)
    y.sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ([0, 60], [0, 1])


def test_pow_takes_negative_and_zero_bases(device):
    result = lm.asarray([-3.0, -3, 0, -8]) ** lm.asarray([2, 3, 0, 0.5])
    assert_same(result, np.float32([9, -27, 1, nan]))


def test_integer_division_rounds_down(device):
    a, b = lm.asarray([-9, 9, -9]), lm.asarray([4, -4, -4])
    assert_all_same({"//": (a // b, np.int64([-3, -3, 2])), "%": (a % b, np.int64([3, -3, -1]))})


def test_wide_integers_keep_every_bit(device):
    needs(device, lm.int64)
    assert (lm.asarray([2**40 + 5]) * 3 + 1).tolist() == [3298534883344]


def test_no_rewrite_changes_a_value(device):
    special, small = lm.asarray([inf, nan, 0]), lm.asarray([1.0, 3.0, 2.0])
    big, zeros = lm.full(3, 1e8), lm.zeros(3)
    results = {
        "x * 0": (special * 0, [nan, nan, 0]),
        "x * a constant 0": (special * zeros, [nan, nan, 0]),
        "x - x": (special - special, [nan, nan, 0]),
        "x / x": (special / special, [nan, nan, nan]),
        "x == x": ((special == special).astype(lm.float32), [1, 0, 1]),
        "not x < 1": ((~(special < 1)).astype(lm.float32), [1, 1, 0]),
        "-0 + 0": (1 / (small * -0.0 + zeros), [inf] * 3),
        "(x + 1e8) - 1e8": ((small + 1e8) - 1e8, [0, 0, 0]),
        "(x + y) - y": ((small + big) - big, [0, 0, 0]),
        "x * 1e38 * 10 / 10": (small * 1e38 * 10 / 10, [inf] * 3),
    }
    assert_all_same({name: (got, np.float32(want)) for name, (got, want) in results.items()})


def test_constants_keep_all_their_bits(device):
    assert_same(lm.ones(1) * (1 / 7), np.float32([1 / 7]))
    needs(device, lm.float64)
    assert_same(lm.ones(1, lm.float64) * (1 / 7), np.float64([1 / 7]))


def test_nan_is_not_dropped(device):
    x = lm.asarray([2, nan, 5])
    assert_all_same(
        {
            "max": (x.max(), np.float32(nan)),
            "min": (x.min(), np.float32(nan)),
            "argmax": (x.argmax(), np.int64(1)),
            "argmin": (x.argmin(), np.int64(1)),
            "relu": (F.relu(x), np.float32([2, nan, 5])),
            "relu, turned round": (lm.maximum(0, x), np.float32([2, nan, 5])),
            "clip": (x.clip(3, 4), np.float32([3, nan, 4])),
        }
    )


def test_the_first_of_tied_maxima_wins(device):
    x = np.zeros(5000, np.float32)
    x[[70, 2500]] = 3
    assert lm.argmax(x).item() == 70


def test_a_long_sum_does_not_stall(device):
    assert lm.ones(2**25).sum().item() == 33554432


def test_a_half_precision_mean_does_not_overflow(device):
    assert_same(lm.asarray(np.full(4096, 300, np.float16)).mean(), np.float16(300))


def test_a_softmax_by_hand_takes_large_and_masked_scores(device):
    x = lm.asarray([900, 900, -inf])
    weights = lm.exp(x - x.max())
    assert (weights / weights.sum()).tolist() == [0.5, 0.5, 0]
    assert F.softmax(x, -1).tolist() == [0.5, 0.5, 0]


def test_a_query_whose_keys_are_all_masked_attends_to_nothing(device):
    x, seen = lm.ones((1, 2, 4)), lm.asarray([[True, False], [False, False]])
    for mask in (seen, lm.where(seen, 0.0, -inf)):
        assert F.scaled_dot_product_attention(x, x, x, mask).tolist() == [[[1] * 4, [0] * 4]]


@pytest.mark.parametrize("classes", [5, 50_000])
def test_cross_entropy_takes_indices_or_probabilities_and_checks_the_indices(device, rng, classes):
    logits = rng.normal(0, 3, (3, classes)).astype(np.float32)
    logs = logits - np.logaddexp.reduce(logits.astype(np.float64), 1, keepdims=True)
    labels, shares = np.int32([0, classes - 1, 2]), rng.dirichlet(np.ones(classes), 3)
    losses = [F.cross_entropy(lm.asarray(logits), lm.asarray(y)).item() for y in (labels, shares)]
    expected = [-logs[range(3), labels].mean(), -(shares * logs).sum(1).mean()]
    assert losses == pytest.approx(expected, rel=1e-5)
    with pytest.raises(IndexError):
        F.cross_entropy(lm.asarray(logits), lm.asarray(labels + 1)).item()


def test_empty_tensors_multiply_to_zeros_and_have_no_maximum(device):
    assert_same(lm.ones((2, 0)) @ lm.ones((0, 2)), np.zeros((2, 2), np.float32))
    with pytest.raises(ValueError, match="empty"):
        lm.ones(0).max()


def test_an_index_out_of_range_raises_at_the_read_of_its_result_alone(device):
    x = lm.asarray([5, 6, 7])
    picked = x[lm.asarray([1, 3])]
    with pytest.raises(IndexError):
        picked.numpy()
    assert x[lm.asarray([1, -1])].tolist() == [6, 7]
