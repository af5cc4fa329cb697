"""Gradient history: how each tensor that requires a gradient was made.

It hangs on handles and not on nodes, so it outlives realisation, and `detach` needs no node.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from lazyml.ir.node import Node, Op
from lazyml.ir.node import clock as clock
from lazyml.runtime.lock import lock


class Leaf:
    """The history of a tensor that no operation made. `backward` adds to that tensor's `grad`."""

    __slots__ = ("after_backward", "losses", "tensor")

    def __init__(self, tensor: Any) -> None:
        self.tensor: weakref.ref[Any] = weakref.ref(tensor)
        #: Set by an optimiser, whose next step also computes the losses that `backward` puts here.
        self.losses: deque[Node] | None = None
        #: Called when a `backward` that reached this leaf ends: once, if several leaves have it.
        self.after_backward: Callable[[], None] | None = None


class Record:
    """One operation of the forward pass, with its operands as they were at the time.

    With no `op`, it is not looked up in the table of rules: `arg` is its own rule, or a `Spent`.
    """

    __slots__ = ("__weakref__", "arg", "born", "inputs", "op", "origin", "output", "parents")

    def __init__(self, output: Node, parents: Sequence[History | None]) -> None:
        self.op: Op | None = output.op
        self.arg: Any = output.arg
        # A list of its own: the scheduler tells that a node is held by counting references to it.
        self.inputs: Sequence[Any] = list(output.inputs)
        self.output: Any = output
        #: Its gradient is filed under this line, even if `output` has been dropped.
        self.origin = output.origin
        self.parents = parents
        self.born = clock()
        _records.append(weakref.ref(self))
        if len(_records) > _prune_at:
            live_records()

    def spend(self, spent: Spent) -> None:
        self.op, self.arg, self.inputs, self.output, self.parents = None, spent, (), None, ()


_records: list[weakref.ref[Record]] = []
_prune_at = 64


def live_records() -> list[Record]:
    """Those that a gradient can still pass through, oldest first."""
    global _prune_at
    with lock:
        count = len(_records)  # other threads may be adding to it
        found = [record for known in _records[:count] if (record := known()) and record.parents]
        _records[:count] = map(weakref.ref, found)
        _prune_at = 2 * len(found) + 64
    return found


History = Leaf | Record


class Spent(NamedTuple):
    """What is left of a record that no gradient can pass through any more."""

    error: type[Exception]
    message: str
    #: The reading of `clock` when it was spent.
    when: float


def own_record(
    rule: Callable[..., Any] | Spent, output: Node, parents: Sequence[History | None]
) -> Record:
    """A record that carries its rule, and none of the inputs of `output`."""
    record = Record(output, parents)
    record.op, record.arg, record.inputs = None, rule, ()
    return record


def spent_record(spent: Spent) -> Record:
    record = Record.__new__(Record)
    record.born = clock()
    record.spend(spent)
    return record
