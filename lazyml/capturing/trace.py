"""One run of a captured function, in which nothing is computed.

Every tensor that existed before gets a placeholder at its first use. What the function writes to
such a tensor, or to its `grad`, is kept aside here, so other threads go on seeing real values.

A trace can end at any moment. The placeholders then become the real values, what was kept aside
takes effect, and the function goes on as a plain call.
"""

from __future__ import annotations

import gc
import hashlib
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, NoReturn

from lazyml import ambient
from lazyml.capturing.observer import Observer
from lazyml.capturing.refusal import Refusal, refusal_here
from lazyml.capturing.tape import Tape
from lazyml.errors import CaptureError
from lazyml.ir import views
from lazyml.ir.node import Node, Op
from lazyml.runtime.device import Device
from lazyml.runtime.interrupts import Uninterrupted
from lazyml.runtime.lock import lock
from lazyml.tensor.aliasing import release_views
from lazyml.tensor.history import History, Record
from lazyml.tensor.live import Live
from lazyml.tensor.realize import Array, realize_nodes
from lazyml.tensor.tensor import Tensor


class _Absent:
    """The data of a placeholder."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise CaptureError(
            "another thread is making this tensor in a captured function; "
            "hand it over through a queue or a lock, or after that call"
        )


ABSENT = _Absent()


@dataclass(eq=False)
class Input:
    """A tensor from before the call. Of an alias, only the history and the `grad` are used."""

    tensor: Tensor
    placeholder: Node
    #: Its value when the trace begins, and at this point of it.
    start: Node
    node: Node
    entry_history: History | None
    #: The input whose `grad` it is, if that is how the function came by it.
    owner: Input | None = None
    #: Whether the function found a `grad` on it, if it looked before setting one, and which.
    had_grad: bool | None = None
    found_grad: Input | None = None
    grad: Tensor | None = None


class _Made:
    """The handles that the function has made."""

    def __init__(self) -> None:
        self._handles: dict[int, weakref.ref[Tensor]] = {}
        #: The nodes that need more than their inputs' change to become real.
        self.special: list[Node] = []

    def add(self, tensor: Tensor) -> None:
        self._handles[id(tensor)] = weakref.ref(tensor)
        node = tensor._node
        if node.op is Op.DEQUANTIZE or type(node.value) is Live:
            self.special.append(node)

    def __contains__(self, tensor: Tensor) -> bool:
        known = self._handles.get(id(tensor))
        return known is not None and known() is tensor


class Trace:
    """Stands between a function and the tensors from before its call; see `ambient/tracer.py`."""

    def __init__(self, values: Sequence[Any], lends: bool) -> None:
        self.tape = Tape(values, self.give_up)
        self.observer = Observer(self.give_up)
        #: Whether the user's code may be given stand-ins, and whether it needed one and got none.
        self.lends, self.withheld = lends, False
        self.inputs: dict[Tensor, Input] = {}
        #: Those that it has written to, and those whose `grad` it has set, in that order.
        self.writes: dict[Input, None] = {}
        self.grad_owners: dict[Input, None] = {}
        self.made = _Made()
        self.note_made = self.made.add
        #: For each upload: a digest of the data, or the register of the array that it is made from.
        self.uploads: dict[Node, bytes | int] = {}
        #: History from before the call, whose nodes no placeholder stands for.
        self.foreign: set[Record] = set()
        #: The last step on the host. It follows all others, and runs whether or not it is read.
        self.last_host_step: tuple[Node, Device] | None = None
        self.refusal: Refusal | None = None
        #: The holders that it has written to, once it has ended.
        self.written: list[Tensor] = []
        self.ended = False
        self._was_collecting = gc.isenabled()

    def begin(self) -> None:
        gc.disable()  # finalisers would be taken for the function's own code
        ambient.trace.set(self)
        self.observer.start()

    def adopt(self, tensor: Tensor, op: Op = Op.BUFFER) -> Input:
        found = self.inputs.get(tensor)
        if found is None:
            node, history = tensor._node, tensor._history
            placeholder = Node(op, (), node.shape, node.dtype, None, ABSENT)
            start = placeholder
            if node.op is Op.DEQUANTIZE and tensor._alias is None:  # the plan reads the blocks
                placeholder.shape, placeholder.dtype = node.inputs[0].shape, node.inputs[0].dtype
                start = node.with_inputs((placeholder,))
            found = self.inputs[tensor] = Input(tensor, placeholder, start, start, history)
            if isinstance(history, Record):
                self.foreign.add(history)
        return found

    # What tensors call. The trace may end in the middle of any of these, in a signal's handler.

    def _is_real(self, tensor: Tensor) -> bool:
        return tensor in self.made or self.ended

    def read(self, tensor: Tensor) -> Node:
        if self._is_real(tensor):
            return tensor._node
        node = self.adopt(tensor).node
        return tensor._node if self.ended else node

    def write(self, tensor: Tensor, node: Node) -> None:
        if not self._is_real(tensor):
            source = self.adopt(tensor)
            source.node, self.writes[source] = node, None
        if self._is_real(tensor):
            tensor._node = node

    def read_grad(self, tensor: Tensor) -> Tensor | None:
        if self._is_real(tensor):
            return tensor._grad
        owner = self.adopt(tensor)
        if owner not in self.grad_owners and owner.had_grad is None:
            grad = owner.grad = tensor._grad
            owner.had_grad = grad is not None
            owner.found_grad = None if grad is None else self.inputs.get(grad)
            if grad is not None and owner.found_grad is None:
                self.adopt(grad).owner = owner
                if grad._alias is not None:
                    self.give_up("it finds a gradient that shares the storage of another tensor")
        return tensor._grad if self.ended else owner.grad

    def write_grad(self, tensor: Tensor, grad: Tensor | None) -> None:
        if not self._is_real(tensor):
            owner = self.adopt(tensor)
            owner.grad, self.grad_owners[owner] = grad, None
        if self._is_real(tensor):
            tensor._grad = grad

    def rebinding(self, tensor: Tensor) -> None:
        """`tensor` is about to get other storage."""
        if tensor not in self.made or tensor._link is not None:
            self.give_up("it gives a tensor other storage")

    def note_upload(self, node: Node, data: Array) -> None:
        arrays = self.tape.converting
        if not arrays:
            self.uploads[node] = hashlib.blake2b(data).digest()  # type: ignore[arg-type]
        elif all(array is arrays[0] for array in arrays) and arrays[0].shape == node.shape:
            self.uploads[node] = arrays[0].register
            arrays.clear()
        else:
            self.give_up("it makes a tensor from a list of NumPy arguments")

    # Ending

    def give_up(self, reason: str, frame: FrameType | None = None) -> None:
        """Go on as a plain call."""
        if not self.ended:
            self.observer.stop()
            self.refusal = refusal_here(reason, frame)
            self.end()

    def end(self, graph: Iterable[Node] = ()) -> None:
        """Turn the placeholders into the real values, and apply the writes that were kept aside.

        The nodes in `graph` are rewired to read those values directly, as a plain call's would.
        """
        self.observer.stop()
        if self.ended:
            return
        with Uninterrupted(), lock:
            self.ended, self.tape.open = True, False
            ambient.trace.set(None)
            if self._was_collecting:
                gc.enable()
            self._become_real(graph)
            self._commit()
            step, self.last_host_step = self.last_host_step, None
        if step is not None:  # the other ranks are waiting for it
            realize_nodes([step[0]], step[1])

    def _become_real(self, graph: Iterable[Node]) -> None:
        real: dict[Node, Node] = {}
        for source in self.inputs.values():
            if source.tensor._alias is None:
                node, placeholder = source.tensor._node, source.placeholder
                real[source.start] = node
                if source.start is not placeholder:
                    node = real[placeholder] = node.inputs[0]
                    source.start.inputs = (node,)
                _stand_for(placeholder, node)
        for node in (*graph, *self.made.special):
            if type(node.value) is Live:
                node.value = node.value.value if node.dtype.is_integer else float(node.value.value)
            node.inputs = tuple([real.get(source, source) for source in node.inputs])
        self.made.special.clear()
        self.uploads.clear()

    def _commit(self) -> None:
        for source in self.grad_owners:
            source.tensor._grad = source.grad
        for source in self.writes:
            source.tensor._node = source.node
            release_views(source.tensor)
            self.written.append(source.tensor)
        for source in self.inputs.values():
            _keep_views(source.tensor, source.start)
        for table in (self.inputs, self.writes, self.grad_owners, self.foreign):
            table.clear()


def _stand_for(placeholder: Node, node: Node) -> None:
    if placeholder.op is Op.SCALAR and node.op is Op.SCALAR:
        placeholder.value = node.value
    else:
        placeholder.op, placeholder.inputs, placeholder.value = Op.VIEW, (node,), None
        placeholder.arg = views.reshape(node.shape, node.shape)


def _keep_views(base: Tensor, start: Node) -> None:
    """Mark the views of an unchanged tensor as current, so that they keep their history."""
    link = base._link and base._link()
    for view in [known() for known in link.current] if link else ():
        if view is not None and view._alias is not None and view._alias.node is start:
            view._alias = view._alias._replace(node=base._node)
