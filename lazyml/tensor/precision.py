"""The state of `amp.autocast`, which operations consult to convert their operands."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Literal

from lazyml.ir.dtypes import DType
from lazyml.tensor.grad_mode import Mode

Request = DType | Literal["fastest"]

#: What was asked for, or None outside autocast.
autocast: ContextVar[Request | None] = ContextVar("autocast", default=None)


def unchanged() -> Mode:
    """A context in which operations keep their operands' dtypes."""
    return Mode(autocast, None)
