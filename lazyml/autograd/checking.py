"""Checks gradients against finite differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lazyml.ambient import enable_grad
from lazyml.autograd.reverse import propagate, seed_for
from lazyml.ir import dtypes
from lazyml.ops.complex_numbers import as_pairs, from_pairs
from lazyml.ops.conversion import asarray
from lazyml.tensor.realize import Array
from lazyml.tensor.tensor import Tensor

#: (eps, atol, rtol). Differences of float32 values keep about three digits.
_DEFAULTS = {dtypes.float64: (1e-6, 1e-5, 1e-3), dtypes.float32: (2.0**-8, 1e-3, 1e-2)}


class GradcheckError(AssertionError):
    """A gradient does not agree with finite differences."""


def gradcheck(
    function: Callable[..., Any],
    inputs: Any,
    *,
    eps: float | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    raise_exception: bool = True,
) -> bool:
    """Whether the whole Jacobian of `function` at `inputs` agrees with central differences.

    The inputs that require a gradient are checked, or all floating-point tensors if none does. It
    runs the function twice per input element, so keep them small. `grad` is left alone. A complex
    tensor counts as real numbers, with a last axis for its two parts.
    """
    args = list(inputs) if isinstance(inputs, tuple | list) else [inputs]
    args = [asarray(arg) if isinstance(arg, np.ndarray) else arg for arg in args]
    floats = [at for at, x in enumerate(args) if isinstance(x, Tensor) and x.dtype.is_inexact]
    checked = [at for at in floats if args[at].requires_grad] or floats
    if not checked:
        raise ValueError("gradcheck needs at least one floating-point tensor among its inputs")
    paired = [at for at in checked if args[at].dtype.is_complex]
    function = _of_pairs(function, paired)
    for at in checked:
        if at in paired:
            args[at] = as_pairs(args[at]._snapshot())
        if args[at].dtype not in _DEFAULTS:
            raise TypeError(f"gradcheck needs float32 or float64; input {at} is {args[at].dtype}")
        args[at] = args[at]._snapshot().requires_grad_()

    with enable_grad():
        outputs = _outputs(function, args)
        coarse = any(x.dtype is not dtypes.float64 for x in (*outputs, *(args[a] for a in checked)))
        defaults = _DEFAULTS[dtypes.float32 if coarse else dtypes.float64]
        step, absolute, relative = (
            default if given is None else given
            for given, default in zip((eps, atol, rtol), defaults, strict=True)
        )
        exact = _jacobians(outputs, [args[at] for at in checked])
        for at, analytic in zip(checked, exact, strict=True):
            numeric = _differences(function, args, at, step, len(analytic))
            wrong = np.argwhere(~(abs(analytic - numeric) <= absolute + relative * abs(numeric)))
            if len(wrong) and raise_exception:
                row, column = wrong[0]
                element = tuple(map(int, np.unravel_index(column, args[at].shape)))
                raise GradcheckError(
                    f"the gradient of result element {row} for element {element} of input {at} is "
                    f"{analytic[row, column]:.6g}, but finite differences give "
                    f"{numeric[row, column]:.6g} ({len(wrong)} of {numeric.size} entries differ)"
                )
            if len(wrong):
                return False
    return True


def _of_pairs(function: Callable[..., Any], paired: list[int]) -> Callable[..., Any]:
    return lambda *args: function(
        *(from_pairs(x) if n in paired else x for n, x in enumerate(args))
    )


def _outputs(function: Callable[..., Any], args: Sequence[Any]) -> list[Tensor]:
    returned = function(*(arg.copy() if isinstance(arg, Tensor) else arg for arg in args))
    results = returned if isinstance(returned, tuple | list) else [returned]
    outputs = [x for x in results if isinstance(x, Tensor) and x.dtype.is_inexact]
    if not outputs:
        raise TypeError("gradcheck needs a function that returns floating-point tensors")
    return [as_pairs(x) if x.dtype.is_complex else x for x in outputs]


def _flat(tensors: Sequence[Tensor]) -> Array:
    return np.concatenate([tensor.numpy().astype(np.float64).ravel() for tensor in tensors])


def _jacobians(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Array]:
    """For each input, a row per element of the outputs and a column per element of its own."""
    sources: list[Any] = [x._history for x in inputs]
    elements = [(output, at) for output in outputs for at in range(output.size)]
    jacobians = [np.zeros((len(elements), x.size)) for x in inputs]
    for row, (output, at) in enumerate(elements):
        if output.requires_grad:
            unit = (np.arange(output.size) == at).reshape(output.shape)
            found = propagate([seed_for(output, unit)], set(sources), retain_graph=True)
            for jacobian, source in zip(jacobians, sources, strict=True):
                if source in found:
                    jacobian[row] = _flat([found[source]])
    return jacobians


def _differences(
    function: Callable[..., Any], args: list[Any], at: int, step: float, rows: int
) -> Array:
    x = args[at]
    centre, jacobian = x.numpy(), np.zeros((rows, x.size))
    for column in range(x.size):
        points, values = [], []
        for sign in (1, -1):
            moved = centre.copy()
            moved.flat[column] += sign * step
            points.append(float(moved.flat[column]))
            nearby = asarray(moved, x.dtype, device=x.device, requires_grad=True)
            values.append(_flat(_outputs(function, [*args[:at], nearby, *args[at + 1 :]])))
        jacobian[:, column] = (values[0] - values[1]) / (points[0] - points[1])
    return jacobian
