"""Views that are no single node: the parts of complex numbers, bits in another dtype, `flat`."""

from __future__ import annotations

from lazyml.ambient import grad_enabled
from lazyml.ir.dtypes import DTypeLike, as_dtype
from lazyml.ir.strides import Strides
from lazyml.ops.bits import reinterpreted
from lazyml.ops.complex_numbers import complex_of, imag, real
from lazyml.ops.creation import zeros_like
from lazyml.ops.movement import broadcast_to, flatten, reshape
from lazyml.tensor.aliasing import alias_of, reshaped
from lazyml.tensor.lens import Lens
from lazyml.tensor.tensor import Tensor


class _Real(Lens[Tensor]):
    def read(self, source: Tensor) -> Tensor:
        return real(source)

    def written(self, source: Tensor, value: Tensor) -> Tensor:
        return complex_of(value, imag(source))


class _Imaginary(Lens[Tensor]):
    def read(self, source: Tensor) -> Tensor:
        return imag(source)

    def written(self, source: Tensor, value: Tensor) -> Tensor:
        return complex_of(real(source), value)


class _Bits(Lens[Tensor]):
    def read(self, source: Tensor) -> Tensor:
        return reinterpreted(source, self.dtype)

    def written(self, source: Tensor, value: Tensor) -> Tensor:
        if source.requires_grad and grad_enabled.get():
            raise RuntimeError(
                "no gradient can follow a write to the bits of a tensor; do it under lm.no_grad()"
            )
        return reinterpreted(value, source.dtype)


class _Flat(Lens[Tensor]):
    def read(self, source: Tensor) -> Tensor:
        return flatten(source)

    def written(self, source: Tensor, value: Tensor) -> Tensor:
        return reshaped(value, self.source_shape)

    def strides_after(self, before: Strides | None) -> Strides:
        return (1,)


def flat_view(x: Tensor) -> Tensor:
    """`x.flat`. Unlike a reshape, it shares writes whatever the strides of `x`."""
    return alias_of(x, _Flat(x.shape, x.dtype, (int(x.size),), x.dtype))


def view_of_part(x: Tensor, imaginary: bool) -> Tensor:
    """`x.real` or `x.imag`. The imaginary part of real numbers is read-only."""
    if x.dtype.is_complex:
        part = _Imaginary if imaginary else _Real
        return alias_of(x, part(x.shape, x.dtype, x.shape, x.dtype.real))
    return broadcast_to(zeros_like(x), x.shape) if imaginary else reshape(x, x.shape)


def view_of_bits(x: Tensor, dtype: DTypeLike) -> Tensor:
    """`x.view(dtype)`."""
    dtype = as_dtype(dtype)
    if dtype is x.dtype:
        return reshape(x, x.shape)
    length = x.shape[-1] * x.itemsize if x.ndim else x.itemsize
    if length % dtype.itemsize or (not x.ndim and length != dtype.itemsize):
        raise ValueError(
            f"the last axis of {x.dtype} in shape {x.shape} has {length} bytes, which cannot be "
            f"read as {dtype}"
        )
    shape = (*x.shape[:-1], length // dtype.itemsize) if x.ndim else ()
    return alias_of(x, _Bits(x.shape, x.dtype, shape, dtype))
