"""Gives up gradient history that keeps many old values of a weight alive.

A write never changes what a gradient needs, so history holds the value that a weight had. A list of
`norm(weight)` that was built with gradients on would thus keep a copy for every step, for a
backward pass that never comes. PyTorch refuses such a pass after the first write.
"""

from __future__ import annotations

from lazyml.ir.node import Node, Op, under_reshapes
from lazyml.tensor.history import Leaf, Record, Spent, clock, live_records

#: History on a leaf's latest values always stays.
KEPT_VALUES = 8

_EXPIRED = (
    f"this tensor was computed from weights that have changed at least {KEPT_VALUES} times since, "
    "and its history was given up to free their old values. Call backward() sooner, or detach() it"
)


def expire_history(least_bytes: int) -> None:
    """Spend all history that rests on old values, if these add up to `least_bytes`."""
    records = live_records()
    readers: dict[Leaf, dict[Node, list[Record]]] = {}
    for record in records:
        for parent, source in zip(record.parents, record.inputs, strict=False):
            if type(parent) is Leaf and source is not None:
                value = under_reshapes(source)
                readers.setdefault(parent, {}).setdefault(value, []).append(record)
    old = [pair for values in readers.values() for pair in list(values.items())[:-KEPT_VALUES]]
    if sum(value.nbytes for value, _ in old if value.op is Op.BUFFER) < least_bytes:
        return
    expired = {record for _, found in old for record in found}
    spent = Spent(RuntimeError, _EXPIRED, clock())
    for record in records:  # parents come first
        if record in expired or not expired.isdisjoint(record.parents):
            expired.add(record)
            record.spend(spent)
