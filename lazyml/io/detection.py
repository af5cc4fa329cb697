"""Tells a file's format from its first bytes, and names what people have in place of weights."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import Literal

Format = Literal["safetensors", "npz", "gguf"]

PICKLE = (
    "it is a pickle (a PyTorch checkpoint, say), which lazyml does not read because a pickle can "
    "run any code; convert it with safetensors.torch.save_file"
)
_LFS_POINTER = b"version https://git-lfs"
_FOREIGN = {
    b"\x93NUMPY": "it is a single NumPy array; use lm.asarray(np.load(path))",
    b"\x89HDF": "it is an HDF5 file",
    b"\x1f\x8b": "it is compressed with gzip; unpack it first",
    b"<!doctype": "it is a web page, so the download probably failed",
    b"<html": "it is a web page, so the download probably failed",
}


def unreadable(path: Path, cause: object) -> ValueError:
    return ValueError(f"cannot read {path}: {cause}")


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.removeprefix(b"\xef\xbb\xbf").startswith(_LFS_POINTER):
        raise unreadable(
            path, "it is a Git LFS pointer and not the file itself; fetch that with `git lfs pull`"
        )


def detect(path: Path) -> Format:
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        raise unreadable(path, "it is empty")
    refuse_lfs_pointer(path, start)
    if start.startswith(b"GGUF"):
        return "gguf"
    # Its first eight bytes are a length, and so can look like any short signature.
    if start[8:9] == b"{" and not start.startswith(b"PK\x03\x04"):
        return "safetensors"
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _detect_archive(path)
    if len(start) <= 8:
        raise unreadable(path, f"it is truncated: it has only {len(start)} bytes")
    if start[0] == 0x80 and 2 <= start[1] <= 5:
        raise unreadable(path, PICKLE)
    for signature, cause in _FOREIGN.items():
        if start.lower().lstrip().startswith(signature.lower()):
            raise unreadable(path, cause)
    raise unreadable(path, f"it is not a safetensors, .npz or GGUF file; it starts {start[:16]!r}")


def _detect_archive(path: Path) -> Format:
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError):
        raise unreadable(path, "it is a truncated or damaged zip archive") from None
    if any(name.endswith(".pkl") for name in names):
        raise unreadable(path, PICKLE)
    if others := [name for name in names if not name.endswith(".npy")]:
        raise unreadable(path, f"it is a zip archive but not an .npz file: it holds {others[0]!r}")
    return "npz"
