"""GLSL to SPIR-V. We bind shaderc, or the glslang inside it, through ctypes.

In order: the library that LAZYML_SHADERC names; a system libshaderc; the glslang library in the
`slangpy` wheel; a libshaderc in the folders of `locations`; `glslc`. What a compiler supports is
learnt by compiling a probe.
"""

from __future__ import annotations

import abc
import contextlib
import ctypes
import ctypes.util
import importlib.util
import shutil
import subprocess
from collections.abc import Iterator
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path

from lazyml.errors import CompileError, NoDeviceError
from lazyml.runtime import disk_cache, settings
from lazyml.runtime.vulkan import advice, locations

#: The shared library's own name, and the one that Debian and conda-forge give it.
_LIBRARY_NAMES = ("shaderc_shared", "shaderc")
_PROBE = """#version 460
#extension GL_EXT_buffer_reference_uvec2 : require
#extension GL_EXT_spirv_intrinsics : require
{}
void main() {{}}
"""


class Compiler(abc.ABC):
    """A GLSL compiler, behind the disk cache."""

    def __init__(self, location: str, minor: int) -> None:
        """Compiles for Vulkan 1.`minor`, whose SPIR-V version is 1.`minor + 3`."""
        self.location, self._minor = location, minor
        path = Path(location)
        status = path.stat() if path.is_file() else None
        self._identity = (location, minor, status and (status.st_size, status.st_mtime_ns))

    @abc.abstractmethod
    def translate(self, source: str) -> bytes:
        """Compile without the cache. Raises CompileError with the compiler's messages."""

    def compile(self, source: str) -> bytes:
        if (binary := disk_cache.read("spirv", source, self._identity)) is None:
            binary = self.translate(source)
            disk_cache.write(binary, "spirv", source, self._identity)
        return binary

    def supports(self, *extensions: str) -> bool:
        """Whether it accepts these GLSL extensions, and those that every kernel needs."""
        # A library that is known only by its name may have been replaced since the last probe.
        translate = self.compile if Path(self.location).is_file() else self.translate
        with contextlib.suppress(CompileError):
            lines = (f"#extension {name} : require" for name in sorted(extensions))
            return bool(translate(_PROBE.format("\n".join(lines))))
        return False


class Shaderc(Compiler):
    """libshaderc, through its C interface."""

    def __init__(self, location: str, minor: int) -> None:
        super().__init__(location, minor)
        self._library = library = ctypes.CDLL(location)
        for name, result, arguments in (
            ("compiler_initialize", c_void_p, []),
            ("compile_options_initialize", c_void_p, []),
            ("compile_options_set_target_env", None, [c_void_p, c_int, c_uint]),
            ("compile_options_set_target_spirv", None, [c_void_p, c_uint]),
            (
                "compile_into_spv",
                c_void_p,
                [c_void_p, c_char_p, c_size_t, c_int, c_char_p, c_char_p, c_void_p],
            ),
            ("result_get_compilation_status", c_int, [c_void_p]),
            ("result_get_error_message", c_char_p, [c_void_p]),
            ("result_get_length", c_size_t, [c_void_p]),
            ("result_get_bytes", c_void_p, [c_void_p]),
            ("result_release", None, [c_void_p]),
        ):
            function = getattr(library, f"shaderc_{name}")
            function.restype, function.argtypes = result, arguments
        self._compiler = library.shaderc_compiler_initialize()
        self._options = library.shaderc_compile_options_initialize()
        library.shaderc_compile_options_set_target_env(self._options, 0, 1 << 22 | minor << 12)
        library.shaderc_compile_options_set_target_spirv(self._options, 1 << 16 | minor + 3 << 8)

    def translate(self, source: str) -> bytes:
        library, text, compute_stage = self._library, source.encode(), 2
        result = library.shaderc_compile_into_spv(
            self._compiler, text, len(text), compute_stage, b"kernel", b"main", self._options
        )
        try:
            if library.shaderc_result_get_compilation_status(result):
                raise CompileError(library.shaderc_result_get_error_message(result).decode())
            length = library.shaderc_result_get_length(result)
            return ctypes.string_at(library.shaderc_result_get_bytes(result), length)
        finally:
            library.shaderc_result_release(result)


_Receiver = ctypes.CFUNCTYPE(None, c_void_p, c_size_t, c_void_p)


class _GlslangRequest(ctypes.Structure):
    """The argument of `glslang_compile_1_2`, a versioned interface of Slang's glslang library."""

    _fields_ = (
        ("size", c_size_t),
        ("path", c_char_p),
        ("begin", c_void_p),
        ("end", c_void_p),
        ("on_message", _Receiver),
        ("message_data", c_void_p),
        ("on_output", _Receiver),
        ("output_data", c_void_p),
        ("stage", c_int),
        ("action", c_uint),
        ("optimisation", c_uint),
        ("debug_information", c_uint),
        ("target", c_char_p),
        ("spirv_version", c_int * 3),
        ("entry_point", c_char_p),
    )


class Glslang(Compiler):
    """The glslang library in the `slangpy` wheel."""

    def __init__(self, location: str, minor: int) -> None:
        super().__init__(location, minor)
        self._compile = ctypes.CDLL(location).glslang_compile_1_2

    def translate(self, source: str) -> bytes:
        text = ctypes.create_string_buffer(source.encode())
        messages: list[bytes] = []
        output: list[bytes] = []
        request = _GlslangRequest(
            size=ctypes.sizeof(_GlslangRequest),
            path=b"kernel",
            begin=ctypes.addressof(text),
            end=ctypes.addressof(text) + len(text) - 1,
            on_message=_Receiver(lambda at, size, _: messages.append(ctypes.string_at(at, size))),
            on_output=_Receiver(lambda at, size, _: output.append(ctypes.string_at(at, size))),
            stage=6,  # compute
            spirv_version=(1, self._minor + 3, 0),
            entry_point=b"main",
        )
        if self._compile(ctypes.byref(request)) or not output:
            raise CompileError(b"".join(messages).decode(errors="replace"))
        return b"".join(output)


class Glslc(Compiler):
    """The `glslc` program, run once for each kernel."""

    def translate(self, source: str) -> bytes:
        options = ["-fshader-stage=compute", f"--target-env=vulkan1.{self._minor}", "-o", "-", "-"]
        done = subprocess.run([self.location, *options], input=source.encode(), capture_output=True)
        if done.returncode:
            raise CompileError(done.stderr.decode(errors="replace"))
        return done.stdout


def _candidates() -> Iterator[tuple[type[Compiler], str]]:
    for name in _LIBRARY_NAMES:
        if found := ctypes.util.find_library(name):
            yield Shaderc, found
    package = importlib.util.find_spec("slangpy")  # found, not imported: that is slow
    for folder in (package and package.submodule_search_locations) or ():
        for path in sorted(Path(folder).glob("*slang-glslang*")):
            yield Glslang, str(path)
    for path in locations.libraries(*_LIBRARY_NAMES):
        yield Shaderc, str(path)
    for programs in (None, *locations.program_folders()):
        if found := shutil.which("glslc", path=programs):
            yield Glslc, found


def find_compiler(wanted: set[str], minor: int) -> Compiler:
    """The first compiler that knows all the `wanted` GLSL extensions, or else the most of them."""
    if named := settings.path("SHADERC"):
        try:
            return Shaderc(str(named), minor)
        except (OSError, AttributeError) as error:
            raise NoDeviceError(
                f"LAZYML_SHADERC is {named}, which is no shaderc library: {error}"
            ) from error
    working = []
    for kind, location in _candidates():
        with contextlib.suppress(OSError, AttributeError):
            compiler = kind(location, minor)
            if compiler.supports(*wanted):
                return compiler
            working += [compiler] if compiler.supports() else []
    if not working:
        raise NoDeviceError(
            f"no GLSL compiler was found. {advice.for_compiler()}, "
            "or set LAZYML_SHADERC to the path of libshaderc"
        )
    return max(working, key=lambda compiler: sum(map(compiler.supports, wanted)))
