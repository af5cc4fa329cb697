import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import lazyml as lm
import lazyml.nn.functional as F
from lazyml import nn
from tests.support.layers import assert_all_close, cases, check_module, normal, twins


@cases(
    {
        "padded": (lambda nn: nn.Conv2d(3, 8, 3, padding=1), (2, 3, 7, 6)),
        "strided": (lambda nn: nn.Conv2d(8, 5, (3, 2), 2, (1, 0), (1, 2)), (2, 8, 8, 9)),
        "depthwise": (lambda nn: nn.Conv2d(4, 8, 3, 2, 1, groups=4), (2, 4, 7, 7)),
        "grouped_transposed": (lambda nn: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, 2), (2, 4, 4, 3)),
    },
    {
        "pointwise": (lambda nn: nn.Conv2d(16, 8, 1, bias=False), (2, 16, 5, 5)),
        "strided_pointwise": (lambda nn: nn.Conv2d(8, 16, 1, 2), (2, 8, 6, 5)),
        "grouped": (lambda nn: nn.Conv2d(6, 9, 3, groups=3), (2, 6, 5, 5)),
        "one_channel": (lambda nn: nn.Conv2d(1, 1, 3, padding=4), (1, 1, 3, 3)),
        "same": (lambda nn: nn.Conv1d(2, 3, 3, padding="same", dilation=3), (2, 2, 9)),
        "unbatched": (lambda nn: nn.Conv1d(5, 3, 4, 3), (5, 12)),
        "reflect": (lambda nn: nn.Conv2d(2, 3, 3, 1, (1, 2), padding_mode="reflect"), (1, 2, 4, 5)),
        "volume": (lambda nn: nn.Conv3d(2, 3, 2, (1, 2, 1), 1), (1, 2, 3, 4, 3)),
        "dilated_transposed": (lambda nn: nn.ConvTranspose1d(3, 2, 3, 1, 0, 1, dilation=2), (3, 5)),
    },
)
def test_convolutions_and_their_gradients_match_pytorch(device, case):
    check_module(*case)


@settings(max_examples=80)
@given(st.data())
def test_any_geometry_matches_pytorch(data):
    def pair(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * 2))

    groups, transposed = data.draw(st.integers(1, 3)), data.draw(st.booleans())
    inputs, outputs = (n * groups for n in pair(1, 5))
    options = {"stride": pair(1, 3), "padding": pair(0, 3), "dilation": pair(1, 2)}
    if transposed:
        options["output_padding"] = tuple(
            data.draw(st.integers(0, n - 1)) for n in options["stride"]
        )
    size, shape = pair(1, 4), (2, inputs, *pair(1, 8))

    def build(nn):
        kind = nn.ConvTranspose2d if transposed else nn.Conv2d
        return kind(inputs, outputs, size, groups=groups, **options)

    try:
        empty = not build(torch.nn)(torch.zeros(shape)).numel()
    except RuntimeError:
        empty = True
    if empty:
        with pytest.raises(ValueError):
            build(nn)(lm.zeros(shape))
    assume(not empty)
    check_module(build, shape)


@cases({"float16": (lm.float16, 2e-3)}, {"bfloat16": (lm.bfloat16, 2e-2)})
def test_half_precision_accumulates_in_float32(device, case):
    dtype, tolerance = case
    ours, theirs = twins(lambda nn: nn.Conv2d(16, 16, 3, padding=1))
    x = lm.asarray(normal(2, 16, 8, 8), dtype, requires_grad=True)
    exact = torch.tensor(normal(2, 16, 8, 8), requires_grad=True)
    y, expected = ours.to(dtype)(x), theirs(exact)
    y.backward(normal(*y.shape, seed=1))
    expected.backward(torch.tensor(normal(*y.shape, seed=1)))
    assert y.dtype is x.grad.dtype is ours.weight.grad.dtype is dtype
    found = [y, x.grad, ours.weight.grad]
    assert_all_close(found, [expected, exact.grad, theirs.weight.grad], tolerance)


def test_convolution_norm_and_relu_are_one_kernel_at_inference():
    def block(nn):
        return [nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU()]

    def names(blocks):
        model, _ = twins(lambda nn: nn.Sequential(*(m for _ in range(blocks) for m in block(nn))))
        with lm.no_grad():
            y = model.eval()(lm.asarray(normal(2, 8, 16, 16))).permute(0, 2, 3, 1)
        return [kernel.name for kernel in lm.schedule(y).kernels]

    # The one kernel besides lays out the weights and the first image.
    assert [name.startswith("matmul") for name in names(3)] == [False, True, True, True]


def test_a_transposed_convolution_reaches_the_size_asked_for():
    build = lambda nn: nn.ConvTranspose2d(2, 2, 3, 2, 1)  # noqa: E731
    check_module(build, (1, 2, 3, 3), call=lambda layer, x: layer(x, output_size=(5, 6)))
    with pytest.raises(ValueError, match="output_size"):
        build(nn)(lm.zeros((1, 2, 3, 3)), output_size=(5, 7))


def test_an_empty_batch_gives_an_empty_result():
    assert nn.Conv2d(3, 4, 3)(lm.zeros((0, 3, 5, 5))).numpy().shape == (0, 4, 3, 3)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nn.Conv2d(3, 4, 3)(lm.zeros((1, 2, 5, 5))), "2 channels"),
        (lambda: nn.Conv2d(3, 4, 7)(lm.zeros((1, 3, 5, 5))), "does not fit"),
        (lambda: nn.Conv2d(3, 4, 3)(lm.zeros((5, 5))), r"shape \(5, 5\)"),
        (lambda: nn.Conv2d(3, 4, 3, groups=2), "2 groups"),
        (lambda: nn.Conv2d(3, 4, 3, stride=2, padding="same"), "stride of 1"),
        (lambda: nn.Conv2d(3, 4, 3, stride=0), "stride"),
        (lambda: F.conv1d(np.ones((1, 1, 3)), np.ones((2, 1, 1)), np.ones(1)), "bias"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
