"""Special functions against SciPy, over wider ranges and more tightly than OpInfo's samples."""

import numpy as np
import pytest
import torch
from scipy import special

import lazyml.torch  # noqa: F401

POSITIVE = np.concatenate([np.geomspace(1e-20, 1e20, 81), np.arange(1, 241) / 20])
MODEST = POSITIVE[POSITIVE < 60]
REAL = np.concatenate([MODEST, -MODEST])
UNIT = np.concatenate([np.geomspace(1e-37, 0.5, 200), 1 - np.geomspace(1e-7, 0.5, 100)])
BETWEEN_POLES = np.concatenate([POSITIVE, -np.arange(30) - 0.3, -np.arange(30) - 0.9, [-1e-9]])
PAIRS = [x.ravel() for x in np.meshgrid(*[[1e-6, 0.01, 0.4, 0.9, 1, 1.1, 2, 5, 9.5, 11, 30]] * 2)]
LARGE_PAIRS = [np.repeat([100.0, 1e4], 5), np.outer([100, 1e4], [0.9, 0.99, 1, 1.01, 1.1]).ravel()]
ZETA = [x.ravel() for x in np.meshgrid([1.01, 1.5, 2, 5, 11], [0.01, 0.5, 1, 7, 300])]

#: The reference, its arguments, and the size below which an error counts as absolute. Only
#: functions that cross zero have one.
CASES = {
    "gammaln": (special.gammaln, [POSITIVE], 0),
    "gammaln reflected": (special.gammaln, [BETWEEN_POLES], 1),
    "digamma": (special.digamma, [BETWEEN_POLES], 1),
    "zeta": (special.zeta, ZETA, 0),
    "gammainc": (special.gammainc, PAIRS, 0),
    "gammaincc": (special.gammaincc, PAIRS, 0),
    "gammainc large": (special.gammainc, LARGE_PAIRS, 1e-3),
    "erfinv": (special.erfinv, [np.concatenate([UNIT, -UNIT])], 0),
    "ndtri": (special.ndtri, [UNIT], 0),
    "erfcx": (special.erfcx, [np.concatenate([POSITIVE, np.linspace(-3, 0, 20)])], 0),
    "log_ndtr": (special.log_ndtr, [REAL[REAL < 4]], 0),
    "i0e": (special.i0e, [POSITIVE], 0),
    "i1e": (special.i1e, [-POSITIVE], 0),
    "i1": (special.i1, [REAL], 0),
    "bessel_j0": (special.j0, [REAL], 0.1),
    "bessel_j1": (special.j1, [REAL], 0.1),
    "bessel_y0": (special.y0, [MODEST], 0.1),
    "bessel_y1": (special.y1, [MODEST], 0.1),
    "modified_bessel_k0": (special.k0, [MODEST], 0),
    "scaled_modified_bessel_k1": (special.k1e, [POSITIVE], 0),
    "airy_ai": (lambda x: special.airy(x)[0], [REAL[abs(REAL) < 12]], 0.1),
}


def check(case, dtype):
    reference, arguments, floor = CASES[case]
    arguments = [torch.tensor(x, dtype=dtype) for x in arguments]
    expected = reference(*(x.double().numpy() for x in arguments))
    actual = getattr(torch.special, case.split()[0])(*(x.to("lazyml") for x in arguments))
    tolerance = 1e-5 if dtype is torch.float32 else 2e-13
    least = tolerance * floor + torch.finfo(dtype).tiny
    np.testing.assert_allclose(actual.cpu().numpy(), expected, rtol=tolerance, atol=least)


@pytest.mark.parametrize("case", CASES)
def test_float32_is_accurate(case):
    check(case, torch.float32)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_float64_is_accurate(case):
    check(case, torch.float64)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["gammaln reflected", "erfinv", "gammaincc", "bessel_y1"])
def test_kernels_are_as_accurate(device, case):
    check(case, torch.float32)


@pytest.mark.parametrize("name", ["gammaln", "digamma", "erfinv", "ndtri", "erfcx", "bessel_y1"])
def test_poles_and_limits_are_as_on_the_cpu(name):
    x = torch.tensor([0.0, -0.0, 1, -1, 2, -2, torch.inf, -torch.inf, torch.nan])
    function = getattr(torch.special, name)
    torch.testing.assert_close(function(x.to("lazyml")).cpu(), function(x), equal_nan=True)


def test_a_polynomial_of_a_huge_degree_is_refused():
    with pytest.raises(NotImplementedError, match="no degree above 1000"):
        torch.special.legendre_polynomial_p(torch.ones(2, device="lazyml"), 10**9)
