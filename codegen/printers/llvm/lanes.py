"""Values across the lanes of a workgroup.

A value that is the same in all lanes stays a scalar. A uint32 is kept as a `Sum`, which shows
whether the lanes' indices are neighbours, and so whether a load is one instruction or a gather.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from lazyml.codegen.printers.llvm.function import Function, Register, integers
from lazyml.ir import dtypes
from lazyml.ir.dtypes import DType, Number


def element_type(dtype: DType) -> str:
    """LLVM's name for a register type, or for a type in memory."""
    if dtype.is_float:
        return {16: "half", 32: "float", 64: "double"}[dtype.bits]
    return "i1" if dtype is dtypes.bool else f"i{dtype.bits}"


def signed(number: int, bits: int = 32) -> int:
    half = 1 << bits - 1
    return (number + half) % (2 * half) - half


class Sum(NamedTuple):
    """A uint32: multiples of some registers, plus a constant that may differ by lane."""

    terms: tuple[tuple[Register, int], ...]
    #: One for each lane, or one for all. These and the factors are signed.
    offsets: tuple[int, ...] = (0,)

    @staticmethod
    def of(terms: Iterable[tuple[Register, int]], offsets: Iterable[int]) -> Sum:
        factors: dict[Register, int] = {}
        for register, factor in terms:
            factors[register] = signed(factors.get(register, 0) + factor)
        numbers = tuple(map(signed, offsets))
        kept = tuple(term for term in factors.items() if term[1])
        return Sum(kept, numbers[:1] if len(set(numbers)) == 1 else numbers)

    def plus(self, other: Sum) -> Sum:
        return Sum.of(self.terms + other.terms, map(sum, paired(self.offsets, other.offsets)))

    def times(self, factor: int) -> Sum:
        terms = ((register, own * factor) for register, own in self.terms)
        return Sum.of(terms, (offset * factor for offset in self.offsets))

    @property
    def scattered(self) -> list[tuple[Register, int]]:
        """The terms that differ by lane in a way that is not known."""
        return [term for term in self.terms if term[0].lanes > 1]


#: What stands for an instruction's result. Those with several `lanes` of their own are lists.
Form = Register | Sum


def paired(first: tuple[int, ...], second: tuple[int, ...]) -> Iterable[tuple[int, int]]:
    """Two constants lane by lane, of which either may have one number for all."""
    count = max(len(first), len(second))
    return zip(first * (count // len(first)), second * (count // len(second)), strict=True)


def literal(number: Number, dtype: DType) -> Form:
    if dtype is dtypes.uint32:
        return Sum.of((), [int(number)])
    if dtype.is_float:  # LLVM writes any float as the bits of a double
        with np.errstate(over="ignore"):
            bits = struct.pack(">d", dtype.dtype.type(number))
        return Register(f"0x{bits.hex()}", element_type(dtype))
    return integers(
        element_type(dtype), signed(int(number), dtype.bits) if dtype.is_integer else int(number)
    )


def as_form(register: Register, dtype: DType) -> Form:
    return Sum(((register, 1),)) if dtype is dtypes.uint32 else register


def varies(form: Form) -> bool:
    """Whether lanes may differ."""
    if isinstance(form, Sum):
        return len(form.offsets) > 1 or bool(form.scattered)
    return form.lanes > 1


class Lanes(Function):
    """A function that runs `width` threads at once."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        #: The lanes that run the present block. None stands for all.
        self.mask: Register | None = None
        #: The condition and the two sides of each uint32 that is a choice between indices.
        self.choices: dict[Register, tuple[Register, Sum, Sum]] = {}
        #: The 64-bit form of each loop's counter.
        self.counters: dict[Register, Register] = {}

    def register(self, form: Form) -> Register:
        """A scalar if the lanes agree, and otherwise a vector."""
        if isinstance(form, Register):
            return form
        offsets = integers("i32", *form.offsets)
        if not form.terms:
            return offsets
        common = self._total(term for term in form.terms if term[0].lanes == 1)
        own = self._total(form.scattered)
        parts = [part for part in (own, offsets if any(form.offsets) else None, common) if part]
        return functools.reduce(lambda a, b: self.binary("add", *self.alike(a, b)), parts)

    def vector(self, form: Form) -> Register:
        value = self.register(form)
        if value.lanes == self.width:
            return value
        if value.known:
            return integers(value.element, *value.known * self.width)
        first = f"insertelement <{self.width} x {value.element}> poison, {value}, i32 0"
        return self.shuffle(self.pure(first, value.element, self.width, value), *[0] * self.width)

    def alike(self, *forms: Form) -> list[Register]:
        """All as scalars, or all as vectors."""
        return list(map(self.vector if any(map(varies, forms)) else self.register, forms))

    def _total(self, terms: Iterable[tuple[Register, int]]) -> Register | None:
        """Terms of outer loops are added first, so that their sum moves out of the inner ones."""
        total = None
        for value, factor in sorted(terms, key=lambda term: term[0].depth):
            if factor != 1:
                value = self.binary("mul", value, integers(value.element, *[factor] * value.lanes))
            total = self.binary("add", total, value) if total else value
        return total

    def position(self, index: Sum) -> Register:
        """The scalar terms of an index, added in 64 bits.

        No index reaches 2**31, so this sum is the one that wraps in 32 bits. But LLVM can turn it
        into a pointer that steps through a loop.
        """
        wide = ((self.counters.get(x) or self.cast("sext", x, "i64"), n) for x, n in index.terms)
        return self._total(wide) or integers("i64", 0)

    def narrowed(self, condition: Register) -> Register:
        """The running lanes in which a condition holds."""
        if self.mask is None:
            return condition
        return self.binary("and", self.mask, self.vector(condition))

    def in_any(self, mask: Register) -> Register:
        if mask.known:
            return integers("i1", any(mask.known) * 1)
        if mask.lanes == 1:
            return mask
        return self.pure(self.call("i1", f"vector.reduce.or.{mask.suffix}", mask), "i1", 1, mask)

    def inverted(self, value: Register) -> Register:
        return self.binary("xor", value, integers(value.element, *[-1] * value.lanes))
