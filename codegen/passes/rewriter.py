"""Builds a program again, statement by statement. A pass overrides the steps that it changes."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any

from lazyml.codegen.kernel_ir.builder import Builder, Value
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
    Placement,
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
    remove_dead_values,
)
from lazyml.codegen.kernel_ir.types import Memory, Type
from lazyml.ir import dtypes
from lazyml.ir.capabilities import Capabilities
from lazyml.ir.dtypes import DType, Number

_FOLDED: dict[Operator | Math, Callable[..., int]] = {
    Operator.ADD: operator.add,
    Operator.SUBTRACT: operator.sub,
    Operator.MULTIPLY: operator.mul,
    Operator.AND: operator.and_,
    Operator.OR: operator.or_,
    Operator.XOR: operator.xor,
    Operator.LESS: operator.lt,
    Operator.LESS_EQUAL: operator.le,
    Operator.EQUAL: operator.eq,
    Operator.NOT_EQUAL: operator.ne,
    Operator.SHIFT_LEFT: lambda a, b: a << b % 32,
    Operator.SHIFT_RIGHT: lambda a, b: a >> b % 32,
    Math.MIN: min,
    Math.MAX: max,
}
#: Threads run these together, so they must stay where they are.
_ORDERED = frozenset({Basic.SHUFFLE_XOR, Basic.TILE_FILL, Basic.TILE_PRODUCT, Basic.TILE_EXCEEDS})


class Rewriter(Builder):
    """Copies a program, and folds constants on the way.

    Each old instruction maps to a new `Value`, or to whatever else a pass represents it by, such as
    a pair of words.
    """

    def __init__(self, program: Program) -> None:
        super().__init__(Capabilities())
        self.program = program
        self.values: dict[Instruction, Any] = {}
        self.memories: dict[Memory, Memory] = {}

    def run(self) -> Program:
        program = self.program
        buffers, shared = (
            [self.memories.setdefault(old, self.new_memory(old)) for old in memories]
            for memories in (program.buffers, program.shared)
        )
        scalars = [self.new_argument(value) for value in program.scalars]
        sizes = [(self.new_argument(value), number) for value, number in program.sizes]
        self.copy(program.body)
        remove_dead_values(self.body)
        return dataclasses.replace(
            program,
            buffers=buffers,
            scalars=scalars,
            sizes=sizes,
            shared=shared,
            subroutines=list(self.subroutines.values()),
            body=self.body,
        )

    def get(self, old: Instruction) -> Any:
        """What stands for an old instruction in the new program."""
        if old in self.values:
            return self.values[old]
        if isinstance(old.op, Constant):
            return self.new_literal(old.op.number, old.dtype)
        assert isinstance(old.op, Builtin), f"{old} is used before its definition"
        return self.builtin(old.op)

    def copy(self, block: Block) -> None:
        for statement in block.statements:
            self._statement(statement)

    def _statement(self, statement: Statement) -> None:
        match statement:
            case Define():
                old = statement.value
                new = self.values[old] = self.new_value(old, [self.get(x) for x in old.operands])
                if old.name and isinstance(new, Value) and new.block.depth >= 0:
                    new.named(old.name)
            case Declare(memory):
                self.memories[memory] = self.new_memory(memory)
                self.emit(Declare(self.memories[memory]))
            case Store(_, index, value):
                self.new_store(
                    statement, None if index is None else self.get(index), self.get(value)
                )
            case StoreTile(memory, placement, value):
                self.tile_store(self.memories[memory], self._placed(placement), self.get(value))
            case Loop():
                self.new_loop(statement)
            case If(condition, then, otherwise):
                with self.when(self.get(condition)):
                    self.copy(then)
                if otherwise is not None:
                    with self.otherwise():
                        self.copy(otherwise)
            case Copy(target, target_index, source, source_index, inside):
                into = self.memories[target], self.get(target_index)
                self.emit(
                    Copy(*into, self.memories[source], self.get(source_index), self.get(inside))
                )
            case Prefetch(memory, index):
                self.prefetch(self.memories[memory], self.get(index))
            case Return(result):
                self.finish(None if result is None else self.new_result(self.get(result)))
            case Barrier() | Break() | CommitCopies() | AwaitCopies():
                self.emit(dataclasses.replace(statement))

    def _placed(self, placement: Placement) -> Placement:
        offset, stride, *window = map(self.get, placement.operands)
        return placement._replace(offset=offset, stride=stride, window=tuple(window))

    def new_subroutine(self, old: Subroutine) -> Subroutine:
        """The new form of a subroutine, which is built at its first use."""
        if old not in self.subroutines:
            *statements, last = old.body.statements

            def body(*parameters: Value) -> Value:
                self.bind_parameters(old, parameters)
                self.copy(Block(statements))
                assert isinstance(last, Return) and last.value is not None
                return self.new_result(self.get(last.value))

            types = self.parameter_types(old)
            self.subroutines[old] = self._trace(old.name, types, body, closure=bool(old.captured))
        return self.subroutines[old]

    # The steps that passes override

    def new_memory(self, old: Memory) -> Memory:
        return dataclasses.replace(old)

    def new_argument(self, old: Instruction) -> Value:
        self.values[old] = new = self.argument(old.name or "argument", old.dtype)
        new.lanes = old.lanes
        return new

    def new_literal(self, number: Number, dtype: DType) -> Any:
        return self.literal(number, dtype)

    def parameter_types(self, old: Subroutine) -> list[Type]:
        return [parameter.type for parameter in old.parameters]

    def bind_parameters(self, old: Subroutine, parameters: Sequence[Value]) -> None:
        for before, after in zip(old.parameters, parameters, strict=True):
            self.values[before], after.name = after, before.name

    def new_result(self, value: Any) -> Value:
        assert isinstance(value, Value)
        return value

    def new_loop(self, old: Loop) -> None:
        count = None if old.count is None else self.get(old.count)
        with self._inside(Block()) as body:
            counter = Value(self, body, Input.COUNTER, dtypes.uint32).named(old.counter.name or "i")
            self.values[old.counter] = counter
            self.copy(old.body)
        self.emit(Loop(counter, count, body, old.unroll))

    def new_store(self, old: Store, index: Value | None, value: Any) -> None:
        self.emit(Store(self.memories[old.memory], index, value, old.stored))

    def new_value(self, old: Instruction, operands: list[Any]) -> Any:
        op, ordered = old.op, False
        match op:
            case Operator() | Math():
                if (folded := self._fold_arithmetic(op, old.dtype, operands)) is not None:
                    return folded
            case Load(memory, stored):
                op, ordered = Load(self.memories[memory], stored), self.memories[memory].writable
            case Basic.SELECT if (condition := operands[0].constant) is not None:
                return operands[1 if condition else 2]
            case Basic.LANE if operands[0].op is Basic.VECTOR and operands[1].constant is not None:
                return operands[0].operands[operands[1].constant % operands[0].lanes]
            case Basic():
                ordered = op in _ORDERED
            case Invoke(callee):
                op = Invoke(self.new_subroutine(callee))
            case Atomic(memory, kind):
                op, ordered = Atomic(self.memories[memory], kind), True
            case TileLoad(memory, placement):
                op, ordered = TileLoad(self.memories[memory], self._placed(placement)), True
            case TileMap(callee) | TileReduce(callee):
                op, ordered = dataclasses.replace(op, subroutine=self.new_subroutine(callee)), True
            case Constant() | Input() | Builtin():
                raise AssertionError(f"{old} takes no definition")
        make = self.effect if ordered else self.pure
        return make(op, old.type, *operands, lanes=old.lanes)

    def _fold_arithmetic(
        self, op: Operator | Math, result: DType, operands: list[Value]
    ) -> Value | None:
        """The result, where it follows from literals such as an unrolled loop's counter."""
        if len(operands) != 2 or operands[0].type is not dtypes.uint32:
            return None
        known = operands[0].constant, operands[1].constant
        if op in _FOLDED and None not in known:
            return self.literal(_FOLDED[op](*known), result)
        return self._fold(op, *operands) if isinstance(op, Operator) else None
