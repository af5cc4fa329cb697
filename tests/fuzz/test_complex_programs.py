"""Random programs over Gaussian integers, on which every order of operations is exact."""

import numpy as np
import pytest

import lazyml as lm
from tests.support.comparing import assert_all_same

SIDE = 4


def written(m, a, b):
    a = m.copy(a)
    a[1:3] = b[::2] * 1j
    return a


def paired(m, a, b):
    pairs = m.stack([m.real(a) * m.imag(b), m.imag(a)], -1)
    return pairs.sum(-1) + 1j * (pairs * pairs.max(-1, keepdims=True))[..., 1] + b


STEPS = [
    lambda m, a, b: a * b,
    lambda m, a, b: a * m.conj(b) - a,
    lambda m, a, b: a + b[1] * b[:, :1],
    lambda m, a, b: a.T - b[::-1],
    lambda m, a, b: a[1, 2] * b,
    lambda m, a, b: a @ b,
    lambda m, a, b: a + m.real(b[:1]) @ b,
    lambda m, a, b: a - b.sum(1, keepdims=True),
    lambda m, a, b: m.cumsum(a, 1) + m.imag(b),
    lambda m, a, b: m.where(m.real(a) > m.imag(b), a, b),
    lambda m, a, b: m.concatenate([a[:, 1:], b[:, :1]], 1),
    lambda m, a, b: a[[3, 0, 0, 1]] + b.reshape(2, -1).T.reshape(SIDE, SIDE),
    written,
    paired,
]


def check(seed):
    rng = np.random.default_rng(seed)
    arrays = list(
        rng.integers(-1, 2, (3, SIDE, SIDE, 2)).astype(np.float32).view(np.complex64)[..., 0]
    )
    tensors = list(map(lm.asarray, arrays))
    for _ in range(9):
        step, (a, b) = STEPS[rng.integers(len(STEPS))], rng.integers(-3, 0, 2)
        if abs(value := step(np, arrays[a], arrays[b])).max() < 200:
            arrays.append(value.astype(np.complex64))
            tensors.append(step(lm, tensors[a], tensors[b]))
    kept = {
        (seed, at): (tensors[at], arrays[at]) for at in (-1, *rng.integers(len(arrays), size=2))
    }
    del tensors  # so that the plan may overwrite the others
    assert_all_same(kept)


def test_on_the_host():
    for seed in range(40):
        check(seed)


@pytest.mark.slow
def test_in_kernels(device):
    for seed in range(100, 106):
        check(seed)
