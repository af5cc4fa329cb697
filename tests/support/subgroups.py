"""Rewrites a program for one chip's subgroups and matrix units, to run on narrower subgroups.

A software driver has subgroups of 8 and units of 8x8x8. It can be told to have wider subgroups, but
then its shuffles are wrong. So a shuffle that leaves the driver's subgroup goes through shared
memory, and each tile becomes an array in each thread. Long loops lose their request to be unrolled,
which would take the driver most of the time. The rest of the program stays as it is.
"""

import dataclasses

from lazyml.codegen import storage
from lazyml.codegen.kernel_ir.operations import Basic, Builtin, Load, Operator
from lazyml.codegen.kernel_ir.program import (
    Barrier,
    Define,
    Loop,
    Store,
    StoreTile,
    TileLoad,
    blocks_of,
    walk,
)
from lazyml.codegen.kernel_ir.types import Tile
from lazyml.codegen.kernel_ir.verifier import verify
from lazyml.codegen.passes.rewriter import Rewriter
from lazyml.ir import dtypes

_MAX_UNROLLED = 150
#: After so many iterations in all, Debian's driver stops a thread's loops silently.
_MAX_ITERATIONS = 65535


def narrowed(program, capabilities, subgroup_size):
    """A program for `capabilities`, as one for subgroups of `subgroup_size` and no matrix units."""
    if program.uses_subgroups:
        assert program.workgroup_size % capabilities.subgroup_size == 0, "subgroups must be full"
    rewriter = _Tiles(program, capabilities, subgroup_size)
    program = rewriter.run()
    program.shared += rewriter.shared_arrays
    verify(program)  # among its rules: the whole workgroup reaches each barrier that was added
    assert _iterations(program.body) <= _MAX_ITERATIONS, f"{program.name} is too long to imitate"
    return program


def _iterations(block):
    """Those of loops that are not unrolled. A count that is known only at run time is 1."""
    total = 0
    for statement in block.statements:
        inner = sum(map(_iterations, blocks_of(statement)))
        if isinstance(statement, Loop):
            count = (statement.count is not None and statement.count.constant) or 1
            inner = count * (inner + (not statement.unroll))
        total += inner
    return total


def _length(statement):
    """How many statements it is when unrolled."""
    inner = sum(_length(x) for block in blocks_of(statement) for x in block.statements)
    is_unrolled = isinstance(statement, Loop) and statement.unroll
    return 1 + inner * (statement.count.constant if is_unrolled else 1)


class _Subgroups(Rewriter):
    def __init__(self, program, capabilities, native):
        super().__init__(program)
        self.chip, self.size, self.native = capabilities, capabilities.subgroup_size, native
        self.thread = self.builtin(Builtin.THREAD)

    def get(self, old):
        return self.thread // self.size if old.op is Builtin.SUBGROUP else super().get(old)

    def emit(self, statement):
        widens = isinstance(statement, Barrier) and self.size > self.native
        super().emit(Barrier() if widens else statement)

    def new_value(self, old, operands):
        if old.op is not Basic.SHUFFLE_XOR:
            return super().new_value(old, operands)
        value, mask = operands
        assert mask.constant < self.size, "a shuffle must stay in its subgroup"
        if mask.constant < self.native:
            return super().new_value(old, operands)
        if not self.shared_arrays:
            self.shared("shuffled", dtypes.uint32, self.program.workgroup_size)
        (words,) = self.shared_arrays
        self.barrier()
        self.store(words, self.thread, value.bitcast(dtypes.uint32))
        self.barrier()
        return self.load(words, self.thread ^ mask).bitcast(value.dtype)


class _Tiles(_Subgroups):
    """A thread has some rows of one column of an accumulator, and all that their products need.

    A tile's value is a local array of float32, line by line. Lines run along the depth.
    """

    def _extent(self, tile):
        """A thread's lines, and their length."""
        unit = self.chip.matrix_units[0]
        shapes = {
            "left": (unit.rows, unit.depth),
            "right": (unit.depth, unit.columns),
            "accumulator": (unit.rows, unit.columns),
        }
        assert tile.scope == "subgroup" and (tile.rows, tile.columns) == shapes[tile.use]
        assert tile.dtype is dtypes.float32 or self.chip.matrix_unit(tile.dtype)
        down = unit.rows * unit.columns // self.size
        extents = {"left": (down, unit.depth), "right": (1, unit.depth), "accumulator": (down, 1)}
        return extents[tile.use]

    def _count(self, tile):
        lines, length = self._extent(tile)
        return lines * length

    def _each(self, tile):
        """Loop over a thread's elements. Yields each one's index, row and column."""
        (lines, length), across = self._extent(tile), self.chip.matrix_units[0].columns
        lane, part = self.thread % self.size, min(length, 4)  # in parts, to save iterations
        with self.loop(lines * length // part) as outer, self.loop(part, unroll=True) as inner:
            at = outer * part + inner
            row = at if tile.use == "right" else lane // across * lines + at // length
            yield at, row, at % length if tile.use == "left" else lane % across

    def _position(self, placement, tile, row, column):
        """As on a GPU, an offset or a stride that is no multiple of 16 bytes goes wrong."""
        run = 16 // tile.dtype.itemsize
        offset, stride = (self.get(x) // run * run for x in placement.operands)
        return offset + (column * stride + row if placement.transposed else row * stride + column)

    def _read(self, memory, at, dtype):
        if memory.space == "buffer":
            return storage.decode(self.load(memory, at, stored=storage.memory_dtype(dtype)), dtype)
        if dtype is dtypes.float32:
            return self.load(memory, at).bitcast(dtype)
        return storage.unpack(self.load(memory, at // 2), at % 2, dtype)

    def new_memory(self, old):
        if not isinstance(old.type, Tile):
            return super().new_memory(old)
        length = (old.length or 1) * self._count(old.type)
        return dataclasses.replace(old, type=dtypes.float32, length=length)

    def new_loop(self, old):
        values = (x.value for x in walk(old.body) if isinstance(x, Define | Store))
        is_long = _length(old) > _MAX_UNROLLED or any(isinstance(x.type, Tile) for x in values)
        super().new_loop(dataclasses.replace(old, unroll=old.unroll and not is_long))

    def new_value(self, old, operands):
        if not isinstance(old.type, Tile):
            return super().new_value(old, operands)
        count = self._count(old.type)
        result = self.local("tile", dtypes.float32, count)
        for at, row, column in self._each(old.type):
            match old.op:
                case Basic.TILE_FILL:
                    value = operands[0]
                case Load(memory):
                    slot = operands[0] if operands else 0
                    value = self.load(self.memories[memory], slot * count + at)
                case TileLoad(memory, placement):
                    position = self._position(placement, old.type, row, column)
                    value = self._read(self.memories[memory], position, old.dtype)
                case Operator():
                    value = self.binary(old.op, *(self.load(tile, at) for tile in operands))
                case Basic.TILE_PRODUCT:
                    (left, right, total), depth = operands, old.operands[0].type.columns
                    value = self.load(total, at)
                    for k in range(depth):
                        value = self.fma(
                            self.load(left, at * depth + k), self.load(right, k), value
                        )
                case _:
                    raise NotImplementedError(f"{old.op} on a tile")
            self.store(result, at, value)
        return result

    def new_store(self, old, index, value):
        if not isinstance(old.stored, Tile):
            super().new_store(old, index, value)
            return
        start = 0 if index is None else index * self._count(old.stored)
        for at, _, _ in self._each(old.stored):
            self.store(self.memories[old.memory], start + at, self.load(value, at))

    def _statement(self, statement):
        if not isinstance(statement, StoreTile):
            super()._statement(statement)
            return
        memory, tile = self.memories[statement.memory], statement.value.type
        assert tile.dtype is dtypes.float32 and memory.dtype.itemsize == 4
        for at, row, column in self._each(tile):
            value = self.load(self.get(statement.value), at).bitcast(memory.dtype)
            self.store(memory, self._position(statement.placement, tile, row, column), value)
