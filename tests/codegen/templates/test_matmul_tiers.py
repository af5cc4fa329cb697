"""Every matmul template against float64. A tier that the device lacks is skipped."""

import os

import numpy as np
import pytest
import torch

import lazyml as lm
import lazyml.nn.functional as F
from lazyml.codegen.templates.matmul import registers, subgroup_tiling
from tests.support.blocks import decoded, random_blocks
from tests.support.devices import BACKENDS, reopened, require, variant

WITHOUT = {
    "narrowing": {},
    "subgroup": {"tile_functions": False},
    "registers": {"matrix_units": ()},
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
    *((6272, 136, 512), (512, 136, 6272), (6, 4128, 1100), (30, 2048, 5000)),
    *((64, 2048, 512), (50, 520, 2000), (13, 1032, 14000), (27, 640, 13000)),
]
#: Image, weight and options. Bounds are tested in bytes, four to a word, where they fit.
CONVOLUTIONS = {
    "four bounds": ((2, 8, 7, 9), (24, 8, 3, 3), {"padding": 1}),
    "few channels": ((1, 3, 17, 19), (16, 3, 7, 7), {"padding": 3, "stride": 2}),
    "groups": ((1, 16, 6, 6), (32, 8, 3, 3), {"padding": 2, "groups": 2}),
    "margins past a byte": ((1, 8, 300), (16, 8, 3), {"padding": 200, "stride": 3}),
    "a window that fills a byte": ((1, 8, 140), (16, 8, 2), {"padding": 130, "dilation": 127}),
    "a window past a byte": ((1, 8, 140), (16, 8, 2), {"padding": 130, "dilation": 128}),
    "six bounds": ((1, 8, 3, 4, 5), (16, 8, 3, 3, 3), {"padding": 1}),
}


@pytest.fixture(params=[name for name in BACKENDS if name != "numpy"])
def backend(request):
    return request.param


@pytest.fixture(params=TIERS, ids="-".join)
def dtype(request, backend):
    """A dtype, with a default device that multiplies it on one tier."""
    tier, dtype = request.param[0], getattr(lm, request.param[1])
    offered = require(backend).capabilities
    if tier == "narrowing" and not offered.tile_functions:
        pytest.skip("the device cannot convert tiles")
    if tier != "registers" and not offered.matrix_unit(dtype):
        is_promised = backend == "vulkan" and os.environ.get("LAZYML_TEST_MATRIX_UNITS")
        assert dtype is lm.bfloat16 or not is_promised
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


def test_tiles_of_rows_that_choose_their_matrices(dtype, rng):
    x, plain_x = operand(rng, dtype, 50, 40)
    matrices, plain = operand(rng, dtype, 3, 40, 24, transposed=True)
    groups = rng.integers(3, size=50)
    expected = np.einsum("rk,rkn->rn", plain_x, plain[groups])
    assert_close(lm.grouped_matmul(x, matrices, lm.asarray(groups)), expected, 40)


def test_an_epilogue_with_two_outputs(dtype, rng):
    check_epilogue(rng, dtype, (40, 72, 56))


@pytest.mark.parametrize("shape", [(37, 16, 34), (9, 24, 36), (70, 8, 33)])
def test_an_epilogue_on_rows_that_are_no_whole_vectors(dtype, rng, shape):
    check_epilogue(rng, dtype, shape)


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_patches_of_an_image(dtype, rng, name):
    image, weight, options = CONVOLUTIONS[name]
    (x, plain_x), (w, plain_w) = (operand(rng, dtype, *shape) for shape in (image, weight))
    function = f"conv{len(image) - 2}d"
    plain = map(torch.from_numpy, (plain_x, plain_w))
    expected = getattr(torch.nn.functional, function)(*plain, **options).numpy()
    assert_close(getattr(F, function)(x, w, **options), expected, plain_w[0].size)


@pytest.mark.parametrize("units", [(6, 2, 2, 2, 2, 1), (2, 6, 1, 2, 2, 2), (3, 3, 1, 1, 3, 1)])
def test_tiles_that_the_threads_do_not_divide(backend, rng, units, monkeypatch):
    """The first three numbers count matrix units. Such results leave in several parts."""
    if not (unit := require(backend).capabilities.matrix_unit(lm.float16)):
        pytest.skip("the device has no matrix units")
    extents = unit.rows, unit.columns, unit.depth
    sizes = (count * size for count, size in zip(units[:3], extents, strict=True))
    tiling = subgroup_tiling.Tiling(*sizes, *units[3:])
    monkeypatch.setattr(subgroup_tiling, "choose", lambda product, units: tiling)
    with lm.default_device(variant(backend, **WITHOUT["subgroup"])):
        check_product(rng, lm.float16, (104, 40, 112), True, False)
        check_epilogue(rng, lm.float16, (101, 72, 104))


@pytest.mark.parametrize(("units", "deep"), [((1, 2, 8), 4), ((2, 2, 2), 2), ((8, 8, 2), 1)])
def test_subgroups_that_share_the_depth_and_tiles_that_read_early(
    backend, rng, units, deep, monkeypatch
):
    if not (unit := require(backend).capabilities.matrix_unit(lm.float16)):
        pytest.skip("the device has no matrix units")
    extents = unit.rows, unit.columns, unit.depth
    sizes = (count * size for count, size in zip(units, extents, strict=True))
    side = 1 if deep > 1 else 2
    tiling = subgroup_tiling.Tiling(*sizes, side, side, buffers=1, subgroups_deep=deep)
    monkeypatch.setattr(subgroup_tiling, "choose", lambda product, units: tiling)
    with lm.default_device(reopened(backend)):
        check_product(rng, lm.float16, (19, 200, 41), True, False)
        check_epilogue(rng, lm.float16, (67, 136, 72))


@pytest.mark.parametrize("shape", [(33, 3, 47), (20, 24, 36), (40, 29, 16)])
def test_a_plain_loop_that_reads_ahead(rng, shape, monkeypatch):
    tiling = registers.Tiling(16, 16, 4, 4, 4, unroll=2, reads_ahead=True)
    monkeypatch.setattr(registers, "choose", lambda product, preferred: tiling)
    with lm.default_device(reopened("vulkan")):
        check_product(rng, lm.float32, shape, shape[0] & 1, True)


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


@pytest.mark.parametrize(
    ("format", "shape", "step", "buffers"),
    [("Q4_K", (9, 256, 20), 32, 2), ("Q3_K", (17, 256, 35), 32, 1), ("Q5_0", (10, 96, 9), 64, 1)],
)
def test_codes_wait_in_registers(backend, rng, monkeypatch, format, shape, step, buffers):
    """Unit vectors pick the weights, which must be those of `dequantize` to the bit."""
    if not (unit := require(backend).capabilities.matrix_unit(lm.float16)):
        pytest.skip("the device has no matrix units")
    rows, depth, columns = shape
    tiling = subgroup_tiling.Tiling(unit.rows, 2 * unit.columns, step, 1, 2, buffers)
    monkeypatch.setattr(subgroup_tiling, "choose", lambda product, units: tiling)
    data, picked = random_blocks(rng, format, (columns, depth)), rng.integers(depth, size=rows)
    plain = decoded(data, format).astype(np.float16)
    with lm.default_device(reopened(backend)):
        weight = lm.from_blocks(data, format, lm.float16)
        found = lm.asarray(np.eye(depth, dtype=np.float16)[picked]) @ weight.T
        np.testing.assert_array_equal(found.numpy(), plain.T[picked])
        x, plain_x = operand(rng, lm.float16, depth, rows)
        assert_close(weight @ x, plain @ plain_x, depth)


@pytest.mark.parametrize("rows", [1, 2, 8, 29, 64, 500])
@pytest.mark.parametrize(("format", "depth"), [("Q4_K", 4352), ("Q6_K", 4096), ("IQ4_NL", 2080)])
def test_quantised_sizes_that_fill_a_gpu(backend, rng, format, depth, rows):
    if require(backend).capabilities.emulated:
        pytest.skip("too large for a software driver")
    data = random_blocks(rng, format, (2100, depth))
    x = (rng.normal(size=(rows, depth)) / depth).astype(np.float16)
    with lm.default_device(require(backend)):
        found = lm.asarray(x) @ lm.from_blocks(data, format, lm.float16).T
    assert_close(found, x.astype(np.float64) @ decoded(data, format).T, depth)
