"""Whose work a kernel is: the user's lines and the module that built its operations."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from lazyml.ir.node import source_line
from lazyml.ir.scope import ModuleNames, ModulePath
from lazyml.schedule.kernel import Kernel


class Owner(NamedTuple):
    module: ModulePath
    #: Whether it belongs to a backward pass. The module and line are then the forward pass's.
    gradient: bool
    line: tuple[str, int] | None

    def __str__(self) -> str:
        name = ".".join(name for name, _ in self.module)
        return f"{name} (backward)".lstrip() if self.gradient else name


def lines_of(kernel: Kernel) -> list[str]:
    """The user's lines that built a kernel's operations, as `file:line`."""
    found = (source_line(node.origin) for node in kernel.nodes)
    return list(dict.fromkeys(f"{place[0]}:{place[1]}" for place in found if place))


def owner_of(kernel: Kernel, names: ModuleNames) -> Owner:
    """That of the operation that dictates its loops, or else that of most of its results."""
    for nodes in ([kernel.leader] if kernel.leader else [], kernel.outputs, kernel.nodes):
        origins = (node.origin for node in nodes if node.origin)
        owners = Counter(Owner(names.path(o[2]), o[3], source_line(o)) for o in origins)
        if owners:
            return owners.most_common(1)[0][0]
    return Owner((), False, None)
