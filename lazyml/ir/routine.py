"""Routines: algorithms whose threads work together through shared memory, so that they fuse no more
than their operands. Radix passes, short Fourier transforms and small factorisations are routines.

A routine works on the last axes of its operands. All operands and results begin with the same batch
axes, of any number, so `vmap` needs no rule for each. Only `Fourier` has a gradient rule.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from lazyml.ir.dtypes import DType
from lazyml.ir.node import Node, Op
from lazyml.ir.views import Shape


@dataclass(frozen=True)
class Routine:
    """The `arg` of a ROUTINE node. A subclass holds what the shapes do not say.

    Tables in `codegen/templates/routines` and `runtime/numpy/routines` give each subclass its
    template and its meaning.
    """

    #: Its word in drawings.
    name: ClassVar[str]
    #: Whether it has no template, and is a step of its plan that NumPy runs on the host.
    on_host: ClassVar[bool] = False
    #: The results that have several right values, as an eigenvector has two signs.
    arbitrary: ClassVar[tuple[int, ...]] = ()

    def results(self, *operands: Node) -> list[tuple[Shape, DType]]:
        """The shape and dtype of each result."""
        raise NotImplementedError

    def flops(self, *operands: Node) -> int:
        """Roughly how many operations it does."""
        raise NotImplementedError

    def __call__(self, *operands: Node) -> list[Node]:
        """The nodes of its results."""
        types = self.results(*operands)
        whole = Node(Op.ROUTINE, operands, *types[0], self)
        return [Node(Op.RESULT, (whole,), *type, number) for number, type in enumerate(types)]
