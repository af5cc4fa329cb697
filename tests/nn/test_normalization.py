import numpy as np
import pytest

import lazyml as lm
import lazyml.nn.functional as F
from lazyml import nn
from tests.support.layers import cases, check_function, check_module, normal


@cases(
    {
        "layer": (lambda nn: nn.LayerNorm(10), (3, 4, 10)),
        "rms": (lambda nn: nn.RMSNorm(10), (3, 10)),
        "batch": (lambda nn: nn.BatchNorm2d(4), (3, 4, 5, 2)),
    },
    {
        "two_axes": (lambda nn: nn.LayerNorm((4, 5), bias=False), (3, 4, 5)),
        "bare": (lambda nn: nn.LayerNorm(5, 0.1, False), (5,)),
        "group": (lambda nn: nn.GroupNorm(2, 6), (3, 6, 4, 2)),
        "batch_rows": (lambda nn: nn.BatchNorm1d(4, momentum=0.3, affine=False), (6, 4)),
        "evaluation": (lambda nn: nn.BatchNorm1d(4).eval(), (2, 4, 3)),
        "untracked": (lambda nn: nn.BatchNorm1d(4, track_running_stats=False).eval(), (5, 4)),
    },
)
def test_norms_their_gradients_and_their_statistics_match_pytorch(device, case):
    check_module(case[0], normal(*case[1]) * 2 + 3)


def test_batch_norm_without_momentum_averages_all_batches():
    def call(layer, x):
        return [layer(x), layer(x * 3), layer(x - 1), layer.eval()(x)]

    check_module(lambda nn: nn.BatchNorm1d(3, momentum=None), (5, 3), call=call)


def test_batch_norm_has_the_right_second_derivative():
    x = lm.asarray(normal(4, 2), lm.float64, requires_grad=True)
    first = lm.grad(lambda x: (F.batch_norm(x, None, None, training=True) ** 3).sum())
    assert lm.gradcheck(first, [x])


def test_half_precision_statistics_do_not_overflow(device):
    x = (normal(2, 512) * 1000).astype(np.float16)
    exact = x.astype(float)
    expected = (exact - exact.mean(1, keepdims=True)) / exact.std(1, keepdims=True)
    result = nn.LayerNorm(512)(lm.asarray(x))
    assert result.dtype is lm.float16
    np.testing.assert_allclose(result.numpy(), expected, atol=2e-3)


@pytest.mark.parametrize("p", [1, 2, 3, np.inf])
def test_vectors_are_normalised_as_in_pytorch(p):
    check_function(lambda f, x: f.normalize(x, p), (4, 5))
    check_function(lambda f, x: f.normalize(x, p), np.zeros((1, 3), np.float32))


def test_cosine_similarity_matches_pytorch():
    check_function(lambda f, x, y: f.cosine_similarity(x, y, -1), (4, 5), (1, 5))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nn.LayerNorm(4)(normal(4, 3)), "does not end in"),
        (lambda: nn.BatchNorm2d(4)(normal(2, 4)), "4 axes"),
        (lambda: nn.BatchNorm1d(4)(normal(1, 4)), "more than one value"),
        (lambda: nn.GroupNorm(3, 4), "3 groups"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
