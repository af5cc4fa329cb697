"""The operations of the kernel IR: what an instruction computes from its operands.

An operation that needs nothing but its operands is a member of an enum, and any other is a frozen
dataclass. Those that refer to a subroutine or to a tile's placement are in `program.py`, as is
`Operation`, the union of them all. `type_rules.py` has the types that each takes and gives.

Integers wrap around. Floating-point operations are done as written: a printer must stop its
compiler from reordering or contracting them.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from lazyml.codegen.kernel_ir.types import Memory, Type
from lazyml.ir.dtypes import Number


class _Opcode(Enum):
    # Every instruction is looked up by its operation, and Enum's own hash is written in Python.
    __hash__ = object.__hash__


class Input(_Opcode):
    """A value that comes from outside the block that uses it. It has no operands."""

    #: A scalar or a size that is passed to the kernel.
    ARGUMENT = auto()
    #: The counter of a `Loop`, a uint32.
    COUNTER = auto()
    #: A parameter of a `Subroutine`.
    PARAMETER = auto()


class Builtin(_Opcode):
    """A uint32 that tells a thread where it is. It has no operands, and is visible everywhere."""

    #: The thread's number in its workgroup.
    THREAD = auto()
    #: The subgroup's number in its workgroup.
    SUBGROUP = auto()
    #: The workgroup's column in the grid.
    WORKGROUP_X = auto()
    #: The workgroup's row in the grid.
    WORKGROUP_Y = auto()
    #: The workgroups in a row of the grid.
    GRID_WIDTH = auto()


class Operator(_Opcode):
    """An infix operator of C, on two operands of one type. Its value is its symbol."""

    #: These four also work on tiles, element by element.
    ADD = "+"
    SUBTRACT = "-"
    MULTIPLY = "*"
    #: On integers, this and REMAINDER need operands that are not negative.
    DIVIDE = "/"
    REMAINDER = "%"
    #: Bitwise on integers, and logical on bools.
    AND = "&"
    OR = "|"
    XOR = "^"
    #: The count can be of any integer type. A signed value keeps its sign in a right shift.
    SHIFT_LEFT = "<<"
    SHIFT_RIGHT = ">>"
    #: These give a bool. With NaN, all are false but NOT_EQUAL.
    LESS = "<"
    LESS_EQUAL = "<="
    EQUAL = "=="
    NOT_EQUAL = "!="


SHIFTS = frozenset({Operator.SHIFT_LEFT, Operator.SHIFT_RIGHT})
COMPARISONS = frozenset({Operator.LESS, Operator.LESS_EQUAL, Operator.EQUAL, Operator.NOT_EQUAL})


class Math(_Opcode):
    """A function whose operands and result all have one type. Its value is its usual name."""

    #: Of two numbers. The result is undefined if one is NaN.
    MIN = "min"
    MAX = "max"
    #: The absolute value.
    ABS = "abs"
    #: A float rounded to a whole number: down, toward zero, and to the nearest with ties to even.
    FLOOR = "floor"
    TRUNC = "trunc"
    RINT = "rint"
    #: `a * b + c` of floats, with one rounding or two.
    FMA = "fma"
    #: Of a float, and only as accurate as the device makes them.
    SQRT = "sqrt"
    RSQRT = "rsqrt"
    EXP2 = "exp2"
    LOG2 = "log2"
    #: The zero bits above the highest set bit of a uint32.
    LEADING_ZEROS = "leading_zeros"
    #: The upper word of the product of two uint32s.
    MULTIPLY_HIGH = "multiply_high"
    #: The float16 that is nearest to a float32, as a float32.
    ROUND_HALF = "round_half"


class Basic(_Opcode):
    """The other operations that need nothing but their operands, which are named in brackets."""

    #: (x) `-x`.
    NEGATE = auto()
    #: (x) The complement of an integer or a bool.
    INVERT = auto()
    #: (x) Whether a float is NaN.
    IS_NAN = auto()
    #: (x) The same number in the result's type. A float must be in the range of an integer type
    #: that it becomes. A tile can change its dtype and its use.
    CONVERT = auto()
    #: (x) The same bits in the result's type.
    BITCAST = auto()
    #: (condition, then, otherwise) One of two values, which have both been computed.
    SELECT = auto()
    #: (*lanes) A vector.
    VECTOR = auto()
    #: (vector, index) One lane of a vector.
    LANE = auto()
    #: (low, high) Two float32s, rounded to float16, in one uint32.
    PACK_HALVES = auto()
    #: (word, which) The low (0) or high (1) float16 of a uint32, as a float32.
    UNPACK_HALF = auto()
    #: (a, b) Of int32s that each hold two int16s: the sum of the two products. Only a CPU has it.
    DOT_PAIRS = auto()
    #: (x, mask) The 32-bit `x` of the subgroup's thread whose number differs by the bits of `mask`.
    SHUFFLE_XOR = auto()
    #: (number) A tile in which every element is that float32.
    TILE_FILL = auto()
    #: (left, right, accumulator) `left @ right + accumulator`, on the matrix units.
    TILE_PRODUCT = auto()
    #: (tile, limits) Whether any element of a subgroup's tile is above the same one of another.
    TILE_EXCEEDS = auto()


@dataclass(frozen=True)
class Constant:
    """A literal number. It has no operands, and is visible everywhere."""

    number: Number


@dataclass(frozen=True)
class Load:
    """Reads memory at its operand, an index in units of the result's lanes.

    A single variable takes no index.
    """

    memory: Memory
    #: The type that the memory is read as. Only a buffer can be read as another than its own.
    stored: Type


class AtomicKind(_Opcode):
    """What an `Atomic` makes of an element and its operand."""

    ADD = "add"
    MAXIMUM = "maximum"
    MINIMUM = "minimum"
    AND = "and"
    OR = "or"
    #: Stores the operand if the element equals the expected value.
    COMPARE_SWAP = "compare_swap"


@dataclass(frozen=True)
class Atomic:
    """Updates a shared int32, or a buffer's element as the result's type. Gives what was there.

    Its operands are (index, value), or (index, expected, value) for COMPARE_SWAP.
    """

    memory: Memory
    kind: AtomicKind
