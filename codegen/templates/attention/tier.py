"""The interface between the passes of blockwise attention and the ways of running them.

`blockwise.py` is written in terms of operations on a block of scores. A *tier* implements them for
one kind of hardware: `pipelined.py`, `workgroup.py`, `subgroup.py` and `registers.py`.
"""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from lazyml.codegen.kernel_ir.builder import Value
from lazyml.codegen.kernel_ir.types import Memory
from lazyml.codegen.templates.attention.problem import Lines, Problem
from lazyml.ir.index import Index
from lazyml.ir.node import Node


class BlockValues(NamedTuple):
    """Float32 values for a block of scores, or for each of its rows."""

    memory: Memory
    per_row: bool


class Sums(NamedTuple):
    """Float32 sums, `depth` for each row of the block."""

    memory: Memory
    depth: int


class StepInputs(NamedTuple):
    """What one step reads: rows of the operands that the workgroup loops over."""

    operands: list[Lines]
    #: Loads the 32-bit numbers of one column: a query's statistics, and then dropout's factor.
    numbers: Callable[[Value], list[Value]]


class Tier(abc.ABC):
    """Operations on blocks of `rows` by `columns` scores.

    A workgroup owns `rows` queries, and loops over the keys `columns` at a step. In the pass for
    the gradients of keys and values, it owns keys and loops over queries.
    """

    rows: int
    columns: int
    threads: int
    #: The steps that need no bounds checks get a loop of their own, unrolled this many times. With
    #: 0 they share the loop of the others, which halves the code.
    unroll = 0
    #: Whether the gradients of keys and of values each get a loop of their own. That computes the
    #: weights twice, and halves the sums that are kept at a time.
    apart = False

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.builder = problem.builder

    def start_walk(self, walks: Value, first: Callable[[], StepInputs]) -> None:
        """Called before the first step, for a tier to prefetch it. `walks` is whether it exists."""
        return

    @contextlib.contextmanager
    def step(self, count: Value, following: Callable[[], StepInputs]) -> Iterator[None]:
        """Surrounds step number `count`, for a tier to prefetch the `following` one."""
        yield

    def has_rows(self, first: Value, count: int) -> Value | None:
        """Whether this thread is needed in a step, if rows from `count` on are spare."""
        return None

    def prefetched_numbers(self, column: Value) -> list[Value] | None:
        """This step's `StepInputs.numbers`, if they were read ahead."""
        return None

    @abc.abstractmethod
    def hold(self, own: Lines) -> Any:
        """Prepare the workgroup's own rows for `product`."""

    @abc.abstractmethod
    def product(self, held: Any, other: Lines) -> BlockValues:
        """`own @ other.T`"""

    @abc.abstractmethod
    def map(
        self,
        name: str,
        function: Callable[..., Value],
        *sources: BlockValues,
        into: BlockValues | None = None,
    ) -> BlockValues:
        """Apply `function(row, column, *elements)`: to each row, if all sources are per row."""

    @abc.abstractmethod
    def row_maxima(self, block: BlockValues) -> BlockValues: ...

    @abc.abstractmethod
    def start_totals(self) -> BlockValues:
        """Zeroed totals for the rows. They may be partial ones until `finish_totals`."""

    @abc.abstractmethod
    def add_to_totals(self, totals: BlockValues, decay: BlockValues, block: BlockValues) -> None:
        """Multiply each row's total by its decay, and add the row of `block`."""

    @abc.abstractmethod
    def finish_totals(self, totals: BlockValues) -> BlockValues: ...

    @abc.abstractmethod
    def start_sums(self, name: str, depth: int) -> Sums: ...

    @abc.abstractmethod
    def rescale(self, sums: Sums, factors: BlockValues) -> None: ...

    @abc.abstractmethod
    def accumulate(self, sums: Sums, weights: BlockValues, other: Lines) -> None:
        """`sums += weights @ other`"""

    @abc.abstractmethod
    def store(self, result: Node, head: Index, first: Value, sums: Sums) -> None:
        """Write rows from `first` on of a result laid out (batch, position, head, depth)."""

    @abc.abstractmethod
    def store_rows(self, result: Node, head: Index, first: Value, values: BlockValues) -> None:
        """Write one value for each row from `first` on, of a result (batch, head, position)."""
