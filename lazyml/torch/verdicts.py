"""Assertions that the device checks. Nothing depends on their results, so the next read does."""

from __future__ import annotations

from collections import deque
from typing import Any

from lazyml.tensor.tensor import Tensor

#: The storages of their results, oldest first.
unread: deque[Any] = deque()


def read_all() -> None:
    """Raise the error of the oldest that has failed. The later ones are dropped with it."""
    try:
        while unread:
            node, device, _ = unread.popleft().content
            Tensor(node, device).item()
    finally:
        unread.clear()
