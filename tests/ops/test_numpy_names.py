"""Each expression is evaluated with `xp` as NumPy and as lazyml."""

import numpy as np
import pytest

import lazyml as lm

EXPRESSIONS = """
xp.tile(a, (2, 1, 3, 1)), xp.tile(v, 2), xp.repeat(a, 2, axis=1), xp.repeat(m, 0)
xp.repeat(m, xp.asarray([2, 0, 3]), axis=0), xp.repeat(v, xp.asarray([2]))
xp.roll(a, 5), xp.roll(a, (1, -2, 3), axis=(0, 2, 0)), xp.roll(m, 1, axis=(0, 1))
*xp.meshgrid(v, v[:2], v[:3]), *xp.meshgrid(v, v[:2], indexing="ij"), *xp.broadcast_arrays(m, v)
xp.hstack([v, v]), xp.hstack([m, m]), xp.vstack([m, v]), xp.dstack([v, v]), xp.append(m, v)
xp.column_stack([v, m.T]), xp.atleast_3d(m), xp.atleast_3d(v[0]), *xp.atleast_2d(v, a)
xp.tril(a, -1), xp.triu(a > 0, 1), xp.tri(3, 4, 1), xp.diag(v, -2), xp.diag(v, 1), xp.diag(m, 1)
xp.diagonal(a, -1, 2, 1), xp.diagonal(m, 7), xp.diagonal(m, -2), xp.trace(a, 1), xp.identity(2)
xp.outer(v, m), xp.inner(a, m), xp.kron(m, v), xp.vdot(m, m), xp.cross(m.T, m[:, 0])
xp.tensordot(a, m), xp.tensordot(a, m, axes=([2], [1])), xp.tensordot(v, v, axes=0)
xp.linalg.norm(a), xp.linalg.norm(m, 1), xp.linalg.norm(a, -xp.inf, (2, 0), True)
xp.linalg.norm(m, 3, 1), xp.linalg.norm(i, 0), xp.linalg.matrix_power(m[:, :3], 5)
xp.einsum("abc,dc->abd", a, m), xp.einsum("ii", m[:, :3]), xp.einsum("...c,c", a, v)
xp.einsum("bij,bkj,kl->lbi", a, a, m), xp.einsum("aii->ia", a[..., :3]), xp.einsum("ba", m)
xp.einsum("ij,ij->j", m[:1], m), xp.einsum("i,j", v, i), xp.einsum("i,i", i, i)
xp.einsum("...i,...i->...", a, m), xp.einsum("ij,jk", m[:, :0], m[:0]), xp.einsum(",i->", 2, v)
xp.diff(a, 2), xp.diff(m, axis=0, prepend=0, append=m), xp.diff(i > 2), xp.ptp(m, 1)
xp.median(a), xp.median(n, 1), xp.quantile(a, [0, 0.3, 1], (0, 2), keepdims=True)
xp.percentile(i, 40), xp.average(a, 2, v * v), xp.bincount(i, minlength=9), xp.bincount(i, i * 0.5)
xp.nansum(n, 0), xp.nanmean(n), xp.nanmax(n, 1), xp.nanmin(n), xp.nan_to_num(n / 0)
xp.fmax(n, m), xp.fmin(0.5, n), xp.isclose(n, m), xp.isclose(n / 0, n / 0, equal_nan=True)
xp.searchsorted(xp.sort(i), i), xp.searchsorted(i, 3, "right", xp.argsort(i))
xp.searchsorted(xp.sort(n.ravel()), n), xp.searchsorted(v[:0], v), xp.isin(m, n), xp.isin(n, n)
xp.count_nonzero(m > 0, 1), xp.argwhere(a > 0), xp.flatnonzero(m > 0), xp.lexsort((i, i % 2))
*xp.unique(i, True, True, True), xp.unique(n), xp.unique(n, equal_nan=False), xp.unique(v[:0])
*xp.unique(xp.vstack([m, m[:1]]), return_index=True, return_counts=True, axis=0)
xp.concatenate([m, m], axis=1), xp.power(m, 2), xp.deg2rad(m), xp.fliplr(m), xp.ravel(a.T)
""".strip().splitlines()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_an_expression_gives_what_numpy_gives(device, rng, expression):
    shapes = {"a": (2, 3, 4), "m": (3, 4), "v": (4,)}
    arrays = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    arrays["i"] = np.array([3, 1, 3, 0, 6, 1, 3], np.int32)
    arrays["n"] = np.where(np.eye(3, 4, 2), np.nan, arrays["m"])
    expression = f"[{expression}]"
    expected = eval(expression, {"xp": np, **arrays})
    results = eval(expression, {"xp": lm, **{name: lm.asarray(a) for name, a in arrays.items()}})
    lm.realize(*results)
    for result, wanted in zip(results, expected, strict=True):
        assert (result.shape, result.dtype.dtype.kind) == (wanted.shape, wanted.dtype.kind)
        np.testing.assert_allclose(result.numpy(), wanted, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "subscripts", ["ij,jk", "ij", "i,ij", "ij,ij->ii", "ij,ij->k", "i1,ij", "...,ij->ij", "ii,ij"]
)
def test_einsum_refuses_what_numpy_refuses(subscripts):
    for xp in (np, lm):
        with pytest.raises(ValueError):
            xp.einsum(subscripts, xp.ones((2, 3)), xp.ones((2, 3)))


def test_einsum_runs_as_one_matmul(vulkan):
    q = lm.asarray(np.ones((2, 16, 3, 8)), lm.float32)
    (kernel,) = lm.schedule(lm.einsum("bqhd,bkhd->bhqk", q, q)).kernels
    assert kernel.name == "matmul"


def test_gradients_pass_through_sorting_and_norms(device):
    x = lm.asarray([3.0, 1.0, 2.0, 0.0], requires_grad=True)
    loss = (lm.sort(x) * lm.arange(4)).sum() + 10 * lm.topk(x, 1).values.sum()
    (loss + lm.linalg.norm(x * 0)).backward()
    assert x.grad.tolist() == [13, 1, 2, 0]


def test_comparisons_of_whole_tensors_give_python_booleans():
    x = lm.asarray([1.0, lm.nan])
    assert lm.allclose(x, x + 1e-7, equal_nan=True) is True
    assert lm.array_equal(x, x) is False
    assert not lm.array_equal(x[:1], lm.ones(2))


def test_membership_and_divmod_are_numpys(device):
    array = np.array([[-7, 2], [9, 4]], np.int32)
    x = lm.asarray(array)
    assert [n in x for n in range(10)] == [n in array for n in range(10)]
    np.testing.assert_array_equal(divmod(x, 4), divmod(array, 4))
    np.testing.assert_array_equal(divmod(11, x), divmod(11, array))
    assert x.itemsize == array.itemsize


def test_broadcast_shapes_takes_any_form_of_a_shape():
    shapes = (3, [2, 1], np.array([4, 1, 1]))
    assert lm.broadcast_shapes(*shapes) == np.broadcast_shapes(*shapes)
    with pytest.raises(ValueError, match="negative"):
        lm.broadcast_shapes((-1, 2))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: lm.round(x, 0.5),
        lambda x: lm.tril(x, 0.5),
        lambda x: lm.triu(x, 0.5),
        lambda x: lm.permute_dims(x, None),
        lambda x: lm.moveaxis(x, None, None),
    ],
)
def test_an_argument_that_must_be_integers_takes_nothing_else(call):
    with pytest.raises(TypeError, match="integer"):
        call(lm.ones((2, 3)))
