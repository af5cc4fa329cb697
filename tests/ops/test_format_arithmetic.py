"""Posits against softposit and their definition, and fixed point against exact integers."""

import functools
import math
import operator
from fractions import Fraction

import numpy as np

import lazyml as lm
from lazyml.ir.dtypes import Posit
from tests.support.comparing import assert_all_same, each_dtype, needs
from tests.support.formats import (
    FIXED8,
    FIXED16,
    FIXED32,
    POSIT8,
    POSIT16,
    POSIT32,
    Softposit,
    exact_value,
    from_patterns,
    nearest_pattern,
    pattern_pairs,
    patterns_of,
)

OPERATORS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}


@functools.cache
def softposit_results(dtype):
    x, y = pattern_pairs(dtype, 16384)
    oracle = Softposit(dtype)
    return {n: oracle.apply(n, x, y) for n in OPERATORS} | {"sqrt": oracle.apply("sqrt", x)}


def arithmetic(x, y, dtype):
    a, b = from_patterns(x, dtype), from_patterns(y, dtype)
    results = {name: function(a, b) for name, function in OPERATORS.items()} | {"sqrt": lm.sqrt(a)}
    return {name: patterns_of(result) for name, result in results.items()}


@each_dtype([POSIT8, lm.posit(8, 2), POSIT16, POSIT32])
def test_posit_arithmetic_equals_softposit(device, dtype):
    needs(device, dtype.word)
    actual = arithmetic(*pattern_pairs(dtype, 16384), dtype)
    assert_all_same({n: (actual[n], wanted) for n, wanted in softposit_results(dtype).items()})


@each_dtype([POSIT8, POSIT16, POSIT32])
def test_posit_conversion_equals_softposit(device, rng, dtype):
    needs(device, dtype.word, lm.float64)
    oracle, patterns = (
        Softposit(dtype),
        np.unique(pattern_pairs(dtype, 16384)[0])[:: dtype.nbits // 8],
    )
    exact = oracle.decode(patterns)
    ties = (exact + oracle.decode(patterns + 1)) / 2
    spread = rng.normal(size=500) * 10.0 ** rng.integers(-40, 38, 500)
    x = np.r_[exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), spread, np.inf, -0.0]
    single, whole = x.astype(np.float32), rng.integers(-(2**31), 2**31, 500) >> np.arange(500) % 32
    posits = from_patterns(patterns, dtype)
    with np.errstate(over="ignore"):
        assert_all_same(
            {
                "read": (posits, exact),
                "to float64": (posits.astype(lm.float64), exact),
                "to float32": (posits.astype(lm.float32), exact.astype(np.float32)),
                "to float16": (posits.astype(lm.float16), exact.astype(np.float16)),
                "to int32": (posits.astype(lm.int32), lm.asarray(exact, lm.int32).numpy()),
                "to posit8": (patterns_of(posits.astype(POSIT8)), Softposit(POSIT8).encode(exact)),
                "on the host": (patterns_of(lm.asarray(x, dtype)), oracle.encode(x)),
                **{
                    f"from {values.dtype}": (
                        patterns_of(lm.asarray(values, values.dtype).astype(dtype)),
                        oracle.encode(values.astype(np.float64)),
                    )
                    for values in (x, single, whole.astype(np.int32))
                },
            }
        )


@functools.cache
def exact_results(dtype):
    x, y = pattern_pairs(dtype, 300)
    is_posit = isinstance(dtype, Posit)

    @functools.cache
    def value(pattern):
        return exact_value(pattern, dtype)

    def result(name, a, b):
        undefined = (name == "div" and b == 0) or (name == "sqrt" and a < 0)
        if is_posit and (undefined or dtype.lowest_pattern in (a, b)):
            return dtype.lowest_pattern
        if undefined:
            return nearest_pattern(a * 2**40 if name == "div" else 0, dtype)
        if name == "sqrt":
            return nearest_pattern(Fraction(math.isqrt(int(value(a) * 4**600)), 2**600), dtype)
        return nearest_pattern(OPERATORS[name](value(a), value(b)), dtype)

    result = functools.cache(result)
    columns = {name: (x.tolist(), y.tolist()) for name in OPERATORS} | {"sqrt": (x.tolist(),) * 2}
    expected = {n: [result(n, *pair) for pair in zip(*columns[n], strict=True)] for n in columns}
    return x, y, {name: np.array(values, dtype.storage) for name, values in expected.items()}


@each_dtype(
    [
        *(lm.posit(*size) for size in ((3, 1), (5, 4), (16, 0), (19, 3), (32, 0))),
        *(lm.fixed(*size) for size in ((5, 0), (12, 7), (16, 15), (32, 16), (32, 31))),
    ]
)
def test_arithmetic_is_the_exact_result_rounded_once(device, dtype):
    needs(device, dtype.word)
    x, y, expected = exact_results(dtype)
    actual = arithmetic(x, y, dtype)
    assert_all_same({name: (actual[name], expected[name]) for name in expected})


@each_dtype([FIXED8, FIXED32])
def test_conversion_to_fixed_point_rounds_to_even_and_saturates(device, rng, dtype):
    needs(device, dtype.word)
    steps = np.r_[np.arange(-9, 10) / 2, rng.normal(size=99) * 10.0 ** rng.integers(-30, 30, 99)]
    x = np.r_[steps * dtype.smallest, np.inf, -np.inf, np.nan].astype(np.float32)
    limits = dtype.lowest_pattern, dtype.highest_pattern
    expected = np.clip(np.rint(np.nan_to_num(x).astype(float) / dtype.smallest), *limits)
    converted = lm.asarray(x).astype(dtype)
    whole = np.int32([0, 3, -8, 8, -9, 2**31 - 1, -(2**31)])
    assert_all_same(
        {
            "on the device": (converted, expected * dtype.smallest),
            "on the host": (lm.asarray(x, dtype), expected * dtype.smallest),
            "truncated": (converted.astype(lm.int32), np.int32(expected * dtype.smallest)),
            "integers": (
                lm.asarray(whole).astype(dtype),
                np.clip(whole / dtype.smallest, *limits) * dtype.smallest,
            ),
        }
    )


@each_dtype([POSIT8, POSIT16, FIXED8, FIXED16, FIXED32, lm.fixed(32, 31)])
def test_sums_and_products_accumulate_wide_and_round_once(device, rng, dtype):
    needs(device, lm.int64, lm.float64)
    sizes = np.array([0.01, 0.3, 1, 3, dtype.largest if "fixed" in dtype.name else 20])[:, None]
    a, b = (lm.asarray(rng.normal(size=(5, 37)) * sizes, dtype) for _ in range(2))
    left, right = (np.vectorize(Fraction)(x.numpy()) for x in (a, b))
    rounded = np.vectorize(lambda value: float(exact_value(nearest_pattern(value, dtype), dtype)))
    assert_all_same(
        {
            "sum": (a.sum(1), rounded(left.sum(1))),
            "mean": (a.mean(1), rounded(left.sum(1) / 37)),
            "cumsum": (a.cumsum(1), rounded(left.cumsum(1))),
            "max": (a.max(1), rounded(left.max(1))),
            "matmul": (a @ b.T, rounded(left @ right.T)),
        }
    )


def test_each_fused_operation_rounds(device):
    posits, steps = lm.asarray([0.25, 5], POSIT8), lm.asarray([0.0625, 7], FIXED8)
    results = [(posits + 16) - 16, steps * 0.25 * 4, (steps + 4) - 4]
    assert len(lm.schedule(*results).kernels) == 1
    lm.realize(*results)
    assert [result.tolist() for result in results] == [[0, 8], [0, 7], [0.0625, 3.9375]]
