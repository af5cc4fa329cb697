"""Products in which each row chooses its matrix."""

import numpy as np
import pytest
import torch

import lazyml as lm
from lazyml.ir.node import Op


def expected(x, matrices, groups):
    return (x[..., None, :] @ matrices[groups])[..., 0, :]


def operands(rng, rows, count, depth, columns):
    x, matrices = rng.normal(size=(rows, depth)), rng.normal(size=(count, depth, columns))
    return x.astype("f"), matrices.astype("f"), rng.integers(count, size=rows)


@pytest.mark.parametrize(
    "sizes",
    [(3, 5, 33, 2), (9, 4, 16, 20), (70, 3, 21, 19), (40, 1, 12, 3)],
    ids=str,
)
def test_values_and_gradients_follow_pytorch(device, rng, sizes):
    *arrays, groups = operands(rng, *sizes)
    upstream = rng.normal(size=(sizes[0], sizes[3])).astype("f")
    ours = [lm.asarray(array, requires_grad=True) for array in arrays]
    theirs = [torch.tensor(array, requires_grad=True) for array in arrays]
    found, wanted = lm.grouped_matmul(*ours, lm.asarray(groups)), expected(*theirs, groups)
    found.backward(lm.asarray(upstream))
    wanted.backward(torch.tensor(upstream))
    lm.realize(found, *(x.grad for x in ours))
    np.testing.assert_allclose(found.numpy(), wanted.detach(), atol=1e-4)
    for mine, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(mine.grad.numpy(), other.grad, atol=1e-4)


def test_every_way_to_share_out_the_rows_fits_the_tiles(device, rng):
    x, matrices, _ = operands(rng, 13, 4, 5, 3)
    shares = [(13, 0, 0, 0), (0, 0, 0, 13), (1, 1, 1, 10), (5, 5, 2, 1), (4, 0, 8, 1), (1, 5, 6, 1)]
    for share in shares:
        groups = rng.permutation(np.repeat(range(4), share))
        found = lm.grouped_matmul(x, matrices, lm.asarray(groups))
        np.testing.assert_allclose(found.numpy(), expected(x, matrices, groups), atol=1e-5)


@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize("dtype", [lm.float32, lm.float16], ids=str)
def test_quantised_experts_are_read_where_they_lie(device, rng, tokens, dtype):
    weights = lm.asarray(rng.normal(size=(2, 4, 24, 64)) / 8, dtype)
    gate, up = (weight.quantize("Q8_0") for weight in weights)
    x = lm.asarray(rng.normal(size=(tokens, 1, 64)), dtype).realize()
    groups = lm.asarray(rng.integers(4, size=(tokens, 2))).realize()
    found = lm.grouped_matmul(x, gate.mT, groups) * lm.grouped_matmul(x, up.mT, groups)
    kernels = [kernel.step.kernel for kernel in lm.schedule(found).kernels]
    for kernel in kernels:
        decodes = any(node.op is Op.DEQUANTIZE for node in kernel.nodes)
        assert not decodes or kernel.leader.op is Op.MATMUL
    assert sum("sort" in kernel.operations for kernel in kernels) == (tokens > 1)
    assert tokens > 1 or len(kernels) == 2  # the choices, and both products
    first, second = (
        expected(x.numpy().astype("f"), w.mT.numpy().astype("f"), groups.numpy())
        for w in (gate, up)
    )
    tolerance = 1e-4 if dtype is lm.float32 else 4e-3
    np.testing.assert_allclose(found.numpy(), first * second, tolerance, tolerance)


@pytest.mark.parametrize("rows", [3, 21])
def test_what_is_not_finite_stays_in_its_group(device, rng, rows):
    x, matrices, _ = operands(rng, rows, 4, 6, 5)
    groups = np.arange(rows) % 3
    x[0], matrices[3] = np.nan, np.inf
    ours = lm.asarray(matrices, requires_grad=True)
    found = lm.grouped_matmul(x, ours, groups)
    found.backward(lm.asarray(np.where(groups[:, None] == 0, np.inf, 1).repeat(5, 1), lm.float32))
    assert np.isfinite(found.numpy()).all(1).tolist() == [False] + [True] * (rows - 1)
    assert np.isfinite(ours.grad.numpy()).all((1, 2)).tolist() == [False, True, True, True]
    assert not ours.grad.numpy()[3].any()


def test_a_deep_product_is_split(device, rng):
    x, matrices, groups = operands(rng, 2, 3, 9000, 10)
    found = lm.grouped_matmul(x, matrices, lm.asarray(groups))
    np.testing.assert_allclose(found.numpy(), expected(x, matrices, groups), atol=2e-3)


def test_a_choice_may_come_from_the_rows_of_a_norm(device, rng):
    x, matrices, _ = operands(rng, 1, 16, 16, 24)
    row = lm.asarray(x)
    found = lm.grouped_matmul(row / lm.abs(row).max(-1, keepdims=True), matrices, row.argmax(-1))
    wanted = expected(x / np.abs(x).max(), matrices, x.argmax(-1))
    np.testing.assert_allclose(found.numpy(), wanted, atol=1e-5)


def test_the_gradient_has_a_gradient(rng):
    *arrays, groups = operands(rng, 7, 3, 4, 5)

    def second_order(library, product, x, weight):
        loss = (product(x, weight.mT, groups) ** 2).sum()
        first = library.autograd.grad(loss, (x, weight), create_graph=True)
        return library.autograd.grad(sum((g**2).sum() for g in first), (x, weight))

    arrays = arrays[0].astype("d"), arrays[1].swapaxes(1, 2).astype("d")
    with lm.default_device("numpy"):
        ours = [lm.asarray(array, lm.float64, requires_grad=True) for array in arrays]
        found = second_order(lm, lm.grouped_matmul, *ours)
    wanted = second_order(torch, expected, *(torch.tensor(a, requires_grad=True) for a in arrays))
    for mine, other in zip(found, wanted, strict=True):
        np.testing.assert_allclose(mine.numpy(), other, rtol=1e-9)


@pytest.mark.parametrize("dtype", [lm.int8, lm.bool, lm.bfloat16, lm.posit(16)], ids=str)
def test_other_dtypes(device, rng, dtype):
    x, matrices = rng.integers(3, size=(6, 5)), rng.integers(3, size=(2, 5, 4))
    groups = rng.integers(2, size=6)
    found = lm.grouped_matmul(lm.asarray(x, dtype), lm.asarray(matrices, dtype), groups)
    assert found.dtype is dtype
    wanted = lm.asarray(expected(x, matrices, groups), dtype)
    np.testing.assert_array_equal(found.astype(lm.int32).numpy(), wanted.astype(lm.int32).numpy())


@pytest.mark.parametrize("sizes", [(0, 3, 4, 5), (6, 3, 0, 5), (6, 3, 4, 0)], ids=str)
def test_empty_operands(device, rng, sizes):
    x, matrices, groups = operands(rng, *sizes)
    ours = lm.asarray(matrices, requires_grad=True)
    found = lm.grouped_matmul(x, ours, groups)
    found.sum().backward()
    np.testing.assert_array_equal(found.numpy(), expected(x, matrices, groups), strict=True)
    np.testing.assert_array_equal(ours.grad.numpy(), np.zeros_like(matrices), strict=True)


def test_groups_are_indices(device, rng):
    x, matrices, _ = operands(rng, 5, 3, 4, 2)
    found = lm.grouped_matmul(x, matrices, lm.asarray(-1))
    np.testing.assert_allclose(found.numpy(), x @ matrices[-1], atol=1e-5)
    with pytest.raises(IndexError, match="out of range"):
        lm.grouped_matmul(x, matrices, lm.asarray([0, 1, 3, 1, 2])).numpy()
    with pytest.raises(IndexError, match="integers"):
        lm.grouped_matmul(x, matrices, lm.zeros(5))
    with pytest.raises(ValueError, match=r"\(G, K, N\)"):
        lm.grouped_matmul(x, matrices[0], 0)
    with pytest.raises(ValueError, match="broadcast"):
        lm.grouped_matmul(x, matrices, [0, 1])
