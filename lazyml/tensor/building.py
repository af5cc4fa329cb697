"""`apply`: the one place where an operation on tensors becomes a node."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Sequence
from types import CodeType
from typing import Any

import numpy as np

from lazyml.ambient import grad_enabled, gradient_origin, keep_pending, module_scope, trace
from lazyml.ir import build
from lazyml.ir.dtypes import DType, Number
from lazyml.ir.node import Node, Op, Origin
from lazyml.ir.views import Shape
from lazyml.runtime.counters import totals
from lazyml.runtime.device import Device
from lazyml.runtime.numpy.formats import pattern_of
from lazyml.tensor import pending
from lazyml.tensor.history import Record
from lazyml.tensor.live import is_live
from lazyml.tensor.support import check_support
from lazyml.tensor.tensor import Tensor

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
#: Models are ordinary lazyml programs, so their lines are worth showing.
_MODELS = os.path.join(_PACKAGE, "models")
#: The modules whose public functions are methods.
_CALLED_BY_METHOD = ("lazyml.random.", "lazyml.ops.ufunc_methods")


class _InternalFiles(dict[str, bool]):
    def __missing__(self, name: str) -> bool:
        self[name] = name.startswith(_PACKAGE + os.sep) and not name.startswith(_MODELS)
        return self[name]


_internal = _InternalFiles()


def user_origin() -> Origin:
    """The innermost call from outside lazyml."""
    origin = gradient_origin.get()
    if origin is not False and origin is not True:
        return origin
    frame = sys._getframe(3)
    while _internal[frame.f_code.co_filename] and frame.f_back:
        frame = frame.f_back
    return frame.f_code, frame.f_lasti, module_scope.get(), origin


def user_call() -> tuple[str | None, CodeType, int]:
    """The public function of lazyml that the user has called, and the code and offset of that."""
    name, frame = None, sys._getframe(2)
    while _internal[(code := frame.f_code).co_filename] and frame.f_back:
        names = frame.f_globals
        is_called = code.co_name in names or names["__name__"].startswith(_CALLED_BY_METHOD)
        if is_called and code.co_name[0] not in "_<":
            name = code.co_name
        frame = frame.f_back
    return name, code, frame.f_lasti


def apply(
    op: Op, operands: Sequence[Tensor], shape: Shape, dtype: DType, arg: Any = None
) -> Tensor:
    """A new pending tensor. The caller has checked shapes and dtypes."""
    device = operands[0]._device
    inputs = []
    tracked, traced = False, trace.get()
    for operand in operands:
        inputs.append(operand.node if traced or operand._alias else operand._node)
        if operand._history is not None:
            tracked = True
        if operand._device is not device:
            raise ValueError(
                f"one operation got tensors on {device} and {operand._device}; "
                "move one of them with to_device"
            )
    node = Node(op, tuple(inputs), shape, dtype, arg)
    if dtype.needs_support:
        check_support(node, device)  # so that a refusal names the user's line
    node.origin = user_origin()
    result = Tensor(node, device)
    if tracked and dtype.is_inexact and grad_enabled.get():
        result._history = Record(node, [operand._history for operand in operands])
    if not traced and not keep_pending.get():
        backlog = pending.backlogs[device]
        recent = backlog.recent
        if len(recent) >= backlog.due or not backlog.low <= totals.bytes_in_use <= backlog.high:
            backlog.review(node)
        recent.append(weakref.ref(node))
    return result


def scalar(value: Number, dtype: DType, device: Device) -> Tensor:
    """A number that reaches kernels at run time, so that another value needs no other kernel."""
    if dtype.is_format:
        bits = Node(Op.SCALAR, (), (), dtype.storage, None, _pattern(value, dtype))
        return _from_pattern(Tensor(bits, device), dtype)
    if dtype.is_float:
        if type(value) is not float and not is_live(value):
            value = float(value)
    elif dtype.is_complex:
        parts = (scalar(part, dtype.real, device)._node for part in _parts(value))
        return Tensor(Node(Op.ELEMENTWISE, tuple(parts), (), dtype, "complex"), device)
    elif dtype.is_integer:
        value = int(value)
        if not dtype.lowest <= value <= dtype.highest:
            raise OverflowError(f"the Python integer {value} is out of range for {dtype}")
    else:
        value = bool(value)
    return Tensor(Node(Op.SCALAR, (), (), dtype, None, value), device)


def constant(value: Number, dtype: DType, device: Device) -> Tensor:
    """A number that is part of an operation's definition, and so of its kernel's text."""
    if dtype.is_format:
        return _from_pattern(constant(pattern_of(value, dtype), dtype.storage, device), dtype)
    return Tensor(build.constant(value, dtype), device)


def _parts(value: Any) -> tuple[Any, Any]:
    return (value.real, value.imag) if isinstance(value, complex | np.complex64) else (value, 0.0)


def _pattern(value: Any, format: DType) -> Any:
    if is_live(value):
        return value.tape.compute(pattern_of, value, format)
    return pattern_of(float(value), format)


def _from_pattern(pattern: Tensor, format: DType) -> Tensor:
    return Tensor(build.bitcast(pattern._node, format), pattern._device)
