"""What linear algebra runs, where, and when it raises."""

import numpy as np
import pytest

import lazyml as lm
from lazyml import linalg
from tests.support.matrices import by_panels, close, positive, random

ONES, NAN = np.ones((3, 3)), np.full((3, 3), np.nan)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: linalg.inv([np.eye(3), ONES]), "Singular matrix in inv"),
        (lambda: linalg.solve(ONES, ONES[0]), "Singular matrix in solve"),
        (lambda: linalg.matrix_power(ONES, -2), "Singular matrix in matrix_power"),
        (lambda: linalg.solve_triangular(ONES - np.eye(3), ONES), "Singular matrix"),
        (lambda: linalg.cholesky(ONES), "not positive definite in cholesky"),
        (lambda: linalg.svd(NAN).Vh, "SVD did not converge"),
        (lambda: linalg.eigh(ONES * np.inf).eigenvectors, "Eigenvalues did not converge"),
        (lambda: linalg.eigvals(NAN), "Eigenvalues did not converge"),
    ],
)
def test_a_failure_raises_at_each_read_of_what_depends_on_it(method, call, message):
    result, other = call() + 1, linalg.inv(np.eye(3))
    lm.realize(result, other)
    assert other.tolist() == np.eye(3).tolist()
    for _ in range(2):
        with pytest.raises(np.linalg.LinAlgError, match=f"{message}.* at .*test_linalg_plans.py"):
            result.numpy()


def test_nan_is_not_singular(method):
    assert np.isnan(linalg.inv(NAN).numpy()).all()


def test_a_captured_function_checks_each_call(method):
    inverse = lm.capture(linalg.inv)
    for scale in (1, 2, 4):
        close(inverse(lm.asarray(np.eye(3) * scale)), np.eye(3) / scale)
    with pytest.raises(linalg.LinAlgError):
        inverse(lm.asarray(ONES)).numpy()


def test_a_training_step_on_a_singular_matrix_leaves_the_weights_as_they_were():
    weight = lm.nn.Parameter(lm.ones((3, 3)))
    optimizer = lm.optim.SGD([weight], lr=0.1)
    linalg.cholesky(weight).sum().backward()
    optimizer.step()
    with pytest.raises(linalg.LinAlgError):
        weight.numpy()
    assert weight.tolist() == ONES.tolist()


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: linalg.inv(lm.ones((2, 3))), linalg.LinAlgError),
        (lambda: linalg.svd(lm.ones(3)), linalg.LinAlgError),
        (lambda: linalg.lstsq(ONES, lm.ones(2)), linalg.LinAlgError),
        (lambda: linalg.cond(lm.ones((0, 0))), linalg.LinAlgError),
        (lambda: linalg.tensorsolve(lm.ones((2, 3)), lm.ones(2)), linalg.LinAlgError),
        (lambda: linalg.solve(ONES, lm.ones((2, 3))), ValueError),
        (lambda: linalg.solve_triangular(ONES, ONES, trans=3), ValueError),
        (lambda: linalg.qr(ONES, "economic"), ValueError),
        (lambda: linalg.eigh(ONES, "X"), ValueError),
        (lambda: linalg.pinv(ONES, 0.1, rtol=0.1), ValueError),
    ],
)
def test_wrong_arguments_raise_at_once(call, error):
    with pytest.raises(error):
        call()


def host_steps(result):
    return [kernel.name for kernel in lm.schedule(result).kernels if "host" in kernel.name]


def test_only_eig_and_large_spectra_go_to_the_host_and_the_plan_shows_it():
    with lm.default_device(by_panels()):
        small, large = (lm.asarray(positive(n, dtype=np.float32)) for n in (7, 37))
        for function in (linalg.inv, linalg.det, linalg.cholesky, lambda a: linalg.qr(a).Q):
            assert host_steps(function(large)) == []
        assert host_steps(linalg.eigh(small)[1] + linalg.svd(large[:, :7], False).Vh) == []
        assert host_steps(linalg.eigh(large * 2)[1] + 1) == ["host_eigh"]
        assert host_steps(linalg.svd(large.T).U) == ["host_svd"]
        assert host_steps(linalg.eigvals(small)) == ["host_eig"]


@pytest.mark.parametrize("function", [linalg.svd, linalg.eigh, linalg.eig, linalg.qr])
def test_results_that_are_read_in_turn_come_from_one_run(function):
    first, *others = function(random(5, 5))
    first.numpy()
    for other in others:
        assert {kernel.name for kernel in lm.schedule(other).kernels} <= {"copy"}


def test_kernels_grow_with_the_panels_and_not_with_the_batch():
    def count(*shape):
        a = lm.ones((*shape, shape[-1]), device=by_panels()).realize()
        return len(lm.schedule(linalg.cholesky(a), linalg.solve(a, a)).kernels)

    assert count(2, 16) == count(1000, 16) <= 8
    assert count(128) <= 8 * 11  # panels have 16 columns here
