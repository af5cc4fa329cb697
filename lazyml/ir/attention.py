"""The inputs, options and results of attention nodes.

With B sequences, H query heads, G key and value heads, L queries and S keys, the weights of a query
are `softmax(scale * query @ key.T + mask)` over the keys that it sees, or zeros if it sees none.
With a soft cap c, each scaled product x becomes `c * tanh(x / c)` before the mask is added.
Results have the head axis after the position, which is the layout of the projections around them.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

from lazyml.ir import dtypes
from lazyml.ir.dtypes import DType
from lazyml.ir.node import Node
from lazyml.ir.views import Shape

#: The forward pass, or the gradients that a backward node computes.
Pass = Literal["forward", "query", "key_value", "mask"]

#: With this, a position plus a window fits in 32 bits.
MAX_WINDOW = 1 << 30


class Attention(NamedTuple):
    """The `arg` of an attention node: its options, and which pass it computes."""

    #: The field of `Operands` that each input of the node fills.
    roles: tuple[str, ...]
    #: Whether query i sees only the keys up to `offset + i`.
    causal: bool
    computes: Pass = "forward"
    #: Above 1, the pass is shared among that many workgroups, and the results are partial.
    pieces: int = 1
    #: If given, causal query i sees only the last that many of the positions up to `offset + i`.
    window: int | None = None

    def reach(self, rows: int, count: int) -> int:
        """The most of `count` keys that `rows` neighbouring queries see, or the reverse."""
        return count if self.window is None else min(count, self.window + rows - 1)


class Operands(NamedTuple):
    """The inputs of an attention node, by name."""

    query: Node  # (B, H, L, D)
    key: Node  # (B, G, S, D)
    value: Node  # (B, G, S, E)
    scale: Node  # (), positive, in the dtype of sums
    softcap: Node | None = None  # (), positive, in the dtype of sums
    offset: Node | None = None  # () or (B,), int32
    mask: Node | None = None  # (B, H, L, S): where a query sees a key, or what its score gains
    # Dropout keeps a weight if its query's factor times its key's is above the threshold:
    factors: Node | None = None  # (B, H, L + S), uint32: of the queries, then of the keys
    threshold: Node | None = None  # (), uint32
    gain: Node | None = None  # (), in the dtype of sums: what the kept weights are multiplied by
    # The backward passes also take:
    upstream: Node | None = None  # (B, H, L, E): the output's gradient
    delta: Node | None = None  # (B, H, L): each row's sum of `upstream * output`
    log_total: Node | None = None  # (B, H, L), from the forward pass
    log_total_error: Node | None = None  # likewise, if the mask is additive

    @staticmethod
    def of(how: Attention, inputs: tuple[Node, ...]) -> Operands:
        return Operands(**dict(zip(how.roles, inputs, strict=True)))

    @property
    def sizes(self) -> Sizes:
        return Sizes.of(self.query.shape, self.value.shape)

    @property
    def additive(self) -> bool:
        """Whether there is a mask that is added to the scores, as opposed to a boolean one."""
        return self.mask is not None and self.mask.dtype is not dtypes.bool

    @property
    def has_offset_per_sequence(self) -> bool:
        return self.offset is not None and self.offset.shape != ()


class Sizes(NamedTuple):
    """The dimensions of an attention node: B, H, G, L, S, D and E, in that order."""

    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    depth: int
    value_depth: int

    @staticmethod
    def of(query: Shape, value: Shape) -> Sizes:
        batch, heads, queries, depth = query
        return Sizes(batch, heads, value[1], queries, value[2], depth, value[3])

    @property
    def group(self) -> int:
        """How many query heads share a key head."""
        return self.heads // self.key_heads


def result_types(how: Attention, sizes: Sizes, dtype: DType) -> list[tuple[Shape, DType]]:
    """The shape and dtype of each result.

    The forward pass gives the output, each row's log-sum-exp (0 for a row that sees no key), and
    the rounding error of that log-sum-exp. The error matters where a mask adds something like -1e9
    to a whole row.

    A forward pass that is split into pieces gives, for each piece, the weighted sum of the values,
    the maximum score, and the sum of the weights, where a weight is `exp(score - maximum)`.
    """
    batch, heads, key_heads, queries, keys, depth, value_depth = sizes
    wide = dtypes.accumulator(dtype)
    results: list[tuple[Shape, DType]]
    match how.computes:
        case "forward":
            rows = ((batch, heads, queries), wide)
            results = [((batch, queries, heads, value_depth), dtype), rows, rows]
        case "query":
            results = [((batch, queries, heads, depth), dtype)]
        case "key_value":
            results = [((batch, keys, key_heads, n), dtype) for n in (depth, value_depth)]
        case "mask":
            results = [((batch, heads, queries, keys), wide)]
    return results if how.pieces == 1 else [((how.pieces, *shape), wide) for shape, _ in results]


def _pairs_up_to(diagonal: int, sizes: Sizes) -> int:
    """How many pairs of a query i and a key j have `j <= i + diagonal`."""

    def triangle(side: int) -> int:
        return max(side, 0) * (side + 1) // 2

    def in_all_rows(diagonal: int) -> int:
        return triangle(sizes.queries + diagonal) - triangle(diagonal)

    return in_all_rows(diagonal) - in_all_rows(diagonal - sizes.keys)


def elements_read(node: Node, at: int) -> int:
    """The most elements of its input number `at` that an attention node reads."""
    how, sizes = node.arg, Operands.of(node.arg, node.inputs).sizes
    if how.roles[at] not in ("key", "value") or not sizes.keys:
        return node.inputs[at].size
    return int(node.inputs[at].size // sizes.keys * how.reach(sizes.queries, sizes.keys))


def flops(node: Node) -> int:
    """The arithmetic operations in the matrix products of an attention node.

    A node with a run-time offset is counted as if its key-value cache were full.
    """
    how, sizes = node.arg, Operands.of(node.arg, node.inputs).sizes
    pairs = sizes.queries * sizes.keys
    if how.causal:
        offset = max(sizes.keys - sizes.queries, 0) if "offset" in how.roles else 0
        pairs = _pairs_up_to(offset, sizes)
        if how.window is not None:
            pairs -= _pairs_up_to(offset - how.window, sizes)
    by_depth, by_value_depth = {"forward": (1, 1), "query": (2, 1)}.get(how.computes, (2, 2))
    depth = by_depth * sizes.depth + by_value_depth * sizes.value_depth
    return 2 * sizes.batch * sizes.heads * pairs * depth
