"""One run of a captured function, in which nothing is computed.

Every tensor that existed before gets a placeholder at its first use. What the function writes to
such a tensor, or to its `grad`, is kept aside here, so other threads go on seeing real values and a
call that fails changes no tensor.
"""

from __future__ import annotations

import contextlib
import hashlib
import sys
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from lazyml.errors import CaptureError
from lazyml.ir.node import Node, Op, source_line, topological
from lazyml.runtime.device import Device
from lazyml.tensor import pending, tracing
from lazyml.tensor.building import user_origin
from lazyml.tensor.capture.guards import Guards, hooks_installed
from lazyml.tensor.capture.tape import Tape
from lazyml.tensor.history import History, Record
from lazyml.tensor.realize import Array
from lazyml.tensor.tensor import Tensor


class _Absent:
    """The data of a placeholder."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise CaptureError(
            "this tensor was made inside a captured function and has no value: "
            "that call failed, or the tensor was handed to another thread"
        )


ABSENT = _Absent()


@dataclass(eq=False)
class Input:
    """A tensor from before the call."""

    tensor: Tensor
    placeholder: Node
    #: Its value when the trace begins, and at this point of it.
    start: Node
    node: Node
    #: The handle's own node and history when the call began.
    entry_node: Node
    entry_history: History | None
    #: The input whose `grad` it is, if that is how the function came by it.
    owner: Input | None = None
    #: Whether the function found a `grad` on it, if it looked before setting one.
    had_grad: bool | None = None
    sets_grad: bool = False
    grad: Tensor | None = None


def line_of(origin: Any) -> str:
    line = source_line(origin)
    return f"{line[0]}, line {line[1]}" if line else "an unknown line"


class Trace:
    def __init__(self, floats: Sequence[float]) -> None:
        self.tape = Tape(floats)
        self.guards = Guards()
        self.inputs: dict[Tensor, Input] = {}
        #: The handles that the function has made and that are still alive, by id.
        self.made: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        #: A digest of each array that the function has uploaded.
        self.uploads: dict[Node, bytes] = {}
        #: History from before the call, whose nodes no placeholder stands for.
        self.foreign: set[Record] = set()
        #: The last step on the host. It follows all others, and runs whether or not it is read.
        self.last_host_step: tuple[Node, Device] | None = None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with hooks_installed():
            tokens = tracing.active.set(self), pending.suspended.set(True)
            try:
                yield
            finally:
                tracing.active.reset(tokens[0])
                pending.suspended.reset(tokens[1])

    def adopt(self, tensor: Tensor, op: Op = Op.BUFFER) -> Input:
        found = self.inputs.get(tensor)
        if found is None:
            node, history = tensor._node, tensor._history
            placeholder = Node(op, (), node.shape, node.dtype, None, ABSENT)
            start = placeholder
            if node.op is Op.DEQUANTIZE:  # the plan reads the blocks
                placeholder.shape, placeholder.dtype = node.inputs[0].shape, node.inputs[0].dtype
                start = node.with_inputs((placeholder,))
            found = self.inputs[tensor] = Input(tensor, placeholder, start, start, node, history)
            if isinstance(history, Record):
                self.foreign.add(history)
        return found

    # What tensors call

    def read(self, tensor: Tensor) -> Node:
        return tensor._node if id(tensor) in self.made else self.adopt(tensor).node

    def write(self, tensor: Tensor, node: Node) -> None:
        if id(tensor) in self.made:
            tensor._node = node
        else:
            self.adopt(tensor).node = node

    def read_grad(self, tensor: Tensor) -> Tensor | None:
        if id(tensor) in self.made:
            return tensor._grad
        owner = self.adopt(tensor)
        if not owner.sets_grad and owner.had_grad is None:
            grad = owner.grad = tensor._grad
            owner.had_grad = grad is not None
            if grad is not None and (grad in self.inputs or grad._alias is not None):
                self.tape.assume(getattr, tensor, "_grad")
            elif grad is not None:
                self.adopt(grad).owner = owner
        return owner.grad

    def write_grad(self, tensor: Tensor, grad: Tensor | None) -> None:
        if id(tensor) in self.made:
            tensor._grad = grad
        else:
            owner = self.adopt(tensor)
            owner.sets_grad, owner.grad = True, grad

    def rebinding(self, tensor: Tensor) -> None:
        """`tensor` is about to get other storage."""
        if id(tensor) not in self.made:
            raise CaptureError("a captured function cannot give a tensor other storage")

    def note_upload(self, node: Node, data: Array) -> None:
        node.origin = user_origin()
        self.uploads[node] = hashlib.blake2b(data).digest()  # type: ignore[arg-type]

    def refuse_read(self) -> NoReturn:
        raise CaptureError(
            f"a tensor's value is read at {line_of(user_origin())}, inside a captured function. "
            "A replay runs no Python: return the tensor and read it outside, or use lm.where"
        )

    # Ending

    def restore(self) -> None:
        """Undo what the function did to the handles of its inputs."""
        moved = False
        for source in self.inputs.values():
            tensor = source.tensor
            tensor._history = source.entry_history
            if tensor._node is not source.entry_node and tensor._alias is None:
                if any(node.value is ABSENT for node in topological([tensor._node])):
                    tensor._node, moved = source.entry_node, True
        if moved and sys.exc_info()[0] is None:
            raise CaptureError("a module cannot change its dtype or device in a captured function")
