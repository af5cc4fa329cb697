"""A user's OpenCL C, with the parameters that `printers/opencl.py` gives every kernel."""

from __future__ import annotations

from lazyml.codegen.custom import numbers, signature
from lazyml.codegen.custom.interface import USER_FILE, Interface
from lazyml.codegen.custom.text import without_comments
from lazyml.codegen.printers.c_family import entry_point
from lazyml.codegen.printers.opencl import OpenclPrinter

#: Enabled wherever the device has them.
_EXTENSIONS = ("cl_khr_fp16", "cl_khr_fp64")


def write(interface: Interface, written: str) -> str:
    parts = signature.cut(without_comments(written), interface.name)
    buffers = range(interface.buffer_count)
    lines = [
        *(f"#ifdef {x}\n#pragma OPENCL EXTENSION {x} : enable\n#endif" for x in _EXTENSIONS),
        "typedef struct {",
        f"    ulong offsets[{len(buffers)}];",
        *(
            f"    {signature.TYPES[word.dtype][0]} lm_{word.name} __attribute__((aligned(8)));"
            for word in interface.words
        ),
        "} lm_Arguments;",
        *signature.definitions(interface),
        *_arithmetic(interface, written),
        f'#line 1 "{USER_FILE}"',
    ]
    parameters = [*(f"global uchar* lm_buffer{at}" for at in buffers), "lm_Arguments lm_arguments"]
    prologue = signature.prologue(
        interface, parts, lambda at: f"lm_buffer{at} + lm_arguments.offsets[{at}]", "lm_arguments."
    )
    head = f"{parts.head}{entry_point(interface.name)}({', '.join(parameters)})"
    return "\n".join([*lines, f"{parts.before}{head} {{{prologue}{parts.body}", ""])


def _arithmetic(interface: Interface, written: str) -> list[str]:
    found, functions = numbers.operations(interface.call, written)
    printer = OpenclPrinter(interface.library(functions), by_value=True)
    return [printer.library(), *numbers.wrappers(found, printer.name)] if found else []
