"""A CUDA device behind lazyml's device interface. All its work goes through one stream."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from lazyml.codegen.kernel_ir.program import Program
from lazyml.codegen.printers.c_family import entry_point
from lazyml.codegen.printers.cuda import print_cuda, shared_offsets
from lazyml.runtime.compiled import CompiledDevice
from lazyml.runtime.cuda.capabilities import capabilities
from lazyml.runtime.cuda.driver import PrimaryContext, attribute, check, cu
from lazyml.runtime.cuda.graph import KernelGraph
from lazyml.runtime.cuda.nvrtc import Compiler
from lazyml.runtime.cuda.stream import Event, Stream
from lazyml.runtime.device import Bytes, DeviceInfo, Executable, Part, Staged
from lazyml.runtime.dispatch import Dispatch
from lazyml.runtime.faults import TABLE_WORDS
from lazyml.runtime.memory import Buffer, MemoryPool
from lazyml.schedule.plan import Plan


class Allocation(NamedTuple):
    """Memory from `cuMemAlloc`."""

    address: int


class LoadedKernel:
    """A CUfunction with its module, which is unloaded after the kernel has been dropped."""

    def __init__(self, stream: Stream, binary: bytes, name: str, shared_bytes: int) -> None:
        self._unused = stream.unused
        self.shared_bytes = shared_bytes
        with stream.context:
            self._module = check(cu.cuModuleLoadData(binary), "load a kernel")
            self.handle = check(
                cu.cuModuleGetFunction(self._module, name.encode()), "load a kernel"
            )
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            check(cu.cuFuncSetAttribute(self.handle, limit, shared_bytes), "reserve shared memory")

    def __del__(self) -> None:
        if hasattr(self, "_module"):
            self._unused.append((cu.cuModuleUnload, self._module))


class CudaDevice(CompiledDevice):
    """An open CUDA device, with its stream, memory pool and NVRTC compiler."""

    source_suffix = "cu"

    def __init__(self, info: DeviceInfo) -> None:
        major, minor, multiprocessors, shared_bytes = (
            attribute(info.index, name)
            for name in (
                "COMPUTE_CAPABILITY_MAJOR",
                "COMPUTE_CAPABILITY_MINOR",
                "MULTIPROCESSOR_COUNT",
                "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
            )
        )
        super().__init__(
            info, capabilities(major, multiprocessors, shared_bytes, info.memory_bytes)
        )
        self.compiler = Compiler(10 * major + minor)
        self.driver = check(cu.cuDriverGetVersion(), "name its driver"), self.compiler.version
        self.context = PrimaryContext(info.index)
        self.stream = Stream(self.context)
        self.pool = MemoryPool(self._acquire, self._release, self.capabilities.alignment)
        self._blocks = MemoryPool(self._pin, self._unpin, 256, counted=False)
        with self.context:
            # In host memory, so that looking at it needs no copy.
            fault = check(
                cu.cuMemHostAlloc(4 * TABLE_WORDS, cu.CU_MEMHOSTALLOC_DEVICEMAP), "allocate memory"
            )
            self.fault_address = int(check(cu.cuMemHostGetDevicePointer(fault, 0), "map memory"))
        table = (ctypes.c_uint32 * TABLE_WORDS).from_address(fault)
        self._fault_words = np.ctypeslib.as_array(table)
        self.clear_faults()

    def _acquire(self, nbytes: int) -> Allocation:
        with self.context:
            return Allocation(int(check(cu.cuMemAlloc(nbytes), f"allocate {nbytes:,} more bytes")))

    def _release(self, allocation: Allocation) -> None:
        self.synchronize()
        with self.context:
            check(cu.cuMemFree(allocation.address), "free memory")

    def _pin(self, nbytes: int) -> Bytes:
        """Host memory that the device can copy to and from without the host's waiting."""
        with self.context:
            address = check(cu.cuMemHostAlloc(nbytes, 0), f"pin {nbytes:,} more bytes")
        return np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(address))

    def _unpin(self, memory: Bytes) -> None:
        self.synchronize()
        with self.context:
            check(cu.cuMemFreeHost(memory.ctypes.data), "free memory")

    def _upload(self, buffer: Buffer, data: Bytes) -> None:
        address, stream = buffer.handle.address + buffer.offset, self.stream.handle
        with self.context:
            # The driver has copied pageable memory by the time that it returns. It reads memory
            # that another library has pinned later, so that copy is waited for.
            check(cu.cuMemcpyHtoDAsync(address, data.ctypes.data, data.size, stream), "upload")
            if not cu.cuMemHostGetFlags(data.ctypes.data)[0]:
                check(cu.cuStreamSynchronize(stream), "upload")

    def _download(self, buffer: Buffer, out: Bytes) -> None:
        address, stream = buffer.handle.address + buffer.offset, self.stream.handle
        with self.context:
            check(cu.cuMemcpyDtoHAsync(out.ctypes.data, address, out.size, stream), "download")
            check(cu.cuStreamSynchronize(stream), "finish its work")

    def stage(self, parts: Sequence[Part], nbytes: int) -> Staged:
        self._refuse_if_lost()
        block, stream = self._blocks.allocate(nbytes), self.stream.handle
        start = block.handle.ctypes.data + block.offset
        with self.context:
            for buffer, offset, count in parts:
                address = buffer.handle.address + buffer.offset
                check(cu.cuMemcpyDtoHAsync(start + offset, address, count, stream), "download")
        arrival = self.mark()

        def wait() -> Bytes:
            arrival.wait()
            return block.handle[block.offset : block.offset + nbytes]  # type: ignore[no-any-return]

        def send_back(target: Buffer) -> None:
            address = target.handle.address + target.offset
            with self.context:
                check(cu.cuMemcpyHtoDAsync(address, start, nbytes, stream), "upload")

        return Staged(wait, send_back)

    def mark(self) -> Event:
        self._refuse_if_lost()
        return Event(self.stream)

    def seconds_between(self, first: Event, second: Event) -> float:
        self._refuse_if_lost()
        return second.seconds_since(first)

    def may_have_faults(self) -> bool:
        return bool(self.faults.tainted or self._fault_words.any())

    def _synchronize(self) -> None:
        self.stream.synchronize()

    def _read_faults(self, count: int) -> Iterable[int]:
        self.synchronize()
        return self._fault_words[:count].nonzero()[0]

    def _clear_faults(self) -> None:
        self._fault_words[:] = 0

    def print(self, program: Program) -> str:
        return print_cuda(program)

    def needs(self, program: Program) -> tuple[str, int]:
        """The function's name, and its bytes of shared memory."""
        return entry_point(program.name), shared_offsets(program)[-1]

    def compile(self, source: str, needs: tuple[str, int]) -> LoadedKernel:
        return LoadedKernel(self.stream, self.compiler.compile(source), *needs)

    def record(self, plan: Plan, dispatches: Sequence[Dispatch]) -> Executable:
        if len(self.stream.unused) > 64:
            self.synchronize()
        return KernelGraph(self.stream, self.fault_address, plan, dispatches)
