"""Gives a worker its data set. Workers never open a GPU, so they get host copies of its tensors."""

from __future__ import annotations

import gc
import io
import types
from multiprocessing.reduction import ForkingPickler
from typing import Any

from lazyml.runtime.registry import opened_devices
from lazyml.tensor.tensor import Tensor

#: What leads away from a data set's own data, into the rest of the program.
_OPAQUE = (type, types.ModuleType, types.FrameType, types.CodeType, types.GeneratorType)


def _on_host(x: Tensor) -> Tensor:
    return x._snapshot().to_device("numpy")


def _device_tensors(root: Any) -> list[Tensor]:
    found, pending, seen = [], [root], set()
    while pending:
        value = pending.pop()
        if not gc.is_tracked(value) or isinstance(value, _OPAQUE) or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Tensor):
            found += [value] * (value.device.info.backend != "numpy")
        elif isinstance(value, types.FunctionType):
            pending += [value.__closure__, value.__defaults__]
        else:
            pending += gc.get_referents(value)
    return found


class Inherited:
    """For a forked worker, which has the parent's objects and cannot use its drivers."""

    def __init__(self, job: Any) -> None:
        self._job = job
        any_gpu = any(device.info.backend != "numpy" for device in opened_devices())
        self._copies = [(x, _on_host(x)) for x in (_device_tensors(job) if any_gpu else ())]

    def deliver(self, connection: Any) -> None:
        pass

    def accept(self, connection: Any) -> Any:
        for x, copy in self._copies:
            x._node, x._device, x._alias, x._history = copy.node, copy.device, None, None
        return self._job


class _HostPickler(ForkingPickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.device.info.backend != "numpy":
            return _on_host(value).__reduce__()
        return NotImplemented


class Pickled:
    """For a spawned worker.

    Locks and shared values can only be pickled while a process is being started. The bytes then go
    over our own pipe: `multiprocessing` would block for ever on a child that dies before reading.
    """

    def __init__(self, job: Any = None) -> None:
        self._job = job
        self._bytes = io.BytesIO()

    def __reduce__(self) -> tuple[Any, ...]:
        self._bytes = io.BytesIO()
        _HostPickler(self._bytes).dump(self._job)
        return Pickled, ()

    def deliver(self, connection: Any) -> None:
        connection.send_bytes(self._bytes.getbuffer())
        self._bytes = io.BytesIO()

    def accept(self, connection: Any) -> Any:
        return connection.recv()
