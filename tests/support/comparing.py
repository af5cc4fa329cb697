"""Comparing tensors with NumPy. Many results are realised at once, so that they share kernels."""

import ml_dtypes
import numpy as np
import pytest

import lazyml as lm
from lazyml.ir import dtypes

FLOATS = [lm.float16, lm.bfloat16, lm.float32, lm.float64]
INTEGERS = list(dtypes.INTEGERS)
ALL_DTYPES = [lm.bool, *INTEGERS, *FLOATS]


def each_dtype(choices):
    return pytest.mark.parametrize("dtype", choices, ids=str)


def needs(device, *wanted):
    for dtype in wanted:
        if dtype not in device.capabilities.dtypes:
            pytest.skip(f"{device} has no {dtype}")


def tensor(array):
    return lm.asarray(array) if isinstance(array, np.ndarray) else array


def whole_numbers(rng, shape, dtype=np.float32):
    """Small enough for sums to be exact in any order."""
    low = 0 if np.dtype(dtype).kind in "ub" else -4
    return rng.integers(low, 5, shape).astype(dtype)


def assert_same(actual, expected, label=""):
    """The same shape, dtype and values. NaN equals NaN."""
    actual, expected = actual.numpy(), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), label
    if actual.dtype == ml_dtypes.bfloat16:
        actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_array_equal(actual, expected, err_msg=str(label))


def assert_all_same(pairs):
    """For a dict of labels to (tensor, expected array)."""
    lm.realize(*(actual for actual, _ in pairs.values()))
    for label, (actual, expected) in pairs.items():
        assert_same(actual, expected, label)


def assert_like_numpy(cases, *arrays):
    """Each case, a function of (module, *arrays), gives the same with lazyml as with NumPy."""
    tensors = [tensor(array) for array in arrays]
    with np.errstate(all="ignore"):
        pairs = {
            f"the case on line {case.__code__.co_firstlineno}": (
                case(lm, *tensors),
                case(np, *arrays),
            )
            for case in cases
        }
    assert len(pairs) == len(cases)
    assert_all_same(pairs)


def ulp_errors(actual, exact):
    """Each error in units of the last place; infinite for a wrong NaN, infinity or sign of zero.

    A denormal may have been flushed to zero, except in float16.
    """
    info = ml_dtypes.finfo(actual.dtype)
    with np.errstate(all="ignore"):
        rounded = exact.astype(actual.dtype).astype(exact.dtype)
        flushed = (np.abs(exact) < info.tiny) & (actual == 0) & (actual.dtype != np.float16)
        actual = actual.astype(exact.dtype)
        size = np.clip(np.abs(rounded), float(info.tiny), float(info.max))
        errors = np.abs(actual - exact) / np.ldexp(np.ones_like(size), np.frexp(size)[1] - 1)
        errors = errors * 2.0**info.nmant
    special = np.isinf(actual) & (actual == rounded) | np.isnan(actual) & np.isnan(exact)
    errors[special | flushed] = 0
    wrong_zero = (actual == 0) & (exact == 0) & (np.signbit(actual) != np.signbit(exact))
    return np.where(np.isnan(errors) | wrong_zero, np.inf, errors)
