"""Turns a compiler's log into an error that shows the lines of a user's kernel."""

from __future__ import annotations

import re

from lazyml.codegen.custom.interface import USER_FILE, CustomProgram
from lazyml.errors import CompileError

#: How clang and NVRTC, glslang, and naga name a line of the user's text.
_PLACE = re.compile(rf"{USER_FILE}[:(](\d+)|^(?:ERROR: )?1:(\d+):|\bwgsl:(\d+):", re.MULTILINE)
_MOST_LINES = 5


def compile_error(name: str, program: CustomProgram | None, device: str, log: str) -> CompileError:
    """The error for a failed build. For a custom `program`, it quotes the lines at fault."""
    if program is None:
        return CompileError(
            f"kernel {name} did not compile; LAZYML_DEBUG=3 shows its source.\n{log}"
        )
    lines = program.written.split("\n")
    errors = "\n".join(line for line in log.splitlines() if "warning" not in line.lower())
    numbers = dict.fromkeys(int("".join(groups)) for groups in _PLACE.findall(errors))
    # NVIDIA's OpenCL compiler counts from the top, whatever `#line` says.
    ours = program.source.partition(f'"{USER_FILE}"')[0].count("\n") + 1
    numbers |= dict.fromkeys(int(n) - ours for n in re.findall(r"<kernel>:(\d+):", errors))
    quoted = [f"  line {n}: {lines[n - 1].strip()}" for n in numbers if 0 < n <= len(lines)]
    return CompileError(
        "\n".join(
            [
                f"kernel {name} did not compile for {device}:",
                *quoted[:_MOST_LINES],
                log.strip(),
            ]
        )
    )
