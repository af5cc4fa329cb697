"""What the tests of `vmap`, `checkpoint` and forward mode share."""

import numpy as np

import lazyml as lm
from lazyml import trees


def normal(rng, *shape, requires_grad=False):
    return lm.asarray(rng.standard_normal(shape, np.float32), requires_grad=requires_grad)


def leaves_of(tree):
    leaves = []
    trees.flatten(tree, leaves)
    return leaves


def assert_close(found, expected, tolerance=1e-4):
    """For trees of tensors, which are computed together."""
    found, expected = leaves_of(found), leaves_of(expected)
    lm.realize(*(x for x in found + expected if isinstance(x, lm.Tensor)))
    for ours, theirs in zip(found, expected, strict=True):
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        assert ours.shape == theirs.shape
        scale = np.abs(theirs).max(initial=1)
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance * scale / 10)


def derivatives(result, inputs, order):
    """The result, the gradients of a weighted sum of it, then again of those, and so on."""
    rng, results = np.random.default_rng(1), leaves_of(result)
    inputs, found = [x for x in inputs if x.requires_grad], results
    for level in range(order if inputs else 0):
        total = sum(lm.real(x * x * normal(rng, *x.shape)).sum() for x in found if x.requires_grad)
        found = lm.autograd.grad(total, inputs, create_graph=level + 1 < order, allow_unused=True)
        found = [lm.zeros_like(x) if g is None else g for g, x in zip(found, inputs, strict=True)]
        results = results + found
    return results


def looped(function, in_axes):
    """What `vmap` should give, for axes that are 0 or None."""

    def each(*args):
        pairs = list(zip(args, in_axes, strict=True))
        count = next(len(x) for x, axis in pairs if axis == 0)
        runs = [function(*(x if a is None else x[n] for x, a in pairs)) for n in range(count)]
        return [lm.stack(parts) for parts in zip(*map(leaves_of, runs), strict=True)]

    return each


class Cube(lm.autograd.Function):
    """Its gradient is twice the true one, so a test can tell that the rule was used."""

    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x, scale)
        return x**3 * scale

    @staticmethod
    def backward(ctx, gradient):
        x, scale = ctx.saved_tensors
        return 6 * x * x * scale * gradient, (2 * x**3 * gradient).sum()


def replayed(function, *args):
    """The result of a call that runs none of the function's Python."""
    captured = lm.capture(function)
    for _ in range(4):
        result = captured(*args)
    assert captured.replay_count
    return result


def peak_of(work):
    """The most memory that it takes to compute the tensors of `work()`, and those tensors."""
    lm.synchronize()
    before = lm.stats().bytes_in_use
    lm.reset_peak_bytes()
    result = work()
    lm.realize(*result)
    return lm.stats().peak_bytes - before, result
