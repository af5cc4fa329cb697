"""Decides which nodes a plan must store for later use, and which inputs it may overwrite.

A node is *held* if something outside the graph, such as a tensor, refers to it. A held node that is
cheap stays pending, so that naming an intermediate costs no memory traffic. What it would be
recomputed from is then kept instead: expensive nodes become extra results, and input buffers stay
intact. A node that is computed a second time is stored. Otherwise a chain that a loop extends and
reads would be recomputed from its start in every iteration.
"""

from __future__ import annotations

import functools
from itertools import compress
from typing import NamedTuple

from lazyml.ir.node import Composite, Node, Op, topological
from lazyml.schedule.node_kinds import INLINED, TEMPLATES, is_long_concat, prologue_source
from lazyml.schedule.snapshot import Snapshot

#: These are never stored for a holder, who is served by what they read.
_FREE = (Op.VIEW, Op.DEQUANTIZE, Op.SCALAR, Op.CONSTANT, Op.IOTA)


class Retention(NamedTuple):
    """What a plan stores, what it may overwrite, and what it leaves pending."""

    results: list[Node]
    #: Buffers that nothing can read after the plan has run.
    donated: set[Node]
    #: Held nodes that are computed and dropped.
    dropped: list[Node]


def _stored_anyway(nodes: list[Node]) -> set[Node]:
    """The nodes that are stored in any case: long concatenations, and what templates load."""
    found: set[Node] = set()
    for node in nodes:
        if is_long_concat(node):
            found.add(node)
        elif node.op in TEMPLATES:
            found.update(map(prologue_source, node.inputs))
        elif node.op is Op.COMPOSITE:
            found.update(prologue_source(node.inputs[at]) for at in _stored_leaves(node.arg))
    return found


@functools.lru_cache(maxsize=256)
def _stored_leaves(body: Composite) -> list[int]:
    inner = _stored_anyway(topological(body.results))
    return [at for at, leaf in enumerate(body.leaves) if leaf in inner]


def plainly_held(snapshot: Snapshot) -> Snapshot:
    """The same graph with its holders in a normal form, so that more graphs share a plan."""
    roots, held = set(snapshot.nodes[: snapshot.root_count]), set[Node]()
    pending = list(compress(snapshot.nodes, snapshot.held))
    seen = set(pending)
    for node in pending:
        if node.op not in _FREE or node in roots:
            held.add(node)
        else:
            pending += [source for source in node.inputs if source not in seen]
            seen.update(node.inputs)
    return snapshot._replace(held=tuple(map(held.__contains__, snapshot.nodes)))


def decide_retention(snapshot: Snapshot) -> Retention:
    results = dict.fromkeys(snapshot.nodes[: snapshot.root_count])
    order = topological(results)
    if any(node.op is Op.STAND_IN for node in order):
        raise RuntimeError(
            "this tensor was made inside vmap, and stands for one sample; "
            "return it from the function to get its value for all samples"
        )
    stored_anyway = _stored_anyway(order)
    repeated: set[Node] = set()
    for node in order:
        if node.recomputed or any(s in repeated and s.op in INLINED for s in node.inputs):
            repeated.add(node)

    needed = {node for node, held in zip(snapshot.nodes, snapshot.held, strict=True) if held}
    siblings: dict[Node, list[Node]] = {}
    dropped = []
    for node in reversed(order):
        if node.op is Op.RESULT:
            siblings.setdefault(node.inputs[0], []).append(node)
        if node not in needed or node in results or not node.inputs:
            continue
        if node.op in _FREE or node in siblings:
            needed.update(node.inputs)
        elif node.op not in INLINED or node in stored_anyway or node in repeated:
            results[node] = None
        else:
            needed.update(node.inputs)
            dropped.append(node)
    donated = {node for node in order if node.op is Op.BUFFER and node not in needed}
    return Retention(list(results), donated, dropped)
