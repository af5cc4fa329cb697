"""Pads the operands of a large matmul to shapes that the templates run faster.

They load 16 bytes at a time, and run at a fraction of their speed if they must load element by
element. A padded copy costs little beside the product, and fuses with whatever computes the
operand. And several vectors get rows of zeros, until they are no longer taken for vectors: matrix
units multiply a whole tile of rows sooner than plain arithmetic does a few.
"""

from __future__ import annotations

from collections.abc import Callable

from lazyml.ir import build
from lazyml.ir.capabilities import Capabilities
from lazyml.ir.node import Node, Op, under_reshapes
from lazyml.ir.sizes import round_up
from lazyml.schedule.node_kinds import is_transposed, quantized_source
from lazyml.schedule.vector_products import MAX_VECTOR_ROWS

_LOAD_BYTES = 16
#: An extent that needs padding is rounded up to this, the depth of one step of a matmul's loop.
_PADDED_TO = 64
#: The copies pay when each element is used about this often, by matrix units or without them.
_MIN_EXTENT = 128
_MIN_PLAIN_EXTENT = 512
#: The vectors that go to matrix units, with a plain and with a quantised matrix. A smaller matrix
#: takes little longer than a launch, and gains more from what a matrix-vector kernel can fuse.
_MIN_VECTORS = 5
_MIN_DECODING_VECTORS = 2
_MIN_MATRIX = 1 << 22


def align_product(node: Node, capabilities: Capabilities, then: Callable[[Node], Node]) -> Node:
    """Rewrite a matmul to have aligned operands. `then` is applied to the new matmul."""
    left, right, *choices = node.inputs
    rows, columns = node.shape[-2:]
    extents = (rows, left.shape[-1], columns)
    if _wants_tiles(node, capabilities):
        axis = len(node.shape) - 2
        taller = build.pad(left, axis, 0, MAX_VECTOR_ROWS + 1 - rows)
        return build.narrow(then(build.matmul(taller, right, node.dtype)), axis, 0, rows)
    least = _MIN_EXTENT if capabilities.matrix_unit(left.dtype) else _MIN_PLAIN_EXTENT
    if min(extents) < least or choices:  # a copy would read the matrices that are not chosen
        return then(node)
    sides = left, right = _as_read(left), _as_read(right)
    if any(under_reshapes(_stored(side)).op in (Op.VIEW, Op.DEQUANTIZE) for side in sides):
        # Patches, broadcasts and quantised weights must not be expanded.
        return then(node.with_inputs(sides))
    lines = {_stored(side).shape[-1] for side in sides} | {columns}
    run = _LOAD_BYTES // left.dtype.itemsize
    more_rows, more_depth, more_columns = (
        round_up(extent, _PADDED_TO) - extent if extent in lines and extent % run else 0
        for extent in extents
    )
    left, right = _padded(left, more_rows, more_depth), _padded(right, more_depth, more_columns)
    product, rank = then(build.matmul(left, right, node.dtype)), len(node.shape)
    return build.narrow(build.narrow(product, rank - 2, 0, rows), rank - 1, 0, columns)


def _wants_tiles(node: Node, capabilities: Capabilities) -> bool:
    """Whether a product of a few rows is better off on the matrix units."""
    left, right, *choices = node.inputs
    (rows, depth), columns = left.shape[-2:], right.shape[-1]
    least = _MIN_DECODING_VECTORS if quantized_source(right) else _MIN_VECTORS
    return (
        least <= rows <= MAX_VECTOR_ROWS < columns
        and depth * columns >= _MIN_MATRIX
        and capabilities.matrix_unit(left.dtype) is not None
        and not choices
    )


def _stored(matrix: Node) -> Node:
    """`matrix` as it lies in memory: if it is a transpose, the source of that."""
    return matrix.inputs[0] if is_transposed(matrix) else matrix


def _as_read(matrix: Node) -> Node:
    """Force an operand that is computed, permuted and reshaped to be stored after the permute.

    It has to be stored anyway, and stored before the permute it could not be read as a strided
    matrix.
    """
    rank, stored = len(matrix.shape), _stored(matrix)
    moved = under_reshapes(stored)
    if moved is stored or not build.is_view(moved, "permute"):
        return matrix
    if moved.inputs[0].op not in (Op.ELEMENTWISE, Op.CONCAT) or quantized_source(moved):
        return matrix
    result = build.reshape(build.boundary(moved), stored.shape)
    return result if stored is matrix else build.swap_axes(result, rank - 2, rank - 1)


def _padded(matrix: Node, more_rows: int, more_columns: int) -> Node:
    if not more_rows and not more_columns:
        return matrix
    rank, stored = len(matrix.shape), _stored(matrix)
    if stored is not matrix:
        return build.swap_axes(_padded(stored, more_columns, more_rows), rank - 2, rank - 1)
    return build.boundary(
        build.pad(build.pad(matrix, rank - 2, 0, more_rows), rank - 1, 0, more_columns)
    )
