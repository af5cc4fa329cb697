"""The MPI job that this process is a rank of, and its exchanges of host arrays.

Before any data moves, the ranks compare what they are about to do. Exiting counts as such a step,
so a rank that has left, or taken another path, is an error on the others and never a wait.
"""

from __future__ import annotations

import atexit
import hashlib
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from lazyml.runtime import registry
from lazyml.runtime.registry import DeviceLike
from lazyml.tensor import tracing
from lazyml.tensor.realize import Array

_EXITING = "exiting"
#: MPI before version 4 counts with 32 bits.
_MESSAGE_BYTES = 1 << 30
#: When a job ends, mpiexec drops the output that it has not yet passed on.
_OUTPUT_SECONDS = 0.2
#: Where MPICH and Open MPI tell a process how many were started.
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")


class CollectiveError(RuntimeError):
    """The ranks did not make the same collective call. The message says what each was doing."""


class World:
    def __init__(self, mpi: Any) -> None:
        self.mpi = mpi
        #: A copy, so that the program's own MPI calls never meet these.
        self.communicator = mpi.COMM_WORLD.Dup()
        self.rank: int = self.communicator.Get_rank()
        self.size: int = self.communicator.Get_size()
        #: The ranks that share memory with this one.
        self.machine = self.communicator.Split_type(mpi.COMM_TYPE_SHARED)
        self.local_rank: int = self.machine.Get_rank()
        # Ranks without a GPU share the machine's cores.
        share = max(1, (os.cpu_count() or 1) // self.machine.Get_size())
        os.environ.setdefault("LAZYML_THREADS", str(share))
        #: Called once all ranks are exiting.
        self.on_leaving: list[Callable[[], None]] = []
        self._process = os.getpid()

    def _others_doing(self, doing: str) -> list[str] | None:
        """What each rank is doing, if that is not the same for all."""
        digest = np.frombuffer(hashlib.blake2b(doing.encode(), digest_size=8).digest(), np.int64)
        digests = np.empty(self.size, np.int64)
        self.communicator.Allgather(digest, digests)
        return None if (digests == digest).all() else self.communicator.allgather(doing)

    def agree(self, doing: str) -> None:
        tracing.give_up(f"of the collectives only all_reduce is replayed, and it is {doing}")
        if everyone := self._others_doing(doing):
            first = {what: rank for rank, what in reversed(list(enumerate(everyone)))}
            lines = sorted(first.items(), key=lambda item: item[1])
            raise CollectiveError(
                "every rank must make the same collective calls, in the same order, but\n"
                + "\n".join(f"  rank {rank} is {what}" for what, rank in lines)
            )

    def share(self, value: Any) -> list[Any]:
        """A small Python value from each rank."""
        return self.communicator.allgather(value)  # type: ignore[no-any-return]

    def broadcast(self, array: Array, source: int) -> None:
        for part in _messages(_bytes(array)):
            self.communicator.Bcast(part, source)

    def send(self, array: Array, target: int) -> None:
        for part in _messages(_bytes(array)):
            self.communicator.Send(part, target)

    def receive(self, array: Array, source: int) -> None:
        for part in _messages(_bytes(array)):
            self.communicator.Recv(part, source)

    def leave(self) -> None:
        """Answer every collective call with the news, until all ranks are exiting."""
        if os.getpid() == self._process and not self.mpi.Is_finalized():
            while self._others_doing(_EXITING):
                pass
            for action in self.on_leaving:
                action()

    def end_job_on_errors(self) -> None:
        report = sys.excepthook

        def hook(*error: Any) -> None:
            try:
                print(f"lazyml: rank {self.rank} failed, which ends the job", file=sys.stderr)
                report(*error)
                sys.stdout.flush()
                sys.stderr.flush()
                time.sleep(_OUTPUT_SECONDS)
            finally:
                if os.getpid() == self._process and not self.mpi.Is_finalized():
                    self.mpi.COMM_WORLD.Abort(1)

        sys.excepthook = hook
        atexit.register(self.leave)


def _bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def _messages(array: Array) -> Iterator[Array]:
    flat, step = array.reshape(-1), _MESSAGE_BYTES // array.itemsize
    return (flat[start : start + step] for start in range(0, flat.size, step))


_world: World | None = None


def current() -> World:
    if _world is None:
        raise RuntimeError(
            "call lm.distributed.init() first; or, for the devices of one process, "
            "pass a list of tensors or devices=[...]"
        )
    return _world


def _end_job_on_early_errors() -> None:
    """mpiexec leaves the other ranks waiting for one that exits before it has joined them.

    It ends them if that rank dies of a signal.
    """
    report = sys.excepthook

    def hook(*error: Any) -> None:
        report(*error)
        if _world is None:
            sys.stdout.flush()
            sys.stderr.flush()
            time.sleep(_OUTPUT_SECONDS)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)

    sys.excepthook = hook


if any(os.environ.get(variable, "1") != "1" for variable in _SIZE_VARIABLES):
    _end_job_on_early_errors()


def init(device: DeviceLike | None = None) -> None:
    """Join the MPI job, and make this rank's GPU, or `device`, the default device.

    It needs `mpi4py`; start the script with `mpiexec`. From now on, an exception that nothing
    catches ends all ranks.
    """
    global _world
    if _world is None:
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            raise ImportError(
                "lm.distributed.init() needs mpi4py and an MPI library: "
                "pip install mpi4py, and mpich if the machine has no MPI"
            ) from error
        for variable in _SIZE_VARIABLES:
            if MPI.COMM_WORLD.Get_size() == 1 and os.environ.get(variable, "1") != "1":
                raise RuntimeError(
                    f"mpiexec started {os.environ[variable]} ranks, but this one is alone: "
                    f"use the mpiexec of the library that mpi4py loads, {MPI.get_vendor()[0]}"
                )
        _world = World(MPI)
        if _world.size > 1:
            _world.end_job_on_errors()
    registry.prefer(_world.local_rank, device)


def is_initialized() -> bool:
    """Whether this process has called `init`."""
    return _world is not None


def rank() -> int:
    """This process's number in the MPI job, from 0 to `world_size() - 1`. Call `init` first."""
    return current().rank


def local_rank() -> int:
    """This rank's number among those on its machine. Call `init` first."""
    return current().local_rank


def world_size() -> int:
    """The number of processes in the MPI job. Call `init` first."""
    return current().size


def barrier() -> None:
    """Wait until every rank has called it. It does not wait for work on the devices."""
    current().agree("at a barrier")
