"""`default_rng` and the distributions. Seeds are fixed, so the statistical tests repeat."""

import copy
import pickle

import numpy as np
import pytest
from scipy import stats

import lazyml as lm
from tests.support.comparing import needs

SIZE = 4000

CONTINUOUS = [
    ("standard_normal", (), stats.norm()),
    ("lognormal", (1, 0.5), stats.lognorm(0.5, scale=np.e)),
    ("exponential", (3,), stats.expon(scale=3)),
    ("standard_exponential", (), stats.expon()),
    ("laplace", (1, 2), stats.laplace(1, 2)),
    ("logistic", (1, 2), stats.logistic(1, 2)),
    ("gumbel", (1, 2), stats.gumbel_r(1, 2)),
    ("standard_cauchy", (), stats.cauchy()),
    ("rayleigh", (2,), stats.rayleigh(scale=2)),
    ("weibull", (0.7,), stats.weibull_min(0.7)),
    ("pareto", (3,), stats.lomax(3)),
    ("power", (3,), stats.powerlaw(3)),
    ("triangular", (1, 2, 5), stats.triang(0.25, 1, 4)),
    ("wald", (2, 3), stats.invgauss(2 / 3, scale=3)),
    *(("gamma", (a, 2), stats.gamma(a, scale=2)) for a in (0.1, 1, 2.5, 1e7)),
    ("standard_gamma", (40,), stats.gamma(40)),
    *(("beta", pair, stats.beta(*pair)) for pair in ((0.2, 0.7), (300, 5))),
    ("chisquare", (3,), stats.chi2(3)),
    ("noncentral_chisquare", (0.5, 30), stats.ncx2(0.5, 30)),
    ("standard_t", (2.5,), stats.t(2.5)),
    ("f", (3, 7), stats.f(3, 7)),
    ("noncentral_f", (3, 7, 2), stats.ncf(3, 7, 2)),
    *(("vonmises", (0, k), stats.vonmises(k)) for k in (1e-9, 1, 3000)),
]
DISCRETE = [
    *(("poisson", (lam,), stats.poisson(lam)) for lam in (0.3, 9.9, 10, 77.7, 2.0**34)),
    *(
        ("binomial", pair, stats.binom(*pair))
        for pair in ((1, 0.3), (19, 0.5), (20, 0.5), (1000, 0.9), (10**10, 1 - 3e-10))
    ),
    ("negative_binomial", (2.5, 0.2), stats.nbinom(2.5, 0.2)),
    *(("geometric", (p,), stats.geom(p)) for p in (0.4, 1e-9)),
    *(
        ("hypergeometric", (good, bad, n), stats.hypergeom(good + bad, good, n))
        for good, bad, n in ((7, 5, 9), (20, 20, 20), (900, 300, 200), (30, 900, 600))
    ),
    ("logseries", (0.9,), stats.logser(0.9)),
    ("zipf", (2.5,), stats.zipf(2.5)),
    ("integers", (np.array(-3)[None], [4]), stats.randint(-3, 4)),
    ("integers", ([0], [3 << 61]), stats.randint(0, 3 << 61)),
]


def named(cases):
    return pytest.mark.parametrize(
        "name, parameters, law", cases, ids=[f"{name}{values}" for name, values, _ in cases]
    )


def assert_follows(counts, law):
    """A count spread evenly over its own share of the probability is uniform."""
    values, places = np.unique(np.asarray(counts), return_inverse=True)
    low, high = law.cdf(values - 1)[places], law.cdf(values)[places]
    spread = low + np.random.default_rng(0).random(places.shape) * (high - low)
    assert law.support()[0] <= values[0] and values[-1] <= law.support()[1]
    assert stats.kstest(spread.ravel(), "uniform").pvalue > 1e-3


@named(CONTINUOUS)
def test_floats_follow_their_distribution(name, parameters, law):
    draws = getattr(lm.random.default_rng(1), name)(*parameters, SIZE)
    assert (draws.shape, draws.dtype) == ((SIZE,), lm.float32)
    assert stats.kstest(draws.numpy(), law.cdf).pvalue > 1e-3


@named(DISCRETE)
def test_counts_follow_their_distribution(name, parameters, law):
    draws = getattr(lm.random.default_rng(1), name)(*parameters, SIZE)
    assert (draws.shape, draws.dtype) == ((SIZE,), lm.int64)
    assert_follows(draws, law)


def test_each_element_has_its_own_parameters_on_every_back_end(device):
    needs(device, lm.uint64)
    rng, means = lm.random.default_rng(2), [0.5, 4, 300]
    counts, times = rng.poisson(lm.asarray(means), (1500, 3)), rng.gamma(means, 1, (1500, 3))
    for mean, count, time in zip(means, counts.numpy().T, times.numpy().T, strict=True):
        assert_follows(count, stats.poisson(mean))
        assert stats.kstest(time, stats.gamma(mean).cdf).pvalue > 1e-3


def test_the_edges_of_parameters_give_certain_results():
    rng = lm.random.default_rng(3)
    assert rng.binomial([0, 5, 5, 2**40 + 1], [0.5, 0, 1, 1]).tolist() == [0, 0, 5, 2**40 + 1]
    assert rng.hypergeometric([0, 4, 4, 4], [3, 0, 3, 3], [2, 2, 7, 0]).tolist() == [0, 2, 4, 0]
    certain = [rng.poisson(0), rng.gamma(0), rng.geometric(1), rng.logseries(0), rng.zipf(900)]
    assert [x.item() for x in certain] == [0, 0, 1, 1, 1]
    assert rng.integers([5], 5, endpoint=True).tolist() == [5]
    assert lm.isfinite(rng.beta(1e-3, 1e-3, 200)).all()
    assert rng.multinomial(9, [0, 1, 0]).tolist() == [0, 9, 0]
    assert rng.poisson(30, 0).shape == rng.gamma(1, size=0).shape == (0,)
    assert len(rng.bytes(7)) == 7


def test_vectors_follow_their_distributions():
    rng, shares = lm.random.default_rng(4), np.array([0.1, 0.5, 0.02, 0.08, 0.3])
    counts = rng.multinomial(100, shares, 1000).numpy()
    taken = rng.multivariate_hypergeometric([5, 60, 35], 40, 1000).numpy()
    parts = rng.dirichlet(shares * 9, 1000).numpy()
    assert set(counts.sum(1)) == {100} and set(taken.sum(1)) == {40}
    np.testing.assert_allclose(parts.sum(1), 1, rtol=1e-6)
    for at, share in enumerate(shares):
        assert_follows(counts[:, at], stats.binom(100, share))
        assert stats.kstest(parts[:, at], stats.beta(9 * share, 9 - 9 * share).cdf).pvalue > 1e-3
    assert_follows(taken[:, 1], stats.hypergeom(100, 60, 40))
    assert rng.multinomial([[3], [7]], [[0.5, 0.5], [1, 0]]).sum(-1).tolist() == [[3, 3], [7, 7]]


@pytest.mark.parametrize(
    "cov, method", [([[4, 2], [2, 1]], "svd"), ([[4, -1], [-1, 1]], "cholesky")]
)
def test_normal_vectors_have_their_mean_and_covariance(cov, method):
    draws = lm.random.default_rng(5).multivariate_normal([1, -2], cov, 20_000, method=method)
    np.testing.assert_allclose(draws.mean(0), [1, -2], atol=0.05)
    np.testing.assert_allclose(lm.cov(draws.T), cov, rtol=0.05)


@pytest.mark.parametrize("is_batch", [True, False])
def test_categories_come_as_often_as_their_logits_say(device, is_batch):
    shares = np.float32([[0.2, 0, 0.5, 0.3, 0], [0, 0.9, 0, 0.05, 0.05]])
    logits = lm.log(shares.T) + 50
    logits = lm.broadcast_to(logits[:, None], (5, SIZE, 2)) if is_batch else logits
    draws = lm.random.default_rng(6).categorical(logits, (SIZE, 2), axis=0).numpy()
    for column, row in zip(draws.T, shares.astype(float), strict=True):
        assert row[column].min() > 0
        assert_follows(column, stats.rv_discrete(values=(range(5), row / row.sum())))


def test_shuffles_work_along_any_axis():
    rng, x = lm.random.default_rng(7), lm.arange(40).reshape(2, 20)
    together, apart = rng.permutation(x, axis=1), rng.permuted(x, axis=1)
    assert lm.sort(together).tolist() == lm.sort(apart).tolist() == x.tolist()
    assert (together[1] - together[0] == 20).all() and (apart[1] - apart[0] != 20).any()
    assert lm.sort(rng.permuted(x), None).tolist() == list(range(40))
    assert len(set(rng.choice(x, 20, replace=False, axis=1)[0].tolist())) == 20
    rng.shuffle(x, 1)
    assert x[0].tolist() != list(range(20)) == sorted(x[0].tolist())


@pytest.mark.parametrize("as_given", [lambda x: x, lm.asarray], ids=["host", "tensor"])
@pytest.mark.parametrize(
    "name, parameters",
    [
        ("gamma", [-1.0]),
        ("beta", [1, 0.0]),
        ("poisson", [[1, np.nan]]),
        ("binomial", [-1, 0.5]),
        ("binomial", [3, 1.5]),
        ("hypergeometric", [1, 1, 3]),
        ("triangular", [0, 3.0, 2]),
        ("integers", [3, [5, 3]]),
        ("multinomial", [3, [0.7, 0.7, 0]]),
        ("multivariate_normal", [[0, 0], [[1, 2], [2, 1]]]),
        ("categorical", [[-np.inf, -np.inf]]),
    ],
)
def test_a_parameter_out_of_range_raises(name, parameters, as_given):
    with pytest.raises(ValueError, match="must"):
        getattr(lm.random.default_rng(0), name)(*map(as_given, parameters)).numpy()


def test_gradients_reach_scales_and_are_refused_for_shapes():
    rng, scale = lm.random.default_rng(8), lm.asarray(2.0, requires_grad=True)
    total = (rng.gamma(3, scale, 5) + rng.laplace(0, scale, 5)).sum()
    total.backward()
    assert scale.grad.item() == pytest.approx(total.item() / 2)
    with pytest.raises(NotImplementedError, match="detach"):
        rng.gamma(scale)


def test_streams_do_not_disturb_each_other():
    lm.random.seed(0)
    shared, alone = lm.random.rand(4).tolist(), lm.random.default_rng(0).random(4).tolist()
    lm.random.seed(0)
    rng = lm.random.default_rng(0)
    lm.random.default_rng(0).random(4)
    assert [rng.random(4).tolist(), lm.random.rand(4).tolist()] == [alone, shared]
    others = [rng, *rng.spawn(2), *rng.spawn(1), *rng.spawn(1)[0].spawn(1)]
    others += map(lm.random.default_rng, (1, [0, 1], 2**100, None))
    draws = np.stack([x.normal(size=SIZE) for x in others])
    assert abs(np.corrcoef(draws) - np.eye(len(others))).max() < 4 / SIZE**0.5


def test_a_generator_goes_on_with_its_stream_on_another_device(device):
    here, moving = lm.random.default_rng(9), lm.random.default_rng(9)
    for place in (device, "numpy", device):
        assert moving.random(3, device=place).tolist() == here.random(3, device="numpy").tolist()


def test_copies_and_saved_states_resume_the_stream(tmp_path):
    rng, restored = lm.random.default_rng(10), lm.random.default_rng()
    rng.normal(), rng.spawn(2), restored.normal()
    lm.save(tmp_path / "state.safetensors", rng.get_state())
    restored.set_state(lm.load(tmp_path / "state.safetensors"))
    copies = [rng, restored, copy.deepcopy(rng), pickle.loads(pickle.dumps(rng))]
    assert len({(x.random().item(), x.spawn(1)[0].random().item()) for x in copies}) == 1


@pytest.mark.parametrize(
    "function, replays",
    [
        (lambda x, rng: x + rng.exponential(size=2), True),
        (lambda x, rng: x + lm.random.default_rng(1).random(2) + lm.random.gumbel(size=2), True),
        (lambda x, rng: x + rng.spawn(1)[0].random(2), False),
    ],
)
def test_a_captured_function_draws_what_the_plain_one_does(function, replays):
    results = []
    for step in (function, lm.capture(function)):
        lm.random.seed(0)
        rngs, x = lm.random.default_rng(11).spawn(2), lm.zeros(2).realize()
        drawn = [step(x, rngs[turn // 4 % 2]).tolist() for turn in range(12)]
        rngs[0].random(device="cpu")
        results.append([*drawn, step(x, rngs[0]).tolist(), rngs[1].random().item()])
    assert results[0] == results[1]
    assert bool(step.replay_count) == replays


def test_an_unseeded_generator_differs_at_every_call_of_a_captured_function():
    step = lm.capture(lambda x: x + lm.random.default_rng().random(2, lm.float64))
    assert len({tuple(step(lm.zeros(2)).tolist()) for _ in range(5)}) == 5


def test_each_sample_of_vmap_has_its_own_draws():
    rng = lm.random.default_rng(12)
    draws = lm.vmap(lambda shape: rng.gamma(shape, size=2))(lm.full(500, 3.0)).numpy()
    assert stats.kstest(draws.ravel(), stats.gamma(3).cdf).pvalue > 1e-3
