"""A Vulkan device behind lazyml's device interface."""

from __future__ import annotations

import atexit
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from lazyml.codegen.kernel_ir.program import Program
from lazyml.runtime import watchdog
from lazyml.runtime.compiled import CompiledDevice
from lazyml.runtime.device import Bytes, Executable, Part, Staged
from lazyml.runtime.dispatch import Dispatch
from lazyml.runtime.faults import TABLE_WORDS
from lazyml.runtime.memory import Buffer, MemoryPool
from lazyml.runtime.vulkan import api, dialect
from lazyml.runtime.vulkan.allocation import Allocation, Heaps
from lazyml.runtime.vulkan.api import Handle, ffi, lib, new
from lazyml.runtime.vulkan.command_buffers import CommandBuffers, Resources
from lazyml.runtime.vulkan.memory_types import Purpose, shares_memory
from lazyml.runtime.vulkan.physical import BFLOAT16, MATRIX, MATRIX_2, PhysicalDevice
from lazyml.runtime.vulkan.pipelines import MAX_ARGUMENT_BYTES, ArgumentMemory, Pipeline, Pipelines
from lazyml.runtime.vulkan.queue import Queue
from lazyml.runtime.vulkan.shaderc import find_compiler
from lazyml.runtime.vulkan.staging import Staging
from lazyml.runtime.vulkan.timestamps import Timestamp, Timestamps
from lazyml.schedule.plan import Plan

_GLSL_EXTENSIONS = {
    MATRIX: "GL_KHR_cooperative_matrix",
    MATRIX_2: "GL_NV_cooperative_matrix2",
    BFLOAT16: "GL_EXT_bfloat16",
}
#: Buffers up to this size live in mapped memory, so reading a loss or a token needs no submission.
_MAPPED_BYTES = 64


class VulkanDevice(CompiledDevice):
    """An open Vulkan device, with its queue, memory pools and GLSL compiler."""

    source_suffix = "comp"

    def __init__(self, physical: PhysicalDevice) -> None:
        self.physical = physical
        offered = physical.matrix_extensions
        self.compiler = find_compiler(
            {_GLSL_EXTENSIONS[name] for name in offered}, 3 if physical.is_1_3 else 2
        )
        usable = {name for name in offered if self.compiler.supports(_GLSL_EXTENSIONS[name])}
        super().__init__(physical.info, physical.capabilities(usable))
        self._print = dialect.printer(physical.properties12, physical.configures_moltenvk)
        self.dialect = dialect.summary(physical.properties12, physical.configures_moltenvk)
        self.reports_spills = physical.reports_statistics
        self.driver = physical.properties.driverVersion

        assert physical.queue_family is not None
        self.handle = _create_device(physical)
        self.queue = Queue(self.handle, physical.queue_family, spin=not self.capabilities.emulated)
        self.pipelines = Pipelines(self.handle, physical, self.queue)
        self._heaps = Heaps(self.handle, physical)
        self._staging = Staging(self.queue, self._allocate)
        self._is_unified = shares_memory(self.info.kind)
        large: Purpose = "unified" if self._is_unified else "device"
        small: Purpose = "download" if self._is_unified else "mapped"
        alignment, largest = self.capabilities.alignment, self.capabilities.max_buffer_bytes
        self.pool = MemoryPool(
            lambda n: self._allocate(n, large), self._free, alignment, largest=largest
        )
        self._mapped = MemoryPool(lambda n: self._allocate(n, small), self._free, _MAPPED_BYTES)
        arguments = MemoryPool(
            self._argument_memory, self._free, 256, slab_bytes=1 << 18, counted=False
        )
        # Its alignment is the largest atom in which memory may be flushed.
        self._blocks = MemoryPool(
            lambda n: self._allocate(n, "download"), self._free, 256, counted=False
        )
        self._timestamps = Timestamps(self.handle, physical, self.queue)
        self._fault = self._allocate(4 * TABLE_WORDS, "download")
        self._resources = Resources(
            self.handle, physical, self.queue, self.pipelines.layout, arguments, self._fault.address
        )
        self.clear_faults()
        atexit.register(self.finish)

    def software(self) -> dict[str, str]:
        twelve, version = self.physical.properties12, self.physical.properties.apiVersion
        name, details = (ffi.string(x).decode() for x in (twelve.driverName, twelve.driverInfo))
        found = {
            "driver": f"{name} {details}, Vulkan {version >> 22}.{version >> 12 & 0x3FF}",
            "compiler": f"{type(self.compiler).__name__} at {self.compiler.location}",
        }
        offered = (_GLSL_EXTENSIONS[name] for name in sorted(self.physical.matrix_extensions))
        if unused := [name for name in offered if not self.compiler.supports(name)]:
            found["unused"] = (
                f"{', '.join(unused)}: the compiler is too old. Install a newer shaderc, "
                "such as conda-forge's, and name its library in LAZYML_SHADERC"
            )
        if self.physical.why_no_matrix_units:
            found["unused"] = f"matrix units: {self.physical.why_no_matrix_units}"
        return found

    def _allocate(self, nbytes: int, purpose: Purpose) -> Allocation:
        return Allocation(self._heaps, nbytes, purpose)

    def _argument_memory(self, nbytes: int) -> ArgumentMemory:
        # The descriptor's range must fit from the last block on.
        allocation = self._allocate(nbytes + MAX_ARGUMENT_BYTES, "mapped")
        return ArgumentMemory(self.handle, allocation, self.pipelines.set_layout)

    def _free(self, memory: Allocation | ArgumentMemory) -> None:
        self.queue.drain()
        memory.free()

    def _pools(self) -> Iterable[MemoryPool]:
        return self.pool, self._mapped, self._blocks, self._resources.arguments

    def allocate(self, nbytes: int) -> Buffer:
        if nbytes <= _MAPPED_BYTES and not self.why_lost:
            return self._mapped.allocate(nbytes)
        return super().allocate(nbytes)

    def _upload(self, buffer: Buffer, data: Bytes) -> None:
        # Earlier work may still use the buffer, or one that had its place. A staged copy takes its
        # turn behind that work, and behind copies that wait to be submitted, so nothing waits here.
        memory, queue = buffer.handle, self.queue
        is_direct = self._is_unified and memory.mapped and queue.is_idle()
        if is_direct and queue.has_finished(memory.ticket):
            memory.write(buffer.offset, data)
        else:
            self._staging.upload(buffer, data)

    def _download(self, buffer: Buffer, out: Bytes) -> None:
        if not buffer.handle.is_readable:
            self._staging.download(buffer, out)
            return
        self.queue.drain()
        out[:] = buffer.handle.read(buffer.offset, out.size)

    def start_download(self, buffer: Buffer, out: Bytes) -> Callable[[], None]:
        self._refuse_if_lost()
        readable = buffer
        if not buffer.handle.is_readable:
            readable = self._mapped.allocate(out.size)
            self._staging.copy(buffer, readable, out.size)
        ticket = self.queue.publish()

        def finish() -> None:
            self._refuse_if_lost()
            self.queue.wait(ticket)
            out[:] = readable.handle.read(readable.offset, out.size)
            # Later work may set words too. That only leads to the full check, which waits for it.
            if self.may_have_faults():
                self.faults.check(buffer)

        return finish

    def stage(self, parts: Sequence[Part], nbytes: int) -> Staged:
        self._refuse_if_lost()
        return self._staging.stage(parts, self._blocks.allocate(nbytes))

    def mark(self) -> Timestamp:
        self._refuse_if_lost()
        return self._timestamps.write()

    def seconds_between(self, first: Timestamp, second: Timestamp) -> float:
        self._refuse_if_lost()
        return self._timestamps.seconds_between(first, second)

    def may_have_faults(self) -> bool:
        return bool(self.faults.tainted or self._fault.read(0, 4 * TABLE_WORDS).any())

    def _synchronize(self) -> None:
        self.queue.drain()

    def _read_faults(self, count: int) -> Iterable[int]:
        self.queue.drain()
        return self._fault.read(0, 4 * count).view(np.uint32).nonzero()[0]

    def _clear_faults(self) -> None:
        self._fault.write(0, np.zeros(4 * TABLE_WORDS, np.uint8))

    def print(self, program: Program) -> str:
        return self._print(program)

    def needs(self, program: Program) -> bool:
        return program.uses_subgroups

    def compile(self, source: str, needs: bool) -> Pipeline:
        return self.pipelines.build(self.compiler.compile(source), full_subgroups=needs)

    def spills(self, dispatch: Dispatch) -> int:
        pipeline: Pipeline = dispatch.binary
        return pipeline.statistics.spills if pipeline.statistics else 0

    def record(self, plan: Plan, dispatches: Sequence[Dispatch]) -> Executable:
        submissions, seconds = watchdog.submissions(plan, self), watchdog.brief_seconds(plan, self)
        return CommandBuffers(self._resources, plan, dispatches, submissions, seconds)


def _create_device(physical: PhysicalDevice) -> Handle:
    priority = ffi.new("float*", 1.0)
    queue = new(
        "VkDeviceQueueCreateInfo",
        queueFamilyIndex=physical.queue_family,
        queueCount=1,
        pQueuePriorities=priority,
    )
    extensions, _strings = api.names(physical.extensions)
    info = new(
        "VkDeviceCreateInfo",
        pNext=physical.features,
        queueCreateInfoCount=1,
        pQueueCreateInfos=queue,
        enabledExtensionCount=len(physical.extensions),
        ppEnabledExtensionNames=extensions,
    )
    return api.create(lib.vkCreateDevice, physical.handle, "VkDevice", info)
