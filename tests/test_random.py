import numpy as np
import pytest
from scipy import stats

import lazyml as lm
from lazyml.ops.elementwise import elementwise
from tests.support.comparing import FLOATS, each_dtype, needs


def test_threefry_gives_the_published_values(device):
    """The first words of Random123's known answers for Threefry-2x32 with 20 rounds."""
    words = np.uint32([[0] * 4, [0xFFFFFFFF] * 4, [0x13198A2E, 0x03707344, 0x243F6A88, 0x85A308D3]])
    result = elementwise("threefry", *(lm.asarray(column) for column in words.T))
    assert result.tolist() == [0x6B200159, 0x1CB996FC, 0xC4923A9C]


def _draws(device):
    lm.random.seed(2**40 + 7)
    with lm.default_device(device):
        draws = [
            lm.random.random(33),
            lm.random.random(33, lm.float16),
            lm.random.randint(-5, 5, 33),
            lm.random.randint(0, 10**6, 33),
            lm.random.permutation(33),
            lm.random.uniform(-2, 3, 33),
            lm.random.normal(1, 2, 33),
        ]
    lm.realize(*draws)
    return [draw.numpy() for draw in draws]


def test_one_seed_gives_one_stream_on_every_back_end(device):
    needs(device, lm.uint64)
    *exact, normal = zip(_draws(device), _draws("numpy"), strict=True)
    for pair in exact:
        np.testing.assert_array_equal(*pair)
    np.testing.assert_allclose(*normal, atol=4e-6)


def test_draws_differ_by_call_and_by_seed_and_not_by_the_order_of_reads():
    lm.random.seed(1)
    first, second = lm.random.random(8), lm.random.random(8)
    later, earlier = second.tolist(), first.tolist()
    lm.random.seed(1)
    assert [lm.random.random(8).tolist() for _ in range(2)] == [earlier, later]
    lm.random.seed(1 + 2**32)
    assert len({*earlier, *later, *lm.random.random(8).tolist()}) == 24


def test_a_saved_state_resumes_the_stream():
    lm.random.seed(3)
    lm.random.normal(size=4)
    state = lm.random.get_state()
    expected = lm.random.normal(size=4).tolist()
    lm.random.set_state(state)
    assert lm.random.normal(size=4).tolist() == expected


def test_continuous_draws_follow_their_distributions():
    lm.random.seed(0)
    uniform, normal = lm.random.uniform(-1, 3, 50000), lm.random.normal(2, 3, 50000)
    assert stats.kstest(uniform.numpy(), stats.uniform(-1, 4).cdf).pvalue > 0.001
    assert stats.kstest(normal.numpy(), stats.norm(2, 3).cdf).pvalue > 0.001
    assert abs(np.corrcoef(uniform.numpy(), normal.numpy())[0, 1]) < 0.02
    assert abs(np.corrcoef(normal.numpy()[1:], normal.numpy()[:-1])[0, 1]) < 0.02


@each_dtype(FLOATS)
def test_the_unit_interval_leaves_out_one(dtype):
    lm.random.seed(0)
    x = lm.random.random(20000, dtype)
    assert x.dtype is dtype
    assert 0 <= x.min().item() < 0.01 and 0.99 < x.max().item() < 1


@pytest.mark.parametrize(("low", "high"), [(-3, 3), (0, 3 * 2**30), (-(2**63), 2**62)])
def test_integers_are_even_over_their_range(low, high):
    lm.random.seed(0)
    drawn = lm.random.randint(low, high, 30000).tolist()
    counts = np.bincount([(value - low) * 6 // (high - low) for value in drawn])
    assert len(counts) == 6 and stats.chisquare(counts).pvalue > 0.001


def test_every_order_is_as_likely():
    lm.random.seed(0)
    orders, counts = np.unique(
        [lm.random.permutation(3).tolist() for _ in range(300)], axis=0, return_counts=True
    )
    assert (np.sort(orders) == [0, 1, 2]).all()
    assert len(counts) == 6 and stats.chisquare(counts).pvalue > 0.001


def test_parameters_broadcast():
    lm.random.seed(0)
    x = lm.random.normal([0, 100], [[1], [0]])
    assert x.shape == (2, 2) and x[1].tolist() == [0, 100]
    assert lm.random.uniform().shape == ()


@pytest.mark.parametrize(
    ("error", "message", "action"),
    [
        (ValueError, "seed", lambda: lm.random.seed(-1)),
        (ValueError, "scale", lambda: lm.random.normal(0, -1)),
        (ValueError, r"\[3, 3\)", lambda: lm.random.randint(3, 3)),
        (ValueError, "int8", lambda: lm.random.randint(300, dtype=lm.int8)),
        (ValueError, r"\(3,\).*\(2,\)", lambda: lm.random.uniform([1, 2, 3], 4, 2)),
        (TypeError, "int32", lambda: lm.random.random(2, lm.int32)),
    ],
)
def test_wrong_arguments_are_refused(error, message, action):
    with pytest.raises(error, match=message):
        action()


def test_rand_and_randn_take_an_argument_for_each_extent():
    lm.random.seed(0)
    short = lm.random.rand(2, 3).tolist(), lm.random.randn(4).tolist()
    lm.random.seed(0)
    assert short == (lm.random.random((2, 3)).tolist(), lm.random.normal(size=4).tolist())
