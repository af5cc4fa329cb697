"""A recording: all that it takes to repeat a call without running its Python."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import getweakrefcount

from lazyml.capturing import tape
from lazyml.capturing.conditions import Conditions
from lazyml.capturing.footprint import Footprint
from lazyml.capturing.results import (
    Changes,
    Derived,
    Output,
    Returned,
    set_history,
    with_strides,
)
from lazyml.capturing.submission import Submission
from lazyml.ir.node import Node, Op
from lazyml.runtime.interrupts import Uninterrupted
from lazyml.tensor.aliasing import release_views
from lazyml.tensor.tensor import Tensor

_BUFFER = Op.BUFFER


class Fingerprint(NamedTuple):
    """A digest of a trace, which keeps nothing of it alive."""

    work: int
    #: One for each number and array that went into the graph. None where a replay finds it afresh.
    data: tuple[int | None, ...]

    def agrees(self, other: Fingerprint) -> bool:
        pairs = zip(self.data, other.data, strict=False)
        return self.work == other.work and all(a == b or None in (a, b) for a, b in pairs)


@dataclass(eq=False)
class Recording:
    """Its parts refer to tensors by number: first the inputs, then `made`, then `derived`."""

    #: When it may be replayed, and a digest of its trace to compare later traces with.
    conditions: Conditions
    fingerprint: Fingerprint
    #: The work on the host, and that on the device if there is any.
    program: tape.Program
    submission: Submission | None
    #: The new tensors: results of the plan, and aliases.
    made: list[Output]
    derived: list[Derived]
    changes: Changes
    returned: Returned

    #: How often it has been replayed, and the number of the call that last used it.
    replays: int = 0
    used: int = 0

    def __post_init__(self) -> None:
        self._changes_state = any((*self.changes, self.program.before, self.program.after))
        own = set(enumerate(self.submission.buffers.sources if self.submission else ()))
        #: The writes that the plan does not make in the input's own buffer.
        self._moves = {at: x for at, x in self.changes.values.items() if (x.slot, at) not in own}
        self._overwritten = [at for at in self.changes.values if at not in self._moves]

    def footprint(self, inputs: list[Tensor], arguments: int) -> Footprint | None:
        """That of a replay with these inputs, of which so many are arguments."""
        if self.conditions.looks_at_grads:
            return None
        written = [inputs[at] for at in self.changes.values if at >= arguments]
        return Footprint(self.conditions.guards, inputs[arguments:], written)

    def run(self, inputs: list[Tensor], registers: list[Any]) -> Any:
        """Submit the plan and hand out its results, wholly or not at all."""
        if not self._changes_state:
            return self._run(inputs, registers)
        with Uninterrupted():
            return self._run(inputs, registers)

    def _run(self, inputs: list[Tensor], registers: list[Any]) -> Any:
        if self.program.before:
            tape.run(self.program.before, registers)
        tensors = inputs.copy()
        if self.submission:
            self._submit(self.submission, inputs, registers, tensors)
        for at, ending in self.changes.histories.items():
            set_history(inputs[at], ending)
        for derived in self.derived:
            tensors.append(derived.make(tensors))
        for at, grad in self.changes.grads.items():
            inputs[at]._grad = None if grad is None else tensors[grad]
        if self.program.after:
            tape.run(self.program.after, registers)
        return self.returned.build(tensors, registers)

    def _submit(
        self, submission: Submission, inputs: list[Tensor], registers: list[Any], tensors: list[Any]
    ) -> None:
        """Run the plan, give the inputs their new values, and add the results to `tensors`."""
        slots, reused, in_place = submission.run(inputs, registers)
        # A node whose buffer was overwritten goes on to stand for the new value, since nothing else
        # holds it. A `Watch` may refer to it weakly, though, and must see the change.
        is_watched = any(map(getweakrefcount, [inputs[at]._node for at in self._overwritten]))
        writes = self._moves if in_place and not is_watched else self.changes.values
        for at, (slot, shape, dtype, _, _) in writes.items():
            tensor = inputs[at]
            if is_watched or tensor._node.value is not slots[slot]:
                tensor._node = Node(_BUFFER, (), shape, dtype, None, slots[slot])
                if tensor._link is not None:
                    release_views(tensor)
        for slot, shape, dtype, ending, strides in self.made:
            if slot in reused:  # nobody has kept the old gradient, so it becomes the new one
                tensors.append(inputs[submission.grads[slot].owner]._grad)
                continue
            tensor = Tensor(Node(_BUFFER, (), shape, dtype, None, slots[slot]), submission.device)
            if strides is not None:
                tensor = with_strides(tensor, strides)
            if ending is not None:
                set_history(tensor, ending)
            tensors.append(tensor)
