"""Runs a program under lazyml, and compares what it reads with the oracles."""

import contextlib
import textwrap
from unittest import mock

import numpy as np

import lazyml as lm
from lazyml.runtime import compiled
from tests.support.devices import LOW_LIMITS, require, variant
from tests.support.fuzz.reference import (
    HOST_NAMES,
    gradient_tolerance,
    host_data,
    numpy_names,
    torch_gradients,
)

#: plain: the device as it is. limited: it claims very low limits, and to be parallel, so that even
#: NumPy gets a GPU's plans; a CPU is held to AVX2. generic: every kernel takes its sizes as
#: arguments.
SETUPS = ("plain", "limited", "generic")


class InvalidProgramError(Exception):
    """The program is rightly refused, so it says nothing about lazyml."""


@contextlib.contextmanager
def _set_up(backend, setup):
    with contextlib.ExitStack() as stack:
        if setup == "limited" and require(backend).capabilities.processor:
            device = variant("avx2", max_bindings=LOW_LIMITS["max_bindings"])
        elif setup == "limited":
            device = variant(backend, **LOW_LIMITS, parallel=True)
        elif setup == "generic":
            device = variant(backend)  # a handle of its own, with no exact kernels in its cache
            stack.enter_context(mock.patch.object(compiled, "_EXACT_SIZES", 0))
        else:
            device = require(backend)
        stack.enter_context(lm.default_device(device))
        yield


def _run_lazyml(code):
    values, gradients = [], []

    def backward(loss, *leaves):
        if loss.requires_grad:
            loss.backward()
        return [lm.zeros(x.shape) if x.grad is None else x.grad for x in leaves]

    def compare(found):
        lm.realize(*found)
        gradients.extend(gradient.numpy() for gradient in found)

    names = {
        **HOST_NAMES,
        "xp": lm,
        "data": lambda *arguments: lm.asarray(host_data(*arguments)),
        "own": lambda x: x,
        "read": lambda x: values.append(x.numpy()),
        "realize": lm.realize,
        "capture": lm.capture,
        "leaf": lm.Tensor.requires_grad_,
        "gradients": backward,
        "compare": compare,
    }
    try:
        exec(code, names)
    finally:
        names.clear()
    return values, gradients


def expectations(source):
    """The values that a program reads, and its gradients."""
    values = []
    try:
        with np.errstate(all="ignore"):
            exec(source, numpy_names(values.append))
        return values, torch_gradients(source) if "gradients(" in source else []
    except (ArithmeticError, IndexError, NameError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidProgramError(repr(error)) from error


def check(source, backend, setup="plain"):
    """Assert that lazyml runs a program as the oracles do, with new and then cached plans."""
    source = textwrap.dedent(source)
    values, gradients = expectations(source)
    tolerance = gradient_tolerance(gradients)
    for attempt in ("first", "second"):
        with _set_up(backend, setup):
            found_values, found_gradients = _run_lazyml(compile(source, "<program>", "exec"))
        for number, (found, wanted) in enumerate(zip(found_values, values, strict=True)):
            where = f"read {number} of the {attempt} run"
            np.testing.assert_array_equal(found, wanted, where, strict=True)
        for number, (found, wanted) in enumerate(zip(found_gradients, gradients, strict=True)):
            where = f"gradient {number} of the {attempt} run"
            assert found.shape == wanted.shape, where
            np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance, err_msg=where)


def difference(source, backend, setup="plain"):
    """The exception that shows lazyml to be wrong about a program, or None."""
    try:
        check(source, backend, setup)
    except InvalidProgramError:
        raise
    except lm.DeviceLimitError as error:
        if setup == "limited" and "rows of workgroups" in str(error):
            raise InvalidProgramError("it needs a larger grid than the device claims") from error
        return error
    except Exception as error:
        return error
    return None
