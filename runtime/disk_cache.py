"""A cache of plans and kernels on disk. A missing or damaged entry is a miss, never an error.

A write that fails is ignored. An entry appears whole or not at all, and may vanish at any time, so
processes can share a folder.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import time
from pathlib import Path

from lazyml.runtime import settings

_DIGEST_BYTES = 32
_DEFAULT_MEBIBYTES = 1024
#: Only files with these endings are ever deleted, whatever else the folder holds.
_ENTRY, _PARTIAL = ".lazyml", ".lazyml-part"
#: The folder is measured about this many times while its bound's worth of entries is written.
_MEASUREMENTS = 64
_ABANDONED_SECONDS = 3600


def folder() -> Path:
    import platformdirs

    return settings.path("CACHE_DIR") or platformdirs.user_cache_path("lazyml")


def size_bound() -> int:
    """The most bytes that the cache may take."""
    return (settings.level("CACHE_MB") if settings.text("CACHE_MB") else _DEFAULT_MEBIBYTES) << 20


def _path(kind: str, key: tuple[object, ...]) -> Path:
    return folder() / kind / (hashlib.sha256(repr(key).encode()).hexdigest() + _ENTRY)


def _digest(path: Path, data: bytes) -> bytes:
    """It covers the name, so that an entry is worth nothing in the place of another."""
    return hashlib.sha256(path.name.encode() + data).digest()


def read(kind: str, *key: object) -> bytes | None:
    """The entry for `key` in the subfolder `kind`, or None."""
    path = _path(kind, key)
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        digest, data = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        if _digest(path, data) == digest:
            with contextlib.suppress(OSError):
                os.utime(path)  # what was used longest ago is deleted first
            return data
    return None


def write(data: bytes, kind: str, *key: object) -> None:
    """Store an entry, and now and then delete old ones to stay within the size bound."""
    import tempfile

    path, bound = _path(kind, key), size_bound()
    stored = _digest(path, data) + data
    if len(stored) > bound // 4:
        return
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor, temporary = tempfile.mkstemp(dir=path.parent, suffix=_PARTIAL)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(stored)
            os.replace(temporary, path)
        finally:
            Path(temporary).unlink(missing_ok=True)
        # Listing the folder is slow and no process sees all writes, so a write prunes with a
        # probability in proportion to its size. The hash in its name is the random number.
        if int(path.name[:12], 16) % bound < len(stored) * _MEASUREMENTS:
            _prune(bound * 3 // 4)


def entries() -> list[tuple[Path, os.stat_result]]:
    """The cache's files, least recently used first."""
    found = []
    with contextlib.suppress(OSError):
        for path in folder().glob(f"*/*{_ENTRY}*"):
            with contextlib.suppress(OSError):
                found += [(path, path.stat())] if path.suffix in (_ENTRY, _PARTIAL) else []
    return sorted(found, key=lambda entry: entry[1].st_mtime_ns)


def _prune(target: int) -> None:
    files = entries()
    total = sum(status.st_size for _, status in files)
    for path, status in files:
        abandoned = time.time() - status.st_mtime > _ABANDONED_SECONDS
        if abandoned if path.suffix == _PARTIAL else total > target:
            total -= status.st_size
            with contextlib.suppress(OSError):
                path.unlink()
