"""Matrices for the tests of linear algebra, and what their factorisations must satisfy."""

import numpy as np
import pytest

import lazyml as lm
from tests.support.devices import require, variant


def by_panels():
    """NumPy as a small GPU: it takes the blocked algorithms, and compiles nothing."""
    return variant("numpy", parallel=True, max_workgroup_size=32, max_shared_bytes=4096)


@pytest.fixture(params=["lapack", "panels"])
def method(request):
    with lm.default_device(by_panels() if request.param == "panels" else require("numpy")):
        yield


def random(*shape, dtype=np.float64, seed=0):
    real, imag = np.random.default_rng([seed, *shape]).normal(size=(2, *shape))
    return (real + 1j * imag if np.dtype(dtype).kind == "c" else real).astype(dtype)


def adjoint(a):
    return a.swapaxes(-1, -2).conj()


def positive(*shape, dtype=np.float64):
    a = random(*shape, shape[-1], dtype=dtype)
    return a @ adjoint(a) + shape[-1] * np.eye(shape[-1], dtype=dtype)


def with_values(values, rows, dtype=np.float64):
    """A matrix with these singular values."""
    sizes = enumerate((rows, len(values)))
    u, v = (np.linalg.qr(random(n, len(values), dtype=dtype, seed=at))[0] for at, n in sizes)
    return (u * values @ adjoint(v)).astype(dtype)


def close(found, wanted, roundings=100, scale=None):
    """Same shape and dtype, and within some roundings of the largest entry."""
    found, wanted = np.asarray(found), np.asarray(wanted)
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
    scale = abs(wanted[np.isfinite(wanted)]).max(initial=0) if scale is None else scale
    np.testing.assert_allclose(found, wanted, 0, roundings * np.finfo(found.dtype).eps * scale)


def assert_orthonormal(q):
    product = adjoint(q) @ q
    close(product, np.broadcast_to(np.eye(q.shape[-1], dtype=q.dtype), product.shape), 40)


def assert_solves(a, x, b):
    """The residual is that of rounding, however ill-conditioned the matrix is."""
    x = np.asarray(x)
    close(a @ x, b, 20, scale=(abs(a) @ abs(x)).max(initial=0))


def assert_qr(a, mode="reduced"):
    q, r = map(np.asarray, lm.linalg.qr(a, mode))
    assert_orthonormal(q)
    close(q @ r, a, 40)
    assert not np.tril(r, -1).any()


def assert_eigh(a):
    values, vectors = map(np.asarray, lm.linalg.eigh(a))
    close(values, np.linalg.eigvalsh(a), 40)
    assert_orthonormal(vectors)
    close(a @ vectors, vectors * values[..., None, :], 40)


def assert_svd(a, full=False):
    u, s, vh = map(np.asarray, lm.linalg.svd(a, full))
    wanted = np.linalg.svd(a, full)
    assert (u.shape, vh.shape) == (wanted[0].shape, wanted[2].shape)
    close(s, wanted[1], 40)
    assert_orthonormal(u)
    assert_orthonormal(adjoint(vh))
    count = s.shape[-1]
    close(u[..., :count] * s[..., None, :] @ vh[..., :count, :], a, 40, scale=s.max(initial=0))
