"""Norms at zero, and batches with nothing in them."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as TF

import lazyml as lm
import lazyml.nn.functional as F
from lazyml import nn

ROWS = np.float32([[2, 2, 2], [0, 0, 0], [0, 1, -2], [1, 3, 4]])


def assert_like_pytorch(ours, theirs, rows=ROWS):
    x, y = lm.asarray(rows, requires_grad=True), torch.tensor(rows, requires_grad=True)
    found, wanted = ours(x), theirs(y)
    found.sum().backward()
    wanted.sum().backward()
    np.testing.assert_allclose(found.numpy(), wanted.detach(), rtol=1e-5, equal_nan=False)
    np.testing.assert_allclose(x.grad.numpy(), y.grad, rtol=1e-5, atol=1e-6, equal_nan=False)


def test_a_constant_row_gives_std_no_gradient(device):
    assert_like_pytorch(lambda x: lm.std(x, 1, correction=1), lambda x: x.std(1))


@pytest.mark.parametrize("order", [0.5, 1, 1.5, 2, 3, math.inf])
def test_a_norm_has_a_finite_gradient_at_zero(device, order):
    assert_like_pytorch(lambda x: lm.linalg.norm(x, order, 1), lambda x: x.norm(order, 1))


def test_hypot_and_norms_of_negative_order_have_no_gradient_at_zero(device):
    x = lm.asarray([0.0, 0.0, 2.0], requires_grad=True)
    (lm.hypot(x[0], x[1]) + lm.linalg.norm(x, -1) + lm.linalg.norm(x, -2)).backward()
    assert x.grad.tolist() == [0, 0, 0]


@pytest.mark.parametrize("p", [0, 0.5, 1, 2, math.inf])
def test_normalize_takes_any_order(device, p):
    assert_like_pytorch(lambda x: F.normalize(x, p), lambda x: TF.normalize(x, p))


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda nn: nn.BatchNorm1d(3), (0, 3)),
        (lambda nn: nn.BatchNorm1d(3, momentum=None), (2, 3, 0)),
        (lambda nn: nn.BatchNorm2d(3, track_running_stats=False), (0, 3, 2, 2)),
        (lambda nn: nn.BatchNorm2d(3).eval(), (0, 3, 2, 2)),
        (lambda nn: nn.GroupNorm(1, 3), (0, 3, 2)),
        (lambda nn: nn.LayerNorm(3), (0, 3)),
        (lambda nn: nn.RMSNorm(3), (2, 0, 3)),
    ],
)
def test_an_empty_batch_passes_a_norm_as_in_pytorch(device, make, shape):
    def run(xp, nn):
        layer, x = make(nn), xp.ones(shape, requires_grad=True)
        result = layer(x)
        result.sum().backward()
        state = [*(p.grad for p in layer.parameters()), *layer.buffers(), x.grad]
        return tuple(result.shape), [tensor.tolist() for tensor in state]

    assert run(lm, nn) == run(torch, torch.nn)
