"""Long concatenations that need no kernel, since each piece is computed into its place.

Stacking the steps of a loop is one. As elementwise work, each element would choose among them all.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from lazyml.ir import build
from lazyml.ir.capabilities import Capabilities
from lazyml.ir.node import Node, Op, under_reshapes
from lazyml.schedule.node_kinds import IN_PLACE, is_long_concat


def as_join(concat: Node, capabilities: Capabilities) -> Node | None:
    """A JOIN for a long concatenation whose pieces lie end to end, at aligned places."""
    if (
        capabilities.parallel
        and is_long_concat(concat)
        and math.prod(concat.shape[: concat.arg]) == 1
        and not any(piece.nbytes % capabilities.alignment for piece in concat.inputs)
    ):
        return Node(Op.JOIN, concat.inputs, concat.shape, concat.dtype)
    return None


def own_pieces(joins: Sequence[Node], outputs: Sequence[Node]) -> None:
    """Give each join a copy of any piece whose storage is elsewhere.

    It comes after all rewrites, which would merge equal copies.
    """
    taken = {*outputs, *joins}
    for join in joins:
        pieces = []
        for piece in map(under_reshapes, join.inputs):
            is_custom = piece.op is Op.RESULT and piece.inputs[0].op is Op.CUSTOM
            if piece in taken or piece.op is Op.BUFFER or piece.op in IN_PLACE or is_custom:
                piece = build.boundary(piece)
                piece.origin = join.origin
            taken.add(piece)
            pieces.append(piece)
        join.inputs = tuple(pieces)  # the scheduler's own node, not the user's
