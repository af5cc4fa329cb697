"""ggml's blocks on the host: rounding weights to them, and moving their bits to and from planes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lazyml.ir.blocks import Array, BlockFormat, FieldName, Fields


class Blocks(NamedTuple):
    """A quantised tensor as a GGUF file has it: each row of `data` is a row's blocks, in bytes."""

    format: BlockFormat
    data: Array

    @property
    def shape(self) -> tuple[int, ...]:
        *rows, length = self.data.shape
        return (*rows, length // self.format.block_bytes * self.format.block_size)


class Stripes(NamedTuple):
    """Where `width` bits of some entries of a field lie in a block.

    The first `run` entries have a byte each, from `start` on, at the first of `shifts`. The next
    ones have the same bytes at the next shift. After the last shift, a new run of bytes begins.
    """

    start: int
    runs: int
    run: int
    shifts: range
    width: int
    #: The place of these bits in an entry.
    place: int = 0
    #: The first of the entries.
    first: int = 0

    @property
    def bytes(self) -> slice:
        return slice(self.start, self.start + self.runs * self.run)

    @property
    def entries(self) -> slice:
        return slice(self.first, self.first + self.runs * len(self.shifts) * self.run)

    @property
    def mask(self) -> int:
        return (1 << self.width) - 1


class Source(NamedTuple):
    """Where a field's entries come from: their stripes, and a number that is then added."""

    stripes: list[Stripes]
    #: The sum wraps around within the field's bits.
    added: int = 0


def _full(start: int, count: int, width: int, run: int, place: int = 0) -> Stripes:
    """Stripes of `count` entries that fill their bytes."""
    return Stripes(start, count * width // 8 // run, run, range(0, 8, width), width, place)


def _plain(start: int, count: int, width: int, run: int, added: int = 0) -> Source:
    return Source([_full(start, count, width, run)], added)


def _half(start: int, sign: int = 1) -> Source:
    """A float16. Where ggml subtracts an offset, it is negated, so that kernels always add."""
    return Source([_full(start + at, 1, 8, 1, 8 * at) for at in (0, 1)], 0x8000 * (sign < 0))


def _six_bit_groups(start: int, nibble: int) -> Source:
    """Four groups have a byte each. The other four borrow its top bits, and have a nibble."""
    return Source(
        [
            Stripes(start, 1, 4, range(1), 4),
            Stripes(12, 1, 4, range(nibble, nibble + 1), 4, first=4),
            Stripes(start, 1, 4, range(4, 8, 2), 2, place=4),
        ]
    )


Layout = dict[FieldName, Source]

_SCALED: Layout = {"scale": _half(0)}
_WIDE: Layout = {"scale": Source([_full(at, 1, 8, 1, 8 * at) for at in range(4)])}
_AFFINE: Layout = {"scale": _half(0), "offset": _half(2)}
_K: Layout = {
    "scale": _half(0),
    "offset": _half(2, sign=-1),
    "group_scale": _six_bit_groups(4, 0),
    "group_offset": _six_bit_groups(8, 4),
}
#: By the name of the format.
LAYOUTS: dict[str, Layout] = {
    "Q4_0": {**_SCALED, "low": _plain(2, 32, 4, 16)},
    "Q4_1": {**_AFFINE, "low": _plain(4, 32, 4, 16)},
    "Q5_0": {**_SCALED, "high": _plain(2, 32, 1, 1), "low": _plain(6, 32, 4, 16)},
    "Q5_1": {**_AFFINE, "high": _plain(4, 32, 1, 1), "low": _plain(8, 32, 4, 16)},
    "Q8_0": {**_SCALED, "low": _plain(2, 32, 8, 32, added=128)},
    "Q2_K": {
        "group_scale": Source([Stripes(0, 1, 16, range(1), 4)]),
        "group_offset": Source([Stripes(0, 1, 16, range(4, 5), 4)]),
        "low": _plain(16, 256, 2, 32),
        "scale": _half(80),
        "offset": _half(82, sign=-1),
    },
    "Q3_K": {
        "high": _plain(0, 256, 1, 32),
        "low": _plain(32, 256, 2, 32),
        "group_scale": Source([_full(96, 16, 4, 8), _full(104, 16, 2, 4, place=4)], added=-32),
        "scale": _half(108),
    },
    "Q4_K": {**_K, "low": _plain(16, 256, 4, 32)},
    "Q5_K": {**_K, "high": _plain(16, 256, 1, 32), "low": _plain(48, 256, 4, 32)},
    "Q6_K": {
        "low": _plain(0, 256, 4, 64),
        "high": _plain(128, 256, 2, 32),
        "group_scale": _plain(192, 16, 8, 16),
        "scale": _half(208),
    },
    "IQ4_NL": {**_SCALED, "low": _plain(2, 32, 4, 16)},
    "IQ4_XS": {
        **_SCALED,
        "group_scale": Source([_full(2, 8, 2, 1, place=4), _full(4, 8, 4, 1)], added=-32),
        "low": _plain(8, 256, 4, 16),
    },
    "MXFP4": {"exponent": _plain(0, 1, 8, 1), "low": _plain(1, 32, 4, 16)},
    "Q4_F": {**_WIDE, "low": _plain(4, 32, 4, 16)},
    "Q5_F": {**_WIDE, "high": _plain(4, 32, 1, 1), "low": _plain(8, 32, 4, 16)},
    "Q8_F": {**_WIDE, "low": _plain(4, 32, 8, 32, added=128)},
}


def _striped(stripes: Stripes, rows: Array, entries: Array) -> Iterator[tuple[int, Array, Array]]:
    """For each shift, views of the bytes and of the entries that have their bits there."""
    _, runs, run, shifts, *_ = stripes
    data = rows[:, stripes.bytes].reshape(len(rows), runs, run)
    entries = entries[:, stripes.entries].reshape(len(rows), runs, len(shifts), run)
    return ((shift, data, entries[:, :, at]) for at, shift in enumerate(shifts))


def to_fields(blocks: Blocks) -> Fields:
    format, fields = blocks.format, {}
    rows = blocks.data.reshape(-1, format.block_bytes)
    for name, bits, span in format.fields:
        source, dtype = LAYOUTS[format.name][name], np.min_scalar_type((1 << bits) - 1)
        entries = fields[name] = np.zeros((len(rows), format.block_size // span), dtype)
        for stripes in source.stripes:
            for shift, data, target in _striped(stripes, rows, entries):
                found: Array = (data >> shift & stripes.mask).astype(dtype, copy=False)
                target |= found << stripes.place
        entries += source.added % (1 << bits)
    return fields


def from_fields(format: BlockFormat, fields: Fields, shape: tuple[int, ...]) -> Blocks:
    count = math.prod(shape) // format.block_size
    rows = np.zeros((count, format.block_bytes), np.uint8)
    for name, bits, span in format.fields:
        source = LAYOUTS[format.name][name]
        entries = fields[name].reshape(count, format.block_size // span)
        entries = entries - entries.dtype.type(source.added % (1 << bits))
        for stripes in source.stripes:
            for shift, target, found in _striped(stripes, rows, entries):
                target |= (found >> stripes.place & stripes.mask).astype(np.uint8) << shift
    length = shape[-1] // format.block_size * format.block_bytes
    return Blocks(format, rows.reshape(*shape[:-1], length))


def encode(format: BlockFormat, values: Array) -> Fields:
    """Round to Q8_0 or Q4_0 with ggml's own float32 arithmetic, which decides every tie."""
    rows = values.astype(np.float32, copy=False).reshape(-1, format.block_size)
    peak = np.take_along_axis(rows, np.abs(rows).argmax(1, keepdims=True), 1)
    with np.errstate(all="ignore"):
        scale = np.abs(peak) / np.float32(127) if format.name == "Q8_0" else peak / np.float32(-8)
        stored, inverse = scale.astype(np.float16), np.float32(1) / scale
    if not np.isfinite(stored).all():
        culprit = peak[~np.isfinite(stored)][0]
        raise ValueError(f"{format} cannot hold {culprit}: a block's scale is a finite float16")
    steps = rows * np.where(np.isfinite(inverse), inverse, np.float32(0))
    if format.name == "Q8_0":
        whole = np.trunc(steps)
        codes = whole + np.trunc(2 * (steps - whole)) + format.zero  # halves round away from zero
    else:
        codes = np.minimum(steps + np.float32(format.zero + 0.5), 15)
    return {"low": codes.astype(np.uint8), "scale": stored.view(np.uint16)}
