"""Products of one vector with quantised weights, which scale the sum of each group."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lazyml as lm
import lazyml.nn.functional as F
from lazyml.codegen.templates.matmul import block_lines, vector_tiling
from tests.support.blocks import decoded, random_blocks
from tests.support.devices import reopened, require


@pytest.fixture
def runs(monkeypatch):
    """The length of each run that a kernel is built to take as block lines."""
    found, add = set(), block_lines.BlockLines.add_products
    monkeypatch.setattr(
        block_lines.BlockLines,
        "add_products",
        lambda lines, *arguments: found.add(lines.width) or add(lines, *arguments),
    )
    with lm.default_device(reopened("vulkan")):  # it has built no kernel yet
        yield found


def quantised(rng, format, shape, dtype=lm.float32):
    data = random_blocks(rng, format, shape)
    return lm.from_blocks(data, format, dtype), decoded(data, format).astype(np.float64)


def assert_product(found, expected):
    rounding = float(lm.finfo(found.dtype).eps) / 2
    assert_allclose(
        found.numpy().astype(np.float64), expected, rounding, 1e-5 * abs(expected).max()
    )


@pytest.mark.parametrize("format", ["Q2_K", "Q3_K", "Q4_K", "Q5_1", "Q6_K", "MXFP4"])
def test_a_product_of_several_rounds_has_ggufs_values(runs, rng, format):
    weight, plain = quantised(rng, format, (11, 2304), lm.float16)
    x = rng.normal(size=2304).astype(np.float16)
    assert_product(F.linear(lm.asarray(x), weight), plain @ x)
    assert runs == {32}


@pytest.mark.parametrize(("format", "width"), [("Q3_K", 8), ("Q2_K", 32), ("Q5_K", 32)])
def test_a_unit_vector_picks_a_weight_exactly(runs, rng, monkeypatch, format, width):
    monkeypatch.setattr(vector_tiling, "_VECTOR_BYTES", 4 * width)
    weight, plain = quantised(rng, format, (9, 256))
    found = lm.eye(256)[:, None] @ lm.broadcast_to(weight.T, (256, 256, 9))
    assert_array_equal(found.numpy()[:, 0], plain.T)
    assert runs == {width}


@pytest.mark.parametrize("format", ["Q2_K", "Q4_1", "Q5_K"])
@pytest.mark.parametrize("size", [2.0**-24, 1.0, 2.0**15])
def test_codes_that_are_read_as_halves_are_exact_beside_any_half(runs, rng, format, size):
    data = random_blocks(rng, format, (9, 256), scale=2.0**-14 if size > 1 else 1.0)
    weight, vectors = lm.from_blocks(data, format, lm.float16), np.eye(256, dtype=np.float16) * size
    found = lm.asarray(vectors)[:, None] @ lm.broadcast_to(weight.T, (256, 256, 9))
    assert_array_equal(found.numpy()[:, 0], (decoded(data, format).T * size).astype(np.float16))
    assert runs == {32}


def test_twins_of_two_formats_with_a_norm_where_threads_are_few(rng):
    with lm.default_device(require("limited")):
        (gate, first), (up, second) = (quantised(rng, x, (10, 256)) for x in ("IQ4_NL", "Q4_K"))
        x = rng.normal(size=256).astype(np.float32)
        normed = F.rms_norm(lm.asarray(x), 256, eps=0.0)
    found = F.linear(normed, gate) + F.linear(normed, up)
    assert_product(found, (first + second) @ x / np.sqrt(np.mean(x * x)))


@pytest.mark.parametrize(
    "view",
    [
        lambda xp, w: w[:, 4:68],
        lambda xp, w: w[:, ::2],
        lambda xp, w: xp.pad(w, ((0, 0), (0, 16))),
        lambda xp, w: w.reshape(-1, 36),
    ],
)
def test_views_whose_runs_cross_groups_are_decoded_by_element(runs, rng, view):
    weight, plain = quantised(rng, "Q4_1", (18, 128))
    x = rng.normal(size=view(np, plain).shape[1]).astype(np.float32)
    assert_product(F.linear(lm.asarray(x), view(lm, weight)), view(np, plain) @ x)
    assert not runs
