"""LAZYML_CHECK=1."""

import inspect
import warnings

import numpy as np
import pytest

import lazyml as lm
import lazyml.nn.functional as F
from tests.support import fuzz
from tests.support.wrong_kernels import miscompile


@pytest.fixture(autouse=True)
def checking(monkeypatch):
    monkeypatch.setenv("LAZYML_CHECK", "1")


def line_above():
    return inspect.currentframe().f_back.f_lineno - 1


def test_the_first_wrong_kernel_is_named_with_its_line(own_vulkan, monkeypatch, rng):
    miscompile(monkeypatch, "subtract")
    x = lm.asarray(rng.random((8, 8)), lm.float32)
    y = lm.contiguous(x @ x)
    y = y - x.T
    line = line_above()
    with pytest.raises(lm.CheckError) as caught:
        (y @ x).numpy()
    message = str(caught.value)
    assert "kernel 1 (subtract)" in message and "64 of the 64 elements" in message
    assert f'"{__file__}", line {line}\n    y = y - x.T' in message


def test_an_update_is_not_repeated_after_a_failed_check(own_vulkan, monkeypatch):
    miscompile(monkeypatch, "subtract")
    x = lm.asarray(np.ones(100, np.float32))
    x -= 3
    with pytest.raises(lm.CheckError):
        x.numpy()
    with pytest.raises(lm.DeviceError, match="value is lost"):
        x.numpy()


def test_the_operation_that_first_makes_a_nan_is_named_with_its_line(device):
    x = lm.asarray([[1.0, -1.0]] * 2)
    lm.sqrt(x + 2).realize()
    y = lm.sqrt(x + 0)  # the plan of the line above would fit
    line = line_above()
    with pytest.warns(RuntimeWarning) as caught:
        y.realize()
        ((y * 2) @ y).numpy()
    (warning,) = caught
    assert "sqrt in kernel 0" in str(warning.message)
    assert (warning.filename, warning.lineno) == (__file__, line)


@pytest.mark.parametrize("dtype", [lm.float32, lm.float16])
def test_right_kernels_raise_no_alarm(device, rng, dtype):
    x = lm.asarray(rng.normal(size=(1, 2, 9, 16)), dtype, requires_grad=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        y = F.scaled_dot_product_attention(x, x, x, is_causal=True)
        centred = F.layer_norm(y, (16,))
        (F.gelu(centred).mean() + centred.sum()).backward()
        lm.realize(x.grad, lm.argsort(x.detach()))
    assert np.isfinite(x.grad.numpy()).all()


def test_checked_programs_keep_their_values(device):
    for seed in range(6):
        fuzz.check(fuzz.generate(seed).source(), str(device))
