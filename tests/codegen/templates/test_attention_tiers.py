"""Every attention template against PyTorch. A tier that the device lacks is skipped."""

import functools
import itertools

import numpy as np
import pytest

import lazyml as lm
import lazyml.nn.functional as F
from lazyml.codegen.kernel_ir.program import TileReduce
from lazyml.codegen.lowering import lower
from lazyml.codegen.templates.attention import pipelined
from lazyml.ir.capabilities import Capabilities, MatrixUnit
from lazyml.runtime.variants import variants
from tests.support.attention import TIERS, TOLERANCE, Case, check, on_tier
from tests.support.devices import variant

QUICK = [
    Case(37, 50, 24, batch=2, heads=4, key_heads=2, causal=True, offset=2),
    Case(32, 32, value_depth=8, mask="huge", key_heads=1, dropout=0.3),
]
MORE = [
    Case(64, 64, causal=True),
    Case(21, 70, 8, causal=True, mask="padding", batch=2),
    Case(45, 19, 7, value_depth=5, mask="bool", scale=-0.4),
    Case(20, 33, causal=True, offset=-9, mask="additive", key_heads=1),
    Case(8, 1100, heads=1, causal=True, offset=1000),
    Case(1100, 6, heads=2, key_heads=1),
    Case(21, 1100, batch=2, heads=1, causal=True, offset=(1079, 4), softcap=2.0, dropout=0.5),
]
#: Sizes that reach the tilings, the unrolled loops and the pieces of a real GPU.
LARGE = [
    *(Case(n, n, 64, batch=2, causal=c) for n, c in itertools.product((512, 333), (False, True))),
    *(Case(200, 290, depth, causal=True, offset=70) for depth in (32, 80, 128, 256)),
    *(Case(150, 400, 64, mask=mask, batch=2) for mask in ("bool", "padding", "additive")),
    Case(256, 640, 96, value_depth=160, heads=6, key_heads=2, causal=True),
    Case(700, 130, 64, heads=4, key_heads=1, causal=True, mask="padding"),
    Case(1024, 1024, 64, batch=3, heads=8, causal=True),
    Case(128, 128, 64, batch=24, heads=12),
    Case(512, 512, 64, batch=12, heads=12, dropout=0.1),
    Case(333, 333, 128, heads=4, key_heads=2, causal=True, dropout=0.2),
    Case(700, 900, 256, batch=2, causal=True, offset=(200, 3), window=300, softcap=3.0),
    Case(1024, 1024, 64, batch=3, heads=8, causal=True, window=256),
    Case(1030, 1030, 96, batch=3, heads=24, causal=True),
]
DECODING = [
    Case(1, 256, 64, heads=3, causal=True, offset=128),
    Case(3, 90, 20, value_depth=7, heads=6, key_heads=2, batch=2, causal=True, offset=-1),
    Case(2, 5000, 32, heads=2, key_heads=1, mask="huge"),
    Case(1, 2100, 256, heads=1, causal=True, offset=3),
    Case(1, 40, 128, heads=8, key_heads=2, batch=70, mask="padding"),
    Case(4, 1, 1, mask="bool"),
    Case(3, 3000, 32, heads=4, key_heads=2, dropout=0.4),
    Case(2, 300, 256, batch=3, key_heads=1, causal=True, offset=(0, 70, 298), window=50, softcap=2),
]


def _check(tier, case, dtype):
    with on_tier(tier, dtype) as device:
        if device.capabilities.emulated and case in LARGE:
            pytest.skip("too large for a software driver")
        names = check(case, dtype)
    assert {"attention", "attention_grad"} <= names
    assert not any("matmul" in name for name in names)


@pytest.mark.parametrize("case", QUICK, ids=str)
@pytest.mark.parametrize("tier", TIERS)
def test_output_and_gradients_match_pytorch(tier, case):
    _check(tier, case, lm.float16)


@pytest.mark.slow
@pytest.mark.parametrize("case", MORE + LARGE, ids=str)
@pytest.mark.parametrize("tier", TIERS)
def test_output_and_gradients_match_pytorch_over_shapes_and_masks(tier, case):
    _check(tier, case, lm.float32 if tier == "registers" else lm.float16)


@pytest.mark.parametrize("tier", ["registers", pytest.param("pipelined", marks=pytest.mark.slow)])
def test_windows_caps_and_offsets_match_pytorch(tier):
    """`test_chip_values.py` has these options on the subgroup tier."""
    options = {"causal": True, "offset": (30, -3), "window": 21, "softcap": 1.5}
    _check(tier, Case(37, 70, 8, batch=2, key_heads=1, **options), lm.float16)


@pytest.mark.slow
@pytest.mark.parametrize("case", [QUICK[0], LARGE[1], LARGE[6]], ids=str)
@pytest.mark.parametrize("tier", TIERS)
def test_bfloat16_matches_pytorch(tier, case):
    _check(tier, case, lm.bfloat16)


@pytest.mark.parametrize("dtype", [lm.float32, lm.float16], ids=str)
@pytest.mark.parametrize("case", DECODING, ids=str)
def test_decoding_matches_pytorch(vulkan, case, dtype):
    assert "attention" in check(case, dtype, gradients=False)


@pytest.mark.parametrize("slope", [-0.5, 0.01, 0.1, 3.0])
def test_peaks_that_are_raised_late_lose_nothing(rng, slope):
    """Scores that rise along the keys pass a peak's slack never, now and then, or at each step."""
    ramp = (np.arange(300) * slope).astype(np.float16)
    gains = np.linspace(-1, 1, 40).astype(np.float16)
    values = rng.standard_normal((300, 16)).astype(np.float16)
    scores = np.outer(gains.astype(float), ramp)
    weights = np.exp(scores - scores.max(1, keepdims=True))
    with on_tier("pipelined", lm.float16):
        query, key = (lm.asarray(np.pad(x[:, None], ((0, 0), (0, 15)))) for x in (gains, ramp))
        found = F.scaled_dot_product_attention(query, key, lm.asarray(values), scale=1.0).numpy()
    expected = weights / weights.sum(1, keepdims=True) @ values
    np.testing.assert_allclose(found, expected, atol=TOLERANCE[lm.float16] * abs(expected).max())


def test_a_tile_of_several_units_is_right_if_the_device_takes_it(monkeypatch):
    usual = pipelined.choose

    def taller(problem, preferred):
        default = usual(problem, preferred)
        tiling = default._replace(height=2 * default.height)
        return tiling if pipelined._fits(problem, tiling) else default

    monkeypatch.setattr(pipelined, "choose", taller)
    with on_tier("pipelined", lm.float16), lm.default_device(variant.__wrapped__("vulkan")):
        assert "attention" in check(QUICK[0], lm.float16, gradients=False)


@pytest.mark.parametrize("unit_rows", [8, 16])
@pytest.mark.parametrize("tall_reductions", [True, False])
def test_tall_tiles_are_reduced_only_where_the_driver_can(vulkan, unit_rows, tall_reductions):
    limits = Capabilities(
        max_shared_bytes=1 << 16,
        subgroup_size=32,
        matrix_units=(MatrixUnit(lm.float16, unit_rows, 16, 16),),
        tile_functions=True,
        tall_reductions=tall_reductions,
        workgroup_tiles=frozenset({lm.float16}),
    )
    x = lm.zeros((1, 16, 1024, 64), lm.float16).realize()
    kernel = lm.schedule(F.scaled_dot_product_attention(x, x, x)).plan.steps[-1].kernel
    heights = {
        value.type.rows
        for _, program in variants(functools.partial(lower, kernel, limits, False))
        for value in program.instructions()
        if isinstance(value.op, TileReduce)
    }
    assert any(height > unit_rows for height in heights) == tall_reductions
