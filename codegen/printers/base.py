"""What the printers of C-like languages share: names, nesting, and which values get a line."""

from __future__ import annotations

import abc
import itertools
import math
import re
import sys
from collections import Counter

import numpy as np

from lazyml.codegen.kernel_ir.operations import AtomicKind, Basic, Builtin, Constant, Math, Operator
from lazyml.codegen.kernel_ir.program import (
    AwaitCopies,
    Barrier,
    Block,
    Break,
    CommitCopies,
    Copy,
    Declare,
    Define,
    If,
    Instruction,
    Loop,
    Prefetch,
    Program,
    Return,
    Statement,
    Store,
    StoreTile,
    Subroutine,
    operands_of,
    walk,
)
from lazyml.codegen.kernel_ir.types import Memory, Tile
from lazyml.ir.dtypes import DType

#: Operations that may be written inside the one expression that uses them.
_NESTABLE = frozenset(
    {*Operator, Math.MIN}
    | {Basic.CONVERT, Basic.BITCAST, Basic.LANE, Basic.VECTOR, Basic.INVERT, Basic.IS_NAN}
)
_ARGUMENT = re.compile(r"(in|out|scalar|size)\d+|index_fault")


def float_literal(number: float, dtype: DType) -> str | int:
    """The shortest text that reads back as the same number; or its bits, where none is safe.

    Compilers flush or refuse subnormal literals, and have none for infinities and NaN.
    """
    with np.errstate(over="ignore"):
        rounded = dtype.dtype.type(number)
    if not math.isfinite(rounded) or 0 < abs(rounded) < np.finfo(rounded).tiny:
        return int.from_bytes(rounded.tobytes(), sys.byteorder)
    # Some compilers read every literal as a double first.
    return (
        str(rounded) if dtype.dtype.type(float(str(rounded))) == rounded else repr(float(rounded))
    )


def atomic_name(kind: AtomicKind, compare_swap: str) -> str:
    """The end of an atomic function's name, on which languages agree but for `compare_swap`."""
    match kind:
        case AtomicKind.ADD | AtomicKind.AND | AtomicKind.OR:
            return kind.name.title()
        case AtomicKind.MAXIMUM:
            return "Max"
        case AtomicKind.MINIMUM:
            return "Min"
        case AtomicKind.COMPARE_SWAP:
            return compare_swap


class Printer(abc.ABC):
    """Walks a program's statements. A subclass spells each kind, and the expressions in them."""

    #: Words that a generated name must not be. None stands for a language with too many to list,
    #: in which every name but an argument's gets a number.
    reserved: frozenset[str] | None = None

    def __init__(self, program: Program) -> None:
        self.program = program
        self.lines: list[str] = []
        self._depth = 0
        self._names: dict[object, str] = {}
        self._taken: Counter[str] = Counter()
        self._nested: set[Instruction] = set()
        for block in (*(callee.body for callee in program.subroutines), program.body):
            self._find_nested(block)
        for callee in program.subroutines:
            self._nested.difference_update(callee.captured)

    def _find_nested(self, block: Block) -> None:
        """Pick the values that get no line of their own, but are written where they are used."""
        statements = walk(block)
        uses = Counter(itertools.chain.from_iterable(map(operands_of, statements)))
        depth: dict[Instruction, int] = {}
        for value in (statement.value for statement in statements if isinstance(statement, Define)):
            op = value.op
            if (
                value.name
                or uses[value] != 1
                or op not in _NESTABLE
                or isinstance(value.type, Tile)
            ):
                continue
            # Floating-point arithmetic gets a line each, which is where it is marked exact.
            if value.type.is_float and isinstance(op, (Operator, Math)):
                continue
            level = 1 + max([depth.get(operand, 0) for operand in value.operands])
            if level <= 4:
                self._nested.add(value)
                depth[value] = level

    def name(self, thing: Instruction | Memory | Subroutine) -> str:
        """A name in the source that nothing else has, made from the thing's own."""
        if thing not in self._names:
            word = re.sub(r"[^A-Za-z0-9]+", "_", thing.name or "t").strip("_")
            self._taken[word] += 1
            free = _ARGUMENT.fullmatch(word) if self.reserved is None else word not in self.reserved
            plain = self._taken[word] == 1 and free and word != "t"
            self._names[thing] = word if plain else f"{word}_{self._taken[word]}"
        return self._names[thing]

    def line(self, text: str = "") -> None:
        self.lines.append("    " * self._depth + text if text else "")

    def block(self, header: str, block: Block) -> None:
        self.line(f"{header} {{")
        self._depth += 1
        for statement in block.statements:
            self.statement(statement)
        self._depth -= 1
        self.line("}")

    def statement(self, statement: Statement) -> None:
        match statement:
            case Define():
                if statement.value not in self._nested:
                    self.define(statement.value)
            case Declare(memory):
                self.declare(memory)
            case Store():
                self.store(statement)
            case StoreTile():
                self.store_tile(statement)
            case Copy() | CommitCopies() | AwaitCopies():
                self.copy(statement)
            case Loop():
                self.block(self.loop_header(statement), statement.body)
            case If(condition, then, otherwise):
                self.block(f"if ({self.bare(condition)})", then)
                if otherwise is not None:
                    self.lines.pop()
                    self.block("} else", otherwise)
            case Barrier():
                self.barrier(statement)
            case Prefetch():
                pass  # a GPU hides the wait behind its other threads
            case Break():
                self.line("break;")
            case Return(value):
                self.line("return;" if value is None else f"return {self.bare(value)};")

    def use(self, value: Instruction) -> str:
        """The text of a value as an operator's operand, in parentheses if it needs them."""
        text = self.bare(value)
        return f"({text})" if value in self._nested and isinstance(value.op, Operator) else text

    def bare(self, value: Instruction) -> str:
        """The text of a value where parentheses are not needed."""
        if value in self._nested or isinstance(value.op, (Constant, Builtin)):
            return self.expression(value)
        return self.name(value)

    def arguments(self, values: tuple[Instruction, ...]) -> str:
        return ", ".join(map(self.bare, values))

    def cannot_spell(self, value: Instruction) -> NotImplementedError:
        """The error for an operation that this language has no expression for."""
        return NotImplementedError(f"{type(self).__name__} has no expression for {value.op}")

    @abc.abstractmethod
    def source(self) -> str:
        """The whole program."""

    @abc.abstractmethod
    def expression(self, value: Instruction) -> str: ...

    @abc.abstractmethod
    def define(self, value: Instruction) -> None: ...

    @abc.abstractmethod
    def declare(self, memory: Memory) -> None: ...

    @abc.abstractmethod
    def store(self, statement: Store) -> None: ...

    @abc.abstractmethod
    def loop_header(self, loop: Loop) -> str: ...

    @abc.abstractmethod
    def barrier(self, statement: Barrier) -> None: ...

    def store_tile(self, statement: StoreTile) -> None:
        raise NotImplementedError("this language has no tiles")

    def copy(self, statement: Copy | CommitCopies | AwaitCopies) -> None:
        raise NotImplementedError("this language has no asynchronous copies")
