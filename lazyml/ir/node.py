"""The nodes of the graph.

A node stands for one value for ever. The only change that it undergoes is `settle`: once computed,
it becomes a buffer and lets go of its inputs. A buffer belongs to exactly one node.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple

from lazyml.ir.dtypes import DType
from lazyml.ir.scope import Scope
from lazyml.ir.views import Shape


class Op(enum.Enum):
    """The kinds of node. Each comment gives the inputs, then the `arg`."""

    BUFFER = enum.auto()  # none; the data is in `value`
    CONSTANT = enum.auto()  # none; the number's repr, which becomes text in kernels
    SCALAR = enum.auto()  # none; the number is in `value` and reaches kernels at run time
    IOTA = enum.auto()  # none; 0, 1, 2, ... along its one axis

    ELEMENTWISE = enum.auto()  # operands of the result's shape or of shape (); a function's name
    VIEW = enum.auto()  # source, *run-time offsets; a View
    CONCAT = enum.auto()  # pieces; the axis
    GATHER = enum.auto()  # source, *indices; an Addressing
    DEQUANTIZE = enum.auto()  # a buffer of words; a BlockFormat
    BOUNDARY = enum.auto()  # a value that is stored, row-major, before anything reads it

    REDUCE = enum.auto()  # source; a Reduction. Reduced axes stay, with extent 1
    SCAN = enum.auto()  # source; a Reduction over one axis, inclusive
    SORT = enum.auto()  # uint64 keys; the Runs that are put in ascending order along the last axis
    UPDATE = enum.auto()  # base, values, *run-time offsets; the slice View that is replaced
    SCATTER = enum.auto()  # base, values, *indices; an Addressing

    MATMUL = enum.auto()  # (..., M, K) and (..., K, N) with equal leading axes
    CONV = enum.auto()  # channels-last image, weight; a Convolution
    CONV_INPUT_GRAD = enum.auto()  # result's gradient, weight; a Convolution
    CONV_WEIGHT_GRAD = enum.auto()  # image, result's gradient; a Convolution
    ATTENTION = enum.auto()  # see `ir/attention.py`; an Attention
    ATTENTION_GRAD = enum.auto()  # the same, then what the forward pass left; an Attention
    CUSTOM = enum.auto()  # any; the user's kernel
    HOST = enum.auto()  # source, *steps that must come first; a HostWork

    COMPOSITE = enum.auto()  # what the leaves of its body stand for; a Composite
    RESULT = enum.auto()  # a node with several results, *siblings to keep with it; which one

    __hash__ = object.__hash__  # Enum's own is written in Python, and plan keys hash many of these


_BUFFER, _VIEW = Op.BUFFER, Op.VIEW  # for hot paths: looking them up is slow before Python 3.12


class Reduction(NamedTuple):
    #: The elementwise function that combines two values: add, multiply, maximum or minimum.
    combine: str
    axes: tuple[int, ...]


class Runs(NamedTuple):
    """How long the sorted runs are before and after a sort. Both are powers of two."""

    given: int
    wanted: int


class Addressing(NamedTuple):
    """Where each element of a gather's result comes from, or each value of a scatter goes."""

    #: For each axis of the addressed tensor: the axis of the result (or values) whose coordinate
    #: it takes, or None to take the next index operand. Index operands are int32, in range, and
    #: have the shape of the result (or values).
    axes: tuple[int | None, ...]
    #: How a scatter meets what is there: set (the last duplicate wins), store (duplicates carry
    #: equal values), add, maximum or minimum.
    combine: str = "set"


class IndexCheck(NamedTuple):
    """Whose index is checked. It is the value of a scalar, which a run turns into a number."""

    operation: str
    extent: int
    #: The user's code object and bytecode offset.
    code: CodeType
    offset: int


#: The `arg` of such a scalar.
INDEX_CHECK = "index check"


class Convolution(NamedTuple):
    """One entry per spatial axis. Weights are (out channels, in channels / groups, *window)."""

    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    groups: int


class HostWork(NamedTuple):
    """`function(array, *arguments)` changes a copy of the source in place, on the host."""

    name: str
    function: Callable[..., None]
    arguments: tuple[Hashable, ...]


@dataclass(frozen=True, eq=False)
class Composite:
    """A graph that stands in for one node. Planning begins by putting it in that node's place."""

    name: str
    leaves: tuple[Node, ...]
    results: tuple[Node, ...]


#: The user's code object and bytecode offset, the module being called, and whether the node is part
#: of the gradient of what was built there. Finding the line number is left until it is shown.
Origin = tuple[CodeType, int, Scope | None, bool]


class Node:
    """One value of the graph.

    A node with several results has the shape and dtype of its first, and is only ever read through
    RESULT nodes. These point at it and not at each other, so there are no reference cycles.
    """

    __slots__ = (
        "__weakref__",
        "arg",
        "dtype",
        "inputs",
        "op",
        "origin",
        "recomputed",
        "shape",
        "value",
    )

    def __init__(
        self,
        op: Op,
        inputs: tuple[Node, ...],
        shape: Shape,
        dtype: DType,
        arg: Any = None,
        value: Any = None,
    ) -> None:
        self.op = op
        self.inputs = inputs
        self.shape = shape
        self.dtype = dtype
        self.arg = arg
        self.value = value
        self.origin: Origin | None = None
        #: Whether a plan has computed this node and then dropped it; see `schedule/retention.py`.
        self.recomputed = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def settle(self, buffer: Any) -> None:
        self.value, self.op, self.inputs, self.arg = buffer, _BUFFER, (), None
        self.recomputed = False

    def with_inputs(self, inputs: tuple[Node, ...]) -> Node:
        node = Node(self.op, inputs, self.shape, self.dtype, self.arg, self.value)
        node.origin = self.origin
        return node

    def __repr__(self) -> str:
        return f"<{self.label} {self.dtype}{list(self.shape)}>"

    @property
    def label(self) -> str:
        """A word for the operation, as drawings and kernel names show it."""
        if self.op is Op.ELEMENTWISE:
            return str(self.arg)
        if self.op is Op.VIEW:
            return str(self.arg.kind)
        if self.op is Op.CUSTOM:
            return str(self.arg.definition.name)
        if self.op is Op.HOST:
            return str(self.arg.name)
        if self.op in (Op.REDUCE, Op.SCAN):
            word = _REDUCTION_WORDS[self.arg.combine]
            return word if self.op is Op.REDUCE else f"cumulative_{word}"
        return self.op.name.lower()


_REDUCTION_WORDS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}


def topological(roots: Iterable[Node], stop: Iterable[Node] = ()) -> list[Node]:
    """The nodes under `roots`, inputs first. Nodes in `stop` are left out with all under them."""
    order: list[Node] = []
    visited = set(stop)
    stack: list[tuple[Node | None, Any]] = [(None, iter(roots))]
    while stack:
        parent, remaining = stack[-1]
        for node in remaining:
            if node not in visited:
                visited.add(node)
                stack.append((node, iter(node.inputs)))
                break
        else:
            stack.pop()
            if parent is not None:
                order.append(parent)
    return order


def has_several_results(node: Node) -> bool:
    """Whether it is read only through RESULT nodes."""
    if node.op is Op.COMPOSITE:
        return len(node.arg.results) > 1
    return node.op in (Op.ATTENTION, Op.ATTENTION_GRAD, Op.CUSTOM)


def under_reshapes(node: Node) -> Node:
    """The node whose bytes, in the same order, are those of `node`."""
    while node.op is _VIEW and node.arg.kind == "reshape":
        node = node.inputs[0]
    return node


def source_line(origin: Origin | None) -> tuple[str, int] | None:
    """The file and line that built a node."""
    if origin is None:
        return None
    code, offset = origin[:2]
    lines = (line for start, end, line in code.co_lines() if start <= offset < end and line)
    return code.co_filename, next(lines, code.co_firstlineno)
