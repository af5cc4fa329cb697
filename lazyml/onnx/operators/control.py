"""Control flow. The host takes the decisions, so a condition on the device is read from it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from lazyml import ops
from lazyml.onnx.graph import Port, Value
from lazyml.onnx.operators.table import (
    Static,
    Subgraph,
    integer,
    on_device,
    on_host,
    operator,
)
from lazyml.tensor.tensor import Tensor


@operator("If")
def branch(condition: Static, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Value, ...]:
    return tuple((then_branch if condition.item() else else_branch).run())


def _stacked(rounds: Sequence[Sequence[Value]], ports: Sequence[Port]) -> list[Tensor]:
    """Each of the values that every round gave, along a new first axis."""
    if rounds:
        return [ops.stack(list(map(on_device, values))) for values in zip(*rounds, strict=True)]
    shapes = ([n if isinstance(n, int) else 0 for n in port.shape or ()] for port in ports)
    return [ops.zeros((0, *shape), port.dtype) for shape, port in zip(shapes, ports, strict=True)]


@operator("Loop")
def loop(trips: Static, condition: Static, *initial: Value, body: Subgraph) -> tuple[Value, ...]:
    carried, rounds, count = list(initial), [], len(initial)
    going = np.array(True) if condition is None else condition
    for trip in itertools.count() if trips is None else range(integer(trips)):
        if not going.item():
            break
        verdict, *results = body.run(np.array(trip, np.int64), going, *carried)
        carried = results[:count]
        rounds.append(results[count:])
        if condition is not None or trips is None:
            going = on_host(verdict)
    return (*carried, *_stacked(rounds, body.graph.outputs[1 + count :]))


@operator("Scan")
def scan(
    *inputs: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Value, ...]:
    count = len(inputs) - num_scan_inputs
    carried, rounds = list(inputs[:count]), []
    scanned = itertools.zip_longest(inputs[count:], scan_input_axes, scan_input_directions)
    lines = [ops.moveaxis(x, axis or 0, 0)[:: -1 if back else 1] for x, axis, back in scanned]
    for items in zip(*lines, strict=True):
        results = body.run(*carried, *items)
        carried = results[:count]
        rounds.append(results[count:])
    stacks = _stacked(rounds, body.graph.outputs[count:])
    placed = itertools.zip_longest(stacks, scan_output_axes, scan_output_directions)
    outputs = (ops.moveaxis(x[:: -1 if back else 1], 0, axis or 0) for x, axis, back in placed)
    return (*carried, *outputs)


@operator("SequenceMap")
def map_sequence(*inputs: Value, body: Subgraph) -> tuple[list[Tensor], ...]:
    columns = [x if isinstance(x, list) else [x] * len(inputs[0]) for x in inputs]
    rounds = [body.run(*items) for items in zip(*columns, strict=True)]
    return tuple([on_device(row[at]) for row in rounds] for at in range(len(body.graph.outputs)))
