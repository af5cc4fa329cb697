"""Chooses how attention runs: as one kernel, as pieces that are then merged, or as plain matmuls.

A pass whose workgroups own queries is split along the keys, and the reverse. Pieces fill a device
when there are few queries and a long cache, and keep a thread's loops under the iteration cap of
some drivers.
"""

from __future__ import annotations

from lazyml.ir import build, dtypes
from lazyml.ir.attention import Attention, Operands, Sizes, result_types
from lazyml.ir.build import elementwise
from lazyml.ir.capabilities import Capabilities
from lazyml.ir.node import Node, Op
from lazyml.ir.sizes import ceil_div
from lazyml.schedule.node_kinds import prologue_source
from lazyml.schedule.rewrites.attention_dense import dense_results, floored, normalised

MAX_DEPTH = 256
#: What the smallest tiling of each template needs.
MIN_THREADS = 32
MIN_SHARED_BYTES = 2048
#: Up to this many queries, each gets workgroups of its own.
_MAX_DECODED_QUERIES = 4
#: The elements of a cache that one workgroup reads in the time that a merging kernel costs.
_SHORT_CACHE = 1 << 17
#: The smallest piece: in elements of the cache when decoding, and otherwise in rows.
_LEAST_DECODED = 1 << 15
_LEAST_ROWS = 512
#: The rows that a workgroup of the blocked passes owns, roughly.
_BLOCK = 64


def decodes(how: Attention, sizes: Sizes) -> bool:
    """Whether it is a forward pass with so few queries that the decoding template runs it."""
    return how.computes == "forward" and sizes.queries <= _MAX_DECODED_QUERIES


def decompose_result(result: Node, capabilities: Capabilities) -> Node:
    """Rewrite one result of an attention node into nodes that the device has kernels for."""
    node = result.inputs[0]
    given = Operands.of(node.arg, node.inputs)
    sizes = given.sizes
    if not _has_template(node, sizes, capabilities):
        # Siblings build equal nodes, which the rewrite merges.
        return dense_results(node.arg, node.inputs, narrow=capabilities.parallel)[int(result.arg)]
    pieces = _pieces(node.arg, sizes, capabilities)
    if pieces == 1:
        return result
    how = node.arg._replace(pieces=pieces)
    types = result_types(how, sizes, given.query.dtype)
    whole = Node(node.op, node.inputs, *types[0], how)
    parts = [Node(Op.RESULT, (whole,), *type, number) for number, type in enumerate(types)]
    if how.computes == "forward":
        merged = _merge_softmax(result.arg, *parts)
    else:
        merged = build.reduce(parts[result.arg], "add", [0])
    return build.cast(build.reshape(merged, result.shape), result.dtype)


def _has_template(node: Node, sizes: Sizes, limits: Capabilities) -> bool:
    """Whether a fused attention kernel can run this node on the device."""
    stored = {prologue_source(operand) for operand in node.inputs}
    buffers = sum(source.op not in (Op.SCALAR, Op.CONSTANT) for source in stored)
    return (
        limits.parallel
        and node.arg.computes != "mask"
        and node.inputs[0].dtype is not dtypes.float64
        and min(sizes) > 0
        and max(sizes.depth, sizes.value_depth) <= MAX_DEPTH
        and limits.max_workgroup_size >= max(MIN_THREADS, limits.subgroup_size)
        and limits.max_shared_bytes >= MIN_SHARED_BYTES
        and buffers + {"forward": 3, "query": 1}.get(node.arg.computes, 2) <= limits.max_bindings
    )


def _pieces(how: Attention, sizes: Sizes, limits: Capabilities) -> int:
    """How many pieces to split a pass into."""
    if not limits.is_gpu:
        return 1
    depth, repeats = sizes.depth + sizes.value_depth, 1
    if how.computes == "key_value":
        walked, repeats = how.reach(_BLOCK, sizes.queries), sizes.group
        workgroups = sizes.batch * sizes.key_heads * ceil_div(sizes.keys, _BLOCK)
    else:
        block = 1 if decodes(how, sizes) else _BLOCK
        walked = how.reach(block, sizes.keys)
        if how.causal and "offset" not in how.roles:
            walked = min(walked, sizes.queries)
        workgroups = sizes.batch * sizes.heads * ceil_div(sizes.queries, block)
    if decodes(how, sizes):
        most = 1 if walked * depth <= _SHORT_CACHE else walked * depth // _LEAST_DECODED
        per_unit = 8 if sizes.group > 1 else 4  # the heads of a group will share workgroups
        pieces = min(per_unit * limits.compute_units // workgroups, most)
    else:
        pieces = min(limits.compute_units // workgroups, walked * repeats // _LEAST_ROWS)
    if limits.max_loop_iterations:
        # Loops that the driver declines to unroll count too, so the margin is wide.
        iterations = walked * repeats * (depth // 4 + 8)
        pieces = max(pieces, ceil_div(iterations, limits.max_loop_iterations))
    return max(pieces, 1)


def _merge_softmax(number: int, sums: Node, peaks: Node, totals: Node) -> Node:
    """Result `number` of a forward pass, from the partial results of its pieces."""
    if number == 0:
        # Reductions of one shape share a kernel, which is worth repeating those of a row.
        peaks, totals = (
            build.broadcast(build.reshape(rows, (*sums.shape[:-1], 1)), sums.shape)
            for rows in (build.swap_axes(peaks, 2, 3), build.swap_axes(totals, 2, 3))
        )
    else:
        sums = totals
    peak = floored(build.reduce(peaks, "maximum", [0]))
    weights = elementwise("exp", elementwise("subtract", peaks, peak))
    sums, total = (
        build.reduce(elementwise("multiply", weights, part), "add", [0]) for part in (sums, totals)
    )
    return normalised(sums, peak, total)[number]
