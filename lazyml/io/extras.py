"""Imports the optional packages when they are first needed."""

from __future__ import annotations

import importlib
from typing import Any


def require(package: str, purpose: str) -> Any:
    """Import a package of the `models` extra."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs the {package} package: pip install 'lazyml[models]'"
        ) from error
