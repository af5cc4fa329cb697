"""Elementwise operators, reductions, scans and sorts, beyond OpInfo's float32 samples."""

import math

import pytest
import torch
from torch.nn import functional as F

import lazyml.torch  # noqa: F401

NAN, INF = math.nan, math.inf


def edges(dtype):
    if dtype is torch.bool:
        return torch.tensor([True, False, True])
    if dtype.is_floating_point:
        numbers = [0.0, -0.0, 1, -1, 0.1, 0.5, 2.5, -3, 3, 1, -7.3, 25, INF, -INF, NAN, 2, NAN]
        return torch.tensor(numbers, dtype=dtype)
    return torch.tensor([0, 1, 2, 3, 44, -1, -2, 1, -7, 70, 127, -127]).to(dtype)


def agrees(expression, x, **tolerances):
    """`y` is `x` as a column, so that an operator of both meets every pair."""
    expected, actual = (
        eval(expression, {"torch": torch, "F": F, "nan": NAN, "x": x, "y": x[:, None]})
        for x in (x.clone(), x.to("lazyml"))
    )
    torch.testing.assert_close(
        actual,
        expected,
        equal_nan=True,
        check_device=False,
        msg=lambda text: f"{expression} on {x.dtype}: {text}",
        **tolerances,
    )


ANY_DTYPE = """
    x + y; x * y; x / y; x + True; x * 0.1; x + 300; x * 1j; x + (y > 0).int()
    x == y; x < y; x == 0.1; x >= 300; x == -1; x < 2.5; x.logical_xor(y); x.sign(); x.angle()
    x * torch.tensor(3); x + torch.tensor(0.5, dtype=torch.float64); x.add(2, alpha=3)
    x * x.new_ones((), dtype=torch.int8); x + x.new_ones((), dtype=torch.float16)
    x.maximum(y); x.fmin(y); x.clamp(0.5); x.masked_fill(x == 1, 2.5); torch.where(x == 1, y, 0.1)
    x[:12].sum(); x[:12].prod(); x.sum(dtype=torch.bool); x.any(); x.count_nonzero(); x.aminmax()
    x.max(0); x.min(0); x.cumsum(0); x.cummax(0); x.flip(0).cummin(0); x[:12].mode().values
    x.sort(stable=True); x.sort(stable=True, descending=True); x[:0].sum()
"""
NUMBERS = """
    1 - x; x // 2; x % 3; x.fmod(2); x.div(2, rounding_mode='trunc'); x**0; x**1; x**2; x**3
    x.clamp(2, 1); x.clamp(y); x.relu(); x.heaviside(y); x.argmax()
    x.topk(2).values; x.kthvalue(2).values
    x.median(0); x.nanmedian(0); x.median(); x.nansum(); torch.bucketize(x, x[:12].sort().values)
"""
INTEGERS = """
    ~x; x & y; x | True; x << y; x >> y; x << 2; x**y; x.gcd(y); x // (y | 1); x % (y | 1)
    x.div(y | 1, rounding_mode='trunc'); x.sqrt(); x**0.5; x.clone().cumsum_(0)
"""
FLOATS = """
    x // y; x % y; x % 0.1; x.div(y, rounding_mode='trunc'); x**y; x**-0.5; x**-2; x.frac()
    x.clamp(0, nan); x.nan_to_num(); x.nextafter(y); x.copysign(y); x.frexp(); x.lerp(y, 0.9)
    x.logaddexp(y); x.xlogy(y); x.logit(0.125); x.logcumsumexp(0); x.logsumexp(0); x[:12].var()
    F.silu(x); F.elu(x); F.hardswish(x); F.softplus(x); F.logsigmoid(x); F.softshrink(x)
    x[:0].mean(); x[:0].median(); x[:0].softmax(0); x[:12].log_softmax(0); x[:12].histc(4)
"""


def each(*tables):
    return [x.strip() for x in ";".join(tables).replace("\n", ";").split(";") if x.strip()]


@pytest.mark.parametrize(
    ("dtype", "expressions"),
    [
        (torch.bool, each(ANY_DTYPE)),
        (torch.int64, each(ANY_DTYPE, NUMBERS, INTEGERS)),
        (torch.bfloat16, each(ANY_DTYPE, NUMBERS, FLOATS)),
        pytest.param(torch.uint8, each(ANY_DTYPE, NUMBERS, INTEGERS), marks=pytest.mark.slow),
        pytest.param(torch.float32, each(ANY_DTYPE, NUMBERS, FLOATS), marks=pytest.mark.slow),
    ],
    ids=["bool", "int64", "bfloat16", "uint8", "float32"],
)
def test_promotion_ties_and_nan_are_as_on_the_cpu(dtype, expressions):
    for expression in expressions:
        agrees(expression, edges(dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_number_beside_a_half_is_not_rounded_first(device, dtype):
    x = torch.linspace(-3, 3, 257).to(dtype)
    on_device = x.to("lazyml")
    for function in (
        lambda x: x * 1.003,
        lambda x: x + 1.003,
        lambda x: x * torch.tensor(1.003),
        lambda x: F.leaky_relu(x, 1.003),
    ):
        assert torch.equal(function(on_device).cpu(), function(x.float()).to(dtype))
    assert not torch.equal(x * 1.003, x * torch.tensor([1.003], dtype=dtype))


def test_a_number_past_float16_may_scale_it():
    agrees("x * 65536.0, x / 1e5", torch.tensor([1e-3, 0.5]).half())


def test_safe_softmax_gives_zeros_for_a_masked_row(device):
    x = torch.tensor([[-INF, -INF], [0.0, -INF], [NAN, 0.0], [1.0, 2.0]])
    agrees("torch.ops.aten._safe_softmax(x, -1)", x)


def test_logcumsumexp_keeps_early_elements_that_are_far_below_later_ones():
    agrees("x.logcumsumexp(0)", torch.linspace(-2000, 2000, 37))


def test_histc_counts_integers_as_cuda_does():
    experts = torch.tensor([0, 7, 3, 3, 9, -1])
    counts = experts.to("lazyml").histc(8, 0, 7)
    torch.testing.assert_close(counts.cpu(), experts.float().histc(8, 0, 7).long())


@pytest.mark.parametrize(
    ("expression", "dtype", "message"),
    [
        ("F.gelu(x)", torch.int64, "not implemented"),
        ("F.silu(x)", torch.int64, "not implemented"),
        ("x.softmax(0)", torch.int64, "not implemented"),
        ("x.hypot(x)", torch.int64, "not implemented"),
        ("x.lerp(x, 0.5)", torch.int64, "not implemented"),
        ("x.var()", torch.int64, "std and var"),
        ("x**-1", torch.int64, "negative integer powers"),
        ("x.clamp(max=1000)", torch.int8, "overflow"),
        ("x.masked_fill(x > 0, -1e9)", torch.float16, "overflow"),
        ("x.histc()", torch.float32, "not finite"),
        ("torch.special.i0e(x * 1j)", torch.float32, "not implemented"),
    ],
)
def test_what_the_cpu_refuses_is_refused(expression, dtype, message):
    for x in edges(dtype), edges(dtype).to("lazyml"):
        with pytest.raises(RuntimeError, match=message):
            eval(expression, {"torch": torch, "F": F, "x": x}).cpu()


@pytest.mark.parametrize("arguments", [(0,), (1,), (2,), (7, False), (8, True, 3.0)])
def test_a_kaiser_window(arguments):
    found = torch.kaiser_window(*arguments, device="lazyml")
    torch.testing.assert_close(found.cpu(), torch.kaiser_window(*arguments))


@pytest.mark.parametrize(
    "call",
    [
        "x.masked_fill(x > 0, torch.tensor(2.0))",
        "x.masked_fill_(x > 0, torch.tensor(2))",
        "x.copysign(torch.tensor(-1.0))",
        "torch.normal(torch.tensor(2.0), x.new_zeros(3))",
    ],
)
def test_a_cpu_tensor_without_axes_is_a_number(call):
    agrees(call, edges(torch.float32))
