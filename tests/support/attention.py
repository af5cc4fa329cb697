"""Attention cases, and their comparison with PyTorch in float64."""

import contextlib
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import lazyml as lm
import lazyml.nn.functional as F
from tests.support.devices import require, variant

#: The error allowed, over the largest value expected: a few roundings of the dtype.
TOLERANCE = {lm.float64: 1e-12, lm.float32: 1e-5, lm.float16: 3e-3, lm.bfloat16: 2.4e-2}

TIERS = ["pipelined", "workgroup", "subgroup", "registers"]


@contextlib.contextmanager
def on_tier(tier, dtype):
    """Make the default device one whose best attention template is `tier`, or skip the test."""
    offered = require("vulkan").capabilities
    if tier == "pipelined" and not (offered.tile_functions and offered.matrix_unit(dtype)):
        pytest.skip(f"the device has no functions on tiles of {dtype}")
    if tier == "workgroup" and not (dtype in offered.workgroup_tiles and offered.tall_reductions):
        pytest.skip(f"the device cannot reduce workgroup tiles of {dtype}")
    if tier == "subgroup" and not offered.matrix_unit(dtype):
        pytest.skip(f"the device has no matrix unit for {dtype}")
    hidden = {"tile_functions": False, "workgroup_tiles": frozenset(), "matrix_units": ()}
    device = variant("vulkan", **dict(list(hidden.items())[: TIERS.index(tier)]))
    with lm.default_device(device):
        yield device


@dataclass(frozen=True)
class Case:
    queries: int
    keys: int
    depth: int = 16
    value_depth: int | None = None
    batch: int = 1
    heads: int = 2
    key_heads: int | None = None
    causal: bool = False
    #: One for all sequences, or one for each.
    offset: int | tuple[int, ...] | None = None
    window: int | None = None
    softcap: float | None = None
    #: "bool", "padding", "additive", or "huge": finite, and on one row large enough to absorb all.
    mask: str | None = None
    scale: float | None = None
    dropout: float = 0.0

    def __str__(self):
        defaults = vars(Case(0, 0))
        return "-".join(f"{k}={v}" for k, v in vars(self).items() if v != defaults[k])


def make_inputs(case, dtype, rng):
    """Query, key, value and the output's gradient, as float64 that `dtype` holds exactly."""
    key_heads, value_depth = case.key_heads or case.heads, case.value_depth or case.depth
    shapes = [
        (case.heads, case.queries, case.depth),
        (key_heads, case.keys, case.depth),
        (key_heads, case.keys, value_depth),
        (case.heads, case.queries, value_depth),
    ]
    return [
        rng.standard_normal((case.batch, *shape)).astype(dtype.dtype).astype(np.float64)
        for shape in shapes
    ]


def make_mask(case, rng):
    if case.mask is None:
        return None
    if case.mask == "padding":
        lengths = rng.integers(1, case.keys + 1, (case.batch, 1, 1, 1))
        return np.arange(case.keys) >= case.keys - lengths
    seen = rng.random((case.heads, case.queries, case.keys)) < 0.7
    seen[0, -1] = False
    if case.mask == "bool":
        return seen
    hidden = -np.inf if case.mask == "additive" else np.finfo(np.float32).min
    return np.where(seen, rng.standard_normal(seen.shape), hidden).astype(np.float32)


def visible(case):
    """Whether causality and the window let a query see a key, as (batch, 1, queries, keys)."""
    offsets = np.broadcast_to(case.offset or 0, case.batch).reshape(-1, 1, 1, 1)
    age = offsets + np.arange(case.queries)[:, None] - np.arange(case.keys)
    return ((age >= 0) & (age < (case.window or np.inf))) | (not case.causal)


def reference(case, query, key, value, bias):
    """PyTorch's attention. It has no soft cap, so the change that one makes joins the mask."""
    if case.softcap is not None:
        keys = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
        scores = query @ keys.mT * (case.depth**-0.5 if case.scale is None else case.scale)
        bias = bias + (case.softcap * torch.tanh(scores / case.softcap) - scores)
    bias = torch.where(torch.tensor(visible(case)), bias, -np.inf)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(
            query, key, value, bias, scale=case.scale, enable_gqa=True
        )


def kept(case):
    """Dropout's mask for the first draw after `lm.random.seed(0)`, from the host's bits."""
    lm.random.seed(0)
    shape = case.batch, case.heads, case.queries + case.keys
    factors = lm.random.stream(lm.get_device("numpy")).bits(shape).numpy() | np.uint32(1)
    products = factors[..., : case.queries, None] * factors[..., None, case.queries :]
    return products / 2**32 > case.dropout


def dropping(case, query, key, value, bias):
    """The same with dropout. With the identity for values, attention gives its weights."""
    identity = torch.eye(case.keys, dtype=key.dtype).expand(*key.shape[:3], -1)
    weights = reference(case, query, key, identity, bias) * torch.tensor(kept(case))
    return weights @ value.repeat_interleave(case.heads // key.shape[1], 1) / (1 - case.dropout)


def expected(case, inputs, mask):
    """The output and the three gradients."""
    *operands, upstream = map(torch.tensor, inputs)
    bias = np.zeros((case.queries, case.keys))
    if mask is not None:
        bias = bias + (np.where(mask, 0, -np.inf) if mask.dtype == bool else mask)
    oracle = dropping if case.dropout else reference
    output = oracle(case, *(x.requires_grad_() for x in operands), torch.tensor(bias))
    return [x.detach().numpy() for x in (output, *torch.autograd.grad(output, operands, upstream))]


def attend(case, *operands):
    return F.scaled_dot_product_attention(
        *operands,
        dropout_p=case.dropout,
        is_causal=case.causal,
        scale=case.scale,
        enable_gqa=True,
        query_offset=None if case.offset is None else lm.asarray([case.offset])[0],
        window=case.window,
        softcap=case.softcap,
    )


def computed(case, inputs, mask, dtype, gradients=True):
    """The same, pending. The keys and values that no query sees are NaN."""
    query, key, value, upstream = inputs
    key, value = (np.where(visible(case).any(2)[..., None], x, np.nan) for x in (key, value))
    operands = [lm.asarray(x, dtype, requires_grad=gradients) for x in (query, key, value)]
    lm.random.seed(0)
    output = attend(case, *operands, mask)
    if not gradients:
        return [output]
    output.backward(lm.asarray(upstream, dtype))
    return [output, *(x.grad for x in operands)]


def assert_close(result, wanted, name=""):
    bound = TOLERANCE[result.dtype] * max(np.abs(wanted).max(initial=0), 1)
    actual = result.numpy().astype(np.float64)
    np.testing.assert_allclose(actual, wanted, rtol=0, atol=bound, err_msg=name, strict=True)


def check(case, dtype, gradients=True):
    """Compare with PyTorch on the default device, and return the names of the kernels."""
    rng = np.random.default_rng(0)
    inputs, mask = make_inputs(case, dtype, rng), make_mask(case, rng)
    results = computed(case, inputs, mask, dtype, gradients)
    with lm.profile() as profile:
        lm.realize(*results)
    names = ("output", "query gradient", "key gradient", "value gradient")
    for name, result, wanted in zip(names, results, expected(case, inputs, mask), strict=False):
        assert result.dtype is dtype
        assert_close(result, wanted, name)
    return {kernel.name for kernel in profile.kernels}
