"""The state of `amp.autocast`, which operations consult to convert their operands."""

from __future__ import annotations

from typing import Literal

from lazyml.ir.dtypes import DType
from lazyml.tensor.modes import Mode, PerThread

Request = DType | Literal["fastest"]

#: What was asked for, or None outside autocast.
autocast: PerThread[Request | None] = PerThread("autocast", None)


def unchanged() -> Mode:
    """A context in which operations keep their operands' dtypes."""
    return Mode(autocast, None)
