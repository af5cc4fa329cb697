"""Reducing tensors over the ranks, as steps of the plan that computes them.

A plain call never leaves an exchange pending: one rank might then read it, and another not.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from lazyml import ambient, world
from lazyml.distributed.combining import Combiner
from lazyml.ir.node import HostWork, Op, topological
from lazyml.ir.sizes import round_up
from lazyml.runtime.device import Device
from lazyml.tensor.building import apply
from lazyml.tensor.control import realize
from lazyml.tensor.realize import Array, announce_read
from lazyml.tensor.tensor import Tensor

#: Each tensor of a bucket starts at a multiple of this, so that kernels can load it as vectors.
_ALIGNMENT = 16


class Bucket(NamedTuple):
    """Tensors of one dtype and device that are exchanged together. None of them is empty."""

    tensors: Sequence[Tensor]
    #: One of `combining.COMBINERS`, or "first" for the values of rank 0.
    op: str
    #: What the ranks compare beforehand. It must be the same text on all of them.
    doing: str


def reduced(buckets: Sequence[Bucket], alongside: Sequence[Tensor] = ()) -> list[list[Tensor]]:
    """The tensors of each bucket, combined over the ranks. All list their buckets in one order.

    A bucket leaves as soon as it and those before it have been computed. A plain call computes
    `alongside` in the same plan.
    """
    world.current()
    trace = ambient.trace.get()
    last: dict[Device, Tensor] = {}
    if trace and trace.last_host_step:
        last[trace.last_host_step[1]] = Tensor(*trace.last_host_step)
    wholes, results = [], []
    for bucket in buckets:
        device = bucket.tensors[0].device
        # Each exchange follows the one before, so that the plans of all ranks have one order.
        earlier = list(last.values()) if trace else [last[device]] if device in last else []
        last[device], parts = _exchange(bucket, earlier, is_read=trace is None)
        wholes.append(last[device])
        results.append(parts)
        if trace:
            trace.last_host_step = last[device].node, device
    if trace is None:
        _run(wholes, alongside)
    return results


def _exchange(bucket: Bucket, earlier: list[Tensor], is_read: bool) -> tuple[Tensor, list[Tensor]]:
    """The pending exchange of a bucket, and its tensors as views of that."""
    tensors, op, doing = bucket
    dtype, shape = tensors[0].dtype, tensors[0].shape
    *starts, nbytes = 0, *itertools.accumulate(round_up(x.nbytes, _ALIGNMENT) for x in tensors)
    shape = (nbytes // dtype.itemsize,) if tensors[1:] else shape
    name = "broadcast" if op == "first" else "all_reduce"
    arguments = op, f"{doing}: {op} of {dtype}{list(shape)}"
    work = HostWork(name, _combine, arguments, tuple(starts), is_read)
    whole = apply(Op.HOST, [*(x._snapshot() for x in tensors), *earlier], shape, dtype, work)
    if not tensors[1:]:
        return whole, [whole]
    firsts = (start // dtype.itemsize for start in starts)
    pairs = zip(tensors, firsts, strict=True)
    return whole, [whole[at : at + x.size].reshape(x.shape)._snapshot() for x, at in pairs]


def _run(wholes: Sequence[Tensor], alongside: Sequence[Tensor]) -> None:
    for whole in wholes:
        announce_read(whole.node)
    # A plan overwrites no buffer that is held, so an exchange that fails has lost nothing.
    held = [x for x in topological(whole.node for whole in wholes) if x.op is Op.BUFFER]
    realize(*wholes, *alongside)
    del held


def _combine(piece: Array, op: str, doing: str) -> None:
    job = world.current()
    job.agree(doing)
    if op == "first":
        job.broadcast(piece, 0)
    else:
        _combiner(job).reduce(piece, op)


@functools.cache
def _combiner(job: world.World) -> Combiner:
    combiner = Combiner(job.mpi, job.communicator, job.machine)
    job.on_leaving.append(combiner.close)
    return combiner
