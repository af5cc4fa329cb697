"""Refuses work that a dtype or a device lacks, at the user's line and not at a later read.

A device without doubles holds float64 as bit patterns (`codegen/passes/doubles.py`). It can move,
compare and convert them, and do no arithmetic.
"""

from __future__ import annotations

from lazyml.ir import dtypes
from lazyml.ir.elementwise import COMPLEX_FUNCTIONS
from lazyml.ir.node import Node, Op
from lazyml.runtime.device import Device
from lazyml.schedule.rewrites.formats import wide_dtype

_MOVES = frozenset(
    {Op.VIEW, Op.CONCAT, Op.GATHER, Op.UPDATE, Op.BOUNDARY, Op.HOST, Op.COMPOSITE, Op.RESULT}
    | {Op.SORT}
)
_PRODUCTS = frozenset({Op.MATMUL, Op.CONV, Op.CONV_INPUT_GRAD, Op.CONV_WEIGHT_GRAD})
_ON_BITS = frozenset({"cast", "bitcast", "where", "complex", "real", "imag"})


def check_support(node: Node, device: Device) -> None:
    """Raise if the device cannot compute a node whose dtype `needs_support`."""
    if node.dtype.is_format:
        wide_dtype(node, device.capabilities)
    elif node.dtype.is_complex and not _takes_complex(node):
        combine = f" with {node.arg.combine}" if node.op is Op.SCATTER else ""
        raise complex_refusal(node.label + combine, node.dtype)
    elif node.dtype.real not in device.capabilities.dtypes and not _works_on_bits(node):
        require_doubles(device, node.label)


def complex_refusal(work: str, dtype: dtypes.DType) -> TypeError:
    return TypeError(f"{work} is not defined for {dtype}; take real(), imag() or abs() first")


def _takes_complex(node: Node) -> bool:
    if node.op is Op.ELEMENTWISE:
        return node.arg in COMPLEX_FUNCTIONS
    if node.op in (Op.REDUCE, Op.SCAN):
        return node.arg.combine in ("add", "multiply")
    if node.op is Op.SCATTER:
        return node.arg.combine in ("set", "store", "add")
    return node.op in _MOVES or node.op in _PRODUCTS


def _works_on_bits(node: Node) -> bool:
    if node.op is Op.ELEMENTWISE:
        return node.arg in _ON_BITS and not node.inputs[0].dtype.is_format
    return node.op in _MOVES or (node.op is Op.SCATTER and node.arg.combine in ("set", "store"))


def require_doubles(device: Device, work: str) -> None:
    if dtypes.float64 not in device.capabilities.dtypes:
        raise TypeError(
            f"{work} needs float64 arithmetic, and {device} ({device.info.model}) has none. "
            "Convert with astype(lm.float32), or use another device such as 'cpu'."
        )
