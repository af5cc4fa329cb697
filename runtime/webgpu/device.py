"""A WebGPU device behind lazyml's device interface."""

from __future__ import annotations

import atexit
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from lazyml.codegen.custom import CustomProgram, wgsl
from lazyml.codegen.kernel_builder import Chooser
from lazyml.codegen.kernel_ir.program import Program
from lazyml.codegen.passes import adapt_to_wgsl
from lazyml.codegen.printers.wgsl import bindings, print_wgsl
from lazyml.errors import CompileError, NoDeviceError
from lazyml.ir.sizes import round_up
from lazyml.runtime.compiled import Aliases, CompiledDevice
from lazyml.runtime.device import Bytes, DeviceInfo, Executable
from lazyml.runtime.dispatch import Dispatch
from lazyml.runtime.faults import TABLE_WORDS
from lazyml.runtime.memory import Buffer, MemoryPool
from lazyml.runtime.webgpu import native
from lazyml.runtime.webgpu.adapters import FEATURES, capabilities
from lazyml.runtime.webgpu.compute_pass import Allocation, ComputePass, Pipeline
from lazyml.runtime.webgpu.logical import LogicalDevice
from lazyml.runtime.webgpu.native import wgpu
from lazyml.schedule.kernel import Kernel
from lazyml.schedule.plan import Plan, Step

#: A kernel's name, whether it is a user's, and the bindings of its buffers and of its numbers.
_Needs = tuple[str, bool, tuple[int, ...], int]

#: wgpu stages each transfer in memory of its own, so transfers go in pieces of this size.
_TRANSFER_BYTES = 32 << 20
_STORAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST


class WebgpuDevice(CompiledDevice):
    """An open WebGPU device, with its memory pool and fault table."""

    source_suffix = "wgsl"

    def __init__(self, info: DeviceInfo, adapter: Any) -> None:
        super().__init__(info, capabilities(adapter))
        self.driver = adapter.info["backend_type"], adapter.info["description"], wgpu.__version__
        try:
            self.handle = adapter.request_device_sync(
                required_features=set(FEATURES & adapter.features)
            )
        except RuntimeError as error:
            raise NoDeviceError(f"{info} ({info.model}) could not be opened. {error}") from error
        self._logical = LogicalDevice(self.handle, self)
        self.fault = self._logical.create_buffer(4 * TABLE_WORDS, _STORAGE)
        self._staged_bytes = 0
        self._addresses = itertools.count(1 << 40, 1 << 40)
        alignment, largest = self.capabilities.alignment, self.capabilities.max_buffer_bytes
        self.pool = MemoryPool(self._acquire, self._release, alignment, largest=largest)
        atexit.register(self.finish)

    def _acquire(self, nbytes: int) -> Allocation:
        return Allocation(self._logical.create_buffer(nbytes, _STORAGE), next(self._addresses))

    def _release(self, allocation: Allocation) -> None:
        self.synchronize()
        allocation.buffer.destroy()

    def _upload(self, buffer: Buffer, data: Bytes) -> None:
        for done in range(0, data.size, _TRANSFER_BYTES):
            piece = data[done : done + _TRANSFER_BYTES]
            if piece.size % 4:  # transfers are of whole words, for which every block has room
                padding = np.zeros(round_up(piece.size, 4) - piece.size, np.uint8)
                piece = np.concatenate([piece, padding])
            self._logical.write(buffer.handle.buffer, buffer.offset + done, piece)
            self._staged_bytes += piece.size
            if self._staged_bytes > 4 * _TRANSFER_BYTES:
                self.synchronize()

    def _download(self, buffer: Buffer, out: Bytes) -> None:
        for done in range(0, out.size, _TRANSFER_BYTES):
            piece = out[done : done + _TRANSFER_BYTES]
            nbytes = round_up(piece.size, 4)
            data = self._logical.read(buffer.handle.buffer, buffer.offset + done, nbytes)
            piece[:] = np.frombuffer(data, np.uint8, piece.size)
        self._staged_bytes = 0

    def _synchronize(self) -> None:
        self._logical.synchronize()
        self._staged_bytes = 0

    def _read_faults(self, count: int) -> Iterable[int]:
        return np.frombuffer(self._logical.read(self.fault, 0, 4 * count), np.uint32).nonzero()[0]

    def _clear_faults(self) -> None:
        self._logical.write(self.fault, 0, bytes(4 * TABLE_WORDS))

    def aliases(self, step: Step) -> Aliases:
        outputs = {place: at for at, place in enumerate(step.writes, len(step.reads))}
        return tuple(
            (at, outputs[place]) for at, place in enumerate(step.reads) if place in outputs
        )

    def lower(
        self,
        kernel: Kernel,
        generic: bool = False,
        aliases: Aliases = (),
        chooser: Chooser | None = None,
    ) -> Program:
        program = super().lower(kernel, generic, chooser=chooser)
        if isinstance(program, CustomProgram):
            return program
        return adapt_to_wgsl(program, dict(aliases))

    def print(self, program: Program) -> str:
        return print_wgsl(program)

    def needs(self, program: Program) -> _Needs:
        is_custom = isinstance(program, CustomProgram)
        storage = wgsl.storage_bindings(self.text_of(program)) if is_custom else bindings(program)
        return program.name, is_custom, tuple(storage), len(program.buffers)

    def compile(self, source: str, needs: _Needs) -> Pipeline:
        name, is_custom, storage, uniform = needs
        try:
            if is_custom:
                module = self.handle.create_shader_module(code=source)
                self.handle.create_shader_module(code=wgsl.with_read_only_inputs(source))
            else:
                module = native.unchecked_module(self.handle, source)
            kinds = {**dict.fromkeys(storage, "storage"), uniform: "uniform"}
            return Pipeline(self.handle, module, "main", kinds)
        except wgpu.GPUError as error:
            action = f"compile kernel {name}"
            raise self._logical.failure(action, error, CompileError(str(error))) from None

    def record(self, plan: Plan, dispatches: Sequence[Dispatch]) -> Executable:
        return ComputePass(self._logical, self.fault, plan, dispatches)
