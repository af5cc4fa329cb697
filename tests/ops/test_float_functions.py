"""Every function of floats over its whole range, against NumPy in a wider precision."""

import mpmath
import numpy as np
import pytest

import lazyml as lm
from lazyml.ops.elementwise import elementwise
from tests.support.accuracy import (
    BINARY,
    SAMPLES,
    UNARY,
    assert_within,
    exact_values,
    expected_values,
    operands,
)
from tests.support.comparing import (
    FLOATS,
    assert_all_same,
    each_dtype,
    needs,
    tensor,
    ulp_errors,
)


@pytest.fixture
def wide_oracle(dtype):
    if dtype is lm.float64 and np.finfo(np.longdouble).nmant == 52:
        pytest.skip("NumPy has nothing wider than float64 here")


@each_dtype(FLOATS)
def test_functions_of_one_float_are_within_a_few_ulp(device, dtype, wide_oracle):
    needs(device, dtype)
    assert_within(UNARY, dtype, operands(dtype)[:1])


@each_dtype([lm.float32, lm.float64])
def test_no_term_is_lost_where_a_part_of_a_small_argument_is_subnormal(device, dtype, wide_oracle):
    needs(device, dtype)
    info = np.finfo(dtype.dtype)
    exponents = np.random.default_rng(0).uniform(0, info.nmant + 2, SAMPLES)
    small = (info.tiny * 2**exponents).astype(dtype.dtype)
    assert_within(UNARY, dtype, [small], lambda name, _: exact_values(name, small))


@each_dtype(FLOATS)
def test_functions_of_two_floats_are_within_a_few_ulp(device, dtype, wide_oracle):
    needs(device, dtype)
    assert_within(BINARY, dtype, operands(dtype))


def test_float32_functions_are_as_accurate_in_a_kernel_that_has_doubles(device):
    needs(device, lm.float64)
    x, y = map(tensor, operands(lm.float32))
    results = {"exp": lm.exp(x), "log": lm.log(x), "pow": x**y}
    for name, result in results.items():
        actual = result.astype(lm.float64).numpy().astype(np.float32)
        assert (
            ulp_errors(actual, expected_values(name, lm.float32)).max() <= (UNARY | BINARY)[name]
        ), name


@each_dtype(FLOATS)
def test_comparisons_and_classes_equal_numpys(device, dtype):
    needs(device, dtype)
    x, y = operands(dtype)
    a, b = tensor(x), tensor(y)
    binary = "equal not_equal less less_equal greater greater_equal maximum minimum nextafter"
    binary += " logical_and logical_or logical_xor"
    unary = "isnan isinf isfinite logical_not"
    with np.errstate(all="ignore"):
        pairs = {n: (getattr(lm, n)(a, b), getattr(np, n)(x, y)) for n in binary.split()}
        pairs |= {n: (getattr(lm, n)(a), getattr(np, n)(x)) for n in unary.split()}
        pairs["signbit"] = lm.signbit(a) & (a == a), np.signbit(x) & (x == x)
        pairs["where"] = lm.where(a < b, a, b), np.where(x < y, x, y)
        pairs["clip"] = lm.clip(a, b, 2), np.minimum(np.maximum(x, y), np.array(2, x.dtype))
    assert_all_same(pairs)


@each_dtype([lm.float32, lm.float64])
def test_floor_division_agrees_with_the_remainder(device, dtype):
    needs(device, dtype)
    x, y = operands(dtype)
    with np.errstate(all="ignore"):
        expected, settled = x // y, ~(np.abs(x / y) > 2**20) & ~(np.abs(y) < 2.0**-100)
    actual = (tensor(x) // tensor(y)).numpy()
    assert ulp_errors(actual, expected).max() <= 2
    np.testing.assert_array_equal(actual[settled], expected[settled])


@each_dtype([lm.float32, lm.float64])
def test_results_that_a_float_holds_come_out_exactly(device, dtype):
    needs(device, dtype)
    n = np.arange(1, 2001).astype(dtype)
    base, exponent = n % 21 - 10, n // 21 % 8
    x, power = tensor(n), tensor(2 ** (n % 100))
    assert_all_same(
        {
            "x / x": (x / x, np.ones_like(n)),
            "7 x / x": (x * 7 / x, np.full_like(n, 7)),
            "sqrt": (lm.sqrt(x * x), n),
            "hypot": (lm.hypot(x % 500 * 3, x % 500 * 4), n % 500 * 5),
            "pow": (
                tensor(base) ** tensor(exponent),
                np.rint(base.astype(float) ** exponent).astype(dtype),
            ),
            "log2": (lm.log2(power), n % 100),
            "exp2": (lm.exp2(x % 100), 2 ** (n % 100)),
            "exp(0)": (lm.exp(x - x), np.ones_like(n)),
        }
    )


@each_dtype([lm.float32, lm.float64])
def test_kernels_are_right_at_the_hardest_arguments(device, dtype):
    """NumPy's own functions miss these on some machines."""
    needs(device, dtype)
    if device.info.backend == "numpy":
        pytest.skip("runs no kernels")
    # The float that comes closest to a multiple of pi / 2.
    angle = 16367173 * 2.0**72 if dtype is lm.float32 else 6381956970095103 * 2.0**797
    with mpmath.workdps(40):
        expected = np.array([float(mpmath.cos(angle))])
    assert ulp_errors(lm.cos(lm.asarray([angle], dtype)).numpy(), expected).max() <= 1
    tens = lm.asarray([10.0**k for k in range(11)], dtype)
    assert lm.log10(tens).tolist() == list(range(11))


def test_logaddexp_neither_overflows_nor_wraps(device):
    x = np.float32([1000, -1000, np.inf, -np.inf, np.inf, np.nan, 0, 2])
    y = np.float32([1000, -999, np.inf, -np.inf, -np.inf, 1, -np.inf, -3])
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(lm.logaddexp(x, y).numpy(), np.logaddexp(x, y), rtol=3e-7)
    small = lm.logaddexp(np.uint8([1, 200]), np.uint8([3, 100]))
    np.testing.assert_allclose(small.numpy(), np.logaddexp([1, 200], [3, 100]), rtol=3e-7)


def test_round_goes_to_even_at_any_decimal(device):
    x = np.float32([0.5, 1.5, 2.5, -0.5, -1.5, 0.125, 0.375, 25, 35, 1234.5678, np.inf, np.nan])
    assert_all_same({n: (lm.round(x, n), np.round(x, n)) for n in (0, 2, -1)})


def test_small_scalar_exponents_keep_the_special_values_of_pow(device):
    x = np.float32([0, -0.0, 2, -2, 0.25, np.inf, -np.inf, np.nan, 4])
    with np.errstate(all="ignore"):
        pairs = {n: (tensor(x) ** n, x**n) for n in (0, 1, 2, 3, 4, -1, -2, 0.5)}
    assert_all_same(pairs)


def test_rough_functions_are_off_by_no_more_than_their_operands_last_bits(device):
    x = np.float32([*np.linspace(-80, 80, 1001), -np.inf, np.inf, np.nan, -200, 200])
    powers = np.exp(x.astype(float))
    with np.errstate(all="ignore"):
        exact = {"rough_exp": powers, "rough_sigmoid": 1 / (1 + 1 / powers)}
        for name, expected in exact.items():
            found = elementwise(name, lm.asarray(x)).numpy()
            np.testing.assert_array_equal(found[-5:], np.float32(expected[-5:]))
            assert (abs(found / expected - 1) <= (abs(x) + 4) * 2.0**-23)[:-5].all()
