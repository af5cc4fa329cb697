"""How each kind of node runs in a kernel, and what a template loads for an operand.

Every stage of the scheduler asks here, and so does the code generator, so that they agree.
"""

from __future__ import annotations

from lazyml.ir.build import is_view
from lazyml.ir.node import Node, Op, under_reshapes

#: Kinds that can be inlined: their value at one coordinate is an expression of their inputs.
INLINED = frozenset(
    {Op.CONSTANT, Op.SCALAR, Op.IOTA, Op.ELEMENTWISE, Op.VIEW, Op.CONCAT, Op.GATHER}
    | {Op.DEQUANTIZE, Op.BOUNDARY}
)
#: Kinds that read each operand many times. Only what `prologue_source` skips is inlined into them.
TEMPLATES = frozenset(
    {Op.MATMUL, Op.GROUPED_MATMUL, Op.CONV, Op.CONV_INPUT_GRAD, Op.CONV_WEIGHT_GRAD}
    | {Op.ATTENTION, Op.ATTENTION_GRAD}
)
#: Kinds that write into their first input.
IN_PLACE = frozenset({Op.UPDATE, Op.SCATTER})
_FEW_PIECES = 8


def prologue_source(operand: Node) -> Node:
    """The stored node that a template loads in order to read `operand`.

    Views, widening casts and the decoding of quantised weights are applied as it is loaded, in the
    template's prologue.
    """
    if (decoder := quantized_source(operand)) is not None:
        return decoder.inputs[0]
    while operand.op is Op.VIEW or is_widening_cast(operand):
        operand = operand.inputs[0]
    return under_reshapes(operand.inputs[0]) if operand.op is Op.BOUNDARY else operand


def quantized_source(operand: Node) -> Node | None:
    """The DEQUANTIZE node that `operand` is a view or a cast of, if any.

    Such an operand must not be stored, since that would expand the weights.
    """
    while operand.op is Op.VIEW or (operand.op is Op.ELEMENTWISE and operand.arg == "cast"):
        operand = operand.inputs[0]
    return operand if operand.op is Op.DEQUANTIZE else None


def is_transposed(matrix: Node) -> bool:
    """Whether a matrix is a view that swaps the last two axes."""
    rank = len(matrix.shape)
    swap = (*range(rank - 2), rank - 1, rank - 2)
    return is_view(matrix, "permute") and matrix.arg.parameters == swap


def is_pairing(node: Node) -> bool:
    """Whether it interleaves two values along a last axis of 2, as the parts of a complex one."""
    return node.op is Op.CONCAT and len(node.inputs) == 2 and node.shape[node.arg :] == (2,)


def is_long_concat(node: Node) -> bool:
    """Whether it has too many pieces to be worth recomputing where it is read."""
    return node.op is Op.CONCAT and len(node.inputs) > _FEW_PIECES


def is_widening_cast(node: Node) -> bool:
    return (
        node.op is Op.ELEMENTWISE
        and node.arg == "cast"
        and node.dtype.itemsize > node.inputs[0].dtype.itemsize
    )
