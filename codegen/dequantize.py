"""Decodes one element of a quantised tensor, whose layout `lazyml/ir/blocks.py` describes.

The code is written for one element, apart from the vector load of its codes. Where the lanes of a
vector share a word or a scale, the index algebra sees that, and the builder moves the load out of
the loop over lanes.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import NamedTuple

from lazyml.codegen import storage
from lazyml.codegen.kernel_builder import KernelBuilder
from lazyml.codegen.kernel_ir.builder import Value
from lazyml.ir import dtypes
from lazyml.ir.blocks import FieldName, Plane
from lazyml.ir.index import Index
from lazyml.ir.node import Node, Op

#: The float32 2**23, in whose low bits a small integer can be written. Converting takes a slow
#: unit that a GPU has few of: 16 lanes a cycle against 128 on NVIDIA's.
_BIAS_BITS = 0x4B000000
#: Float32 has 13 more digits than float16.
_SPARE_DIGITS = 1 << 13
#: How many neighbouring codes are decoded together.
CODES = 8
_ONE_SCALE = {"low", "high", "scale"}


class _Entry(NamedTuple):
    """An element's bits in one field of the format: a word, and where in the word they are."""

    word: Value
    shift: Value
    length: int

    @property
    def mask(self) -> int:
        return (1 << self.length) - 1

    @property
    def bits(self) -> Value:
        return self.word >> self.shift & self.mask


class Element:
    """The element of a DEQUANTIZE node at a row-major position: `scale * steps + offset`.

    The words of `width` neighbours are loaded at once. Where one of `conditions` is negative, it
    is some other element.
    """

    def __init__(
        self,
        builder: KernelBuilder,
        node: Node,
        position: Index,
        width: int,
        conditions: Sequence[Index] = (),
    ) -> None:
        self._builder, self._node = builder, node
        self._entries: dict[FieldName, _Entry] = {}
        for plane, start in node.arg.planes(node.size)[0].items():
            word, shift = _find(builder, node.inputs[0], plane, start, position, conditions, width)
            for at, field in enumerate(plane.fields):
                self._entries[field.name] = _Entry(word, shift + at * field.bits, field.bits)

    @property
    def words(self) -> list[Value]:
        """A word of each of its loads."""
        return list(dict.fromkeys(entry.word for entry in self._entries.values()))

    def value(self) -> Value:
        """The whole of it, rounded to its dtype."""
        builder, dtype, steps = self._builder, self._node.dtype, self.steps()
        in_product = builder.kernel.leader is not None and builder.kernel.leader.op is Op.MATMUL
        is_simple = self._entries.keys() <= _ONE_SCALE and self._entries["scale"].length == 16
        if in_product and dtype is dtypes.float16 and is_simple:
            # Adding a large multiple and taking it away rounds to float16, without a conversion.
            # All that it loses is the sign of a zero.
            scale = self.scale()
            raised = steps * (scale * (_SPARE_DIGITS + 1))
            return builder.fma(steps, scale * -_SPARE_DIGITS, raised).named("decoded")
        return storage.normalise(self.scaled(steps), dtype).named("decoded")

    def scaled(self, steps: Value) -> Value:
        """The whole of it in float32, given its steps."""
        scale, offset = self.scale(), self.offset()
        return steps * scale if offset is None else self._builder.fma(steps, scale, offset)

    def code(self) -> Value:
        """Found as a word's offset in bytes, from which a load needs no further shift."""
        code, builder = self._code(), self._builder
        raised = builder.select(code.shift < 2, code.word << 2, code.word >> (code.shift - 2 & 31))
        return (raised & _whole(builder.coerce(code.mask << 2))) >> 2

    def subnormal(self) -> tuple[Value, Value]:
        """Its code times 2 ** (place - 24), and that place, which is below 8.

        Masking a word makes subnormal float16s of two codes at once, and widening those is exact.
        """
        code = self._code()
        place = code.shift & 7
        pair = code.word >> (code.shift & 8) & self._builder.coerce(code.mask * 0x10001) << place
        return storage.unpack(pair, code.shift >> 4, dtypes.float16), place

    def steps(self) -> Value:
        builder, format, code = self._builder, self._node.arg, self._code()
        if format.code_book:
            return steps_in_book(format.code_book, code.bits)
        place = code.shift & 15  # a smaller bias takes the place of a shift for each element
        bits = code.word >> (code.shift & 16) & builder.coerce(code.mask) << place
        return _as_float(bits, place, format.zero)

    def scale(self) -> Value:
        if "exponent" in self._entries:
            return _power_of_two(self._entries["exponent"].bits).named("scale")
        return self._factor("scale", "group_scale")

    def offset(self) -> Value | None:
        return self._factor("offset", "group_offset") if "offset" in self._entries else None

    def _factor(self, name: FieldName, group: FieldName) -> Value:
        if self._entries[name].length == 32:
            return self._entries[name].word.bitcast(dtypes.float32).named(name)
        value = storage.unpack(self._entries[name].bits, 0, dtypes.float16)
        if entry := self._entries.get(group):
            number = entry.bits
            if entry.length == 8:
                number = (number << 24).bitcast(dtypes.int32) >> 24
            value = value * number.to(dtypes.float32)
        return value.named(name)

    def _code(self) -> _Entry:
        """Low and high bits are joined a word at a time: for even codes, and for odd ones."""
        low, high = self._entries["low"], self._entries.get("high")
        if high is None:
            return low
        first = sum(low.mask << at for at in range(0, 32, 2 * low.length))
        second = first ^ 0xFFFFFFFF  # the bits that it brings from other codes are masked later
        even = low.word & first | high.word << low.length & second
        odd = low.word >> low.length & first | high.word & second
        word = self._builder.select((low.shift & low.length).equals(0), even, odd)
        return _Entry(word, low.shift & 31 - low.length, low.length + high.length)


def _whole(constant: Value) -> Value:
    """A constant that the driver must use as it is. It would take masks apart, and do more work."""
    return constant + constant.builder.run_time_zero("decoding", dtypes.uint32)


def _as_float(bits: Value, place: Value, zero: int) -> Value:
    """`(bits >> place) - zero`, for bits that fit in a float32's mantissa."""
    bias = _BIAS_BITS - (place << 23)
    # An instruction holds one constant. With the bias in a register, one masks and adds it.
    biased = bits | _whole(bias)
    return biased.bitcast(dtypes.float32) - (bias.bitcast(dtypes.float32) + zero)


def steps_in_book(code_book: Sequence[int], code: Value) -> Value:
    """A code's entry, as a float. Entries are the bytes of constants, so nothing is loaded."""
    builder, table = code.builder, bytes(entry - min(code_book) for entry in code_book)
    words = [builder.coerce(word) for (word,) in struct.iter_unpack("<I", table)]
    bit = 4
    while len(words) > 1:
        is_clear = (code & bit).equals(0)
        words = [
            builder.select(is_clear, *pair) for pair in zip(words[::2], words[1::2], strict=True)
        ]
        bit *= 2
    return _as_float(words[0] >> ((code & 3) << 3) & 0xFF, builder.coerce(0), -min(code_book))


def _power_of_two(exponent: Value) -> Value:
    """2 ** (exponent - 128), of which the least two are subnormal."""
    bits = exponent.builder.select(exponent < 2, exponent + 1 << 21, exponent - 1 << 23)
    return bits.bitcast(dtypes.float32)


def _find(
    builder: KernelBuilder,
    words: Node,
    plane: Plane,
    start: int,
    position: Index,
    conditions: Sequence[Index],
    width: int,
) -> tuple[Value, Value]:
    """Load the word with an element's entry in the plane at word `start`, and find the entry."""
    per_word, (runs, run) = 32 // plane.bits, plane.word_shape
    number, spacing = position // plane.span, runs * plane.bits
    # As many words at once as the lanes span. Planes are padded, so the load stays inside.
    count = next(n for n in (4, 2, 1) if n == 1 or n * per_word * plane.span <= width)
    first = builder.safe_index(number // (per_word * count) + start // count, conditions)
    loaded = builder.load(builder.inputs[words.arg], first, count)
    loaded.named(f"{plane.fields[0].name}_words")
    word = builder.lane(loaded, builder.index(number // per_word % count)) if count > 1 else loaded
    # Shifting the word for codes that are decoded together leaves each one's own shift a constant.
    together = run if width >= run else min(run, CODES)
    which, part = builder.index(number // run % runs), builder.index(number % run // together)
    word >>= which * plane.bits + part * (together * spacing)
    return word, builder.index(number % together) * spacing
