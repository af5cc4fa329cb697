"""A plan as a recorded command buffer.

The commands name no tensor: each dispatch reads its addresses and scalars from a block of mapped
memory. Running the plan again is a matter of rewriting the words that changed, and one submission.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from lazyml.errors import DeviceError, DeviceLimitError
from lazyml.ir.dtypes import Number
from lazyml.runtime.arguments import ArgumentBlock, ArgumentLayout
from lazyml.runtime.device import Executable
from lazyml.runtime.dispatch import Dispatch
from lazyml.runtime.memory import Buffer, MemoryPool
from lazyml.runtime.vulkan import api
from lazyml.runtime.vulkan.api import NULL, Handle, ffi, lib, new
from lazyml.runtime.vulkan.physical import PhysicalDevice
from lazyml.runtime.vulkan.pipelines import MAX_ARGUMENT_BYTES
from lazyml.runtime.vulkan.queue import COMPUTE, Queue, barrier
from lazyml.schedule.plan import Plan

#: How many runs of one plan the host may be ahead of the device.
_MAX_IN_FLIGHT = 8


@dataclass(frozen=True)
class Resources:
    """The parts of a device that command buffers are recorded and run with."""

    handle: Handle
    physical: PhysicalDevice
    queue: Queue
    pipeline_layout: Handle
    #: Mapped memory for argument blocks.
    arguments: MemoryPool
    fault_address: int


class CommandBuffers(Executable):
    """A plan as command buffers, with one copy of them for each run that is in flight."""

    def __init__(
        self,
        resources: Resources,
        plan: Plan,
        dispatches: Sequence[Dispatch],
        submissions: Sequence[range],
        brief_seconds: float | None,
    ) -> None:
        """`submissions` gives the steps of each command buffer."""
        self.resources, self.plan, self.dispatches = resources, plan, dispatches
        self.submissions, self.brief_seconds = submissions, brief_seconds
        self._instances: deque[_Instance] = deque()
        alignment = max(resources.physical.limits.minUniformBufferOffsetAlignment, 16)
        self.layout = ArgumentLayout(plan, dispatches, resources.fault_address, alignment)
        for step, span in zip(plan.steps, self.layout.spans, strict=True):
            if span.stop - span.start > MAX_ARGUMENT_BYTES:
                raise DeviceLimitError(
                    f"kernel {step.kernel.name} has over {MAX_ARGUMENT_BYTES} bytes of arguments"
                )

    def run(self, slots: Sequence[Buffer], scalars: Sequence[Number]) -> None:
        queue, instances = self.resources.queue, self._instances
        if not instances or not queue.has_finished(instances[0].ticket):
            if len(instances) < _MAX_IN_FLIGHT:
                instances.appendleft(_Instance(self))
            queue.wait(instances[0].ticket)
        instance = instances[0]
        instance.bind(slots, scalars)
        instance.submit()
        instances.rotate(-1)

    def run_timed(self, slots: Sequence[Buffer], scalars: Sequence[Number]) -> list[float]:
        resources, count = self.resources, len(self.dispatches) + 1
        if not resources.physical.timestamp_bits:
            raise DeviceError(
                f"{resources.physical.info} has no timestamps, so its kernels cannot be timed"
            )
        info = new("VkQueryPoolCreateInfo", queryType=lib.VK_QUERY_TYPE_TIMESTAMP, queryCount=count)
        queries = api.create(lib.vkCreateQueryPool, resources.handle, "VkQueryPool", info)
        instance = _Instance(self, queries)
        instance.bind(slots, scalars)
        instance.submit()
        resources.queue.wait(instance.ticket)
        ticks, flags = (
            ffi.new("uint64_t[]", count),
            lib.VK_QUERY_RESULT_64_BIT | lib.VK_QUERY_RESULT_WAIT_BIT,
        )
        result = lib.vkGetQueryPoolResults(
            resources.handle, queries, 0, count, 8 * count, ticks, 8, flags
        )
        lib.vkDestroyQueryPool(resources.handle, queries, NULL)
        api.check(result, "read timestamps")
        period, wrap = (
            resources.physical.limits.timestampPeriod * 1e-9,
            1 << resources.physical.timestamp_bits,
        )
        return [(ticks[at + 1] - ticks[at]) % wrap * period for at in range(count - 1)]


class _Instance:
    """One copy of a plan's command buffers, with an argument block of its own.

    The arguments may only change while it is not running.
    """

    def __init__(self, owner: CommandBuffers, queries: Handle | None = None) -> None:
        resources = owner.resources
        self._queue = resources.queue
        self._brief_seconds = owner.brief_seconds
        self.ticket = 0
        nbytes = owner.layout.nbytes
        self._block = block = resources.arguments.allocate(nbytes)
        memory = block.handle.allocation.mapped[block.offset : block.offset + nbytes]
        self._arguments = ArgumentBlock(owner.layout, memory)
        self.commands = [self._record(owner, steps, queries) for steps in owner.submissions]
        # Made now, since `__del__` may run when the interpreter has already emptied this module.
        self._release = functools.partial(_release, self._queue, self.commands, block)

    def _record(self, owner: CommandBuffers, steps: range, queries: Handle | None) -> Handle:
        commands, point = self._queue.begin(), lib.VK_PIPELINE_BIND_POINT_COMPUTE
        layout, sets, offset = (
            owner.resources.pipeline_layout,
            self._block.handle.sets,
            ffi.new("uint32_t*"),
        )
        barrier(commands, COMPUTE, COMPUTE)
        if queries is not None and not steps.start:
            lib.vkCmdResetQueryPool(commands, queries, 0, len(owner.dispatches) + 1)
            lib.vkCmdWriteTimestamp(commands, COMPUTE, queries, 0)
        for number in steps:
            step, dispatch = owner.plan.steps[number], owner.dispatches[number]
            if number > steps.start and (step.barrier or queries is not None):
                barrier(commands, COMPUTE, COMPUTE)
            offset[0] = self._block.offset + owner.layout.spans[number].start
            lib.vkCmdBindPipeline(commands, point, dispatch.binary.handle)
            lib.vkCmdBindDescriptorSets(commands, point, layout, 0, 1, sets, 1, offset)
            lib.vkCmdDispatch(commands, *dispatch.extents[0])
            if queries is not None:
                lib.vkCmdWriteTimestamp(commands, COMPUTE, queries, number + 1)
        self._queue.end(commands)
        return commands

    def bind(self, slots: Sequence[Buffer], scalars: Sequence[Number]) -> None:
        self._arguments.set_buffers([slot.handle.address + slot.offset for slot in slots])
        self._arguments.set_scalars(scalars)

    def submit(self) -> None:
        for commands in self.commands:
            self.ticket = self._queue.submitted + 1  # first, in case this is interrupted
            if self._brief_seconds is None:
                self._queue.submit(commands)
            else:
                self._queue.submit_brief(commands, self._brief_seconds)

    def __del__(self) -> None:
        if hasattr(self, "_release"):
            self._queue.dispose(self._release)


def _release(queue: Queue, commands: list[Handle], block: Buffer) -> None:
    """Free an instance's command buffers.

    `block` is a parameter only to stay alive until now. It then returns to its pool.
    """
    for part in commands:
        queue.free(part)
