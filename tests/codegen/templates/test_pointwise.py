import numpy as np
import pytest

import lazyml as lm


@pytest.mark.parametrize(
    ("shape", "axes", "dtype"),
    [
        ((256, 260), (1, 0), "float32"),
        ((251, 263), (1, 0), "int32"),
        ((3, 40, 23, 25), (0, 2, 3, 1), "float16"),
    ],
)
def test_a_large_transpose_is_copied_in_patches(device, rng, shape, axes, dtype):
    x = rng.integers(-999, 999, shape).astype(dtype)
    small = lm.ones(5).realize() + 1
    moved = lm.asarray(x).permute(*axes) + 1
    lm.realize(small, moved)
    np.testing.assert_array_equal(moved.numpy(), x.transpose(axes) + 1)
    assert small.tolist() == [2] * 5


def test_transposes_of_many_sizes_share_a_generic_kernel(vulkan, rng):
    for rows in range(257, 270, 2):
        x = rng.integers(999, size=(rows, 2 * rows + 1), dtype=np.uint32)
        np.testing.assert_array_equal((lm.asarray(x).T ^ 5).numpy(), x.T ^ 5)
