"""Random bits, from the Threefry function of a key, a call counter and an element's position.

The key and the counter are tensors, so a captured function draws new numbers at each replay.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from lazyml import ops
from lazyml.ir import build, dtypes
from lazyml.ir.node import Op
from lazyml.ir.views import Shape
from lazyml.ops.creation import iota
from lazyml.ops.elementwise import elementwise
from lazyml.runtime.device import Device
from lazyml.runtime.lock import lock
from lazyml.tensor.aliasing import rebind
from lazyml.tensor.building import scalar
from lazyml.tensor.regions import own_positions
from lazyml.tensor.tensor import Tensor


class Stream(NamedTuple):
    """The tensors that hold a key and a counter on one device. They are only written in place."""

    low_key: Tensor
    high_key: Tensor
    counter: Tensor

    @classmethod
    def at(cls, key: int, counter: int, device: Device) -> Stream:
        words = (key & 0xFFFFFFFF, key >> 32, counter)
        return cls(*(scalar(word, dtypes.uint32, device) for word in words))

    def move_to(self, key: int, counter: int) -> None:
        for tensor, value in zip(self, self.at(key, counter, self.counter.device), strict=True):
            rebind(tensor, value)

    def bits(self, shape: Shape) -> Tensor:
        """The next uniform uint32 values."""
        with lock:
            device = self.counter.device
            rebind(self.counter, _advanced(self.counter))
            # Draws of one size share this node in a plan, so it is built without the line of any.
            count = iota((math.prod(shape),), 0, device)
            position = own_positions(Tensor(build.cast(count.node, dtypes.uint32), device))
            return ops.copy(elementwise("threefry", *self, position).reshape(shape))


def _advanced(counter: Tensor) -> Tensor:
    """`counter + 1`, folded into a pending addition so that all draws compile to the same code."""
    node, device = counter.node, counter.device
    if node.op is Op.SCALAR:
        return scalar((node.value + 1) % (1 << 32), dtypes.uint32, device)
    if node.op is Op.ELEMENTWISE and node.inputs[1].op is Op.SCALAR:
        return ops.add(Tensor(node.inputs[0], device), node.inputs[1].value + 1)
    return counter + 1
