"""Depthwise convolution, with one input channel per group, and its gradients.

It has nothing for matrix units to do, so each is a sum over a view of windows. The spatial axes
stay apart, by which `codegen/templates/windows.py` finds the results that share their loads.
"""

from __future__ import annotations

import math

from lazyml.ir import build, dtypes, views
from lazyml.ir.capabilities import Capabilities
from lazyml.ir.node import Convolution, Node
from lazyml.ir.sizes import largest_divisor
from lazyml.ir.views import Shape

#: The channels that a compute unit should have under way in a weight's gradient.
_BUSY_CHANNELS = 1536
#: The fewest pixels that are worth a partial sum, and the most that one thread adds.
_LEAST_RUN, _MOST_RUN = 16, 512


def _widened(node: Node) -> Node:
    return build.cast(node, dtypes.accumulator(node.dtype))


def _channels_last(windows: Node) -> Node:
    """(N, *positions, C, *window) as (N, *positions, *window, C, 1)."""
    rank = len(windows.shape) // 2
    moved = build.permute(windows, (*range(rank), *range(rank + 1, 2 * rank), rank))
    return build.reshape(moved, (*moved.shape, 1))


def _taps(weight: Node) -> Node:
    """A weight, stored as (*window, outputs)."""
    outputs, _, *window = weight.shape
    taps = build.swap_axes(build.reshape(weight, (outputs, math.prod(window))), 0, 1)
    return build.reshape(build.boundary(taps), (*window, outputs))


def forward(windows: Node, weight: Node) -> Node:
    """The convolution, given the image's `windows` as (N, *positions, C, *window)."""
    outputs, _, *window = weight.shape
    rank = len(window) + 1
    channels = windows.shape[rank]
    taps = build.reshape(_taps(weight), (*window, channels, outputs // channels))
    products = build.elementwise("multiply", _widened(_channels_last(windows)), _widened(taps))
    total = build.cast(build.reduce(products, "add", range(rank, 2 * rank - 1)), weight.dtype)
    return build.reshape(total, (*windows.shape[:rank], outputs))


def strided_input_gradient(gradient: Node, weight: Node, conv: Convolution, image: Shape) -> Node:
    """Each pixel adds its shares in the few windows that cover it. A group has one output."""
    rank, window = len(image) - 1, weight.shape[2:]
    taps = build.permute(_taps(weight), (rank - 1, *range(rank - 1)))
    spread = build.reshape(build.boundary(gradient), gradient.shape + (1,) * len(window))
    shares = build.elementwise("multiply", _widened(spread), _widened(taps))
    padded = (n + sum(margins) for n, margins in zip(image[1:-1], conv.padding, strict=True))
    covers = build.view(
        shares, views.unwindow((image[0], *padded, image[-1]), conv.windows(window))
    )
    for axis, (before, after) in enumerate(conv.padding):
        covers = build.pad(covers, axis + 1, -before, -after)
    total = build.reduce(_channels_last(covers), "add", range(rank, 2 * rank - 1))
    return build.reshape(build.cast(total, weight.dtype), image)


def weight_gradient(windows: Node, gradient: Node, capabilities: Capabilities) -> Node:
    """A sum over all pixels. A GPU first sums runs of them: a few lines, or a piece of one."""
    *lines, length, outputs = gradient.shape
    channels, *window = windows.shape[len(lines) + 1 :]
    spread = (*gradient.shape[:-1], *(1,) * len(window), channels, outputs // channels)
    factors = _channels_last(windows), build.reshape(gradient, spread)
    products, count = build.elementwise("multiply", *map(_widened, factors)), math.prod(lines)
    if capabilities.is_gpu:
        run = gradient.size // (_BUSY_CHANNELS * capabilities.compute_units)
        run = min(max(run, _LEAST_RUN), _MOST_RUN)
        down, across = largest_divisor(count, run // length), largest_divisor(length, run)
        across = across if 4 * across >= run else length
        runs = (count // down, down, length // across, across, *window, outputs)
        products = build.reduce(build.reshape(products, runs), "add", (1, 3))
    taps = math.prod(window)
    terms = build.reshape(products, (products.size // (taps * outputs), taps, outputs))
    total = build.reshape(build.reduce(terms, "add", [0]), (taps, outputs))
    total = build.swap_axes(build.cast(total, gradient.dtype), 0, 1)
    return build.reshape(total, (outputs, 1, *window))
