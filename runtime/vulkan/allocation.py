"""Device memory: each allocation is one VkBuffer over one VkDeviceMemory."""

from __future__ import annotations

import contextlib
from collections import Counter

import numpy as np

from lazyml.errors import OutOfMemoryError
from lazyml.ir.sizes import round_up
from lazyml.runtime.device import Bytes
from lazyml.runtime.interrupts import Uninterrupted
from lazyml.runtime.vulkan import api
from lazyml.runtime.vulkan.api import NULL, Handle, ffi, lib, new
from lazyml.runtime.vulkan.memory_types import MemoryType, Purpose, candidates, memory_types
from lazyml.runtime.vulkan.physical import PhysicalDevice

_USAGE = (
    lib.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
    | lib.VK_BUFFER_USAGE_TRANSFER_DST_BIT
    | lib.VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT
    | lib.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    | lib.VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT
)


class Heaps:
    """Takes memory from the driver, and counts how much of each heap is taken."""

    def __init__(self, device: Handle, physical: PhysicalDevice) -> None:
        self.device = device
        #: Memory that is not coherent is flushed and invalidated in multiples of this.
        self.atom_bytes: int = physical.limits.nonCoherentAtomSize
        self._info = physical.info
        self._types = memory_types(physical.memory)
        self._taken = Counter[int]()

    def take(self, needs: Handle, purpose: Purpose) -> tuple[Handle, MemoryType]:
        """A VkDeviceMemory that meets a buffer's requirements, of the best type that has room."""
        allowed = [x for x in self._types if needs.memoryTypeBits >> x.number & 1]
        choices = candidates(allowed, purpose)
        if purpose == "unified" and self._info.kind == "integrated":
            # A driver may grant more than a heap holds, and then lose the device when it is used.
            choices = [x for x in choices if self._taken[x.heap] + needs.size <= x.heap_bytes]
        addressable = new(
            "VkMemoryAllocateFlagsInfo", flags=lib.VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT
        )
        for choice in choices:
            info = new(
                "VkMemoryAllocateInfo",
                pNext=addressable,
                allocationSize=needs.size,
                memoryTypeIndex=choice.number,
            )
            with contextlib.suppress(OutOfMemoryError):
                memory = api.create(lib.vkAllocateMemory, self.device, "VkDeviceMemory", info)
                self._taken[choice.heap] += needs.size
                return memory, choice
        raise OutOfMemoryError(
            f"{self._info} ({self._info.model}, {self._info.memory_bytes:,} bytes) "
            f"cannot allocate {needs.size:,} more bytes"
        )

    def give_back(self, memory: Handle, memory_type: MemoryType, nbytes: int) -> None:
        self._taken[memory_type.heap] -= nbytes
        lib.vkFreeMemory(self.device, memory, NULL)


class Allocation:
    """A VkBuffer with memory of its own, of the type that suits its purpose."""

    def __init__(self, heaps: Heaps, nbytes: int, purpose: Purpose) -> None:
        self._heaps, device = heaps, heaps.device
        info = new("VkBufferCreateInfo", size=nbytes, usage=_USAGE)
        self.buffer = api.create(lib.vkCreateBuffer, device, "VkBuffer", info)
        needs = new("VkMemoryRequirements")
        lib.vkGetBufferMemoryRequirements(device, self.buffer, needs)
        try:
            self._memory, self.type = heaps.take(needs, purpose)
        except OutOfMemoryError:
            lib.vkDestroyBuffer(device, self.buffer, NULL)
            raise
        self._memory_bytes: int = needs.size
        self._is_coherent = self.type.is_coherent
        #: Its bytes as the host sees them. It is empty for memory that is not mapped.
        self.mapped = memoryview(b"")
        #: The ticket of the last copy into it.
        self.ticket = 0
        try:
            api.check(lib.vkBindBufferMemory(device, self.buffer, self._memory, 0), "bind memory")
            address = new("VkBufferDeviceAddressInfo", buffer=self.buffer)
            self.address: int = lib.vkGetBufferDeviceAddress(device, address)
            if purpose != "device" and (self._is_coherent or purpose == "download"):
                self._map(nbytes if self._is_coherent else needs.size)
        except BaseException:
            self.free()
            raise
        #: Whether downloads read the mapping. An uncached one is slow, save for a few bytes.
        self.is_readable = bool(self.mapped) and (self.type.is_cached or purpose != "unified")

    def _map(self, nbytes: int) -> None:
        device, pointer = self._heaps.device, ffi.new("void**")
        api.check(lib.vkMapMemory(device, self._memory, 0, nbytes, 0, pointer), "map memory")
        self.mapped = memoryview(ffi.buffer(pointer[0], nbytes))

    def read(self, offset: int, count: int) -> Bytes:
        """A view of mapped bytes. The work that wrote them has finished, with a host barrier."""
        if not self._is_coherent:
            atoms = self._atoms(offset, count)
            result = lib.vkInvalidateMappedMemoryRanges(self._heaps.device, 1, atoms)
            api.check(result, "read memory")
        return np.frombuffer(self.mapped, np.uint8, count, offset)

    def write(self, offset: int, data: Bytes) -> None:
        """Write mapped bytes, which later submissions will see. No work may be using the memory."""
        # The read also refreshes the neighbours in the first and last atom, which a flush writes.
        target = self.read(offset, data.size)
        if self._is_coherent:
            target[:] = data
            return
        with Uninterrupted():  # or the cache could write them back over a later kernel's results
            target[:] = data
            self.flush(offset, data.size)

    def flush(self, offset: int, count: int) -> None:
        """Let later submissions see what the host has written to a view from `read`."""
        if not self._is_coherent:
            atoms = self._atoms(offset, count)
            api.check(lib.vkFlushMappedMemoryRanges(self._heaps.device, 1, atoms), "write memory")

    def _atoms(self, offset: int, count: int) -> Handle:
        """The smallest range that covers some bytes, and that can be flushed or invalidated."""
        atom = self._heaps.atom_bytes
        start, end = offset // atom * atom, min(round_up(offset + count, atom), self._memory_bytes)
        return new("VkMappedMemoryRange", memory=self._memory, offset=start, size=end - start)

    def free(self) -> None:
        """Destroy the buffer and free its memory. No submitted work may still use it."""
        lib.vkDestroyBuffer(self._heaps.device, self.buffer, NULL)
        self._heaps.give_back(self._memory, self.type, self._memory_bytes)
