"""An OpenCL device behind lazyml's device interface. Its work goes through one in-order queue."""

from __future__ import annotations

import atexit
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from lazyml.codegen.custom import CustomProgram
from lazyml.codegen.kernel_ir.program import Program
from lazyml.codegen.printers.c_family import entry_point
from lazyml.codegen.printers.opencl import print_opencl, takes_struct_by_value
from lazyml.errors import OutOfMemoryError
from lazyml.runtime.compiled import CompiledDevice
from lazyml.runtime.device import Bytes, DeviceInfo, Executable
from lazyml.runtime.dispatch import Dispatch
from lazyml.runtime.faults import TABLE_WORDS
from lazyml.runtime.memory import Buffer, MemoryPool
from lazyml.runtime.opencl.compiler import Compiler
from lazyml.runtime.opencl.errors import Trying
from lazyml.runtime.opencl.kernel_objects import BuiltProgram, KernelObjects
from lazyml.runtime.opencl.platforms import capabilities
from lazyml.runtime.opencl.queue import Queue
from lazyml.schedule.plan import Plan

#: An upload up to this size is copied aside, so that it need not wait for earlier work.
_SMALL_UPLOAD_BYTES = 4 << 20


class OpenclDevice(CompiledDevice):
    """An open OpenCL device, with its context, queue and memory pool."""

    source_suffix = "cl"

    def __init__(self, info: DeviceInfo, handle: Any) -> None:
        super().__init__(info, capabilities(handle))
        self.driver = handle.platform.version, handle.driver_version
        self.dialect = self._max_parameter_bytes = handle.max_parameter_size
        self._reserved = 0
        with Trying("open the device"):
            self.context = cl.Context([handle])
            self.queue = Queue(self.context)
            flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
            self.fault = cl.Buffer(self.context, flags, hostbuf=bytearray(4 * TABLE_WORDS))
        self.compiler = Compiler(self.context, handle)
        alignment, largest = self.capabilities.alignment, self.capabilities.max_buffer_bytes
        self.pool = MemoryPool(self._acquire, self._release, alignment, largest=largest)
        atexit.register(self.finish)

    def _acquire(self, nbytes: int) -> Any:
        if self._reserved + nbytes > self.info.memory_bytes:
            raise OutOfMemoryError(
                f"{self} cannot allocate {nbytes:,} more bytes: "
                f"{self._reserved:,} of its {self.info.memory_bytes:,} are taken"
            )
        with Trying(f"allocate {nbytes:,} more bytes"):
            memory = cl.Buffer(self.context, cl.mem_flags.READ_WRITE, nbytes)
            # Drivers allocate at the first use, which must not be halfway through a plan.
            cl.enqueue_fill_buffer(self.queue.handle, memory, np.zeros(1, np.uint32), 0, 4).wait()
        self._reserved += nbytes
        return memory

    def _release(self, memory: Any) -> None:
        self.synchronize()
        self._reserved -= memory.size
        memory.release()

    def _upload(self, buffer: Buffer, data: Bytes) -> None:
        small = data.size <= _SMALL_UPLOAD_BYTES
        with Trying("upload"):
            event = cl.enqueue_copy(
                self.queue.handle,
                buffer.handle,
                data.copy() if small else data,
                dst_offset=buffer.offset,
                is_blocking=not small,
            )
            if small:
                self.queue.started(event)  # the event keeps the copy alive

    def _download(self, buffer: Buffer, out: Bytes) -> None:
        with Trying("download"):
            cl.enqueue_copy(self.queue.handle, out, buffer.handle, src_offset=buffer.offset)
        self.queue.note_idle()

    def _synchronize(self) -> None:
        self.queue.finish()

    def _read_faults(self, count: int) -> Iterable[int]:
        words = np.zeros(count, np.uint32)
        with Trying("finish its work"):
            cl.enqueue_copy(self.queue.handle, words, self.fault)
        return words.nonzero()[0]

    def _clear_faults(self) -> None:
        with Trying("finish its work"):
            cl.enqueue_copy(self.queue.handle, self.fault, np.zeros(TABLE_WORDS, np.uint32))

    def print(self, program: Program) -> str:
        return print_opencl(program, self._max_parameter_bytes)

    def needs(self, program: Program) -> tuple[str, bool]:
        """The function's name, and whether it takes its arguments by value."""
        fits = takes_struct_by_value(program, self._max_parameter_bytes)
        return entry_point(program.name), fits or isinstance(program, CustomProgram)

    def compile(self, source: str, needs: tuple[str, bool]) -> BuiltProgram:
        return BuiltProgram(self.compiler.compile(source), *needs)

    def record(self, plan: Plan, dispatches: Sequence[Dispatch]) -> Executable:
        with Trying("prepare kernels"):
            return KernelObjects(self.queue, self.fault, plan, dispatches)
