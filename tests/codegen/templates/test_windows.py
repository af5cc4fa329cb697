"""Pooling, depthwise convolution and group norms on channels-last images, against PyTorch."""

from unittest import mock

import numpy as np
import pytest
import torch

import lazyml as lm
import lazyml.nn.functional as F
from lazyml.codegen.templates import windows
from lazyml.ir.capabilities import Capabilities
from tests.support.devices import reopened
from tools.vendor_checks.unplugged import kernels_of


def depthwise(**options):
    return lambda f, x, w: f.conv2d(x, w, groups=x.shape[1], **options)


#: For each: the image, the weight, and a function of (functional, image, weight).
CASES = {
    "depthwise": ((2, 8, 6, 10), (8, 1, 3, 3), depthwise(padding=1)),
    "strided": ((1, 8, 8, 12), (8, 1, 3, 3), depthwise(padding=1, stride=2)),
    "odd": ((1, 4, 7, 9), (4, 1, 5, 2), depthwise(padding=(2, 0), stride=(2, 3), dilation=(1, 2))),
    "multiplied": ((1, 4, 5, 6), (8, 1, 3, 3), depthwise()),
    "maxima": ((2, 8, 8, 8), (8, 8, 1, 1), lambda f, x, w: f.max_pool2d(f.conv2d(x, w), 3, 2, 1)),
    "means": ((1, 4, 6, 7), (4, 4, 1, 1), lambda f, x, w: f.avg_pool2d(f.conv2d(x, w), 3, 1, 1)),
}


def results(library, functional, function, *operands):
    output = function(functional, *(x.requires_grad_() for x in operands))
    return [output.detach(), *library.autograd.grad((output * output).sum(), operands)]


def check(rng, image, weight, function):
    arrays = [rng.standard_normal(shape, np.float32) for shape in (image, weight)]
    found = results(lm, F, function, *map(lm.asarray, arrays))
    lm.realize(*found)
    theirs = (torch.tensor(x, dtype=torch.float64) for x in arrays)
    for ours, expected in zip(
        found, results(torch, torch.nn.functional, function, *theirs), strict=True
    ):
        np.testing.assert_allclose(ours.numpy(), expected, atol=1e-5 * abs(expected).max())


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients_of_blocks_of_windows(rng, name):
    with (
        lm.default_device(reopened("vulkan", compute_units=1)) as device,
        mock.patch.object(windows, "build", wraps=windows.build) as build,
    ):
        check(rng, *CASES[name])
    assert build.called or not device.capabilities.emulated


@pytest.mark.parametrize("stride", [1, 2])
def test_sizes_that_fill_a_gpu(vulkan, rng, stride):
    if vulkan.capabilities.emulated:
        pytest.skip("too large for a software driver")
    check(rng, (16, 96, 56, 42), (96, 1, 3, 3), depthwise(padding=1, stride=stride))


def u_net(f, x, w):
    library = lm if f is F else torch
    hidden = f.silu(f.group_norm(f.conv2d(x, w, padding=1) + 30, 2))
    joined = library.concatenate([hidden[:, :4], -hidden[:, 4:]], 1)
    return f.conv2d(f.interpolate(joined, scale_factor=2)[..., 1:, :], w)


def test_images_that_are_normalised_joined_and_sliced(device, rng):
    check(rng, (2, 8, 3, 4), (8, 8, 3, 3), u_net)


def test_such_images_stay_channels_last():
    def work():
        return [u_net(F, lm.ones((2, 8, 3, 5)).realize(), lm.ones((8, 8, 3, 3)).realize())]

    images = [x for kernel in kernels_of(work, Capabilities())[2:] for x in kernel.outputs]
    assert [x.shape for x in images if x.shape[:2] == (2, 8) and x.size > 16] == [(2, 8, 3, 8)]
