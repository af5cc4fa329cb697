import numpy as np
from numpy.testing import assert_array_equal

import lazyml as lm


def test_a_write_to_a_buffer_that_nothing_else_holds_copies_nothing(device):
    x = lm.asarray(np.zeros((256, 256)), lm.float32)
    x[3] = 1
    assert len(lm.schedule(x).kernels) == 1
    lm.reset_peak_bytes()
    before = lm.stats().peak_bytes
    x.realize()
    x += 1
    x.realize()
    assert lm.stats().peak_bytes - before < x.nbytes
    assert_array_equal(x.numpy()[:, 0], 1 + (np.arange(256) == 3))


def test_a_buffer_that_is_still_held_is_left_alone(device):
    x = lm.asarray(np.zeros((4, 4)), lm.float32)
    earlier, doubled = x.copy(), x * 2
    x[3] = 1
    assert x.numpy().sum() == 4 and not earlier.numpy().any() and not doubled.numpy().any()
