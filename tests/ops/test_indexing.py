import numpy as np
import pytest
from numpy import s_

import lazyml as lm
from tests.support.comparing import (
    assert_all_same,
    assert_like_numpy,
    each_dtype,
    needs,
    tensor,
    whole_numbers,
)

BLOCK = np.arange(60, dtype=np.float32).reshape(3, 4, 5)
ROWS, COLUMNS = np.int32([2, 0, -1, 0]), np.int32([[1], [-2]])
MASK = BLOCK[..., 0] % 3 == 0

BASIC = [
    s_[1],
    s_[-1, 2, 3],
    s_[:, 1:3],
    s_[::-1, ::2, 4:0:-3],
    s_[..., -2],
    s_[None, 1, ..., None, 1:],
    s_[-9:9, 3:1],
    s_[()],
]
ADVANCED = [
    s_[ROWS],
    s_[:, ROWS, 1:],
    s_[ROWS, COLUMNS],
    s_[ROWS, ::-2, COLUMNS],
    s_[1, :, ROWS],
    s_[..., None, ROWS.astype(np.int8)],
    s_[ROWS[:0]],
    s_[MASK],
    s_[MASK, 1:3],
    s_[:, MASK[0], ROWS[:2]],
    s_[BLOCK > 70],
    s_[True],
]


def _on_device(key):
    return tuple(map(tensor, key)) if isinstance(key, tuple) else tensor(key)


def test_reads_equal_numpys(device):
    x = tensor(BLOCK)
    assert_all_same({str(key): (x[_on_device(key)], BLOCK[key]) for key in BASIC + ADVANCED})


def test_host_arrays_and_lists_index_too():
    x = tensor(BLOCK)
    keys = [*ADVANCED, s_[[0, 2], [1, 3]], s_[[True, False, True]], s_[np.int64(1)], s_[[]]]
    assert_all_same({str(key): (x[key], BLOCK[key]) for key in keys})


def test_writes_equal_numpys_and_the_last_duplicate_wins(device):
    pairs = {}
    for key in BASIC + ADVANCED:
        x, expected = tensor(BLOCK), BLOCK.copy()
        values = -np.arange(BLOCK[key].size, dtype=np.float32).reshape(BLOCK[key].shape)
        x[_on_device(key)], expected[key] = tensor(values), values
        pairs[str(key)] = x, expected
    assert_all_same(pairs)


@each_dtype([lm.bool, lm.uint8, lm.bfloat16, lm.int64])
def test_a_write_leaves_its_neighbours_alone(device, rng, dtype):
    needs(device, dtype)
    expected = whole_numbers(rng, (3, 7), dtype)
    x = tensor(expected)
    for array, index in ((x, tensor(ROWS[:2])), (expected, ROWS[:2])):
        array[1, 1::2] = 0
        array[index, 3] = 1
    assert_all_same({"": (x, expected)})


def test_updates_in_place_equal_numpys(device):
    x, expected = tensor(BLOCK), BLOCK.copy()
    for array, rows in ((x, tensor(ROWS)), (expected, ROWS)):
        array[rows] += 100
        array[:, 1:] *= array[:, :-1]
        array[array > 5000] = -1
        array[0, 0, 0], array[1, 1, 1] = array[1, 1, 1], array[0, 0, 0]
        array[2] = [1, 2, 3, 4, 5]
    assert_all_same({"": (x, expected)})


def test_take_equals_numpys(device, rng):
    cases = [
        lambda xp, x, rows, order: xp.take(x, rows),
        lambda xp, x, rows, order: xp.take(x, rows.reshape(2, 2), axis=1),
        lambda xp, x, rows, order: xp.take(x, 2, axis=-1),
        lambda xp, x, rows, order: xp.take_along_axis(x, order, axis=2),
        lambda xp, x, rows, order: xp.take_along_axis(x[:1], order, axis=2),
        lambda xp, x, rows, order: xp.take_along_axis(x, order[:, :1], axis=2),
    ]
    assert_like_numpy(cases, BLOCK, ROWS, rng.integers(-5, 5, (3, 4, 2), np.int32))


def test_nonzero_equals_numpys(device):
    for actual, expected in zip(lm.nonzero(MASK), np.nonzero(MASK), strict=True):
        assert actual.tolist() == expected.tolist()


@pytest.mark.parametrize("index", [np.int32([-4]), np.uint32([2**32 - 1]), np.int64([2**32 + 1])])
def test_a_write_out_of_range_on_the_device_raises_at_the_read(device, index):
    needs(device, lm.asarray(index, device="numpy").dtype)
    x = lm.asarray([5, 6, 7])
    x[tensor(index)] = 0
    with pytest.raises(IndexError, match="out of range"):
        x.numpy()


@pytest.mark.parametrize(
    ("message", "key"),
    [
        ("index 3 is out of range for axis 0", s_[3]),
        ("index -5 is out of range for axis 1", s_[:, [0, -5]]),
        ("too many", s_[0, 0, 0, 0]),
        ("one ellipsis", s_[..., ...]),
        ("no index", s_[1.5]),
        ("not float", s_[np.ones(2)]),
        (r"\(2,\) does not fit", s_[np.ones(2, bool)]),
        (r"\(2,\) and \(3,\)", s_[[0, 1], [0, 1, 2]]),
    ],
)
def test_wrong_indices_are_refused_at_once(message, key):
    with pytest.raises(IndexError, match=message):
        tensor(BLOCK)[key]


def test_a_value_that_does_not_fit_is_refused_with_both_shapes():
    with pytest.raises(ValueError, match=r"\(3,\).*\(4, 5\)"):
        tensor(BLOCK)[0] = lm.ones(3)


@pytest.mark.parametrize("shape", [(0,), (0, 0), (3, 0), (0, 2)])
def test_an_empty_axis_of_a_mask_fits_any(shape):
    x, mask = lm.ones((3, 2, 4)), np.zeros(shape, bool)
    for key in (mask, lm.asarray(mask)):
        assert x[key].numpy().shape == x.numpy()[mask].shape
        x[key] = 5
    assert x.sum().item() == 24
    with pytest.raises(IndexError, match="does not fit"):
        x[lm.zeros((0, 5), bool)]
