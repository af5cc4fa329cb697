"""Gradients of linear algebra agree with PyTorch's, and can be differentiated again."""

import numpy as np
import pytest
import torch

import lazyml as lm
from lazyml import linalg
from tests.support.matrices import close, positive, random, with_values


def adjoint(a):
    return conjugate(a).mT


def conjugate(a):
    return lm.conj(a) if isinstance(a, lm.Tensor) else a.conj()


def projector(vectors):
    """Stands for vectors whose signs or phases are arbitrary."""
    return vectors[..., :, None, :] * conjugate(vectors)[..., None, :, :]


def of_eigh(xp, a):
    values, vectors = xp.linalg.eigh(a)
    return values, projector(vectors)


def of_eig(xp, a):
    values, vectors = xp.linalg.eig(a)
    return xp.exp(values).sum(-1), (projector(vectors) * values[..., None, None, :]).sum(-1)


def of_svd(xp, a):
    u, s, vh = xp.linalg.svd(a, full_matrices=False)
    return s, u[..., :, None, :] * vh.mT[..., None, :, :]


def triangular(xp, a, b, lower, unit):
    if xp is torch:
        return xp.linalg.solve_triangular(a, b, upper=not lower, unitriangular=unit)
    return xp.linalg.solve_triangular(a, b, lower=lower, unit_diagonal=unit)


def least_squares(xp, a, b):
    return xp.linalg.lstsq(a, b, **{"driver": "gelsd"} if xp is torch else {})[0]


SQUARE, TALL, WIDE = (2, 3, 3), (2, 5, 3), (3, 5)
CASES = {
    "solve": (lambda xp, a, b: xp.linalg.solve(a, b), SQUARE, (3, 2)),
    "solve a vector": (lambda xp, a, b: xp.linalg.solve(a, b), (3, 3), (3,)),
    "upper": (lambda xp, a, b: triangular(xp, a, b, False, False), SQUARE, (2, 3, 1)),
    "unit lower": (lambda xp, a, b: triangular(xp, a, b, True, True), (3, 3), (2, 3, 2)),
    "inv": (lambda xp, a: xp.linalg.inv(a), SQUARE),
    "det": (lambda xp, a: xp.linalg.det(a), SQUARE),
    "slogdet": (lambda xp, a: xp.linalg.slogdet(a), SQUARE),
    "cholesky": (lambda xp, a: xp.linalg.cholesky(a @ adjoint(a)), TALL[:1] + WIDE),
    "tall qr": (lambda xp, a: xp.linalg.qr(a), TALL),
    "wide qr": (lambda xp, a: xp.linalg.qr(a), WIDE),
    "eigh": (lambda xp, a: of_eigh(xp, a + adjoint(a)), SQUARE),
    "eig": (of_eig, SQUARE),
    "eigvals": (lambda xp, a: xp.exp(xp.linalg.eigvals(a)).sum(), SQUARE),
    "tall svd": (of_svd, TALL),
    "wide svd": (of_svd, WIDE),
    "nuclear norm": (lambda xp, a: xp.linalg.matrix_norm(a, ord="nuc"), TALL),
    "cond": (lambda xp, a: xp.linalg.cond(a), SQUARE),
    "tall pinv": (lambda xp, a: xp.linalg.pinv(a), TALL),
    "wide pinv": (lambda xp, a: xp.linalg.pinv(a), WIDE),
    "lstsq": (least_squares, TALL, (2, 5, 2)),
}


def total(xp, results):
    """A real number that depends on every entry, and not linearly."""
    results = results if isinstance(results, tuple | list) else [results]
    shifts = (random(*x.shape, dtype=np.complex128, seed=at) for at, x in enumerate(results))
    return sum((abs(x + xp.asarray(y)) ** 2).sum() for x, y in zip(results, shifts, strict=True))


def gradients(xp, function, arrays, orders):
    operands = [xp.asarray(array, requires_grad=True) for array in arrays]
    found, results = [], function(xp, *operands)
    for _ in range(orders):
        results = xp.autograd.grad(total(xp, results), operands, create_graph=True)
        found += [x.detach() for x in results]
    return [x.resolve_conj().numpy() if xp is torch else x.numpy() for x in found]


def assert_like_pytorch(function, *arrays, orders=1, roundings=1e4):
    both = (gradients(xp, function, arrays, orders) for xp in (lm, torch))
    for found, wanted in zip(*both, strict=True):
        assert np.isfinite(wanted).all()
        close(found, wanted, roundings)


@pytest.mark.parametrize("name", CASES)
def test_gradients(name):
    function, *shapes = CASES[name]
    assert_like_pytorch(function, *(random(*shape) for shape in shapes))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_complex_gradients_of_two_orders(name):
    function, *shapes = CASES[name]
    arrays = (random(*shape, dtype=np.complex128) for shape in shapes)
    assert_like_pytorch(function, *arrays, orders=2)


@pytest.mark.parametrize(
    "function",
    [
        lambda xp, a: xp.linalg.cholesky(a),
        lambda xp, a: xp.linalg.cholesky(a, upper=True),
        lambda xp, a: xp.linalg.eigvalsh(a, "U"),
    ],
)
def test_both_triangles_of_a_hermitian_matrix_get_a_gradient(function):
    assert_like_pytorch(function, positive(3, dtype=np.complex128))


@pytest.mark.parametrize(
    ("function", "a"),
    [
        (lambda xp, a: xp.linalg.eigvalsh(a).sum(), np.eye(3)),
        (lambda xp, a: xp.linalg.svdvals(a).sum(), np.eye(5, 3)),
        (lambda xp, a: xp.linalg.svdvals(a)[0], np.ones((5, 3))),
        (lambda xp, a: xp.linalg.pinv(a), np.ones((5, 3))),
        (lambda xp, a: xp.linalg.pinv(a), np.eye(3)),
        (lambda xp, a: xp.linalg.inv(a), with_values([1, 1e-1, 1e-3], 3)),
        (lambda xp, a: xp.linalg.inv(a), np.ones((0, 0))),
    ],
)
def test_equal_values_and_low_ranks(method, function, a):
    assert_like_pytorch(function, a)


@pytest.mark.parametrize(
    "a", [np.float64([[1, 2, 3], [2, 4, 6], [1, 0, 1]]), np.ones((3, 3)), np.eye(3, k=1)]
)
def test_the_gradient_of_a_singular_determinant_is_its_cofactors(method, a):
    found = lm.grad(linalg.det)(lm.asarray(a))
    close(found, np.cross(a[[1, 2, 0]], a[[2, 0, 1]]), scale=10)


@pytest.mark.parametrize("name", ["solve", "det", "cholesky", "tall svd", "lstsq"])
def test_jvp_and_vmap_agree_with_the_gradient(name):
    function, *shapes = CASES[name]
    points, tangents = ([lm.asarray(random(*s, seed=n)) for s in shapes] for n in range(2))

    def loss(*operands):
        return total(lm, function(lm, *operands))

    slopes = lm.grad(loss, tuple(range(len(shapes))))(*points)
    wanted = sum((slope * tangent).sum() for slope, tangent in zip(slopes, tangents, strict=True))
    close(lm.jvp(loss, tuple(points), tuple(tangents))[1], wanted, 1e4)
    both = [lm.stack(pair) for pair in zip(tangents, points, strict=True)]
    close(lm.vmap(lm.grad(loss))(*both)[1], slopes[0], 1e4)


def test_an_empty_determinant_has_an_empty_gradient(method):
    assert lm.grad(linalg.det)(lm.ones((0, 0))).numpy().shape == (0, 0)


def test_r_alone_has_a_gradient_and_arbitrary_columns_of_q_have_none():
    a = lm.asarray(random(5, 3))
    found = lm.grad(lambda a: (linalg.qr(a, "r") ** 2).sum())(a)
    close(found, 2 * a.numpy())
    with pytest.raises(RuntimeError, match="use mode 'reduced'"):
        lm.grad(lambda a: linalg.qr(a, "complete").Q.sum())(a)
