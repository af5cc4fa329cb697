"""Walks a program. Subroutines and unrolled loops are written out, so that constants reach them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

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
    TileLoad,
    TileMap,
    TileReduce,
)
from lazyml.codegen.kernel_ir.types import Memory
from lazyml.codegen.printers.llvm import arithmetic
from lazyml.codegen.printers.llvm.function import Register, integers, vector_type
from lazyml.codegen.printers.llvm.lanes import (
    Form,
    Lanes,
    Sum,
    as_form,
    element_type,
    literal,
    varies,
)
from lazyml.codegen.printers.llvm.memory import CACHE_LINE, Array
from lazyml.ir import dtypes
from lazyml.ir.dtypes import DType
from lazyml.ir.sizes import round_up

ENTRY_POINT = "kernel"
_HEADER = f"define void @{ENTRY_POINT}(ptr %arguments, i64 %workgroup, ptr %scratch) nounwind"


def print_llvm(program: Program) -> str:
    printer = _Printer(program)
    printer.block(program.body)
    return f"; {program.name}\n; {program.comment}\n{printer.code.text(_HEADER)}"


class _Printer:
    def __init__(self, program: Program) -> None:
        self.code = Lanes(program.workgroup_size)
        #: A `Form`, or for an instruction that has `lanes` of its own, a list of them.
        self.values: dict[Instruction, Any] = {}
        self.variables: dict[Memory, Register] = {}
        #: Where each argument and shared array starts, in bytes.
        self.places: dict[Memory | Instruction, int] = {}
        for at, argument in enumerate((*program.buffers, *program.arguments)):
            self.places[argument] = 8 * at  # type: ignore[index]
        end = 0
        for array in program.shared:
            self.places[array], end = end, round_up(end + array.nbytes, CACHE_LINE)

    def _place(self, base: str, thing: Memory | Instruction) -> Register:
        return self.code.pure(f"getelementptr i8, ptr %{base}, i64 {self.places[thing]}", "ptr", 1)

    def _argument(self, argument: Memory | Instruction, element: str) -> Register:
        """Arguments never change, so each is loaded where it is first needed."""
        place, self.code.hint = self._place("arguments", argument), argument.name
        loaded, self.code.hint = self.code.pure(f"load {element}, {place}", element, 1, place), None
        return loaded

    def get(self, value: Instruction) -> Any:
        if value in self.values:
            return self.values[value]
        match value.op:
            case Constant(number):
                self.values[value] = literal(number, value.dtype)
                return self.values[value]
            case Input.ARGUMENT:
                return as_form(self._argument(value, element_type(value.dtype)), value.dtype)
            case Builtin.THREAD:
                return Sum.of((), range(self.code.width))
            case Builtin.WORKGROUP_X:
                return self._counter(Register("%workgroup", "i64"))
            case _:
                raise NotImplementedError(f"a CPU has no {value.op}")

    def _counter(self, wide: Register) -> Form:
        narrow = self.code.cast("trunc", wide, "i32")
        self.code.counters[narrow] = wide
        return as_form(narrow, dtypes.uint32)

    def block(self, block: Block) -> None:
        for statement in block.statements:
            self.statement(statement)

    def statement(self, statement: Statement) -> None:
        code = self.code
        match statement:
            case Define(value):
                self.values[value] = self._value(value, [self.get(x) for x in value.operands])
                code.hint = None
            case Declare(memory):
                type = f"[{memory.length or 1} x {self._local_type(memory)}]"
                self.variables[memory] = code.allocate(memory.name, type)
            case Store(memory, index, value) if memory.space == "local":
                address = self._local(memory, None if index is None else self.get(index))
                lanes = code.vector(self.get(value))
                if code.mask:
                    lanes = code.select(code.mask, lanes, self._load_local(memory, address))
                code.line(f"store {lanes}, {address}")
            case Store(memory, index, value, DType() as stored) if index is not None:
                data = arithmetic.convert(code, code.register(self.get(value)), value.dtype, stored)
                self._array(memory, stored).store(self._index(self.get(index)), data)
            case Prefetch(memory, index):
                self._array(memory, memory.dtype).prefetch(self.get(index))
            case Loop():
                self._loop(statement)
            case If(condition, then, otherwise):
                self._when(self.get(condition), then)
                if otherwise:
                    self._when(code.inverted(self.get(condition)), otherwise)
            case Barrier() | Return(Instruction()):
                pass  # `_value` takes a subroutine's result
            case (
                Store() | StoreTile() | Copy() | CommitCopies() | AwaitCopies() | Break() | Return()
            ):
                raise NotImplementedError(f"the LLVM printer cannot spell {statement}")

    def _value(self, value: Instruction, operands: list[Any]) -> Form | list[Form]:
        code, op, dtype = self.code, value.op, value.dtype
        code.hint = value.name
        match op:
            case Operator():
                return arithmetic.infix(code, op, value, *operands)
            case Math():
                return as_form(arithmetic.math(code, op, dtype, code.alike(*operands)), dtype)
            case Basic.SELECT:
                return arithmetic.select(code, *operands)
            case Basic.LANE:
                return self._pick(*operands)
            case Basic():
                registers = list(map(code.register, operands))
                return as_form(arithmetic.basic(code, op, value, registers), dtype)
            case Load(memory) if memory.space == "local":
                return as_form(self._load_local(memory, self._local(memory, *operands)), dtype)
            case Load(memory, DType() as stored):
                array, first = (
                    self._array(memory, stored),
                    self._index(operands[0]).times(value.lanes),
                )
                words = (array.load(first.plus(Sum((), (n,)))) for n in range(value.lanes))
                forms = [as_form(arithmetic.convert(code, x, stored, dtype), dtype) for x in words]
                return forms if value.lanes > 1 else forms[0]
            case Invoke(callee):
                self.values.update(zip(callee.parameters, operands, strict=True))
                self.block(callee.body)
                last = callee.body.statements[-1]
                assert isinstance(last, Return) and last.value is not None
                result: Form = self.get(last.value)
                return result
            case Load() | Atomic() | TileLoad() | TileMap() | TileReduce():
                raise NotImplementedError(f"the LLVM printer cannot spell {op}")
            case Constant() | Input() | Builtin():
                raise AssertionError(f"{value} takes no definition")

    def _pick(self, forms: list[Form], which: Sum) -> Form:
        if not which.terms and not varies(which):
            return forms[which.offsets[0]]
        code, chosen = self.code, forms[0]
        for number, form in enumerate(forms[1:], 1):
            is_it = code.binary("icmp eq", *code.alike(which, integers("i32", number)))
            chosen = arithmetic.select(code, is_it, form, chosen)
        return chosen

    def _index(self, form: Form) -> Sum:
        """A buffer's index can be an int32."""
        return form if isinstance(form, Sum) else Sum(((form, 1),))

    def _array(self, memory: Memory, stored: DType) -> Array:
        if memory.space == "shared":
            return Array(self.code, self._place("scratch", memory), stored)
        return Array(self.code, self._argument(memory, "ptr"), stored)

    def _local_type(self, memory: Memory) -> str:
        return vector_type(element_type(memory.dtype), self.code.width)

    def _local(self, memory: Memory, index: Sum | None = None) -> Register:
        if index is None:
            return self.variables[memory]
        assert not varies(index), "threads must agree on the index of a local array"
        at = self.code.register(index)
        text = f"getelementptr {self._local_type(memory)}, {self.variables[memory]}, {at}"
        return self.code.pure(text, "ptr", 1, at)

    def _load_local(self, memory: Memory, address: Register) -> Register:
        text = f"load {self._local_type(memory)}, {address}"
        return self.code.effect(text, element_type(memory.dtype), self.code.width)

    @contextlib.contextmanager
    def _only_if(self, condition: Register) -> Iterator[None]:
        if condition.known:
            yield
            return
        code = self.code
        then, after = code.fresh("then"), code.fresh("after")
        with code.scope(is_loop=False):
            code.line(f"br {condition}, label %{then}, label %{after}")
            code.label(then)
            yield
            code.line(f"br label %{after}")
        code.label(after)

    def _when(self, condition: Register, block: Block) -> None:
        """A block is skipped if no lane runs it, so its loads can rely on one that does."""
        code, outer = self.code, self.code.mask
        mask = code.narrowed(condition) if varies(condition) else outer
        runs = code.in_any(mask if mask and varies(condition) else condition)
        if runs.known != (0,):
            with self._only_if(runs):
                code.mask = mask
                self.block(block)
                code.mask = outer

    def _loop(self, loop: Loop) -> None:
        assert loop.count is not None and not varies(self.get(loop.count)), (
            "threads must agree on a count"
        )
        code, count = self.code, self.code.register(self.get(loop.count))
        if count.known and (loop.unroll or not count.known[0]):
            for number in range(count.known[0]):
                self.values[loop.counter] = literal(number, dtypes.uint32)
                self.block(loop.body)
            return
        end, variable = code.cast("zext", count, "i64"), code.allocate("counter", "i64")
        body, after = code.fresh(loop.counter.name), code.fresh("after")
        with code.scope(is_loop=True):
            runs = code.binary("icmp ne", count, integers("i32", 0))
            code.line(f"store i64 0, {variable}")
            code.line(f"br {runs}, label %{body}, label %{after}")
            code.label(body)
            counter = code.effect(f"load i64, {variable}", "i64")
            self.values[loop.counter] = self._counter(counter)
            self.block(loop.body)
            following = code.binary("add nuw nsw", counter, integers("i64", 1))
            code.line(f"store {following}, {variable}")
            code.line(f"br {code.binary('icmp ne', following, end)}, label %{body}, label %{after}")
        code.label(after)
