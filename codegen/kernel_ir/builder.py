"""Builds kernel IR from ordinary Python: operators make values, and `with` makes blocks.

Equal pure operations are made once, and those that do not depend on a transparent loop's counter
are moved out of the loop.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import cast

from lazyml.codegen.kernel_ir.operations import (
    COMPARISONS,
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
    Block,
    Break,
    Declare,
    Define,
    If,
    Instruction,
    Invoke,
    Loop,
    Operation,
    Placement,
    Prefetch,
    Return,
    Statement,
    Store,
    StoreTile,
    Subroutine,
    TileLoad,
    TileMap,
    TileReduce,
    operands_of,
    remove_dead_values,
    walk,
)
from lazyml.codegen.kernel_ir.types import Memory, Scope, Tile, Type, register_type
from lazyml.ir import dtypes
from lazyml.ir.capabilities import Capabilities
from lazyml.ir.dtypes import DType, Number

_FOLDED = {
    Operator.ADD: operator.add,
    Operator.MULTIPLY: operator.mul,
    Operator.DIVIDE: operator.floordiv,
    Operator.REMAINDER: operator.mod,
}
#: The operand on the left, or on the right, with which an operator gives its other operand.
_LEFT_IDENTITY = {Operator.ADD: 0, Operator.MULTIPLY: 1}
_RIGHT_IDENTITY = {
    **_LEFT_IDENTITY,
    **dict.fromkeys(SHIFTS, 0),
    Operator.SUBTRACT: 0,
    Operator.DIVIDE: 1,
}


class Value(Instruction):
    """An instruction that knows its builder, so that Python's operators can build further ones."""

    __slots__ = ("block", "builder")

    operands: tuple[Value, ...]

    def __init__(
        self,
        builder: Builder,
        block: Block,
        op: Operation,
        type: Type,
        operands: tuple[Value, ...] = (),
        lanes: int = 1,
    ) -> None:
        self.op, self.type, self.operands, self.lanes, self.name = op, type, operands, lanes, None
        self.builder = builder
        #: The block that defines it. Once that has been closed, it cannot be used.
        self.block = block

    def named(self, name: str) -> Value:
        """Suggest a name for it in the source, unless it has one."""
        self.name = self.name or name
        return self

    def __bool__(self) -> bool:
        raise TypeError("a kernel value has no truth while the kernel is being built")

    def __add__(self, other: Operand) -> Value:
        return self.builder.binary(Operator.ADD, self, other)

    def __radd__(self, other: Operand) -> Value:
        return self.builder.binary(Operator.ADD, other, self)

    def __sub__(self, other: Operand) -> Value:
        return self.builder.binary(Operator.SUBTRACT, self, other)

    def __rsub__(self, other: Operand) -> Value:
        return self.builder.binary(Operator.SUBTRACT, other, self)

    def __mul__(self, other: Operand) -> Value:
        return self.builder.binary(Operator.MULTIPLY, self, other)

    def __rmul__(self, other: Operand) -> Value:
        return self.builder.binary(Operator.MULTIPLY, other, self)

    def __truediv__(self, other: Operand) -> Value:
        return self.builder.binary(Operator.DIVIDE, self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return self.builder.binary(Operator.DIVIDE, other, self)

    __floordiv__ = __truediv__

    def __mod__(self, other: Operand) -> Value:
        return self.builder.binary(Operator.REMAINDER, self, other)

    def __and__(self, other: Operand) -> Value:
        return self.builder.binary(Operator.AND, self, other)

    def __or__(self, other: Operand) -> Value:
        return self.builder.binary(Operator.OR, self, other)

    def __xor__(self, other: Operand) -> Value:
        return self.builder.binary(Operator.XOR, self, other)

    def __lshift__(self, other: Operand) -> Value:
        return self.builder.binary(Operator.SHIFT_LEFT, self, other)

    def __rlshift__(self, other: Operand) -> Value:
        return self.builder.binary(Operator.SHIFT_LEFT, other, self)

    def __rshift__(self, other: Operand) -> Value:
        return self.builder.binary(Operator.SHIFT_RIGHT, self, other)

    def __lt__(self, other: Operand) -> Value:
        return self.builder.binary(Operator.LESS, self, other)

    def __le__(self, other: Operand) -> Value:
        return self.builder.binary(Operator.LESS_EQUAL, self, other)

    def __gt__(self, other: Operand) -> Value:
        return self.builder.binary(Operator.LESS, other, self)

    def __ge__(self, other: Operand) -> Value:
        return self.builder.binary(Operator.LESS_EQUAL, other, self)

    def equals(self, other: Operand) -> Value:
        return self.builder.binary(Operator.EQUAL, self, other)

    def differs(self, other: Operand) -> Value:
        return self.builder.binary(Operator.NOT_EQUAL, self, other)

    def __neg__(self) -> Value:
        return self.builder.pure(Basic.NEGATE, self.type, self)

    def __invert__(self) -> Value:
        return self.builder.pure(Basic.INVERT, self.type, self)

    def ceil_div(self, part: int) -> Value:
        """Like `ir.sizes.ceil_div`, for a size that is known at run time."""
        return (self + (part - 1)) // part

    def to(self, type: Type) -> Value:
        """Convert by value. A float must be in the range of an integer type that it becomes."""
        if self.type is dtypes.int32 and (type is dtypes.int64 or type is dtypes.uint64):
            # Mesa 22.3 miscompiles comparisons of a sign-extended number with a constant, so that
            # `int64_t(-1) < 0l` is false. Extending with zeros around a bias gives the same value.
            return (self.to(dtypes.uint32) ^ 1 << 31).to(type) - (1 << 31)
        return self if type == self.type else self.builder.pure(Basic.CONVERT, type, self)

    def bitcast(self, dtype: DType) -> Value:
        return self if dtype is self.type else self.builder.pure(Basic.BITCAST, dtype, self)


#: A Python number takes the type of the values that it meets, and otherwise is a uint32.
Operand = Value | Number


class Builder:
    """Appends statements to the innermost open block of a kernel's body."""

    def __init__(self, capabilities: Capabilities) -> None:
        self.capabilities = capabilities
        #: Holds literals and arguments, which need no definition and are visible everywhere.
        self.everywhere = Block(depth=-1)
        self.body = Block()
        self.shared_arrays: list[Memory] = []
        self.subroutines: dict[Hashable, Subroutine] = {}
        self.uses_subgroups = False
        #: An upper bound on the iterations that one thread makes in loops that are not unrolled.
        self.iterations = 0
        #: Arguments whose values are known now, and that the driver is not told.
        self._sizes: list[tuple[Value, int]] = []
        self._zero_factors: dict[Hashable, int] = {}
        self._open = [self.body]
        self._trips: list[int] = []
        self._made: dict[Hashable, Value] = {}

    @property
    def block(self) -> Block:
        return self._open[-1]

    def emit(self, statement: Statement) -> None:
        self.block.statements.append(statement)

    # Values

    def literal(self, number: Number, dtype: DType) -> Value:
        """A constant of a register type. An integer wraps around."""
        if dtype.is_integer:
            if (known := self._made.get((dtype, number))) is not None:
                return known
            number = (int(number) - dtype.lowest) % (1 << dtype.bits) + dtype.lowest
        else:
            number = float(number) if dtype.is_float else bool(number)
        # As floats, 0.0 would equal -0.0, and NaN nothing.
        key = (dtype, repr(number) if dtype.is_float else number)
        if key not in self._made:
            self._made[key] = Value(self, self.everywhere, Constant(number), dtype)
        return self._made[key]

    def argument(self, name: str, dtype: DType) -> Value:
        return Value(self, self.everywhere, Input.ARGUMENT, dtype).named(name)

    @functools.cached_property
    def _zero_argument(self) -> Value:
        self._sizes.append((self.argument("run_time_zero", dtypes.uint32), 0))
        return self._sizes[-1][0]

    def run_time_zero(self, key: Hashable, dtype: DType) -> Value:
        """A zero that the driver cannot fold away, nor cancel against the zero of another key.

        It comes from an argument of the kernel, so it cannot be used in a `subroutine`. A CPU has
        no driver to hide it from.
        """
        if self.capabilities.processor:
            return self.literal(0, dtype)
        factor = self._zero_factors.setdefault(key, 2 * len(self._zero_factors) + 1)
        return (self._zero_argument * factor).to(dtype)

    def disguised(self, value: Value) -> Value:
        """`value`, with the range of an integer hidden from the driver.

        NVIDIA's driver 580 narrows integers that it can tell fit in few bits, and does it wrongly:
        `abs` of one that can only be 0 or -1 stays negative, an `int8` made unsigned divides
        wrongly, and some kernels do not compile.
        """
        dtype = value.dtype
        return value + self.run_time_zero(value, dtype) if dtype.is_integer else value

    def zero_after(self, words: Sequence[Value]) -> Value:
        """A uint32 zero that is not ready until `words` are.

        To save registers, a driver moves a load down to its first use, and then waits for memory a
        second time. Work that starts from this zero keeps those loads in flight together.
        """
        zero = self.run_time_zero("after", dtypes.uint32) if words else self.coerce(0)
        return functools.reduce(operator.and_, words, zero)

    def builtin(self, which: Builtin) -> Value:
        if which not in self._made:
            self.uses_subgroups |= which is Builtin.SUBGROUP
            self._made[which] = Value(self, self.everywhere, which, dtypes.uint32)
        return self._made[which]

    def coerce(self, operand: Operand, dtype: DType = dtypes.uint32) -> Value:
        """A value as it is, or a Python number as a literal of `dtype`."""
        return operand if isinstance(operand, Value) else self.literal(operand, dtype)

    def _alike(self, *operands: Operand) -> list[Value]:
        dtype = next((x.dtype for x in operands if isinstance(x, Value)), dtypes.uint32)
        return [self.coerce(operand, dtype) for operand in operands]

    def pure(self, op: Operation, type: Type, *operands: Value, lanes: int = 1) -> Value:
        """An operation whose result depends on its operands alone, so it can be shared or moved."""
        key = (op, type, operands, lanes)
        if (known := self._made.get(key)) is not None and known.block.is_open:
            return known
        block = self._open[-1]
        if block.transparent:
            needed = max([operand.block.depth for operand in operands], default=0)
            while block.transparent and block.depth > needed:
                block = self._open[block.depth - 1]
        value = self._made[key] = Value(self, block, op, type, operands, lanes)
        block.statements.append(Define(value))
        return value

    def effect(self, op: Operation, type: Type, *operands: Value, lanes: int = 1) -> Value:
        """An operation that must run exactly where it is written."""
        value = Value(self, self.block, op, type, operands, lanes)
        self.emit(Define(value))
        return value

    def binary(self, op: Operator, left: Operand, right: Operand) -> Value:
        if not isinstance(left, Value):
            left = self.literal(left, right.dtype if isinstance(right, Value) else dtypes.uint32)
        if not isinstance(right, Value):
            right = self.literal(right, left.dtype)
        if left.dtype is not right.dtype and op not in SHIFTS:
            raise TypeError(f"{op.value} on {left.type} and {right.type}")
        if left.type is dtypes.uint32 and (folded := self._fold(op, left, right)) is not None:
            return folded
        return self.pure(op, dtypes.bool if op in COMPARISONS else left.type, left, right)

    def _fold(self, op: Operator, left: Value, right: Value) -> Value | None:
        """The result of an operator on uint32s, if literals make the instruction unnecessary."""
        a, b = left.constant, right.constant
        if a is None and b is None:
            return None
        if a is not None and b and op in _FOLDED:
            return self.literal(_FOLDED[op](a, b), dtypes.uint32)
        if op in _RIGHT_IDENTITY and b == _RIGHT_IDENTITY[op]:
            return left
        if op in _LEFT_IDENTITY and a == _LEFT_IDENTITY[op]:
            return right
        if (0 in (a, b) and op is Operator.MULTIPLY) or (b == 1 and op is Operator.REMAINDER):
            return self.literal(0, dtypes.uint32)
        return None

    def apply(self, op: Math, *operands: Operand) -> Value:
        values = self._alike(*operands)
        return self.pure(op, values[0].type, *values)

    def min(self, first: Operand, second: Operand) -> Value:
        return self.apply(Math.MIN, first, second)

    def max(self, first: Operand, second: Operand) -> Value:
        return self.apply(Math.MAX, first, second)

    def fma(self, first: Operand, second: Operand, addend: Operand) -> Value:
        return self.apply(Math.FMA, first, second, addend)

    def select(self, condition: Value, then: Operand, otherwise: Operand) -> Value:
        first, second = self._alike(then, otherwise)
        return self.pure(Basic.SELECT, first.type, condition, first, second, lanes=first.lanes)

    def isnan(self, x: Value) -> Value:
        return self.pure(Basic.IS_NAN, dtypes.bool, x)

    def vector(self, lanes: Sequence[Value]) -> Value:
        if len(lanes) == 1:
            return lanes[0]
        return self.pure(Basic.VECTOR, lanes[0].type, *lanes, lanes=len(lanes))

    def lane(self, vector: Value, lane: Operand) -> Value:
        if vector.lanes == 1:
            return vector
        return self.pure(Basic.LANE, vector.type, vector, self.coerce(lane))

    def shuffle_xor(self, value: Value, mask: Operand) -> Value:
        """`value` from the thread of the subgroup whose number differs by the bits of `mask`."""
        self.uses_subgroups = True
        if value.dtype.itemsize == 8:
            bits = value.bitcast(dtypes.uint64)
            low, high = (self.shuffle_xor((bits >> n).to(dtypes.uint32), mask) for n in (0, 32))
            return (high.to(dtypes.uint64) << 32 | low.to(dtypes.uint64)).bitcast(value.dtype)
        if value.dtype is dtypes.bool:
            return self.shuffle_xor(value.to(dtypes.uint32), mask).differs(0)
        return self.effect(Basic.SHUFFLE_XOR, value.type, value, self.coerce(mask))

    # Memory

    def local(self, name: str, type: Type, length: int | None = None, lanes: int = 1) -> Memory:
        """Declare a thread's own array, or with no `length` a variable. It is not initialised."""
        memory = Memory(name, type, "local", length, lanes)
        self.emit(Declare(memory))
        return memory

    def variable(self, name: str, initial: Value) -> Memory:
        """Declare a thread's own variable, with a first value."""
        memory = self.local(name, initial.type)
        self.store(memory, None, initial)
        return memory

    def filled(self, name: str, initial: Value, length: int) -> Memory:
        """Declare a thread's own array, with `initial` in every element."""
        memory = self.local(name, initial.type, length)
        with self.loop(length, unroll=True) as at:
            self.store(memory, at, initial)
        return memory

    def shared(self, name: str, dtype: DType, length: int, lanes: int = 1) -> Memory:
        """Declare an array that the threads of a workgroup share."""
        self.shared_arrays.append(Memory(name, dtype, "shared", length, lanes))
        return self.shared_arrays[-1]

    def load(
        self,
        memory: Memory,
        index: Operand | None = None,
        lanes: int = 1,
        stored: DType | None = None,
    ) -> Value:
        """Read a value or a vector. `stored` reads a buffer's bytes as another dtype."""
        type = stored or memory.type
        operands = () if index is None else (self.coerce(index),)
        make = self.effect if memory.writable else self.pure
        return make(Load(memory, type), register_type(type), *operands, lanes=lanes)

    def store(
        self, memory: Memory, index: Operand | None, value: Operand, stored: DType | None = None
    ) -> None:
        type = stored or memory.type
        wanted = register_type(type)
        value = self.coerce(value, wanted.dtype if isinstance(wanted, Tile) else wanted)
        if value.type is not wanted and value.type != wanted:
            raise TypeError(f"a {value.type} stored into {memory.name}, which holds {type}")
        self.emit(Store(memory, None if index is None else self.coerce(index), value, type))

    def prefetch(self, memory: Memory, index: Value) -> None:
        self.emit(Prefetch(memory, index))

    def atomic(self, kind: AtomicKind, memory: Memory, index: Value, *values: Value) -> Value:
        """Combine into a buffer, read as the type of `values`, and return what was there."""
        return self.effect(Atomic(memory, kind), values[0].type, index, *values)

    def barrier(self, scope: Scope = "workgroup") -> None:
        self.emit(Barrier(scope))

    # Control flow

    @contextlib.contextmanager
    def _inside(self, block: Block) -> Iterator[Block]:
        block.depth = len(self._open)
        self._open.append(block)
        yield block
        self._open.pop().is_open = False

    @contextlib.contextmanager
    def loop(
        self,
        count: Operand | None,
        name: str = "i",
        *,
        unroll: bool = False,
        at_most: int | None = None,
        transparent: bool = False,
    ) -> Iterator[Value]:
        """A loop whose counter runs from 0 up to `count`, or until `leave` if that is None.

        `at_most` bounds a count that is only known at run time.
        """
        limit = None if count is None else self.coerce(count)
        if limit is not None and limit.constant is not None:
            at_most = int(limit.constant)
            if at_most == 1:
                yield self.literal(0, dtypes.uint32)
                return
        else:
            unroll = False
        self._trips.append(1 if at_most is None else at_most)
        self.iterations += 0 if unroll else math.prod(self._trips)
        with self._inside(Block(transparent=transparent)) as body:
            counter = Value(self, body, Input.COUNTER, dtypes.uint32).named(name)
            yield counter
        self._trips.pop()
        self.emit(Loop(counter, limit, body, unroll))

    @property
    def in_loop(self) -> bool:
        return bool(self._trips)

    def leave(self) -> None:
        """Break out of the innermost loop."""
        self.emit(Break())

    @contextlib.contextmanager
    def when(self, *conditions: Value | None) -> Iterator[None]:
        """Run a block if all conditions hold. None stands for a condition known to be true."""
        condition = all_of(*conditions)
        if condition is None:
            yield
            return
        with self._inside(Block()) as block:
            yield
        self.emit(If(condition, block))

    @contextlib.contextmanager
    def otherwise(self) -> Iterator[None]:
        """The `else` block of the `when` that has just ended."""
        statement = self.block.statements[-1]
        assert isinstance(statement, If)
        with self._inside(Block()) as statement.otherwise:
            yield

    def finish(self, value: Value | None = None) -> None:
        """Return from the function, or end the thread."""
        self.emit(Return(value))

    # Subroutines

    def _trace(
        self, name: str, types: Sequence[Type], body: Callable[..., Value], closure: bool = False
    ) -> Subroutine:
        """Trace `body`. A `closure` may use the values that are visible here."""
        outer = self._open, self._made
        block = Block(depth=len(self._open))
        self._open = [*self._open, block]
        self._made = dict(self._made) if closure else {}
        names = body.__code__.co_varnames
        parameters = tuple(
            Value(self, block, Input.PARAMETER, type).named(
                names[at] if at < body.__code__.co_argcount else "x"
            )
            for at, type in enumerate(types)
        )
        result = body(*parameters)
        self.finish(result)
        block.is_open = False
        self._open, self._made = outer
        remove_dead_values(block)
        used = dict.fromkeys(value for statement in walk(block) for value in operands_of(statement))
        captured = tuple(
            x for x in used if isinstance(x, Value) and 0 <= x.block.depth < block.depth
        )
        return Subroutine(name, parameters, result.type, block, captured)

    def subroutine(self, body: Callable[..., Value], *types: Type) -> Subroutine:
        """`body` as a subroutine of the kernel, which is built once for these parameter types."""
        key = (body, *types)
        if key not in self.subroutines:
            name = f"{body.__name__.strip('_')}_{types[0]}"
            self.subroutines[key] = self._trace(name, types, body)
        return self.subroutines[key]

    def invoke(self, callee: Subroutine, *arguments: Value) -> Value:
        return self.pure(Invoke(callee), callee.result, *arguments, lanes=callee.lanes)

    def call(self, body: Callable[..., Value], *arguments: Value) -> Value:
        """Call `body` as a subroutine, rather than inlining it."""
        return self.invoke(self.subroutine(body, *(x.type for x in arguments)), *arguments)

    # Tiles

    def tile_fill(self, type: Tile, number: Operand = 0) -> Value:
        self.uses_subgroups = True
        return self.effect(Basic.TILE_FILL, type, self.coerce(number, dtypes.float32))

    def tile_load(self, type: Tile, memory: Memory, placement: Placement) -> Value:
        operands = cast("tuple[Value, ...]", placement.operands)
        return self.effect(TileLoad(memory, placement), type, *operands)

    def tile_store(self, memory: Memory, placement: Placement, tile: Value) -> None:
        self.emit(StoreTile(memory, placement, tile))

    def tile_product(self, left: Value, right: Value, accumulator: Value) -> Value:
        return self.effect(Basic.TILE_PRODUCT, accumulator.type, left, right, accumulator)

    def tile_exceeds(self, tile: Value, limits: Value) -> Value:
        return self.effect(Basic.TILE_EXCEEDS, dtypes.bool, tile, limits)

    def tile_map(self, name: str, body: Callable[..., Value], *tiles: Value) -> Value:
        """`body(row, column, *elements)` for each element of float32 tiles. It may store."""
        types = [dtypes.uint32, dtypes.uint32, *(tile.dtype for tile in tiles)]
        closure = self._trace(name, types, body, closure=True)
        self.subroutines[closure] = closure
        return self.effect(TileMap(closure), tiles[0].type, *tiles)

    def tile_reduce(
        self, type: Tile, combine: Callable[[Value, Value], Value], tile: Value
    ) -> Value:
        """A tile of `type` in which every element is the combination of its row of `tile`."""
        key = (TileReduce, combine)
        if key not in self.subroutines:
            self.subroutines[key] = self._trace("combine", [tile.dtype] * 2, combine)
        return self.effect(TileReduce(self.subroutines[key]), type, tile)


def all_of(*conditions: Value | None) -> Value | None:
    """The conjunction of conditions. None stands for true, among them and as the result."""
    known = [condition for condition in conditions if condition is not None]
    return functools.reduce(operator.and_, known) if known else None


def subroutine(body: Callable[..., Value]) -> Callable[..., Value]:
    """Decorates a function of values, so that calls of it become calls in the generated source."""

    @functools.wraps(body)
    def call(*arguments: Value) -> Value:
        return arguments[0].builder.call(body, *arguments)

    return call
