"""Decodes a quantised tensor with NumPy."""

from __future__ import annotations

import numpy as np

from lazyml.ir.blocks import Array, BlockFormat, FieldName


def decode_blocks(format: BlockFormat, words: Array, size: int) -> Array:
    """The tensor's `size` elements, as a flat float32 array."""
    fields = format.unpack(words, size)

    def factor(name: FieldName, group: FieldName) -> Array:
        column = fields[name].view(f"f{fields[name].itemsize}").astype(np.float32)[:, None]
        if group in fields:
            column = column * fields[group].view(np.int8).reshape(len(column), -1)
        return column.reshape(-1, 1)

    codes = fields["low"]
    if "high" in fields:
        codes = codes | fields["high"] << format.fields[0].bits
    if "exponent" in fields:
        scale = np.ldexp(np.float32(1), fields["exponent"].astype(np.int32) - 128)[:, None]
    else:
        scale = factor("scale", "group_scale")
    if format.code_book:
        values = np.array(format.code_book, np.float32)[codes]
    else:
        values = codes.astype(np.float32)
        values -= format.zero
    groups = values.reshape(len(scale), -1)
    groups *= scale
    if "offset" in fields:
        groups += factor("offset", "group_offset")
    return values
