"""The device's queue. Submissions run in order, and each signals one timeline semaphore.

The value that a submission signals is its *ticket*.

The host may read results only after a barrier, which idles the device for 2 us. So that barrier is
normally sent only when the host wants to read. If the host read the previous work's results, it
will probably read these too, and the barrier is sent with the work.

A submission can cost the host more than all the rest of a replay. So brief work is held back, and
goes out with later work or when anything waits for it. An idle device is kept waiting only while
all that is held is still brief.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable

from lazyml.errors import DeviceError, OutOfMemoryError
from lazyml.runtime.counters import totals
from lazyml.runtime.interrupts import Uninterrupted
from lazyml.runtime.vulkan import api
from lazyml.runtime.vulkan.api import NULL, Handle, ffi, lib, new
from lazyml.runtime.watchdog import BRIEF_SECONDS

COMPUTE = lib.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT
TRANSFER = lib.VK_PIPELINE_STAGE_TRANSFER_BIT
HOST = lib.VK_PIPELINE_STAGE_HOST_BIT
_ANY_ACCESS = new(
    "VkMemoryBarrier",
    srcAccessMask=lib.VK_ACCESS_MEMORY_WRITE_BIT,
    dstAccessMask=lib.VK_ACCESS_MEMORY_READ_BIT | lib.VK_ACCESS_MEMORY_WRITE_BIT,
)
_SHADER_ACCESS = new(
    "VkMemoryBarrier",
    srcAccessMask=lib.VK_ACCESS_SHADER_WRITE_BIT,
    dstAccessMask=lib.VK_ACCESS_SHADER_READ_BIT | lib.VK_ACCESS_SHADER_WRITE_BIT,
)
#: A wait returns to Python this often, so that Ctrl-C is seen.
_WAIT_NANOSECONDS = 100_000_000
#: A wait polls this long before it sleeps, since waking up takes longer than many kernels.
_SPIN_SECONDS = 0.01
_MAX_HELD = 3


def barrier(commands: Handle, before: int, after: int) -> None:
    access = _SHADER_ACCESS if before == after == COMPUTE else _ANY_ACCESS
    lib.vkCmdPipelineBarrier(commands, before, after, 0, 1, access, 0, NULL, 0, NULL)


class Queue:
    """Submits command buffers, waits for them, and destroys objects that they no longer use."""

    def __init__(self, device: Handle, family: int, spin: bool) -> None:
        self._spin_seconds = _SPIN_SECONDS if spin else 0.0
        self._device = device
        queue = ffi.new("VkQueue*")
        lib.vkGetDeviceQueue(device, family, 0, queue)
        self._queue = queue[0]
        pool = new("VkCommandPoolCreateInfo", queueFamilyIndex=family)
        self._pool = api.create(lib.vkCreateCommandPool, device, "VkCommandPool", pool)
        timeline = new("VkSemaphoreTypeCreateInfo", semaphoreType=lib.VK_SEMAPHORE_TYPE_TIMELINE)
        info = new("VkSemaphoreCreateInfo", pNext=timeline)
        self._semaphore = ffi.new(
            "VkSemaphore[]", [api.create(lib.vkCreateSemaphore, device, "VkSemaphore", info)]
        )

        #: The ticket of the last submission, and the last that is known to have finished.
        self.submitted = self._finished = 0
        #: Brief work that has the ticket of the next submission, and its estimated time.
        self._held: list[Handle] = []
        self._held_seconds = 0.0
        self._failure: DeviceError | None = None
        self._waiting: Handle | None = None
        self._disposals: deque[tuple[int, Callable[[], None]]] = deque()

        self._value, self._batch = ffi.new("uint64_t*"), ffi.new("VkCommandBuffer[]", _MAX_HELD + 3)
        self._signal = new(
            "VkTimelineSemaphoreSubmitInfo",
            signalSemaphoreValueCount=1,
            pSignalSemaphoreValues=self._value,
        )
        self._submission = new(
            "VkSubmitInfo",
            pNext=self._signal,
            pCommandBuffers=self._batch,
            signalSemaphoreCount=1,
            pSignalSemaphores=self._semaphore,
        )
        self._wait = new(
            "VkSemaphoreWaitInfo",
            semaphoreCount=1,
            pSemaphores=self._semaphore,
            pValues=self._value,
        )
        self._to_host = self.begin(lib.VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT)
        barrier(self._to_host, COMPUTE, HOST)
        self.end(self._to_host)
        #: Whether the host has wanted memory since the last work was sent, and whether it may read.
        self._drained = self._readable = True

    def begin(self, usage: int = 0) -> Handle:
        """A new command buffer, ready for commands."""
        self._dispose_finished()
        commands = ffi.new("VkCommandBuffer*")
        info = new("VkCommandBufferAllocateInfo", commandPool=self._pool, commandBufferCount=1)
        api.check(lib.vkAllocateCommandBuffers(self._device, info, commands), "record commands")
        self._check(
            lib.vkBeginCommandBuffer(commands[0], new("VkCommandBufferBeginInfo", flags=usage)),
            "record commands",
        )
        return commands[0]

    def end(self, commands: Handle) -> None:
        self._check(lib.vkEndCommandBuffer(commands), "record commands")

    def free(self, commands: Handle) -> None:
        lib.vkFreeCommandBuffers(self._device, self._pool, 1, ffi.new("VkCommandBuffer*", commands))

    def transfers(self) -> Handle:
        """A command buffer for copies, which goes out with the next submission, ahead of it."""
        if self._waiting is None:
            commands = self.begin()
            barrier(commands, COMPUTE | TRANSFER, TRANSFER)
            self._waiting = commands
        return self._waiting

    def submit_brief(self, commands: Handle, seconds: float) -> None:
        """Like `submit`, for work that is so brief that little is lost if it starts late."""
        is_awaited = self._drained or self._waiting is not None or self._failure
        self._held_seconds += seconds
        if (
            is_awaited
            or len(self._held) == _MAX_HELD
            or (self._held_seconds > BRIEF_SECONDS and self.has_finished(self.submitted))
        ):
            self.submit(commands)
            return
        self._readable = False
        totals.submits += 1
        self._held.append(commands)

    def submit(self, commands: Handle | None = None) -> int:
        """Submit the waiting copies and `commands`, and return the ticket that covers all work."""
        if self._failure:
            raise self._failure
        batch = [] if commands is None else [commands]
        if self._drained and (batch or not self._readable):
            batch.append(self._to_host)
        readable = self._drained or (self._readable and commands is None)
        self._readable = self._readable and commands is None
        if (copies := self._waiting) is not None:
            with Uninterrupted():  # or uploads could be dropped
                self._waiting = None
                barrier(copies, TRANSFER, COMPUTE | HOST)
                self.end(copies)
                self._send([copies, *batch])
                self.dispose(lambda: self.free(copies))
        elif batch or self._held:
            self._send(batch)
        self._readable, self._drained = readable, self._drained and commands is None
        return self.submitted

    def _send(self, batch: list[Handle]) -> None:
        everything = self._held + batch
        self._batch[0 : len(everything)] = everything
        self._submission.commandBufferCount = len(everything)
        totals.submits += bool(batch)
        # Python sees Ctrl-C after a call, so the ticket is counted just before it.
        self._value[0] = self.submitted = self.submitted + 1
        self._held, self._held_seconds = [], 0.0
        if result := lib.vkQueueSubmit(self._queue, 1, self._submission, NULL):
            self._check(result, "submit work")

    def has_finished(self, ticket: int) -> bool:
        if ticket > self._finished:
            self._check(
                lib.vkGetSemaphoreCounterValue(self._device, self._semaphore[0], self._value),
                "poll",
            )
            self._finished = self._value[0]
        return ticket <= self._finished

    def wait(self, ticket: int) -> None:
        if ticket > self.submitted:
            ticket = min(ticket, self.submit())
        until = time.perf_counter() + self._spin_seconds
        while not self._failure and not self.has_finished(ticket) and time.perf_counter() < until:
            pass
        while ticket > self._finished:
            if self._failure:
                raise self._failure
            self._value[0] = ticket
            result = lib.vkWaitSemaphores(self._device, self._wait, _WAIT_NANOSECONDS)
            if result == lib.VK_SUCCESS:
                self._finished = ticket
            self._check(result, "wait for work")

    def drain(self) -> None:
        """Wait for all work, and make what it wrote to mapped memory readable."""
        self.wait(self.publish())

    def publish(self) -> int:
        """The ticket after which the host may read what all work so far wrote to mapped memory."""
        self._drained = True
        return self.submit()

    def is_idle(self) -> bool:
        """Whether the host may write to memory that submitted work has used. It does not wait.

        That work must have finished, and a barrier must have passed its writes on to the host, or
        they could land after the host's. As after a read, the next work is sent with that barrier.
        """
        self._drained = True
        return self._readable and self.has_finished(self.submitted)

    def dispose(self, action: Callable[[], None]) -> None:
        """Call `action` once the work submitted so far has finished. Safe in a finaliser."""
        self._disposals.append((self.submitted + bool(self._held), action))

    def _dispose_finished(self) -> None:
        while self._disposals and self.has_finished(self._disposals[0][0]):
            self._disposals.popleft()[1]()

    def _check(self, result: int, action: str) -> None:
        try:
            api.check(result, action)
        except (DeviceError, OutOfMemoryError) as error:  # either way, work has been dropped
            self._failure = DeviceError(f"{error}. Its tensors are gone; start the program again.")
            raise self._failure from None
