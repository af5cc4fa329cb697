"""Gradients of complex tensors, against finite differences and in PyTorch's convention."""

import numpy as np
import pytest

import lazyml as lm
from lazyml.ir.elementwise import COMPLEX_FUNCTIONS, FUNCTIONS
from lazyml.ops.complex_numbers import as_pairs, complex_of, from_pairs


def numbers(rng, *shape):
    pairs = rng.standard_normal((*shape, 2))
    return lm.asarray(pairs.view(np.complex128)[..., 0], requires_grad=True)


def written(z, w):
    z[[1, 0], [0, 2]] = w[0, :2] * 1j
    z[0, :2] *= w[1, 1:]
    return z


UNARY = [name for name in sorted(COMPLEX_FUNCTIONS - {"cast"}) if FUNCTIONS[name].arity == 1]
CASES = [
    lambda z, w: z * w - z / w + z**w,
    lambda z, w: z**5 * w[0, 0] ** -2,
    lambda z, w: lm.where(lm.real(z) > 0, z, w) * lm.imag(w),
    lambda z, w: complex_of(lm.angle(z), abs(w[0, 0])),
    lambda z, w: from_pairs(as_pairs(z) * as_pairs(w)),
    lambda z, w: lm.prod(z, 1) * lm.mean(w, 1),
    lambda z, w: lm.cumprod(z, 1) * lm.cumsum(w, 0),
    lambda z, w: lm.std(z, 1) + lm.vecdot(z, w),
    lambda z, w: z @ w.T + lm.real(w) @ z.T,
    lambda z, w: lm.concat([z[[1, 1, 0]], w]),
    lambda z, w: lm.logsumexp(z * w, 1),
    written,
]


@pytest.mark.parametrize("name", UNARY)
def test_each_function(rng, name):
    assert lm.gradcheck(getattr(lm, name), numbers(rng, 3))


@pytest.mark.parametrize("case", CASES)
def test_compositions(rng, case):
    assert lm.gradcheck(case, [numbers(rng, 2, 3), numbers(rng, 2, 3)])


def test_second_derivatives(rng):
    def gradients(z, w):
        loss = abs(lm.sin(z) @ lm.sign(w) / z[0]) + lm.imag(lm.prod(z * w))
        return lm.autograd.grad(loss, [z, w], create_graph=True)

    assert lm.gradcheck(gradients, [numbers(rng, 2), numbers(rng, 2)])


def test_gradcheck_notices_the_other_convention(rng):
    def mirrored(z):
        return z.detach() + lm.conj(z - z.detach())

    assert not lm.gradcheck(mirrored, numbers(rng, 2), raise_exception=False)


def test_a_step_against_the_gradient_goes_downhill(device):
    z, scale = lm.asarray([3 + 4j, 0], requires_grad=True), lm.asarray(2.0, requires_grad=True)
    (abs(z * scale).sum() + lm.real(z[1] * 1j)).backward()
    np.testing.assert_allclose(z.grad.numpy(), [1.2 + 1.6j, -1j], rtol=1e-6)
    assert scale.grad.dtype is lm.float32
    assert scale.grad.item() == pytest.approx(5)


@pytest.mark.parametrize("name", ["SGD", "Adam", "RMSprop"])
def test_optimisers_and_clipping_treat_the_parts_as_real_parameters(rng, name):
    z = numbers(rng, 3)
    pairs = as_pairs(z).detach().copy().requires_grad_()
    for parameter, value in ((z, lambda: z), (pairs, lambda: from_pairs(pairs))):
        optimizer = getattr(lm.optim, name)([parameter], lr=0.1, weight_decay=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            abs(value() ** 2 - 3j).sum().backward()
            lm.nn.utils.clip_grad_norm_(parameter, 0.5)
            optimizer.step()
    np.testing.assert_allclose(as_pairs(z).numpy(), pairs.numpy(), rtol=1e-12)


def test_transforms_take_complex_tensors(rng):
    z, tangent, w = (numbers(rng, *shape).detach() for shape in ((4, 3), (4, 3), (3, 3)))

    def f(a):
        return lm.cumprod(lm.exp(a @ w / 3) * lm.conj(a), -1) + lm.sign(a)

    gradient = lm.grad(lambda a: abs(f(a)).sum())
    differences = (f(z + tangent * 1e-6) - f(z - tangent * 1e-6)) / 2e-6
    assert lm.allclose(lm.jvp(f, (z,), (tangent,))[1], differences)
    assert lm.allclose(lm.vmap(gradient)(z), gradient(z))
    assert lm.allclose(lm.grad(lambda a: abs(lm.checkpoint(f, a)).sum())(z), gradient(z))


def test_a_complex_loss_is_refused():
    with pytest.raises(TypeError, match="must be real"):
        (lm.asarray(1j, requires_grad=True) * 2).backward()


def test_the_convention_is_pytorchs(rng):
    torch = pytest.importorskip("torch")
    z, w, g = (numbers(rng, 3, 3) for _ in range(3))
    a, b = (torch.tensor(x.numpy(), requires_grad=True) for x in (z, w))
    (lm.exp(z) @ lm.conj(w) / lm.sign(z)).backward(g.detach())
    (a.exp() @ b.conj() / a.sgn()).backward(torch.tensor(g.numpy()))
    for ours, theirs in ((z, a), (w, b)):
        np.testing.assert_allclose(ours.grad.numpy(), theirs.grad.resolve_conj().numpy())
