"""Imports the optional packages when they are first needed."""

from __future__ import annotations

import importlib
from typing import Any


def require(module: str, purpose: str) -> Any:
    """Import a module of an optional package, whose name on the index is that of its root."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ImportError(
            f"{purpose} needs the {package} package: pip install {package}"
        ) from error
