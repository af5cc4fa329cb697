"""The slabs of a quantised operand, which wait in registers as codes.

They are decoded only on their way into shared memory, so their loads are in flight while the step
before is multiplied. A thread takes a whole group of them, and works out its scale once.
"""

from __future__ import annotations

from typing import NamedTuple

from lazyml.codegen import storage
from lazyml.codegen.kernel_ir.builder import Operand, Value
from lazyml.codegen.templates.matmul.block_lines import element_of
from lazyml.codegen.templates.matmul.slabs import Slab
from lazyml.codegen.templates.vectors import RUN
from lazyml.ir import dtypes
from lazyml.ir.index import Index
from lazyml.ir.sizes import ceil_div

#: The elements that a thread takes at once. At four bits each, they are the widest load.
GROUP = 32
#: Neighbouring threads take so many lines, and then write to different banks of shared memory.
_NEIGHBOURS = 4


class _Group(NamedTuple):
    #: Its place in the slab: a line, and the first run.
    line: Value
    run: Value
    #: Its place in the operand, and whether that is inside the depth.
    outer: Index
    depth: Index
    exists: Value | None


class BlockSlab(Slab):
    """For an operand that `has_block_lines` of `GROUP`, in steps that are multiples of that."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._across = self.length // GROUP
        self._fetched: list[_Group] = []

    def fetch(self, first_depth: Operand) -> None:
        builder, factor, across = self.builder, self.factor, self._across
        self._fetched = []
        for load in range(ceil_div(self.lines * across, self.threads)):
            number = builder.thread + load * self.threads
            line = number // (_NEIGHBOURS * across) * _NEIGHBOURS + number % _NEIGHBOURS
            group = number // _NEIGHBOURS % across
            own = builder.min(line, self.lines - 1) if self._has_spare_threads else line
            outer = builder.clamp("line", self.first + own, factor.extent, self.lines)
            along = builder.coerce(first_depth) // GROUP + group
            depth = builder.clamp("group", along, factor.depth // GROUP, across) * GROUP
            exists = builder.below(along, factor.depth // GROUP, across)
            element_of(self.product, factor, outer, depth, GROUP)
            self._fetched.append(_Group(line, group * (GROUP // RUN), outer, depth, exists))

    def stage(self, copy: Operand) -> None:
        builder = self.builder
        for group in self._fetched:
            with builder.when(group.line < self.lines if self._has_spare_threads else None):
                for run in range(GROUP // RUN):
                    words = self._decoded(group, run * RUN)
                    builder.store(self.shared, self._run(copy, group.line, group.run + run), words)

    @property
    def _has_spare_threads(self) -> bool:
        return self.lines * self._across % self.threads != 0

    def _decoded(self, group: _Group, start: int) -> Value:
        """A run of a group, as words. It is zeros past the depth."""
        builder, product, evaluator = self.builder, self.product, self.product.evaluator
        values = builder.local("decoded", dtypes.float32, RUN)
        with evaluator.lanes(RUN) as lane:
            depth = group.depth + start + lane
            element = element_of(product, self.factor, group.outer, depth, GROUP)
            is_half = product.dtype is dtypes.float16  # to which packing rounds by itself
            value = element.scaled(element.steps()) if is_half else element.value()
            builder.store(values, evaluator.lane, value)
        words = storage.pack_vector([builder.load(values, n) for n in range(RUN)], product.dtype)
        if group.exists is None:
            return words
        return builder.select(group.exists, words, builder.vector([builder.coerce(0)] * 4))
