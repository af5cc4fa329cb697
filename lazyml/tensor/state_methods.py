"""The methods of `Tensor` that share or copy its storage, or work on its gradient history."""
# mypy: disable-error-code="misc"

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import lazyml
from lazyml.ir.node import Node
from lazyml.tensor.history import History, Leaf, Record, Spent, clock, spent_record

if TYPE_CHECKING:
    from lazyml import Tensor

_OTHER_FORM = (
    "no gradient can pass through a result whose `data` was set to another shape, dtype or device; "
    "convert it with an operation, or detach() it"
)


class StateMethods:
    __slots__ = ()

    _history: History | None
    _leaf: Leaf

    def requires_grad_(self: Tensor, required: bool = True) -> Tensor:
        """Make this a leaf that `backward` gives a `grad`, or freeze it. Returns the tensor."""
        if required == self.requires_grad:
            return self
        if required and not self.dtype.is_inexact:
            raise TypeError(f"only floating-point tensors have gradients, and this is {self.dtype}")
        if not required and not isinstance(self._history, Leaf):
            raise RuntimeError("this tensor is the result of an operation; use detach()")
        if self._alias is not None:
            lazyml.tensor.aliasing.prepare_leaf(self)
        if isinstance(self._history, Leaf):
            self._leaf, self._history = self._history, None
        else:
            self._history = getattr(self, "_leaf", None) or Leaf(self)
        return self

    def backward(
        self: Tensor,
        gradient: Any = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
    ) -> None:
        """Add this tensor's gradient to the `grad` of every leaf that it depends on.

        `gradient` has this tensor's shape, and may be left out for a single number. The pass uses
        up the history unless `retain_graph` is set. With `create_graph`, the gradients can be
        differentiated in turn. Nothing runs until a result is needed.
        """
        lazyml.autograd.reverse.backward(self, gradient, retain_graph, create_graph)

    def detach(self: Tensor) -> Tensor:
        """The same storage with no gradient history. A write to either shows in both."""
        return lazyml.tensor.aliasing.detached(self)

    @property
    def data(self: Any) -> Tensor:
        """The same as `detach()`. Assigning to it gives this tensor the storage of another."""
        return lazyml.tensor.aliasing.detached(self)

    @data.setter
    def data(self: Any, value: Any) -> None:
        source = lazyml.ops.conversion.as_tensor(value, self._device)
        if self.requires_grad and not source.dtype.is_inexact:
            raise TypeError(f"a tensor that requires a gradient cannot hold {source.dtype}")
        form = self.shape, self.dtype, self._device
        lazyml.tensor.aliasing.share(self, source)
        if type(self._history) is Record and form != (self.shape, self.dtype, self._device):
            self._history = spent_record(Spent(RuntimeError, _OTHER_FORM, clock()))
        if self.requires_grad:
            lazyml.tensor.aliasing.prepare_leaf(self)

    def _refresh(self: Tensor) -> Node:
        return lazyml.tensor.aliasing.refresh(self)

    def __reduce__(self: Tensor) -> tuple[Any, ...]:
        return lazyml.tensor.copying.pickled(self)

    def __copy__(self: Tensor) -> Tensor:
        return self.__deepcopy__({}) if self.is_leaf else self.copy()

    def __deepcopy__(self: Tensor, memo: dict[int, Any]) -> Tensor:
        return lazyml.tensor.copying.deep_copy(self, memo)
