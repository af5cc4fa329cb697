"""`vmap`: calls a function on stand-ins for one sample, and batches the graph that it builds."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

from lazyml import trees
from lazyml.ambient import grad_enabled
from lazyml.ambient.modes import Mode
from lazyml.autograd.rewriting import Rewriting, newer, walk
from lazyml.autograd.totals import Totals
from lazyml.ir import build, dtypes
from lazyml.ir.batching import Batched, batched
from lazyml.ir.node import Node, Op
from lazyml.ops.arguments import as_axis
from lazyml.ops.conversion import as_tensor, copy
from lazyml.ops.movement import moveaxis
from lazyml.tensor.aliasing import write
from lazyml.tensor.history import History, Record, clock
from lazyml.tensor.tensor import Tensor

Randomness = Literal["different", "same", "error"]


class _Batch(Rewriting):
    """A result's key is True if its samples are stacked, and False if they are summed."""

    def __init__(self, size: int, randomness: Randomness, earlier: _Batch | None = None) -> None:
        super().__init__(earlier)
        self._size, self._randomness = size, randomness
        self._known: dict[Node, Batched] = dict(earlier._known) if earlier else {}
        #: For the history of each stand-in: that stand-in, and the history of what it stands for.
        self._sources: dict[Any, tuple[Tensor, History | None]] = {}
        self._sources.update(earlier._sources if earlier else {})

    def _stand_in(self, node: Node) -> Node:
        sample = Node(Op.STAND_IN, (), node.shape[1:], node.dtype)
        self._known[sample] = Batched(sample, node, self._size)
        return sample

    def sample_of(self, x: Tensor) -> Tensor:
        """A tensor that stands for each of those along the first axis of `x`."""
        sample = Tensor(self._stand_in(x.node), x.device)
        if x.requires_grad and grad_enabled.get():
            sample.requires_grad_()
            self._sources[sample._history] = sample, x._history
        return copy(sample)  # no leaf, so that it can be written to

    def batched(self, root: Node) -> Batched:
        known = self._known

        def under(node: Node) -> Sequence[Node]:
            return node.inputs if node not in known and self.is_inside(node.born) else ()

        for node in walk([root], under) if root not in known else ():
            if node not in known:
                since = clock()
                result = batched(node, [known[source] for source in under(node)])
                for part in newer([result], since):
                    part.origin = node.origin
                known[node] = Batched(node, result, self._size)
        return known[root]

    def _depends(self, node: Node) -> bool:
        return self.batched(node).node is not node

    # What the function may do

    def withholds(self, node: Node) -> str | None:
        if not self._depends(node):
            return None
        return (
            "vmap cannot read this tensor, which has another value for each sample. That rules out "
            "item(), print, `if`, to_device and shapes that depend on values, such as x[mask]. "
            "Use lm.where, or return the tensor from the function"
        )

    def writing(self, tensor: Tensor, node: Node) -> None:
        if not self.is_inside(tensor._born) and self._depends(node):
            raise RuntimeError(
                "vmap cannot write a value for each sample into one tensor from outside the "
                "function. Map that tensor too, or write to a copy. Batch norm does this in "
                "training, unless it has track_running_stats=False"
            )
        super().writing(tensor, node)

    def accumulating(self) -> None:
        raise RuntimeError(
            "backward() inside vmap would give a `grad` for each sample. Return those from "
            "lm.grad or lm.autograd.grad, or call backward() on the result of vmap"
        )

    def drawing(self) -> tuple[Node, int] | None:
        if self._randomness == "error":
            raise RuntimeError("the function draws random numbers, and vmap has randomness='error'")
        if self._randomness == "same":
            return None
        return self._stand_in(build.cast(build.iota((self._size,), 0), dtypes.uint32)), self._size

    # Rewriting

    def rewritten(
        self, nodes: Sequence[Node], keys: Sequence[bool], outputs: Sequence[Tensor]
    ) -> list[Node]:
        totals, since = Totals(self.batched), clock()
        results = []
        for node, is_stacked in zip(nodes, keys, strict=True):
            results.append(self.batched(node).spread() if is_stacked else totals.of(node))
            for part in newer(results[-1:], since):
                part.origin = part.origin or node.origin
            since = clock()
        return results

    def backward(self, given: list[Tensor], keys: list[bool]) -> tuple[Rewriting, list[Tensor]]:
        batch = _Batch(self._size, self._randomness, self)
        pairs = zip(given, keys, strict=True)
        return batch, [batch.sample_of(x) if is_stacked else x for x, is_stacked in pairs]

    def parents(self, ends: list[History], roots: Sequence[History | None]) -> list[History | None]:
        return [self._sources[end][1] if end in self._sources else end for end in ends]

    def key(self, end: History) -> bool:
        return end in self._sources

    def rewrites(self, record: Record) -> bool:
        """Work that the samples share is left out, so that its gradient is found only once."""
        return (
            record.op is None  # its rule may hold mapped values
            or record.output is None
            or self._depends(record.output)
            or any(parent in self._sources for parent in record.parents)
        )


def _samples_first(value: Any, axis: int) -> Tensor:
    if not getattr(value, "shape", ()):
        what = "a tensor with no axes" if isinstance(value, Tensor) else type(value).__name__
        raise ValueError(f"vmap cannot map over {what}; give it None in in_axes")
    x = as_tensor(value)
    return moveaxis(x, axis, 0) if as_axis(axis, x.ndim) else x


def _mapped_call(
    function: Callable[..., Any],
    in_axes: Any,
    out_axes: Any,
    randomness: Randomness,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    leaves: list[Any] = []
    layout = trees.flatten(args, leaves)
    mapped = {
        at: _samples_first(leaves[at], axis)
        for at, axis in enumerate(trees.aligned(in_axes, layout, "in_axes", spreads=True))
        if axis is not None and leaves[at] is not None
    }
    sizes = sorted({len(x) for x in mapped.values()})
    if len(sizes) != 1:
        found = f"mapped axes have the extents {sizes}" if sizes else "no argument is mapped"
        raise ValueError(f"vmap needs one number of samples, and {found}")

    batch = _Batch(sizes[0], randomness)
    samples = {at: batch.sample_of(x) for at, x in mapped.items()}
    before = {at: (x.node, x._history) for at, x in samples.items()}
    given = trees.unflatten(layout, (samples.get(at, x) for at, x in enumerate(leaves)))
    leaves = []
    layout = trees.flatten(batch.call(function, *given, **kwargs), leaves)

    axes = list(trees.aligned(out_axes, layout, "out_axes", spreads=True))
    home = next(iter(mapped.values())).device
    outputs = {}
    for at, (leaf, axis) in enumerate(zip(leaves, axes, strict=True)):
        if axis is not None and leaf is not None:
            outputs[at] = as_tensor(leaf, home)
        elif isinstance(leaf, Tensor) and batch.withholds(leaf.node):
            raise ValueError("out_axes is None for a result that differs between samples")
    written = [at for at, x in samples.items() if x.node is not before[at][0]]
    tensors = [*outputs.values(), *(samples[at] for at in written)]
    results = iter(batch.finish(tensors, [True] * len(tensors)))
    for at, result in zip(outputs, results, strict=False):
        leaves[at] = copy(moveaxis(result, 0, axis)) if (axis := axes[at]) else result
    for at, result in zip(written, results, strict=True):
        with Mode(grad_enabled, grad_enabled.get() and samples[at]._history is not before[at][1]):
            write(mapped[at], result)
    return trees.unflatten(layout, iter(leaves))


def vmap(
    function: Callable[..., Any],
    in_axes: Any = 0,
    out_axes: Any = 0,
    *,
    randomness: Randomness = "different",
) -> Callable[..., Any]:
    """A function that applies `function` to each sample along an axis, and stacks the results.

    `function` is called once, and its operations each take all samples at a time. It cannot read a
    value that differs between samples.

    `in_axes` gives the axis of samples in the positional arguments, or None for one that they
    share, as they do keyword arguments. It is one value for all, or a tuple with one for each, and
    may go on into nested lists, tuples and dicts. `out_axes` does the same for the results.

    Each sample draws its own random numbers, unless `randomness` is "same" or "error".

    >>> x = lm.asarray([[1.0, 2.0], [3.0, 4.0]])
    >>> lm.vmap(lm.dot, in_axes=(0, None))(x, lm.asarray([1.0, 10.0])).tolist()
    [21.0, 43.0]
    """
    if not callable(function):
        raise TypeError(f"vmap takes a function, not {type(function).__name__}")
    if randomness not in ("different", "same", "error"):
        raise ValueError(f"randomness is 'different', 'same' or 'error', not {randomness!r}")

    @functools.wraps(function, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        return _mapped_call(function, in_axes, out_axes, randomness, args, kwargs)

    return mapped
