"""Estimates of a kernel's work, for reports."""

from __future__ import annotations

from lazyml.ir.node import Op
from lazyml.schedule import attention
from lazyml.schedule.inlining import IN_PLACE
from lazyml.schedule.kernel import Kernel


def bytes_moved(kernel: Kernel) -> int:
    """Each input read once and each output written once; less where a part is all it touches."""
    leader = kernel.leader
    written = [node.inputs[1] if node.op in IN_PLACE else node for node in kernel.outputs]
    computed = [node.size for node in kernel.nodes if node.inputs and node.op not in IN_PLACE]
    most = max([*computed, *(node.size for node in written)])
    if leader and leader.op not in IN_PLACE:
        most = max([most, *(node.size for node in leader.inputs)])
    replaced = [node.inputs[0] for node in kernel.outputs if node.op is Op.UPDATE]
    inputs = (node for node in kernel.inputs if node not in replaced)
    read = sum(min(node.size, most) * node.dtype.itemsize for node in inputs)
    return read + sum(node.nbytes for node in written)


def flops(kernel: Kernel) -> int:
    """One operation per element of each function, and two per term of a product."""
    total = 0
    for node in kernel.nodes:
        if node.op is Op.MATMUL:
            total += 2 * node.size * node.inputs[0].shape[-1]
        elif node.op in (Op.ATTENTION, Op.ATTENTION_GRAD):
            total += attention.flops(node)
        elif node.op in (Op.REDUCE, Op.SCAN):
            total += node.inputs[0].size
        elif node.op is Op.ELEMENTWISE:
            total += node.size
    return total
