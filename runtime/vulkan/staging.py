"""Copies between the host and device-local memory, through mapped buffers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from lazyml.ir.sizes import round_up
from lazyml.runtime.device import Bytes, Part, Staged
from lazyml.runtime.memory import Buffer
from lazyml.runtime.vulkan.allocation import Allocation
from lazyml.runtime.vulkan.api import lib, new
from lazyml.runtime.vulkan.memory_types import Purpose
from lazyml.runtime.vulkan.queue import TRANSFER, Queue, barrier

#: The host fills one half of the upload buffer while the device empties the other.
_HALF_BYTES = 8 << 20


class Staging:
    """The mapped buffers that uploads and downloads pass through."""

    def __init__(self, queue: Queue, allocate: Callable[[int, Purpose], Allocation]) -> None:
        self._queue = queue
        self._allocate = allocate
        self._half = self._filled = 0
        self._tickets = [0, 0]
        #: The targets of the copies that wait to be submitted, with that submission's ticket.
        self._targets: tuple[int, set[int]] = (0, set())

    @functools.cached_property
    def _upload(self) -> Allocation:
        return self._allocate(2 * _HALF_BYTES, "upload")

    @functools.cached_property
    def _download(self) -> Allocation:
        return self._allocate(2 * _HALF_BYTES, "download")

    def upload(self, buffer: Buffer, data: Bytes) -> None:
        queue, staging = self._queue, self._upload
        for done in range(0, data.size, _HALF_BYTES):
            piece = data[done : done + _HALF_BYTES]
            if self._filled + piece.size > _HALF_BYTES:
                queue.submit()
                queue.wait(self._tickets[1 - self._half])
                self._half, self._filled = 1 - self._half, 0
            start = self._half * _HALF_BYTES + self._filled
            staging.mapped[start : start + piece.size] = piece.data
            self._filled += round_up(piece.size, 16)

            commands, ticket = queue.transfers(), queue.submitted + 1
            if self._targets[0] != ticket:
                self._targets = (ticket, set())
            buffer.handle.ticket = ticket
            target = buffer.handle.address + buffer.offset + done
            if target in self._targets[1]:  # a block that was dropped and handed out again
                barrier(commands, TRANSFER, TRANSFER)
            self._targets[1].add(target)
            region = new(
                "VkBufferCopy", srcOffset=start, dstOffset=buffer.offset + done, size=piece.size
            )
            lib.vkCmdCopyBuffer(commands, staging.buffer, buffer.handle.buffer, 1, region)
            self._tickets[self._half] = ticket

    def copy(self, source: Buffer, target: Buffer, nbytes: int) -> None:
        """Copy bytes from one buffer to another with the next submission."""
        commands = self._queue.transfers()
        barrier(commands, TRANSFER, TRANSFER)
        region = new("VkBufferCopy", srcOffset=source.offset, dstOffset=target.offset, size=nbytes)
        lib.vkCmdCopyBuffer(commands, source.handle.buffer, target.handle.buffer, 1, region)

    def download(self, buffer: Buffer, out: Bytes) -> None:
        queue, staging = self._queue, self._download
        for done in range(0, out.size, 2 * _HALF_BYTES):
            piece = out[done : done + 2 * _HALF_BYTES]
            commands = queue.transfers()
            barrier(commands, TRANSFER, TRANSFER)
            region = new("VkBufferCopy", srcOffset=buffer.offset + done, size=piece.size)
            lib.vkCmdCopyBuffer(commands, buffer.handle.buffer, staging.buffer, 1, region)
            queue.drain()
            piece[:] = staging.read(0, piece.size)

    def stage(self, parts: Sequence[Part], block: Buffer) -> Staged:
        """Submit copies into a mapped block, which the host then works on in place."""
        queue, memory = self._queue, block.handle
        commands = queue.transfers()
        barrier(commands, TRANSFER, TRANSFER)
        for buffer, offset, nbytes in parts:
            region = new(
                "VkBufferCopy",
                srcOffset=buffer.offset,
                dstOffset=block.offset + offset,
                size=nbytes,
            )
            lib.vkCmdCopyBuffer(commands, buffer.handle.buffer, memory.buffer, 1, region)
        ticket = queue.submit()

        def wait() -> Bytes:
            queue.wait(ticket)
            return memory.read(block.offset, block.nbytes)  # type: ignore[no-any-return]

        def send_back(target: Buffer) -> None:
            memory.flush(block.offset, block.nbytes)
            self.copy(block, target, block.nbytes)
            queue.submit()

        return Staged(wait, send_back)
