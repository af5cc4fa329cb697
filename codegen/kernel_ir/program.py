"""A kernel in the kernel IR: instructions, structured statements and subroutines.

This is plain data, which `builder.py` makes, `verifier.py` checks and the printers spell. An
instruction is defined once, and is visible in the rest of its block and the blocks inside that.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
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
from lazyml.codegen.kernel_ir.types import Memory, Scope, Tile, Type
from lazyml.ir.dtypes import DType, Number


@dataclass(eq=False, slots=True)
class Instruction:
    """An operation on some operands. As an operand itself, it stands for its result."""

    op: Operation
    type: Type
    operands: tuple[Instruction, ...] = field(default=(), repr=False)
    lanes: int = 1
    #: A hint for printers.
    name: str | None = None

    @property
    def dtype(self) -> DType:
        return self.type.dtype if isinstance(self.type, Tile) else self.type

    @property
    def constant(self) -> Number | None:
        """Its number, if it is a literal."""
        return self.op.number if isinstance(self.op, Constant) else None


class Placement(NamedTuple):
    """Where a tile lies in memory. Offsets and strides count elements of the tile's dtype."""

    #: The start of the matrix, a multiple of 16 bytes.
    offset: Instruction
    #: The distance between rows, or between columns if `transposed`.
    stride: Instruction
    transposed: bool = False
    #: For workgroup tiles: the tile's first row and column in the matrix, and the matrix's rows
    #: and columns. Subgroup tiles start at `offset`.
    window: tuple[Instruction, ...] = ()
    #: Whether the tile may stick out of the matrix, where it reads zeros and writes nothing.
    clamped: bool = False

    @property
    def operands(self) -> tuple[Instruction, ...]:
        return (self.offset, self.stride, *self.window)


# The operations that `operations.py` leaves out


@dataclass(frozen=True)
class Invoke:
    """Calls a subroutine with its operands as the arguments."""

    subroutine: Subroutine


@dataclass(frozen=True)
class TileLoad:
    """Reads a tile from a buffer or a shared array. Its operands are those of the placement."""

    memory: Memory
    placement: Placement


@dataclass(frozen=True)
class TileMap:
    """The tile of `subroutine(row, column, *elements)`. Its operands are tiles of one type."""

    subroutine: Subroutine


@dataclass(frozen=True)
class TileReduce:
    """Reduces each row of a tile with `subroutine(a, b)`, and repeats that across the result."""

    subroutine: Subroutine


Operation = (
    Constant
    | Input
    | Builtin
    | Operator
    | Math
    | Basic
    | Load
    | Atomic
    | Invoke
    | TileLoad
    | TileMap
    | TileReduce
)


# Statements


@dataclass(eq=False)
class Block:
    """A sequence of statements. Its other fields matter only while it is being built."""

    statements: list[Statement] = field(default_factory=list)
    depth: int = 0
    is_open: bool = True
    #: Values that do not depend on anything in a transparent block are defined before it.
    transparent: bool = False


@dataclass(eq=False)
class Define:
    """Runs an instruction."""

    value: Instruction


@dataclass(eq=False)
class Declare:
    """Makes a local array or variable, whose contents are undefined at first."""

    memory: Memory


@dataclass(eq=False)
class Store:
    """Writes a value to memory."""

    memory: Memory
    #: In units of the value's lanes. None for a single variable.
    index: Instruction | None
    value: Instruction
    #: The type that the memory is written as.
    stored: Type


@dataclass(eq=False)
class StoreTile:
    """Writes a tile to a buffer or a shared array."""

    memory: Memory
    placement: Placement
    value: Instruction


@dataclass(eq=False)
class Copy:
    """Starts to move 16 bytes from a buffer to a shared array. Indices count in 16 bytes."""

    target: Memory
    target_index: Instruction
    source: Memory
    source_index: Instruction
    #: Where this is false, zeros are written and nothing is read.
    inside: Instruction


@dataclass(eq=False)
class CommitCopies:
    """Makes a batch of the copies that the thread has started since its last batch."""


@dataclass(eq=False)
class AwaitCopies:
    """Waits until at most the thread's last `pending` batches of copies are still running."""

    pending: int


@dataclass(eq=False)
class Prefetch:
    """Hints that an element of a buffer will be used soon. The index may be out of range."""

    memory: Memory
    index: Instruction


@dataclass(eq=False)
class Loop:
    """Counts from 0 up to `count`. Without a count, it runs until a `Break`."""

    counter: Instruction
    count: Instruction | None
    body: Block
    #: Only if the count is a constant.
    unroll: bool


@dataclass(eq=False)
class If:
    """Runs one of two blocks."""

    condition: Instruction
    then: Block
    otherwise: Block | None = None


@dataclass(eq=False)
class Barrier:
    """Waits for the other threads of the scope, and makes their writes to shared arrays visible."""

    scope: Scope = "workgroup"


@dataclass(eq=False)
class Break:
    """Leaves the innermost loop."""


@dataclass(eq=False)
class Return:
    """Returns a value from a subroutine. Without a value, it ends the thread."""

    value: Instruction | None = None


Statement = (
    Define
    | Declare
    | Store
    | StoreTile
    | Copy
    | CommitCopies
    | AwaitCopies
    | Prefetch
    | Loop
    | If
    | Barrier
    | Break
    | Return
)


@dataclass(eq=False)
class Subroutine:
    """A function in a kernel's source. Its body ends with a `Return`."""

    name: str
    parameters: tuple[Instruction, ...]
    result: Type
    body: Block = field(repr=False)
    #: Values of the caller that the body uses. Only the subroutine of a `TileMap` has any.
    captured: tuple[Instruction, ...] = ()

    @property
    def lanes(self) -> int:
        """The lanes of its result."""
        last = self.body.statements[-1]
        return last.value.lanes if isinstance(last, Return) and last.value is not None else 1


@dataclass(eq=False)
class Program:
    """One kernel. Its arguments are the buffers, then the scalars, then the sizes."""

    name: str
    comment: str
    #: The kernel's inputs, its outputs, and last the word for index faults if `checks_indices`.
    buffers: list[Memory]
    checks_indices: bool
    scalars: Sequence[Instruction]
    #: Each size argument, with its value for the kernel that was lowered.
    sizes: Sequence[tuple[Instruction, int]]
    shared: list[Memory]
    #: Callees first.
    subroutines: list[Subroutine]
    body: Block
    workgroup_size: int
    grid: tuple[int, int]
    #: Whether it relies on subgroups being of the size in the device's capabilities.
    uses_subgroups: bool

    @property
    def arguments(self) -> list[Instruction]:
        """Those that follow the buffers."""
        return [*self.scalars, *(value for value, _ in self.sizes)]

    @property
    def extents(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The workgroups, and the threads of each, in three dimensions."""
        return (*self.grid, 1), (self.workgroup_size, 1, 1)

    def statements(self) -> list[Statement]:
        """All of them, the subroutines' first."""
        bodies = (*(subroutine.body for subroutine in self.subroutines), self.body)
        return [statement for body in bodies for statement in walk(body)]

    def instructions(self) -> Iterator[Instruction]:
        """All that a `Define` runs."""
        return (s.value for s in self.statements() if isinstance(s, Define))


def operands_of(statement: Statement) -> tuple[Instruction, ...]:
    """The values that a statement reads, not counting those that its inner blocks read."""
    match statement:
        case Define():
            op, operands = statement.value.op, statement.value.operands
            return (*operands, *op.subroutine.captured) if isinstance(op, TileMap) else operands
        case Store(_, index, value):
            return (value,) if index is None else (index, value)
        case StoreTile(_, placement, value):
            return (*placement.operands, value)
        case Copy(_, target_index, _, source_index, inside):
            return (target_index, source_index, inside)
        case Prefetch(_, index):
            return (index,)
        case Loop(count=used) | If(condition=used) | Return(value=used):
            return () if used is None else (used,)
        case Declare() | CommitCopies() | AwaitCopies() | Barrier() | Break():
            return ()


def blocks_of(statement: Statement) -> tuple[Block, ...]:
    """The blocks directly inside a statement."""
    if isinstance(statement, If):
        return (statement.then, statement.otherwise) if statement.otherwise else (statement.then,)
    return (statement.body,) if isinstance(statement, Loop) else ()


def walk(block: Block) -> list[Statement]:
    """Every statement in a block, at any depth, in the order of the source."""
    found = []
    for statement in block.statements:
        found.append(statement)
        if not isinstance(statement, Define):
            for inner in blocks_of(statement):
                found += walk(inner)
    return found


def _writes(op: Operation) -> bool:
    if isinstance(op, TileMap):
        stores = (s for s in walk(op.subroutine.body) if isinstance(s, Store))
        return any(store.memory.space == "buffer" for store in stores)
    return isinstance(op, Atomic)


def remove_dead_values(block: Block) -> None:
    """Drop the instructions whose results nothing uses, unless they write to a buffer."""
    live: set[Instruction] = set()

    def sweep(block: Block) -> None:
        kept = []
        for statement in reversed(block.statements):
            if not isinstance(statement, Define):
                for inner in blocks_of(statement):
                    sweep(inner)
            elif statement.value not in live and not _writes(statement.value.op):
                continue
            live.update(operands_of(statement))
            kept.append(statement)
        block.statements = kept[::-1]

    sweep(block)
