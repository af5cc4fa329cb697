"""Loads and stores, each in the cheapest form that its index allows.

Lanes whose indices lie close together are loaded as a plain vector, even if some of them are idle
and out of bounds. So all memory must have a margin that can be read. Stores are exact.
"""

from __future__ import annotations

import math

from lazyml.codegen.printers.llvm.function import Register, integers, vector_type
from lazyml.codegen.printers.llvm.lanes import Lanes, Sum, element_type, varies
from lazyml.ir.dtypes import DType
from lazyml.ir.sizes import power_of_two_above

#: The bytes before and after a buffer, or the scratch memory, that a kernel may read.
MARGIN = 4096
#: Indices that span up to this many vectors are loaded whole and shuffled. Others are gathered.
MAX_STRIDE = 4
#: Runs of this many neighbours are stored one by one. Shorter ones are scattered.
_SHORTEST_RUN = 4
CACHE_LINE = 64


class Array:
    """A buffer or a shared array, taken as elements of one dtype."""

    def __init__(self, code: Lanes, start: Register, dtype: DType) -> None:
        self.code, self.start, self.element = code, start, element_type(dtype)
        self.itemsize, self.alignment = dtype.itemsize, integers("i32", dtype.itemsize)

    def _moved(self, address: Register, by: Register) -> Register:
        if by.known == (0,):
            return address
        text = f"getelementptr {self.element}, {address}, {by}"
        return self.code.pure(text, "ptr", by.lanes, address, by)

    def _address(self, index: Sum, offset: int) -> Register:
        return self._moved(
            self._moved(self.start, self.code.position(index)), integers("i64", offset)
        )

    def _scattered(
        self, name: str, index: Sum, mask: Register | None
    ) -> tuple[str, list[Register]]:
        """The intrinsic that gathers or scatters, and the operands that say where."""
        code = self.code
        addresses = self._moved(self.start, code.vector(index))
        suffix = Register("", self.element, code.width).suffix
        running = code.vector(mask or integers("i1", 1))
        return f"masked.{name}.{suffix}.{addresses.suffix}", [addresses, self.alignment, running]

    def load(self, index: Sum) -> Register:
        code = self.code
        match index.scattered:
            case [(choice, factor)] if choice in code.choices:
                condition, then, otherwise = code.choices[choice]
                rest = index.plus(Sum(((choice, -factor),)))
                first, second = (
                    self._load(
                        rest.plus(side.times(factor)), code.narrowed(wanted), may_be_idle=True
                    )
                    for side, wanted in ((then, condition), (otherwise, code.inverted(condition)))
                )
                return code.select(condition, code.vector(first), code.vector(second))
        return self._load(index, code.mask, may_be_idle=False)

    def _load(self, index: Sum, mask: Register | None, may_be_idle: bool) -> Register:
        """If all lanes `may_be_idle`, the index may be anywhere."""
        code, lowest = self.code, min(index.offsets)
        span = max(index.offsets) - lowest + 1
        if index.scattered or span > MAX_STRIDE * code.width:
            type = vector_type(self.element, code.width)
            name, where = self._scattered("gather", index, mask)
            idle = Register("zeroinitializer", self.element, code.width)
            return code.effect(code.call(type, name, *where, idle), self.element, code.width)
        address = self._address(index, lowest)
        if may_be_idle and mask and address != self.start:
            address = code.select(code.in_any(mask), address, self.start)
        count = power_of_two_above(span)
        text = f"load {vector_type(self.element, count)}, {address}, align {self.alignment.text}"
        loaded = code.effect(text, self.element, count)
        order = [offset - lowest for offset in index.offsets]
        return loaded if order == list(range(count)) else code.shuffle(loaded, *order)

    def prefetch(self, index: Sum) -> None:
        """Fetch the cache lines of neighbouring lanes. A gather is not worth it."""
        code, per_line = self.code, CACHE_LINE // self.itemsize
        lowest, highest = min(index.offsets), max(index.offsets)
        if not index.scattered and highest - lowest < MAX_STRIDE * code.width:
            for offset in range(lowest, highest + 1, per_line):
                hints = (integers("i32", n) for n in (0, 2, 1))  # to read, into L2, as data
                code.line(code.call("void", "prefetch.p0", self._address(index, offset), *hints))

    def store(self, index: Sum, value: Register) -> None:
        """Of several lanes with one index, any may win."""
        code, mask, first = self.code, self.code.mask, index.offsets[0]
        if not varies(index) and varies(value) and (mask is None or mask.known):
            value = code.shuffle(value, mask.known.index(1) if mask and mask.known else 0)
        if not varies(index) and not varies(value):
            code.line(f"store {value}, {self._address(index, first)}, align {self.alignment.text}")
            return
        value, run = code.vector(value), _run_length(index.offsets)
        if index.scattered or run < (code.width if mask else min(code.width, _SHORTEST_RUN)):
            name, where = self._scattered("scatter", index, mask)
            code.line(code.call("void", name, value, *where))
        elif mask:
            operands = value, self._address(index, first), self.alignment, mask
            code.line(code.call("void", f"masked.store.{value.suffix}.p0", *operands))
        else:
            for lane in range(0, code.width, run):
                part = code.shuffle(value, *range(lane, lane + run)) if run < code.width else value
                address = self._address(index, index.offsets[lane])
                code.line(f"store {part}, {address}, align {self.alignment.text}")


def _run_length(offsets: tuple[int, ...]) -> int:
    """The longest power of two such that each run of so many lanes has consecutive indices."""
    breaks = (lane for lane in range(1, len(offsets)) if offsets[lane] != offsets[lane - 1] + 1)
    return math.gcd(len(offsets), *breaks)
