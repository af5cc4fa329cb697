"""Linear algebra agrees with NumPy, by whole matrices and by panels."""

import numpy as np
import pytest

import lazyml as lm
from lazyml import linalg
from tests.support.devices import variant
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

pytestmark = pytest.mark.usefixtures("method")

SQUARES = [
    ((1,), np.float32),
    ((2, 3, 5), np.complex64),
    ((37,), np.float32),
    ((2, 17), np.float64),
    ((11,), np.complex128),
    ((2, 0), np.float64),
    ((0, 3), np.float32),
]
OBLONGS = [
    ((2, 7, 3), np.float32),
    ((5, 11), np.complex128),
    ((19, 19), np.float64),
    ((293, 9), np.float64),
    ((23, 41), np.float32),
    ((3, 0), np.float64),
    ((0, 2), np.complex64),
    ((0, 3, 2), np.float32),
]
each_square = pytest.mark.parametrize(("shape", "dtype"), SQUARES)
each_oblong = pytest.mark.parametrize(("shape", "dtype"), OBLONGS)


def test_it_has_all_of_numpys_names():
    assert set(np.linalg.__all__) <= set(linalg.__all__)
    assert linalg.LinAlgError is np.linalg.LinAlgError


@each_square
def test_solutions_inverses_and_determinants(shape, dtype):
    a, b = random(*shape, shape[-1], dtype=dtype), random(*shape, 3, dtype=dtype, seed=1)
    assert_solves(a, linalg.solve(a, b), b)
    close(linalg.inv(a), np.linalg.inv(a), 1000)
    close(linalg.det(a), np.linalg.det(a), 1000)
    for found, wanted in zip(linalg.slogdet(a), np.linalg.slogdet(a), strict=True):
        close(found, wanted)


def test_pivots_are_found_among_more_rows_than_a_workgroup_holds():
    a, b = random(2, 139, 139) / 8, random(2, 139, 1)
    a[0, :, :70] = np.triu(a[0, :, :70], -69)[::-1]  # whole blocks of rows begin with zeros
    assert_solves(a, linalg.solve(a, b), b)
    a[1, :, 2] = 0
    close(linalg.det(a), np.linalg.det(a), 1e4)


@pytest.mark.parametrize(
    "shapes", [((3, 3), (3,)), ((3, 3, 3), (3,)), ((3, 3), (2, 4, 3, 2)), ((2, 1, 3, 3), (4, 3, 0))]
)
def test_systems_broadcast(shapes):
    a, b = random(*shapes[0], dtype=np.float32), random(*shapes[1], dtype=np.complex128)
    close(linalg.solve(a, b), np.linalg.solve(a, b))


@pytest.mark.parametrize("lower", [False, True])
@pytest.mark.parametrize(("trans", "unit"), [(0, False), ("T", True), (2, False)])
def test_a_triangular_solve_reads_one_triangle(lower, trans, unit):
    from scipy.linalg import solve_triangular

    a, b = positive(13, dtype=np.complex128) / 30, random(13, 2)
    wanted = solve_triangular(a, b, trans, lower, unit)
    unread = np.tri(13, k=unit - 1, dtype=bool)
    a[unread.T if lower else unread] = np.nan
    close(linalg.solve_triangular(a, b, trans, lower, unit), wanted)


@pytest.mark.parametrize(("shape", "dtype"), [*SQUARES, ((137,), np.complex128)])
def test_cholesky_reads_one_triangle(shape, dtype):
    a = positive(*shape, dtype=dtype)
    wanted, lower = np.linalg.cholesky(a), np.tri(shape[-1], dtype=bool)
    close(linalg.cholesky(np.where(lower, a, np.nan)), wanted, 20)
    close(linalg.cholesky(np.where(lower.T, a, np.nan), upper=True), adjoint(wanted), 20)


@each_oblong
def test_qr_has_numpys_signs_in_each_mode(shape, dtype):
    a = random(*shape, dtype=dtype)
    close(linalg.qr(a, "r"), np.linalg.qr(a, "r"))
    for mode in ("reduced", "complete", "raw"):
        for found, wanted in zip(linalg.qr(a, mode), np.linalg.qr(a, mode), strict=True):
            close(found, wanted)


@each_square
def test_eigenvalues(shape, dtype):
    a = random(*shape, shape[-1], dtype=dtype)
    assert_eigh(a + adjoint(a))
    for triangle in "LU":
        close(linalg.eigvalsh(a, triangle), np.linalg.eigvalsh(a, triangle))
    paired = np.result_type(dtype, np.complex64)
    for found, wanted in zip(linalg.eig(a), np.linalg.eig(a), strict=True):
        close(found, wanted.astype(paired))
    close(linalg.eigvals(a), np.linalg.eigvals(a).astype(paired))


@each_oblong
def test_singular_values(shape, dtype):
    a = random(*shape, dtype=dtype)
    assert_svd(a)
    assert_svd(a, full=True)
    close(linalg.svdvals(a), np.linalg.svd(a, compute_uv=False))
    close(linalg.pinv(a), np.linalg.pinv(a), 1000)


HARD = {
    "zeros": np.zeros((11, 11)),
    "ones": np.ones((11, 11)),
    "shift": np.eye(11, k=1),
    "rank 3": random(11, 3) @ random(3, 11),
    "ill-conditioned": with_values(np.logspace(0, -13, 11), 11),
    "huge": random(11, 11) * 1e200,
    "tiny": random(11, 11) * 1e-200,
}


@pytest.mark.parametrize("name", HARD)
def test_factorisations_of_hard_matrices(name):
    a = HARD[name]
    assert_qr(a)
    assert_svd(a)
    assert_eigh(a + a.T)
    assert linalg.matrix_rank(a).item() == np.linalg.matrix_rank(a)


def test_an_ill_conditioned_system_leaves_a_small_residual():
    a = HARD["ill-conditioned"]
    b = a @ random(11, 2)
    assert_solves(a, linalg.solve(a, b), b)
    assert_solves(a, linalg.lstsq(a, b).solution, b)


def test_the_determinant_of_a_singular_matrix_is_zero():
    assert linalg.det(HARD["ones"]).item() == 0
    assert [x.item() for x in linalg.slogdet(HARD["shift"])] == [0, -np.inf]


def test_a_determinant_is_finite_where_a_part_of_its_product_is_not():
    a = np.diag(np.float32([1e30, 1e30, -1e-30, 1e-30]))
    close(linalg.det(a), np.linalg.det(a))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (random(7, 3), random(7)),
        (random(7, 3, dtype=np.complex64), random(7, 2, dtype=np.float32)),
        (random(3, 7), random(3, 2)),
        (random(7, 2, dtype=np.float32)[:, [0, 1, 1]], random(7, dtype=np.float32)),
        (random(0, 3), random(0, 2)),
        (random(3, 0), random(3)),
    ],
)
def test_least_squares(a, b):
    found, wanted = linalg.lstsq(a, b), np.linalg.lstsq(a, b, rcond=None)
    assert found.rank.item() == wanted[2]
    for at in (0, 1, 3):
        close(found[at], wanted[at])
    close(linalg.pinv(a), np.linalg.pinv(a))


def test_least_squares_without_doubles_keeps_the_small_values_of_a_tall_matrix():
    a, x = with_values([1, 1e-3], 20011, np.float32)[:, [0, 1, 1]], np.float32([1, 2, 2])
    offered = lm.get_device().capabilities
    with lm.default_device(variant("numpy", dtypes=offered.dtypes - {lm.float64})):
        found = linalg.lstsq(a, a @ x)
    assert found.rank.item() == 2
    close(found.solution, x, 1000)


def test_tolerances_may_differ_by_matrix():
    a, limits = np.stack([with_values([4, 1, 0.1], 5)] * 2), np.array([0.5, 0.05])
    close(linalg.pinv(a, limits), np.linalg.pinv(a, limits))
    close(linalg.pinv(a, rtol=limits), np.linalg.pinv(a, limits))
    assert linalg.matrix_rank(a, limits).tolist() == [2, 3]
    assert linalg.matrix_rank(a, rtol=limits).tolist() == [1, 2]
    close(linalg.lstsq(a[0], a[0], 0.05)[0], np.linalg.lstsq(a[0], a[0], 0.05)[0])


@pytest.mark.parametrize("order", [None, "fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf])
def test_norms_and_condition_numbers(order):
    a = random(2, 3, 3, dtype=np.complex128)
    close(linalg.cond(a, order), np.linalg.cond(a, order).real)
    close(linalg.norm(a, order, (2, 0), True), np.linalg.norm(a, order, (2, 0), True))
    singular = np.float64([np.diag([1, 0]), np.zeros((2, 2)), np.eye(2)])
    wanted = [np.inf, np.inf, 4.0] if order == "nuc" else np.linalg.cond(singular, order)
    close(linalg.cond(singular, order), wanted)  # NumPy's SVD refuses the inverse's NaN


def test_the_functions_that_are_made_of_others():
    a, b = random(2, 3, 6), random(3, 6)
    chain = [random(3), random(3, 7), random(7, 2), random(2, 5), random(5)]
    for call in (
        lambda xp: xp.tensorinv(a),
        lambda xp: xp.tensorsolve(a, b[0].reshape(2, 3)),
        lambda xp: xp.tensorsolve(a, b[0], axes=(1, 0)),
        lambda xp: xp.matrix_power(a[..., :3], -3),
        lambda xp: xp.matrix_power(a[..., :3], 0),
        lambda xp: xp.multi_dot(chain),
        lambda xp: xp.multi_dot(chain[1:4]),
        lambda xp: xp.pinv(a[..., :3], hermitian=True),
        lambda xp: xp.svd(a[..., :3], compute_uv=False, hermitian=True),
    ):
        close(call(linalg), call(np.linalg), 1000)


def test_a_chain_is_multiplied_in_the_cheapest_order():
    tall, wide = lm.ones((100_000, 1)), lm.ones((1, 100_000))  # their product is 40 GB
    assert linalg.multi_dot([tall, wide, tall, wide[:, :2]])[0].tolist() == [1e5, 1e5]


@pytest.mark.parametrize(("given", "wanted"), [(lm.int64, lm.float32), (lm.float16, lm.float16)])
def test_other_dtypes_are_computed_in_float32(given, wanted):
    a = lm.asarray([[4, 2], [2, 2]], given)
    with lm.amp.autocast(lm.bfloat16):
        results = [linalg.inv(a), linalg.pinv(a), linalg.lstsq(a, lm.eye(2, dtype=given))[0]]
    for result in results:
        assert result.dtype is wanted
        np.testing.assert_allclose(result.numpy(), [[0.5, -0.5], [-0.5, 1]], 1e-6)
