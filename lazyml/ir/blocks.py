"""ggml's block formats for quantised weights, and their layout in device memory.

ggml interleaves scales and codes in blocks of 18, 34 or 210 bytes, which rules out aligned loads.
Here each field is stored contiguously, as a *plane*, in element order but for the high bits in each
word. An offset lies beside its scale, so that one load brings both. One buffer of 32-bit words
holds the planes one after another. An element's value, in float32, is

    scale * group_scale * steps + offset * group_offset

without the fields that its format lacks. `steps` is the element's code less the format's zero, or
the code's entry in a code book. In ggml's formats every product is exact, so their order does not
matter.

Files and pickles hold ggml's bytes, so this layout is free to change.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from lazyml.ir.sizes import ceil_div, round_up

FieldName = Literal["low", "high", "scale", "exponent", "offset", "group_scale", "group_offset"]
Array = np.ndarray[Any, np.dtype[Any]]
#: Each field's entries, as unsigned integers.
Fields = dict[FieldName, Array]

#: Planes start at multiples of this many words, the widest load.
_ALIGNMENT = 4
#: The fields of each plane, of which a format has some.
_PLANES: tuple[tuple[FieldName, ...], ...] = (
    ("low",),
    ("high",),
    ("scale", "offset"),
    ("exponent",),
    ("group_scale", "group_offset"),
)


class Field(NamedTuple):
    """One field of a block format.

    `low` and `high` are the low and high bits of an element's code. `scale` and `offset` are
    floats. In place of a scale, an `exponent` e stands for 2 ** (e - 128). `group_scale` and
    `group_offset` are int8, or unsigned if they have fewer bits.
    """

    name: FieldName
    bits: int
    #: How many elements share an entry.
    span: int


class Plane(NamedTuple):
    """Fields of one size whose entries take turns."""

    fields: tuple[Field, ...]
    #: How many runs of a word's entries take turns. High bits have a run for each word of low bits,
    #: so that one shift lines them up with those.
    runs: int = 1

    @property
    def bits(self) -> int:
        return sum(field.bits for field in self.fields)

    @property
    def span(self) -> int:
        return self.fields[0].span

    @property
    def word_shape(self) -> tuple[int, int]:
        """A word's entries in element order, as runs. They are stored transposed."""
        return self.runs, 32 // self.bits // self.runs


@dataclass(frozen=True, eq=False, repr=False)
class BlockFormat:
    """A quantisation format, such as Q4_0: its block size and its fields."""

    name: str
    block_size: int
    #: The bytes of a block in ggml's layout.
    block_bytes: int
    zero: int
    #: The first is `low`.
    fields: tuple[Field, ...]
    #: If the steps are not evenly spaced, those of each code. They fit in int8.
    code_book: tuple[int, ...] = ()

    @functools.cached_property
    def layout(self) -> tuple[Plane, ...]:
        named, low = {field.name: field for field in self.fields}, self.fields[0]
        return tuple(
            Plane(fields, low.bits // fields[0].bits if names == ("high",) else 1)
            for names in _PLANES
            if (fields := tuple(named[name] for name in names if name in named))
        )

    def planes(self, size: int) -> tuple[dict[Plane, int], int]:
        """The first word of each plane in a tensor of `size` elements, and the number of words."""
        starts, words = {}, 0
        for plane in self.layout:
            starts[plane] = words
            bits = ceil_div(size, plane.span) * plane.bits
            words += round_up(ceil_div(bits, 32), _ALIGNMENT)
        return starts, words

    def pack(self, fields: Fields) -> Array:
        """The device's words for a tensor's fields."""
        starts, count = self.planes(fields["low"].size)
        data = np.zeros(4 * count, np.uint8)
        for plane, start in starts.items():
            parts = [np.ravel(fields[field.name]) for field in plane.fields]
            entries = np.stack(parts, -1) if len(parts) > 1 else parts[0]
            if plane.runs > 1:
                entries = entries.reshape(-1, *plane.word_shape).swapaxes(1, 2)
            packed = _packed(entries.reshape(-1), plane.fields[0].bits)
            data[4 * start :][: packed.size] = packed
        return data.view(np.uint32)

    def unpack(self, words: Array, size: int) -> Fields:
        """The inverse of `pack`, for a tensor of `size` elements."""
        fields = {}
        for plane, start in self.planes(size)[0].items():
            packed = words[start:].view(np.uint8)[: size // plane.span * plane.bits // 8]
            entries = _unpacked(packed, plane.fields[0].bits)
            if plane.runs > 1:
                entries = entries.reshape(-1, *plane.word_shape[::-1]).swapaxes(1, 2).reshape(-1)
            for at, field in enumerate(plane.fields):
                fields[field.name] = np.ascontiguousarray(entries[at :: len(plane.fields)])
        return fields

    def __repr__(self) -> str:
        return self.name


def _packed(entries: Array, bits: int) -> Array:
    """The bytes that hold some entries, lowest bits first."""
    while bits < 8:
        pairs = entries.view(np.uint16)
        entries, bits = (pairs | pairs >> 8 - bits).astype(np.uint8), 2 * bits
    return entries.view(np.uint8)


def _unpacked(data: Array, bits: int) -> Array:
    if bits >= 8:
        return data.view(f"u{bits // 8}")
    shifts, mask = range(0, 8, bits), (1 << bits) - 1
    return np.stack([data >> shift & mask for shift in shifts], -1).reshape(-1)


_TWO_BITS, _NIBBLE, _HIGH_BIT = Field("low", 2, 1), Field("low", 4, 1), Field("high", 1, 1)
_SCALE, _OFFSET = Field("scale", 16, 32), Field("offset", 16, 32)
_K_SCALE, _K_OFFSET = Field("scale", 16, 256), Field("offset", 16, 256)
_SCALE_OF_16, _SCALE_OF_32 = Field("group_scale", 8, 16), Field("group_scale", 8, 32)
_K_GROUPS = (_K_SCALE, _K_OFFSET, _SCALE_OF_32, Field("group_offset", 8, 32))
_Q2_GROUPS = (_K_SCALE, _K_OFFSET, Field("group_scale", 4, 16), Field("group_offset", 4, 16))

_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
#: Twice the floats that have a sign, two bits of exponent and one of mantissa.
_FLOAT4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

FORMATS = {
    format.name: format
    for format in (
        BlockFormat("Q4_0", 32, 18, 8, (_NIBBLE, _SCALE)),
        BlockFormat("Q4_1", 32, 20, 0, (_NIBBLE, _SCALE, _OFFSET)),
        BlockFormat("Q5_0", 32, 22, 16, (_NIBBLE, _HIGH_BIT, _SCALE)),
        BlockFormat("Q5_1", 32, 24, 0, (_NIBBLE, _HIGH_BIT, _SCALE, _OFFSET)),
        BlockFormat("Q8_0", 32, 34, 128, (Field("low", 8, 1), _SCALE)),
        BlockFormat("Q2_K", 256, 84, 0, (_TWO_BITS, *_Q2_GROUPS)),
        BlockFormat("Q3_K", 256, 110, 4, (_TWO_BITS, _HIGH_BIT, _K_SCALE, _SCALE_OF_16)),
        BlockFormat("Q4_K", 256, 144, 0, (_NIBBLE, *_K_GROUPS)),
        BlockFormat("Q5_K", 256, 176, 0, (_NIBBLE, _HIGH_BIT, *_K_GROUPS)),
        BlockFormat("Q6_K", 256, 210, 32, (_NIBBLE, Field("high", 2, 1), _K_SCALE, _SCALE_OF_16)),
        BlockFormat("IQ4_NL", 32, 18, 0, (_NIBBLE, _SCALE), _NON_LINEAR),
        BlockFormat("IQ4_XS", 256, 136, 0, (_NIBBLE, _K_SCALE, _SCALE_OF_32), _NON_LINEAR),
        BlockFormat("MXFP4", 32, 17, 0, (_NIBBLE, Field("exponent", 8, 32)), _FLOAT4),
    )
}

_WIDE_SCALE = Field("scale", 32, 32)
#: Three of those with a float32 for the scale, as ONNX files have. They are not ggml's.
WIDE_FORMATS = {
    format.name: format
    for format in (
        BlockFormat("Q4_F", 32, 20, 8, (_NIBBLE, _WIDE_SCALE)),
        BlockFormat("Q5_F", 32, 24, 16, (_NIBBLE, _HIGH_BIT, _WIDE_SCALE)),
        BlockFormat("Q8_F", 32, 36, 128, (Field("low", 8, 1), _WIDE_SCALE)),
    )
}


def as_format(name: str) -> BlockFormat:
    """The block format of a name, in either case. Raises ValueError for an unknown one."""
    known = FORMATS | WIDE_FORMATS
    if not isinstance(name, str) or name.upper() not in known:
        raise ValueError(f"there is no block format {name!r}; lazyml has {', '.join(known)}")
    return known[name.upper()]
