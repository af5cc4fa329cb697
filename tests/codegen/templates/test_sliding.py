"""Convolutions whose taps share their loads, against PyTorch. Small integers have exact sums."""

import numpy as np
import pytest
import torch

import lazyml as lm
import lazyml.nn.functional as F
from lazyml.codegen.templates.matmul import subgroup_tiling
from lazyml.codegen.templates.matmul.sliding import Windows
from tests.support.devices import BACKENDS, require, variant

#: Image, weight and options, and the `Windows` that are found.
CASES = {
    "padded": ((4, 32, 8, 6), (24, 32, 3, 3), {"padding": 1}, (6, 3, 32)),
    "ragged rows": ((3, 16, 7, 8), (40, 16, 3, 3), {}, (6, 3, 16)),
    "one row": ((1, 16, 12), (16, 16, 3), {"padding": 1}, (12, 3, 16)),
    "two taps": ((2, 16, 9, 4), (16, 16, 3, 2), {"stride": (2, 1)}, (3, 2, 16)),
    "groups": ((2, 32, 5, 3), (32, 16, 1, 3), {"padding": (0, 1), "groups": 2}, (3, 3, 16)),
    "three axes": ((1, 16, 2, 3, 3), (16, 16, 2, 3, 3), {"padding": 1}, (3, 3, 16)),
    "even steps": ((6, 16, 9), (16, 16, 3), {"stride": 2, "dilation": 2}, (3, 3, 16)),
    "strided": ((2, 16, 7, 7), (16, 16, 3, 3), {"stride": 2}, None),
    "dilated": ((2, 16, 7, 7), (16, 16, 3, 3), {"dilation": 2}, None),
}


@pytest.fixture(params=[name for name in BACKENDS if name != "numpy"])
def backend(request):
    if not require(request.param).capabilities.matrix_unit(lm.float16):
        pytest.skip("the device has no matrix units")
    return request.param


def integers(rng, *shape):
    return rng.integers(-2, 3, shape).astype(np.float16)


@pytest.mark.parametrize(
    ("name", "narrows"), [*((name, True) for name in CASES), ("ragged rows", False)]
)
def test_taps_share_their_loads_where_pixels_and_taps_step_alike(
    backend, rng, monkeypatch, name, narrows
):
    """Sums that are not narrowed leave in several parts."""
    image, weight, options, windows = CASES[name]
    unit, seen = require(backend).capabilities.matrix_unit(lm.float16), []

    def choose(product, units):
        seen.append(found := Windows.of(product))
        taps, down = found.taps if found else 1, 1 + narrows
        sizes = 3 * down * unit.rows, 2 * unit.columns, taps * unit.depth
        return subgroup_tiling.Tiling(*sizes, down, 2, buffers=2 - narrows, taps=taps)

    monkeypatch.setattr(subgroup_tiling, "choose", choose)
    x, w, function = integers(rng, *image), integers(rng, *weight), f"conv{len(image) - 2}d"
    plain = (torch.from_numpy(array).float() for array in (x, w))
    expected = getattr(torch.nn.functional, function)(*plain, **options).movedim(1, -1).numpy()
    residual = integers(rng, *expected.shape)
    with lm.default_device(variant(backend, **({} if narrows else {"tile_functions": False}))):
        found = getattr(F, function)(lm.asarray(x), lm.asarray(w), **options)
        found = lm.moveaxis(found, 1, -1) + lm.asarray(residual)
        np.testing.assert_array_equal(found.numpy(), expected + residual)
    assert seen == [windows]


@pytest.mark.parametrize(
    ("image", "outputs"),
    [
        ((40, 64, 28, 28), 64),
        ((37, 96, 27, 28), 136),
        ((9, 32, 65, 64), 56),
        ((33, 64, 32, 32), 128),
    ],
)
def test_images_that_fill_a_gpu(backend, rng, image, outputs):
    if require(backend).capabilities.emulated:
        pytest.skip("too large for a software driver")
    x, w = integers(rng, *image), integers(rng, outputs, image[1], 3, 3)
    seed = integers(rng, image[0], outputs, *image[2:])

    def both_ways(library, make):
        given = make(x).requires_grad_()
        result = library.nn.functional.conv2d(given, make(w), padding=1)
        (gradient,) = library.autograd.grad(result, [given], make(seed))
        return result.detach().numpy(), gradient.numpy()

    with lm.default_device(require(backend)):
        found = both_ways(lm, lm.asarray)
    expected = both_ways(torch, lambda array: torch.from_numpy(array).float())
    for pair in zip(found, expected, strict=True):
        np.testing.assert_array_equal(*pair)
