"""The nodes of the graph.

A node's value never changes. The only change to the node itself is `settle`: once it has been
computed, it becomes a BUFFER node and drops its inputs. A buffer belongs to exactly one node.
"""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple

from lazyml.ir.dtypes import DType
from lazyml.ir.scope import Scope
from lazyml.ir.views import Shape, Window


class Op(enum.Enum):
    """The kinds of node. Each comment gives the inputs, then the `arg`.

    The scheduler may give a MATMUL int32 *choices*, one for each place along its first axis. They
    say which place along the first axis of the right operand is used there.
    """

    BUFFER = enum.auto()  # none; the data is in `value`
    CONSTANT = enum.auto()  # none; the number's repr, which becomes text in kernels
    SCALAR = enum.auto()  # none; the number is in `value` and reaches kernels at run time
    IOTA = enum.auto()  # none; 0, 1, 2, ... along its one axis
    STAND_IN = enum.auto()  # none; one sample of what `vmap` maps. It is never planned

    ELEMENTWISE = enum.auto()  # operands of the result's shape or of shape (); a function's name
    VIEW = enum.auto()  # source, *run-time offsets; a View
    CONCAT = enum.auto()  # pieces; the axis
    GATHER = enum.auto()  # source, *indices; an Addressing
    DEQUANTIZE = enum.auto()  # a buffer of words; a BlockFormat
    BOUNDARY = enum.auto()  # a value, *others: all are stored, row-major, before it is read
    JOIN = enum.auto()  # pieces that are stored end to end, in its storage. The scheduler makes it

    REDUCE = enum.auto()  # source; a Reduction. Reduced axes stay, with extent 1
    SCAN = enum.auto()  # source; a Reduction over one axis, inclusive
    SORT = enum.auto()  # source; an Order. Gives the first few of a stable sort of the last axis
    UPDATE = enum.auto()  # base, values, *run-time offsets; the slice View that is replaced
    SCATTER = enum.auto()  # base, values, *indices; an Addressing

    MATMUL = enum.auto()  # (..., M, K) and (..., K, N) with equal leading axes, *choices
    GROUPED_MATMUL = enum.auto()  # rows (R, K), matrices (G, K, N), each row's group (R,)
    GROUPED_MATMUL_GRAD = enum.auto()  # (R, K), (R, N), each row's group; gives (G, K, N)
    CONV = enum.auto()  # channels-last image, weight; a Convolution
    CONV_INPUT_GRAD = enum.auto()  # result's gradient, weight; a Convolution
    CONV_WEIGHT_GRAD = enum.auto()  # image, result's gradient; a Convolution
    ATTENTION = enum.auto()  # see `ir/attention.py`; an Attention
    ATTENTION_GRAD = enum.auto()  # the same, then what the forward pass left; an Attention
    ROUTINE = enum.auto()  # operands with the same batch axes; a Routine, see `ir/routine.py`
    CUSTOM = enum.auto()  # any; the user's kernel
    HOST = enum.auto()  # *sources, *steps that must come first; a HostWork

    COMPOSITE = enum.auto()  # what the leaves of its body stand for; a Composite
    RESULT = enum.auto()  # a node with several results, *siblings to keep with it; which one

    __hash__ = object.__hash__  # Enum's own is written in Python, and plan keys hash many of these


_BUFFER, _VIEW = Op.BUFFER, Op.VIEW  # for hot paths: looking them up is slow before Python 3.12


class Reduction(NamedTuple):
    """The `arg` of a REDUCE or SCAN node."""

    #: The elementwise function that combines two values: add, multiply, maximum or minimum.
    combine: str
    axes: tuple[int, ...]


class Addressing(NamedTuple):
    """Where each element of a gather's result comes from, or each value of a scatter goes."""

    #: For each axis of the addressed tensor: the axis of the result (or values) whose coordinate
    #: it takes, or None to take the next index operand. Index operands are int32, in range, and
    #: have the shape of the result (or values).
    axes: tuple[int | None, ...]
    #: How a scatter combines values: set (the last duplicate wins), store (duplicates carry
    #: equal values), add, multiply, maximum or minimum.
    combine: str = "set"


class IndexCheck(NamedTuple):
    """Identifies one bounds check of a user's index, for the error message.

    It is the value of a SCALAR node. Each run replaces it by the position of a word in the device's
    fault table.
    """

    operation: str
    extent: int
    #: The user's code object and bytecode offset.
    code: CodeType
    offset: int
    #: If the index only stands for a verdict on a value: what is wrong with a value that fails.
    problem: str | None = None
    error: type[Exception] = IndexError


#: The `arg` of such a scalar.
INDEX_CHECK = "index check"

#: The `arg` of a BOUNDARY that no rewrite sees through. What reads it is therefore not merged with
#: the same work on its first input, and runs after its other inputs.
BARRIER = "barrier"


class Convolution(NamedTuple):
    """The `arg` of a convolution or of its gradients. Tuples have an entry per spatial axis.

    Weights have the shape (out channels, in channels / groups, *window).
    """

    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    groups: int

    def windows(self, sizes: Shape) -> tuple[Window, ...]:
        """How a window of these sizes slides over a padded, channels-last image."""
        return tuple(map(Window, itertools.count(1), sizes, self.stride, self.dilation))


class HostWork(NamedTuple):
    """The `arg` of a HOST node: work that Python does in the middle of a plan.

    The result is the sources' bytes, joined in host memory. `function(piece, *arguments)` is given
    each piece of that in turn, as a flat array, and changes it in place.
    """

    name: str
    function: Callable[..., None]
    arguments: tuple[Hashable, ...]
    #: The byte at which each source starts, a multiple of 16. The bytes between mean nothing.
    starts: tuple[int, ...] = (0,)
    #: Whether it is refused, as a read is, if a source depends on an index out of range.
    is_read: bool = False


@dataclass(frozen=True, eq=False)
class Composite:
    """A subgraph that is built as one node, such as a softmax. Planning begins by inlining it."""

    name: str
    leaves: tuple[Node, ...]
    results: tuple[Node, ...]


#: The user's code object and bytecode offset, the module being called, and whether the node is part
#: of the gradient of what was built there. Finding the line number is left until it is shown.
Origin = tuple[CodeType, int, Scope | None, bool]


#: Each reading is later than the last. Nodes, tensors and gradient history note when they are made.
clock = itertools.count().__next__


class Node:
    """One value of the graph.

    A node with several results has the shape and dtype of its first, and is only ever read through
    RESULT nodes. These point at it and not at each other, so there are no reference cycles.
    """

    __slots__ = (
        "__weakref__",
        "arg",
        "born",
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
        self.born = clock()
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
        """Turn a node that has been computed into a BUFFER node that holds the result."""
        self.value, self.op, self.inputs, self.arg = buffer, _BUFFER, (), None
        self.recomputed = False

    def with_inputs(self, inputs: tuple[Node, ...]) -> Node:
        """A copy of this node that reads other inputs."""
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
        if self.op in (Op.HOST, Op.ROUTINE):
            return str(self.arg.name)
        if self.op in (Op.REDUCE, Op.SCAN):
            word = _REDUCTION_WORDS[self.arg.combine]
            return word if self.op is Op.REDUCE else f"cumulative_{word}"
        return self.op.name.lower()


_REDUCTION_WORDS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}


def topological(roots: Iterable[Node], stop: Iterable[Node] = ()) -> list[Node]:
    """`roots` and all that they depend on, inputs first. The walk does not enter `stop`."""
    order: list[Node] = []
    visited: set[Node] = set()
    # A large table is not copied, so that many short walks over one graph stay linear.
    known = stop if isinstance(stop, dict | set) else set(stop)
    stack: list[tuple[Node | None, Any]] = [(None, iter(roots))]
    while stack:
        parent, remaining = stack[-1]
        for node in remaining:
            if node not in visited and node not in known:
                visited.add(node)
                stack.append((node, iter(node.inputs)))
                break
        else:
            stack.pop()
            if parent is not None:
                order.append(parent)
    return order


def has_several_results(node: Node) -> bool:
    """Whether `node` has several results, and so is read only through RESULT nodes."""
    if node.op is Op.COMPOSITE:
        return len(node.arg.results) > 1
    return node.op in (Op.ATTENTION, Op.ATTENTION_GRAD, Op.ROUTINE, Op.CUSTOM)


def under_reshapes(node: Node) -> Node:
    """Skip any reshapes: the node that has the same bytes, in the same order, as `node`."""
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
