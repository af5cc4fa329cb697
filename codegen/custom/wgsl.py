"""A user's WGSL: a module with `fn main`, for which the buffers and numbers are declared.

Declarations may stand anywhere in WGSL, so ours follow the user's, whose lines keep their numbers.
A buffer that is passed under several names has a binding for each: see `position_of`.
"""

from __future__ import annotations

import re
from collections import Counter

from lazyml.codegen.custom.interface import Interface
from lazyml.codegen.custom.text import blank, closing, split_list, without_comments
from lazyml.ir import dtypes
from lazyml.ir.custom import Constant
from lazyml.ir.dtypes import DType

_TYPES = {
    dtypes.int32: "i32",
    dtypes.uint32: "u32",
    dtypes.int64: "i64",
    dtypes.uint64: "u64",
    dtypes.float16: "f16",
    dtypes.float32: "f32",
    dtypes.float64: "f64",
}
_BUILTIN = re.compile(r"@builtin\s*\(\s*(\w+)\s*\)")
#: The built-in values that the entry point always takes.
_PLACE = dict.fromkeys(
    ("global_invocation_id", "local_invocation_id", "workgroup_id", "num_workgroups"), "vec3<u32>"
)
_BINDING = re.compile(r"^@group\(0\) @binding\((\d+)\) var<storage", re.MULTILINE)
#: Marks the access mode of inputs, which are only writable because WebGPU wants one mode for all
#: the ranges of an allocation.
_INPUT_ACCESS = "read_write /* input */"


def storage_bindings(source: str) -> list[int]:
    return [int(number) for number in _BINDING.findall(source)]


def position_of(binding: int, buffer_count: int) -> int:
    """Which of a kernel's buffers a binding is. The one after the last is the uniform block."""
    return binding % (buffer_count + 1)


def with_read_only_inputs(source: str) -> str:
    """A module that compiles only if the kernel leaves its inputs alone."""
    return source.replace(_INPUT_ACCESS, "read")


def write(interface: Interface, written: str) -> str:
    source, used = without_comments(written), set()

    def type_name(dtype: DType) -> str:
        if dtype not in _TYPES:
            raise TypeError(
                f"WGSL has no type for {dtype}, which kernel {interface.name} was given. "
                "Convert to a 32-bit dtype with astype"
            )
        used.add(dtype)
        return _TYPES[dtype]

    def declare(constant: Constant) -> str:
        if constant.text is None:
            return f"alias {constant.name} = {type_name(constant.dtype)};"
        return f"const {constant.name} = {constant.text.lower()};"

    lines = [*map(declare, interface.call.constants), "struct lm_Arguments {"]
    lines.append(f"    @size({8 * interface.buffer_count}) lm_unused: u32,")
    lines += [f"    @size(8) {word.name}: {type_name(word.dtype)}," for word in interface.words]
    lines += [
        "}",
        f"@group(0) @binding({interface.buffer_count}) var<uniform> lm_arguments: lm_Arguments;",
        *(f"var<private> {word.name}: {type_name(word.dtype)};" for word in interface.words),
    ]
    seen: Counter[int] = Counter()
    for tensor, at in interface.buffers:
        element = type_name(tensor.dtype)
        if re.search(rf"\batomic\w+\s*\(\s*&\s*{tensor.name}\s*\[", source):
            element = f"atomic<{element}>"
        access = "read_write" if interface.is_output(tensor) else _INPUT_ACCESS
        lines.append(
            f"@group(0) @binding({at + seen[at] * (interface.buffer_count + 1)}) "
            f"var<storage, {access}> {tensor.name}: array<{element}>;"
        )
        seen[at] += 1
    source, builtins = _as_function(source, interface.name)
    if dtypes.float16 in used and not re.search(r"\benable\b[^;]*\bf16\b", source):
        source = f"enable f16; {source}"
    return "\n".join([source, *lines, *_entry_point(interface, builtins), ""])


def _as_function(source: str, name: str) -> tuple[str, dict[str, str]]:
    """Turn `main` into a plain function. Also return the built-in values that it takes."""
    found = re.search(r"\bfn\s+main\s*\(", source)
    if found is None:
        raise ValueError(f"the WGSL of kernel {name} has no `fn main`")
    if re.search(r"@(workgroup_size|group|binding)\b", source):
        raise ValueError(
            f"the WGSL of kernel {name} must not declare bindings or @workgroup_size: "
            "lazyml declares the inputs and outputs, and the call gives workgroup="
        )
    builtins = {}
    for parameter in split_list(source[found.end() : closing(source, found.end() - 1)]):
        if builtin := _BUILTIN.search(parameter):
            builtins[builtin[1]] = parameter.partition(":")[2].strip()
        elif parameter.strip():
            raise ValueError(f"each parameter of `main` in kernel {name} must be a @builtin")
    source = re.sub(rf"@compute\b|{_BUILTIN.pattern}", lambda match: blank(match[0]), source)
    return re.sub(r"\bfn(\s+)main\b", r"fn\1lm_main", source), builtins


def _entry_point(interface: Interface, builtins: dict[str, str]) -> list[str]:
    launch, values = interface.launch, {name: f"lm_{name}" for name in (*_PLACE, *builtins)}
    grid = "vec3(lm_arguments.lm_grid_x, lm_arguments.lm_grid_y, lm_arguments.lm_grid_z)"
    size = "vec3<u32>({}, {}, {})".format(*launch.workgroup)
    lines = [
        "@compute @workgroup_size({}, {}, {}) fn main(".format(*launch.workgroup),
        *(f"    @builtin({name}) lm_{name}: {type}," for name, type in (builtins | _PLACE).items()),
        ") {",
    ]
    if launch.folded:
        number = "lm_workgroup_id.x + lm_workgroup_id.y * lm_num_workgroups.x"
        lines += [
            f"    let lm_group = vec3({number}, 0u, 0u);",
            f"    let lm_groups = ({grid} - 1u) / {size} + 1u;",
            "    if (lm_group.x >= lm_groups.x) { return; }",
        ]
        values["workgroup_id"], values["num_workgroups"] = "lm_group", "lm_groups"
        values["global_invocation_id"] = f"lm_group * {size} + lm_local_invocation_id"
    if launch.guarded:
        lines.append(f"    if (any({values['global_invocation_id']} >= {grid})) {{ return; }}")
    lines += [f"    {word.name} = lm_arguments.{word.name};" for word in interface.words]
    return [*lines, f"    lm_main({', '.join(values[name] for name in builtins)});", "}"]
