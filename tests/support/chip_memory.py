"""Other chips' memory types, acted out on top of the Vulkan device that is here.

A software driver has one coherent type, and finishes its work before a race can show. Here, memory
that is not coherent is mapped through a copy, and the queue can be held up.
"""

import copy
import dataclasses
import re
from collections import Counter

from lazyml.runtime.vulkan.api import NULL, ffi, lib, new
from lazyml.runtime.vulkan.memory_types import candidates, memory_types, tensor_bytes
from tests.support.devices import open_vulkan
from tests.support.memory_tables import COHERENT, LOCAL, VISIBLE

#: The largest that the specification allows. The chips have 64.
ATOM = 256
OUT_OF_DEVICE_MEMORY = -2


def _properties(table):
    local = {heap for flags, heap in table.types if flags & LOCAL}
    return new(
        "VkPhysicalDeviceMemoryProperties",
        memoryTypeCount=len(table.types),
        memoryTypes=table.types,
        memoryHeapCount=len(table.mebibytes),
        memoryHeaps=[(size << 20, at in local) for at, size in enumerate(table.mebibytes)],
    )


@dataclasses.dataclass
class _Memory:
    flags: int
    nbytes: int
    #: If it is not coherent: its bytes, what the host sees, and that as it was last clean.
    real: memoryview | None = None
    cache: bytearray | None = None
    clean: bytearray | None = None


class Chip:
    """Stands in for the Vulkan library, and opens `device` with a table's memory."""

    def __init__(self, table, physical, patch):
        self.table, self.calls = table, Counter()
        #: The heaps from which nothing more is granted.
        self.full = set()
        self._memories, self._held = {}, None
        self._real_type = candidates(memory_types(physical.memory), "upload")[0].number
        physical = copy.copy(physical)
        physical.memory = _properties(table)
        memory_bytes = tensor_bytes(physical.memory, table.kind)
        physical.info = dataclasses.replace(
            physical.info, kind=table.kind, memory_bytes=memory_bytes
        )
        for module in ("allocation", "queue", "staging"):
            patch.setattr(f"lazyml.runtime.vulkan.{module}.lib", self)
        properties = ffi.new("VkPhysicalDeviceProperties*", physical.properties[0])
        physical.properties, physical.limits = properties, properties.limits
        physical.limits.nonCoherentAtomSize = ATOM
        self.device = open_vulkan(physical)

    def __getattr__(self, name):
        """A method such as `_map_memory` takes the place of `vkMapMemory`."""
        if not name.startswith("vk"):
            return getattr(lib, name)
        self.calls[name] += 1
        own = re.sub("[A-Z]", r"_\g<0>", name.removeprefix("vk")).lower()
        return getattr(self, own) if hasattr(Chip, own) else getattr(lib, name)

    def hold(self):
        """Let no further submission start until the host waits for one."""
        self._held = []

    def _queue_submit(self, queue, count, info, fence):
        if self._held is None:
            return lib.vkQueueSubmit(queue, count, info, fence)
        value = self.device.queue.submitted
        self._held.append((queue, list(info.pCommandBuffers[0 : info.commandBufferCount]), value))
        return 0

    def _wait_semaphores(self, device, info, nanoseconds):
        held, self._held = self._held or [], None
        for queue, commands, value in held:
            buffers, values = ffi.new("VkCommandBuffer[]", commands), ffi.new("uint64_t*", value)
            signal = new("VkTimelineSemaphoreSubmitInfo", signalSemaphoreValueCount=1)
            signal.pSignalSemaphoreValues = values
            submission = new("VkSubmitInfo", pNext=signal, commandBufferCount=len(commands))
            submission.pCommandBuffers = buffers
            submission.signalSemaphoreCount, submission.pSignalSemaphores = 1, info.pSemaphores
            assert not lib.vkQueueSubmit(queue, 1, submission, NULL)
        return lib.vkWaitSemaphores(device, info, nanoseconds)

    def _get_buffer_memory_requirements(self, device, buffer, needs):
        lib.vkGetBufferMemoryRequirements(device, buffer, needs)
        needs.memoryTypeBits = self.table.allowed & (1 << len(self.table.types)) - 1

    def _allocate_memory(self, device, info, allocator, handle):
        flags, heap = self.table.types[info.memoryTypeIndex]
        assert info.allocationSize <= self.table.mebibytes[heap] << 20
        if heap in self.full:
            return OUT_OF_DEVICE_MEMORY
        info.memoryTypeIndex = self._real_type
        result = lib.vkAllocateMemory(device, info, allocator, handle)
        self._memories[handle[0]] = _Memory(flags, info.allocationSize)
        return result

    def _map_memory(self, device, handle, offset, nbytes, flags, pointer):
        memory = self._memories[handle]
        assert memory.flags & VISIBLE
        result = lib.vkMapMemory(device, handle, offset, nbytes, flags, pointer)
        if not memory.flags & COHERENT:
            memory.real = memoryview(ffi.buffer(pointer[0], nbytes))
            memory.real[:] = b"\xa5" * nbytes
            memory.cache, memory.clean = bytearray(nbytes), bytearray(nbytes)
            pointer[0] = ffi.from_buffer(memory.cache)
        return result

    def _span(self, atoms):
        memory, end = self._memories[atoms.memory], atoms.offset + atoms.size
        assert atoms.offset % ATOM == 0 and (end % ATOM == 0 or end == memory.nbytes)
        assert end <= len(memory.real)
        return memory, slice(atoms.offset, end)

    def _flush_mapped_memory_ranges(self, device, count, atoms):
        memory, span = self._span(atoms)
        memory.real[span] = memory.clean[span] = memory.cache[span]
        return lib.vkFlushMappedMemoryRanges(device, count, atoms)

    def _invalidate_mapped_memory_ranges(self, device, count, atoms):
        memory, span = self._span(atoms)
        assert memory.cache == memory.clean, "a write was never flushed"
        memory.cache[span] = memory.clean[span] = memory.real[span]
        return lib.vkInvalidateMappedMemoryRanges(device, count, atoms)
