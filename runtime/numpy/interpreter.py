"""Evaluates a kernel's graph with NumPy, one node at a time.

Views are applied by their kind, with NumPy's own functions, and not through their index
expressions, so that this back end is an independent check on those.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lazyml.ir import build
from lazyml.ir.dtypes import Number
from lazyml.ir.node import Addressing, Node, Op
from lazyml.ir.sizes import ceil_div
from lazyml.ir.views import Span, View
from lazyml.runtime.numpy import formats
from lazyml.runtime.numpy.blocks import decode_blocks
from lazyml.runtime.numpy.conversion import Array, cast
from lazyml.runtime.numpy.custom import run_custom
from lazyml.runtime.numpy.functions import IMPLEMENTATIONS
from lazyml.runtime.numpy.routines import run_routine
from lazyml.schedule.kernel import Kernel

_BIT_EXACT = ("where", "nextafter", "negative", "abs", "copysign", "signbit")

#: Takes a kernel's inputs, its scalars and the outputs to fill. The output of an update or a
#: scatter is the very array of its base.
KernelFunction = Callable[[Sequence[Array], Sequence[Number], Sequence[Array]], None]


class Interpreter:
    """Turns kernels into Python functions, and collects the index faults that they meet."""

    def __init__(self) -> None:
        #: The words of the checks that have met an index out of range.
        self.faults: set[int] = set()

    def prepare(self, kernel: Kernel) -> KernelFunction:
        """Return a function that runs the kernel.

        Each node's NumPy function is chosen now, since on small arrays choosing takes longer than
        calling.
        """
        steps = [
            (node, self._function(node), node.inputs, spent)
            for node, spent in kernel.last_reads.items()
        ]

        def run(
            inputs: Sequence[Array], scalars: Sequence[Number], outputs: Sequence[Array]
        ) -> None:
            values: dict[Node, Any] = dict(zip(kernel.inputs, inputs, strict=True))
            value_of = values.__getitem__
            with np.errstate(all="ignore"):
                for node, number in zip(kernel.scalars, scalars, strict=True):
                    values[node] = np.asarray(number).astype(node.dtype.dtype)
                for node, function, sources, spent in steps:
                    values[node] = function(*map(value_of, sources))
                    for source in spent:
                        del values[source]
            results = list(map(value_of, kernel.outputs))
            if len(results) > 1:
                # One result may be a view of an input that another is about to overwrite.
                results = [result if result.base is None else result.copy() for result in results]
            for output, result in zip(outputs, results, strict=True):
                output[...] = result  # NumPy copies nothing where both are the same memory

        return run

    def _function(self, node: Node) -> Callable[..., Any]:
        if node.op is not Op.ELEMENTWISE:
            return lambda *operands: _evaluate(node, operands)
        function, dtype = self._elementwise(node), node.dtype.storage.dtype
        return lambda *operands: np.asarray(function(*operands), dtype)

    def _elementwise(self, node: Node) -> Callable[..., Any]:
        sources = [source.dtype for source in node.inputs]
        if node.dtype.is_format or sources[-1].is_format:
            return lambda *operands: formats.evaluate(node.arg, operands, sources, node.dtype)
        match node.arg:
            case "cast":
                return lambda x: cast(_computable(x), node.dtype.dtype)
            case "bitcast":
                return lambda x: x.view(node.dtype.dtype)
            case "check_index":
                return self._check_index
        function = IMPLEMENTATIONS[node.arg]
        if node.arg in _BIT_EXACT or all(source.itemsize != 2 for source in sources):
            return function
        return lambda *operands: function(*map(_computable, operands))

    def _check_index(self, index: Array, extent: Array, word: Array) -> Array:
        extent = extent.astype(np.int64)
        inside = (index < extent) & (index >= -extent)
        if not inside.all():
            self.faults.add(int(word))
        index = index.astype(np.int64)
        return np.where(inside, np.where(index < 0, index + extent, index), 0)


def _evaluate(node: Node, operands: Sequence[Any]) -> Any:
    dtype = node.dtype.storage.dtype
    match node.op:
        case Op.CONSTANT:
            return np.asarray(build.constant_value(node)).astype(dtype)
        case Op.IOTA:
            return np.arange(node.size, dtype=dtype)
        case Op.VIEW:
            return _view(node.arg, operands[0], operands[1:])
        case Op.BOUNDARY:
            return operands[0][...]
        case Op.DEQUANTIZE:
            values = decode_blocks(node.arg, operands[0], node.size)
            return values.astype(dtype, copy=False).reshape(node.shape)
        case Op.CONCAT:
            return np.concatenate(operands, node.arg)
        case Op.GATHER:
            return np.asarray(operands[0][_addresses(node.arg, node.shape, operands[1:])])
        case Op.REDUCE:
            return _reduce(node.arg.combine, operands[0], node.arg.axes)
        case Op.SCAN:
            source = _widened(operands[0], node.arg.combine)
            ufunc = getattr(np, node.arg.combine)
            return ufunc.accumulate(source, node.arg.axes[0], source.dtype).astype(dtype)
        case Op.ROUTINE:
            return run_routine(node.arg, operands)
        case Op.CUSTOM:
            return run_custom(node.arg, operands)
        case Op.RESULT:
            return operands[0][node.arg]
        case Op.UPDATE:
            _view(node.arg, operands[0], operands[2:])[...] = operands[1]
            return operands[0]
        case Op.SCATTER:
            return _scatter(node.arg, operands[0], operands[1], operands[2:])
        case Op.MATMUL if len(operands) > 2:
            left, right, choices = operands
            result = np.empty(node.shape, dtype)
            for choice in np.unique(choices):
                chosen = choices == choice
                result[chosen] = _computable(left[chosen]) @ _computable(right[choice])
            return result
        case Op.MATMUL:
            return np.matmul(*map(_computable, operands)).astype(dtype, copy=False)
    raise NotImplementedError(f"the NumPy back end cannot run {node.label}")


def _computable(x: Array) -> Array:
    return x.astype(np.float32) if x.itemsize == 2 and x.dtype.kind not in "iu" else x


def _widened(x: Array, combine: str) -> Array:
    # NumPy adds one element at a time, except along memory, which drifts over long float32 runs.
    return x.astype(np.float64) if combine == "add" and x.dtype == np.float32 else _computable(x)


def _reduce(combine: str, x: Array, axes: tuple[int, ...]) -> Array:
    source = _computable(x)
    wide = np.dtype(np.float64) if combine == "add" and x.dtype == np.float32 else source.dtype
    return np.asarray(getattr(np, combine).reduce(source, axes, wide, keepdims=True), x.dtype)


def _lows(spans: Sequence[Span], offsets: Sequence[Array]) -> list[int]:
    remaining = iter(offsets)
    return [int(next(remaining)) * span.granule if span.granule else span.low for span in spans]


def _view(view: View, x: Array, offsets: Sequence[Array]) -> Array:
    match view.kind:
        case "reshape":
            return x.reshape(view.shape)
        case "permute":
            return x.transpose(view.parameters)
        case "broadcast":
            return np.broadcast_to(x, view.shape)
        case "slice":
            pairs = list(zip(_lows(view.parameters, offsets), view.parameters, strict=True))
            runs: list[Any] = [slice(low, low + span.reach + 1) for low, span in pairs]
            steps: list[Any] = [slice(None, None, span.step) for _, span in pairs]
            return np.asarray(x[(*runs, ...)][(*steps, ...)])
        case "embed":
            return _embed(x, view.shape, view.parameters, _lows(view.parameters, offsets))
        case "window":
            return _windows(x, view.parameters, view.shape)
        case "unwindow":
            result = np.zeros(view.shape, x.dtype)
            rank = x.ndim - len(view.parameters)
            for tap in np.ndindex(*x.shape[rank:]):
                slots = (at // w.exclusive for at, w in zip(tap, view.parameters, strict=True))
                target = result[(..., *slots)]
                _windows(target, view.parameters, x.shape)[(..., *tap)] = x[(..., *tap)]
            return result


def _embed(x: Array, shape: tuple[int, ...], spans: Sequence[Span], lows: Sequence[int]) -> Array:
    result = np.zeros(shape, x.dtype)
    targets, sources = [], []
    for low, span, extent in zip(lows, spans, shape, strict=True):
        step = abs(span.step)
        first = max(0, ceil_div(-low, step))
        count = max(0, min(span.length, ceil_div(extent - low, step)) - first)
        targets.append(slice(low + first * step, low + (first + count) * step, step))
        sources.append(slice(first, first + count))
    upright = x[tuple(slice(None, None, 1 if span.step > 0 else -1) for span in spans)]
    result[tuple(targets)] = upright[tuple(sources)]
    return result


def _windows(x: Array, windows: Sequence[Any], shape: tuple[int, ...]) -> Array:
    strides = list(x.strides)
    for window in windows:
        strides[window.axis] *= window.stride
        strides.append(x.strides[window.axis] * window.dilation)
    raw = x.view(f"u{x.itemsize}")  # as_strided cannot carry bfloat16
    return np.lib.stride_tricks.as_strided(raw, shape, strides).view(x.dtype)


def _addresses(
    how: Addressing, shape: tuple[int, ...], indices: Sequence[Array]
) -> tuple[Any, ...]:
    remaining, lines = iter(indices), np.indices(shape, sparse=True)
    return tuple(next(remaining) if axis is None else lines[axis] for axis in how.axes)


def _scatter(how: Addressing, base: Array, values: Array, indices: Sequence[Array]) -> Array:
    addresses = _addresses(how, values.shape, indices)
    if how.combine in ("set", "store"):
        base[addresses] = values  # NumPy assigns in order
    else:
        getattr(np, how.combine).at(base, addresses, values)
    return base
