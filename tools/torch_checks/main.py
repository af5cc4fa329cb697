"""Runs one of the checks. Each is a module here with a function `main(arguments) -> int`."""

from __future__ import annotations

import importlib
import pkgutil
import sys
from pathlib import Path
from types import ModuleType

_NAMES = [x.name for x in pkgutil.iter_modules([str(Path(__file__).parent)]) if x.name != "main"]


def _check(name: str) -> ModuleType | None:
    module = importlib.import_module(f"{__package__}.{name}") if name in _NAMES else None
    return module if hasattr(module, "main") else None


def main() -> int:
    name, *arguments = sys.argv[1:] or [""]
    if check := _check(name):
        return int(check.main(arguments))
    print("usage: tools/torch-check CHECK [--help] ...\n\nLAZYML_BACKEND picks the back end.\n")
    for other in _NAMES:
        if check := _check(other):
            print(f"{other:<12}{(check.__doc__ or '').splitlines()[0]}")
    return 0 if name in ("-h", "--help") else 2
