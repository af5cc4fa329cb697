"""Turns a finished trace into a recording."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from typing import Any, NamedTuple

from lazyml.errors import CaptureError
from lazyml.ir import build
from lazyml.ir.node import Node, Op, under_reshapes
from lazyml.runtime.device import Device
from lazyml.runtime.lock import lock
from lazyml.runtime.plan_cache import plan_cache
from lazyml.runtime.registry import get_device
from lazyml.schedule.snapshot import Snapshot, take_snapshot
from lazyml.tensor import trees
from lazyml.tensor.capture.recording import Fingerprint, Output, Recording
from lazyml.tensor.capture.tape import Live
from lazyml.tensor.capture.trace import Input, Trace, line_of
from lazyml.tensor.tensor import Tensor


class _Value(NamedTuple):
    node: Node
    device: Device
    history: type


def _value_of(tensor: Tensor) -> _Value:
    return _Value(tensor.node, tensor._device, type(tensor._history))


class Recorder:
    """`collect` runs inside the trace and `finish` after it, once the function's result is gone."""

    def __init__(self, trace: Trace, arguments: int) -> None:
        self._trace, self._arguments = trace, arguments
        self._made: list[_Value] = []
        #: The tensors that the function made and kept, which the call must still give values.
        self.leaked: list[Tensor] = []

    def collect(self, result: Any) -> None:
        """Note all that the call leaves behind, holding on to nodes and to no new handle."""
        trace, numbers = self._trace, dict[Tensor, int]()

        def name(tensor: Tensor) -> Input | int:
            if tensor._alias is None and id(tensor) not in trace.made:
                return trace.adopt(tensor)
            if tensor not in numbers:
                numbers[tensor] = len(self._made)
                self._made.append(_value_of(tensor))
            return numbers[tensor]

        leaves: list[Any] = []
        self._layout = trees.flatten(result, leaves)
        self._returned = [(at, name(x)) for at, x in enumerate(leaves) if isinstance(x, Tensor)]
        self._leaves = [None if isinstance(x, Tensor) else x for x in leaves]
        owners = [source for source in trace.inputs.values() if source.sets_grad]
        self._grads = [(x, None if x.grad is None else name(x.grad)) for x in owners]
        if trace.last_host_step:
            self._made.append(_Value(*trace.last_host_step, type(None)))
        self._histories = {x: type(x.tensor._history) for x in trace.inputs.values()}
        for source in owners:
            source.grad = None

    def _find_leaks(self) -> None:
        made = self._trace.made
        if made:
            gc.collect()
        # A view follows its base, which it keeps alive.
        self.leaked = [tensor for tensor in made.values() if tensor._alias is None]
        self._made += map(_value_of, self.leaked)

    def finish(self) -> tuple[Recording, list[Tensor]]:
        """The recording, and the inputs of this call past its arguments."""
        trace, count = self._trace, self._arguments
        self._find_leaks()
        inputs = list(trace.inputs.values())
        inputs[count:] = sorted(inputs[count:], key=lambda source: source.owner is not None)
        number = {source: at for at, source in enumerate(inputs)}

        def numbered(name: Input | int) -> int:
            return number[name] if isinstance(name, Input) else len(inputs) + name

        written = [source for source in inputs if source.node is not source.start]
        values = [_Value(x.node, x.tensor._device, self._histories[x]) for x in written]
        values += self._made
        devices = {value.device for value in values}
        if len(devices) > 1:
            names = " and ".join(sorted(map(str, devices)))
            raise CaptureError(f"a captured function works on one device, and this used {names}")
        device = devices.pop() if devices else get_device()
        snapshot = _snapshot(values, {source.start for source in written})
        graph = snapshot.nodes
        placeholders = {source.placeholder: number[source] for source in inputs}
        _check_leaves(graph, placeholders, trace)
        with lock:
            launcher = plan_cache.launcher(snapshot, device) if values else None
        plan = launcher.plan if launcher else None
        slots = dict(plan.results) if plan else {}
        outputs = [
            Output(slots[at], value.node.shape, value.node.dtype, value.history)
            for at, value in enumerate(values)
        ]

        buffers = [graph[at] for at in plan.inputs] if plan else []
        constants = [node for node in buffers if node not in placeholders]
        place = placeholders | {node: len(inputs) + at for at, node in enumerate(constants)}
        scalars = [graph[at] for at in plan.scalars] if plan else []
        live = [(at, x.value.register) for at, x in enumerate(scalars) if type(x.value) is Live]
        others = inputs[count:]
        routing: dict[str, Any] = {
            "grads_seen": [(number[x], x.had_grad) for x in inputs if x.had_grad is not None],
            "grad_owners": [number[x.owner] for x in others if x.owner is not None],
            "sources": [place[node] for node in buffers],
            "overwritten": [place[buffers[slot]] for slot in plan.overwritten] if plan else [],
            "quantised": [(number[x], x.start.arg) for x in inputs if x.start is not x.placeholder],
            "live_scalars": live,
            "argument_scalars": [(at, place[x]) for at, x in enumerate(scalars) if x in place],
            "made": outputs[len(written) :],
            "writes": [(number[x], output) for x, output in zip(written, outputs, strict=False)],
            "histories": [
                (number[source], kind)
                for source, kind in self._histories.items()
                if kind is not type(source.entry_history)
            ],
            "grads": [(number[x], None if g is None else numbered(g)) for x, g in self._grads],
            "layout": self._layout,
            "returned": [(at, numbered(name)) for at, name in self._returned],
        }
        closed = [source.tensor for source in others if source.owner is None]
        assigned = [(id(o), name, _plain(v)) for o, name, v in trace.guards.assignments.values()]
        fingerprint = Fingerprint(
            (snapshot.structure, routing),
            [closed, trace.tape.description(), assigned],
            [*_host_data(graph, placeholders, trace), (list(map(_plain, self._leaves)), None)],
        )
        recording = Recording(
            trace.tape,
            trace.guards,
            fingerprint,
            closed,
            expected=(
                [x.entry_node.shape for x in others],
                [x.entry_node.dtype for x in others],
                [x.tensor._device for x in others],
                [type(x.entry_history) for x in others],
            ),
            launcher=launcher,
            device=device,
            constants=constants,
            scalars=[node.value for node in scalars],
            leaves=self._leaves,
            leaks=bool(self.leaked),
            **routing,
        )
        return recording, [source.tensor for source in others]


def _plain(value: Any) -> Any:
    return (Live, value.register) if type(value) is Live else value


def _snapshot(values: list[_Value], replaced: set[Node]) -> Snapshot:
    """Each value gets a buffer of its own, and only the inputs that are replaced can be donated."""
    roots: dict[Node, None] = {}
    for value in values:
        node = under_reshapes(value.node)
        roots[build.boundary(node) if node.op is Op.BUFFER or node in roots else node] = None
    snapshot = take_snapshot(roots)
    held = (x in roots or (x.op is Op.BUFFER and x not in replaced) for x in snapshot.nodes)
    return snapshot._replace(held=tuple(held))


def _check_leaves(graph: list[Node], placeholders: dict[Node, int], trace: Trace) -> None:
    for node in graph:
        for source in node.inputs:
            if source.op is Op.BUFFER and not (source in placeholders or source in trace.uploads):
                raise CaptureError(
                    f"the operation at {line_of(node.origin)} uses a value that was computed "
                    "outside the captured function, and that no tensor in it stands for"
                )


def _host_data(graph: list[Node], placeholders: dict[Node, int], trace: Trace) -> Iterator[Any]:
    readers = {source: node.origin for node in graph for source in node.inputs}
    for node in graph:
        if node in trace.uploads:
            yield trace.uploads[node], node.origin
        elif node.op is Op.SCALAR and node not in placeholders:
            yield _plain(node.value), readers.get(node)
