"""Makes a backward pass part of some work."""

import numpy as np

import lazyml as lm


def with_gradients(function, *operands):
    """The result, and the gradients of a weighted sum of it."""
    result = function(*operands)
    weights = np.resize(np.random.default_rng(0).standard_normal(1009, np.float32), result.shape)
    return [result, *lm.autograd.grad(result, operands, lm.asarray(weights, result.dtype))]
