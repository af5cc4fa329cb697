"""Readings of the device's clock between submissions, which the host collects later."""

from __future__ import annotations

import functools
from typing import NamedTuple

from lazyml.errors import DeviceError
from lazyml.runtime.vulkan import api
from lazyml.runtime.vulkan.api import NULL, Handle, ffi, lib, new
from lazyml.runtime.vulkan.physical import PhysicalDevice
from lazyml.runtime.vulkan.queue import Queue

_POOL_SIZE = 512


class _Pool:
    """A VkQueryPool, which lives as long as one of its timestamps."""

    def __init__(self, device: Handle, queue: Queue) -> None:
        kind = lib.VK_QUERY_TYPE_TIMESTAMP
        info = new("VkQueryPoolCreateInfo", queryType=kind, queryCount=_POOL_SIZE)
        self.handle = api.create(lib.vkCreateQueryPool, device, "VkQueryPool", info)
        self.used, self._queue = 0, queue
        self._destroy = functools.partial(lib.vkDestroyQueryPool, device, self.handle, NULL)

    def __del__(self) -> None:
        if hasattr(self, "_destroy"):
            self._queue.dispose(self._destroy)


class Timestamp(NamedTuple):
    """A query, and the ticket of the submission that writes it."""

    pool: _Pool
    number: int
    ticket: int


class Timestamps:
    """Writes and reads the timestamps of one queue."""

    def __init__(self, device: Handle, physical: PhysicalDevice, queue: Queue) -> None:
        self._device, self._physical, self._queue = device, physical, queue
        self._pool: _Pool | None = None

    def write(self) -> Timestamp:
        """Have the clock read once all earlier work has finished."""
        if not self._physical.timestamp_bits:
            raise DeviceError(f"{self._physical.info} has no timestamps, so it has no timeline")
        if self._pool is None or self._pool.used == _POOL_SIZE:
            self._pool = _Pool(self._device, self._queue)
        queue, pool, number = self._queue, self._pool, self._pool.used
        pool.used += 1
        commands, stage = queue.begin(), lib.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT
        lib.vkCmdResetQueryPool(commands, pool.handle, number, 1)
        lib.vkCmdWriteTimestamp(commands, stage, pool.handle, number)
        queue.end(commands)
        ticket = queue.submit(commands)
        queue.dispose(functools.partial(queue.free, commands))
        return Timestamp(pool, number, ticket)

    def seconds_between(self, first: Timestamp, second: Timestamp) -> float:
        ticks = (self._read(second) - self._read(first)) % (1 << self._physical.timestamp_bits)
        return float(ticks * self._physical.limits.timestampPeriod * 1e-9)

    def _read(self, timestamp: Timestamp) -> int:
        pool, number, ticket = timestamp
        self._queue.wait(ticket)
        ticks, flags = ffi.new("uint64_t*"), lib.VK_QUERY_RESULT_64_BIT
        flags |= lib.VK_QUERY_RESULT_WAIT_BIT
        result = lib.vkGetQueryPoolResults(self._device, pool.handle, number, 1, 8, ticks, 8, flags)
        api.check(result, "read a timestamp")
        return int(ticks[0])
