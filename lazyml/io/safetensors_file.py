"""Writes and reads safetensors, and explains the files that their own package refuses."""

from __future__ import annotations

import contextlib
import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np
import safetensors

from lazyml.io.atomic import replacing
from lazyml.io.detection import unreadable
from lazyml.ir.dtypes import as_dtype
from lazyml.tensor.mapped import MappedFile
from lazyml.tensor.realize import Array

#: The format's own limit.
_MAX_HEADER_BYTES = 100_000_000
_DTYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"{kind}{n}": f"{kind[0].upper()}{n}" for kind in ("int", "uint") for n in (8, 16, 32, 64)},
}
_DTYPE_NAMES = {code: name for name, code in _DTYPES.items()}


class SafetensorsFile(Mapping[str, Array]):
    """A file whose header has been checked against its size. Its arrays are read-only views of it.

    The package checks the header. Its own arrays are copies, and it keeps mapped all that it reads.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            safetensors.safe_open(os.fspath(path), framework="np")
        except safetensors.SafetensorError as error:
            raise unreadable(path, _diagnose(path) or f"its header is invalid ({error})") from None
        self._file = MappedFile(path)
        self._data_start = 8 + int.from_bytes(self._file[:8], "little")
        header = json.loads(self._file[8 : self._data_start])
        self.metadata: dict[str, str] = header.pop("__metadata__", None) or {}
        self._entries = {name: header[name] for name in sorted(header)}

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __getitem__(self, name: str) -> Array:
        entry = self._entries[name]
        if (kind := entry["dtype"]) not in _DTYPE_NAMES:
            raise unreadable(self.path, f"{name!r} has the dtype {kind}, which lazyml lacks")
        start, dtype = self._data_start + entry["data_offsets"][0], as_dtype(_DTYPE_NAMES[kind])
        try:
            return self._file.array(start, tuple(entry["shape"]), dtype.dtype)
        except (ValueError, OverflowError) as error:
            raise unreadable(self.path, f"{name!r} has an impossible shape ({error})") from None


def _diagnose(path: Path) -> str | None:
    """The cause, where it is that the header claims more or less than the file holds."""
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > _MAX_HEADER_BYTES:
            return f"it claims a header of {length:,} bytes; the limit is {_MAX_HEADER_BYTES:,}"
        if 8 + length > size:
            return f"it is truncated: its header takes {length:,} bytes, and the file has {size:,}"
        text = file.read(length)
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        entries = {name: e for name, e in json.loads(text).items() if name != "__metadata__"}
        needed = 8 + length + max((e["data_offsets"][1] for e in entries.values()), default=0)
        if needed > size:
            return (
                f"it is truncated: its header claims {needed:,} bytes and the file has {size:,}, "
                f"so {needed - size:,} are missing"
            )
        if needed < size:
            return f"it has {size - needed:,} bytes more than its header accounts for"
        for name, entry in entries.items():
            if math.prod(map(int, entry["shape"][:64])) > 2 * size:
                return f"it claims the shape {entry['shape'][:64]} for {name!r}, in {size:,} bytes"
    return None


def write_safetensors(path: Path, arrays: Mapping[str, Array], metadata: dict[str, str]) -> None:
    """Write a safetensors file.

    The package's own writers need all bytes twice in memory, or a hidden file of their own.
    """
    # Widest first, so that each array is aligned.
    names = sorted(arrays, key=lambda name: (-arrays[name].itemsize, name))
    layout = {name: (arrays[name].dtype.name, arrays[name].shape) for name in names}
    start = header(path, layout, metadata)
    with replacing(path) as file:
        file.write(start)
        for name in names:
            write_array(file, arrays[name])


def header(
    path: Path, layout: Mapping[str, tuple[str, tuple[int, ...]]], metadata: dict[str, str]
) -> bytes:
    """The start of a file, for arrays of these dtypes and shapes that follow in this order."""
    entries: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name, (dtype, shape) in layout.items():
        start, end = end, end + math.prod(shape) * as_dtype(dtype).itemsize
        entries[name] = {"dtype": _DTYPES[dtype], "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(entries, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _MAX_HEADER_BYTES:
        raise ValueError(
            f"cannot write {path}: its names and plain values take {len(text):,} bytes, and the "
            f"format's limit is {_MAX_HEADER_BYTES:,}; save long lists of numbers as arrays"
        )
    return len(text).to_bytes(8, "little") + text


def write_array(file: BinaryIO, array: Array) -> None:
    dense = np.asarray(array, array.dtype.newbyteorder("<"), order="C")
    file.write(dense.reshape(-1).view(np.uint8).data)
