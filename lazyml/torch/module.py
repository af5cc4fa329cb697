"""`torch.lazyml`: what `torch.cuda` is for CUDA.

There is one device, with one queue of work. A function that takes a device accepts only that one.
"""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass
from typing import Any

import torch

from lazyml.runtime.lock import lock
from lazyml.runtime.memory import pools
from lazyml.runtime.numpy.memory import host_memory
from lazyml.runtime.registry import get_device
from lazyml.tensor import control
from lazyml.torch.generators import default_generator
from lazyml.torch.pending import work
from lazyml.torch.private import NAME
from lazyml.torch.storages import require_our_device

DeviceLike = torch.device | str | int | None

# The device


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def init() -> None:
    """Open the GPU now. The first tensor does so otherwise."""
    get_device()


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def set_device(device: DeviceLike) -> None:
    require_our_device(device)


class device(contextlib.nullcontext[None]):  # noqa: N801
    """Makes a device the current one for a block. Ours always is."""

    def __init__(self, device: DeviceLike) -> None:
        super().__init__()
        require_our_device(device)


@dataclass(frozen=True)
class DeviceProperties:
    name: str
    total_memory: int
    multi_processor_count: int


def get_device_properties(device: DeviceLike = None) -> DeviceProperties:
    """The memory is the host's if the back end has none of its own, or does not tell."""
    require_our_device(device)
    ours = get_device()
    memory = ours.info.memory_bytes or host_memory()
    return DeviceProperties(ours.info.model, memory, ours.capabilities.compute_units)


def get_device_name(device: DeviceLike = None) -> str:
    return get_device_properties(device).name


def is_bf16_supported(including_emulation: bool = True) -> bool:
    """Every device has bfloat16. It is not emulated if matrix units work on it."""
    units = () if including_emulation else get_device().capabilities.matrix_units
    return including_emulation or any(unit.dtype.name == "bfloat16" for unit in units)


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


# Memory. The figures cover all of lazyml, and pending work is started so that it counts.

_most_reserved = 0


def memory_stats(device: DeviceLike = None) -> dict[str, int]:
    global _most_reserved
    require_our_device(device)
    work.run_unasked()
    stats = control.stats()
    _most_reserved = max(_most_reserved, stats.bytes_reserved, stats.peak_bytes)
    return {
        "allocated_bytes.all.current": stats.bytes_in_use,
        "allocated_bytes.all.peak": stats.peak_bytes,
        "reserved_bytes.all.current": stats.bytes_reserved,
        "reserved_bytes.all.peak": _most_reserved,
    }


def memory_allocated(device: DeviceLike = None) -> int:
    return memory_stats(device)["allocated_bytes.all.current"]


def max_memory_allocated(device: DeviceLike = None) -> int:
    return memory_stats(device)["allocated_bytes.all.peak"]


def memory_reserved(device: DeviceLike = None) -> int:
    return memory_stats(device)["reserved_bytes.all.current"]


def max_memory_reserved(device: DeviceLike = None) -> int:
    """The most that any of these functions has seen."""
    return memory_stats(device)["reserved_bytes.all.peak"]


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    global _most_reserved
    _most_reserved = memory_reserved(device)
    control.reset_peak_bytes()


def mem_get_info(device: DeviceLike = None) -> tuple[int, int]:
    """The free bytes and all bytes. What other programs hold counts as free."""
    total = get_device_properties(device).total_memory
    return max(total - memory_reserved(), 0), total


def empty_cache() -> None:
    """Give unused memory back to the driver. Plans are kept, since scripts do this in loops."""
    memory_stats()
    with lock:
        for pool in pools():
            pool.trim()


# Random numbers

default_generators = (default_generator,)


def manual_seed(seed: int) -> None:
    default_generator.manual_seed(int(seed))


def seed() -> None:
    default_generator.seed()


manual_seed_all, seed_all = manual_seed, seed


def initial_seed() -> int:
    return default_generator.initial_seed()


def get_rng_state(device: DeviceLike = None) -> torch.Tensor:
    require_our_device(device)
    return default_generator.get_state()


def set_rng_state(new_state: torch.Tensor, device: DeviceLike = None) -> None:
    require_our_device(device)
    default_generator.set_state(new_state.cpu())


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state()]


def set_rng_state_all(new_states: list[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


# Waiting. Work runs in the order in which it was given, so streams need not wait for each other.


def synchronize(device: DeviceLike = None) -> None:
    """Start all pending work, and wait for it."""
    require_our_device(device)
    work.run()
    control.synchronize()


class Event:
    """A point in the work. One that is timed waits for the device when it is recorded."""

    def __init__(self, enable_timing: bool = False, blocking: bool = False) -> None:
        self._is_timed = enable_timing
        self._seconds: float | None = None

    def record(self, stream: torch.Stream | None = None) -> None:
        if self._is_timed:
            synchronize()
            self._seconds = time.perf_counter()

    def wait(self, stream: torch.Stream | None = None) -> None:
        """Later work comes after it in any case."""

    def synchronize(self) -> None:
        synchronize()

    def query(self) -> bool:
        synchronize()
        return True

    def elapsed_time(self, end_event: Event) -> float:
        """In milliseconds."""
        if self._seconds is None or end_event._seconds is None:
            raise RuntimeError("both events must be made with enable_timing=True, and recorded")
        return (end_event._seconds - self._seconds) * 1000


class Stream(torch.Stream):
    """Another name for the one queue."""

    def __new__(cls, device: DeviceLike = None, priority: int = 0) -> Stream:
        require_our_device(device)
        return super().__new__(cls, NAME)

    def synchronize(self) -> None:
        synchronize()

    def query(self) -> bool:
        synchronize()
        return True

    def record_event(self, event: Any = None) -> Any:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Any) -> None:
        event.wait(self)


current_stream = default_stream = Stream


def set_stream(stream: torch.Stream) -> None:
    require_our_device(stream.device)


def stream(stream: torch.Stream | None) -> contextlib.AbstractContextManager[None]:
    return device(None if stream is None else stream.device)


def is_current_stream_capturing() -> bool:
    return False
