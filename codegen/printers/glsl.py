"""Vulkan GLSL.

Buffers are reached by their addresses. These arrive with the scalars and sizes in one uniform
block, eight bytes to an argument, so a recorded dispatch can be pointed at other buffers.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from lazyml.codegen.kernel_ir.operations import (
    Atomic,
    Basic,
    Builtin,
    Constant,
    Input,
    Load,
    Math,
    Operator,
)
from lazyml.codegen.kernel_ir.program import (
    Barrier,
    Instruction,
    Invoke,
    Loop,
    Placement,
    Program,
    Store,
    StoreTile,
    Subroutine,
    TileLoad,
    TileMap,
    TileReduce,
)
from lazyml.codegen.kernel_ir.types import Memory, Tile, Type
from lazyml.codegen.printers.base import Printer, atomic_name, float_literal
from lazyml.ir import dtypes
from lazyml.ir.dtypes import DType
from lazyml.ir.sizes import ceil_div

#: The scalar's name, the prefix of its vectors, and the extension that it needs.
TYPES: dict[DType, tuple[str, str, str | None]] = {
    dtypes.bool: ("bool", "b", None),
    dtypes.int8: ("int8_t", "i8", "GL_EXT_shader_8bit_storage"),
    dtypes.uint8: ("uint8_t", "u8", "GL_EXT_shader_8bit_storage"),
    dtypes.int16: ("int16_t", "i16", "GL_EXT_shader_16bit_storage"),
    dtypes.uint16: ("uint16_t", "u16", "GL_EXT_shader_16bit_storage"),
    dtypes.int32: ("int", "i", None),
    dtypes.uint32: ("uint", "u", None),
    dtypes.int64: ("int64_t", "i64", "GL_EXT_shader_explicit_arithmetic_types_int64"),
    dtypes.uint64: ("uint64_t", "u64", "GL_EXT_shader_explicit_arithmetic_types_int64"),
    dtypes.float16: ("float16_t", "f16", "GL_EXT_shader_explicit_arithmetic_types_float16"),
    dtypes.bfloat16: ("bfloat16_t", "bf16", "GL_EXT_bfloat16"),
    dtypes.float32: ("float", "", None),
    dtypes.float64: ("double", "d", None),
}
_LOGICAL = {Operator.AND: "&&", Operator.OR: "||", Operator.XOR: "^^"}
_EXACT = frozenset({dtypes.float32, dtypes.float64})
_USES = {"left": "A", "right": "B", "accumulator": "Accumulator"}
#: SPIR-V's capability and execution mode for each guarantee about floating point.
_FLOAT_MODES = {"denormals": (4464, 4459), "special_values": (4466, 4461), "nearest": (4467, 4462)}


class FloatMode(NamedTuple):
    """A guarantee about the floats of one width."""

    name: str
    bits: int
    #: A kernel asks for it if it has floats of one of these widths.
    wanted_by: frozenset[int]


def print_glsl(program: Program, float_modes: Sequence[FloatMode] = ()) -> str:
    return _GlslPrinter(program, float_modes).source()


def print_glsl_for_metal(
    program: Program, float_modes: Sequence[FloatMode], safe_math: bool
) -> str:
    """For a driver that translates with SPIRV-Cross, and may be certain to use safe math."""
    return _MetalPrinter(program, float_modes, safe_math).source()


def _is_arithmetic(value: Instruction) -> bool:
    return isinstance(value.op, Operator) and value.type in _EXACT


class _GlslPrinter(Printer):
    reserved: frozenset[str] | None = frozenset(
        set("main input output sample filter common active coopMatMulAdd".split())
        | set("min max abs floor trunc fma sqrt exp2 log2 isnan roundEven inversesqrt".split())
        | set("partition resource half fixed long short unsigned cast buffer shared flat".split())
        | set("patch precise smooth this class union enum template inline public static".split())
        | set("external interface namespace using sizeof goto packed out in inout const".split())
        | set("exp log pow sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh".split())
        | set("sign ceil round step mod equal length barrier clamp mix dot any all not".split())
    )

    def __init__(self, program: Program, float_modes: Sequence[FloatMode]) -> None:
        super().__init__(program)
        self._float_modes = float_modes
        self._extensions = {"GL_EXT_buffer_reference", "GL_EXT_buffer_reference_uvec2"}
        self._pointers: dict[str, str] = {}
        self._float_bits = {32}

    def source(self) -> str:
        program = self.program
        self._arguments_block()
        for array in program.shared:
            count = ceil_div(array.length or 1, array.lanes)
            self.line(f"shared {self._type(array.type, array.lanes)} {self.name(array)}[{count}];")
        for callee in program.subroutines:
            self.line()
            self._subroutine(callee)
        self.line()
        self.block("void main()", program.body)

        modes = [
            'spirv_execution_mode(extensions = ["SPV_KHR_float_controls"], '
            "capabilities = [{}], {}, {});  // {}".format(*_FLOAT_MODES[mode], bits, mode)
            for mode, bits, wanted_by in self._float_modes
            if wanted_by & self._float_bits
        ]
        if modes:
            self._extensions.add("GL_EXT_spirv_intrinsics")
        header = [
            f"// {program.comment}",
            "#version 460",
            *(f"#extension {name} : require" for name in sorted(self._extensions)),
            *modes,
            "",
            f"layout(local_size_x = {program.workgroup_size}) in;",
            *self._pointers.values(),
        ]
        return "\n".join([*header, *self.lines, ""])

    def _arguments_block(self) -> None:
        program = self.program
        members = [f"uvec2 {self.name(buffer)}" for buffer in program.buffers]
        members += [f"{self._type(x.type, x.lanes)} {self.name(x)}" for x in program.arguments]
        self.line("layout(binding = 0) uniform Arguments {")
        for at, member in enumerate(members):
            self.line(f"    layout(offset = {8 * at}) {member};")
        self.line("};")

    def _subroutine(self, callee: Subroutine) -> None:
        parameters = (*callee.parameters, *callee.captured)
        listed = ", ".join(
            f"const in {self._type(p.type, p.lanes)} {self.name(p)}" for p in parameters
        )
        result = self._type(callee.result, callee.lanes)
        self.block(f"{result} {self.name(callee)}({listed})", callee.body)

    def _type(self, type: Type, lanes: int = 1) -> str:
        if isinstance(type, Tile):
            self._extensions |= {"GL_KHR_cooperative_matrix", "GL_KHR_memory_scope_semantics"}
            if type.scope == "workgroup":
                self._extensions.add("GL_NV_cooperative_matrix2")
            shape = f"gl_Scope{type.scope.title()}, {type.rows}, {type.columns}"
            return f"coopmat<{self._type(type.dtype)}, {shape}, gl_MatrixUse{_USES[type.use]}>"
        scalar, prefix, extension = TYPES[type]
        self._extensions.update([extension] if extension else [])
        if type.is_float and type is not dtypes.bfloat16:
            self._float_bits.add(type.bits)
        return scalar if lanes == 1 else f"{prefix}vec{lanes}"

    def _array(self, memory: Memory, stored: Type, lanes: int = 1) -> str:
        """An array of `stored` vectors over a memory."""
        if memory.space != "buffer":
            return self.name(memory)
        element = self._type(stored, lanes)
        qualifier = (
            "" if memory.aliased else "restrict " if memory.writable else "restrict readonly "
        )
        pointer = (
            f"{'Read' if 'readonly' in qualifier else 'Own' if qualifier else 'Any'}_{element}"
        )
        self._pointers[pointer] = (
            f"layout(buffer_reference, buffer_reference_align = 16) {qualifier}"
            f"buffer {pointer} {{ {element} at[]; }};"
        )
        return f"{pointer}({self.name(memory)}).at"

    def _element(self, memory: Memory, index: Instruction | None, stored: Type, lanes: int) -> str:
        array = self._array(memory, stored, lanes)
        if index is None:
            return array
        if memory.space == "shared" and lanes != memory.lanes:
            at = self.use(index)
            return f"{array}[{at} / {memory.lanes}u][{at} % {memory.lanes}u]"
        return f"{array}[{self.bare(index)}]"

    def declare(self, memory: Memory) -> None:
        length = "" if memory.length is None else f"[{memory.length // memory.lanes}]"
        self.line(f"{self._type(memory.type, memory.lanes)} {self.name(memory)}{length};")

    def store(self, statement: Store) -> None:
        value, stored = statement.value, statement.stored
        text = self.bare(value)
        if stored != value.type:
            text = f"{self._type(stored, value.lanes)}({text})"
        self.line(
            f"{self._element(statement.memory, statement.index, stored, value.lanes)} = {text};"
        )

    def loop_header(self, loop: Loop) -> str:
        self._extensions.add("GL_EXT_control_flow_attributes")
        counter = self.name(loop.counter)
        condition = "" if loop.count is None else f" {counter} < {self.use(loop.count)}"
        hint = "unroll" if loop.unroll else "dont_unroll"
        return f"[[{hint}]] for (uint {counter} = 0u;{condition}; {counter}++)"

    def barrier(self, statement: Barrier) -> None:
        if statement.scope == "subgroup":
            self._extensions.add("GL_KHR_shader_subgroup_basic")
        self.line("barrier();" if statement.scope == "workgroup" else "subgroupBarrier();")

    def define(self, value: Instruction) -> None:
        head = f"{self._type(value.type, value.lanes)} {self.name(value)}"
        match value.op:
            case TileLoad(memory, placement):
                self.line(f"{head};")
                self._transfer("Load", value, memory, placement)
            case TileMap(callee):
                self._extensions.add("GL_NV_cooperative_matrix2")
                first, *others = value.operands
                rest = "".join(f", {self.bare(x)}" for x in (*others, *callee.captured))
                self.line(f"{head};")
                function = self.name(callee) + rest
                self.line(
                    f"coopMatPerElementNV({self.name(value)}, {self.bare(first)}, {function});"
                )
            case TileReduce(callee):
                how = f"gl_CooperativeMatrixReduceRowNV, {self.name(callee)}"
                self.line(f"{head};")
                self.line(
                    f"coopMatReduceNV({self.name(value)}, {self.arguments(value.operands)}, {how});"
                )
            case Basic.TILE_EXCEEDS:
                self._extensions |= {
                    "GL_KHR_shader_subgroup_vote",
                    "GL_EXT_control_flow_attributes",
                }
                name, tile, limits = self.name(value), *map(self.use, value.operands)
                at = f"{name}_at"
                self.line(f"{head} = false;")
                self.line(f"[[unroll]] for (int {at} = 0; {at} < {tile}.length(); {at}++)")
                self.line(f"    {name} = any(bvec2({name}, {tile}[{at}] > {limits}[{at}]));")
                self.line(f"{name} = subgroupAny({name});")
            case Math.MULTIPLY_HIGH:
                self.line(f"{head}, {self.name(value)}_low;")
                results = f"{self.name(value)}, {self.name(value)}_low"
                self.line(f"umulExtended({self.arguments(value.operands)}, {results});")
            case _:
                # `precise` stops the driver from reordering or contracting the arithmetic.
                exact = _is_arithmetic(value)
                self.line(f"{'precise ' if exact else ''}{head} = {self.expression(value)};")

    def store_tile(self, statement: StoreTile) -> None:
        self._transfer("Store", statement.value, statement.memory, statement.placement)

    def _transfer(self, verb: str, tile: Instruction, memory: Memory, placement: Placement) -> None:
        array = self._array(memory, tile.dtype)
        offset, stride = self.use(placement.offset), self.use(placement.stride)
        if not placement.window:
            if memory.space == "shared":  # both count the array's own elements
                assert isinstance(memory.type, DType)
                ratio = memory.type.itemsize * memory.lanes // tile.dtype.itemsize
                offset, stride = f"{offset} / {ratio}u", f"{stride} / {ratio}u"
            order = f"gl_CooperativeMatrixLayout{'Column' if placement.transposed else 'Row'}Major"
            self.line(f"coopMat{verb}({self.bare(tile)}, {array}, {offset}, {stride}, {order});")
            return
        assert isinstance(tile.type, Tile)
        row, column, rows, columns = map(self.bare, placement.window)
        extents, spans = (
            [rows, columns],
            [f"{row}, {tile.type.rows}u", f"{column}, {tile.type.columns}u"],
        )
        if placement.transposed:
            extents, spans = extents[::-1], spans[::-1]
        clamp = "Constant" if placement.clamped else "Undefined"
        layout = f"createTensorLayoutNV(2, gl_CooperativeMatrixClampMode{clamp}NV)"
        layout = f"setTensorLayoutDimensionNV({layout}, {', '.join(extents)})"
        self.line(f"coopMat{verb}TensorNV({self.bare(tile)}, {array}, {offset},")
        self.line(f"    sliceTensorLayoutNV(setTensorLayoutStrideNV({layout}, {stride}, 1u),")
        view = ", createTensorViewNV(2, false, 1, 0)" if placement.transposed else ""
        self.line(f"    {', '.join(spans)}){view});")

    def expression(self, value: Instruction) -> str:
        operands, dtype = value.operands, value.dtype
        match op := value.op:
            case Constant():
                return self._literal(op.number, dtype)
            case Operator():
                symbol = _LOGICAL.get(op, op.value) if dtype is dtypes.bool else op.value
                return f"{self.use(operands[0])} {symbol} {self.use(operands[1])}"
            case Math():
                return self._math(op, value)
            case Basic():
                return self._basic(op, value)
            case Builtin():
                return self._builtin(op)
            case Load(memory, stored):
                text = self._element(memory, operands[0] if operands else None, stored, value.lanes)
                return text if stored == value.type else f"{self._type(dtype, value.lanes)}({text})"
            case Invoke(callee):
                return f"{self.name(callee)}({self.arguments(operands)})"
            case Atomic(memory, kind):
                if dtype.is_float or dtype.itemsize == 8:
                    self._extensions.add(
                        f"GL_EXT_shader_atomic_{'float' if dtype.is_float else 'int64'}"
                    )
                target, name = (
                    self._element(memory, operands[0], dtype, 1),
                    atomic_name(kind, "CompSwap"),
                )
                return f"atomic{name}({target}, {self.arguments(operands[1:])})"
            case Input() | TileLoad() | TileMap() | TileReduce():  # see `define`
                raise self.cannot_spell(value)

    def _builtin(self, which: Builtin) -> str:
        match which:
            case Builtin.THREAD:
                return "gl_LocalInvocationID.x"
            case Builtin.SUBGROUP:
                self._extensions.add("GL_KHR_shader_subgroup_basic")
                return "gl_SubgroupID"
            case Builtin.WORKGROUP_X:
                return "gl_WorkGroupID.x"
            case Builtin.WORKGROUP_Y:
                return "gl_WorkGroupID.y"
            case Builtin.GRID_WIDTH:
                return "gl_NumWorkGroups.x"

    def _math(self, op: Math, value: Instruction) -> str:
        listed = self.arguments(value.operands)
        match op:
            case Math.MIN | Math.MAX | Math.ABS | Math.FLOOR | Math.TRUNC:
                return f"{op.value}({listed})"
            case Math.FMA | Math.SQRT | Math.EXP2 | Math.LOG2:
                return f"{op.value}({listed})"
            case Math.RINT:
                return f"roundEven({listed})"
            case Math.RSQRT:
                return f"inversesqrt({listed})"
            case Math.LEADING_ZEROS:
                return f"uint(31 - findMSB({listed}))"
            case Math.ROUND_HALF:
                # NVIDIA drops a conversion that is undone at once. It cannot see that z is 0.
                pair = f"{self._type(dtypes.float16, 2)}({listed}, 0)"
                return f"float(unpackFloat2x16(packFloat2x16({pair}) ^ gl_WorkGroupID.z).x)"
            case Math.MULTIPLY_HIGH:  # see `define`
                raise self.cannot_spell(value)

    def _basic(self, op: Basic, value: Instruction) -> str:
        operands, dtype = value.operands, value.dtype
        match op:
            case Basic.NEGATE:
                return f"-{self.use(operands[0])}"
            case Basic.INVERT:
                return f"{'!' if dtype is dtypes.bool else '~'}{self.use(operands[0])}"
            case Basic.IS_NAN:
                return f"isnan({self.arguments(operands)})"
            case Basic.SELECT:
                return "{} ? {} : {}".format(*map(self.use, operands))
            case Basic.CONVERT | Basic.VECTOR:
                return f"{self._type(value.type, value.lanes)}({self.arguments(operands)})"
            case Basic.BITCAST:
                return self._bitcast(self.bare(operands[0]), operands[0].dtype, dtype)
            case Basic.LANE:
                return f"{self.use(operands[0])}[{self.bare(operands[1])}]"
            case Basic.PACK_HALVES:
                return f"packFloat2x16({self._type(dtypes.float16, 2)}({self.arguments(operands)}))"
            case Basic.UNPACK_HALF:
                self._type(dtypes.float16)
                return f"float(unpackFloat2x16({self.bare(operands[0])})[{self.bare(operands[1])}])"
            case Basic.DOT_PAIRS | Basic.TILE_EXCEEDS:
                raise self.cannot_spell(value)
            case Basic.SHUFFLE_XOR:
                self._extensions.add("GL_KHR_shader_subgroup_shuffle")
                return f"subgroupShuffleXor({self.arguments(operands)})"
            case Basic.TILE_FILL:
                return f"{self._type(value.type)}({self._type(dtype)}({self.arguments(operands)}))"
            case Basic.TILE_PRODUCT:
                return f"coopMatMulAdd({self.arguments(operands)})"

    def _bitcast(self, text: str, source: DType, result: DType) -> str:
        if source.is_float == result.is_float:
            return f"{self._type(result)}({text})"
        words = [self._type(dtype).removesuffix("_t") for dtype in (source, result)]
        return f"{words[0]}BitsTo{words[1].title()}({text})"

    def _literal(self, number: float, dtype: DType) -> str:
        self._type(dtype)
        if dtype is dtypes.bool:
            return "true" if number else "false"
        if dtype.is_integer:
            suffix = ("u" if dtype.kind == "uint" else "") + ("l" if dtype.itemsize == 8 else "")
            if number == dtype.lowest < 0:
                return f"({number + 1}{suffix} - 1{suffix})"
            return f"({number}{suffix})" if number < 0 else f"{number}{suffix}"
        text = float_literal(number, dtype)
        if isinstance(text, str):
            text += "lf" if dtype is dtypes.float64 else ""
            return f"({text})" if text.startswith("-") else text
        if dtype is dtypes.float32:
            return f"uintBitsToFloat({text:#x}u)"
        return f"packDouble2x32(uvec2({text & 0xFFFFFFFF:#x}u, {text >> 32:#x}u))"


class _MetalPrinter(_GlslPrinter):
    """Avoids `precise` and `umulExtended`, which become calls that Metal must not optimise.

    Safe math reorders nothing, but it still fuses a product with the sums that use it. That breaks
    whatever needs the rounded product: a rounding error that is kept, or `x * s - max(x * s)`.
    So each product is itself an fma, which costs the same. Adding -0 changes no value, and the
    compiler cannot drop it, since it does not know that z is 0.
    """

    # SPIRV-Cross keeps our names, and one such as `rsqrt` would hide Metal's function.
    reserved = None

    def __init__(self, program: Program, float_modes: Sequence[FloatMode], safe_math: bool) -> None:
        super().__init__(program, float_modes)
        self._safe_math = safe_math

    def define(self, value: Instruction) -> None:
        if value.op is Math.MULTIPLY_HIGH:
            a, b = (f"{self._type(dtypes.uint64)}({self.bare(x)})" for x in value.operands)
            text = f"uint({a} * {b} >> 32)"
        elif _is_arithmetic(value) and value.op is Operator.MULTIPLY:
            minus_zero = "uintBitsToFloat(0x80000000u ^ gl_WorkGroupID.z)"
            text = f"fma({self.arguments(value.operands)}, {minus_zero})"
        elif _is_arithmetic(value) and self._safe_math:
            text = self.expression(value)
        else:
            super().define(value)
            return
        self.line(f"{self._type(value.type, value.lanes)} {self.name(value)} = {text};")
