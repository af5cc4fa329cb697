"""Shape arithmetic, on the host.

Exporters compute each reshape's target with a chain of tiny nodes. Where all of a node's inputs are
small constants or shapes, it is worked out here, so that it costs no kernel and no read.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lazyml.onnx.graph import Graph, Node, Value, dtype_of
from lazyml.onnx.operators import movement
from lazyml.tensor.realize import Array

#: The most elements of a value that is kept on the host.
SMALL = 1024


def _small(shape: Sequence[int]) -> bool:
    return math.prod(map(int, shape)) <= SMALL


def _broadcasting(function: Callable[..., Any]) -> Callable[..., Any]:
    def fold(*xs: Array) -> Any:
        return function(*xs) if _small(np.broadcast(*xs).shape) else None

    return fold


def _divide(a: Array, b: Array) -> Any:
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


def _expand(x: Array, shape: Array) -> Array | None:
    target = np.broadcast_shapes(x.shape, tuple(shape))
    return np.broadcast_to(x, target) if _small(target) else None


def _filled(shape: Array, value: Array | None = None) -> Array | None:
    return _expand(np.zeros((), np.float32) if value is None else value.reshape(()), shape)


def _range(start: Array, limit: Array, delta: Array, stash_type: int = 1) -> Array | None:
    if start.dtype.kind != "i":
        return None
    steps = range(start.item(), limit.item(), delta.item())
    return np.array(steps, start.dtype) if len(steps) <= SMALL else None


def _product(
    x: Array, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Array | None:
    if noop_with_empty_axes:
        return None
    over = tuple(axes) if axes is not None and len(axes) else None
    return np.asarray(x.prod(over, x.dtype, keepdims=bool(keepdims)))


#: Each takes a node's inputs and attributes, and gives None to leave the node to the device.
FOLDS: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": _broadcasting(np.add),
    "And": _broadcasting(np.logical_and),
    "Cast": lambda x, to, **_: x.astype(dtype_of(to).dtype),
    "Ceil": np.ceil,
    "Clip": lambda x, min=None, max=None: x if min is max is None else np.clip(x, min, max),
    "Concat": lambda *xs, axis: np.concatenate(xs, axis),
    "ConstantOfShape": _filled,
    "Div": _broadcasting(_divide),
    "Equal": _broadcasting(np.equal),
    "Expand": _expand,
    "Floor": np.floor,
    "Gather": lambda x, indices, axis=0: np.take(x, indices, axis),
    "Greater": _broadcasting(np.greater),
    "GreaterOrEqual": _broadcasting(np.greater_equal),
    "Identity": lambda x: x,
    "Less": _broadcasting(np.less),
    "LessOrEqual": _broadcasting(np.less_equal),
    "Max": _broadcasting(lambda *xs: functools.reduce(np.maximum, xs)),
    "Min": _broadcasting(lambda *xs: functools.reduce(np.minimum, xs)),
    "Mod": lambda a, b, fmod=0: _broadcasting(np.fmod if fmod else np.mod)(a, b),
    "Mul": _broadcasting(np.multiply),
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": _broadcasting(np.logical_or),
    "Pow": _broadcasting(lambda a, b: np.power(a, b).astype(a.dtype)),
    "Range": _range,
    "Reciprocal": np.reciprocal,
    "ReduceProd": _product,
    "Reshape": movement.reshape,
    "Slice": movement.slice_,
    "Sqrt": np.sqrt,
    "Squeeze": movement.squeeze,
    "Sub": _broadcasting(np.subtract),
    "Transpose": lambda x, perm=None: x.transpose(perm),
    "Unsqueeze": movement.unsqueeze,
    "Where": _broadcasting(np.where),
}


def fold(node: Node, values: Sequence[Value]) -> Array | None:
    """The node's result, if the host can work it out."""
    if node.op not in FOLDS or not all(x is None or isinstance(x, np.ndarray) for x in values):
        return None
    with np.errstate(all="ignore"):
        result = FOLDS[node.op](*values, **node.attributes)
    return None if result is None else np.asarray(result)


def host_names(graph: Graph) -> set[str]:
    """The values that follow from constants and shapes alone."""
    known = {"", *graph.constants}
    for node in graph.nodes:
        if node.op in ("Shape", "Size") or (node.op in FOLDS and known.issuperset(node.inputs)):
            known.update(node.outputs)
        elif node.op == "CastLike" and node.inputs[0] in known:
            known.update(node.outputs)
    return known
