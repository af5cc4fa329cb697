"""The Tensor: a handle on a node of the graph, with its gradient history and its aliases.

This file has what a handle holds, and how its value is read. Its other methods come from the four
`*_methods.py` files. They call the layers above through the `lazyml` package, which is complete by
the time that they run. That is the only import in the library that points up.
"""

from __future__ import annotations

import operator
import weakref
from typing import Any, NamedTuple

import numpy as np

from lazyml import ambient
from lazyml.ir.dtypes import DType
from lazyml.ir.node import Node, Op
from lazyml.ir.strides import Strides
from lazyml.ir.views import Shape, View
from lazyml.runtime.device import Device
from lazyml.tensor.history import History, Leaf, clock
from lazyml.tensor.lens import Lens
from lazyml.tensor.numpy_methods import NumPyMethods
from lazyml.tensor.operator_methods import OperatorMethods
from lazyml.tensor.realize import Array, download, realize_nodes
from lazyml.tensor.state_methods import StateMethods
from lazyml.tensor.torch_methods import ElementCount, TorchMethods

_trace = ambient.trace.get


class Tensor(OperatorMethods, NumPyMethods, TorchMethods, StateMethods):
    """An array whose value is computed when it is needed. Make one with `lm.asarray`.

    Indexing, broadcasting and the operators work as in NumPy. An operation only adds to a graph.
    Reading a value, with `numpy()`, `item()` or `print`, runs the work that it depends on.

    Reductions, `squeeze`, `argsort` and `topk` also take PyTorch's keywords `dim=`, `keepdim=` and
    `unbiased=`, and then have PyTorch's meaning.

    >>> x = lm.asarray([1.0, 2.0, 3.0], requires_grad=True)
    >>> (x * x).sum().backward()
    >>> x.grad.tolist()
    [2.0, 4.0, 6.0]
    """

    __slots__ = (
        "__weakref__",
        "_alias",
        "_born",
        "_device",
        "_grad",
        "_history",
        "_leaf",
        "_link",
        "_node",
        "_place",
    )

    #: Only a tensor that is a single element of another, such as `x[0]`, has this.
    _place: Place

    #: The `Leaf` that it had before `requires_grad_(False)`. Earlier results still lead to it,
    #: so it is used again when the tensor is unfrozen.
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
        self._born = clock()
        if (trace := _trace()) is not None:
            trace.note_made(self)

    @property
    def node(self) -> Node:
        """The graph node that holds its present value."""
        alias = self._alias
        if alias is not None:
            link, value = alias.link, alias.value
            if value and link.base.node is alias.node and link.base._history is alias.history:
                return value
            del link  # `refresh` counts its holders
            return self._refresh()
        if (trace := _trace()) is not None:
            return trace.read(self)
        return self._node

    @property
    def shape(self) -> Shape:
        """The extent of each axis."""
        return self._node.shape

    @property
    def dtype(self) -> DType:
        """The type of its elements."""
        return self._node.dtype

    @property
    def device(self) -> Device:
        """The device that holds or will compute its value."""
        return self._device

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._node.shape)

    @property
    def size(self) -> int:
        """The number of elements, as in NumPy."""
        return ElementCount(self._node.size)

    @property
    def itemsize(self) -> int:
        """The bytes of one element."""
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """Its size in bytes once it is stored; for a quantised tensor, that of its blocks."""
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

    # Running and reading

    def realize(self) -> Tensor:
        """Start computing the value, without waiting for it."""
        realize_nodes([self.node], self._device)
        return self

    def numpy(self) -> Array:
        """A copy of the value as a NumPy array. It runs the pending work, and waits for it."""
        return download(self.node, self._device)

    def item(self) -> Any:
        """The only element, as a Python number. It waits for the value."""
        if self.size != 1:
            raise ValueError(f"a tensor of shape {self.shape} is not a single number")
        return self.numpy().item()

    def tolist(self) -> Any:
        """The value as nested lists of Python numbers. It waits for the value."""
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

    # Gradients

    @property
    def grad(self) -> Tensor | None:
        """What `backward` has added up for this leaf."""
        trace = _trace()
        return self._grad if trace is None else trace.read_grad(self)

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        if grad is not None:
            if not isinstance(grad, Tensor):
                raise TypeError(f"a gradient is a tensor or None, not {type(grad).__name__}")
            if grad._node.shape != self._node.shape:
                raise ValueError(
                    f"a gradient of shape {grad.shape} does not fit shape {self.shape}"
                )
        if (trace := _trace()) is None:
            self._grad = grad
        else:
            trace.write_grad(self, grad)

    @property
    def requires_grad(self) -> bool:
        """Whether it has gradient history: it is a leaf that was marked so, or comes from one."""
        if (self._alias is not None and not self._alias.detached) or _trace() is not None:
            _ = self.node  # a view's history follows its base's, and a recording depends on it
        return self._history is not None

    @requires_grad.setter
    def requires_grad(self, required: bool) -> None:
        self.requires_grad_(required)

    @property
    def is_leaf(self) -> bool:
        """False for the result of an operation that recorded gradient history."""
        return not self.requires_grad or isinstance(self._history, Leaf)

    def _snapshot(self) -> Tensor:
        """The present value, with no gradient history and no share in later writes."""
        return Tensor(self.node, self._device)


# How a handle refers to others. `aliasing.py` and `elements.py` keep these up to date.


class Path(NamedTuple):
    """The views that lead from a base to an alias, as a linked list from the last one back."""

    view: View | Lens[Tensor]
    offsets: tuple[Tensor, ...]
    before: Path | None


class Link:
    """The shared pointer from a base's aliases to that base.

    When a handle is given other storage, its link passes to a new handle with the old storage.
    """

    __slots__ = ("__weakref__", "base", "current", "prune_at")

    def __init__(self, base: Tensor) -> None:
        self.base = base
        #: The aliases that refer to the base's present node.
        self.current: list[weakref.ref[Tensor]] = []
        self.prune_at = 16

    def note(self, alias: Tensor) -> None:
        self.current.append(weakref.ref(alias))
        if len(self.current) > self.prune_at:
            self.current = [known for known in self.current if known() is not None]
            self.prune_at = 2 * len(self.current) + 16


class Alias(NamedTuple):
    """What a view or a detached tensor knows of the storage that it shares."""

    link: Link
    #: None if it shows all of its base, as that is.
    path: Path | None
    #: Its strides in a row-major holder. None if they are the holder's own.
    strides: Strides | None
    detached: bool
    #: False for a view made under `no_grad`, and for a detached alias.
    tracked: bool
    #: Its own node, and the base's node and history that it was derived from. None until needed.
    value: Node | None = None
    node: Node | None = None
    history: History | None = None

    @property
    def base(self) -> Tensor:
        return self.link.base


class Place(NamedTuple):
    """Where a single element was taken from, so that `x[0].add_(1)` can write to `x`."""

    #: Weak, so that a kept element does not keep all the others. A lost base needs no write.
    base: weakref.ref[Tensor]
    steps: list[Path]
    #: Whether a write takes part in the base's gradient history.
    tracked: bool
