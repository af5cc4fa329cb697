"""The collectives. Each has a form for MPI ranks, and one for the devices of this process."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, TypeVar, overload

import numpy as np

from lazyml import ops, world
from lazyml.distributed.combining import COMBINERS
from lazyml.distributed.reduction import Bucket, reduced
from lazyml.ir import dtypes
from lazyml.ir.views import Shape
from lazyml.nn.parameter import overwrite
from lazyml.ops.arguments import as_axis
from lazyml.ops.conversion import TensorLike, as_tensor, bitcast, cast
from lazyml.runtime.device import Device
from lazyml.runtime.registry import DeviceLike, get_device
from lazyml.tensor.aliasing import replace
from lazyml.tensor.control import realize
from lazyml.tensor.support import complex_refusal
from lazyml.tensor.tensor import Tensor

T = TypeVar("T", bound=Tensor | Sequence[Tensor])
_ON_DEVICE = {"prod": ops.multiply, "max": ops.maximum, "min": ops.minimum}


def all_reduce(tensor: T, op: str = "sum") -> T:
    """Replace a tensor, in place, by its combination over all ranks, and return it.

    `op` is "sum", "mean", "prod", "max" or "min". A list of tensors, one on each device of this
    process, is combined without MPI. Autograd does not record it.

        >>> [x.tolist() for x in lm.distributed.all_reduce([lm.ones(2), lm.ones(2)])]
        [[2.0, 2.0], [2.0, 2.0]]
    """
    if op not in COMBINERS:
        raise ValueError(f"op must be one of {', '.join(COMBINERS)}, not {op!r}")
    tensors = _listed(tensor, "all_reduce")
    first = tensors[0]
    if first.quantization:
        raise TypeError(f"a {first.quantization} tensor cannot be reduced; dequantize() it first")
    if first.dtype.is_complex and op in ("max", "min"):
        raise complex_refusal(op, first.dtype)
    if (op == "mean" and not first.dtype.is_inexact) or (
        first.dtype is dtypes.bool and op not in ("max", "min")
    ):
        raise TypeError(f"the {op} of {first.dtype} tensors has another dtype; convert them first")
    wide = dtypes.accumulator(first.dtype)
    if isinstance(tensor, Tensor):
        sent = cast(first._snapshot(), wide)
        for (total,) in reduced([Bucket([sent], op, "in all_reduce")] if first.size else []):
            overwrite(first, cast(total, first.dtype))
        return tensor
    if any((x.shape, x.dtype) != (first.shape, first.dtype) for x in tensors):
        listed = ", ".join(f"{x.dtype}{list(x.shape)}" for x in tensors)
        raise ValueError(f"all_reduce takes tensors of one shape and dtype, not {listed}")
    realize(*tensors)
    parts = (cast(x._snapshot().to_device(first.device), wide) for x in tensors)
    total = functools.reduce(_ON_DEVICE.get(op, ops.add), parts)
    total = cast(total / len(tensors) if op == "mean" else total, first.dtype)
    for x, value in zip(tensors, copies(total, [x.device for x in tensors]), strict=True):
        overwrite(x, value)
    return tensor


@overload
def broadcast(tensor: Tensor, src: int = 0) -> Tensor: ...
@overload
def broadcast(tensor: TensorLike, *, devices: Sequence[DeviceLike]) -> list[Tensor]: ...
def broadcast(tensor: Any, src: int = 0, *, devices: Sequence[DeviceLike] | None = None) -> Any:
    """Give a tensor, in place, the value that it has on rank `src`; return it.

    With `devices`, return a copy on each of them.
    """
    if devices is not None:
        targets = as_devices(devices)
        return copies(as_tensor(tensor, targets[0])._snapshot(), targets)
    if not isinstance(tensor, Tensor):
        raise TypeError(f"broadcast overwrites a tensor, and got {type(tensor).__name__}")
    job, src = world.current(), _checked_rank(src)
    form = tensor.quantization or tensor.dtype
    job.agree(f"in broadcast of {form}{list(tensor.shape)} from rank {src}")
    words = words_of(tensor)
    array = words.numpy() if job.rank == src else np.empty(words.shape, words.dtype.dtype)
    job.broadcast(array, src)
    if job.rank != src:
        received = ops.asarray(array, words.dtype, device=tensor.device)
        if tensor.quantization:
            replace(tensor, Tensor(tensor.node.with_inputs((received.node,)), tensor.device))
        else:
            overwrite(tensor, from_words(received, tensor.dtype))
    return tensor


@overload
def scatter(tensor: TensorLike | None, src: int = 0, *, axis: int = 0) -> Tensor: ...
@overload
def scatter(
    tensor: TensorLike, *, axis: int = 0, devices: Sequence[DeviceLike]
) -> list[Tensor]: ...
def scatter(
    tensor: Any, src: int = 0, *, axis: int = 0, devices: Sequence[DeviceLike] | None = None
) -> Any:
    """Split rank `src`'s tensor along `axis`, as `array_split` does, and return this rank's part.

    The other ranks may pass None. With `devices`, return all the parts, one on each of them.
    """
    if devices is not None:
        targets = as_devices(devices)
        if isinstance(tensor, Tensor):
            parts: Sequence[Any] = ops.array_split(tensor, len(targets), axis)
        else:
            parts = np.array_split(ops.conversion.host_array(tensor, None), len(targets), axis)
        return [ops.asarray(x, device=d, copy=True) for x, d in zip(parts, targets, strict=True)]
    job, src = world.current(), _checked_rank(src)
    parts, device = [], tensor.device if isinstance(tensor, Tensor) else get_device()
    if job.rank == src:
        parts = ops.array_split(as_tensor(tensor)._snapshot(), job.size, axis)
    job.agree(f"in scatter along axis {axis} from rank {src}")
    shape, dtype = job.share([(x.shape, x.dtype) for x in parts])[src][job.rank]
    if job.rank != src:
        return _received(shape, dtype, src, device)
    for target, part in enumerate(parts):
        if target != src:
            job.send(words_of(+part).numpy(), target)
    return parts[src]._snapshot()


def gather(tensor: Tensor | Sequence[Tensor], dst: int = 0, *, axis: int = 0) -> Tensor | None:
    """Join the ranks' tensors along `axis`. Rank `dst` gets the result, and the others None.

    Tensors of shape () are stacked. A list of tensors is joined without MPI, on the device of its
    member number `dst`.
    """
    tensors = _listed(tensor, "gather")
    if not isinstance(tensor, Tensor):
        if not 0 <= dst < len(tensors):
            raise ValueError(f"there is no tensor {dst} in a list of {len(tensors)}")
        return joined(tensors, tensors[dst].device, axis)
    job, dst = world.current(), _checked_rank(dst)
    shapes = _shapes_to_join(tensor, axis, f"in gather to rank {dst}")
    if job.rank != dst:
        job.send(words_of(+tensor).numpy(), dst)
        return None
    parts = [
        tensor._snapshot()
        if source == dst
        else _received(shape, tensor.dtype, source, tensor.device)
        for source, shape in enumerate(shapes)
    ]
    return joined(parts, tensor.device, axis)


@overload
def all_gather(tensor: Tensor, *, axis: int = 0) -> Tensor: ...
@overload
def all_gather(tensor: Sequence[Tensor], *, axis: int = 0) -> list[Tensor]: ...
def all_gather(tensor: Any, *, axis: int = 0) -> Any:
    """Like `gather`, with the result on every rank, or on the device of each tensor of a list."""
    tensors = [x._snapshot() for x in _listed(tensor, "all_gather")]
    if not isinstance(tensor, Tensor):
        return copies(joined(tensors, tensors[0].device, axis), [x.device for x in tensors])
    parts = [
        broadcast(
            +tensors[0]
            if source == world.rank()
            else ops.zeros(shape, tensor.dtype, device=tensor.device),
            source,
        )
        for source, shape in enumerate(_shapes_to_join(tensor, axis, "in all_gather"))
    ]
    return joined(parts, tensor.device, axis)


def as_devices(devices: Sequence[DeviceLike]) -> list[Device]:
    if isinstance(devices, str) or not len(devices):
        raise ValueError(f"devices must be a list of one or more devices, not {devices!r}")
    return [get_device(device) for device in devices]


def copies(x: Tensor, devices: Sequence[Device]) -> list[Tensor]:
    """`x` on each device, read from its own only once."""
    if x.quantization or x.dtype.is_format or all(device is x.device for device in devices):
        return [x.to_device(device)._snapshot() for device in devices]
    array = x.numpy()
    return [
        x._snapshot() if d is x.device else ops.asarray(array, x.dtype, device=d) for d in devices
    ]


def joined(parts: Sequence[Tensor], device: Device, axis: int = 0) -> Tensor:
    realize(*parts)  # all devices start before the first is waited for
    moved = [part.to_device(device) for part in parts]
    return ops.concat(moved, axis) if parts[0].ndim else ops.stack(moved)


def _listed(tensors: Any, action: str) -> list[Tensor]:
    listed = list(tensors) if isinstance(tensors, Sequence) else [tensors]
    if not listed or not all(isinstance(x, Tensor) for x in listed):
        raise TypeError(f"{action} takes a tensor, or a list with a tensor for each device")
    return listed


def _checked_rank(rank: int) -> int:
    if not 0 <= operator.index(rank) < world.world_size():
        raise ValueError(f"there is no rank {rank} in a job of {world.world_size()}")
    return int(rank)


def _shapes_to_join(x: Tensor, axis: int, doing: str) -> list[Shape]:
    job, free = world.current(), as_axis(axis, max(x.ndim, 1))
    extents = ", ".join("any" if at == free else str(n) for at, n in enumerate(x.shape))
    job.agree(f"{doing} of {x.dtype}[{extents}]")
    return job.share(x.shape)


def words_of(x: Tensor) -> Tensor:
    """The raw bits that are sent for `x`: its blocks if quantised, or a format's bit patterns."""
    if x.quantization:
        return Tensor(x.node.inputs[0], x.device)
    return bitcast(x._snapshot(), x.dtype.storage) if x.dtype.is_format else x


def from_words(words: Tensor, dtype: dtypes.DType) -> Tensor:
    return bitcast(words, dtype) if dtype.is_format else words


def _received(shape: Shape, dtype: dtypes.DType, source: int, device: Device) -> Tensor:
    words = dtype.storage
    array = np.empty(shape, words.dtype)
    world.current().receive(array, source)
    return from_words(ops.asarray(array, words, device=device), dtype)
