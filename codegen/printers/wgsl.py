"""WGSL, for programs that have been through `passes.adapt_to_wgsl`.

Buffer `n` is binding `n`, if it is used. All are writable, because one dispatch cannot both read
and write ranges of one allocation otherwise. The uniform block of arguments follows them.

WGSL lets compilers reorder floating-point arithmetic and assume that it is finite. Each result is
therefore passed through `exact`, an exclusive or with a zero that only the host knows to be zero.
"""

from __future__ import annotations

from lazyml.codegen.kernel_ir.operations import (
    SHIFTS,
    Atomic,
    AtomicKind,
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
    Define,
    Instruction,
    Invoke,
    Loop,
    Program,
    Store,
    TileLoad,
    TileMap,
    TileReduce,
)
from lazyml.codegen.kernel_ir.types import Memory, Type
from lazyml.codegen.printers.base import Printer, atomic_name, float_literal
from lazyml.ir import dtypes
from lazyml.ir.dtypes import DType
from lazyml.ir.sizes import ceil_div

#: The name of each type, and the suffix of its literals.
_TYPES: dict[Type, tuple[str, str]] = {
    dtypes.bool: ("bool", ""),
    dtypes.int32: ("i32", "i"),
    dtypes.uint32: ("u32", "u"),
    dtypes.int64: ("i64", "li"),
    dtypes.uint64: ("u64", "lu"),
    dtypes.float32: ("f32", "f"),
    dtypes.float64: ("f64", "lf"),
}
#: A compiler would simplify these if it saw a float zero, or one float twice, among the operands.
_SIMPLIFIED = frozenset(
    {Operator.ADD, Operator.SUBTRACT, Operator.MULTIPLY, Operator.DIVIDE, Math.FMA}
    | {Operator.EQUAL, Operator.NOT_EQUAL, Operator.LESS_EQUAL}
)
_MULTIPLY_HIGH = """fn multiply_high(a: u32, b: u32) -> u32 {
    let middle = (a >> 16u) * (b & 0xffffu) + (((a & 0xffffu) * (b & 0xffffu)) >> 16u);
    let other = (a & 0xffffu) * (b >> 16u) + (middle & 0xffffu);
    return (a >> 16u) * (b >> 16u) + (middle >> 16u) + (other >> 16u);
}"""


def print_wgsl(program: Program) -> str:
    return _WgslPrinter(program).source()


def bindings(program: Program) -> tuple[int, ...]:
    """The positions of the buffers that need binding."""
    used = set()
    for statement in program.statements():
        access = statement.value.op if isinstance(statement, Define) else statement
        if isinstance(access, (Store, Load, Atomic)):
            used.add(access.memory)
    return tuple(
        {memory: at for at, memory in enumerate(program.buffers) if memory in used}.values()
    )


def _type(type: Type, lanes: int = 1) -> str:
    return _TYPES[type][0] if lanes == 1 else f"vec{lanes}<{_TYPES[type][0]}>"


def _bits(dtype: DType) -> DType:
    return dtypes.uint64 if dtype.itemsize == 8 else dtypes.uint32


def _widens_to_other_kind(source: DType, result: DType) -> bool:
    return {source.kind, result.kind} == {"int", "uint"} and source.itemsize < result.itemsize


class _WgslPrinter(Printer):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self._atomic = {x.op.memory for x in program.instructions() if isinstance(x.op, Atomic)}
        self._helpers: dict[str, str] = {}
        self._in_subroutine = False

    def source(self) -> str:
        program = self.program
        self.line("struct Arguments {")
        self.line(f"    @size({8 * len(program.buffers)}) zero: u32,")
        for value in program.arguments:
            self.line(f"    @size(8) {self.name(value)}: {_type(value.type, value.lanes)},")
        self.line("}")
        self.line(f"@group(0) @binding({len(program.buffers)}) var<uniform> arguments: Arguments;")
        for at in bindings(program):
            buffer = program.buffers[at]
            self.line(
                f"@group(0) @binding({at}) var<storage, read_write> "
                f"{self.name(buffer)}: array<{self._element_type(buffer)}>;"
            )
        for array in program.shared:
            count = ceil_div(array.length or 1, array.lanes)
            self.line(
                f"var<workgroup> {self.name(array)}: array<{self._element_type(array)}, {count}>;"
            )
        self._in_subroutine = True
        for callee in program.subroutines:
            listed = ", ".join(f"{self.name(p)}: {_type(p.type)}" for p in callee.parameters)
            result = _type(callee.result, callee.lanes)
            self.line()
            self.block(f"fn {self.name(callee)}({listed}) -> {result}", callee.body)
        self._in_subroutine = False
        self.line()
        self.line(f"@compute @workgroup_size({program.workgroup_size})")
        self.line("fn main(")
        self.line("    @builtin(local_invocation_index) thread: u32,")
        self.line("    @builtin(workgroup_id) group: vec3<u32>,")
        self.line("    @builtin(num_workgroups) grid: vec3<u32>,")
        self.block(")", program.body)
        helpers = [f"\n{text}" for text in self._helpers.values()]
        return "\n".join([f"// {program.comment}", *self.lines, *helpers, ""])

    def _element_type(self, memory: Memory) -> str:
        name = _type(memory.type, memory.lanes)
        return f"atomic<{name}>" if memory in self._atomic else name

    def _element(self, memory: Memory, index: Instruction | None) -> str:
        return self.name(memory) + ("" if index is None else f"[{self.bare(index)}]")

    def _helper(self, name: str, dtype: DType, result: DType, body: str, operand: str) -> str:
        """A call of a function of one `x`."""
        name = f"{name}_{_type(dtype)}"
        self._helpers[name] = (
            f"fn {name}(x: {_type(dtype)}) -> {_type(result)} {{ return {body}; }}"
        )
        return f"{name}({operand})"

    def _exact(self, text: str, dtype: DType) -> str:
        bits = _type(_bits(dtype))
        body = f"bitcast<{_type(dtype)}>(bitcast<{bits}>(x) ^ {bits}(arguments.zero))"
        return self._helper("exact", dtype, dtype, body, text)

    def bare(self, value: Instruction) -> str:
        if value.op is Input.ARGUMENT:
            return f"arguments.{self.name(value)}"
        return super().bare(value)

    def use(self, value: Instruction) -> str:
        text = super().use(value)
        return f"({text})" if value in self._nested and value.op is Basic.INVERT else text

    def declare(self, memory: Memory) -> None:
        name, length = _type(memory.type, memory.lanes), memory.length
        whole = name if length is None else f"array<{name}, {length // memory.lanes}>"
        self.line(f"var {self.name(memory)}: {whole};")

    def store(self, statement: Store) -> None:
        target, value = self._element(statement.memory, statement.index), self.bare(statement.value)
        atomic = statement.memory in self._atomic
        self.line(f"atomicStore(&{target}, {value});" if atomic else f"{target} = {value};")

    def loop_header(self, loop: Loop) -> str:
        counter = self.name(loop.counter)
        condition = "" if loop.count is None else f" {counter} < {self.use(loop.count)}"
        return f"for (var {counter} = 0u;{condition}; {counter}++)"

    def barrier(self, statement: Barrier) -> None:
        self.line("workgroupBarrier();")

    def define(self, value: Instruction) -> None:
        name = self.name(value)
        if isinstance(value.op, Atomic) and value.op.kind is AtomicKind.COMPARE_SWAP:
            index, expected, wanted = value.operands
            target, guess = self._element(value.op.memory, index), self.use(expected)
            # The only exchange that WGSL has may fail though it finds what was expected.
            self.line(f"var {name}: {_type(value.type)};")
            exchange = f"atomicCompareExchangeWeak(&{target}, {guess}, {self.bare(wanted)})"
            self.line("loop {")
            self.line(f"    let tried = {exchange};")
            self.line(f"    {name} = tried.old_value;")
            self.line(f"    if (tried.exchanged || {name} != {guess}) {{ break; }}")
            self.line("}")
            return
        text = self.expression(value)
        # Outside functions, `fma` only accumulates sums, whose order is free.
        if value.dtype.is_float and (
            isinstance(value.op, Operator) or (value.op is Math.FMA and self._in_subroutine)
        ):
            text = self._exact(text, value.dtype)
        self.line(f"let {name} = {text};")

    def _operands(self, value: Instruction) -> list[str]:
        """The text of each operand, wrapped in a call where a compiler would wrongly fold it."""
        operands, op = value.operands, value.op
        texts = [self.use(operand) for operand in operands]
        all_constant = all(isinstance(x.op, Constant) for x in operands) and op is not Basic.VECTOR
        for at, x in enumerate(operands):
            is_zero = x.constant == 0
            if x.dtype.is_float and op in _SIMPLIFIED:
                repeated = x in operands[:at] and op is not Operator.MULTIPLY
                if repeated or (is_zero and value.dtype.is_float):
                    texts[at] = self._exact(texts[at], x.dtype)
            # Overflow and division by zero are compile errors in a constant expression.
            zero_divisor = is_zero and at == 1 and op in (Operator.DIVIDE, Operator.REMAINDER)
            if zero_divisor or (all_constant and at == 0):
                texts[at] = self._helper("late", x.dtype, x.dtype, "x", texts[at])
        return texts

    def expression(self, value: Instruction) -> str:
        operands = value.operands
        match op := value.op:
            case Constant():
                return self._literal(op.number, value.dtype)
            case Operator():
                return self._operator(op, value)
            case Math():
                return self._math(op, value)
            case Basic():
                return self._basic(op, value)
            case Builtin():
                return self._builtin(op, value)
            case Load(memory):
                text = self._element(memory, operands[0] if operands else None)
                return f"atomicLoad(&{text})" if memory in self._atomic else text
            case Atomic(memory, kind):
                target, name = (
                    self._element(memory, operands[0]),
                    atomic_name(kind, "CompareExchangeWeak"),
                )
                return f"atomic{name}(&{target}, {self.arguments(operands[1:])})"
            case Invoke(callee):
                return f"{self.name(callee)}({self.arguments(operands)})"
            case Input() | TileLoad() | TileMap() | TileReduce():
                raise self.cannot_spell(value)

    def _builtin(self, which: Builtin, value: Instruction) -> str:
        match which:
            case Builtin.THREAD:
                return "thread"
            case Builtin.SUBGROUP:
                raise self.cannot_spell(value)
            case Builtin.WORKGROUP_X:
                return "group.x"
            case Builtin.WORKGROUP_Y:
                return "group.y"
            case Builtin.GRID_WIDTH:
                return "grid.x"

    def _math(self, op: Math, value: Instruction) -> str:
        listed = ", ".join(self._operands(value))
        match op:
            case Math.MIN | Math.MAX | Math.ABS | Math.FLOOR | Math.TRUNC:
                return f"{op.value}({listed})"
            case Math.FMA | Math.SQRT | Math.EXP2 | Math.LOG2:
                return f"{op.value}({listed})"
            case Math.RINT:
                return f"round({listed})"
            case Math.RSQRT:
                return f"inverseSqrt({listed})"
            case Math.LEADING_ZEROS:
                return f"countLeadingZeros({listed})"
            case Math.MULTIPLY_HIGH:
                self._helpers["multiply_high"] = _MULTIPLY_HIGH
                return f"multiply_high({listed})"
            case Math.ROUND_HALF:  # `passes/halves.py` replaces it
                raise self.cannot_spell(value)

    def _basic(self, op: Basic, value: Instruction) -> str:
        operands, dtype, texts = value.operands, value.dtype, self._operands(value)
        listed = ", ".join(texts)
        match op:
            case Basic.NEGATE if dtype.kind == "uint":
                return f"{self._literal(0, dtype)} - {listed}"
            case Basic.NEGATE:
                return f"-{listed}"
            case Basic.INVERT:
                return f"{'!' if dtype is dtypes.bool else '~'}{listed}"
            case Basic.SELECT:
                if dtype.is_float and operands[0].op in (Operator.LESS, Operator.LESS_EQUAL):
                    # Or a driver makes `min` of it, which drops a NaN.
                    texts[1] = self._exact(texts[1], dtype)
                return "select({2}, {1}, {0})".format(*texts)
            case Basic.CONVERT if _widens_to_other_kind(operands[0].dtype, dtype):
                # naga would extend it by the sign of the result.
                wide = dtypes.int64 if dtype is dtypes.uint64 else dtypes.uint64
                return f"bitcast<{_type(dtype)}>({_type(wide)}({listed}))"
            case Basic.CONVERT | Basic.VECTOR:
                return f"{_type(dtype, value.lanes)}({listed})"
            case Basic.BITCAST:
                return f"bitcast<{_type(dtype)}>({listed})"
            case Basic.LANE:
                return "{}[{}]".format(*texts)
            case Basic.IS_NAN:
                source, bits = operands[0].dtype, _bits(operands[0].dtype)
                infinity = self._literal(int(float_literal(float("inf"), source)) << 1, bits)
                body = f"(bitcast<{_type(bits)}>(x) << 1u) > {infinity}"
                return self._helper("is_nan", source, dtypes.bool, body, listed)
            case (
                Basic.PACK_HALVES
                | Basic.UNPACK_HALF
                | Basic.DOT_PAIRS
                | Basic.SHUFFLE_XOR
                | Basic.TILE_FILL
                | Basic.TILE_PRODUCT
                | Basic.TILE_EXCEEDS
            ):
                raise self.cannot_spell(value)

    def _operator(self, op: Operator, value: Instruction) -> str:
        (first, second), (left, right) = value.operands, self._operands(value)
        if op in SHIFTS and second.constant is not None:
            right = f"{second.constant % first.dtype.bits}u"
        elif op in SHIFTS and second.dtype is not dtypes.uint32:
            right = f"u32({right})"
        elif first.dtype.is_float and op is Operator.NOT_EQUAL:
            return f"!({left} == {right})"  # `!=` may be false for NaN
        elif value.dtype is dtypes.bool and op is Operator.XOR:
            op = Operator.NOT_EQUAL
        # Bare, `a < b, c > d` among arguments would read as a template.
        return f"({left} < {right})" if op is Operator.LESS else f"{left} {op.value} {right}"

    def _literal(self, number: float, dtype: DType) -> str:
        if dtype is dtypes.bool:
            return "true" if number else "false"
        suffix = _TYPES[dtype][1]
        if dtype.is_integer and number == dtype.lowest < 0:
            return f"({number + 1}{suffix} - 1{suffix})"
        text = str(number) if dtype.is_integer else float_literal(number, dtype)
        if isinstance(text, int):
            bits = _bits(dtype)
            hidden = f"{self._literal(text, bits)} ^ {_type(bits)}(arguments.zero)"
            return f"bitcast<{_type(dtype)}>({hidden})"
        return f"({text}{suffix})" if text.startswith("-") else f"{text}{suffix}"
