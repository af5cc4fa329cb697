import numpy as np
import pytest

import lazyml as lm
from tests.support.comparing import (
    INTEGERS,
    assert_all_same,
    assert_like_numpy,
    each_dtype,
    needs,
    tensor,
)

COMPARISONS = "equal not_equal less less_equal greater greater_equal maximum minimum".split()
BITWISE = "bitwise_and bitwise_or bitwise_xor".split()


def operands(rng, dtype):
    """All pairs of edge cases, then random pairs of every length."""
    edges = [0, 1, 2, 3, 7, -1, -2, -7, dtype.bits - 1, dtype.bits, 32, 33, 64, 100]
    edges += [dtype.lowest, dtype.lowest + 1, dtype.highest]
    edges = np.array([edge % (1 << 64) for edge in edges], np.uint64).astype(dtype)
    x, y = np.frombuffer(rng.bytes(2 * 500 * dtype.itemsize), dtype).reshape(2, 500)
    y = y >> rng.integers(0, dtype.bits, 500).astype(dtype)
    return np.r_[np.repeat(edges, len(edges)), x], np.r_[np.tile(edges, len(edges)), y]


def _pairs(names, *arrays):
    tensors = [tensor(array) for array in arrays]
    with np.errstate(all="ignore"):
        return {name: (getattr(lm, name)(*tensors), getattr(np, name)(*arrays)) for name in names}


@each_dtype(INTEGERS)
def test_integer_functions_equal_numpys(device, rng, dtype):
    needs(device, dtype)
    x, y = operands(rng, dtype)
    binary = "add subtract multiply floor_divide remainder fmod".split()
    binary += [*COMPARISONS, *BITWISE, "bitwise_left_shift", "bitwise_right_shift"]
    unary = "negative positive abs sign square bitwise_invert isnan isinf isfinite".split()
    pairs = _pairs(binary, x, y) | _pairs(unary, x) | _pairs(["pow"], x, y & dtype.highest)
    assert_all_same(
        pairs | {name: (getattr(lm, name)(x), x) for name in ("floor", "ceil", "round")}
    )


def test_boolean_functions_equal_numpys(device):
    x, y = np.array([[False, False, True, True], [False, True, False, True]])
    binary = ["add", "multiply", "logical_and", "logical_or", "logical_xor", *COMPARISONS, *BITWISE]
    assert_all_same(_pairs(binary, x, y) | _pairs(["abs", "bitwise_invert", "logical_not"], x))


def test_a_narrow_integer_wraps_between_fused_operations(device):
    cases = [
        lambda xp, x, y: (x + x) // 2,
        lambda xp, x, y: x * 3 > 0,
        lambda xp, x, y: -x >> 1,
        lambda xp, x, y: (y - 200) % 7,
        lambda xp, x, y: ~y // 3,
        lambda xp, x, y: (y << 3) >> 3,
    ]
    assert_like_numpy(cases, np.int8([100, -128, 127, 3]), np.uint8([0, 255, 130, 3]))


def test_a_negative_integer_exponent_gives_the_truncated_quotient(device):
    base, exponent = lm.asarray([1, -1, -1, 2, -2, 0]), lm.asarray([-3, -3, -2, -1, -1, -1])
    assert (base**exponent).tolist() == [1, -1, 1, 0, 0, 0]
    with pytest.raises(ValueError, match="negative powers"):
        base**-1


def test_integers_round_to_even_tens_without_overflow(device):
    x = [-125, -115, -50, 5, 15, 25, 51, 99, 124]
    expected = {n: np.int8([round(value, n) for value in x]) for n in (-1, -2, -3)}
    assert_all_same({n: (lm.round(np.int8(x), n), wanted) for n, wanted in expected.items()})


def test_an_integer_beyond_the_dtype_still_compares_and_clips(device):
    cases = [
        lambda xp, x: x < 300,
        lambda xp, x: x == 256,
        lambda xp, x: x != -1,
        lambda xp, x: -1 >= x,
        lambda xp, x: xp.clip(x, -5, 300),
        lambda xp, x: xp.clip(x, 3, 200),
    ]
    assert_like_numpy(cases, np.uint8([0, 255, 130]))
