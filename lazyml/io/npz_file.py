"""Reads NumPy's .npz archives, checking each header before NumPy allocates what it claims."""

from __future__ import annotations

import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from numpy.lib import format as npy

from lazyml.io.detection import unreadable
from lazyml.tensor.realize import Array

#: The most that each of NumPy's two compression methods can expand.
_MAX_EXPANSION = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}
_DAMAGE = (ValueError, EOFError, RuntimeError, tokenize.TokenError, zipfile.BadZipFile, zlib.error)


def read_npz(path: Path) -> Iterator[tuple[str, Array]]:
    size = path.stat().st_size
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            name = member.filename.removesuffix(".npy")
            try:
                array = _read_member(archive, member, size)
            except _DAMAGE as error:
                raise unreadable(path, f"array {name!r}: {error}") from None
            yield name, array


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, size: int) -> Array:
    if member.compress_type not in _MAX_EXPANSION:
        raise ValueError("it is compressed by a method that NumPy does not use")
    room = min(member.file_size, size * _MAX_EXPANSION[member.compress_type])
    with archive.open(member) as file:
        old = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
        if dtype.hasobject:
            raise ValueError("it holds pickled Python objects, which lazyml does not read")
        if math.prod(shape) * dtype.itemsize > room:
            raise ValueError(f"it claims the shape {shape} of {dtype}, in {room:,} bytes")
        file.seek(0)
        array: Array = npy.read_array(file, allow_pickle=False)
    return array
