"""The interface that a back end implements.

A device runs its work in the order in which it was given. Memory can therefore be handed to later
work as soon as the host lets go of it; only reads wait.
"""

from __future__ import annotations

import abc
import contextlib
import copy
import functools
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from lazyml.errors import DeviceError, OutOfMemoryError
from lazyml.ir.capabilities import Capabilities
from lazyml.ir.dtypes import DType, Format, Number, float64
from lazyml.runtime.faults import FaultLog
from lazyml.runtime.lock import lock
from lazyml.runtime.memory import Buffer, MemoryPool, forget_pool
from lazyml.schedule.kernel import Kernel
from lazyml.schedule.plan import Plan

DeviceKind = Literal["discrete", "integrated", "virtual", "software"]
#: Best first.
KINDS: tuple[DeviceKind, ...] = ("discrete", "integrated", "virtual", "software")
Bytes = np.ndarray[Any, np.dtype[np.uint8]]


@dataclass(frozen=True)
class DeviceInfo:
    """What is known of a device before it is opened. `str(info)` is the device's name.

    Attributes:
        backend: `"vulkan"`, `"cuda"`, `"opencl"`, `"webgpu"`, `"cpu"` or `"numpy"`.
        index: Its number within the back end, as in `"vulkan:1"`.
        model: The name that its driver gives it, such as `"NVIDIA H200"`.
        kind: `"discrete"`, `"integrated"`, `"virtual"` or `"software"`, which runs on the CPU.
        memory_bytes: The size of its memory, or 0 if the back end does not tell.
    """

    backend: str
    index: int
    model: str
    kind: DeviceKind
    memory_bytes: int = 0

    def __str__(self) -> str:
        return f"{self.backend}:{self.index}"


class Executable(abc.ABC):
    """A plan made ready for one device. It can run many times, on different buffers."""

    #: If it has generic kernels, the number of runs after which exact ones should be built.
    specialise_after: int | None = None

    @abc.abstractmethod
    def run(self, slots: Sequence[Buffer], scalars: Sequence[Number]) -> None:
        """Start the plan. It need not have finished on return."""

    @abc.abstractmethod
    def run_timed(self, slots: Sequence[Buffer], scalars: Sequence[Number]) -> list[float]:
        """Run the steps one after another, and return the device's seconds for each."""


class Part(NamedTuple):
    """The first `nbytes` of a buffer, and the offset in a staged block that they are copied to."""

    buffer: Buffer
    offset: int
    nbytes: int


class Staged(NamedTuple):
    """A block of host memory in which a device's bytes are changed, to be sent back."""

    #: Waits until the bytes have arrived, and returns the block itself.
    wait: Callable[[], Bytes]
    #: Queues a copy of the block into a buffer. The host must then leave the block alone.
    send_back: Callable[[Buffer], None]


class Device(abc.ABC):
    """A GPU, a software driver or the host: where tensors are stored and kernels run.

    Get one from `lm.get_device`, `lm.devices` or a tensor's `device`; do not construct one. A
    device compares equal to its full name, and that name is accepted wherever a device is. It is
    pickled as its name too.

    Programs need only `info`, `capabilities` and `synchronize`. The other members are the interface
    between the runtime and a back end.

    Attributes:
        info: Its back end, index, model, kind and memory size.
        capabilities: Its dtypes, limits and features, from which kernels are planned.

    Examples:
        >>> device = lm.get_device("numpy")
        >>> device == "numpy:0", device.info.kind
        (True, 'software')
    """

    #: Where its buffers come from. A back end sets it.
    pool: MemoryPool
    #: The file ending of its kernel sources.
    source_suffix = "txt"

    def __init__(self, info: DeviceInfo, capabilities: Capabilities) -> None:
        self.info = info
        self.capabilities = capabilities
        #: The indices out of range that its kernels have met.
        self.faults = FaultLog(self)
        #: The message that every use raises once the device is lost, and None until then.
        self.why_lost: str | None = None

    def __str__(self) -> str:
        return str(self.info)

    def __repr__(self) -> str:
        return f"<device {self.info}: {self.info.model}>"

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, str) and other == str(self))

    __hash__ = object.__hash__

    def __deepcopy__(self, memo: dict[int, Any]) -> Device:
        return self

    def software(self) -> dict[str, str]:
        """The versions of the driver and the compiler, as `lazyml doctor` shows them."""
        return {}

    def finish(self) -> None:
        """Wait for work at exit, since a driver that is unloaded while busy can crash."""
        if self.why_lost is None:
            with contextlib.suppress(DeviceError), lock:
                self.synchronize()

    def abandon(self, reason: str) -> None:
        """Mark the device as lost. Every later use raises `DeviceError` with `reason`.

        The driver is never called again, not even to free memory.
        """
        self.why_lost = reason
        for pool in self._pools():
            forget_pool(pool)

    def _pools(self) -> Iterable[MemoryPool]:
        """All the pools that hold this device's memory."""
        return self.pool, self._blocks

    @functools.cached_property
    def _blocks(self) -> MemoryPool:
        """The memory of `stage`, pooled since touching fresh pages takes as long as a copy."""
        zeros = functools.partial(np.zeros, dtype=np.uint8)
        return MemoryPool(zeros, lambda _: None, 64, slab_bytes=0, counted=False)

    def require(self, dtype: DType) -> None:
        """Raise `TypeError` unless the device can store tensors of `dtype`.

        Every device can store float64, even one that cannot compute with it.
        """
        held = dtype.word if isinstance(dtype, Format) else dtype.real
        if held not in self.capabilities.dtypes and held is not float64:
            raise TypeError(
                f"{self} ({self.info.model}) has no {dtype}. "
                "Use another dtype, or another device such as 'cpu'."
            )

    def require_room(self, nbytes: int) -> None:
        """Raise `OutOfMemoryError` if `nbytes` is more than one buffer can hold."""
        if nbytes > self.capabilities.max_buffer_bytes:
            raise OutOfMemoryError(
                f"a tensor of {nbytes:,} bytes does not fit on {self}: "
                f"the limit on one buffer is {self.capabilities.max_buffer_bytes:,} bytes"
            )

    def _refuse_if_lost(self) -> None:
        if self.why_lost:
            raise DeviceError(self.why_lost)

    def allocate(self, nbytes: int) -> Buffer:
        """Take an uninitialised buffer from the device's memory pool."""
        if self.why_lost:  # this is hot, so the call is only made to raise
            self._refuse_if_lost()
        if nbytes > self.capabilities.max_buffer_bytes:
            self.require_room(nbytes)
        return self.pool.allocate(nbytes)

    def upload(self, buffer: Buffer, data: Bytes, start: int = 0) -> None:
        """Copy bytes from the host. The caller may change `data` as soon as this returns.

        They go `start` bytes into the buffer, which is a multiple of 4.
        """
        self._refuse_if_lost()
        if start:
            buffer = copy.copy(buffer)
            buffer.offset += start
        self._upload(buffer, data)

    def download(self, buffer: Buffer, out: Bytes) -> None:
        """Wait for earlier work, and fill `out` from the start of `buffer`."""
        self._refuse_if_lost()
        self._download(buffer, out)

    def start_download(self, buffer: Buffer, out: Bytes) -> Callable[[], None]:
        """Begin to `download` a small buffer, and return a function that finishes it.

        That function raises the buffer's index faults. It need not wait for work that was started
        after this call, which must leave the buffer alone. A back end that cannot tell such work
        apart does its waiting here.
        """
        self.download(buffer, out)
        self.faults.check(buffer)
        return lambda: None

    def stage(self, parts: Sequence[Part], nbytes: int) -> Staged:
        """Begin to copy parts of buffers into one block of host memory.

        Work that is started after this call may overwrite the buffers, and waiting for the block
        need not wait for such work. A back end that cannot tell it apart does its waiting here.
        """
        block = self._blocks.allocate(nbytes)
        for buffer, offset, count in parts:
            self.download(buffer, block.handle[offset : offset + count])

        def data() -> Bytes:
            return block.handle[:nbytes]  # type: ignore[no-any-return]

        return Staged(data, lambda target: self.upload(target, data()))

    def mark(self) -> Any:
        """Mark the moment at which all the work that has been started will have finished.

        A back end that has no clock of its own waits for that moment.
        """
        self.synchronize()
        return time.perf_counter()

    def seconds_between(self, first: Any, second: Any) -> float:
        """Wait for two marks, and return the time from the earlier to the later."""
        return float(second - first)

    def prepare(self, plan: Plan, specialise: bool) -> Executable:
        """Compile and record a plan. With `specialise`, every kernel is built for its sizes."""
        self._refuse_if_lost()
        return self._prepare(plan, specialise)

    def synchronize(self) -> None:
        """Wait until all work that has been started on this device has finished.

        `lm.synchronize()` does this for every device, and also reports indices out of range.
        """
        self._refuse_if_lost()
        self._synchronize()

    def read_faults(self, count: int) -> Iterable[int]:
        """Wait for all work, and return which of the fault table's first `count` words are set."""
        self._refuse_if_lost()
        return self._read_faults(count)

    def may_have_faults(self) -> bool:
        """Whether `faults.check` may find one in the work that has finished. It does not wait."""
        return True

    def clear_faults(self) -> None:
        """Zero the fault table. No work may be running."""
        self._refuse_if_lost()
        self._clear_faults()

    @abc.abstractmethod
    def source(self, kernel: Kernel) -> str:
        """The source text that this device would compile for a kernel."""

    # A back end implements these. Each does the work of the public method of the same name, which
    # has checked that the device is not lost.

    @abc.abstractmethod
    def _upload(self, buffer: Buffer, data: Bytes) -> None: ...

    @abc.abstractmethod
    def _download(self, buffer: Buffer, out: Bytes) -> None: ...

    @abc.abstractmethod
    def _prepare(self, plan: Plan, specialise: bool) -> Executable: ...

    @abc.abstractmethod
    def _synchronize(self) -> None: ...

    @abc.abstractmethod
    def _read_faults(self, count: int) -> Iterable[int]: ...

    @abc.abstractmethod
    def _clear_faults(self) -> None: ...
