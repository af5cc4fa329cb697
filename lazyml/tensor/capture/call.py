"""The arguments of one call of a captured function, sorted by how a recording treats them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable
from typing import Any

import numpy as np

from lazyml.errors import CaptureError
from lazyml.ir.dtypes import DType
from lazyml.ir.node import Op
from lazyml.ops.creation import asarray, common_device
from lazyml.runtime.device import Device
from lazyml.runtime.registry import get_device
from lazyml.tensor import precision, trees
from lazyml.tensor.capture.tape import Live
from lazyml.tensor.capture.trace import Trace
from lazyml.tensor.history import grad_enabled
from lazyml.tensor.tensor import Tensor

_VALUES = (int, str, bytes, type(None), np.generic, DType, Device, type)


class _ByIdentity:
    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.value is self.value


def _as_key(value: Any) -> Hashable:
    if isinstance(value, slice):
        return slice, *map(_as_key, (value.start, value.stop, value.step))
    if isinstance(value, set | bytearray):
        return type(value), (frozenset if isinstance(value, set) else bytes)(value)
    return (type(value), value) if isinstance(value, Hashable) else _ByIdentity(value)


class Call:
    """Calls with equal keys differ only in the data of their tensors, and in their floats."""

    __slots__ = ("_layout", "_leaves", "arrays", "floats", "has_views", "key", "tensors")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        leaves: list[Any] = []
        self._layout = layout = trees.flatten((args, kwargs) if kwargs else (args,), leaves)
        self._leaves = leaves
        self.floats: list[float] = []
        #: The tensors that stand for NumPy arrays.
        self.arrays: list[Tensor] = []
        self.has_views = False
        numbers: dict[Tensor, int] = {}
        key: list[Any] = [layout, grad_enabled.get(), precision.autocast.get(), get_device()]
        for at, leaf in enumerate(leaves):
            if not isinstance(leaf, Tensor):
                if isinstance(leaf, float):
                    self.floats.append(leaf)
                    key.append(type(leaf))
                    continue
                if not isinstance(leaf, np.ndarray | np.floating):
                    key.append(_as_key(leaf))
                    continue
                leaf = leaves[at] = asarray(leaf, device=common_device(*leaves))
                self.arrays.append(leaf)
            node = leaf.node
            self.has_views |= leaf._alias is not None
            number = numbers.setdefault(leaf, len(numbers))
            form = node.arg if node.op is Op.DEQUANTIZE else node.op is Op.SCALAR
            key.append((number, node.shape, node.dtype, leaf._device, type(leaf._history), form))
        self.tensors = list(numbers)
        self.key = tuple(key)

    def trace(self, function: Callable[..., Any], trace: Trace, varying: Collection[int]) -> Any:
        """Call `function` inside the trace. The floats in `varying` can change between replays."""
        stand_ins = {tensor: _stand_in(tensor, trace) for tensor in self.tensors}
        floats = (Live(trace.tape, at) for at in range(len(self.floats)))
        given = []
        for leaf in self._leaves:
            if isinstance(leaf, Tensor):
                leaf = stand_ins[leaf]
            elif isinstance(leaf, float):
                live = next(floats)
                leaf = live if live.register in varying else live.fixed()
            elif not isinstance(leaf, _VALUES):
                trace.guards.attributes(leaf)
            given.append(leaf)
        args, *kwargs = tree = trees.unflatten(self._layout, iter(given))
        with trace.running():
            result = function(*args, **(kwargs[0] if kwargs else {}))
        after: list[Any] = []
        if trees.flatten(tree, after) != self._layout or [*map(id, after)] != [*map(id, given)]:
            raise CaptureError(
                "a captured function changed a list, dict or dataclass that it was given, which a "
                "replay cannot do. Return the new value, or write in place: tensor[...] = value"
            )
        return result


def _stand_in(tensor: Tensor, trace: Trace) -> Tensor:
    """A view is passed as a tensor of its own, since the next call's may be another slice."""
    if tensor._alias is not None:
        view, tensor = tensor, tensor._snapshot()
        tensor._history = view._history
    trace.adopt(tensor, Op.SCALAR if tensor._node.op is Op.SCALAR else Op.BUFFER)
    return tensor
