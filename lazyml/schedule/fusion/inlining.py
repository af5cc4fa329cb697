"""The first step of fusion: decides which nodes are recomputed wherever they are read.

The others are *anchors*. An anchor is computed once, by one kernel, together with the inlined nodes
that it depends on. For each anchor we record how it reads other anchors and buffers, which is all
that `merging.py` needs to know to merge kernels.
"""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from lazyml.ir import dtypes
from lazyml.ir.build import is_view
from lazyml.ir.capabilities import Capabilities
from lazyml.ir.elementwise import FUNCTIONS
from lazyml.ir.frame import Frame
from lazyml.ir.node import Node, Op, under_reshapes
from lazyml.schedule.node_kinds import (
    IN_PLACE,
    INLINED,
    TEMPLATES,
    is_pairing,
    is_widening_cast,
    prologue_source,
)

#: Drivers take time that grows faster than a kernel's length to compile it.
MAX_KERNEL_COST = 384
#: The most that is recomputed for each of several readers, for each element of a broadcast, and
#: for each window that covers an element.
_MAX_SHARED_COST = 40
_MAX_BROADCAST_COST = 7
_MAX_OVERLAPPED_COST = 2
#: Padding that adds no more than this, as that of a split sum does, repeats no work to speak of.
_SLIGHT_PADDING = 1.125
#: Each reshape between other views can multiply the size of an index expression.
_MAX_RESHAPES = 5
#: A loop that keeps taking the rest of a tensor would put all earlier slices into each kernel.
_MAX_NESTED_SLICES = 32
#: A slice is small beside a tensor that is this many times its size.
_SMALL_SLICE = 8
#: NumPy computes all of a value for each kernel that reads a part, as each step of a loop does.
_MAX_PARTIAL_READERS = 4


class ReadPattern(enum.Enum):
    """Which elements of a source are read to compute one element of a node."""

    SAME = "each element reads the one at its own row-major position"
    OTHER = "any other pattern"


#: A Frame means that each element reads the one value of its row.
Access = ReadPattern | Frame
Reads = set[tuple[Node, Access]]


@dataclass
class Expression:
    """A summary of a node with all that is inlined into it: what it reads, and what it costs."""

    reads: Reads = field(default_factory=set)
    cost: int = 0
    reshapes: int = 0
    #: How many of the views at its top are slices.
    slices: int = 0
    #: The costs of the nodes that are all evaluated at one position, and so only once each.
    shares: dict[Node, int] = field(default_factory=dict)

    @property
    def sources(self) -> set[Node]:
        return {source for source, _ in self.reads}


def _narrowest(node: Node) -> Node:
    """The node to store for `node`: for a widening cast of elementwise work, its input."""
    return (
        node.inputs[0] if is_widening_cast(node) and node.inputs[0].op is Op.ELEMENTWISE else node
    )


def _access(node: Node, position: int) -> Access:
    """How `node` reads its input at `position`.

    A reduction counts as reading the same position, since its loops run over the input's shape.
    """
    if node.op is Op.ELEMENTWISE and node.inputs[position].size != node.size:
        return Frame((node.size,), (True,))
    if node.op in (Op.ELEMENTWISE, Op.REDUCE) or (node.op is Op.GATHER and position):
        return ReadPattern.SAME
    if node.op is Op.VIEW and node.arg.kind == "reshape":
        return ReadPattern.SAME
    if node.op is Op.VIEW and node.arg.kind == "broadcast":
        return Frame.of_broadcast(node)
    if is_pairing(node):
        return Frame.of(node.shape, (node.arg,))
    return ReadPattern.OTHER


def _compose(outer: Access, inner: Access) -> Access:
    """The access pattern of reading, by `outer`, a node that itself reads by `inner`."""
    return (
        inner
        if outer is ReadPattern.SAME
        else outer
        if inner is ReadPattern.SAME
        else ReadPattern.OTHER
    )


def find_anchors(
    order: Sequence[Node], outputs: Sequence[Node], capabilities: Capabilities
) -> dict[Node, Expression]:
    """The anchors of a graph, inputs first."""
    return _Inliner(order, outputs, capabilities).run()


class _Inliner:
    """Picks anchors: a backward walk notes how nodes are read, and a forward walk decides."""

    def __init__(
        self, order: Sequence[Node], outputs: Sequence[Node], capabilities: Capabilities
    ) -> None:
        self.order = order
        # One binding is for the result, one for index faults.
        self.max_sources = capabilities.max_bindings - 2
        self.outputs, self.anchors = set(outputs), set(outputs)
        self.expressions: dict[Node, Expression] = {}
        self.readers: Counter[Node] = Counter()
        #: How many of those read only a part. NumPy computes the whole for each of them.
        self.partial_readers: Counter[Node] = Counter()
        self.computes_whole = not capabilities.parallel
        #: NumPy runs a CPU's routines, and would be slow at what is inlined into them.
        self.stores_for = {Op.BOUNDARY, Op.DEQUANTIZE, Op.HOST, Op.JOIN}
        self.stores_for |= {Op.ROUTINE} if capabilities.processor else set()
        self.broadcast: set[Node] = set()
        #: Read through windows that overlap, or through slices that do, as in a stencil.
        self.overlapped: set[Node] = set()
        self.sliced: Counter[Node] = Counter()
        #: Results of an in-place write that a later write changes again.
        self.passing: set[Node] = set()
        for node in reversed(order):
            self._note_demands(node)

    def _note_demands(self, node: Node) -> None:
        """Record how `node` reads its inputs. All its own readers have been visited."""
        if node.op in TEMPLATES:
            sources = (prologue_source(operand) for operand in node.inputs)
            self.anchors.update(source for source in sources if source.inputs)
        elif node.op in IN_PLACE:
            self.anchors.add(node.inputs[0])
            if node.inputs[0].op in IN_PLACE:
                self.passing.add(node.inputs[0])
        elif node.op is Op.CUSTOM:
            given = zip(node.inputs, node.arg.inputs, strict=False)
            self.anchors.update(under_reshapes(x) for x, how in given if how.shape is not None)
        elif node.op in self.stores_for:
            self.anchors.update(map(under_reshapes, node.inputs))
        transparent = node.op is Op.VIEW and node not in self.anchors
        if self.computes_whole and node.op in (Op.VIEW, Op.GATHER):
            whole = node.inputs[0]
            if node.size < whole.size:
                self.partial_readers[whole] += 1
            if transparent:
                self.partial_readers[whole] += self.partial_readers[node]
        for source in set(node.inputs):
            self.readers[source] += self.readers[node] if transparent else 1
            least = _SLIGHT_PADDING * source.size if is_view(node, "embed") else source.size
            repeats = node.op in (Op.VIEW, Op.ELEMENTWISE) and node.size > least
            if repeats or (transparent and node in self.broadcast):
                self.broadcast.add(source)
            if transparent and (node in self.overlapped or (repeats and is_view(node, "window"))):
                self.overlapped.add(source)
        if transparent and is_view(node, "slice"):
            self.sliced[source := node.inputs[0]] += node.size
            if self.sliced[source] > 1.5 * source.size:
                self.overlapped.add(source)

    def run(self) -> dict[Node, Expression]:
        for node in self.order:
            if node.op is Op.BUFFER:
                self.anchors.add(node)
                continue
            expression = self._fit(node)
            if node.op not in INLINED:
                self.anchors.add(node)
            elif self._worth_storing(node, expression):
                self.anchors.add(_narrowest(node))
                expression = self._expression(node)
            self.expressions[node] = expression
        return {node: found for node, found in self.expressions.items() if node in self.anchors}

    def _expression(self, node: Node) -> Expression:
        own = FUNCTIONS[node.arg].cost if node.op is Op.ELEMENTWISE else 0
        result = Expression(
            cost=own + (len(node.inputs) if node.op in (Op.CONCAT, Op.GATHER) else 0)
        )
        for position, source in enumerate(node.inputs):
            access = _access(node, position)
            if source in self.anchors:
                result.reads.add((source, access))
                continue
            inner = self.expressions[source]
            result.reads.update((read, _compose(access, how)) for read, how in inner.reads)
            if node.op is Op.ELEMENTWISE:
                result.shares |= inner.shares
            else:
                result.cost += inner.cost
            result.reshapes = max(result.reshapes, inner.reshapes)
        if node.op is Op.VIEW:
            result.reshapes += node.arg.kind == "reshape"
            result.cost += node.arg.kind in ("embed", "unwindow")
            below = 0 if node.inputs[0] in self.anchors else self.expressions[node.inputs[0]].slices
            result.slices = below + (node.arg.kind == "slice")
        if result.cost:
            result.shares[node] = result.cost
        result.cost = sum(result.shares.values())
        return result

    def _fit(self, node: Node) -> Expression:
        """The expression of `node`, after storing as many inputs as it takes to fit a kernel."""
        if node.op in IN_PLACE:
            # The kernel must not read what it overwrites.
            for operand in node.inputs[1:]:
                if (
                    operand not in self.anchors
                    and node.inputs[0] in self.expressions[operand].sources
                ):
                    self.anchors.add(operand)
        while True:
            expression = self._expression(node)
            inlined = [source for source in node.inputs if source not in self.anchors]
            if len(expression.sources) > self.max_sources and inlined:
                self.anchors.add(max(inlined, key=lambda s: len(self.expressions[s].sources)))
            elif expression.cost > MAX_KERNEL_COST and inlined:
                self.anchors.add(max(inlined, key=lambda s: self.expressions[s].cost))
            else:
                return expression

    def _worth_storing(self, node: Node, expression: Expression) -> bool:
        """Whether storing `node` costs less than recomputing it for each reader."""
        if expression.reshapes > _MAX_RESHAPES or expression.slices > _MAX_NESTED_SLICES:
            return True
        if is_view(node, "slice") and node.inputs[0] in self.passing:
            # A backward pass reads it again, for which each version would have to be kept whole.
            return self.readers[node] > 1 and node.size * _SMALL_SLICE <= node.inputs[0].size
        is_free = node.op in (Op.VIEW, Op.BOUNDARY, Op.DEQUANTIZE)
        if self.partial_readers[node] > _MAX_PARTIAL_READERS and node.inputs:
            return not is_free or is_view(node, "embed")
        if is_free:
            return False
        if node in self.broadcast and expression.cost > _MAX_BROADCAST_COST:
            return True
        if node in self.overlapped and expression.cost > _MAX_OVERLAPPED_COST:
            return True
        if self.readers[node] < 2:
            return False
        if self._replaces_product(node):
            return True
        # Recomputing must not move more bytes than reading a stored copy would.
        bytes_read = sum(
            min(source.size, node.size) * source.dtype.itemsize for source in expression.sources
        )
        dtype = _narrowest(node).dtype
        itemsize = dtype.itemsize if dtype is not dtypes.bool else 4
        return expression.cost > _MAX_SHARED_COST or bytes_read > 1.5 * node.size * itemsize

    def _replaces_product(self, node: Node) -> bool:
        """Whether `node`, such as a product plus its bias, can be stored in the product's place."""
        node = _narrowest(node)
        products = (x for x in map(under_reshapes, node.inputs) if x.op is Op.MATMUL)
        return node.op is Op.ELEMENTWISE and any(
            self.readers[x] == 1 and x not in self.outputs and x.nbytes == node.nbytes
            for x in products
        )
