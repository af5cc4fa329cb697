"""Python floats that differ from one replay to the next.

Inside a trace such a float is a `Live`. Arithmetic on it goes on a tape, which a replay evaluates
on the host, so kernels get the very number that the plain function would give. Any other use, a
comparison or `math.exp` say, goes on the tape with its outcome, and a recording only serves the
calls in which that outcome is the same.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lazyml.errors import CaptureError
from lazyml.tensor import tracing

_ANY = object()


def same(first: Any, second: Any) -> bool:
    """Whether one host value can stand in for the other."""
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if isinstance(first, float):
        return float.hex(first) == float.hex(second)
    if isinstance(first, tuple | list):
        return len(first) == len(second) and all(map(same, first, second))
    if isinstance(first, np.ndarray | np.generic):
        return (first.shape, first.dtype, first.tobytes()) == (
            second.shape,
            second.dtype,
            second.tobytes(),
        )
    # An object with an `==` of its own making, a tensor above all, only stands in for itself.
    return (isinstance(first, int | str | bytes | range) or callable(first)) and first == second


class Entry(NamedTuple):
    function: Callable[..., Any]
    operands: tuple[int, ...]
    target: int
    expected: Any


class Tape:
    """Registers start with the call's float arguments. The early entries change nothing."""

    def __init__(self, floats: Sequence[float]) -> None:
        self.registers: list[Any] = list(floats)
        self.early: list[Entry] = []
        self.late: list[Entry] = []
        self.constants: list[int] = []
        self.open = True

    def _enter(
        self, function: Callable[..., Any], args: Sequence[Any], late: bool, checked: bool
    ) -> Live:
        operands = []
        for arg in args:
            if type(arg) is Live and arg.tape is self:
                late |= arg.late
                operands.append(arg.register)
            else:
                operands.append(len(self.registers))
                self.constants.append(operands[-1])
                self.registers.append(arg.value if type(arg) is Live else arg)
        if late and checked:
            raise CaptureError(
                "a captured function changed an optimiser's setting and then used it as a Python "
                "number, which a replay cannot do. Use it only in arithmetic, or return it"
            )
        with tracing.outside():
            value = function(*[self.registers[at] for at in operands])
        entry = Entry(function, tuple(operands), len(self.registers), value if checked else _ANY)
        (self.late if late else self.early).append(entry)
        self.registers.append(value)
        return Live(self, entry.target, late)

    def compute(self, function: Callable[..., Any], *args: Any) -> Any:
        return self._enter(function, args, late=False, checked=False)

    def read(self, function: Callable[..., Any], *args: Any) -> Any:
        return self._enter(function, args, late=bool(self.late), checked=False)

    def assume(self, function: Callable[..., Any], *args: Any) -> Any:
        return self._enter(function, args, late=False, checked=True).value

    def effect(self, function: Callable[..., Any], *args: Any) -> None:
        self._enter(function, args, late=True, checked=False)

    def start(self, floats: Sequence[float]) -> list[Any] | None:
        """The registers of a new call, or None if it would take another path."""
        registers = self.registers.copy()
        registers[: len(floats)] = floats
        read = registers.__getitem__
        for function, operands, target, expected in self.early:
            try:
                value = registers[target] = function(*map(read, operands))
            except (ArithmeticError, LookupError, TypeError, ValueError):
                return None  # the function itself will raise this, at its own line
            if expected is not _ANY and value is not expected and not same(value, expected):
                return None
        return registers

    def finish(self, registers: list[Any]) -> None:
        for function, operands, target, _ in self.late:
            registers[target] = function(*[registers[at] for at in operands])

    def description(self) -> list[Any]:
        return [self.early, self.late, [self.registers[at] for at in self.constants]]


def _arithmetic(function: Callable[..., Any], swapped: bool = False, decides: bool = False) -> Any:
    def method(self: Live, *others: Any) -> Any:
        if others and not isinstance(others[0], int | float | np.generic | np.ndarray | None):
            return NotImplemented
        args = (*others, self) if swapped else (self, *others)
        if not self.tape.open:
            return function(*(self.value if arg is self else arg for arg in args))
        if others and not isinstance(others[0], int | float | None):
            return function(*(self.fixed() if arg is self else arg for arg in args))
        return (self.tape.assume if decides else self.tape.compute)(function, *args)

    return method


def _binary(function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return _arithmetic(function), _arithmetic(function, swapped=True)


def _identity(value: Any) -> Any:
    return value


class Live:
    """Passes for a float, but is not derived from one: C code could then read it unseen."""

    __slots__ = ("late", "register", "tape")

    def __init__(self, tape: Tape, register: int, late: bool = False) -> None:
        self.tape, self.register, self.late = tape, register, late

    @property
    def value(self) -> Any:
        return self.tape.registers[self.register]

    def fixed(self) -> Any:
        """The value, which the recording depends on from now on."""
        return self.tape.assume(_identity, self) if self.tape.open else self.value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def __float__(self) -> float:
        return float(self.fixed())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self.fixed(), dtype)

    def __hash__(self) -> int:
        return hash(self.fixed())

    def __repr__(self) -> str:
        return repr(self.fixed())

    def __format__(self, specification: str) -> str:
        return format(self.fixed(), specification)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _identity, (self.fixed(),)

    def __getattr__(self, name: str) -> Any:
        if not hasattr(float, name):
            raise AttributeError(f"'float' object has no attribute {name!r}")
        return getattr(self.fixed(), name)

    __add__, __radd__ = _binary(operator.add)
    __sub__, __rsub__ = _binary(operator.sub)
    __mul__, __rmul__ = _binary(operator.mul)
    __truediv__, __rtruediv__ = _binary(operator.truediv)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv)
    __mod__, __rmod__ = _binary(operator.mod)
    __pow__, __rpow__ = _binary(operator.pow)
    __neg__, __pos__ = _arithmetic(operator.neg), _arithmetic(operator.pos)
    __abs__ = _arithmetic(operator.abs)
    __divmod__ = _arithmetic(divmod, decides=True)
    __rdivmod__ = _arithmetic(divmod, swapped=True, decides=True)
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = (
        _arithmetic(getattr(operator, name), decides=True)
        for name in ("lt", "le", "gt", "ge", "eq", "ne")
    )
    __bool__, __int__, __round__, __floor__, __ceil__, __trunc__ = (
        _arithmetic(function, decides=True)
        for function in (bool, int, round, math.floor, math.ceil, math.trunc)
    )


def is_live(value: object) -> bool:
    """Whether `value` is a float that changes between the replays of the trace being made."""
    trace = tracing.active.get()
    return type(value) is Live and trace is not None and value.tape is trace.tape
