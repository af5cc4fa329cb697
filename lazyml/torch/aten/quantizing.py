"""Fake quantisation: floats are rounded to the levels of an integer, and stay floats."""

from __future__ import annotations

from typing import Any

from lazyml import ops
from lazyml.ir import dtypes
from lazyml.ops.conversion import cast
from lazyml.ops.operands import alike, lying_along
from lazyml.tensor.tensor import Tensor
from lazyml.torch.aten.promotion import wide, wide_floats
from lazyml.torch.table import lowers


@lowers("fake_quantize_per_tensor_affine_cachemask", meta=False)
def per_tensor(x: Tensor, scale: Any, zero: Any, low: int, high: int) -> tuple[Tensor, Tensor]:
    """The result, and the elements that were not clipped, which alone get a gradient."""
    if low > high or (isinstance(zero, int) and not low <= zero <= high):
        raise RuntimeError("fake quantisation needs quant_min <= zero_point <= quant_max")
    is_fractional = isinstance(zero, Tensor) and zero.dtype.is_float
    values, scale, zero = alike(wide_floats("fake_quantize", x), scale, zero)
    steps = values * (1 / scale)
    levels = ops.rint(steps + zero) if is_fractional else ops.rint(steps) + zero
    result = (ops.fmin(ops.fmax(levels, low), high) - zero) * scale
    return cast(result, x.dtype), (levels >= low) & (levels <= high)


@lowers("_fake_quantize_per_tensor_affine_cachemask_tensor_qparams", meta=False)
def by_tensors(x: Tensor, scale: Tensor, zero: Tensor, enabled: Tensor, *limits: int) -> Any:
    zero = cast(zero, dtypes.int32)
    result, is_inside = per_tensor(x, wide(scale).reshape(()), zero.reshape(()), *limits)
    is_off = enabled.reshape(()) == 0
    return ops.where(is_off, x, result), is_off | is_inside


@lowers("fake_quantize_per_channel_affine_cachemask", meta=False)
def per_channel(x: Tensor, scale: Tensor, zero: Tensor, axis: int, *limits: int) -> Any:
    if not (0 <= axis < x.ndim and scale.shape == zero.shape == (x.shape[axis],)):
        raise RuntimeError(f"scale and zero_point need an element for each along axis {axis}")
    scale, zero = (lying_along(line, axis, x.ndim) for line in (scale, zero))
    return per_tensor(x, scale, zero, *limits)
