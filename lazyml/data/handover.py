"""Gives a worker its data set. Workers never open a GPU, so they get host copies of its tensors.

A worker computes on `cpu` where that is the parent's default, and otherwise on NumPy.
"""

from __future__ import annotations

import gc
import io
import types
from multiprocessing.reduction import ForkingPickler
from typing import Any

from lazyml.runtime.registry import get_device, opened_devices
from lazyml.tensor.tensor import Tensor

#: What leads away from a data set's own data, into the rest of the program.
_OPAQUE = (type, types.ModuleType, types.FrameType, types.CodeType, types.GeneratorType)


def _workers_backend() -> str:
    """Asking for the default device opens it, so that waits until `cpu` is open anyway."""
    is_open = any(device.info.backend == "cpu" for device in opened_devices())
    return "cpu" if is_open and get_device().info.backend == "cpu" else "numpy"


def _tensors_elsewhere(root: Any, backend: str) -> list[Tensor]:
    found, pending, seen = [], [root], set()
    while pending:
        value = pending.pop()
        if not gc.is_tracked(value) or isinstance(value, _OPAQUE) or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Tensor):
            found += [value] * (value.device.info.backend != backend)
        elif isinstance(value, types.FunctionType):
            pending += [value.__closure__, value.__defaults__]
        else:
            pending += gc.get_referents(value)
    return found


class Inherited:
    """For a forked worker, which has the parent's objects and cannot use its drivers."""

    def __init__(self, job: Any) -> None:
        self._job, self.backend = job, _workers_backend()
        has_others = any(device.info.backend != self.backend for device in opened_devices())
        found = _tensors_elsewhere(job, self.backend) if has_others else ()
        self._copies = [(x, x._snapshot().to_device(self.backend)) for x in found]

    def deliver(self, connection: Any) -> None:
        pass

    def accept(self, connection: Any) -> Any:
        for x, copy in self._copies:
            x._node, x._device, x._alias, x._history = copy.node, copy.device, None, None
        return self._job


class _HostPickler(ForkingPickler):
    backend: str

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.device.info.backend != self.backend:
            return value._snapshot().to_device(self.backend).__reduce__()
        return NotImplemented


class Pickled:
    """For a spawned worker.

    Locks and shared values can only be pickled while a process is being started. The bytes then go
    over our own pipe: `multiprocessing` would block for ever on a child that dies before reading.
    """

    def __init__(self, job: Any, backend: str | None = None) -> None:
        self._job, self.backend = job, backend or _workers_backend()
        self._bytes = io.BytesIO()

    def __reduce__(self) -> tuple[Any, ...]:
        self._bytes = io.BytesIO()
        pickler = _HostPickler(self._bytes)
        pickler.backend = self.backend
        pickler.dump(self._job)
        return Pickled, (None, self.backend)

    def deliver(self, connection: Any) -> None:
        connection.send_bytes(self._bytes.getbuffer())
        self._bytes = io.BytesIO()

    def accept(self, connection: Any) -> Any:
        return connection.recv()
