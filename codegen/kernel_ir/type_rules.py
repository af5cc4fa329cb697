"""The types that each operation takes and gives, and the ways in which memory can be accessed.

Each rule looks at one instruction or statement. `verifier.py` applies them to a whole program.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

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
    Copy,
    Instruction,
    Invoke,
    Placement,
    Subroutine,
    TileLoad,
    TileMap,
    TileReduce,
)
from lazyml.codegen.kernel_ir.types import REGISTER_TYPES, Memory, Tile, Type, register_type
from lazyml.ir import dtypes
from lazyml.ir.dtypes import DType

_BOOL = frozenset({dtypes.bool})
_UINT32 = frozenset({dtypes.uint32})
_FLOAT32 = frozenset({dtypes.float32})
_INTEGERS = frozenset(dtype for dtype in REGISTER_TYPES if dtype.is_integer)
_FLOATS = frozenset(dtype for dtype in REGISTER_TYPES if dtype.is_float)
_NUMBERS = _INTEGERS | _FLOATS
_BITS = _INTEGERS | _BOOL
#: An index that comes straight from a scalar of the graph is signed.
_BUFFER_INDICES = frozenset({dtypes.uint32, dtypes.int32})
_WORDS = frozenset(dtype for dtype in _NUMBERS if dtype.itemsize == 4)


def _signature(op: Operator | Math) -> tuple[int, frozenset[DType]]:
    """How many operands it takes, and the types that the first can have."""
    match op:
        case Operator.ADD | Operator.SUBTRACT | Operator.MULTIPLY | Operator.DIVIDE:
            return 2, _NUMBERS
        case Operator.LESS | Operator.LESS_EQUAL | Math.MIN | Math.MAX:
            return 2, _NUMBERS
        case Operator.REMAINDER | Operator.SHIFT_LEFT | Operator.SHIFT_RIGHT:
            return 2, _INTEGERS
        case Operator.AND | Operator.OR | Operator.XOR:
            return 2, _BITS
        case Operator.EQUAL | Operator.NOT_EQUAL:
            return 2, REGISTER_TYPES
        case Math.ABS:
            return 1, _NUMBERS
        case Math.FLOOR | Math.TRUNC | Math.RINT | Math.SQRT | Math.RSQRT | Math.EXP2 | Math.LOG2:
            return 1, _FLOATS
        case Math.FMA:
            return 3, _FLOATS
        case Math.LEADING_ZEROS:
            return 1, _UINT32
        case Math.MULTIPLY_HIGH:
            return 2, _UINT32
        case Math.ROUND_HALF:
            return 1, _FLOAT32


_ARITHMETIC: tuple[Operator | Math, ...] = (*Operator, *Math)
_SIGNATURES = {op: _signature(op) for op in _ARITHMETIC}
_ON_TILES = (Operator.ADD, Operator.SUBTRACT, Operator.MULTIPLY, Operator.DIVIDE)


def is_scalar(value: Instruction, types: Collection[DType]) -> bool:
    return value.lanes == 1 and value.type in types


def is_index(value: Instruction) -> bool:
    return value.lanes == 1 and value.type is dtypes.uint32


def is_condition(value: Instruction) -> bool:
    return value.lanes == 1 and value.type is dtypes.bool


def has_type(value: Instruction, type: Type, lanes: int = 1) -> bool:
    return value.lanes == lanes and (value.type is type or value.type == type)


def is_well_typed(value: Instruction) -> bool:
    """Whether an instruction's operands and result suit its operation."""
    op, operands = value.op, value.operands
    if value.lanes != 1 or value.type not in REGISTER_TYPES:
        is_vector = value.lanes in (2, 4) and value.type in REGISTER_TYPES
        if not (is_vector or (value.lanes == 1 and isinstance(value.type, Tile))):
            return False
    match op:
        case Operator() | Math():
            return _arithmetic_fits(op, value)
        case Constant():
            return not operands and is_scalar(value, REGISTER_TYPES)
        case Load():
            index = operands[0] if operands else None
            return len(operands) <= 1 and access_fits(op.memory, index, value, op.stored)
        case Basic():
            return _basic_fits(op, value)
        case Builtin() | Input.COUNTER:
            return not operands and is_index(value)
        case Input.ARGUMENT | Input.PARAMETER:
            return not operands
        case Atomic():
            return _atomic_fits(op, value)
        case Invoke(callee):
            scalars = all(operand.lanes == 1 for operand in operands)
            types = [operand.type for operand in operands]
            return scalars and _takes(callee, types, value.type, value.lanes)
        case TileLoad(memory, placement):
            return operands == placement.operands and tile_access_fits(memory, placement, value)
        case TileMap(callee):
            types = [dtypes.uint32, dtypes.uint32, *(operand.dtype for operand in operands)]
            return (
                isinstance(value.type, Tile)
                and {operand.type for operand in operands} == {value.type}
                and _takes(callee, types, value.dtype)
            )
        case TileReduce(callee):
            return (
                isinstance(tile := value.type, Tile)
                and len(operands) == 1
                and isinstance(source := operands[0].type, Tile)
                and tile.use == "accumulator"
                and source._replace(columns=tile.columns) == tile
                and _takes(callee, [tile.dtype] * 2, tile.dtype)
            )


def _arithmetic_fits(op: Operator | Math, value: Instruction) -> bool:
    (count, types), operands = _SIGNATURES[op], value.operands
    if len(operands) != count or value.lanes != 1:
        return False
    type = operands[0].type
    if op in SHIFTS:
        if operands[0].lanes != 1 or not is_scalar(operands[1], _INTEGERS):
            return False
    else:
        for operand in operands:
            if not has_type(operand, type):
                return False
    if type in types:
        return value.type is (dtypes.bool if op in COMPARISONS else type)
    return isinstance(type, Tile) and op in _ON_TILES and value.type == type


def _basic_fits(op: Basic, value: Instruction) -> bool:
    operands = value.operands

    def fits(result: Collection[DType], *wanted: Collection[DType]) -> bool:
        return (
            is_scalar(value, result)
            and len(operands) == len(wanted)
            and all(map(is_scalar, operands, wanted))
        )

    match op:
        case Basic.SELECT:
            return (
                len(operands) == 3
                and is_condition(operands[0])
                and has_type(operands[1], value.type, value.lanes)
                and has_type(operands[2], value.type, value.lanes)
            )
        case Basic.BITCAST:
            return fits(_NUMBERS, _NUMBERS) and value.dtype.bits == operands[0].dtype.bits
        case Basic.CONVERT:
            if not isinstance(tile := value.type, Tile):
                return fits(REGISTER_TYPES, REGISTER_TYPES)
            return (
                len(operands) == 1
                and isinstance(source := operands[0].type, Tile)
                and source._replace(dtype=tile.dtype, use=tile.use) == tile
                and source.use in (tile.use, "accumulator")
            )
        case Basic.LANE:
            return (
                len(operands) == 2
                and has_type(value, operands[0].type)
                and operands[0].lanes > 1
                and is_index(operands[1])
                and (operands[1].constant or 0) < operands[0].lanes
            )
        case Basic.VECTOR:
            return len(operands) == value.lanes > 1 and all(
                has_type(lane, value.type) for lane in operands
            )
        case Basic.NEGATE:
            return fits(_NUMBERS, [value.dtype])
        case Basic.INVERT:
            return fits(_BITS, [value.dtype])
        case Basic.IS_NAN:
            return fits(_BOOL, _FLOATS)
        case Basic.PACK_HALVES:
            return fits(_UINT32, _FLOAT32, _FLOAT32)
        case Basic.UNPACK_HALF:
            return fits(_FLOAT32, _UINT32, _UINT32) and (operands[1].constant or 0) < 2
        case Basic.DOT_PAIRS:
            return fits(*[[dtypes.int32]] * 3)
        case Basic.SHUFFLE_XOR:
            return fits(_WORDS, [value.dtype], _UINT32)
        case Basic.TILE_FILL:
            is_tile = isinstance(value.type, Tile)
            return is_tile and len(operands) == 1 and is_scalar(operands[0], _FLOAT32)
        case Basic.TILE_PRODUCT:
            return _product_fits(value)
        case Basic.TILE_EXCEEDS:
            return (
                is_condition(value)
                and len(operands) == 2
                and isinstance(source := operands[0].type, Tile)
                and (source.scope, source) == ("subgroup", operands[1].type)
            )


def _product_fits(value: Instruction) -> bool:
    types, sums = [operand.type for operand in value.operands], value.type
    if not (types and isinstance(left := types[0], Tile) and isinstance(sums, Tile)):
        return False
    return sums.use == "accumulator" and types == [
        Tile(left.dtype, sums.rows, left.columns, "left", sums.scope),
        Tile(left.dtype, left.columns, sums.columns, "right", sums.scope),
        sums,
    ]


def _takes(callee: Subroutine, types: Sequence[Type], result: Type, lanes: int = 1) -> bool:
    parameters = [parameter.type for parameter in callee.parameters]
    return (parameters, callee.result, callee.lanes) == (types, result, lanes)


def _atomic_fits(op: Atomic, value: Instruction) -> bool:
    operands = value.operands
    is_counter = op.memory.space == "shared" and op.memory.type is value.type is dtypes.int32
    return (
        (op.memory.space == "buffer" or is_counter)
        and op.memory.writable
        and len(operands) == (3 if op.kind is AtomicKind.COMPARE_SWAP else 2)
        and is_index(operands[0])
        and is_scalar(value, _INTEGERS | _FLOAT32 if op.kind is AtomicKind.ADD else _INTEGERS)
        and all(has_type(operand, value.type) for operand in operands[1:])
    )


def access_fits(
    memory: Memory, index: Instruction | None, value: Instruction, stored: Type
) -> bool:
    """Whether `value` can be loaded from, or stored to, a memory that is taken as `stored`."""
    if value.type is not stored and value.type != register_type(stored):
        return False
    if memory.space == "buffer":
        return (
            index is not None and is_scalar(index, _BUFFER_INDICES) and not isinstance(stored, Tile)
        )
    if stored is not memory.type and stored != memory.type:
        return False
    if value.lanes != memory.lanes and not (value.lanes == 1 and memory.space == "shared"):
        return False
    if index is None or memory.length is None:
        return index is None and memory.length is None
    return is_index(index) and ((index.constant or 0) + 1) * value.lanes <= memory.length


def tile_access_fits(memory: Memory, placement: Placement, value: Instruction) -> bool:
    """Whether the tile `value` can be loaded from, or stored to, that place."""
    if not isinstance(value.type, Tile) or not all(map(is_index, placement.operands)):
        return False
    if value.type.scope == "workgroup":
        return memory.space == "buffer" and len(placement.window) == 4
    return memory.space != "local" and not placement.window and not placement.clamped


def copy_fits(copy: Copy) -> bool:
    return (
        (copy.source.space, copy.target.space) == ("buffer", "shared")
        and copy.target.lanes * copy.target.dtype.itemsize == 16
        and is_index(copy.source_index)
        and is_index(copy.target_index)
        and is_condition(copy.inside)
    )
