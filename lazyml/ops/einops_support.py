"""Lets plain `einops` work on tensors, whichever of the two is imported first.

einops finds its back ends among the subclasses of one class. Importing it here would slow every
program, so unless it is loaded already, the subclass is defined when Python looks for its modules.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Sequence
from typing import Any

from lazyml.ops.contraction import einsum
from lazyml.ops.conversion import asarray
from lazyml.ops.creation import arange
from lazyml.ops.joining import concat, stack
from lazyml.ops.movement import expand_dims
from lazyml.ops.tiling import tile
from lazyml.tensor.tensor import Tensor

#: einops imports this when it starts, and it in turn imports the module of the back ends.
_MAIN_MODULE = "einops.einops"


class _Operations:
    """What einops asks of a back end, beyond the methods that tensors share with NumPy's arrays."""

    framework_name = "lazyml"

    add_axis = staticmethod(expand_dims)
    arange = staticmethod(arange)
    concat = staticmethod(concat)
    einsum = staticmethod(einsum)
    from_numpy = staticmethod(asarray)
    stack_on_zeroth_dimension = staticmethod(stack)
    tile = staticmethod(tile)
    to_numpy = staticmethod(Tensor.numpy)

    def is_appropriate_type(self, tensor: object) -> bool:
        return isinstance(tensor, Tensor)

    def is_float_type(self, x: Tensor) -> bool:
        return x.dtype.is_inexact


@functools.cache  # which also keeps the class alive: its base holds it only weakly
def _backend() -> type:
    base = importlib.import_module("einops._backends").AbstractBackend
    return type("LazymlBackend", (_Operations, base), {})


class _Listener:
    """An entry of `sys.meta_path` that finds nothing."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> None:
        if name == _MAIN_MODULE:
            _backend()


if _MAIN_MODULE in sys.modules:
    _backend()
else:
    sys.meta_path.insert(0, _Listener())
