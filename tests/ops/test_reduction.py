import numpy as np
import pytest

import lazyml as lm
from tests.support.comparing import (
    ALL_DTYPES,
    assert_all_same,
    assert_like_numpy,
    each_dtype,
    needs,
    tensor,
    whole_numbers,
)


def _pairs(names, x, **options):
    source, pairs = tensor(x), {}
    for name in names.split():
        expected = getattr(np, name)(x, **options)
        pairs[name] = getattr(lm, name)(source, **options), expected
    return pairs


@each_dtype(ALL_DTYPES)
def test_reductions_of_every_dtype_equal_numpys(device, rng, dtype):
    needs(device, dtype, *([] if dtype.is_float else [lm.int64]))
    x = whole_numbers(rng, (5, 3), dtype)
    assert_all_same(_pairs("sum prod max min any all argmax argmin", x, axis=1))


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((3, 5, 7), None),
        ((3, 5, 7), 1),
        ((3, 5, 7), (0, -1)),
        ((3, 1031), -1),
        ((1031, 3), 0),
        ((70001,), 0),
        ((4, 1), 1),
        ((3, 2), ()),
        ((), None),
    ],
    ids=str,
)
def test_reductions_over_any_axes_equal_numpys(device, rng, shape, axis):
    x = np.asarray(whole_numbers(rng, shape))
    names = "sum max all" if isinstance(axis, tuple) else "sum max all argmin"
    assert_all_same(_pairs(names, x, axis=axis, keepdims=len(shape) == 3))


def test_empty_reductions_give_the_identity(device):
    cases = [
        lambda xp, x: xp.sum(x, axis=1),
        lambda xp, x: xp.prod(x, axis=1),
        lambda xp, x: xp.any(x),
        lambda xp, x: xp.all(x, axis=1, keepdims=True),
        lambda xp, x: xp.max(x, axis=0),
        lambda xp, x: xp.cumsum(x, axis=1),
    ]
    x = np.ones((3, 0), np.float32)
    assert_like_numpy(cases, x)
    assert np.isnan(lm.mean(x).item())


def test_infinities_and_nans_reduce_as_in_numpy(device):
    inf, nan = np.inf, np.nan
    x = np.float32([[-inf] * 3, [inf] * 3, [inf, 1, -inf], [1, nan, nan], [0, 0, inf]])
    with np.errstate(invalid="ignore"):
        assert_all_same(_pairs("sum prod max min argmax argmin any all", x, axis=1))
    expected = np.float32([-inf, inf, inf, nan, inf])
    assert_all_same({"logsumexp": (lm.logsumexp(x, axis=1), expected)})


def test_integer_sums_widen_unless_a_dtype_is_given(device):
    needs(device, lm.int64)
    cases = [
        lambda xp, x: xp.sum(x),
        lambda xp, x: xp.sum(x, dtype=xp.int32),
        lambda xp, x: xp.sum(x, dtype=xp.int8) // 2,
        lambda xp, x: xp.cumsum(x),
        lambda xp, x: xp.cumsum(x, dtype=xp.int8) // 2,
    ]
    assert_like_numpy(cases, np.int32([2**31 - 1, 2**31 - 1, 100, 100, 100]))


@each_dtype([lm.float16, lm.float32, lm.float64, lm.int16])
def test_moments_are_close_even_far_from_zero(device, rng, dtype):
    needs(device, dtype)
    x = rng.normal(1000, 8, (5, 301)).astype(dtype)
    exact, source = x.astype(np.float64), tensor(x)
    pairs = [
        (source.mean(1), exact.mean(1)),
        (source.var(1), exact.var(1)),
        (source.std(1, ddof=1), exact.std(1, ddof=1)),
        (lm.var(source, axis=1, correction=1), exact.var(1, ddof=1)),
        (lm.logsumexp(source, axis=1), np.logaddexp.reduce(exact, 1)),
    ]
    lm.realize(*(actual for actual, _ in pairs))
    for actual, expected in pairs:
        assert actual.dtype is (dtype if dtype.is_float else lm.float32)
        rtol = {lm.float16: 2**-11, lm.float64: 1e-14}.get(dtype, 2e-6)
        np.testing.assert_allclose(actual.numpy().astype(np.float64), expected, rtol=rtol)


def test_running_totals_equal_numpys(device, rng):
    cases = [
        lambda xp, x, line: xp.cumsum(x),
        lambda xp, x, line: xp.cumsum(x, axis=1),
        lambda xp, x, line: xp.cumprod(x, axis=-1),
        lambda xp, x, line: xp.cumulative_sum(x, axis=0, include_initial=True),
        lambda xp, x, line: xp.cumulative_prod(x[0, 0], include_initial=True),
        lambda xp, x, line: xp.cumsum(line[::-1] * 2) + 1,
    ]
    assert_like_numpy(cases, whole_numbers(rng, (3, 5, 7)), whole_numbers(rng, 70001))


def test_half_precision_totals_are_carried_in_float32(device):
    ones = np.ones(3000, np.float16)
    expected = np.arange(1, 3001).astype(np.float16)
    assert_all_same({"sum": (lm.sum(ones), expected[-1]), "cumsum": (lm.cumsum(ones), expected)})


@pytest.mark.parametrize(
    ("error", "message", "action"),
    [
        (IndexError, "axis 2", lambda x: x.sum(2)),
        (ValueError, "repeated", lambda x: x.mean((0, -2))),
        (ValueError, r"\(0, 3\) are empty", lambda x: x[:0].argmin(0)),
        (ValueError, "needs an axis", lambda x: lm.cumulative_sum(x)),
        (TypeError, "int32", lambda x: x.mean(dtype=lm.int32)),
        (ValueError, "ddof", lambda x: x.var(ddof=1, correction=2)),
    ],
)
def test_wrong_arguments_are_refused_at_once(error, message, action):
    with pytest.raises(error, match=message):
        action(lm.ones((2, 3)))
