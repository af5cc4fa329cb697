"""Python's operators on a `Tensor`, and the protocols by which other libraries use one."""
# mypy: disable-error-code="misc"

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

import lazyml
from lazyml.ir.node import Node, Op
from lazyml.runtime.lock import lock

if TYPE_CHECKING:
    from lazyml import Tensor

_ELEMENTWISE = Op.ELEMENTWISE


def _operators(name: str) -> tuple[Callable[[Tensor, Any], Tensor], ...]:
    """The plain, reflected and in-place methods for the function `lazyml.<name>`."""

    def plain(self: Tensor, other: Any) -> Tensor:
        if not isinstance(other, _OPERANDS):
            return NotImplemented  # type: ignore[no-any-return]
        return getattr(lazyml, name)(self, other)  # type: ignore[no-any-return]

    def reflected(self: Tensor, other: Any) -> Tensor:
        if not isinstance(other, _OPERANDS):
            return NotImplemented  # type: ignore[no-any-return]
        return getattr(lazyml, name)(other, self)  # type: ignore[no-any-return]

    def in_place(self: Tensor, other: Any) -> Tensor:
        with lock:
            return lazyml.ops.indexing.store_result(self, getattr(lazyml, name)(self, other))

    return plain, reflected, in_place


def _arithmetic(name: str) -> tuple[Callable[[Tensor, Any], Tensor], ...]:
    """As `_operators`, with a short cut for floats that need no promotion or broadcasting."""
    general, *others = _operators(name)

    def plain(self: Tensor, other: Any) -> Tensor:
        if isinstance(other, OperatorMethods):  # a Tensor, and quicker to name
            left, right = self._node, other._node
            dtype, shape = left.dtype, left.shape
            alike = dtype is right.dtype and shape == right.shape
            if alike and dtype.is_float and not dtype.is_format:
                operands: Any = self, other
                return lazyml.tensor.building.apply(_ELEMENTWISE, operands, shape, dtype, name)
        return general(self, other)

    return plain, *others


class OperatorMethods:
    __slots__ = ()

    _node: Node

    def __getitem__(self: Tensor, key: Any) -> Tensor:
        return lazyml.ops.indexing.get_item(self, key)

    def __setitem__(self: Tensor, key: Any, value: Any) -> None:
        lazyml.ops.indexing.set_item(self, key, value)

    def __iter__(self: Tensor) -> Iterator[Tensor]:
        return (self[position] for position in range(len(self)))

    def __contains__(self: Tensor, value: Any) -> bool:
        return bool(lazyml.any(self == value))

    def __abs__(self: Tensor) -> Tensor:
        return lazyml.abs(self)

    def __neg__(self: Tensor) -> Tensor:
        return lazyml.negative(self)

    def __pos__(self: Tensor) -> Tensor:
        return lazyml.positive(self)

    def __invert__(self: Tensor) -> Tensor:
        return lazyml.bitwise_invert(self)

    def __divmod__(self: Tensor, other: Any) -> tuple[Tensor, Tensor]:
        return self // other, self % other

    def __rdivmod__(self: Tensor, other: Any) -> tuple[Tensor, Tensor]:
        return other // self, other % self

    __add__, __radd__, __iadd__ = _arithmetic("add")
    __sub__, __rsub__, __isub__ = _arithmetic("subtract")
    __mul__, __rmul__, __imul__ = _arithmetic("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("bitwise_right_shift")
    __lt__ = _operators("less")[0]
    __le__ = _operators("less_equal")[0]
    __gt__ = _operators("greater")[0]
    __ge__ = _operators("greater_equal")[0]
    __eq__ = _operators("equal")[0]  # type: ignore[assignment]
    __ne__ = _operators("not_equal")[0]  # type: ignore[assignment]
    __hash__ = object.__hash__

    # Other libraries

    def __array_namespace__(self: Tensor, /, *, api_version: str | None = None) -> Any:
        lazyml.ops.namespace.check_version(api_version)
        return lazyml

    def __array_function__(self: Tensor, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return lazyml.ops.interchange.call_numpy(function, args, kwargs)

    def __array_ufunc__(self: Tensor, function: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return lazyml.ops.ufuncs.call(function, method, args, kwargs)

    def __dlpack__(
        self: Tensor,
        /,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        return lazyml.ops.interchange.to_dlpack(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        """The host, where `__dlpack__` puts its copy."""
        return lazyml.ops.interchange.HOST


_OPERANDS = (OperatorMethods, int, float, complex, np.ndarray, np.generic, list, tuple)
