import numpy as np
import pytest


@pytest.fixture
def floats(rng):
    return lambda *shape: rng.normal(size=shape).astype(np.float32)


@pytest.fixture
def codes(rng):
    def draw(*shape, dtype=np.uint8):
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)

    return draw
