"""The Tensor: a handle on a node of the graph. Its operations are those of `lazyml.ops`."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np

from lazyml.ir.dtypes import DType, DTypeLike
from lazyml.ir.node import Node, Op
from lazyml.ir.views import Shape
from lazyml.runtime.device import Device
from lazyml.runtime.lock import lock
from lazyml.runtime.registry import DeviceLike
from lazyml.tensor import tracing
from lazyml.tensor.history import History, Leaf, Record, Spent, clock, spent_record
from lazyml.tensor.realize import Array, download, realize_nodes
from lazyml.tensor.torch_methods import ElementCount, Extremes, TorchMethods, also_dim

if TYPE_CHECKING:
    from lazyml.tensor.aliasing import Alias, Link
    from lazyml.tensor.elements import Place

Axes = int | Sequence[int] | None

_trace = tracing.active.get
_ELEMENTWISE = Op.ELEMENTWISE
_OTHER_FORM = (
    "no gradient can pass through a result whose `data` was set to another shape, dtype or device; "
    "convert it with an operation, or detach() it"
)


def _operators(name: str) -> tuple[Callable[[Tensor, Any], Tensor], ...]:
    """The plain, reflected and in-place methods of a binary operator."""

    def plain(self: Tensor, other: Any) -> Tensor:
        if not isinstance(other, _OPERANDS):
            return NotImplemented  # type: ignore[no-any-return]
        return getattr(ops, name)(self, other)  # type: ignore[no-any-return]

    def reflected(self: Tensor, other: Any) -> Tensor:
        if not isinstance(other, _OPERANDS):
            return NotImplemented  # type: ignore[no-any-return]
        return getattr(ops, name)(other, self)  # type: ignore[no-any-return]

    def in_place(self: Tensor, other: Any) -> Tensor:
        with lock:
            return ops.indexing.store_result(self, getattr(ops, name)(self, other))

    return plain, reflected, in_place


def _arithmetic(name: str) -> tuple[Callable[[Tensor, Any], Tensor], ...]:
    """As `_operators`, with a short cut for floats that need no promotion or broadcasting."""
    general, *others = _operators(name)

    def plain(self: Tensor, other: Any) -> Tensor:
        if isinstance(other, Tensor):
            left, right = self._node, other._node
            dtype, shape = left.dtype, left.shape
            alike = dtype is right.dtype and shape == right.shape
            if alike and dtype.is_float and not dtype.is_format:
                return building.apply(_ELEMENTWISE, (self, other), shape, dtype, name)
        return general(self, other)

    return plain, *others


class Tensor(TorchMethods):
    """An array whose value is computed when it is needed. Make one with `lm.asarray`."""

    __slots__ = (
        "__weakref__",
        "_alias",
        "_device",
        "_grad",
        "_history",
        "_leaf",
        "_link",
        "_node",
        "_place",
    )

    #: Only a single element has it.
    _place: Place

    #: Set once it has been frozen. Earlier results lead to this, so it comes back at a thaw.
    _leaf: Leaf

    #: Makes the operators of masked arrays, sparse matrices and the like give way.
    __array_priority__ = 1000

    def __init__(self, node: Node, device: Device) -> None:
        self._node = node
        self._device = device
        self._history: History | None = None
        self._alias: Alias | None = None
        self._link: weakref.ref[Link] | None = None
        self._grad: Tensor | None = None
        if (trace := _trace()) is not None:
            trace.made[id(self)] = self

    @property
    def node(self) -> Node:
        """The graph node that holds its present value."""
        alias = self._alias
        if alias is not None:
            link, value = alias.link, alias.value
            if value and link.base.node is alias.node and link.base._history is alias.history:
                return value
            del link  # `refresh` counts its holders
            return aliasing.refresh(self)
        if (trace := _trace()) is not None:
            return trace.read(self)
        return self._node

    @property
    def shape(self) -> Shape:
        return self._node.shape

    @property
    def dtype(self) -> DType:
        return self._node.dtype

    @property
    def device(self) -> Device:
        return self._device

    @property
    def ndim(self) -> int:
        return len(self._node.shape)

    @property
    def size(self) -> int:
        return ElementCount(self._node.size)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return (self._node.inputs[0] if self.quantization else self._node).nbytes

    @property
    def quantization(self) -> str | None:
        """The name of its block format, if it is quantised."""
        node = self.node
        return node.arg.name if node.op is Op.DEQUANTIZE else None

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor with no axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[position] for position in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool(ops.any(self == value))

    # Running and reading

    def realize(self) -> Tensor:
        """Start computing the value, without waiting for it."""
        realize_nodes([self.node], self._device)
        return self

    def numpy(self) -> Array:
        """A copy of the value on the host."""
        return download(self.node, self._device)

    def item(self) -> Any:
        if self.size != 1:
            raise ValueError(f"a tensor of shape {self.shape} is not a single number")
        return self.numpy().item()

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("reading a tensor always copies it")
        return np.asarray(self.numpy(), dtype)

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ValueError(
                f"the truth of a tensor of shape {self.shape} is ambiguous; use any() or all()"
            )
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if not self.dtype.is_integer or self.shape:
            raise TypeError(f"a tensor of {self.dtype} and shape {self.shape} is not an integer")
        return operator.index(self.item())

    def __repr__(self) -> str:
        text = np.array2string(self.numpy(), separator=", ", prefix="Tensor(")
        tail = ", requires_grad=True" if self.requires_grad else ""
        return f"Tensor({text}, dtype={self.dtype}, device={self._device}{tail})"

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if specification else repr(self)

    # Other libraries

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        return ops.namespace.array_namespace(api_version)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return ops.interchange.call_numpy(function, args, kwargs)

    def __array_ufunc__(self, function: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return ufuncs.call(function, method, args, kwargs)

    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        return ops.interchange.to_dlpack(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        """The host, where `__dlpack__` puts its copy."""
        return ops.interchange.HOST

    def __reduce__(self) -> tuple[Any, ...]:
        return copying.pickled(self)

    def __copy__(self) -> Tensor:
        return self.__deepcopy__({}) if self.is_leaf else self.copy()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copying.deep_copy(self, memo)

    # Gradients

    @property
    def grad(self) -> Tensor | None:
        """What `backward` has added up for this leaf."""
        trace = _trace()
        return self._grad if trace is None else trace.read_grad(self)

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        if grad is not None:
            autograd.check_fits(self, grad)
        if (trace := _trace()) is None:
            self._grad = grad
        else:
            trace.write_grad(self, grad)

    @property
    def requires_grad(self) -> bool:
        if (self._alias is not None and not self._alias.detached) or _trace() is not None:
            _ = self.node  # a view's history follows its base's, and a recording depends on it
        return self._history is not None

    @requires_grad.setter
    def requires_grad(self, required: bool) -> None:
        self.requires_grad_(required)

    def requires_grad_(self, required: bool = True) -> Tensor:
        if required == self.requires_grad:
            return self
        if required and not self.dtype.is_float:
            raise TypeError(f"only floating-point tensors have gradients, and this is {self.dtype}")
        if not required and not isinstance(self._history, Leaf):
            raise RuntimeError("this tensor is the result of an operation; use detach()")
        if self._alias is not None:
            aliasing.prepare_leaf(self)
        if isinstance(self._history, Leaf):
            self._leaf, self._history = self._history, None
        else:
            self._history = getattr(self, "_leaf", None) or Leaf(self)
        return self

    @property
    def is_leaf(self) -> bool:
        """False for the result of an operation that recorded gradient history."""
        return not self.requires_grad or isinstance(self._history, Leaf)

    def backward(
        self, gradient: Any = None, retain_graph: bool | None = None, create_graph: bool = False
    ) -> None:
        """Add this tensor's gradient to the `grad` of every leaf that it depends on."""
        autograd.backward(self, gradient, retain_graph, create_graph)

    def detach(self) -> Tensor:
        """The same storage with no gradient history. A write to either shows in both."""
        return aliasing.detached(self)

    @property
    def data(self) -> Tensor:
        """The same as `detach()`. Assigning to it gives this tensor the storage of another."""
        return aliasing.detached(self)

    @data.setter
    def data(self, value: Any) -> None:
        source = ops.creation.as_tensor(value, self._device)
        if self.requires_grad and not source.dtype.is_float:
            raise TypeError(f"a tensor that requires a gradient cannot hold {source.dtype}")
        form = self.shape, self.dtype, self._device
        aliasing.share(self, source)
        if type(self._history) is Record and form != (self.shape, self.dtype, self._device):
            self._history = spent_record(Spent(RuntimeError, _OTHER_FORM, clock()))
        if self.requires_grad:
            aliasing.prepare_leaf(self)

    def _snapshot(self) -> Tensor:
        """The present value, with no gradient history and no share in later writes."""
        return Tensor(self.node, self._device)

    # Conversion and movement

    def astype(self, dtype: DTypeLike, *, copy: bool = True) -> Tensor:
        return ops.astype(self, dtype, copy=copy)

    def quantize(self, format: str) -> Tensor:
        return ops.quantize(self, format)

    def dequantize(self) -> Tensor:
        return ops.dequantize(self)

    def to_device(self, device: DeviceLike, /, *, stream: None = None) -> Tensor:
        return ops.creation.to_device(self, device)

    def copy(self) -> Tensor:
        """A tensor with the same value that shares no writes with this one."""
        return ops.copy(self)

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        return ops.reshape(self, _unpack(shape))

    def permute(self, *axes: int | Sequence[int]) -> Tensor:
        return ops.permute_dims(self, _unpack(axes))

    def transpose(self, *axes: int | Sequence[int]) -> Tensor:
        """As in NumPy: the whole new order of axes, or none to reverse them."""
        if len(axes) == 2 and self.ndim > 2:
            raise ValueError(
                f"transpose takes the new order of all {self.ndim} axes, as in NumPy, not {axes}; "
                "to exchange two, use swapaxes"
            )
        if self.ndim == 2 and axes in ((0, 1), (0, -1), (-2, 1), (-2, -1)):
            raise ValueError(
                f"transpose{axes} exchanges the axes in PyTorch, and keeps them in NumPy; write "
                f"swapaxes{axes} for the first meaning, or transpose({axes}) for the second"
            )
        return ops.transpose(self, _unpack(axes) if axes else None)

    def swapaxes(self, first: int, second: int) -> Tensor:
        return ops.swapaxes(self, first, second)

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Tensor:
        return ops.flatten(self, start_dim, end_dim)

    def ravel(self) -> Tensor:
        return ops.reshape(self, -1)

    @also_dim
    def squeeze(self, axis: Axes = None) -> Tensor:
        return ops.squeeze(self, axis)

    def unsqueeze(self, dim: int) -> Tensor:
        return ops.expand_dims(self, dim)

    @property
    def T(self) -> Tensor:  # noqa: N802
        return ops.transpose(self)

    @property
    def mT(self) -> Tensor:  # noqa: N802
        return ops.swapaxes(self, -1, -2)

    def __getitem__(self, key: Any) -> Tensor:
        return ops.indexing.get_item(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        ops.indexing.set_item(self, key, value)

    def take(self, indices: Any, axis: int | None = None) -> Tensor:
        return ops.take(self, indices, axis)

    @overload
    def nonzero(self, *, as_tuple: Literal[True] = True) -> tuple[Tensor, ...]: ...
    @overload
    def nonzero(self, *, as_tuple: Literal[False]) -> Tensor: ...
    def nonzero(self, *, as_tuple: bool = True) -> Tensor | tuple[Tensor, ...]:
        """One tensor of coordinates for each axis, or with `as_tuple=False`, a row for each."""
        if as_tuple:
            return ops.nonzero(self if self.shape else self.ravel())
        return ops.stack(self.nonzero(), axis=1)[:, : self.ndim].copy()

    @also_dim
    def argsort(
        self, axis: int | None = -1, *, descending: bool = False, stable: bool = True
    ) -> Tensor:
        return ops.argsort(self, axis, descending=descending)

    @also_dim
    def topk(
        self, k: int, axis: int | None = -1, *, largest: bool = True, sorted: bool = True
    ) -> Extremes:
        return Extremes(*ops.topk(self, k, axis, largest=largest))

    # Reductions

    @also_dim
    def sum(self, axis: Axes = None, **options: Any) -> Tensor:
        return ops.sum(self, axis, **options)

    @also_dim
    def prod(self, axis: Axes = None, **options: Any) -> Tensor:
        return ops.prod(self, axis, **options)

    @also_dim
    def mean(self, axis: Axes = None, **options: Any) -> Tensor:
        return ops.mean(self, axis, **options)

    @also_dim
    def var(self, axis: Axes = None, **options: Any) -> Tensor:
        return ops.var(self, axis, **options)

    @also_dim
    def std(self, axis: Axes = None, **options: Any) -> Tensor:
        return ops.std(self, axis, **options)

    @also_dim
    def max(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return ops.max(self, axis, keepdims=keepdims)

    @also_dim
    def min(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return ops.min(self, axis, keepdims=keepdims)

    @also_dim
    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        return ops.argmax(self, axis, keepdims=keepdims)

    @also_dim
    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        return ops.argmin(self, axis, keepdims=keepdims)

    @also_dim
    def any(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return ops.any(self, axis, keepdims=keepdims)

    @also_dim
    def all(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return ops.all(self, axis, keepdims=keepdims)

    @also_dim
    def cumsum(self, axis: int | None = None, dtype: DTypeLike | None = None) -> Tensor:
        return ops.cumsum(self, axis, dtype)

    @also_dim
    def cumprod(self, axis: int | None = None, dtype: DTypeLike | None = None) -> Tensor:
        return ops.cumprod(self, axis, dtype)

    # Arithmetic

    def clip(self, min: Any = None, max: Any = None) -> Tensor:
        return ops.clip(self, min, max)

    def round(self, decimals: int = 0) -> Tensor:
        return ops.round(self, decimals)

    def dot(self, other: Any) -> Tensor:
        return ops.dot(self, other)

    def exp(self) -> Tensor:
        return ops.exp(self)

    def log(self) -> Tensor:
        return ops.log(self)

    def sqrt(self) -> Tensor:
        return ops.sqrt(self)

    def tanh(self) -> Tensor:
        return ops.tanh(self)

    def __abs__(self) -> Tensor:
        return ops.abs(self)

    abs = __abs__

    def __divmod__(self, other: Any) -> tuple[Tensor, Tensor]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Tensor, Tensor]:
        return other // self, other % self

    def __neg__(self) -> Tensor:
        return ops.negative(self)

    def __pos__(self) -> Tensor:
        return ops.positive(self)

    def __invert__(self) -> Tensor:
        return ops.bitwise_invert(self)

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


_OPERANDS = (Tensor, int, float, np.ndarray, np.generic, list, tuple)


def _unpack(values: tuple[Any, ...]) -> Any:
    """Accepts both `f(2, 3)` and `f((2, 3))`."""
    return values[0] if len(values) == 1 and isinstance(values[0], Sequence) else values


# Operations build tensors, so they can only be imported once the class exists.
from lazyml import ops  # noqa: E402
from lazyml.tensor import aliasing, autograd, building, copying, ufuncs  # noqa: E402
