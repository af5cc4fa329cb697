"""A step from a tensor to an alias that no `View` describes, as in `z.real` or `x.view(int32)`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic, TypeVar

from lazyml.ir.dtypes import DType
from lazyml.ir.index import strides_of
from lazyml.ir.strides import Strides, is_row_major
from lazyml.ir.views import Shape

T = TypeVar("T")


@dataclass(frozen=True)
class Lens(Generic[T]):
    """It stands where a `View` does in an alias's path, but is made of operations and is no node.

    `ops/lenses.py` has the kinds.
    """

    kind = "lens"

    source_shape: Shape
    source_dtype: DType
    shape: Shape
    dtype: DType

    def read(self, source: T) -> T:
        raise NotImplementedError

    def written(self, source: T, value: T) -> T:
        """The source's new value, once `value` has been written to what this shows of it."""
        raise NotImplementedError

    def strides_after(self, before: Strides | None) -> Strides:
        """Strides that say which reshapes are views. Here only the last axis may have changed."""
        if before is None or is_row_major(before, self.source_shape):
            return tuple(strides_of(self.shape))
        return (*(n * self.shape[-1] for n in before[:-1]), before[-1] * self.source_shape[-1])
