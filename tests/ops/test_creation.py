import numpy as np
import pytest

import lazyml as lm
from tests.support.comparing import ALL_DTYPES, assert_all_same, assert_same, whole_numbers


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (True, lm.bool),
        ([1, 2], lm.int64),
        ([1, 2**31], lm.int64),
        ([-(2**31) - 1], lm.int64),
        (2**63, lm.uint64),
        (range(3), lm.int64),
        ([[1, 2.5]], lm.float32),
        ([], lm.float32),
        (np.ones(2), lm.float64),
        (np.ones(2, np.int64), lm.int64),
        (np.float16(2), lm.float16),
    ],
    ids=str,
)
def test_host_values_get_the_default_dtype(value, dtype):
    assert_same(lm.asarray(value), np.asarray(value, dtype))


def test_every_dtype_travels_to_the_device_and_back(device, rng):
    pairs = {}
    for dtype in (dtype for dtype in ALL_DTYPES if dtype in device.capabilities.dtypes):
        x = whole_numbers(rng, (3, 5), dtype)
        pairs[dtype, "array"] = lm.asarray(x, dtype), x
        pairs[dtype, "full"] = lm.full(3, 3, dtype), np.full(3, 3).astype(dtype)
        pairs[dtype, "ones"] = lm.ones(3, dtype), np.ones(3, dtype)
    assert_all_same(pairs)


def test_any_strides_and_byte_order_are_read(device, rng):
    x = whole_numbers(rng, (4, 6))
    for source in (x.T, x[::-1, ::2], x.astype(">f4"), np.broadcast_to(x[0], (2, 6)), x[:0]):
        assert_same(lm.asarray(source), source.astype(np.float32))


def test_lists_of_tensors_are_stacked(device):
    x = lm.asarray([1.0, 2.0])
    assert_same(lm.asarray([[x[0], 5], [3, x[1]]]), np.float32([[1, 5], [3, 2]]))


def test_ranges_equal_numpys(device):
    pairs = {}
    for ends in ((7,), (2, 9), (9, -4, -2), (3, 3), (5, 1), (-(2**31), 2**31, 2**30)):
        pairs[ends] = lm.arange(*ends), np.arange(*ends)
    for ends in ((0, 1, 0.1), (2.5,), (1, -1, -0.3)):
        pairs[ends] = lm.arange(*ends), np.arange(*ends).astype(np.float32)
    for ends in ((0, 1, 7), (3, -3, 5, False), (1, 2, 1), (1, 2, 0)):
        pairs["linspace", ends] = lm.linspace(*ends), np.linspace(*ends).astype(np.float32)
    pairs["integers"] = lm.linspace(-3, 4, 5, dtype=lm.int16), np.linspace(-3, 4, 5, dtype=np.int16)
    pairs["float16"] = lm.arange(7, dtype=lm.float16), np.arange(7, dtype=np.float16)
    if lm.int64 in device.capabilities.dtypes:
        pairs["wide"] = lm.arange(2**40, 2**40 + 7), np.arange(2**40, 2**40 + 7)
    assert_all_same(pairs)


def test_filled_tensors_equal_numpys(device):
    x = np.ones((3, 4), np.int16)
    assert_all_same(
        {
            "zeros": (lm.zeros((3, 4)), np.zeros((3, 4), np.float32)),
            "no axes": (lm.ones(()), np.float32(1)),
            "full": (lm.full((3, 4), 7), np.full((3, 4), 7, np.int64)),
            "a row": (lm.full((3, 2), [1.5, np.nan]), np.full((3, 2), [1.5, np.nan], np.float32)),
            "zeros_like": (lm.zeros_like(x), np.zeros_like(x)),
            "ones_like": (lm.ones_like(x, bool), np.ones_like(x, bool)),
            "full_like": (lm.full_like(x, 2.7), np.full_like(x, 2.7)),
            **{k: (lm.eye(3, 4, k), np.eye(3, 4, k, np.float32)) for k in (0, 2, -1, 9)},
        }
    )


def test_a_filled_tensor_can_be_written(device):
    x = lm.zeros((2, 2))
    x[0, 1] = 3
    assert x.tolist() == [[0, 3], [0, 0]]


@pytest.mark.parametrize(
    ("error", "message", "action"),
    [
        (ValueError, "negative", lambda: lm.zeros((2, -1))),
        (TypeError, "integer", lambda: lm.zeros(2.5)),
        (ValueError, "step", lambda: lm.arange(0, 5, 0)),
        (ValueError, r"\(3,\).*\(2, 2\)", lambda: lm.full((2, 2), [1, 2, 3])),
        (ValueError, "inhomogeneous", lambda: lm.asarray([[1, 2], [3]])),
        (TypeError, "cannot make a tensor", lambda: lm.asarray("text")),
        (TypeError, "cannot make a tensor", lambda: lm.asarray([None])),
        (TypeError, "mask", lambda: lm.asarray(np.ma.masked_array([1], [True]))),
        (OverflowError, "300", lambda: lm.asarray([300], lm.uint8)),
        (OverflowError, "300", lambda: lm.full(2, 300.0, lm.uint8)),
        (OverflowError, "-1", lambda: lm.asarray([[2], [-1]], lm.uint64)),
    ],
)
def test_wrong_arguments_are_refused(error, message, action):
    with pytest.raises(error, match=message):
        action()


@pytest.mark.parametrize(("count", "endpoint"), [(0, True), (1, True), (7, True), (4, False)])
def test_linspace_takes_arrays_as_ends(count, endpoint):
    start = np.array([[0.1], [-3.0]])
    for stop, dtype in (([1.7, 2.0, 9.0], None), (2j, None), (8, np.int64)):
        made = lm.linspace(lm.asarray(start), stop, count, endpoint, dtype).numpy()
        expected = np.linspace(start, stop, count, endpoint, dtype=dtype)
        assert made.dtype == expected.dtype
        np.testing.assert_allclose(made, expected, rtol=1e-15, atol=1e-15)


def test_the_ends_of_linspace_have_gradients():
    assert lm.grad(lambda stop: lm.linspace(1, stop, 5).sum())(3.0).item() == 2.5
