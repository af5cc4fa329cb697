"""The methods of `Tensor` that NumPy's arrays have. Most call the function of the same name.

Those marked `also_dim` take PyTorch's keywords too, in `**pytorch`, and then have its meaning.
"""
# mypy: disable-error-code="misc"

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

import lazyml
from lazyml.ir.dtypes import DTypeLike
from lazyml.runtime.lock import lock
from lazyml.runtime.registry import DeviceLike
from lazyml.tensor.torch_methods import Extremes, also_dim, unpack

if TYPE_CHECKING:
    from lazyml import Tensor

Axes = int | Sequence[int] | None


class NumPyMethods:
    __slots__ = ()

    # Conversion

    def astype(self: Tensor, dtype: DTypeLike, *, copy: bool = True) -> Tensor:
        """The values in another dtype. With `copy=False`, the tensor itself if it has that one."""
        return lazyml.astype(self, dtype, copy=copy)

    def quantize(self: Tensor, format: str) -> Tensor:
        """The values rounded to blocks of "Q8_0" or "Q4_0" along the last axis."""
        return lazyml.quantize(self, format)

    def dequantize(self: Tensor) -> Tensor:
        """The values of a quantised tensor as a plain one."""
        return lazyml.dequantize(self)

    def to_device(self: Tensor, device: DeviceLike, /, *, stream: None = None) -> Tensor:
        """This tensor on another device. It is computed now, and travels through the host."""
        return lazyml.ops.conversion.to_device(self, device)

    def copy(self: Tensor) -> Tensor:
        """A tensor with the same value that shares no writes with this one."""
        return lazyml.copy(self)

    def byteswap(self: Tensor) -> Tensor:
        """A copy with the bytes of each element in the opposite order."""
        parts = self[..., None].view(self.dtype.real)[..., None]
        swapped = parts.view("uint8")[..., ::-1].view(self.dtype.real)[..., 0]
        return swapped.view(self.dtype)[..., 0].copy()

    def tobytes(self: Tensor) -> bytes:
        """The bytes of the elements, in row-major order. It waits for the value."""
        return self.view(self.dtype.storage).numpy().tobytes()

    def tofile(self: Tensor, fid: Any, sep: str = "", format: str = "%s") -> None:
        """Write the bytes of the elements to a file, or with a separator `sep`, their text."""
        (self if sep else self.view(self.dtype.storage)).numpy().tofile(fid, sep, format)

    @property
    def real(self: Any) -> Tensor:
        """A view of the real parts. Assigning to it sets them."""
        return lazyml.ops.lenses.view_of_part(self, imaginary=False)

    @real.setter
    def real(self: Any, value: Any) -> None:
        self.real[...] = value

    @property
    def imag(self: Any) -> Tensor:
        """A view of the imaginary parts. Those of real numbers are zeros, and read-only."""
        return lazyml.ops.lenses.view_of_part(self, imaginary=True)

    @imag.setter
    def imag(self: Any, value: Any) -> None:
        self.imag[...] = value

    def conj(self: Tensor) -> Tensor:
        """The complex conjugate of each element. `conjugate` is the same method."""
        return lazyml.conj(self)

    conjugate = conj

    # Shape

    def reshape(self: Tensor, *shape: int | Sequence[int]) -> Tensor:
        """The same elements in another shape, of which one extent may be -1."""
        return lazyml.reshape(self, unpack(shape))

    def transpose(self: Tensor, *axes: int | Sequence[int]) -> Tensor:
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
        return lazyml.transpose(self, unpack(axes) if axes else None)

    def swapaxes(self: Tensor, first: int, second: int) -> Tensor:
        """A view with two axes exchanged."""
        return lazyml.swapaxes(self, first, second)

    def flatten(self: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
        """Merge a run of axes, by default all. The result shares no writes with this tensor."""
        return lazyml.flatten(self, start_dim, end_dim)

    def ravel(self: Tensor) -> Tensor:
        """All elements along one axis. It is a view wherever NumPy's would be."""
        return lazyml.reshape(self, -1)

    @property
    def flat(self: Any) -> Tensor:
        """All elements along one axis, always as a view. Values assigned to it are repeated."""
        return lazyml.ops.lenses.flat_view(self)

    @flat.setter
    def flat(self: Any, values: Any) -> None:
        if (values := lazyml.asarray(values, self.dtype, device=self.device)).size:
            self[...] = lazyml.resize(values, self.shape)

    @also_dim
    def squeeze(self: Tensor, axis: Axes = None, **pytorch: Any) -> Tensor:
        """A view without the given axes of extent 1, or without any. `dim=` skips longer ones."""
        return lazyml.squeeze(self, axis, **pytorch)

    @property
    def T(self: Any) -> Tensor:  # noqa: N802
        """A view with the order of all axes reversed."""
        return lazyml.transpose(self)

    @property
    def mT(self: Any) -> Tensor:  # noqa: N802
        """A view with the last two axes exchanged, which transposes each matrix of a batch."""
        return lazyml.swapaxes(self, -1, -2)

    def repeat(self: Tensor, repeats: Any, *more: int, axis: int | None = None) -> Tensor:
        """As in NumPy: repeat each element along an axis. PyTorch's `repeat` is `lm.tile`."""
        is_pytorchs = more and isinstance(repeats, int) and more[0] > 0 and self.ndim <= 2
        if len(more) > 1 or is_pytorchs:
            raise ValueError(
                f"repeat{(repeats, *more)} tiles the whole tensor in PyTorch; write "
                f"lm.tile(x, {(repeats, *more)}) for that meaning, or name the axis= for NumPy's"
            )
        return lazyml.repeat(self, repeats, *more, **({} if axis is None else {"axis": axis}))

    # Writes

    def fill(self: Tensor, value: Any) -> None:
        """Set every element to `value`."""
        self.fill_(value)

    def put(self: Tensor, indices: Any, values: Any, mode: Any = "raise") -> None:
        """Set the elements at some positions of the flattened tensor; see `lm.put`."""
        lazyml.put(self, indices, values, mode)

    @overload
    def sort(
        self: Tensor, axis: int = -1, kind: str | None = None, *, stable: Any = ...
    ) -> None: ...
    @overload
    def sort(self: Tensor, *, dim: int, descending: bool = ..., stable: Any = ...) -> Extremes: ...
    @overload
    def sort(self: Tensor, axis: int = -1, *, descending: bool, stable: Any = ...) -> Extremes: ...
    def sort(
        self: Tensor,
        axis: int = -1,
        kind: str | None = None,
        *,
        stable: Any = None,
        dim: int | None = None,
        descending: bool | None = None,
    ) -> Extremes | None:
        """As in NumPy: sort in place, and stably whatever `kind` says.

        With `dim=` or `descending=`, it has PyTorch's meaning: it changes nothing, and returns the
        sorted `values` and their `indices`.
        """
        if isinstance(kind, bool):  # PyTorch's second argument
            descending = kind
        if dim is None and descending is None:
            with lock:
                self[...] = lazyml.sort(self, operator.index(axis))
            return None
        axis = axis if dim is None else dim
        indices = lazyml.argsort(self, axis, descending=bool(descending))
        return Extremes(lazyml.take_along_axis(self, indices, axis), indices)

    def partition(self: Tensor, kth: Any, axis: int = -1) -> None:
        """Put the elements of ranks `kth` in their sorted places; see `lm.partition`."""
        with lock:
            self[...] = lazyml.partition(self, kth, operator.index(axis))

    # Selection

    def argpartition(self: Tensor, kth: Any, axis: int | None = -1) -> Tensor:
        """The positions that would `partition` it."""
        return lazyml.argpartition(self, kth, axis)

    def choose(self: Tensor, choices: Any, *, mode: Any = "raise") -> Tensor:
        """Each element from the choice that this tensor numbers there."""
        return lazyml.choose(self, choices, mode=mode)

    def compress(self: Tensor, condition: Any, axis: int | None = None) -> Tensor:
        """The slices along an axis where the vector `condition` is true."""
        return lazyml.compress(condition, self, axis)

    def diagonal(self: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
        """A copy of a diagonal, as a new last axis; see `lm.diagonal`."""
        return lazyml.diagonal(self, offset, axis1, axis2)

    def searchsorted(self: Tensor, v: Any, side: Any = "left", sorter: Any = None) -> Tensor:
        """The positions at which the elements of `v` fit into this ascending vector."""
        return lazyml.searchsorted(self, v, side, sorter)

    def take(self: Tensor, indices: Any, axis: int | None = None) -> Tensor:
        """The elements at `indices` along an axis; with no axis, of the flattened tensor."""
        return lazyml.take(self, indices, axis)

    @overload
    def nonzero(self: Tensor, *, as_tuple: Literal[True] = True) -> tuple[Tensor, ...]: ...
    @overload
    def nonzero(self: Tensor, *, as_tuple: Literal[False]) -> Tensor: ...
    def nonzero(self: Tensor, *, as_tuple: bool = True) -> Tensor | tuple[Tensor, ...]:
        """Where the elements are not zero: a tensor of coordinates for each axis.

        With `as_tuple=False` it is one tensor, with a row for each such element.
        """
        if as_tuple:
            return lazyml.nonzero(self if self.shape else self.ravel())
        return lazyml.stack(self.nonzero(), axis=1)[:, : self.ndim].copy()

    @also_dim
    def argsort(
        self: Tensor,
        axis: int | None = -1,
        *,
        descending: bool = False,
        stable: bool = True,
        **pytorch: Any,
    ) -> Tensor:
        """The positions that sort along an axis. It is always stable, and NaN is the largest."""
        return lazyml.argsort(self, axis, descending=descending, **pytorch)

    @also_dim
    def topk(
        self: Tensor,
        k: int,
        axis: int | None = -1,
        *,
        largest: bool = True,
        sorted: bool = True,
        **pytorch: Any,
    ) -> Extremes:
        """The `values` and `indices` of the `k` largest or smallest elements, best first."""
        return Extremes(*lazyml.topk(self, k, axis, largest=largest, **pytorch))

    # Reductions

    @also_dim
    def sum(
        self: Tensor,
        axis: Axes = None,
        *,
        dtype: DTypeLike | None = None,
        keepdims: bool = False,
        **pytorch: Any,
    ) -> Tensor:
        """The sum over some axes, by default all. Integers and booleans add in 64 bits."""
        return lazyml.sum(self, axis, dtype=dtype, keepdims=keepdims, **pytorch)

    @also_dim
    def prod(
        self: Tensor,
        axis: Axes = None,
        *,
        dtype: DTypeLike | None = None,
        keepdims: bool = False,
        **pytorch: Any,
    ) -> Tensor:
        """The product over some axes, by default all."""
        return lazyml.prod(self, axis, dtype=dtype, keepdims=keepdims, **pytorch)

    @also_dim
    def mean(
        self: Tensor,
        axis: Axes = None,
        *,
        dtype: DTypeLike | None = None,
        keepdims: bool = False,
        **pytorch: Any,
    ) -> Tensor:
        """The mean over some axes, by default all."""
        return lazyml.mean(self, axis, dtype=dtype, keepdims=keepdims, **pytorch)

    @also_dim
    def var(
        self: Tensor,
        axis: Axes = None,
        *,
        correction: float = 0,
        ddof: float = 0,
        keepdims: bool = False,
        **pytorch: Any,
    ) -> Tensor:
        """The variance: the squared deviations over the count less `correction`, or `ddof`.

        With one of PyTorch's keywords, such as `dim=`, `correction` is 1 unless it is given.
        """
        return lazyml.var(
            self, axis, correction=correction, ddof=ddof, keepdims=keepdims, **pytorch
        )

    @also_dim
    def std(
        self: Tensor,
        axis: Axes = None,
        *,
        correction: float = 0,
        ddof: float = 0,
        keepdims: bool = False,
        **pytorch: Any,
    ) -> Tensor:
        """The standard deviation, which is the square root of `var` with the same arguments."""
        return lazyml.std(
            self, axis, correction=correction, ddof=ddof, keepdims=keepdims, **pytorch
        )

    @overload
    def max(self: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor: ...
    @overload
    def max(self: Tensor, *, dim: int, keepdim: bool = False) -> Extremes: ...
    @overload
    def max(self: Tensor, axis: int, *, keepdim: bool) -> Extremes: ...
    @also_dim
    def max(
        self: Tensor, axis: Axes = None, *, keepdims: bool = False, **pytorch: Any
    ) -> Tensor | Extremes:
        """The largest element over some axes. With `dim=`, its `values` and `indices`."""
        return lazyml.max(self, axis, keepdims=keepdims, **pytorch)

    @overload
    def min(self: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor: ...
    @overload
    def min(self: Tensor, *, dim: int, keepdim: bool = False) -> Extremes: ...
    @overload
    def min(self: Tensor, axis: int, *, keepdim: bool) -> Extremes: ...
    @also_dim
    def min(
        self: Tensor, axis: Axes = None, *, keepdims: bool = False, **pytorch: Any
    ) -> Tensor | Extremes:
        """The smallest element over some axes. With `dim=`, its `values` and `indices`."""
        return lazyml.min(self, axis, keepdims=keepdims, **pytorch)

    @also_dim
    def argmax(
        self: Tensor, axis: int | None = None, *, keepdims: bool = False, **pytorch: Any
    ) -> Tensor:
        """The position of the first maximum along an axis, or in the flattened tensor."""
        return lazyml.argmax(self, axis, keepdims=keepdims, **pytorch)

    @also_dim
    def argmin(
        self: Tensor, axis: int | None = None, *, keepdims: bool = False, **pytorch: Any
    ) -> Tensor:
        """The position of the first minimum along an axis, or in the flattened tensor."""
        return lazyml.argmin(self, axis, keepdims=keepdims, **pytorch)

    @also_dim
    def any(self: Tensor, axis: Axes = None, *, keepdims: bool = False, **pytorch: Any) -> Tensor:
        """Whether some element is true, over some axes and by default all."""
        return lazyml.any(self, axis, keepdims=keepdims, **pytorch)

    @also_dim
    def all(self: Tensor, axis: Axes = None, *, keepdims: bool = False, **pytorch: Any) -> Tensor:
        """Whether every element is true, over some axes and by default all."""
        return lazyml.all(self, axis, keepdims=keepdims, **pytorch)

    @also_dim
    def cumsum(
        self: Tensor, axis: int | None = None, dtype: DTypeLike | None = None, **pytorch: Any
    ) -> Tensor:
        """The running total along an axis, or of the flattened tensor."""
        return lazyml.cumsum(self, axis, dtype, **pytorch)

    @also_dim
    def cumprod(
        self: Tensor, axis: int | None = None, dtype: DTypeLike | None = None, **pytorch: Any
    ) -> Tensor:
        """The running product along an axis, or of the flattened tensor."""
        return lazyml.cumprod(self, axis, dtype, **pytorch)

    def trace(
        self: Tensor,
        offset: int = 0,
        axis1: int = 0,
        axis2: int = 1,
        dtype: DTypeLike | None = None,
    ) -> Tensor:
        """The sum of a diagonal; see `lm.trace`."""
        return lazyml.trace(self, offset, axis1, axis2, dtype)

    # Arithmetic

    def clip(self: Tensor, min: Any = None, max: Any = None) -> Tensor:
        """Limit the elements to [min, max]. A bound may be None."""
        return lazyml.clip(self, min, max)

    def round(self: Tensor, decimals: int = 0) -> Tensor:
        """Round to a number of decimals, with ties to even."""
        return lazyml.round(self, decimals)

    def dot(self: Tensor, other: Any) -> Tensor:
        """NumPy's dot product, which for matrices is `self @ other`."""
        return lazyml.dot(self, other)
