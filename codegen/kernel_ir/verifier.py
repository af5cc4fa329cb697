"""Checks that a program is well formed. It runs after the template, and again after the passes.

A driver would refuse some malformed programs with a message about the generated text. Others, such
as one with a barrier that only some threads reach, it would compile and run wrongly.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NoReturn

from lazyml.codegen.kernel_ir import type_rules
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
    Invoke,
    Loop,
    Prefetch,
    Program,
    Return,
    Statement,
    Store,
    StoreTile,
    Subroutine,
    TileLoad,
    TileMap,
    TileReduce,
    operands_of,
)
from lazyml.codegen.kernel_ir.types import Memory, Tile

_NEED_SUBGROUPS = frozenset(
    {Builtin.SUBGROUP, Basic.SHUFFLE_XOR, Basic.TILE_PRODUCT, Basic.TILE_EXCEEDS}
)
_DIFFER_BY_THREAD = frozenset({Builtin.THREAD, Builtin.SUBGROUP})


class MalformedProgramError(AssertionError):
    """A fault in lazyml's code generator, never in the user's program."""


def verify(program: Program) -> None:
    """Raise `MalformedProgramError` at the first statement that breaks a rule of the kernel IR."""
    closures: set[Subroutine] = set()
    _Body(program, None, closures).check()
    for subroutine in reversed(program.subroutines):  # callers first, since they find closures
        _Body(program, subroutine, closures).check()


class _Body:
    """Walks the body of the kernel, or of one subroutine, keeping track of what is in scope."""

    def __init__(
        self, program: Program, subroutine: Subroutine | None, closures: set[Subroutine]
    ) -> None:
        self.program, self.subroutine = program, subroutine
        #: The subroutines of tile maps. They alone see the kernel's arguments and memory.
        self.closures = closures
        everything = program.subroutines
        self.callees = everything[: everything.index(subroutine)] if subroutine else everything
        #: Used as a stack: the end of a block pops what the block added.
        self.visible: dict[Instruction | Memory, None] = {}
        #: Values that are computed from the thread's number.
        self.varying: set[Instruction] = set()
        #: Whether some of the workgroup's threads may have ended, or not be in the present block.
        self.some_ended = self.divergent = False
        self.loops = 0

    def check(self) -> None:
        program, subroutine = self.program, self.subroutine
        if subroutine is None or subroutine in self.closures:
            self._bind(Input.ARGUMENT, program.arguments)
            self.visible |= dict.fromkeys((*program.buffers, *program.shared))
        if subroutine is None:
            self._block(program.body)
            return
        if subroutine.captured and subroutine not in self.closures:
            self._fail("only the subroutine of a tile map can capture values")
        if not any(isinstance(last, Return) for last in subroutine.body.statements[-1:]):
            self._fail("it does not end with a return")
        self._bind(Input.PARAMETER, subroutine.parameters)
        self.visible |= dict.fromkeys(subroutine.captured)
        self._block(subroutine.body)

    def _fail(self, problem: str) -> NoReturn:
        inside = f", subroutine {self.subroutine.name}" if self.subroutine else ""
        raise MalformedProgramError(f"kernel {self.program.name}{inside}: {problem}")

    def _bind(self, kind: Input, values: Iterable[Instruction]) -> None:
        for value in values:
            if value.op is not kind or not type_rules.is_well_typed(value):
                self._fail(f"{value} is not a valid {kind.name.lower()}")
            self.visible[value] = None

    def _block(self, block: Block, divergent: bool = False) -> None:
        visible, outer = self.visible, (len(self.visible), self.divergent)
        self.divergent |= divergent
        for statement in block.statements:
            operands = operands_of(statement)
            for operand in operands:
                if operand not in visible:
                    self._first_use(operand)
            self._statement(statement, not self.varying.isdisjoint(operands))
        count, self.divergent = outer
        while len(visible) > count:
            visible.popitem()

    def _first_use(self, value: Instruction) -> None:
        """Constants and built-in values are the only ones that need no definition."""
        if not isinstance(value.op, (Constant, Builtin)):
            self._fail(f"{value} is used before its definition, or outside its block")
        if not type_rules.is_well_typed(value):
            self._fail(f"{value} has the wrong type")
        if isinstance(value.op, Builtin):
            self._check_subgroups(value.op)
            if value.op in _DIFFER_BY_THREAD:
                self.varying.add(value)
        self.visible[value] = None

    def _statement(self, statement: Statement, varies: bool) -> None:
        """`varies` is whether any of its operands is computed from the thread's number."""
        match statement:
            case Define():
                self._define(statement.value, varies)
            case Store(memory, index, value, stored):
                self._check_memory(memory, writes=True)
                if not type_rules.access_fits(memory, index, value, stored):
                    self._fail(f"{value} cannot be stored as {stored} at {index} in {memory}")
            case Declare(memory):
                if memory.space != "local" or memory in self.visible:
                    self._fail(f"{memory} is not local, or is declared twice")
                self.visible[memory] = None
            case Loop():
                self._loop(statement, varies)
            case If(condition, then, otherwise):
                if not type_rules.is_condition(condition):
                    self._fail(f"the condition {condition} is not a bool")
                for block in filter(None, (then, otherwise)):
                    self._block(block, varies)
            case StoreTile(memory, placement, value):
                self._check_memory(memory, writes=True)
                if not type_rules.tile_access_fits(memory, placement, value):
                    self._fail(f"{value} cannot be stored at {placement} in {memory}")
                self._check_tile(value)
            case Copy(target, _, source):
                self._check_memory(target, writes=True)
                self._check_memory(source)
                if not type_rules.copy_fits(statement):
                    self._fail(f"{statement} does not move 16 bytes from a buffer to shared memory")
            case Prefetch(memory, index):
                self._check_memory(memory)
                if memory.space != "buffer" or not type_rules.is_index(index):
                    self._fail(f"{statement} names no element of a buffer")
            case Barrier("workgroup"):
                self._check_uniform("a barrier")
            case Break():
                if not self.loops:
                    self._fail("a break is outside any loop")
            case Return(result):
                self._return(result)
            case Barrier() | CommitCopies() | AwaitCopies():
                pass

    def _define(self, value: Instruction, varies: bool) -> None:
        if value in self.visible:
            self._fail(f"{value} is defined twice")
        if not type_rules.is_well_typed(value):
            self._fail(f"{value} does not fit its operands {list(value.operands)}")
        match op := value.op:
            case Operator() | Math():
                pass
            case Basic():
                self._check_subgroups(op)
            case Load() | TileLoad() | Atomic():
                self._check_memory(op.memory)
            case Invoke() | TileReduce() | TileMap():
                if op.subroutine not in self.callees:
                    self._fail(f"{op.subroutine.name} is not listed before its caller")
                if isinstance(op, TileMap):
                    self.closures.add(op.subroutine)
            case Constant() | Input() | Builtin():
                self._fail(f"{value} takes no definition")
        if isinstance(value.type, Tile):
            self._check_tile(value)
        self.visible[value] = None
        if varies:
            self.varying.add(value)

    def _loop(self, loop: Loop, varies: bool) -> None:
        if loop.count is not None and not type_rules.is_index(loop.count):
            self._fail(f"the count {loop.count} is not a uint32")
        if loop.unroll and (loop.count is None or loop.count.constant is None):
            self._fail("an unrolled loop has no constant count")
        self._bind(Input.COUNTER, [loop.counter])
        self.loops += 1
        self._block(loop.body, varies)
        self.loops -= 1
        del self.visible[loop.counter]

    def _return(self, value: Instruction | None) -> None:
        if (subroutine := self.subroutine) is None:
            if value is not None:
                self._fail(f"the kernel returns {value}")
        elif value is None or not type_rules.has_type(value, subroutine.result, subroutine.lanes):
            self._fail(f"it returns {value}, and not a {subroutine.result}")
        self.some_ended |= self.divergent

    def _check_memory(self, memory: Memory, writes: bool = False) -> None:
        if memory not in self.visible:
            self._fail(f"{memory} is not in scope")
        if writes and not memory.writable:
            self._fail(f"{memory} is read-only")

    def _check_subgroups(self, op: Basic | Builtin) -> None:
        if op in _NEED_SUBGROUPS and not self.program.uses_subgroups:
            self._fail(f"{op} needs subgroups, which the program does not ask for")

    def _check_tile(self, value: Instruction) -> None:
        if isinstance(value.type, Tile) and value.type.scope == "workgroup":
            self._check_uniform("a workgroup's tile")

    def _check_uniform(self, what: str) -> None:
        if self.divergent or self.some_ended:
            self._fail(f"{what} is reached by only some of the workgroup's threads")
