"""The random operators: their distributions, and that each call draws anew."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import lazyml as lm
from tests.support.onnx_peer import one_node, ours

COUNT = 40_000


@pytest.fixture(autouse=True)
def seeded():
    lm.random.seed(0)


@pytest.mark.parametrize("like", [False, True])
def test_the_distributions(like):
    inputs, shape = ([np.zeros(COUNT)], {}) if like else ([], {"shape": [COUNT], "dtype": 11})
    suffix = "Like" * like
    (x,) = ours(*one_node(f"RandomNormal{suffix}", inputs, mean=3.0, scale=2.0, **shape))
    assert (x.shape, x.dtype) == ((COUNT,), np.float64)
    assert_allclose([x.mean(), x.std(), (x > 5).mean()], [3, 2, 0.1587], atol=0.04)
    (x,) = ours(*one_node(f"RandomUniform{suffix}", inputs, low=-1.0, high=3.0, **shape))
    assert_allclose(np.quantile(x, [0, 0.25, 1]), [-1, 0, 3], atol=0.04)


def test_choices_follow_their_probabilities():
    chances = np.float32([0, 0.2, 0.8, 1])
    (x,) = ours(*one_node("Bernoulli", [np.tile(chances, (COUNT, 1))], dtype=9))
    assert x.dtype == bool
    assert_allclose(x.mean(0), chances, atol=0.01)
    logits = np.float32([[-np.inf, 100, 100 + np.log(3)], [0, -np.inf, -np.inf]])
    (x,) = ours(*one_node("Multinomial", [logits], sample_size=COUNT))
    assert (x.dtype, x[0].min(), x[1].max()) == (np.int32, 1, 0)
    assert_allclose((x[0] == 2).mean(), 0.75, atol=0.01)


def test_dropout_in_training_scales_what_it_keeps():
    y, kept = ours(*one_node("Dropout", [np.ones(COUNT), np.float32(0.75), True], "yk"))
    assert_allclose(y, kept * 4.0)
    assert_allclose(kept.mean(), 0.25, atol=0.01)


@pytest.mark.parametrize("wrap", [lambda model: model, lm.capture], ids=["plain", "captured"])
@pytest.mark.parametrize(
    ("op", "rest"), [("RandomNormalLike", []), ("Dropout", [np.float32(0.5), True])]
)
def test_each_call_draws_anew_and_a_seed_repeats_them(device, wrap, op, rest):
    x = np.ones(64, np.float32)
    model, _ = one_node(op, [x, *rest], constant=range(1, 1 + len(rest)))
    module = wrap(lm.onnx.load(model))

    def draws():
        lm.random.seed(1)
        with lm.no_grad():
            return [tuple(module(lm.asarray(x))[0].tolist()) for _ in range(4)]

    first = draws()
    assert len(set(first)) == 4
    assert draws() == first


def test_a_node_with_a_seed_has_a_stream_of_its_own():
    def draws(seed):
        module = lm.onnx.load(one_node("RandomUniform", [], shape=[4], seed=seed)[0])
        return [module()[0].tolist() for _ in range(3)]

    first = draws(-1.5)
    assert first[0] != first[1] != first[2]
    assert draws(-1.5) == first != draws(1.5)
