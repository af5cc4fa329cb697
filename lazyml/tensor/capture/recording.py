"""A recording: one plan, where its inputs come from, and where its results go."""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lazyml.errors import CaptureError
from lazyml.ir import build
from lazyml.ir.dtypes import DType
from lazyml.ir.node import Node, Op, Origin, under_reshapes
from lazyml.ir.views import Shape
from lazyml.runtime.device import Device
from lazyml.runtime.interrupts import Uninterrupted
from lazyml.runtime.launcher import Launcher
from lazyml.runtime.memory import Buffer
from lazyml.tensor import trees
from lazyml.tensor.aliasing import write
from lazyml.tensor.capture.guards import Guards
from lazyml.tensor.capture.tape import Live, Tape
from lazyml.tensor.grad_mode import enable_grad, no_grad
from lazyml.tensor.history import Leaf, Record, Spent, spent_record
from lazyml.tensor.realize import realize_nodes
from lazyml.tensor.tensor import Tensor

#: The history of every result that would have had one.
_OPAQUE = spent_record(
    Spent(
        CaptureError,
        "a gradient cannot pass into a captured function; call backward() inside it, "
        "or detach() its result",
        math.inf,
    )
)


class Output(NamedTuple):
    """A value that the plan computes."""

    slot: int
    shape: Shape
    dtype: DType
    #: The type of its history.
    history: type


class Fingerprint(NamedTuple):
    """What must be equal in two traces for one to stand in for the other."""

    #: Compared with `==`.
    work: Any
    #: The rest is compared with `tape.same`.
    host: list[Any]
    #: The numbers and arrays that the function made, each with the line that used it.
    data: list[tuple[Any, Origin | None]]


#: The shapes, dtypes, devices and types of history of some tensors.
States = tuple[list[Shape], list[DType], list[Device], list[type]]


def _states(tensors: list[Tensor]) -> States:
    """Every call checks these of every weight. Four lists cost far less than a tuple for each."""
    nodes = [tensor._node for tensor in tensors]
    return (
        [node.shape for node in nodes],
        [node.dtype for node in nodes],
        [tensor._device for tensor in tensors],
        [type(tensor._history) for tensor in tensors],
    )


def _most_references(nodes: Sequence[object], positions: Iterable[int]) -> int:
    return max(map(sys.getrefcount, map(nodes.__getitem__, positions)), default=0)


#: The references to a node that only the list and one handle hold.
_UNSHARED = _most_references([object()], [0]) + 1
#: The references to what only a local variable holds.
_LOCAL = (lambda: (held := object()) and sys.getrefcount(held))()


@dataclass(eq=False)
class Recording:
    """Tensors are numbered: arguments, those closed over, gradients found on these, new ones."""

    tape: Tape
    guards: Guards
    fingerprint: Fingerprint
    closed: list[Tensor]
    #: Pairs of an input and whether it has a `grad` when the call begins.
    grads_seen: list[tuple[int, bool]]
    #: The inputs whose `grad` is an input too.
    grad_owners: list[int]
    #: Those of the inputs that are no arguments.
    expected: States

    launcher: Launcher | None
    device: Device
    #: For each input slot of the plan: an input, or past those one of `constants`.
    sources: list[int]
    constants: list[Node]
    #: Pairs of an input and its block format.
    quantised: list[tuple[int, Any]]
    #: The inputs whose buffers the plan overwrites.
    overwritten: list[int]
    scalars: list[Any]
    #: Pairs of a scalar's place and a register of the tape, and of a place and an argument.
    live_scalars: list[tuple[int, int]]
    argument_scalars: list[tuple[int, int]]

    made: list[Output]
    writes: list[tuple[int, Output]]
    histories: list[tuple[int, type]]
    #: Pairs of an input and the tensor that becomes its `grad`.
    grads: list[tuple[int, int | None]]
    layout: trees.Layout
    #: The result's leaves, and pairs of a place among them and the tensor that goes there.
    leaves: list[Any]
    returned: list[tuple[int, int]]

    #: The float arguments that were traced as changing.
    varying: frozenset[int] = frozenset()
    #: Whether the function kept tensors that it made, as one that builds a cache does.
    leaks: bool = False
    #: Whether a second trace has agreed with it, and how many before it disagreed in a row.
    confirmed: bool = False
    disagreements: int = 0
    #: Arguments that were the same tensor in every trace, so the function may also close over them.
    unproven: dict[int, weakref.ref[Tensor]] = field(default_factory=dict)
    #: Arguments that it is known to close over.
    pinned: dict[int, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.closed_set = set(self.closed)
        self._made_bytes = [math.prod(x.shape) * x.dtype.itemsize for x in self.made]

    def inputs_for(self, arguments: list[Tensor]) -> list[Tensor] | None:
        """All inputs of a call, or None if the recording does not fit the present state."""
        if not self.closed_set.isdisjoint(arguments) or not self.guards.hold():
            return None
        for at, tensor in self.pinned.items():
            if arguments[at] is not tensor:
                return None
        inputs: list[Any] = arguments + self.closed
        for at in self.grad_owners:
            if (grad := inputs[at]._grad) is None or grad._alias is not None:
                return None
            inputs.append(grad)
        if self.grad_owners and len(set(inputs)) < len(inputs):
            return None
        for at, present in self.grads_seen:
            if (inputs[at]._grad is not None) is not present:
                return None
        for at, block_format in self.quantised:
            if inputs[at]._node.arg is not block_format:
                return None
        others = inputs[len(arguments) :]
        return None if others and _states(others) != self.expected else inputs

    def check_views(self, inputs: list[Tensor], arguments: int) -> None:
        """Inputs get separate placeholders, so a write to one must not show in another."""
        bases = [tensor._alias.base if tensor._alias else tensor for tensor in inputs]
        for at, _ in self.writes:
            if any(other != at and bases[other] is bases[at] for other in range(arguments)) or (
                at < arguments and bases[at] in self.closed_set
            ):
                raise CaptureError(
                    "a captured function writes to a tensor that it also reaches through an "
                    "argument that is a view. Pass the whole tensor, and slice it inside"
                )

    def run(self, inputs: list[Tensor], registers: list[Any]) -> tuple[Any, list[Tensor]]:
        """Submit the plan and hand out its results. Returns the function's, and all tensors."""
        if not self.overwritten:
            return self._run(inputs, registers)
        with Uninterrupted():
            return self._run(inputs, registers)

    def _run(self, inputs: list[Tensor], registers: list[Any]) -> tuple[Any, list[Tensor]]:
        device, slots = self.device, []
        if self.launcher is not None:
            nodes = [tensor._node for tensor in inputs]
            nodes += self.constants
            for at, _ in self.quantised:
                nodes[at] = nodes[at].inputs[0]
            scalars = self.scalars
            if self.live_scalars or self.argument_scalars:
                scalars = scalars.copy()
                for place, register in self.live_scalars:
                    number = registers[register]  # an int may be the pattern of a posit
                    scalars[place] = number if type(number) is int else float(number)
                for place, at in self.argument_scalars:
                    scalars[place] = nodes[at].value
            slots = self.launcher.run(self._buffers(nodes), scalars, self._drop_grads(inputs))

        buffer = Op.BUFFER
        for at, (slot, shape, dtype, history) in self.writes:
            tensor = inputs[at]
            if tensor._node.value is slots[slot] and tensor._alias is None:
                continue  # overwritten in place, and nothing else holds that node
            node = Node(buffer, (), shape, dtype, None, slots[slot])
            if tensor._alias is None:
                tensor._node = node
            else:
                _write_through(tensor, node, history)
        for at, history in self.histories:
            _set_history(inputs[at], history)
        tensors = inputs.copy()
        for slot, shape, dtype, history in self.made:
            tensors.append(Tensor(Node(buffer, (), shape, dtype, None, slots[slot]), device))
            if history is not type(None):
                _set_history(tensors[-1], history)
        for at, grad in self.grads:
            inputs[at]._grad = None if grad is None else tensors[grad]

        leaves = [registers[x.register] if type(x) is Live else x for x in self.leaves]
        for place, at in self.returned:
            leaves[place] = tensors[at]
        return trees.unflatten(self.layout, iter(leaves)), tensors

    def _drop_grads(self, inputs: list[Tensor]) -> dict[int, Buffer]:
        """Returns, by slot, the buffers of old gradients that the new ones can simply take."""
        spare, first = {}, len(inputs)
        for at, new in self.grads:
            tensor = inputs[at]
            if tensor._grad is not None:
                buffer, tensor._grad = tensor._grad._node.value, None
                if type(buffer) is Buffer and sys.getrefcount(buffer) == _LOCAL and new:
                    if new >= first and buffer.nbytes == self._made_bytes[new - first]:
                        spare[self.made[new - first].slot] = buffer
        return spare

    def _buffers(self, nodes: list[Node]) -> list[Any]:
        """The plan's input buffers. Inputs that are pending, or shared, cost a plan first."""
        buffer = Op.BUFFER
        if not self.overwritten or _most_references(nodes, self.overwritten) <= _UNSHARED:
            buffers = [
                node.value
                for at in self.sources
                if (node := nodes[at]).op is buffer
                or (at not in self.overwritten and (node := under_reshapes(node)).op is buffer)
            ]
            if len(buffers) == len(self.sources):
                return buffers
            node = None  # type: ignore[assignment]
        realize_nodes([nodes[at] for at in self.sources], self.device)
        copied = [
            at
            for at in self.overwritten
            if nodes[at].op is not buffer or _most_references(nodes, [at]) > _UNSHARED
        ]
        # A tensor that was quantised after the recording was made is decoded first.
        copied += {at for at in self.sources if under_reshapes(nodes[at]).op is not buffer} - {
            *copied
        }
        for at in copied:
            nodes[at] = build.boundary(nodes[at])
        realize_nodes([nodes[at] for at in copied], self.device)
        return [under_reshapes(nodes[at]).value for at in self.sources]

    def repeat_effects(self, registers: list[Any]) -> None:
        self.tape.finish(registers)
        for instance, name, value in self.guards.assignments.values():
            setattr(instance, name, registers[value.register] if type(value) is Live else value)


def _set_history(tensor: Tensor, kind: type) -> None:
    if kind is Leaf:
        tensor._alias, tensor._history = None, Leaf(tensor)
    else:
        tensor._history = _OPAQUE if kind is Record else None


def _write_through(view: Tensor, node: Node, history: type) -> None:
    value = Tensor(node, view.device)
    value._history = _OPAQUE if history is Record else None
    assert view._alias is not None
    tracked = history is Record and not isinstance(view._alias.base._history, Leaf)
    with enable_grad() if tracked else no_grad():
        write(view, value)
