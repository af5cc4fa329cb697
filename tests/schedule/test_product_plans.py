"""How the products of a language model are cut and padded for a large GPU."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose

import lazyml as lm
import lazyml.nn.functional as F
from lazyml.ir.capabilities import Capabilities, MatrixUnit
from lazyml.schedule.rewrites import alignment
from tests.support.devices import reopened

UNITS = (MatrixUnit(lm.float16, 16, 16, 16),)
GPU = Capabilities(compute_units=128, subgroup_size=32, matrix_units=UNITS)


def zeros(*shape):
    return lm.asarray(np.zeros(shape, np.float16))


def weight(lines, depth, quantised=True):
    blocks = np.zeros((lines, depth // 32 * 18), np.uint8)
    return lm.from_blocks(blocks, "Q4_0", lm.float16) if quantised else zeros(lines, depth)


def shapes(result, capabilities=GPU):
    return [kernel.shapes for kernel in lm.schedule(result, capabilities=capabilities).kernels]


@pytest.mark.parametrize(
    ("rows", "quantised", "first"),
    [
        (1, True, (1, 2048)),
        (2, True, (4, 9, 2048)),
        (4, False, (4, 2048)),
        (5, False, (4, 9, 2048)),
    ],
)
def test_several_vectors_go_to_matrix_units_in_pieces(rows, quantised, first):
    result = F.linear(zeros(rows, 2048), weight(2048, 2048, quantised))
    assert shapes(result)[0] == [first]
    assert shapes(result, dataclasses.replace(GPU, matrix_units=())) == [[(rows, 2048)]]


def test_the_pieces_are_added_by_the_norm_that_reads_them():
    x = zeros(32, 2048)
    normed = F.rms_norm(x + F.linear(x, weight(2048, 2048)), 2048)
    assert shapes(normed) == [[(4, 32, 2048)], [(32, 2048)]]


def test_a_small_product_does_not_repeat_the_sum_of_pieces():
    normed = F.rms_norm(F.linear(zeros(2, 2048), weight(2048, 2048)), 2048)
    assert len(shapes(F.linear(normed, weight(64, 2048)))) == 3


def test_one_vector_is_cut_only_where_the_lines_cross_its_depth():
    assert len(shapes(zeros(1, 8192) @ zeros(512, 8192).T)) == 1
    assert len(shapes(zeros(1, 8192) @ zeros(8192, 512))) == 2


@pytest.mark.parametrize("shape", [(3, 1024), (2, 2, 1056)])
def test_padded_vectors_in_pieces_have_the_products_values(rng, monkeypatch, shape):
    monkeypatch.setattr(alignment, "_wants_tiles", lambda node, _: node.shape[-2] < 9)
    x, plain = (rng.normal(size=size).astype(np.float32) for size in (shape, (20, shape[-1])))
    with lm.default_device(reopened("vulkan", compute_units=16, max_loop_iterations=None)):
        matrix = lm.asarray(plain / 100).quantize("Q4_0")
        found = F.relu(lm.asarray(x) @ matrix.T + 1)
        assert len(lm.schedule(found).kernels) == 2
    assert_allclose(found.numpy(), np.maximum(x @ matrix.dequantize().numpy().T + 1, 0), atol=1e-5)


@pytest.mark.parametrize("width", [768, 2304])
def test_a_bias_gradient_shares_its_kernel_where_pieces_can_divide_the_rows(width):
    gradient = zeros(64, 197, width) * zeros(64, 197, width)
    kernels = lm.schedule(gradient, gradient.sum((0, 1)), capabilities=GPU).kernels
    assert [len(kernel.shapes) for kernel in kernels] == [2, 1]
