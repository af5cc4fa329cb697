"""Stand-ins for the floats and NumPy arrays that change between replays.

They pass for their values, but are not derived from their types: compiled code could then read them
unseen. Once their trace has ended, they only pass everything on.
"""

from __future__ import annotations

import functools
import math
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from lazyml import ambient, trees
from lazyml.ambient.tracer import HostTape

_NUMBERS = (float, complex, np.number, np.bool_)
#: Those that can reach a kernel at run time.
_SCALARS = (float, complex, np.float32, np.complex64)
_OPERANDS = (int, str, type(None), type(...), type, np.dtype, np.ndarray, *_NUMBERS)
#: The methods and functions of NumPy that change nothing and give one array or number.
_PURE = frozenset(
    "T all any argmax argmin argsort ascontiguousarray astype clip concatenate conj conjugate copy "
    "cumsum dot expand_dims flatten flip imag item max mean min moveaxis pad prod ravel real "
    "repeat reshape roll round squeeze stack std sum swapaxes take tile transpose var where".split()
)
_FORM = ("shape", "dtype", "ndim", "size", "itemsize", "nbytes")


def is_stand_in(value: Any) -> bool:
    return type(value) is Live or type(value) is LiveArray


def _is_operand(value: Any) -> bool:
    if type(value) is slice:
        return {*map(type, (value.start, value.stop, value.step))} <= {int, type(None)}
    return isinstance(value, _OPERANDS)


def _spread(function: Callable[..., Any], layout: trees.Layout, *leaves: Any) -> Any:
    args, kwargs = trees.unflatten(layout, iter(leaves))
    return function(*args, **kwargs)


def _form(value: Any) -> tuple[Any, ...]:
    return type(value), np.shape(value), getattr(value, "dtype", None)


def _apply(tape: HostTape, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that changes nothing, on the tape if its operands allow."""
    leaves: list[Any] = []
    layout = trees.flatten((args, kwargs), leaves)
    if not tape.open or "out" in kwargs or not all(map(_is_operand, leaves)):
        return _apply_fixed(function, *args, **kwargs)
    result = tape.compute(functools.partial(_spread, function, layout), *leaves)
    if not is_stand_in(result):
        return result
    if type(result) is LiveArray and any(result.value is _value(x) for x in leaves[1:]):
        return result.fixed()  # that operand was its `out`
    if type(result) is Live and not isinstance(result.value, _NUMBERS):
        return result.fixed()
    if type(result) is LiveArray and not result.late:
        tape.assume(_form, result)
    return result


def computed(function: Callable[..., Any], data: Any, *args: Any) -> Any:
    """Call a pure function of host data. If that changes between replays, each calls it again."""
    return _apply(data.tape, function, data, *args) if is_stand_in(data) else function(data, *args)


def _apply_fixed(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = trees.swap_leaves((args, kwargs), lambda x: x.fixed() if is_stand_in(x) else x)
    return function(*args, **kwargs)


def _value(value: Any) -> Any:
    return value.value if is_stand_in(value) else value


def _is_tensor(value: Any) -> bool:
    return hasattr(type(value), "requires_grad")


def _arithmetic(function: Callable[..., Any], swapped: bool = False, decides: bool = False) -> Any:
    def method(self: Live, *others: Any) -> Any:
        if any(map(_is_tensor, others)):
            return NotImplemented
        args = (*others, self) if swapped else (self, *others)
        if self.tape.open and type(self.value) is float:
            if all(type(_value(other)) in (int, float) for other in others):
                return (self.tape.assume if decides else self.tape.compute)(function, *args)
        result = _apply(self.tape, function, *args)
        return result.fixed() if decides and type(result) is Live else result

    return method


def _binary(function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return _arithmetic(function), _arithmetic(function, swapped=True)


def _fixing(function: Callable[..., Any]) -> Any:
    return lambda *args, **kwargs: _apply_fixed(function, *args, **kwargs)


def _identity(value: Any) -> Any:
    return value


def _call_method(name: str, receiver: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(receiver, name)(*args, **kwargs)


class Live:
    """A stand-in for a number. What is done with it goes on the tape."""

    __slots__ = ("late", "register", "tape")

    def __init__(self, tape: HostTape, register: int, late: bool = False) -> None:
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

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self.fixed(), dtype)

    def __array_ufunc__(self, function: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        if method == "at" or any(map(_is_tensor, args)):
            return _apply_fixed(getattr(function, method), *args, **kwargs)
        return _apply(self.tape, getattr(function, method), *args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.fixed().__reduce_ex__(max(protocol, 2))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__array"):  # NumPy must come through the methods that are here
            raise AttributeError(name)
        found = getattr(self.value, name)
        if name in _FORM:
            return found
        if name not in _PURE:
            return getattr(self.fixed(), name)
        if callable(found):
            return functools.partial(_apply, self.tape, functools.partial(_call_method, name), self)
        return _apply(self.tape, getattr, self, name)

    __add__, __radd__ = _binary(operator.add)
    __sub__, __rsub__ = _binary(operator.sub)
    __mul__, __rmul__ = _binary(operator.mul)
    __truediv__, __rtruediv__ = _binary(operator.truediv)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv)
    __mod__, __rmod__ = _binary(operator.mod)
    __pow__, __rpow__ = _binary(operator.pow)
    __and__, __rand__ = _binary(operator.and_)
    __or__, __ror__ = _binary(operator.or_)
    __xor__, __rxor__ = _binary(operator.xor)
    __lshift__, __rlshift__ = _binary(operator.lshift)
    __rshift__, __rrshift__ = _binary(operator.rshift)
    __neg__, __pos__ = _arithmetic(operator.neg), _arithmetic(operator.pos)
    __abs__, __invert__ = _arithmetic(operator.abs), _arithmetic(operator.invert)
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
    __float__, __complex__, __index__, __hash__, __repr__, __str__, __format__ = map(
        _fixing, (float, complex, operator.index, hash, repr, str, format)
    )


class LiveArray(Live):
    """A stand-in for an array, whose shape and dtype are the same at every replay."""

    __slots__ = ()

    def fixed(self) -> Any:
        if self.tape.open:
            self.tape.give_up("it writes to a NumPy argument, or depends on its elements")
        return self.value

    def _opened(self) -> Any:
        """The array, for compiled code. Only what `asarray` does with it can be followed."""
        if self.tape.open and sys._getframe(2).f_globals["__name__"] == "lazyml.ops.conversion":
            self.tape.converting.append(self)
            return self.value
        return self.fixed()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return (np.array if copy else np.asarray)(self._opened(), dtype)

    def __buffer__(self, flags: int) -> memoryview:
        return memoryview(self._opened())

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function.__name__ in _PURE:
            return _apply(self.tape, function, *args, **kwargs)
        return _apply_fixed(function, *args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in Live.__slots__:
            object.__setattr__(self, name, value)
        else:
            setattr(self.fixed(), name, value)

    def __len__(self) -> int:
        return len(self.value)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        return _apply(self.tape, operator.getitem, self, key)

    __matmul__, __rmatmul__ = _binary(operator.matmul)
    __setitem__, __contains__ = _fixing(operator.setitem), _fixing(operator.contains)


for _name in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split():
    setattr(LiveArray, f"__i{_name}__", _fixing(getattr(operator, f"i{_name}")))


def is_live(value: Any) -> bool:
    """Whether `value` is a float or a complex number that changes between replays of this trace."""
    if type(value) is not Live or not isinstance(value.value, _SCALARS):
        return False
    trace = ambient.trace.get()
    return trace is not None and value.tape is trace.tape
