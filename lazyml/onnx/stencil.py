"""The pending nodes that a function builds, kept so that copies can be made without calling it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

from lazyml import ambient
from lazyml.ambient.modes import Mode
from lazyml.ir.node import Composite, Node, Op, topological
from lazyml.runtime.device import Device
from lazyml.tensor import pending
from lazyml.tensor.building import apply
from lazyml.tensor.tensor import Tensor


def _packed(nodes: list[Node], roots: list[Node]) -> dict[Node, Node]:
    """Pack a graph, given inputs first, into few composites. Each stands for its last node.

    A node joins the composite of its readers if they are all in one. What several results need
    therefore stays a node, which reading one of them can store for the others.
    """
    owners = {root: root for root in roots}
    members: dict[Node, list[Node]] = {}
    for node in reversed(nodes):
        members.setdefault(owners[node], []).append(node)
        for source in node.inputs:
            if owners.setdefault(source, owners[node]) is not owners[node]:
                owners[source] = source

    def pack(last: Node, inside: list[Node]) -> Node:
        own = set(inside)
        sources = tuple(dict.fromkeys(x for node in inside for x in node.inputs if x not in own))
        copies = {x: Node(Op.BUFFER, (), x.shape, x.dtype) for x in sources}
        holes = tuple(copies.values())
        for node in reversed(inside):
            copies[node] = node.with_inputs(tuple(copies[x] for x in node.inputs))
            copies[node].origin = None  # that of each call stands in
        body = Composite("onnx", holes, (copies[last],))
        return Node(Op.COMPOSITE, sources, last.shape, last.dtype, body)

    return {
        last: last if len(inside) == 1 else pack(last, inside)
        for last, inside in reversed(members.items())
    }


class Stencil:
    """For a function that reads no data, and arguments that need no gradient."""

    def __init__(
        self, function: Callable[..., list[Tensor]], like: Sequence[Tensor], device: Device
    ) -> None:
        holes = [Node(Op.BUFFER, (), x.shape, x.dtype) for x in like]
        with Mode(ambient.keep_pending, True):
            roots = [result.node for result in function(*(Tensor(x, device) for x in holes))]
        nodes = topological(roots, stop=holes)
        #: Numbers and uploaded constants, which all copies share. Equal numbers become one.
        leaves = {x: x for x in nodes if not x.inputs}
        numbers: dict[Hashable, Node] = {}
        for leaf in (x for x in leaves if x.op is Op.SCALAR and x.arg is None):
            leaves[leaf] = numbers.setdefault((leaf.dtype, repr(leaf.value)), leaf)
        inner = [x for x in nodes if x.inputs]
        for node in inner:
            node.inputs = tuple(leaves.get(source, source) for source in node.inputs)
        packed = _packed(inner, roots)
        read = {*roots, *(source for node in packed.values() for source in node.inputs)}
        kept = [leaf for leaf in leaves if leaf in read]
        places = {node: at for at, node in enumerate((*holes, *kept, *packed))}
        self._leaves = [Tensor(leaf, device) for leaf in kept]
        self._steps = [
            (node.op, [places[source] for source in node.inputs], node.shape, node.dtype, node.arg)
            for node in packed.values()
        ]
        self._results = [places[root] for root in roots]

    def __call__(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        values = [*arguments, *self._leaves]
        # What `values` holds would be stored if a long graph ran half-way.
        with Mode(ambient.keep_pending, True):
            for op, sources, shape, dtype, arg in self._steps:
                values.append(apply(op, [values[at] for at in sources], shape, dtype, arg))
        results = [values[at] for at in self._results]
        for result in results:
            pending.backlogs[result._device].extend([result._node])
        return results
