"""Every matmul template against float64. A tier that the device lacks is skipped."""

import os

import numpy as np
import pytest

import lazyml as lm
import lazyml.nn.functional as F
from tests.support.devices import BACKENDS, require, variant

WITHOUT = {
    "workgroup": {},
    "subgroup": {"workgroup_tiles": frozenset()},
    "registers": {"workgroup_tiles": frozenset(), "matrix_units": ()},
}
TIERS = [
    ("registers", "float32"),
    *((tier, dtype) for tier in WITHOUT for dtype in ("float16", "bfloat16")),
]
#: Rows, depth and columns.
SHAPES = [(32, 64, 32), (40, 72, 24), (33, 19, 47), (3, 200, 50), (16, 2500, 16)]
#: These reach the tilings of a real GPU, their ragged edges, padding and split-K.
LARGE = [
    *((1536, 512, 1664), (1500, 1000, 1608), (1001, 328, 2000), (1027, 515, 1283)),
    *((128, 3072, 768), (640, 136, 1288), (256, 16384, 128), (1, 4096, 3000), (9, 768, 5000)),
    *((6272, 136, 512), (512, 136, 6272)),
]


@pytest.fixture(params=[name for name in BACKENDS if name != "numpy"])
def backend(request):
    return request.param


@pytest.fixture(params=TIERS, ids="-".join)
def dtype(request, backend):
    """A dtype, with a default device that multiplies it on one tier."""
    tier, dtype = request.param[0], getattr(lm, request.param[1])
    offered = require(backend).capabilities
    if tier == "workgroup" and dtype not in offered.workgroup_tiles:
        pytest.skip("the device has no workgroup tiles")
    if tier == "subgroup" and not offered.matrix_unit(dtype):
        assert dtype is lm.bfloat16 or not os.environ.get("LAZYML_TEST_MATRIX_UNITS")
        pytest.skip("the device has no matrix units")
    with lm.default_device(variant(backend, **WITHOUT[tier])):
        yield dtype


def operand(rng, dtype, *shape, transposed=False):
    array = rng.normal(size=shape).astype(dtype.dtype)
    tensor = lm.asarray(array.swapaxes(-1, -2)).mT if transposed else lm.asarray(array)
    return tensor, array.astype(np.float64)


def assert_close(found, expected, depth):
    """Within a few roundings to the dtype, and float32's error over a sum of that depth."""
    step = float(lm.finfo(found.dtype).eps)
    scale = np.abs(expected).max()
    error = np.abs(found.numpy().astype(np.float64) - expected).max()
    assert error <= scale * (step + 1e-7 * depth**0.5)


def check_product(rng, dtype, shape, left_transposed, right_transposed, batch=()):
    rows, depth, columns = shape
    a, plain_a = operand(rng, dtype, *batch, rows, depth, transposed=left_transposed)
    b, plain_b = operand(rng, dtype, *batch, depth, columns, transposed=right_transposed)
    assert_close(a @ b, plain_a @ plain_b, depth)


def check_epilogue(rng, dtype, shape):
    rows, depth, columns = shape
    x, w, bias, residual = (
        operand(rng, dtype, *part)
        for part in ((rows, depth), (columns, depth), (columns,), (rows, columns))
    )
    before = x[0] @ w[0].T + bias[0]
    after = F.relu(before) + residual[0]
    lm.realize(before, after)
    expected = x[1] @ w[1].T + bias[1]
    assert_close(before, expected, depth)
    assert_close(after, np.maximum(before.numpy().astype(np.float64), 0) + residual[1], depth)


@pytest.mark.parametrize("number", range(len(SHAPES)))
def test_any_shape_in_any_layout(dtype, rng, number):
    check_product(rng, dtype, SHAPES[number], number & 1, number & 2)


def test_results_are_rounded_to_nearest(dtype, rng):
    """Small integers have exact sums, so all that shows is the last rounding."""
    a, b = (rng.integers(-60, 60, shape).astype(dtype.dtype) for shape in ((32, 16), (16, 32)))
    expected = (a.astype(np.float32) @ b.astype(np.float32)).astype(dtype.dtype)
    np.testing.assert_array_equal((lm.asarray(a) @ lm.asarray(b)).numpy(), expected)


def test_a_batch(dtype, rng):
    check_product(rng, dtype, (24, 40, 16), False, True, batch=(2, 3))


def test_an_epilogue_with_two_outputs(dtype, rng):
    check_epilogue(rng, dtype, (40, 72, 56))


@pytest.mark.parametrize("number", range(len(LARGE)))
def test_sizes_that_fill_a_gpu(dtype, rng, number):
    if lm.get_device().capabilities.emulated:
        pytest.skip("too large for a software driver")
    check_product(rng, dtype, LARGE[number], number & 1, number & 2)
    check_epilogue(rng, dtype, LARGE[number])


@pytest.mark.slow
def test_sizes_as_arguments(dtype, rng):
    before = lm.stats().kernels_compiled
    for rows in range(41, 61):
        check_epilogue(rng, dtype, (rows, 136, 72))
    assert lm.stats().kernels_compiled - before <= 8
