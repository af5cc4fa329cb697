import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import lazyml as lm
import lazyml.nn.functional as F
from tests.support.layers import cases, check_function, check_module, normal


def tied(*shape):
    """Few different values, so that most windows have several maxima."""
    return np.round(normal(*shape))


@cases(
    {
        "max": (lambda nn: nn.MaxPool2d(3, 2, 1), (2, 4, 7, 8)),
        "average": (lambda nn: nn.AvgPool2d(3, 2, 1, True, False), (2, 3, 6, 7)),
        "adaptive_max": (lambda nn: nn.AdaptiveMaxPool2d((3, 2)), (2, 3, 7, 5)),
    },
    {
        "plain_max": (lambda nn: nn.MaxPool2d(2), (2, 3, 7, 6)),
        "indices": (lambda nn: nn.MaxPool2d(3, 2, 1, 2, return_indices=True), (2, 3, 9, 8)),
        "unbatched": (lambda nn: nn.MaxPool1d(3, 2, ceil_mode=True), (3, 8)),
        "volume": (lambda nn: nn.MaxPool3d(2, 1, return_indices=True), (1, 2, 3, 4, 3)),
        "divisor": (lambda nn: nn.AvgPool2d(2, divisor_override=3), (1, 2, 5, 4)),
        "line": (lambda nn: nn.AvgPool1d(3, 1, 1), (2, 2, 5)),
        "global": (lambda nn: nn.AdaptiveAvgPool2d(1), (2, 3, 4, 5)),
        "even": (lambda nn: nn.AdaptiveAvgPool2d((2, None)), (2, 3, 4, 5)),
        "uneven": (lambda nn: nn.AdaptiveAvgPool2d((3, 7)), (2, 3, 8, 5)),
        "global_max": (lambda nn: nn.AdaptiveMaxPool1d(1), (2, 3, 6)),
    },
)
def test_pooling_matches_pytorch_where_values_tie(device, case):
    check_module(case[0], tied(*case[1]))


@settings(max_examples=80)
@given(st.data())
def test_any_window_matches_pytorch(data):
    def pair(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * 2))

    size, stride, ceil = pair(1, 4), pair(1, 4), data.draw(st.booleans())
    padding = tuple(data.draw(st.integers(0, n // 2)) for n in size)
    x, flag = tied(1, 2, *pair(1, 9)), data.draw(st.booleans())

    def pools(f, x):
        maxima = f.max_pool2d(x, size, stride, padding, ceil_mode=ceil, return_indices=True)
        return maxima, f.avg_pool2d(x, size, stride, padding, ceil, flag)

    try:
        pools(torch.nn.functional, torch.tensor(x))
    except RuntimeError:
        with pytest.raises(ValueError, match="does not fit"):
            pools(F, x)
        assume(False)
    check_function(pools, x)


def test_padding_never_wins_and_nan_always_does():
    x = np.float32([[[-np.inf, -np.inf, -5, np.nan, -2, -3]]])
    check_function(lambda f, x: f.max_pool1d(x, 3, 2, 1), x)
    assert F.max_pool1d(np.int8([[[-5, -7, -9]]]), 2, 2, 1).tolist() == [[[-5, -7]]]


def test_max_pooling_is_one_kernel_each_way():
    x = lm.asarray(normal(2, 16, 16, 8), requires_grad=True)
    y = F.max_pool2d(x.permute(0, 3, 1, 2), 3, 2, 1).permute(0, 2, 3, 1)
    y.backward(normal(*y.shape))
    assert len(lm.schedule(x.grad).kernels) == 2
