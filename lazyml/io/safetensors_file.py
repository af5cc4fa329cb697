"""Reads and writes safetensors through its own package, and explains what that refuses."""

from __future__ import annotations

import contextlib
import importlib
import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from lazyml.io.atomic import replacing
from lazyml.io.detection import unreadable
from lazyml.tensor.realize import Array

#: The format's own limit.
_MAX_HEADER_BYTES = 100_000_000
_DTYPES = {"BOOL", "BF16", "F16", "F32", "F64", *(f"{k}{n}" for k in "IU" for n in (8, 16, 32, 64))}


class SafetensorsFile(Mapping[str, Array]):
    """A file whose header has been checked against its size. Each look-up reads one array."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._file = safetensors.safe_open(os.fspath(path), framework="np")
        except safetensors.SafetensorError as error:
            raise unreadable(path, _diagnose(path) or f"its header is invalid ({error})") from None
        self.metadata: dict[str, str] = self._file.metadata() or {}  # type: ignore[no-untyped-call]
        self._names = dict.fromkeys(self._file.keys())  # type: ignore[no-untyped-call]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> Array:
        if name not in self._names:
            raise KeyError(name)
        dtype = self._file.get_slice(name).get_dtype()  # type: ignore[no-untyped-call]
        if dtype not in _DTYPES:
            raise unreadable(self.path, f"{name!r} has the dtype {dtype}, which lazyml lacks")
        if dtype == "BF16":
            importlib.import_module("ml_dtypes")  # the package asks NumPy for it by name
        try:
            array: Array = self._file.get_tensor(name)  # type: ignore[no-untyped-call]
        except (safetensors.SafetensorError, ValueError, OverflowError) as error:
            raise unreadable(self.path, f"{name!r} has an impossible shape ({error})") from None
        return array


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
    # The package takes each array's bytes as they lie in memory.
    dense = {
        name: np.asarray(array, array.dtype.newbyteorder("="), order="C")
        for name, array in arrays.items()
    }
    with replacing(path) as scratch:
        try:
            safetensors.numpy.save_file(dense, os.fspath(scratch), metadata)
        except safetensors.SafetensorError as error:
            if code := re.search(r"os error (\d+)", str(error)):
                raise OSError(int(code[1]), os.strerror(int(code[1])), str(path)) from None
            raise OSError(f"cannot write {path}: {error}") from None
