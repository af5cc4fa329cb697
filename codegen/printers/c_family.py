"""The common part of the printers for OpenCL C and CUDA C++.

Half-precision numbers are moved as 16-bit words, so no half type is needed. Signed arithmetic goes
through unsigned types, because the kernel IR wraps around where C leaves overflow undefined.
"""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import ClassVar

from lazyml.codegen.kernel_ir.operations import (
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
from lazyml.codegen.printers.base import Printer, float_literal
from lazyml.ir import dtypes
from lazyml.ir.dtypes import DType

_TYPES = {
    dtypes.bool: "bool",
    dtypes.int8: "char",
    dtypes.uint8: "uchar",
    dtypes.int16: "short",
    dtypes.uint16: "ushort",
    dtypes.int32: "int",
    dtypes.uint32: "uint",
    dtypes.int64: "long",
    dtypes.uint64: "ulong",
    dtypes.float16: "ushort",
    dtypes.bfloat16: "ushort",
    dtypes.float32: "float",
    dtypes.float64: "double",
}
_UNSIGNED = {dtypes.int32: dtypes.uint32, dtypes.int64: dtypes.uint64}
_WRAPPING = (Operator.ADD, Operator.SUBTRACT, Operator.MULTIPLY, Operator.SHIFT_LEFT)
_LOGICAL = {Operator.AND: "&&", Operator.OR: "||", Operator.XOR: "!="}


def entry_point(name: str) -> str:
    """The name of a kernel's function. A bare one, such as `exp`, could be a built-in's."""
    return f"{name}_kernel"


class CPrinter(Printer):
    #: What goes before a function, and before a pointer into each memory space.
    function_qualifier: str
    spaces: ClassVar[dict[str, str]]
    #: The names of two functions that C itself lacks.
    leading_zeros: str
    multiply_high: str
    #: The suffix of a 64-bit literal.
    long_suffix: str

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        #: Definitions that go before the program's own, in the order in which they were needed.
        self.preamble: dict[str, str] = {}
        self.uses_doubles = False

    @abc.abstractmethod
    def header(self) -> list[str]:
        """The first lines. They are asked for last, when it is known what the kernel uses."""

    @abc.abstractmethod
    def signature(self) -> tuple[str, list[str]]:
        """The head of the kernel's function, and the lines with which its body starts."""

    @abc.abstractmethod
    def builtin(self, which: Builtin) -> str: ...

    @abc.abstractmethod
    def vector(self, dtype: DType, lanes: Sequence[str]) -> str: ...

    @abc.abstractmethod
    def bitcast(self, text: str, source: DType, result: DType) -> str:
        """Reinterpret a float as an integer, or an integer as a float."""

    @abc.abstractmethod
    def from_half(self, bits: str) -> str: ...

    @abc.abstractmethod
    def to_half(self, number: str) -> str: ...

    @abc.abstractmethod
    def atomic(
        self, kind: AtomicKind, dtype: DType, pointer: str, operands: Sequence[str]
    ) -> str: ...

    def _print_subroutines(self) -> None:
        for callee in self.program.subroutines:
            listed = ", ".join(f"{self.typed(p)} {self.name(p)}" for p in callee.parameters)
            result = self.type(callee.result, callee.lanes)
            self.block(
                f"{self.function_qualifier}{result} {self.name(callee)}({listed})", callee.body
            )
            self.line()

    def library(self) -> str:
        """The source of the program's subroutines alone, for a user's kernel to call."""
        self._print_subroutines()
        return "\n".join([*self.header(), *self.preamble.values(), *self.lines])

    def source(self) -> str:
        program = self.program
        self._print_subroutines()
        head, first_lines = self.signature()
        start = len(self.lines) + 1
        self.block(head, program.body)
        self.lines[start:start] = [f"    {line}" for line in first_lines]
        definitions = [f"{text}\n" for text in self.preamble.values()]
        return "\n".join(
            [f"// {program.comment}", *self.header(), "", *definitions, *self.lines, ""]
        )

    def helper(self, name: str, result: str, parameters: str, *body: str) -> str:
        """Define a small function once, and return its name."""
        lines = "".join(f"    {line}\n" for line in body)
        self.preamble.setdefault(
            name, f"{self.function_qualifier}{result} {name}({parameters}) {{\n{lines}}}"
        )
        return name

    def type(self, type: Type, lanes: int = 1) -> str:
        assert isinstance(type, DType)
        self.uses_doubles |= type is dtypes.float64
        return _TYPES[type] if lanes == 1 else f"{_TYPES[type]}{lanes}"

    def typed(self, value: Instruction) -> str:
        return self.type(value.type, value.lanes)

    def pointer_type(self, memory: Memory, stored: Type, lanes: int = 1) -> str:
        constant = "" if memory.writable else "const "
        return f"{self.spaces[memory.space]}{constant}{self.type(stored, lanes)}*"

    def pointer(self, memory: Memory, stored: Type, lanes: int = 1) -> str:
        """A pointer to a memory, cast to vectors of `lanes` elements of type `stored`."""
        if stored == memory.type and (lanes == 1 or memory.space == "local"):
            return self.name(memory)
        return f"(({self.pointer_type(memory, stored, lanes)}){self.name(memory)})"

    def _element(self, memory: Memory, index: Instruction | None, stored: Type, lanes: int) -> str:
        if index is None:
            return self.name(memory)
        return f"{self.pointer(memory, stored, lanes)}[{self.bare(index)}]"

    def _converted(self, text: str, source: Type, result: Type, lanes: int) -> str:
        """Convert from a type in memory to its register type, or back."""
        if source == result:
            return text
        assert isinstance(source, DType) and isinstance(result, DType)
        if lanes > 1:
            parts = [self._converted(f"v.{lane}", source, result, 1) for lane in "xyzw"[:lanes]]
            function = self.helper(
                f"{source}_to_{result}_x{lanes}",
                self.type(result, lanes),
                f"{self.type(source, lanes)} v",
                f"return {self.vector(result, parts)};",
            )
            return f"{function}({text})"
        if dtypes.float16 in (source, result):
            return self.from_half(text) if source is dtypes.float16 else self.to_half(text)
        return f"({self.type(result)})({text})"

    def declare(self, memory: Memory) -> None:
        length = "" if memory.length is None else f"[{memory.length // memory.lanes}]"
        self.line(f"{self.type(memory.type, memory.lanes)} {self.name(memory)}{length};")

    def store(self, statement: Store) -> None:
        value, stored = statement.value, statement.stored
        target = self._element(statement.memory, statement.index, stored, value.lanes)
        self.line(
            f"{target} = {self._converted(self.bare(value), value.type, stored, value.lanes)};"
        )

    def loop_header(self, loop: Loop) -> str:
        self.line("#pragma unroll" if loop.unroll else "#pragma unroll 1")
        counter = self.name(loop.counter)
        condition = "" if loop.count is None else f" {counter} < {self.use(loop.count)}"
        return f"for (uint {counter} = 0u;{condition}; {counter}++)"

    def define(self, value: Instruction) -> None:
        self.line(f"{self.typed(value)} {self.name(value)} = {self.expression(value)};")

    def math_function(self, name: str, dtype: DType) -> str:
        return name

    def pack_halves(self, low: str, high: str) -> str:
        return f"((uint){self.to_half(low)} | (uint){self.to_half(high)} << 16)"

    def expression(self, value: Instruction) -> str:
        operands, dtype = value.operands, value.dtype
        match op := value.op:
            case Constant():
                return self._literal(op.number, dtype)
            case Operator():
                left, right = map(self.use, operands)
                if dtype in _UNSIGNED and op in _WRAPPING:
                    return self._wrapping(left, op.value, right, dtype)
                symbol = _LOGICAL.get(op, op.value) if dtype is dtypes.bool else op.value
                return f"{left} {symbol} {right}"
            case Math():
                return self._math(op, value)
            case Basic():
                return self._basic(op, value)
            case Builtin():
                return self.builtin(op)
            case Load(memory, stored):
                text = self._element(memory, operands[0] if operands else None, stored, value.lanes)
                return self._converted(text, stored, value.type, value.lanes)
            case Invoke(callee):
                return f"{self.name(callee)}({self.arguments(operands)})"
            case Atomic(memory, kind):
                pointer = f"{self.pointer(memory, dtype)} + {self.use(operands[0])}"
                return self.atomic(kind, dtype, pointer, [self.bare(x) for x in operands[1:]])
            case Input() | TileLoad() | TileMap() | TileReduce():
                raise self.cannot_spell(value)

    def _math(self, op: Math, value: Instruction) -> str:
        operands, dtype = value.operands, value.dtype
        match op:
            case Math.MIN | Math.MAX | Math.ABS if dtype.is_float:
                name = self.math_function(f"f{op.value}", dtype)
            case Math.MIN | Math.MAX:
                name = op.value
            case Math.ABS if dtype in _UNSIGNED:
                x = self.use(operands[0])
                return f"{x} < 0 ? {self._wrapping('0', '-', x, dtype)} : {x}"
            case Math.ABS:
                return self.bare(operands[0])
            case (
                Math.FLOOR
                | Math.TRUNC
                | Math.RINT
                | Math.FMA
                | Math.SQRT
                | Math.RSQRT
                | Math.EXP2
                | Math.LOG2
            ):
                name = self.math_function(op.value, dtype)
            case Math.LEADING_ZEROS:
                name = self.leading_zeros
            case Math.MULTIPLY_HIGH:
                name = self.multiply_high
            case Math.ROUND_HALF:
                return self.from_half(self.to_half(self.bare(operands[0])))
        return f"{name}({self.arguments(operands)})"

    def _basic(self, op: Basic, value: Instruction) -> str:
        operands, dtype = value.operands, value.dtype
        match op:
            case Basic.NEGATE if dtype in _UNSIGNED:
                return self._wrapping("0", "-", self.use(operands[0]), dtype)
            case Basic.NEGATE:
                return f"-{self.use(operands[0])}"
            case Basic.INVERT:
                return f"{'!' if dtype is dtypes.bool else '~'}{self.use(operands[0])}"
            case Basic.IS_NAN:
                return f"(bool)isnan({self.arguments(operands)})"
            case Basic.SELECT:
                return "{} ? {} : {}".format(*map(self.use, operands))
            case Basic.BITCAST if operands[0].dtype.is_float != dtype.is_float:
                return self.bitcast(self.bare(operands[0]), operands[0].dtype, dtype)
            case Basic.CONVERT | Basic.BITCAST:
                return f"({self.type(dtype)}){self.use(operands[0])}"
            case Basic.VECTOR:
                return self.vector(dtype, [self.bare(lane) for lane in operands])
            case Basic.LANE:
                return self._lane(*operands)
            case Basic.PACK_HALVES:
                return self.pack_halves(*map(self.bare, operands))
            case Basic.UNPACK_HALF:
                return self.from_half("(ushort)({} >> 16u * {})".format(*map(self.use, operands)))
            case (
                Basic.DOT_PAIRS
                | Basic.SHUFFLE_XOR
                | Basic.TILE_FILL
                | Basic.TILE_PRODUCT
                | Basic.TILE_EXCEEDS
            ):
                raise self.cannot_spell(value)

    def _wrapping(self, left: str, op: str, right: str, dtype: DType) -> str:
        unsigned = self.type(_UNSIGNED[dtype])
        return f"({self.type(dtype)})(({unsigned}){left} {op} ({unsigned}){right})"

    def _lane(self, vector: Instruction, lane: Instruction) -> str:
        if lane.constant is not None:
            return f"{self.use(vector)}.{'xyzw'[int(lane.constant)]}"
        # Vectors cannot be indexed. The choice folds away once the loop over lanes is unrolled.
        *others, last = list("xyzw"[: vector.lanes])
        choice = "".join(f"at == {at}u ? v.{name} : " for at, name in enumerate(others))
        function = self.helper(
            f"lane_of_{self.typed(vector)}",
            self.type(vector.type),
            f"{self.typed(vector)} v, uint at",
            f"return {choice}v.{last};",
        )
        return f"{function}({self.arguments((vector, lane))})"

    def _literal(self, number: float, dtype: DType) -> str:
        if dtype is dtypes.bool:
            return "true" if number else "false"
        wide = self.long_suffix if dtype.itemsize == 8 else ""
        if dtype.is_integer:
            suffix = ("u" if dtype.kind == "uint" else "") + wide
            if number == dtype.lowest < 0:
                return f"({number + 1}{suffix} - 1{suffix})"
            return f"({number}{suffix})" if number < 0 else f"{number}{suffix}"
        self.type(dtype)
        text = float_literal(number, dtype)
        if isinstance(text, int):
            return self.bitcast(
                f"{text:#x}u{wide}", dtypes.uint64 if wide else dtypes.uint32, dtype
            )
        text += "" if wide else "f"
        return f"({text})" if text.startswith("-") else text
