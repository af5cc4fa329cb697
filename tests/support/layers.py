"""Runs one piece of code through lazyml's `nn` and PyTorch's, and compares values and gradients."""

import numpy as np
import pytest
import torch

import lazyml as lm
from tests.support.devices import BACKENDS


def cases(everywhere, elsewhere_slow=None):
    """Parametrises `device` and `case` by two dicts of named cases.

    Compiling is what costs time, so the second dict runs on NumPy by default and on the other
    back ends among the slow tests.
    """
    return lambda test: pytest.mark.parametrize(
        ("device", "case"),
        [
            pytest.param(
                backend,
                case,
                id=f"{backend}-{name}",
                marks=[pytest.mark.slow] * (name not in everywhere and backend != "numpy"),
            )
            for backend in BACKENDS
            for name, case in (everywhere | (elsewhere_slow or {})).items()
        ],
        indirect=["device"],
    )(test)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def _flat(result):
    if isinstance(result, tuple | list):
        return [leaf for part in result for leaf in _flat(part)]
    return [] if result is None else [result]


def _run(function, make, arrays, parameters):
    """The results, then the gradients of a random weighting of them."""
    inputs = [make(normal(*a) if isinstance(a, tuple) else a) for a in arrays]
    leaves = [x.requires_grad_() for x in inputs if "float" in str(x.dtype)]
    results = _flat(function(*inputs))
    terms = [(y * make(normal(*y.shape, seed=1))).sum() for y in results if y.requires_grad]
    if terms:
        sum(terms).backward()
    return [y.detach() for y in results] + [x.grad for x in (*leaves, *parameters)]


def assert_all_close(found, expected, tolerance=1e-5):
    """The tolerance is relative to each tensor's largest finite element, or to 1."""
    lm.realize(*_flat(found))
    for number, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        if theirs is None:
            assert ours is None, f"tensor {number}"
            continue
        theirs = theirs.detach().double().numpy()
        assert ours.shape == theirs.shape, f"tensor {number}"
        scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
        np.testing.assert_allclose(
            ours.numpy().astype(float), theirs, 0, tolerance * scale, err_msg=f"tensor {number}"
        )


def check_function(function, *arrays, tolerance=1e-5):
    """`function(nn.functional, *tensors)`. A tuple among `arrays` is the shape of a random one."""
    found = _run(lambda *x: function(lm.nn.functional, *x), lm.asarray, arrays, ())
    expected = _run(lambda *x: function(torch.nn.functional, *x), torch.tensor, arrays, ())
    assert_all_close(found, expected, tolerance)


def twins(build):
    """`build(nn)` in both libraries, with the same weights, none of them left at 0 or 1."""
    torch.manual_seed(0)
    ours, theirs = build(lm.nn), build(torch.nn)
    with torch.no_grad():
        for tensor in theirs.state_dict().values():
            if tensor.is_floating_point():
                tensor += torch.rand(tensor.shape) * 0.1
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict({name: x.numpy() for name, x in theirs.state_dict().items()})
    return ours, theirs


def check_module(build, *arrays, call=lambda module, *x: module(*x), tolerance=1e-5):
    """Compares `call(module, *tensors)`, all gradients, and the buffers afterwards."""
    found, expected = (
        _run(lambda *x, m=module: call(m, *x), make, arrays, list(module.parameters()))
        + list(module.buffers())
        for module, make in zip(twins(build), (lm.asarray, torch.tensor), strict=True)
    )
    assert_all_close(found, expected, tolerance)


def kernel_count(*tensors):
    return len(lm.schedule(*tensors).kernels)
