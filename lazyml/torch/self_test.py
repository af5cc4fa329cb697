"""Tries each of PyTorch's private hooks once. `releases.py` runs this on an untested release."""

from __future__ import annotations

import contextlib
import copy
import io
import threading

import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from lazyml.torch.private import NAME


def views_and_writes() -> None:
    results = []
    for device in (NAME, "cpu"):
        x = torch.arange(12.0).to(device).view(3, 4)
        x.t()[1].mul_(2)
        results.append((x.unfold(1, 2, 1) + 1).cpu())
    assert_close(*results)


def backward_passes() -> None:
    def hook(gradient: torch.Tensor) -> None:
        raise LookupError(threading.get_ident())

    x = torch.ones(3, device=NAME, requires_grad=True)
    torch.autograd.backward((x * x).sum())
    assert_close(x.grad, 2 * x)
    x.register_hook(hook)
    try:
        torch.autograd.backward(x.sum())
    except LookupError as error:
        assert_close(error.args[0], threading.get_ident(), rtol=0, atol=0)
    else:
        raise AssertionError("the hook's exception was lost")


def modules_and_autocast() -> None:
    layer = torch.nn.Linear(2, 2)
    weight = layer.weight
    layer.to(NAME)
    with torch.autocast(NAME, torch.bfloat16):
        dtype = layer(torch.ones(1, 2, device=NAME)).dtype
    if layer.weight is not weight or dtype is not torch.bfloat16:
        raise AssertionError("a parameter was replaced, or autocast had no effect")


def saving_and_copying() -> None:
    x, file = torch.arange(3.0).to(NAME), io.BytesIO()
    torch.save(copy.deepcopy(x), file)
    file.seek(0)
    assert_close(torch.load(file), x)
    with contextlib.suppress(BufferError):
        x.__dlpack__()
        raise AssertionError("DLPack was given an address")


def random_numbers() -> None:
    x = torch.ones(64, device=NAME, requires_grad=True)
    y = checkpoint(torch.nn.functional.dropout, x, use_reentrant=True)
    y.sum().backward()
    assert_close(x.grad, y)
    generators = [torch.Generator(NAME).manual_seed(1) for _ in range(2)]
    assert_close(*(torch.rand(3, device=NAME, generator=each) for each in generators))


def the_accelerator() -> None:
    torch.accelerator.synchronize()
    torch.accelerator.memory_allocated()
    assert_close(torch.ones(1).pin_memory(), torch.ones(1))


def compiling() -> None:
    x = torch.ones(3, device=NAME)
    assert_close(torch.compile(lambda y: y + y, backend=NAME)(x), 2 * x)


STEPS = (
    views_and_writes,
    backward_passes,
    modules_and_autocast,
    saving_and_copying,
    random_numbers,
    the_accelerator,
    compiling,
)


def main() -> None:
    for step in STEPS:
        print(step.__name__, flush=True)
        step()
