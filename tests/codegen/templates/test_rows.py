"""Row kernels with the teams of a real GPU, which a software driver gets only on request."""

import numpy as np
import pytest

import lazyml as lm
import lazyml.nn.functional as F
from tests.support.devices import variant


@pytest.fixture(scope="module")
def busy():
    return variant("vulkan", emulated=False, compute_units=1)


@pytest.mark.parametrize("length", [3, 7, 9, 33, 333, 4099])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_many_rows_of_odd_length(busy, rng, length, dtype):
    x = rng.integers(-4, 5, (9001 // length + 1, length)).astype(dtype)
    powers = np.exp(x.astype(np.float64))
    with lm.default_device(busy):
        np.testing.assert_array_equal(lm.asarray(x).sum(-1).numpy(), x.sum(-1, dtype=np.float64))
        found = F.softmax(lm.asarray(x), -1).numpy()
    limits = np.finfo(dtype)
    expected = powers / powers.sum(-1, keepdims=True)
    np.testing.assert_allclose(found, expected, max(limits.eps, 1e-5), limits.smallest_subnormal)
