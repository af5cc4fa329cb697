"""NumPy's universal functions on tensors. An array's operators arrive here too."""

from __future__ import annotations

from typing import Any

import numpy as np

from lazyml.tensor.tensor import Tensor

#: The function behind each of an array's operators, and the tensor's method that answers it.
_REFLECTED = {
    np.add: "__radd__",
    np.subtract: "__rsub__",
    np.multiply: "__rmul__",
    np.true_divide: "__rtruediv__",
    np.floor_divide: "__rfloordiv__",
    np.remainder: "__rmod__",
    np.divmod: "__rdivmod__",
    np.power: "__rpow__",
    np.matmul: "__rmatmul__",
    np.bitwise_and: "__rand__",
    np.bitwise_or: "__ror__",
    np.bitwise_xor: "__rxor__",
    np.left_shift: "__rlshift__",
    np.right_shift: "__rrshift__",
}
_COMPARISONS = {
    np.less: "__gt__",
    np.less_equal: "__ge__",
    np.greater: "__lt__",
    np.greater_equal: "__le__",
    np.equal: "__eq__",
    np.not_equal: "__ne__",
}


def call(function: np.ufunc, method: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """`array + tensor` stays lazy. All else, `array += tensor` too, is NumPy's work on copies."""
    first = args[0]
    if method == "__call__" and not options and isinstance(first, np.ndarray | np.generic):
        if function in _REFLECTED:
            return getattr(args[1], _REFLECTED[function])(first)
        if function in _COMPARISONS:  # NumPy hands its scalars over as arrays here
            return getattr(args[1], _COMPARISONS[function])(np.asanyarray(first)[()])
    written = args[:1] if method == "at" else options.get("out", ())
    if any(isinstance(x, Tensor) for x in written):
        advice = f"use lm.{function.__name__}.at" if method == "at" else "assign its result"
        raise TypeError(f"NumPy's {function.__name__} cannot write to a tensor; {advice}")
    named = {name: _on_host(value) for name, value in options.items()}
    return getattr(function, method)(*map(_on_host, args), **named)


def _on_host(value: Any) -> Any:
    return value.numpy() if isinstance(value, Tensor) else value
