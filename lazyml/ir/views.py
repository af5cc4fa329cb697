"""Views: maps from the coordinates of a result to those of its source.

A view may have *conditions*, which are index expressions. Where one is negative, the result is zero
and the source is not read; that is how padding works. Constructors are cached, so equal views are
nearly always one object and compare by identity.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar, cast

from lazyml.ir.index import ZERO, Index, ravel, unravel, variable
from lazyml.ir.sizes import ceil_div

Shape = tuple[int, ...]
ViewKind = Literal["reshape", "permute", "broadcast", "slice", "embed", "window", "unwindow"]

F = TypeVar("F", bound=Callable[..., Any])


class Span(NamedTuple):
    """A slice of one axis: `length` positions, `step` apart, the lowest of which is `low`.

    With a `granule`, the lowest position is instead `granule` times a run-time offset. A negative
    `step` visits the same positions in reverse.
    """

    low: int
    step: int
    length: int
    granule: int = 0

    @property
    def reach(self) -> int:
        """The distance from the lowest position to the highest."""
        return abs(self.step) * max(self.length - 1, 0)


class Window(NamedTuple):
    """A window that slides along one axis."""

    axis: int
    size: int
    stride: int = 1
    dilation: int = 1

    @property
    def exclusive(self) -> int:
        """How many consecutive taps can be grouped so that at most one reads any element.

        That holds over all the positions of the window.
        """
        return self.stride if self.dilation == 1 else 1


@dataclass(frozen=True, eq=False, slots=True)
class View:
    """A map from result coordinates to source coordinates.

    `index` has an expression for each axis of the source, in the result's coordinates `i0`, `i1`,
    ... and the run-time offsets `o0`, `o1`, ...
    """

    kind: ViewKind
    source_shape: Shape
    shape: Shape
    #: What the constructor was given besides shapes: an axis order, spans or windows.
    parameters: Any
    index: tuple[Index, ...]
    conditions: tuple[Index, ...] = ()
    #: The name of its constructor and the arguments, by which another process makes it again.
    recipe: tuple[Any, ...] = field(init=False)

    def apply(
        self, coordinates: Sequence[Index], offsets: Sequence[Index] = ()
    ) -> tuple[tuple[Index, ...], tuple[Index, ...]]:
        """The source coordinates for `coordinates`, and the conditions that may fail there."""
        values = {f"i{axis}": index for axis, index in enumerate(coordinates)}
        values.update((f"o{number}", index) for number, index in enumerate(offsets))
        conditions = (condition.substitute(values) for condition in self.conditions)
        return (
            tuple(index.substitute(values) for index in self.index),
            tuple(condition for condition in conditions if condition.low < 0),
        )

    @property
    def offset_counts(self) -> list[int]:
        """How many values each run-time offset can take."""
        if self.kind not in ("slice", "embed"):
            return []
        whole = self.source_shape if self.kind == "slice" else self.shape
        pairs = zip(self.parameters, whole, strict=True)
        return [_offset_count(span, extent) for span, extent in pairs if span.granule]

    def __repr__(self) -> str:
        return f"{self.kind}[{', '.join(map(str, self.index))}]"


CONSTRUCTORS: dict[str, Callable[..., View]] = {}


def _cached(make: F) -> F:
    @functools.lru_cache(maxsize=1 << 14)
    @functools.wraps(make)
    def construct(*arguments: Any) -> View:
        view: View = make(*arguments)
        object.__setattr__(view, "recipe", (make.__name__, *arguments))
        return view

    CONSTRUCTORS[make.__name__] = construct
    return cast(F, construct)


def _coordinates(shape: Shape) -> list[Index]:
    return [variable(f"i{axis}", extent) for axis, extent in enumerate(shape)]


def _offset_count(span: Span, extent: int) -> int:
    return ceil_div(extent - span.reach, span.granule)


def _lows(spans: Sequence[Span], whole: Shape) -> list[Index]:
    lows, number = [], 0
    for span, extent in zip(spans, whole, strict=True):
        if span.granule:
            lows.append(variable(f"o{number}", _offset_count(span, extent)) * span.granule)
            number += 1
        else:
            lows.append(ZERO + span.low)
    return lows


def _on_grid(distance: Index, step: int, count: int) -> tuple[Index, list[Index]]:
    """The number of the point at `distance`, among `count` points that are `step` apart.

    Also returns the conditions for there being a point at that distance.
    """
    return distance // step, [distance, step * (count - 1) - distance, (distance % step) * -1]


@_cached
def reshape(source: Shape, shape: Shape) -> View:
    # Axes are regrouped in the smallest runs of equal size, so that untouched axes stay plain.
    coordinates, index = _coordinates(shape), [ZERO] * len(source)
    start = source_start = 0
    for end in range(1, len(shape) + 1 if math.prod(shape) else 0):
        size = math.prod(shape[start:end])
        for source_end in range(source_start + 1, len(source) + 1):
            if size > 1 and math.prod(source[source_start:source_end]) == size:
                position = ravel(coordinates[start:end], shape[start:end])
                index[source_start:source_end] = unravel(position, source[source_start:source_end])
                start, source_start = end, source_end
                break
    return View("reshape", source, shape, None, tuple(index))


@_cached
def permute(source: Shape, order: tuple[int, ...]) -> View:
    shape = tuple(source[axis] for axis in order)
    coordinates = _coordinates(shape)
    index = tuple(coordinates[position] for position in inverse_order(order))
    return View("permute", source, shape, order, index)


def inverse_order(order: Sequence[int]) -> tuple[int, ...]:
    """The permutation that undoes `order`."""
    return tuple(sorted(range(len(order)), key=order.__getitem__))


@_cached
def broadcast(source: Shape, shape: Shape) -> View:
    trailing = _coordinates(shape)[len(shape) - len(source) :]
    index = tuple(ZERO if n == 1 else i for n, i in zip(source, trailing, strict=True))
    return View("broadcast", source, shape, None, index)


def broadcast_axes(view: View) -> tuple[int, ...]:
    """The axes of a broadcast's result along which it repeats its source."""
    source = (1,) * (len(view.shape) - len(view.source_shape)) + view.source_shape
    return tuple(axis for axis, extent in enumerate(view.shape) if source[axis] != extent)


@_cached
def slice_of(source: Shape, spans: tuple[Span, ...]) -> View:
    shape = tuple(span.length for span in spans)
    index = tuple(
        low + coordinate * span.step + (span.reach if span.step < 0 else 0)
        for low, coordinate, span in zip(
            _lows(spans, source), _coordinates(shape), spans, strict=True
        )
    )
    return View("slice", source, shape, spans, index)


@_cached
def embed(shape: Shape, spans: tuple[Span, ...]) -> View:
    """The inverse of a slice: zeros of `shape`, with the source placed at `spans`.

    Positions that fall outside `shape` are dropped, so a negative `low` crops.
    """
    index, conditions = [], []
    for low, coordinate, span in zip(_lows(spans, shape), _coordinates(shape), spans, strict=True):
        point, inside = _on_grid(coordinate - low, abs(span.step), span.length)
        index.append(point if span.step > 0 else span.length - 1 - point)
        conditions += [condition for condition in inside if condition.low < 0]
    source = tuple(span.length for span in spans)
    return View("embed", source, shape, spans, tuple(index), tuple(conditions))


@_cached
def window(source: Shape, windows: tuple[Window, ...]) -> View:
    """Sliding windows over some axes.

    Each of those axes then counts the window's positions, and a new trailing axis counts its taps.
    """
    counts = list(source)
    for axis, size, stride, dilation in windows:
        counts[axis] = ceil_div(source[axis] - dilation * (size - 1), stride)
    shape = (*counts, *(w.size for w in windows))
    coordinates = _coordinates(shape)
    index = coordinates[: len(source)]
    for w, within in zip(windows, coordinates[len(source) :], strict=True):
        index[w.axis] = index[w.axis] * w.stride + within * w.dilation
    return View("window", source, shape, windows, tuple(index))


@_cached
def unwindow(whole: Shape, windows: tuple[Window, ...]) -> View:
    """For each element of `whole`, gather its entries in all the windows that cover it.

    Each window adds a trailing axis, which counts groups of `Window.exclusive` taps. At most one
    tap of a group reads the element. Summed over the new axes, this is the transpose of `window`.
    """
    source = window(whole, windows).shape
    shape = (*whole, *(ceil_div(w.size, w.exclusive) for w in windows))
    index, conditions = _coordinates(shape), []
    for last, w in enumerate(windows, len(whole)):
        at, run = index[w.axis], index[last]
        if w.exclusive > 1:
            number, index[last] = at // w.stride - run, at % w.stride + run * w.stride
            inside = [number, source[w.axis] - 1 - number, w.size - 1 - index[last]]
        else:
            number, inside = _on_grid(at - run * w.dilation, w.stride, source[w.axis])
        index[w.axis] = number
        conditions += [condition for condition in inside if condition.low < 0]
    return View("unwindow", source, shape, windows, tuple(index), tuple(conditions))
