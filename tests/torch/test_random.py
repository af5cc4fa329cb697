"""The device's random numbers: their distributions, their seeds and their gradients."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import special, stats

import lazyml.torch  # noqa: F401

N = 20_000


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def full(value, dtype=torch.float32, shape=(N,)):
    return torch.full(shape, value, dtype=dtype, device="lazyml")


def row(*values):
    return torch.tensor(values, device="lazyml")


CONTINUOUS = {
    "rand": (lambda: torch.rand(N, device="lazyml"), stats.uniform()),
    "randn": (lambda: torch.randn(N, device="lazyml"), stats.norm()),
    "uniform_": (lambda: full(0).uniform_(-2, 5), stats.uniform(-2, 7)),
    "normal_": (lambda: full(0, torch.float64).normal_(3, 0.5), stats.norm(3, 0.5)),
    "normal": (lambda: torch.normal(full(1), full(2)), stats.norm(1, 2)),
    "complex": (lambda: torch.randn_like(full(0, torch.complex64)).imag, stats.norm(0, 0.5**0.5)),
    "exponential_": (lambda: full(0).exponential_(4), stats.expon(0, 0.25)),
    "cauchy_": (lambda: full(0).cauchy_(1, 3), stats.cauchy(1, 3)),
    "log_normal_": (lambda: full(0).log_normal_(1, 0.5), stats.lognorm(0.5, 0, np.e)),
    "gamma": (lambda: torch.distributions.Gamma(full(0.4), 1).sample(), stats.gamma(0.4)),
    "beta": (lambda: torch.distributions.Beta(full(0.7), full(3)).sample(), stats.beta(0.7, 3)),
    "rrelu": (lambda: -F.rrelu(full(-1), 0.1, 0.4, training=True), stats.uniform(0.1, 0.3)),
}
WEIGHTED = stats.rv_discrete(values=([0, 2, 3], [0.1, 0.3, 0.6]))
DISCRETE = {
    "bernoulli_": (lambda: full(0, torch.bool).bernoulli_(0.3), stats.bernoulli(0.3)),
    "bernoulli": (lambda: torch.bernoulli(full(0.75, torch.bfloat16)), stats.bernoulli(0.75)),
    "dropout": (lambda: F.dropout(full(0.8), 0.2).round(), stats.bernoulli(0.8)),
    "randint": (lambda: torch.randint(-3, 9, (N,), device="lazyml"), stats.randint(-3, 9)),
    "random_": (lambda: full(0, torch.int8).random_(), stats.randint(0, 128)),
    "random_ from": (lambda: full(0, torch.bfloat16).random_(250, None), stats.randint(250, 257)),
    "geometric_": (lambda: full(0).geometric_(0.3), stats.geom(0.3)),
    "poisson": (lambda: torch.poisson(full(30)), stats.poisson(30)),
    "binomial": (lambda: torch.binomial(full(12), full(0.7)), stats.binom(12, 0.7)),
    "one of each row": (lambda: row(1.0, 0, 3, 6).expand(N, 4).multinomial(1), WEIGHTED),
    "first of several": (lambda: row(1.0, 0, 3, 6).expand(N, 4).multinomial(3)[:, 0], WEIGHTED),
    "with replacement": (lambda: row(1.0, 0, 3, 6).multinomial(N, True), WEIGHTED),
}


@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous_distributions(name):
    draw, expected = CONTINUOUS[name]
    assert stats.kstest(draw().cpu().numpy(), expected.cdf).pvalue > 1e-3


@pytest.mark.parametrize("name", DISCRETE)
def test_discrete_distributions(name):
    draw, expected = DISCRETE[name]
    values, counts = np.unique(draw().cpu().double().numpy(), return_counts=True)
    assert (expected.pmf(values) > 0).all()
    assert abs(counts.cumsum() / N - expected.cdf(values)).max() < stats.kstwo.isf(1e-3, N)


@pytest.mark.parametrize("name", ["rand", "normal_", "dropout", "bernoulli_", "one of each row"])
def test_a_replay_draws_anew_and_a_seed_draws_the_same(name):
    draw = (CONTINUOUS | DISCRETE)[name][0]
    first = [draw().cpu() for _ in range(3)]
    assert not any(torch.equal(first[at], first[at - 1]) for at in range(3))
    torch.manual_seed(0)
    assert all(torch.equal(draw().cpu(), x) for x in first)


def test_a_generator_has_a_stream_of_its_own():
    def draws(generator):
        options = {"generator": generator, "device": "lazyml"}
        return [
            torch.randn(5, **options).tolist(),
            torch.randperm(9, **options).tolist(),
            torch.bernoulli(full(0.5, shape=(40,)), generator=generator).tolist(),
        ]

    first = draws(torch.Generator("lazyml").manual_seed(1))
    after = torch.rand(3, device="lazyml").tolist()
    assert draws(torch.Generator("lazyml").manual_seed(1)) == first
    torch.manual_seed(0)
    assert torch.rand(3, device="lazyml").tolist() == after
    assert sorted(first[1]) == list(range(9)) != first[1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_halves_keep_inside_open_ends(dtype):
    x = full(0, dtype).uniform_().cpu()
    assert 0 <= x.min() and x.max() < 1 and len(x.unique()) > 256
    assert full(0, dtype).exponential_(1e4).min().item() > 0
    assert full(0, dtype).random_(0, 4096).max().item() < 4096


def test_dropout_is_one_operator_whose_gradient_has_its_mask(device):
    x = full(3, torch.bfloat16, (100,)).requires_grad_()
    y = F.dropout(x, 0.5)
    assert y.grad_fn.name() == "NativeDropoutBackward0"
    y.backward(x.detach())
    assert set(y.tolist()) == {0, 6} and x.grad.tolist() == y.tolist()


def test_multinomial_never_repeats_without_replacement():
    drawn = row(1e-30, 0, 5, 1e30).expand(50, 4).multinomial(3)
    assert drawn.tolist() == [[3, 2, 0]] * 50


@pytest.mark.parametrize(
    "draw",
    [
        lambda: row(0.5, -0.1).multinomial(1),
        lambda: row(0.5, torch.nan).multinomial(2, True),
        lambda: row(0.5, torch.inf).multinomial(2),
        lambda: row(0.0, 0.0).multinomial(1),
        lambda: torch.bernoulli(row(1.5)),
        lambda: torch.normal(0.0, row(-1.0)),
        lambda: torch.poisson(row(-1.0)),
    ],
)
def test_bad_parameters_on_the_device_raise_at_the_read(draw):
    result = draw()
    with pytest.raises(RuntimeError, match=r"probability|std|rate"):
        result.cpu()


QUANTILES = np.array([1e-4, 0.05, 0.3, 0.5, 0.7, 0.95, 1 - 1e-4])
SHAPES = np.array([0.15, 0.9, 1, 2.5, 40, 1e4])[:, None]


def on_device(*arrays):
    return [torch.tensor(x, dtype=torch.float32).to("lazyml") for x in np.broadcast_arrays(*arrays)]


def slope(function, a):
    return (function(a * (1 + 1e-5)) - function(a * (1 - 1e-5))) / (2e-5 * a)


def test_a_gamma_variate_moves_with_its_quantile():
    x = special.gammaincinv(SHAPES, QUANTILES)
    speed = torch._standard_gamma_grad(*on_device(SHAPES, x))
    expected = slope(lambda a: special.gammaincinv(a, QUANTILES), SHAPES)
    np.testing.assert_allclose(speed.cpu(), expected, rtol=1e-4)


def test_a_beta_variate_moves_with_its_quantile():
    a, b = SHAPES[:-1, None], SHAPES[:-1]
    x = np.minimum(special.betaincinv(a, b, QUANTILES), 0.999).astype(np.float32).astype(float)
    speed = torch._dirichlet_grad(*on_device(x, a, a + b))
    expected = -slope(lambda a: special.betainc(a, b, x), a) / stats.beta.pdf(x, a, b) / (1 - x)
    np.testing.assert_allclose(speed.cpu(), expected, rtol=2e-4)
