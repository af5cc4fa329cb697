"""The LAZYML_* environment variables. They are read when they are needed, so they can change."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path


def text(name: str) -> str:
    """A variable's value without the spaces around it. Empty means unset."""
    return os.environ.get(f"LAZYML_{name}", "").strip()


def level(name: str) -> int:
    """A variable as a whole number. Unset is 0, and words such as `on` and `off` are 1 and 0."""
    value = text(name)
    if not value:
        return 0
    if value.isdecimal():
        return int(value)
    if value.lower() in ("true", "yes", "on", "false", "no", "off"):
        return int(value.lower() in ("true", "yes", "on"))
    raise ValueError(f"LAZYML_{name} is {value!r}; it must be a whole number, such as 0 or 1")


def watcher(name: str) -> Callable[[], str | bytes | None]:
    """A fast read of a variable as the system stores it. `os.environ.get` takes a microsecond."""
    key = f"LAZYML_{name}"
    if stored := getattr(os.environ, "_data", None):
        return functools.partial(stored.get, os.environ.encodekey(key))
    return functools.partial(os.environ.get, key)


def path(name: str) -> Path | None:
    value = text(name)
    return Path(value).expanduser() if value else None


def debug(at_level: int, message: str) -> None:
    """Print a message to stderr if LAZYML_DEBUG is at least `at_level`."""
    if level("DEBUG") >= at_level:
        print(f"lazyml: {message}", file=sys.stderr)


def usable_cores() -> int:
    """The cores that this process may use, or LAZYML_THREADS if that is fewer."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1, level("THREADS") or cores or 1]
    with contextlib.suppress(OSError, ValueError):  # a container's quota, which may be "max"
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        limits.append(math.ceil(quota / period))
    return min(limits)
