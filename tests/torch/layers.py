"""Compares a layer on our device and on the CPU."""

import copy

import torch
from torch.testing import assert_close


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def observed(function, operands, device):
    """The result, the gradients and a module's buffers."""
    is_module = isinstance(function, torch.nn.Module)
    function = copy.deepcopy(function).to(device) if is_module else function
    operands = [x.to(device, copy=True).requires_grad_(x.is_floating_point()) for x in operands]
    result = function(*operands)
    result.backward(random(*result.shape, seed=99).to(result))
    gradients = [x.grad for x in (*operands, *(function.parameters() if is_module else ()))]
    found = (result, *gradients, *(function.buffers() if is_module else ()))
    return [x if x is None else x.detach().cpu() for x in found]


def agree(function, *operands, **tolerances):
    ours, theirs = (observed(function, operands, device) for device in ("lazyml", "cpu"))
    assert_close(ours, theirs, equal_nan=True, **({"rtol": 1e-4, "atol": 1e-5} | tolerances))
