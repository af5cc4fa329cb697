"""Where this package's randomness comes from: a generator that was given, or `lm.random`."""

from __future__ import annotations

import numpy as np

from lazyml import random

#: A seed, or a NumPy generator. None stands for the stream that `lm.random.seed` restarts.
GeneratorLike = np.random.Generator | int | None


def as_generator(generator: GeneratorLike) -> np.random.Generator | None:
    return None if generator is None else np.random.default_rng(generator)


def draw(generator: np.random.Generator | None) -> np.random.Generator:
    """The generator for one epoch's choices."""
    if generator is not None:
        return generator
    return np.random.default_rng(random.randint(1 << 12, size=6).tolist())
