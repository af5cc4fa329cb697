"""Tells this copy of the compiler from any other, and from itself before an edit.

`lazyml` imports this first. A file that changes any later may or may not be what the process runs,
but it never again has the status that was noted here, so no later process takes up that work.
"""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Iterator

#: What the layers above them do shows in the graph.
_PACKAGES = ("ir", "schedule", "codegen", "runtime")

Status = tuple[str, int, int, int]


def _files(folder: str) -> Iterator[Status]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith((".", "__pycache__")):
                continue
            if entry.is_dir():
                yield from _files(entry.path)
            else:  # installers and `cp -p` set the time of modification, but not that of change
                status = entry.stat()
                yield entry.name, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _all_files() -> list[Status]:
    specs = (importlib.util.find_spec(f"lazyml.{name}") for name in _PACKAGES)
    try:
        folders = [path for spec in specs for path in spec.submodule_search_locations]  # type: ignore[union-attr]
        return sorted(status for folder in folders for status in _files(folder))
    except OSError:
        return []


#: The name, size and times of each file. Empty if they cannot be listed, as in a zip file.
FILES = _all_files()
