"""Kernels as the scheduler makes them: subgraphs whose leaves are the kernel's arguments."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from lazyml.ir.frame import Frame
from lazyml.ir.node import Node, Op, Origin, topological
from lazyml.schedule.node_kinds import INLINED

_UNNAMED = (Op.BUFFER, Op.CONSTANT, Op.SCALAR, Op.VIEW, Op.BOUNDARY, Op.RESULT)


@dataclass(frozen=True, eq=False)
class Kernel:
    """The nodes that one launch computes, copied out of the plan's graph."""

    #: Inputs first. The `arg` of a BUFFER or SCALAR is its position in `inputs` or `scalars`.
    nodes: tuple[Node, ...]
    inputs: tuple[Node, ...]
    scalars: tuple[Node, ...]
    outputs: tuple[Node, ...]
    #: Where `outputs` passes from those of one product to those of an independent one.
    cuts: tuple[int, ...] = ()

    @property
    def parts(self) -> list[tuple[Node, ...]]:
        """The outputs of each independent product. Other kernels have one part."""
        return [self.outputs[start:stop] for start, stop in pairwise((0, *self.cuts, None))]

    @functools.cached_property
    def leader(self) -> Node | None:
        """The node that decides the kernel's template, or None for a pointwise kernel.

        It is the first matmul if there is one, and otherwise the first node that cannot be inlined,
        such as a reduction.
        """
        leaders = [node for node in self.nodes if node.inputs and node.op not in INLINED]
        return min(leaders, key=lambda node: node.op is not Op.MATMUL, default=None)

    @property
    def frame(self) -> Frame:
        """The rows of a kernel whose leader is a reduction."""
        assert self.leader is not None
        return Frame.of_reduction(self.leader)

    @functools.cached_property
    def last_reads(self) -> dict[Node, list[Node]]:
        """For each computed node, in order, the values that are dead once it has run."""
        arguments = {*self.inputs, *self.scalars}
        spent: dict[Node, list[Node]] = {node: [] for node in self.nodes if node not in arguments}
        for source, reader in {s: node for node in spent for s in node.inputs}.items():
            if source not in self.outputs:
                spent[reader].append(source)
        return spent

    @functools.cached_property
    def operations(self) -> list[str]:
        """The distinct operations that it fuses, in order."""
        labels = (node.label for node in self.nodes if node.op not in _UNNAMED)
        return list(dict.fromkeys(labels)) or ["copy"]

    @property
    def name(self) -> str:
        """A name made of up to four of its operations, which include the leader."""
        words = self.operations
        if self.leader is not None and self.leader.label not in words[:4]:
            words = [self.leader.label, *words]
        return "_".join(words[:4])

    @functools.cached_property
    def family(self) -> Hashable:
        """A key that is equal for kernels that differ only in their sizes."""
        position = {node: at for at, node in enumerate(self.nodes)}
        nodes = tuple(
            (node.label, node.dtype, *(position[source] for source in node.inputs))
            for node in self.nodes
        )
        return nodes, tuple(position[node] for node in self.outputs), self.cuts

    @functools.cached_property
    def signature(self) -> Hashable:
        """A key that is equal for kernels that do the same work at the same sizes."""
        return self.family, tuple((node.op, node.shape, node.arg) for node in self.nodes)

    def with_origins(self, origins: Iterable[Origin | None]) -> Kernel:
        """A copy whose nodes were built at these places."""
        copies: dict[Node, Node] = {}
        copy_of = copies.__getitem__
        for node, origin in zip(self.nodes, origins, strict=True):
            copies[node] = copy = node.with_inputs(tuple(map(copy_of, node.inputs)))
            copy.origin = origin
        groups = self.nodes, self.inputs, self.scalars, self.outputs
        nodes, inputs, scalars, outputs = (tuple(map(copy_of, some)) for some in groups)
        kernel = replace(self, nodes=nodes, inputs=inputs, scalars=scalars, outputs=outputs)
        vars(kernel).update(family=self.family, signature=self.signature)
        return kernel


def cut_kernel(
    parts: Sequence[Sequence[Node]], sources: set[Node]
) -> tuple[Kernel, list[Node], list[Node]]:
    """Copy the subgraph that computes the outputs in `parts` from `sources` into a kernel.

    Also returns the original nodes of its buffer arguments, and those of its scalar arguments.
    """
    outputs = [node for part in parts for node in part]
    copies: dict[Node, Node] = {}
    buffers: list[Node] = []
    scalars: list[Node] = []

    def argument(op: Op, node: Node, arguments: list[Node]) -> Node:
        arguments.append(node)
        return Node(op, (), node.shape, node.dtype, len(arguments) - 1)

    for node in topological(outputs, stop=sources):
        for source in node.inputs:
            if source not in copies:
                copies[source] = argument(Op.BUFFER, source, buffers)
        if node.op is Op.SCALAR:
            copies[node] = argument(Op.SCALAR, node, scalars)
        else:
            copies[node] = node.with_inputs(tuple(copies[source] for source in node.inputs))
    reads, numbers, writes = (
        tuple(map(copies.__getitem__, x)) for x in (buffers, scalars, outputs)
    )
    cuts = tuple(accumulate(map(len, parts[:-1])))
    return Kernel(tuple(copies.values()), reads, numbers, writes, cuts), buffers, scalars
