"""Estimates of the bytes that a kernel moves and the arithmetic that it does."""

from __future__ import annotations

from collections import Counter

from lazyml.ir import attention
from lazyml.ir.elementwise import FUNCTIONS
from lazyml.ir.node import Node, Op
from lazyml.schedule.kernel import Kernel
from lazyml.schedule.node_kinds import IN_PLACE, INLINED

PRODUCTS = (Op.MATMUL, Op.ATTENTION, Op.ATTENTION_GRAD)


def _needed(kernel: Kernel) -> Counter[Node]:
    """How many elements of each node it touches. Under a slice, only a part is computed."""
    needed = Counter({node: node.size for node in kernel.outputs})
    for node in reversed(kernel.nodes):
        needed[node] = min(needed[node], node.size)
        for at, source in enumerate(node.inputs):
            if node.op is Op.DEQUANTIZE:
                needed[source] += source.size * needed[node] // max(node.size, 1)
            elif node.op in INLINED:
                needed[source] += needed[node]
            elif node.op is Op.MATMUL and at == 1 and node.inputs[2:]:  # a matrix for each choice
                needed[source] += source.size // source.shape[0] * node.shape[0]
            elif node.op in (Op.ATTENTION, Op.ATTENTION_GRAD):
                needed[source] += attention.elements_read(node, at)
            elif at or node.op not in IN_PLACE:
                needed[source] += source.size
            elif node.op is Op.SCATTER:
                needed[source] += node.inputs[1].size
    return needed


def bytes_moved(kernel: Kernel) -> int:
    """The bytes of the inputs and outputs, or of the parts of them that the kernel touches."""
    needed = _needed(kernel)
    written = [node.inputs[1] if node.op in IN_PLACE else node for node in kernel.outputs]
    read = sum(needed[node] * node.dtype.itemsize for node in kernel.inputs)
    return read + sum(node.nbytes for node in written)


def flops(kernel: Kernel) -> int:
    """One operation per element of each function, and two per term of a product."""
    needed = _needed(kernel)
    return sum(_flops_of(node, needed[node]) for node in kernel.nodes)


def _flops_of(node: Node, elements: int) -> int:
    match node.op:
        case Op.MATMUL:
            return 2 * node.size * node.inputs[0].shape[-1]
        case Op.ATTENTION | Op.ATTENTION_GRAD:
            return attention.flops(node)
        case Op.ROUTINE:
            return int(node.arg.flops(*node.inputs))
        case Op.REDUCE | Op.SCAN:
            return node.inputs[0].size
        case Op.ELEMENTWISE:
            return elements
    return 0


def effort(kernel: Kernel) -> dict[Node, int]:
    """For each node, roughly how many FLOPs of a matmul would take as long as its arithmetic.

    Unlike `flops`, it tells a sine from an addition. An addition takes the place of one of the
    matmul's multiply-adds, which count as two.
    """
    needed = _needed(kernel)
    return {
        node: _flops_of(node, 0) if node.op in PRODUCTS else 2 * _additions(node, needed[node])
        for node in kernel.nodes
    }


def _additions(node: Node, elements: int) -> int:
    match node.op:
        case Op.ELEMENTWISE:
            return elements * FUNCTIONS[node.arg].cost
        case Op.DEQUANTIZE:
            return elements * 2  # to unpack, and to scale
    return _flops_of(node, elements)


def why_uncountable(kernel: Kernel) -> str | None:
    """Why the estimates may be far from the kernel's real work, if they may."""
    for node in kernel.nodes:
        if node.op is Op.CUSTOM:
            return "the work of a custom kernel cannot be counted"
        if node.op is Op.HOST or (node.op is Op.ROUTINE and node.arg.on_host):
            return "this step runs on the host"
        if node.op in (Op.ATTENTION, Op.ATTENTION_GRAD) and "offset" in node.arg.roles:
            return "its work depends on how full the key and value cache is"
    return None
