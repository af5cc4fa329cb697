"""Convolution and its gradients as implicit matrix products.

The matrix of image patches (im2col) is a view, which the matmul template loads through without
storing it. Images are channels-last, so the channels of one tap are neighbours in memory and load
as vectors. Convolutions with one input channel per group are in `depthwise.py`.

No weight is padded with zeros that would be multiplied by real values: an infinity would then
spread as NaN.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from lazyml.ir import build, dtypes, views
from lazyml.ir.capabilities import Capabilities
from lazyml.ir.node import Convolution, Node
from lazyml.ir.sizes import ceil_div, round_up
from lazyml.ir.views import Shape, Span, Window
from lazyml.schedule.rewrites import depthwise

#: Few channels are padded with zeros up to a count that loads as one vector.
_VECTOR_CHANNELS = 4
#: The elements of a product's tile, and the pixels that a step of its loop takes.
_TILE, _STEP = 128 * 128, 64
#: Storing a tile of partial sums and reading it back takes as long as summing this many pixels.
_PARTIAL_PIXELS = 320


def forward(node: Node) -> Node:
    image, weight = node.inputs
    return _convolve(image, weight, node.arg)


def _convolve(image: Node, weight: Node, conv: Convolution) -> Node:
    outputs, inputs, *window = weight.shape
    groups, rank = conv.groups, len(weight.shape)
    if inputs == 1 and groups > 1:
        return depthwise.forward(_windows(image, tuple(window), conv), weight)
    patches, positions = _patches(image, tuple(window), conv)
    depth = patches.shape[-1]
    weight = build.pad(weight, 1, 0, depth // math.prod(window) - inputs)
    taps = build.boundary(build.permute(weight, (0, *range(2, rank), 1)))
    taps = build.swap_axes(build.reshape(taps, (groups, outputs // groups, depth)), 1, 2)
    result = build.swap_axes(build.matmul(build.swap_axes(patches, 0, 1), taps), 0, 1)
    return build.reshape(result, (*positions, outputs))


def _windows(image: Node, window: Shape, conv: Convolution) -> Node:
    """A view of shape (N, *positions, channels, *window)."""
    rank, channels = len(image.shape) - 1, image.shape[-1]
    is_padded = conv.groups == 1 and channels > 2
    missing = round_up(channels, _VECTOR_CHANNELS) - channels if is_padded else 0
    if build.is_view(image, "permute") and not missing:
        image = build.boundary(image)
    for axis, (before, after) in enumerate(conv.padding):
        image = build.pad(image, axis + 1, before, after)
    if missing:  # a copy that is made anyway takes the margins too, and its loads need no checks
        image = build.boundary(build.pad(image, rank, 0, missing))
    return build.view(image, views.window(image.shape, conv.windows(window)))


def _patches(image: Node, window: Shape, conv: Convolution) -> tuple[Node, Shape]:
    """A view of shape (pixels, groups, taps * channels), and the shape that the pixels form."""
    patches, rank = _windows(image, window, conv), len(window) + 1
    positions, channels = patches.shape[:rank], patches.shape[rank] // conv.groups
    patches = build.reshape(patches, (*positions, conv.groups, channels, *window))
    patches = build.permute(patches, (*range(rank + 1), *range(rank + 2, 2 * rank + 1), rank + 1))
    shape = (math.prod(positions), conv.groups, math.prod(window) * channels)
    return build.reshape(patches, shape), positions


class _Phases(NamedTuple):
    """A run of consecutive phases whose pixels are covered by the same windows.

    A pixel's *phase* along an axis is its coordinate modulo the stride.
    """

    first: int
    length: int
    #: The windows that cover pixel `stride * n + first` are those from `n + offset` on.
    offset: int
    windows: int


def _phases(size: int, stride: int, before: int) -> list[_Phases]:
    def covering(phase: int) -> tuple[int, int]:
        low, high = ceil_div(phase + before - (size - 1), stride), (phase + before) // stride
        return (low, high - low + 1) if high >= low else (0, 0)

    runs = ((key, list(run)) for key, run in itertools.groupby(range(stride), covering))
    return [_Phases(run[0], len(run), *key) for key, run in runs]


def input_gradient(node: Node) -> Node:
    """The image's gradient: the result's gradient, convolved with the flipped weight.

    With a stride, only some of the taps touch a given pixel. Pixels that are touched by the same
    number of taps get a convolution of their own, and the results are interleaved.
    """
    gradient, weight = node.inputs
    conv: Convolution = node.arg
    spatial, (batch, *_, channels) = node.shape[1:-1], node.shape
    if build.is_view(gradient, "permute"):
        gradient = build.boundary(gradient)
    if weight.shape[0] == channels == conv.groups > 1 and max(conv.stride) > 1:
        return depthwise.strided_input_gradient(gradient, weight, conv, node.shape)
    # A dilated window's taps do not fall into runs, so there the gradient is spread among zeros.
    gaps = [step if gap > 1 else 1 for step, gap in zip(conv.stride, conv.dilation, strict=True)]
    if max(gaps) > 1:
        spans = tuple(map(Span, itertools.repeat(0), (1, *gaps, 1), gradient.shape))
        gradient = build.view(gradient, views.embed(tuple(s.reach + 1 for s in spans), spans))
    strides = tuple(step // gap for step, gap in zip(conv.stride, gaps, strict=True))
    conv = conv._replace(stride=strides)
    counts = tuple(ceil_div(extent, step) for extent, step in zip(spatial, strides, strict=True))

    def joined(chosen: tuple[_Phases, ...]) -> Node:
        if (axis := len(chosen)) == len(spatial):
            return _phase_gradient(gradient, weight, conv, counts, chosen)
        reach = conv.dilation[axis] * (weight.shape[axis + 2] - 1) + 1
        runs = _phases(reach, strides[axis], conv.padding[axis][0])
        pieces = [joined((*chosen, run)) for run in runs]
        return build.concat(pieces, 2 * axis + 2) if len(pieces) > 1 else pieces[0]

    whole = (count * step for count, step in zip(counts, strides, strict=True))
    result = build.reshape(joined(()), (batch, *whole, channels))
    for axis, extent in enumerate(spatial):
        result = build.narrow(result, axis + 1, 0, extent)
    return result


def _phase_gradient(
    gradient: Node, weight: Node, conv: Convolution, counts: Shape, chosen: Sequence[_Phases]
) -> Node:
    """The gradient of the pixels in `chosen`, as (N, count, phases, count, phases, ..., C)."""
    (outputs, inputs, *_), groups, rank = weight.shape, conv.groups, len(counts)
    batch, phases = gradient.shape[0], [run.length for run in chosen]
    shape = (batch, *itertools.chain(*zip(counts, phases, strict=True)), groups * inputs)
    if not all(run.windows for run in chosen):
        return build.full(shape, 0, gradient.dtype)

    padding, windows = [], []
    for axis, (run, step) in enumerate(zip(chosen, conv.stride, strict=True)):
        if step > 1:
            lowest = run.first + conv.padding[axis][0] - step * (run.offset + run.windows - 1)
            weight = build.narrow(weight, axis + 2, lowest, step * (run.windows - 1) + run.length)
        windows.append(Window(axis + 2, run.length, step))
        needed = counts[axis] + run.windows - 1
        padding.append((-run.offset, needed + run.offset - gradient.shape[axis + 1]))
    weight = build.view(weight, views.window(weight.shape, tuple(windows)))
    window = weight.shape[2 : rank + 2]
    for axis, size in enumerate(window):
        weight = build.narrow(weight, axis + 2, 0, size, step=-1)
    weight = build.reshape(weight, (groups, outputs // groups, inputs, *window, math.prod(phases)))
    weight = build.permute(weight, (0, rank + 3, 2, 1, *range(3, rank + 3)))
    weight = build.reshape(weight, (math.prod(weight.shape[:3]), outputs // groups, *window))

    plain = Convolution((1,) * rank, tuple(padding), conv.dilation, groups)
    result = _convolve(gradient, weight, plain)
    result = build.reshape(result, (batch, *counts, groups, *phases, inputs))
    pairs = itertools.chain(*((axis + 1, rank + axis + 2) for axis in range(rank)))
    return build.reshape(build.permute(result, (0, *pairs, rank + 1, 2 * rank + 2)), shape)


def weight_gradient(node: Node, capabilities: Capabilities) -> Node:
    """The weight's gradient: a product over all pixels, split into runs that are then added."""
    image, gradient = node.inputs
    outputs, inputs, *window = node.shape
    groups = node.arg.groups
    if build.is_view(gradient, "permute"):
        gradient = build.boundary(gradient)
    if inputs == 1 and groups > 1:
        windows = _windows(image, tuple(window), node.arg)
        return depthwise.weight_gradient(windows, gradient, capabilities)
    patches, _ = _patches(image, tuple(window), node.arg)
    pixels, _, depth = patches.shape
    gradient = build.reshape(gradient, (pixels, groups, outputs // groups))
    rows = min(outputs // groups, 128)
    tiles = groups * ceil_div(outputs // groups, rows) * ceil_div(depth * max(rows, 64), _TILE)
    length = _run_length(pixels, tiles, capabilities)
    left, right = (_in_runs(side, length) for side in (gradient, patches))
    wide = node.dtype if length == pixels else dtypes.accumulator(node.dtype)
    partial = build.matmul(build.swap_axes(left, 2, 3), right, wide)
    result = build.cast(build.reduce(partial, "add", [0]), node.dtype)
    result = build.reshape(result, (outputs, *window, depth // math.prod(window)))
    result = build.permute(result, (0, len(window) + 1, *range(1, len(window) + 1)))
    return build.narrow(result, 1, 0, inputs)


def _run_length(pixels: int, tiles: int, capabilities: Capabilities) -> int:
    """How many pixels one workgroup sums. A weight has too few tiles to fill a GPU by itself."""
    units = capabilities.compute_units

    def time(length: int) -> float:
        # A workgroup that has a compute unit to itself leaves it idle while it waits for memory.
        turns = max(ceil_div(tiles * ceil_div(pixels, length), units), 1.5)
        return turns * (length + _PARTIAL_PIXELS * (length < pixels))

    if not capabilities.parallel:
        return pixels
    runs = range(2, min(4 * units // tiles + 2, pixels // _PARTIAL_PIXELS))
    return min((pixels, *(round_up(ceil_div(pixels, n), _STEP) for n in runs)), key=time)


def _in_runs(matrix: Node, length: int) -> Node:
    """Reshape (pixels, groups, columns) to (runs, groups, length, columns), padding with zeros."""
    padded = build.pad(matrix, 0, 0, round_up(matrix.shape[0], length) - matrix.shape[0])
    runs = build.reshape(padded, (padded.shape[0] // length, length, *matrix.shape[1:]))
    return build.swap_axes(runs, 1, 2)
