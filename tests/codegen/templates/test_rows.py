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


@pytest.mark.parametrize(("length", "dtype"), [(8193, "f4"), (8202, "f2"), (40_003, "f4")])
def test_long_rows_of_odd_length_are_loaded_in_vectors(vulkan, rng, length, dtype):
    x, weight = rng.normal(size=(5, length)).astype(dtype), rng.normal(size=length).astype(dtype)
    tensor = lm.asarray(x)
    found = (tensor - tensor.max(1, keepdims=True)) * lm.asarray(weight)
    (kernel,) = lm.schedule(found).kernels
    assert "in0_vector" in kernel.source or "in0_words" in kernel.source
    np.testing.assert_array_equal(found.numpy(), (x - x.max(1, keepdims=True)) * weight)
    whole = lm.asarray((x * 9).astype(np.int32))
    np.testing.assert_array_equal(whole.sum(1).numpy(), (x * 9).astype(np.int32).sum(1))
