"""The kernels of linear algebra. Sizes are prime, and just past one panel or one workgroup."""

import numpy as np
import pytest

import lazyml as lm
from lazyml import linalg
from tests.support.comparing import needs
from tests.support.devices import BACKENDS, LOW_LIMITS, variant
from tests.support.matrices import (
    adjoint,
    assert_eigh,
    assert_qr,
    assert_solves,
    assert_svd,
    close,
    positive,
    random,
    with_values,
)


def assert_factors(shape, dtype):
    a, b = random(*shape, shape[-1], dtype=dtype), random(*shape, 3, dtype=dtype, seed=1)
    assert_solves(a, linalg.solve(a, b), b)
    a = positive(*shape, dtype=dtype)
    unread = ~np.tri(shape[-1], dtype=bool)
    close(linalg.cholesky(np.where(unread, np.nan, a)), np.linalg.cholesky(a), 20)


def assert_reflects(shape, dtype):
    a = random(*shape, dtype=dtype)
    for found, wanted in zip(linalg.qr(a), np.linalg.qr(a), strict=True):
        close(found, wanted)


def hard(order, dtype):
    """One batch, so that they share their kernels."""
    huge = np.finfo(dtype).max ** 0.8
    plain, falling = random(order, order, dtype=dtype), np.logspace(0, -12, order)
    return np.stack(
        [
            *(plain * scale for scale in (1, 0, huge, 1 / huge)),
            np.ones((order, order)),
            np.eye(order, k=1),
            np.diag(falling),
            plain[:, :2] @ plain[:2],
            with_values(falling, order, dtype),
            with_values(np.ones(order), order, dtype),
        ]
    ).astype(dtype)


def assert_hard(order, dtype):
    for a in hard(order, dtype):
        assert_qr(a)
        assert_svd(a)
        assert_eigh(a + adjoint(a))


def test_factors_of_a_batch(device):
    assert_factors((37, 5), np.float32)
    assert_reflects((37, 5, 3), np.float32)


def test_factors_of_several_panels(device):
    assert_factors((37,), np.float32)


def test_hard_matrices(device):
    assert_hard(7, np.float32)


def test_equal_rows_cancel_exactly(device):
    a = random(37, 5, 5, dtype=np.float32)
    a[:, 3] = a[:, 1]
    a[0] = 0
    assert abs(linalg.det(a).numpy()).max() <= abs(np.linalg.det(a)).max()


def test_a_matrix_that_fails_raises_when_it_is_read(device):
    a = positive(37, 5, dtype=np.float32)
    a[11] = 1
    for result in (linalg.solve(a, random(37, 5, 3, dtype=np.float32)), linalg.cholesky(a)):
        with pytest.raises(linalg.LinAlgError):
            result.numpy()


def test_the_host_steps_in_between_kernels(device):
    a = random(67, 67, dtype=np.float32)
    close(linalg.eigvalsh(lm.asarray(a) * 2) + 1, np.linalg.eigvalsh(a * 2) + 1)


CASES = [
    (assert_factors, (3, 13), np.complex64),
    (assert_factors, (67,), np.float32),
    (assert_factors, (2, 19), np.float64),
    (assert_factors, (11,), np.complex128),
    (assert_factors, (131, 1), np.float32),
    (assert_reflects, (2, 67, 19), np.float32),
    (assert_reflects, (541, 3), np.complex64),
    (assert_reflects, (5, 7), np.float64),
    (assert_hard, 29, np.float32),
    (assert_hard, 6, np.complex64),
    (assert_hard, 2, np.float64),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    "device", [x for x in BACKENDS if x not in ("numpy", "cpu")], indirect=True
)
@pytest.mark.parametrize(("check", "size", "dtype"), CASES)
def test_other_sizes_and_dtypes(device, check, size, dtype):
    needs(device, lm.asarray(np.zeros(0, dtype).real).dtype)
    check(size, dtype)


@pytest.mark.slow
def test_under_the_lowest_limits():
    with lm.default_device(variant("vulkan", **LOW_LIMITS, registers=64)):
        assert_factors((2, 37), np.float32)
        assert_reflects((67, 13), np.float32)
        assert_hard(5, np.float32)


def test_a_nilpotent_matrixs_determinant_has_its_cofactors_as_gradient(device):
    a = np.stack([np.eye(7, k=1), np.eye(7, k=2), np.diag(np.arange(7.0)), 2 * np.eye(7)])
    wanted = np.zeros_like(a)
    wanted[0, 6, 0], wanted[2, 0, 0], wanted[3] = 1, 720, 64 * np.eye(7)
    found = lm.grad(lambda a: linalg.det(a).sum())(lm.asarray(a, lm.float32))
    for matrix, cofactors in zip(found.numpy(), wanted, strict=True):
        np.testing.assert_allclose(matrix, cofactors, atol=1e-5 * max(1, cofactors.max()))
