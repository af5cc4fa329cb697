"""Gradients of the nodes that move elements: views, writes, joins, gathers and scatters."""

from __future__ import annotations

import math
from collections.abc import Sequence

from lazyml.autograd.rules.table import rule, summed
from lazyml.ir import dtypes, views
from lazyml.ir.node import Op
from lazyml.ir.views import Shape, Span, View
from lazyml.ops.conversion import cast, expand
from lazyml.ops.creation import iota, zeros, zeros_like
from lazyml.ops.elementwise import where
from lazyml.ops.indexing import Selection, gather, scatter
from lazyml.tensor.aliasing import reshaped, view_of
from lazyml.tensor.building import apply, constant, scalar
from lazyml.tensor.gradient_rule import Forward, Gradients
from lazyml.tensor.regions import is_shared
from lazyml.tensor.tensor import Tensor

_FEW_PIECES = 8


@rule(Op.VIEW)
def _view(gradient: Tensor, forward: Forward) -> Gradients:
    """The gradient of a view. It needs no value, so many backward passes can use one view."""
    view: View = forward.arg
    source = view.source_shape
    match view.kind:
        case "reshape":
            result = reshaped(gradient, source)
        case "permute":
            result = _unpermuted(gradient, view)
        case "broadcast":
            result = summed(gradient, views.broadcast_axes(view), source)
        case "slice":
            result = view_of(gradient, views.embed(source, view.parameters), *forward.inputs(1))
        case "embed":
            result = _extracted(gradient, view.parameters, forward.inputs(1))
        case "window":
            spread = view_of(gradient, views.unwindow(source, view.parameters))
            result = summed(spread, range(len(source), spread.ndim), source)
        case "unwindow":
            result = _diagonal_windows(gradient, view)
    return (result,)


def _unpermuted(gradient: Tensor, view: View) -> Tensor:
    node = gradient.node
    if node.op is Op.VIEW and node.arg is view and gradient._history is None:
        return Tensor(node.inputs[0], gradient._device)
    return view_of(gradient, views.permute(view.shape, views.inverse_order(view.parameters)))


def _extracted(x: Tensor, spans: Sequence[Span], offsets: Sequence[Tensor]) -> Tensor:
    """The slice at `spans`, which is zero where they run past the ends of `x`."""
    before = [max(-span.low, 0) for span in spans]
    room = tuple(
        margin + max(extent, span.low + span.reach + 1 if span.length else 0)
        for margin, extent, span in zip(before, x.shape, spans, strict=True)
    )
    if room != x.shape:
        inside = tuple(Span(low, 1, extent) for low, extent in zip(before, x.shape, strict=True))
        x = view_of(x, views.embed(room, inside))
    moved = tuple(span._replace(low=max(span.low, 0)) for span in spans)
    return view_of(x, views.slice_of(room, moved), *offsets)


def _diagonal_windows(gradient: Tensor, view: View) -> Tensor:
    """Each place in a window takes its gradient from its own run on the last axes."""
    windows = view_of(gradient, views.window(gradient.shape, view.parameters))
    shape, runs = windows.shape, range(gradient.ndim - len(view.parameters), gradient.ndim)
    for axis, window in zip(runs, view.parameters, strict=True):
        place = iota(shape, axis + len(runs), gradient.device)
        same = place // window.exclusive == iota(shape, axis, gradient.device)
        windows = where(same, windows, 0)
    return summed(windows, runs, view.source_shape)


@rule(Op.UPDATE)
def _update(gradient: Tensor, forward: Forward) -> Gradients:
    view, offsets = forward.arg, forward.inputs(2)
    base = None
    if forward.needs[0]:
        operands = (gradient, zeros(view.shape, gradient.dtype, device=forward.device), *offsets)
        base = apply(Op.UPDATE, operands, gradient.shape, gradient.dtype, view)
    return base, view_of(gradient, view, *offsets) if forward.needs[1] else None


@rule(Op.CONCAT)
def _concat(gradient: Tensor, forward: Forward) -> Gradients:
    spans = [Span(0, 1, extent) for extent in gradient.shape]
    lengths = [piece.shape[forward.arg] for piece in forward.record.inputs]
    # The steps of a loop are often stacked. With run-time starts, their gradients share kernels.
    granule = math.gcd(*lengths) if len(lengths) > _FEW_PIECES else 0
    results, start = [], 0
    for length, needed in zip(lengths, forward.needs, strict=True):
        spans[forward.arg] = Span(0 if granule else start, 1, length, granule)
        offsets = [scalar(start // granule, dtypes.int32, forward.device)] if granule else []
        start += length
        how = views.slice_of(gradient.shape, tuple(spans))
        results.append(view_of(gradient, how, *offsets) if needed else None)
    return results


def _may_repeat(axes: Sequence[int | None], shape: Shape) -> bool:
    """Whether two selected elements can be one element of the addressed tensor."""
    return any(extent != 1 for at, extent in enumerate(shape) if at not in axes)


@rule(Op.GATHER)
def _gather(gradient: Tensor, forward: Forward) -> Gradients:
    shape, axes = forward.record.inputs[0].shape, forward.arg.axes
    selection = Selection(axes, forward.inputs(1), gradient.shape)
    passed = [(at, axis) for at, axis in enumerate(axes) if axis is not None]
    in_order = sorted(passed, key=lambda pair: pair[1]) == passed
    whole = all(shape[at] == gradient.shape[axis] for at, axis in passed)
    # Samples of vmap that read one table may repeat too.
    repeats = _may_repeat(axes, gradient.shape) or is_shared(
        forward.record.inputs[0], among=forward.record.output
    )
    if repeats or not in_order or not whole:
        base = zeros(shape, gradient.dtype, device=forward.device)
        return (scatter(base, selection, gradient, "add"),)
    # One element of each row, as in a loss: a comparison, which fuses with what follows.
    rows = tuple(1 if axis is None else extent for axis, extent in zip(axes, shape, strict=True))
    result, zero = reshaped(gradient, rows), constant(0, gradient.dtype, forward.device)
    indexed = [at for at, axis in enumerate(axes) if axis is None]
    for at, index in zip(indexed, selection.indices, strict=True):
        result = where(iota(shape, at, forward.device) == reshaped(index, rows), result, zero)
    return (expand(result, shape),)


@rule(Op.SCATTER)
def _scatter(gradient: Tensor, forward: Forward) -> Gradients:
    base, values, *indices = forward.inputs()
    selection = Selection(forward.arg.axes, indices, values.shape)
    if forward.arg.combine == "add":
        return gradient, gather(gradient, selection) if forward.needs[1] else None
    if forward.arg.combine in ("set", "store"):
        cleared = scatter(gradient, selection, zeros_like(values), "store")
        return cleared, _of_last_writes(gradient, selection) if forward.needs[1] else None
    if forward.arg.combine == "multiply":
        return _of_factors(gradient, base, values, selection)
    # All that equal the extreme share its gradient evenly.
    result, wide = forward.output, dtypes.accumulator(gradient.dtype)
    kept, chosen = base == result, values == gather(result, selection)
    count = scatter(cast(kept, wide), selection, cast(chosen, wide), "add")
    share = cast(cast(gradient, wide) / count, gradient.dtype)
    return where(kept, share, 0), where(chosen, gather(share, selection), 0)


def _of_factors(gradient: Tensor, base: Tensor, values: Tensor, selection: Selection) -> Gradients:
    """A factor gets the product of the others at its place. Zeros are counted, not divided by."""
    is_zero = values == 0
    factors, counted = where(is_zero, 1, values), cast(is_zero, dtypes.int32)
    zero_count = scatter(zeros_like(base, dtypes.int32), selection, counted, "add")
    product = gather(scatter(base, selection, factors, "multiply"), selection)
    others = where(gather(zero_count, selection) > counted, 0, product / factors)
    of_base = scatter(gradient, selection, values, "multiply")
    return of_base, gather(gradient, selection) * others


def _of_last_writes(gradient: Tensor, selection: Selection) -> Tensor:
    """Keep the gradient of the last write to each place. Earlier ones were overwritten."""
    result = gather(gradient, selection)
    if not _may_repeat(selection.axes, selection.shape):
        return result
    turn = reshaped(iota((math.prod(selection.shape),), 0, gradient.device), selection.shape)
    last = scatter(zeros_like(gradient, dtypes.int32), selection, turn, "maximum")
    return where(gather(last, selection) == turn, result, 0)
