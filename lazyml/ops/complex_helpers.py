"""Questions about complex numbers, which real tensors answer too."""

from __future__ import annotations

from lazyml.ops.complex_numbers import imag, real
from lazyml.ops.conversion import TensorLike, as_tensor, cast
from lazyml.ops.data_types import finfo
from lazyml.ops.elementwise import abs, isnan
from lazyml.ops.indexing import take_along_axis
from lazyml.ops.sorting import lexsort
from lazyml.tensor.tensor import Tensor


def iscomplex(x: TensorLike) -> Tensor:
    """Whether each element has an imaginary part that is not zero."""
    return imag(x) != 0


def isreal(x: TensorLike) -> Tensor:
    """Whether the imaginary part of each element is zero."""
    return imag(x) == 0


def iscomplexobj(x: TensorLike) -> bool:
    """Whether `x` has a complex dtype, whatever its values."""
    return as_tensor(x).dtype.is_complex


def isrealobj(x: TensorLike) -> bool:
    """Whether `x` has a dtype that is not complex."""
    return not iscomplexobj(x)


def real_if_close(a: TensorLike, tol: float = 100) -> Tensor:
    """The real part if every imaginary part is tiny, and otherwise `a`. It waits for the device.

    A `tol` above 1 counts in the dtype's epsilons, and a smaller one is the bound itself.
    """
    x = as_tensor(a)
    if not iscomplexobj(x):
        return x
    bound = tol * finfo(real(x)).eps if tol > 1 else tol
    return real(x) if (abs(imag(x)) < bound).all() else x


def sort_complex(a: TensorLike) -> Tensor:
    """The elements as complex numbers, sorted along the last axis by real and then imaginary part.

    Those with a NaN come last.
    """
    z = as_tensor(a)
    z = cast(z, z.dtype.complex)
    order = lexsort([imag(z), real(z), isnan(z)])
    return take_along_axis(z, order, -1)
