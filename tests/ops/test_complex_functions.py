"""The elementwise functions of complex numbers, against NumPy's in higher precision."""

import itertools

import numpy as np
import pytest

import lazyml as lm
from tests.support.comparing import assert_all_same, each_dtype, needs

COMPLEX = [lm.complex64, lm.complex128]
CIRCULAR = ["sin", "cos", "tan", "sinh", "cosh", "tanh"]
#: Those whose infinities, NaNs and signs of zero C99 lays down.
STANDARD = {
    **{name: getattr(np, name) for name in ("sqrt", "exp", "log", *CIRCULAR)},
    **{f"a{name}": getattr(np, f"arc{name}") for name in CIRCULAR},
}


def _log1p(z):
    return np.where(abs(z) < 0.5, 2 * np.arctanh(z / (2 + z)), np.log(1 + z))


def _expm1(z):
    return np.where(abs(z) < 1, 2 * np.exp(z / 2) * np.sinh(z / 2), np.exp(z) - 1)


FUNCTIONS = STANDARD | {
    "log2": lambda z: np.log(z) / np.log(np.longdouble(2)),
    "log10": lambda z: np.log(z) / np.log(np.longdouble(10)),
    "log1p": _log1p,
    "expm1": _expm1,
    "abs": np.abs,
    "angle": np.angle,
    "sign": lambda z: z / abs(z),
    "reciprocal": lambda z: 1 / z,
    "rsqrt": lambda z: 1 / np.sqrt(z),
}


def grid(parts, dtype):
    """Every pair of them, as a real and an imaginary part."""
    pairs = np.array(list(itertools.product(parts, repeat=2)), dtype.real.dtype)
    return pairs.view(dtype.dtype)[:, 0]


def spread(dtype):
    """Numbers of every size, and those beside poles, branch points and the edge of overflow."""
    info, rng = lm.finfo(dtype), np.random.default_rng(0)
    sizes = [info.tiny * 1e3, 1e-20, 1e-9, 1e-4, 1 - info.eps, 1, 1 + info.eps, np.pi / 2, 19, 21]
    sizes += [39, 41, np.log(info.max) + 0.3, 1e9, 2e17, info.max**0.6, info.max * 0.9]
    sizes += list(rng.uniform(0, 3, 8))
    return grid([*sizes, *(-size for size in sizes)], dtype)


def assert_close(actual, exact, dtype, ulps, label, inputs):
    """Within some units in the last place of the magnitude, wherever that is in range."""
    info = lm.finfo(dtype)
    in_range = (abs(exact.real) < info.max) & (abs(exact.imag) < info.max)
    assert in_range.mean() > 0.5
    wrong = in_range & ~(abs(actual - exact) <= ulps * info.eps * abs(exact) + 4 * info.tiny)
    assert not wrong.any(), (label, inputs[wrong][:3], actual[wrong][:3], exact[wrong][:3])


def check_accuracy(dtype, names):
    if dtype is lm.complex128 and np.finfo(np.longdouble).nmant < 60:
        pytest.skip("needs a long double as the reference")
    z = spread(dtype)
    x = lm.asarray(z)
    for name in names:
        with np.errstate(all="ignore"):
            exact = FUNCTIONS[name](z.astype(np.clongdouble))
            assert_close(getattr(lm, name)(x).numpy(), exact, dtype, 6, name, z)


@each_dtype(COMPLEX)
def test_functions_are_accurate_at_every_size(dtype):
    check_accuracy(dtype, FUNCTIONS)


def test_a_sample_is_accurate_in_kernels(device):
    check_accuracy(lm.complex64, ["sqrt", "exp", "log", "reciprocal"])


@pytest.mark.slow
@each_dtype(COMPLEX)
def test_all_are_accurate_in_kernels(device, dtype):
    needs(device, dtype.real)
    check_accuracy(dtype, FUNCTIONS if dtype is lm.complex64 else ["sqrt", "exp", "abs", "tanh"])


@each_dtype(COMPLEX)
@pytest.mark.parametrize("name", STANDARD)
def test_infinities_nans_and_branch_cuts_are_those_of_c(name, dtype):
    z = grid([0.0, -0.0, 0.5, -0.5, 1, -1, 2, -2, 1e4, -1e4, np.inf, -np.inf, np.nan], dtype)
    with np.errstate(all="ignore"):
        expected = STANDARD[name](z)
    actual = getattr(lm, name)(lm.asarray(z)).numpy()
    # Where an angle is lost, C leaves the signs open.
    lost = np.isnan(z) | (np.isinf(z.real if name in CIRCULAR[:3] else z.imag))
    lost = lost if name in ("exp", *CIRCULAR) else np.isnan(z)
    for found, wanted in ((actual.real, expected.real), (actual.imag, expected.imag)):
        close = np.isclose(abs(found), abs(wanted), rtol=1e-6, atol=0, equal_nan=True)
        right = close & (lost | np.isnan(wanted) | (np.signbit(found) == np.signbit(wanted)))
        assert right.all(), (z[~right], actual[~right], expected[~right])


@each_dtype(COMPLEX)
def test_division_overflows_only_if_its_result_does(dtype):
    z = spread(dtype)
    w = np.random.default_rng(1).permutation(z)
    for below in (w, z, z.conj()):
        with np.errstate(all="ignore"):
            exact = z.astype(np.clongdouble) / below
            assert_close((lm.asarray(z) / lm.asarray(below)).numpy(), exact, dtype, 3, "/", below)


def test_exact_cases_are_numpys():
    z = np.array([0, 1j, -1, 2 + 3j, -0.5 + 2.5j], np.complex64)
    odd = grid([0, 1, np.inf, np.nan], lm.complex64)
    x, y = lm.asarray(z), lm.asarray(odd)
    with np.errstate(all="ignore"):
        assert_all_same(
            {
                **{n: (x**n, z**n) for n in (0, 1, 2, 3, 4, 7.0)},
                "0 ** w": (x[:1] ** x, z[:1] ** z),
                "by zero": (x / 0, z / 0),
                "round": (lm.round(x), np.round(z)),
                "round to tenths": (lm.round(x / 4, 1), np.round(z / 4, 1)),
                "sign of zero": (lm.sign(x[:3]), z[:3]),
                "==": (y[:, None] == y, odd[:, None] == odd),
                "!=": (y != 1j, odd != 1j),
                "truth": (y.astype(bool), odd.astype(bool)),
                "nan_to_num": (lm.nan_to_num(y), np.nan_to_num(odd)),
                **{
                    name: (getattr(lm, name)(y), getattr(np, name)(odd))
                    for name in ("isnan", "isinf", "isfinite", "abs", "conj", "logical_not")
                },
            }
        )


def test_expm1_has_the_special_cases_of_the_array_api():
    inf, nan = np.inf, np.nan
    z = lm.asarray([complex(*parts) for parts in ((-0.0, 0), (-1e9, inf), (-inf, inf), (inf, 0))])
    assert repr(lm.expm1(z).tolist()) == repr([0j, complex(nan, nan), -1 + 0j, complex(inf, 0)])


def test_powers(rng):
    z, w = rng.standard_normal((2, 50, 2)).view(np.complex128)[..., 0]
    x = lm.asarray(z)
    pairs = [(x ** lm.asarray(w), z**w), (x**-5, z**-5), (x**1j, z**1j), (2**x, 2**z)]
    for actual, expected in (*pairs, (lm.exp2(x), 2**z), (lm.real(x) ** 0.5j, z.real**0.5j)):
        np.testing.assert_allclose(actual.numpy(), expected, rtol=1e-13)
