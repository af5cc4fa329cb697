"""LLVM IR to machine code in this process, through llvmlite and the disk cache."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import llvmlite.binding as llvm

from lazyml.errors import CompileError
from lazyml.runtime import disk_cache
from lazyml.runtime.cpu.targets import Target

VERSION = ".".join(map(str, llvm.llvm_version_info))
#: A linked library's name can never be used again.
_numbers = itertools.count()


@functools.cache
def _linker() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler()


@functools.cache  # llvmlite never frees one
def _passes() -> Any:
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    return passes


class Compiler:
    """Compiles for one target. Code for this processor, or for a lesser one, can be loaded."""

    def __init__(self, target: Target) -> None:
        self.target = target

    @functools.cached_property
    def machine(self) -> Any:
        triple, processor, features = self.target
        _linker()
        return llvm.Target.from_triple(triple).create_target_machine(processor, features)

    def optimised(self, source: str) -> Any:
        """The module of a source. The printer has done the work of most of LLVM's passes."""
        try:
            # A context keeps every constant that it has seen, so each module gets its own.
            module = llvm.parse_assembly(source, llvm.create_context())
            module.verify()
        except RuntimeError as error:
            raise CompileError(str(error)) from None
        module.triple, module.data_layout = self.machine.triple, str(self.machine.target_data)
        _passes().run(module, llvm.create_pass_builder(self.machine, llvm.PipelineTuningOptions()))
        return module

    def compile(self, source: str) -> bytes:
        """An object file. Raises CompileError with LLVM's messages."""
        key = "cpu", source, self.target, VERSION
        if (code := disk_cache.read(*key)) is None:
            disk_cache.write(code := self.machine.emit_object(self.optimised(source)), *key)
        return code

    def load(self, source: str, exports: Iterable[str], imports: Mapping[str, int]) -> Any:
        """Compile and link. The result maps `exports` to addresses, which last as long as it."""
        library = llvm.JITLibraryBuilder().add_object_img(self.compile(source))
        library.add_current_process()  # on Windows, a large stack frame calls the system
        for name in exports:
            library.export_symbol(name)
        for name, address in imports.items():
            library.import_symbol(name, address)
        return library.link(_linker(), f"lazyml{next(_numbers)}")
