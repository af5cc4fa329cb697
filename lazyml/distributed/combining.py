"""Combines the ranks' host arrays, so that every rank gets the same bits.

MPI's own reduction copies its data several times, on one core. So the ranks of a machine meet in
windows of shared memory. Each combines one share of an array for all of them, passes only that
share between machines, and hands the result out. Several threads do so, each with its own window.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from lazyml.ir import dtypes
from lazyml.ir.sizes import ceil_div
from lazyml.runtime.settings import usable_cores
from lazyml.tensor.realize import Array

COMBINERS: dict[str, Callable[..., Any]] = {
    "sum": np.add,
    "mean": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}
#: A rank's part of a window. It stays in a core's cache, and in a container's small /dev/shm.
_WINDOW_BYTES = 1 << 20
#: Less than this is not worth a window, or a thread of its own.
_SMALL_BYTES = 1 << 18
_MAX_THREADS = 4
_BFLOAT16 = dtypes.bfloat16.dtype


class Combiner:
    """The reductions of one job. All its ranks must make the same calls."""

    def __init__(self, mpi: Any, everyone: Any, machine: Any, threads: int | None = None) -> None:
        """`everyone` is the job's communicator, and `machine` has the ranks that share memory."""
        self._mpi, self._everyone, self._machine = mpi, everyone, machine
        has_threads = mpi.Query_thread() == mpi.THREAD_MULTIPLE
        # Threads spin at the windows' fences, and stall each other if they take all the cores.
        affordable = min(max(usable_cores() // 2, 1), _MAX_THREADS)
        self._threads = (threads or affordable) if has_threads else 1
        self._pool = ThreadPoolExecutor(self._threads, "lazyml-exchange")
        self._windows: list[_Window] | None = None

    def reduce(self, array: Array, op: str) -> None:
        """Replace a flat array by its combination over the ranks."""
        size = self._everyone.Get_size()
        if size == 1:
            return
        with np.errstate(all="ignore"):
            if array.nbytes < _SMALL_BYTES or not (windows := self._open()):
                _by_messages(self._mpi, self._everyone, array, op)
            else:
                parts = np.array_split(array, min(len(windows), array.nbytes // _SMALL_BYTES))
                pairs = zip(windows[1:], parts[1:], strict=False)
                others = [self._pool.submit(window.reduce, part, op) for window, part in pairs]
                windows[0].reduce(parts[0], op)
                for other in others:
                    other.result()
            if op == "mean":
                array /= size

    def _open(self) -> list[_Window]:
        """There are none unless all machines have the same number of ranks, and more than one."""
        if self._windows is None:
            everyone, machine = self._everyone, self._machine
            sizes, threads = zip(
                *everyone.allgather((machine.Get_size(), self._threads)), strict=True
            )
            count = min(threads) if min(sizes) == max(sizes) > 1 else 0
            self._windows = [_Window(self._mpi, everyone, machine) for _ in range(count)]
        return self._windows

    def close(self) -> None:
        """Free the windows, which MPI wants done before it ends."""
        for window in self._windows or ():
            window.close()
        self._windows = None


class _Window:
    """Memory that a machine's ranks share, in which each has a slot for each other rank."""

    def __init__(self, mpi: Any, everyone: Any, machine: Any) -> None:
        self._mpi, self._rank, size = mpi, machine.Get_rank(), machine.Get_size()
        self._others = [(self._rank + step) % size for step in range(1, size)]
        self._slot_bytes = max(_WINDOW_BYTES // size // 64, 1) * 64
        self._window = mpi.Win.Allocate_shared(size * self._slot_bytes, comm=machine)
        #: By the rank that writes to it, and the rank whose share it holds.
        self._slots = [
            np.frombuffer(self._window.Shared_query(rank)[0], np.uint8).reshape(size, -1)
            for rank in range(size)
        ]
        #: The ranks of all machines that have the same share.
        self._across = everyone.Split(self._rank, everyone.Get_rank())

    def reduce(self, array: Array, op: str) -> None:
        size = len(self._slots)
        step = size * self._slot_bytes // array.itemsize
        with np.errstate(all="ignore"):  # each thread has its own setting
            for start in range(0, array.size, step):
                part = array[start : start + step]
                length = ceil_div(part.size, size)
                self._round([part[n * length : (n + 1) * length] for n in range(size)], op)

    def _round(self, shares: Sequence[Array], op: str) -> None:
        def slot(writer: int, share: int) -> Array:
            found: Array = self._slots[writer % len(shares)][share, : shares[share].nbytes]
            return found.view(shares[share].dtype)

        me = self._rank
        for other in self._others:
            slot(me, other)[:] = shares[other]
        self._window.Fence()
        # The result takes the place of an operand, which this core has just read into its cache.
        total, *rest = (slot(other, me) for other in self._others)
        _fold(total, [shares[me], *rest], op)
        if self._across.Get_size() > 1:
            _by_messages(self._mpi, self._across, total, op)
        shares[me][:] = total
        self._window.Fence()
        for other in self._others:
            shares[other][:] = slot(other + 1, other)
        self._window.Fence()

    def close(self) -> None:
        self._window.Free()
        self._across.Free()


def _by_messages(mpi: Any, communicator: Any, array: Array, op: str) -> None:
    is_bfloat16 = array.dtype == _BFLOAT16
    if op not in ("max", "min") and not is_bfloat16:
        communicator.Allreduce(mpi.IN_PLACE, array, mpi.PROD if op == "prod" else mpi.SUM)
        return

    # MPI has no bfloat16, and its own maximum and minimum may drop a NaN.
    def combine(source: Any, target: Any, _: Any) -> None:
        _fold(np.frombuffer(target, array.dtype), [np.frombuffer(source, array.dtype)], op)

    operation = mpi.Op.Create(combine, True)
    communicator.Allreduce(mpi.IN_PLACE, array.view(np.uint16) if is_bfloat16 else array, operation)
    operation.Free()


def _fold(total: Array, others: Sequence[Array], op: str) -> None:
    """Combine `others` into `total`. bfloat16 is combined in float32, and rounded once."""
    if total.dtype != _BFLOAT16:
        for other in others:
            COMBINERS[op](total, other, out=total)
        return
    # These shifts take a third of the time of NumPy's conversions.
    bits, *rest = (np.left_shift(x.view(np.uint16), 16, dtype=np.uint32) for x in (total, *others))
    _fold(bits.view(np.float32), [x.view(np.float32) for x in rest], op)
    carry = np.right_shift(bits, 16, out=rest[0])
    carry &= 1
    carry += 0x7FFF  # to the nearest, and at a tie to the even one
    bits += carry
    np.right_shift(bits, 16, out=total.view(np.uint16), casting="unsafe")
