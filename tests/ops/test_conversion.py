"""Casts, promotion and weak scalars."""

import itertools
import math

import numpy as np
import pytest

import lazyml as lm
from lazyml.ops.conversion import bitcast
from tests.support.comparing import (
    ALL_DTYPES,
    INTEGERS,
    assert_all_same,
    each_dtype,
    needs,
    tensor,
)


def _offered(device, choices):
    return [dtype for dtype in choices if dtype in device.capabilities.dtypes]


@each_dtype(ALL_DTYPES)
def test_casts_equal_numpys(device, rng, dtype):
    needs(device, dtype)
    if dtype.is_float:
        x = np.r_[0, -0.0, 0.5, 0.999, 1, 1.5, 127, rng.uniform(0, 127, 57)].astype(dtype)
    else:
        x = np.r_[0, 1, -1, rng.integers(-(2**23), 2**23, 61)].astype(dtype)
    source = tensor(x)
    with np.errstate(over="ignore"):
        pairs = {to: (source.astype(to), x.astype(to)) for to in _offered(device, ALL_DTYPES)}
    assert_all_same(pairs)


@each_dtype([lm.float16, lm.float32, lm.float64])
def test_a_float_saturates_to_an_integer_and_nan_gives_zero(device, dtype):
    needs(device, dtype)
    sizes = [0.9, 1, 300.7, 2**31 - 128, 2**31, 2**32, 2**40, 2**63, 2**64, 1e30, np.inf]
    with np.errstate(over="ignore"):
        x = np.array([np.nan, *sizes, *(-size for size in sizes)], np.float64).astype(dtype)

    def expected(to):
        wide = to if to.itemsize >= 4 else lm.int32
        clamped = [
            0 if math.isnan(v) else min(max(v, wide.lowest), wide.highest) for v in x.tolist()
        ]
        return np.array([int(value) for value in clamped], wide).astype(to)

    source = tensor(x)
    assert_all_same({to: (source.astype(to), expected(to)) for to in _offered(device, INTEGERS)})


def test_rounding_to_half_precision_goes_to_even_and_overflows(device, rng):
    edges = [65504, 65519.99, 65520, 1e10, 2**-24, 2**-25, 1.5 * 2**-24, 3.4e38, np.inf, np.nan]
    ties = [1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 1 + 3 * 2**-8]
    x = np.float32([*edges, *ties, *rng.normal(size=50) * 10.0 ** rng.integers(-8, 6, 50)])
    source = tensor(x)
    with np.errstate(over="ignore"):
        pairs = {to: (source.astype(to), x.astype(to)) for to in (lm.float16, lm.bfloat16)}
        for to in (lm.float16, lm.bfloat16):
            back = source.astype(to).astype(lm.float32)
            pairs[to, "and back, fused"] = back, x.astype(to).astype(np.float32)
    assert_all_same(pairs)


def test_wide_values_are_rounded_to_half_precision_once(device):
    """Each is just past a tie. Rounding to float32 first would put it on the tie."""
    needs(device, lm.float64, lm.int64)
    cases = [
        (np.float64([1 + 2**-11 + 2**-40]), lm.float16, 1 + 2**-10),
        (np.float64([1 + 3 * 2**-11 - 2**-40]), lm.float16, 1 + 2**-10),
        (np.float64([-1 - 2**-8 - 2**-40]), lm.bfloat16, -1 - 2**-7),
        (np.int32([2**30 + 2**22 + 1]), lm.bfloat16, 2**30 + 2**23),
        (np.int64([-(2**62) - 2**54 - 1]), lm.bfloat16, -(2**62) - 2**55),
    ]
    pairs = {}
    for at, (x, to, value) in enumerate(cases):
        pairs[at, "on the device"] = tensor(x).astype(to), np.array([value]).astype(to)
        pairs[at, "on the host"] = lm.asarray(x, to), np.array([value]).astype(to)
    assert_all_same(pairs)


def test_half_precision_rounds_after_each_fused_operation(device):
    halves = [np.array([1, 3, 0.1], dtype) for dtype in (lm.float16, lm.bfloat16)]
    big = [np.array(4096, x.dtype) for x in halves]
    pairs = zip(halves, big, strict=True)
    assert_all_same({x.dtype: (tensor(x) + 4096 - 4096, x + n - n) for x, n in pairs})


def test_bitcast_keeps_the_bits(device):
    pairs = {}
    for group in (
        (lm.int8, lm.uint8),
        (lm.int16, lm.uint16, lm.float16, lm.bfloat16),
        (lm.int32, lm.uint32, lm.float32),
        (lm.int64, lm.uint64, lm.float64),
    ):
        for source, to in itertools.permutations(_offered(device, group), 2):
            x = np.frombuffer(b"\x31" * 8 + b"\xc2" * 8 + b"\x00" * 8 + b"\xab" * 8, source)[-16:]
            pairs[source, to] = bitcast(tensor(x), to), x.view(to)
    assert_all_same(pairs)


def test_integers_promote_as_in_numpy():
    for first, second in itertools.product([lm.bool, *INTEGERS], repeat=2):
        a, b = lm.ones(2, first), lm.ones(2, second)
        if (expected := np.promote_types(first, second)).kind == "f":
            with pytest.raises(TypeError, match=f"{first} and {second}"):
                a + b
        else:
            assert (a + b).dtype == expected


@pytest.mark.parametrize(
    ("first", "second", "result"),
    [
        (lm.float16, lm.int8, lm.float16),
        (lm.float16, lm.int16, lm.float32),
        (lm.float16, lm.bfloat16, lm.float32),
        (lm.bfloat16, lm.bool, lm.bfloat16),
        (lm.float32, lm.int64, lm.float32),
        (lm.float32, lm.float64, lm.float64),
    ],
    ids=str,
)
def test_float64_only_comes_from_a_float64_operand(first, second, result):
    a, b = lm.ones(2, first), lm.ones((), second)
    assert (a * b).dtype is (b * a).dtype is lm.where(True, a, b).dtype is result


@each_dtype(ALL_DTYPES)
def test_python_scalars_are_weak(dtype):
    x = lm.ones(2, dtype)
    assert (x * True).dtype is dtype
    assert (x * 2).dtype is (2 * x).dtype is (lm.int64 if dtype is lm.bool else dtype)
    real = dtype if dtype.is_float else lm.float32
    assert (x * 2.5).dtype is (x / 2).dtype is lm.exp(x).dtype is real
    assert (x < 2.5).dtype is lm.bool


def test_numpy_scalars_are_weak_and_its_arrays_stay_lazy():
    x = lm.ones(2, lm.int8)
    assert (x + np.int16(1)).dtype is lm.int8
    assert isinstance(np.ones(2, np.float16) * x, lm.Tensor)
    assert lm.add(1, 2).dtype is lm.int64
    assert lm.add(1, 2**40).dtype is lm.int64


@pytest.mark.parametrize(
    ("error", "message", "action"),
    [
        (OverflowError, "300 is out of range for uint8", lambda: lm.ones(2, lm.uint8) + 300),
        (OverflowError, "-1 is out of range", lambda: lm.ones(2, lm.uint32) * -1),
        (TypeError, "not defined for float32", lambda: lm.ones(2) & lm.ones(2)),
        (TypeError, "not defined for float32", lambda: lm.ones(2) << 1),
        (TypeError, "not defined for bool", lambda: -lm.ones(2, bool)),
        (TypeError, "unsupported operand", lambda: lm.ones(2) + "1"),
        (TypeError, "no dtype datetime64", lambda: lm.ones(2).astype(np.datetime64)),
        (TypeError, "in place in int64", lambda: lm.ones(2, int).__iadd__(0.5)),
        (ValueError, r"\(2, 3\) and \(4,\)", lambda: lm.ones((2, 3)) + lm.ones(4)),
        (ValueError, r"\(2,\) and \(3,\)", lambda: lm.where(lm.ones(2) > 0, lm.ones(3), 0)),
        (ValueError, "ambiguous", lambda: bool(lm.ones(2))),
    ],
)
def test_wrong_operands_are_refused_at_once(error, message, action):
    with pytest.raises(error, match=message):
        action()
