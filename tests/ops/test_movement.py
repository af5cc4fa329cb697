"""Rearranging, joining and splitting."""

import numpy as np
import pytest

import lazyml as lm
from tests.support.comparing import (
    assert_all_same,
    assert_like_numpy,
    each_dtype,
    tensor,
    whole_numbers,
)

BLOCK = np.arange(60, dtype=np.float32).reshape(3, 4, 5)


def test_views_equal_numpys(device):
    cases = [
        lambda xp, x: x.reshape(6, -1),
        lambda xp, x: x.T,
        lambda xp, x: x.mT.reshape(-1),
        lambda xp, x: xp.permute_dims(x, (1, -1, 0)).reshape(10, 6).T,
        lambda xp, x: xp.swapaxes(x, 0, -1),
        lambda xp, x: xp.moveaxis(x, (0, 1), (-1, 0)),
        lambda xp, x: xp.expand_dims(x, (0, -1)).squeeze(0),
        lambda xp, x: xp.squeeze(x[:1, :, :1]),
        lambda xp, x: xp.flip(x),
        lambda xp, x: xp.flip(x.T, (0, 2)).flatten(),
        lambda xp, x: xp.broadcast_to(x[:, :1], (2, 3, 2, 5)),
        lambda xp, x: x[:, :1] * x[0] - x[:, :, :1],
        lambda xp, x: x[:0].reshape(5, 0, 7).T,
        lambda xp, x: x[1, 1, 1:2].reshape(()),
    ]
    assert_like_numpy(cases, BLOCK)


def test_padding_equals_numpys(device):
    cases = [
        lambda xp, x: xp.pad(x, 1),
        lambda xp, x: xp.pad(x + 1, ((0, 2), (3, 0)), constant_values=-np.inf),
        lambda xp, x: xp.pad(x, (1, 2), constant_values=((1, 2), (3, 4))),
        lambda xp, x: xp.pad(1 / x, 1)[::-1, 1:].T,
        lambda xp, x: xp.pad(x[:0], 2, constant_values=7),
        lambda xp, x: xp.pad(x > 7, 1, constant_values=True),
        lambda xp, x: xp.pad(x, (2, 9), "edge"),
        lambda xp, x: xp.pad(x, (2, 9), "reflect"),
        lambda xp, x: xp.pad(x, (2, 9), "symmetric"),
        lambda xp, x: xp.pad(x, (2, 9), "wrap"),
    ]
    assert_like_numpy(cases, 2 ** BLOCK[0])


@each_dtype([lm.bool, lm.int8, lm.float16, lm.float32])
def test_joining_equals_numpys(device, rng, dtype):
    cases = [
        lambda xp, x, y: xp.concat([x, y, x], axis=1),
        lambda xp, x, y: xp.concat([x.T, y.T[:0], y.T]),
        lambda xp, x, y: xp.concat([x, y], axis=None)[::-3],
        lambda xp, x, y: xp.stack([x[:, :3], y], axis=-1),
    ]
    assert_like_numpy(cases, whole_numbers(rng, (3, 8), dtype), whole_numbers(rng, (3, 3), dtype))


def test_joining_promotes_and_takes_more_pieces_than_a_kernel_has_buffers(device):
    pieces = [np.full(2, at, np.int16 if at % 2 else np.uint8) for at in range(40)]
    assert_all_same({"": (lm.concat([tensor(piece) for piece in pieces]), np.concat(pieces))})


def test_splitting_equals_numpys(device):
    splits = [
        lambda xp, x: xp.split(x, 2, axis=1),
        lambda xp, x: xp.split(x, [1, 1, 9], axis=-1),
        lambda xp, x: xp.array_split(x, 2),
        lambda xp, x: xp.unstack(x, axis=0),
    ]
    x, pairs = tensor(BLOCK), {}
    for number, split in enumerate(splits):
        for at, pair in enumerate(zip(split(lm, x), split(np, BLOCK), strict=True)):
            pairs[number, at] = pair
    assert_all_same(pairs)


@pytest.mark.parametrize(
    ("error", "message", "action"),
    [
        (ValueError, r"\(3, 4, 5\).*\(7, -1\)", lambda x: x.reshape(7, -1)),
        (ValueError, r"\(-1, -1\)", lambda x: x.reshape(-1, -1)),
        (ValueError, "swapaxes", lambda x: x.transpose(0, 1)),
        (ValueError, "repeated", lambda x: x.permute(0, 0, 1)),
        (IndexError, "axis 3", lambda x: x.swapaxes(0, 3)),
        (ValueError, "extent 1", lambda x: x.squeeze(0)),
        (ValueError, r"\(3, 4, 5\).*\(4, 5\)", lambda x: lm.broadcast_to(x, (4, 5))),
        (ValueError, "negative", lambda x: lm.pad(x, -1)),
        (ValueError, "no mode 'best'", lambda x: lm.pad(x, 1, "best")),
        (ValueError, r"\(3, 4, 5\) and \(5, 4, 3\)", lambda x: lm.concat([x, x.T])),
        (ValueError, r"\(3, 4, 5\) and \(4, 5\)", lambda x: lm.stack([x, x[0]])),
        (ValueError, "no tensors", lambda x: lm.concat([])),
        (ValueError, "2 equal sections", lambda x: lm.split(x, 2)),
    ],
)
def test_wrong_shapes_are_refused_at_once(error, message, action):
    with pytest.raises(error, match=message):
        action(lm.asarray(BLOCK))
