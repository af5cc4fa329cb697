"""`jvp`, `vjp`, `jacobian` and `hessian`, and their compositions, against `torch.func`."""

import numpy as np
import pytest
import torch
from torch import func

import lazyml as lm
import lazyml.nn.functional as F
from lazyml import nn
from tests.autograd.test_gradient_rules import STRUCTURES, TF
from tests.support.transforms import Cube, assert_close, leaves_of, normal, peak_of, replayed

CASES = {
    **STRUCTURES,
    "convolution and pooling": (
        lambda x, w: F.max_pool2d(F.conv2d(x, w), 2),
        lambda x, w: TF.max_pool2d(TF.conv2d(x, w), 2),
        [(1, 2, 5, 5), (3, 2, 2, 2)],
    ),
    "batch norm": (
        lambda x, w: F.batch_norm(x, None, None, w, training=True),
        lambda x, w: TF.batch_norm(x, None, None, w, training=True),
        [(5, 3), (3,)],
    ),
    "attention": (
        F.scaled_dot_product_attention,
        lambda q, k, v: (q @ k.mT / 2).softmax(-1) @ v,
        [(1, 2, 3, 4)] * 3,
    ),
    "fourier": (lambda x: lm.fft.rfft(x * x), lambda x: torch.fft.rfft(x * x), [(2, 7)]),
    "solve": (
        lambda a, b: lm.linalg.solve(a + 4 * lm.eye(3), b),
        lambda a, b: torch.linalg.solve(a + 4 * torch.eye(3), b),
        [(3, 3), (3, 2)],
    ),
    "singular values": (lm.linalg.svdvals, torch.linalg.svdvals, [(4, 3)]),
    "complex": (lambda x: lm.exp(x * 1j) * x, lambda x: torch.exp(x * 1j) * x, [(3,)]),
}


def theirs(tree):
    leaves = []
    layout = lm.trees.flatten(tree, leaves)
    return lm.trees.unflatten(layout, (torch.tensor(x.numpy()).double() for x in leaves))


@pytest.mark.parametrize("name", CASES)
def test_jvp(rng, name):
    ours, peer, shapes = CASES[name]
    primals, tangents = (tuple(normal(rng, *shape) for shape in shapes) for _ in range(2))
    assert_close(lm.jvp(ours, primals, tangents), func.jvp(peer, *theirs((primals, tangents))))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_hessians_of_each_sample(rng, name):
    ours, peer, shapes = CASES[name]
    args = [normal(rng, 2, *shape) for shape in shapes]
    last = len(args) - 1
    found = lm.vmap(lm.hessian(lambda *args: lm.sin(lm.real(ours(*args))).sum(), last))(*args)
    second = func.grad(lambda *args: peer(*args).real.sin().sum(), last)
    expected = [func.jacrev(second, last)(*sample) for sample in zip(*theirs(args), strict=True)]
    assert_close(found, torch.stack(expected))


def nested(module):
    def function(table, y):
        z = module.sin(table["a"] @ y) * table["b"]
        return {"z": z, "rest": (z.sum() * y, module.ones_like(y))}, y * 2

    return function


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_jacobian_of_trees(device, rng, mode):
    args = {"a": normal(rng, 2, 3), "b": normal(rng)}, normal(rng, 3)
    found = lm.jacobian(nested(lm), (0, 1), has_aux=True, mode=mode)(*args)
    expected = func.jacrev(nested(torch), (0, 1), has_aux=True)(*theirs(args))
    assert found[0]["rest"][0][0]["a"].shape == (3, 2, 3)
    assert not any(x.requires_grad for x in leaves_of(found))
    assert_close(found, expected)


def test_vjp_and_aux(rng):
    args = {"a": normal(rng, 2, 3), "b": normal(rng)}, normal(rng, 3)
    value, pull_back, aux = lm.vjp(nested(lm), *args, has_aux=True)
    peer = func.vjp(nested(torch), *theirs(args), has_aux=True)
    assert_close((value, aux), peer[::2])
    assert_close(pull_back(dict(reversed(value.items()))), peer[1](peer[0]))
    found = lm.jvp(nested(lm), args, args, has_aux=True)
    assert_close(found, func.jvp(nested(torch), theirs(args), theirs(args), has_aux=True))


COMPOSITIONS = {
    "hessian": lambda t, f: t.hessian(f),
    "third order": lambda t, f: t.jacobian(t.hessian(f)),
    "hessian times vector": lambda t, f: lambda x: t.jvp(t.grad(f), (x,), (x * x,))[1],
    "grad of jvp": lambda t, f: t.grad(lambda x: t.jvp(f, (x,), (x * x,))[1]),
    "jvp of jvp": lambda t, f: lambda x: t.jvp(lambda y: t.jvp(f, (y,), (x,))[1], (x,), (x,)),
    "grad of hessian": lambda t, f: t.grad(lambda x: (t.hessian(f)(x) ** 2).sum()),
    "jvp of vmap": lambda t, f: lambda x: t.jvp(t.vmap(lambda a: f(a * x)), (x,), (x,)),
    "vmap of jvp": lambda t, f: lambda x: t.vmap(lambda a: t.jvp(f, (x,), (a * x,)))(x),
    "hessian of vmap": lambda t, f: t.hessian(lambda x: t.vmap(lambda a: f(a * x))(x).sum()),
    "hessian of checkpoint": lambda t, f: t.hessian(lambda x: t.checkpoint(f, x)),
    "checkpoint of hessian": lambda t, f: t.grad(lambda x: t.checkpoint(t.hessian(f), x).sum()),
    "jvp of checkpoint": lambda t, f: lambda x: t.jvp(lambda y: t.checkpoint(f, y), (x,), (x,)),
}


class Peer:
    grad, jvp, vmap = map(staticmethod, (func.grad, func.jvp, func.vmap))
    jacobian, hessian = staticmethod(func.jacrev), staticmethod(func.hessian)
    checkpoint = staticmethod(lambda function, x: function(x))


@pytest.mark.parametrize("name", COMPOSITIONS)
def test_composition(rng, name):
    x, w = normal(rng, 3), normal(rng, 3, 3)
    ours = COMPOSITIONS[name](lm, lambda x: lm.tanh(w @ x) @ x)
    expected = COMPOSITIONS[name](Peer, lambda x: torch.tanh(theirs(w) @ x) @ x)(theirs(x))
    assert_close(ours(x), expected)
    assert_close(replayed(ours, x), expected)


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_a_penalty_on_a_jacobian_trains_the_weights(rng, mode):
    layer, x = nn.Linear(3, 2), normal(rng, 4, 3)
    (lm.vmap(lm.jacobian(lambda x: lm.tanh(layer(x)), mode=mode))(x) ** 2).sum().backward()

    def penalty(w, b):
        return (func.vmap(func.jacrev(lambda x: (w @ x + b).tanh()))(theirs(x)) ** 2).sum()

    expected = func.grad(penalty, (0, 1))(*theirs([layer.weight, layer.bias]))
    assert_close((layer.weight.grad, layer.bias.grad), expected)


def test_complex_arguments():
    z, v = np.complex64([1 + 2j, -1j]), np.complex64([2 - 1j, 3j])
    found = lm.jvp(lambda z: (z * z, abs(z), lm.conj(z)), (z,), (v,))[1]
    assert_close(found, (2 * z * v, (z.conj() * v).real / abs(z), v.conj()))
    with pytest.raises(TypeError, match="real arguments"):
        lm.jacobian(abs)(z)


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_own_rules_and_dropout(mode):
    def function(x):
        y = lm.checkpoint(lambda: F.dropout(Cube.apply(x, lm.ones(())), 0.5))
        return y, y

    found, y = lm.jacobian(function, has_aux=True, mode=mode)(lm.ones(32))
    assert_close(found, lm.diag(6 * y))


@pytest.mark.parametrize(
    "rule", [lambda g: g.numpy() * 2, lambda g: g.detach() * 2, lambda g: g + g.detach()]
)
def test_forward_mode_refuses_a_rule_that_it_cannot_differentiate(rule):
    class Double(lm.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, gradient: rule(gradient))

    x = lm.ones(2)
    for function in (Double.apply, lm.vmap(Double.apply), lambda x: lm.checkpoint(Double.apply, x)):
        with pytest.raises(RuntimeError, match=r"forward mode|another value for each sample"):
            lm.jvp(function, (x,), (x,))


def test_a_tall_jacobian_takes_memory_in_proportion_to_its_size():
    times = lm.linspace(0, 1, 20_000).astype(lm.float32).realize()
    slopes = lm.jacobian(lambda p: p[0] * lm.exp(p[1] * times))
    peak, (found,) = peak_of(lambda: [slopes(lm.asarray([2.0, 0.0]))])
    assert peak < 10 * found.nbytes
    assert_close(found, lm.stack([lm.ones_like(times), 2 * times], axis=1))


def test_empty_and_constant_functions():
    assert lm.jacobian(lm.sin)(lm.ones(0)).numpy().shape == (0, 0)
    assert lm.jacobian(lm.sum)(lm.ones(0)).numpy().shape == (0,)
    assert lm.hessian(lm.sum)(lm.ones(2)).tolist() == [[0, 0], [0, 0]]
    assert [x.item() for x in lm.jvp(lm.floor, (1.5,), (1.0,))] == [1, 0]


@pytest.mark.parametrize(
    ("primals", "tangents", "message"),
    [
        (np.ones(2), np.ones(2), "as tuples"),
        ((np.ones(2),), (np.ones(3),), r"the shape \(3,\) for a tensor of shape \(2,\)"),
        ((np.ones(2),), (), r"0 item\(s\) in the place of 1"),
        ((np.arange(2),), (np.ones(2),), "a value of int64"),
    ],
)
def test_refused_arguments(primals, tangents, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lm.jvp(lm.sin, primals, tangents)
