"""What `vmap` and `checkpoint` have in common: each calls a function once, and rewrites its graph.

The graph and the history that the call makes are a pattern, which is not run. The results get the
rewritten nodes, and one record of history for the whole call. Its rule is a backward pass through
the pattern's history, and the graph of that pass is rewritten in turn. So any gradient rule works
inside, a user's too, and gradients of gradients need nothing more.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from lazyml import ambient, trees
from lazyml.ambient import grad_enabled
from lazyml.ambient.modes import Mode
from lazyml.ambient.region import Region
from lazyml.autograd.reverse import propagate
from lazyml.ir import views
from lazyml.ir.node import Node
from lazyml.ops.custom_gradients import result_record
from lazyml.tensor import pending
from lazyml.tensor.aliasing import view_of
from lazyml.tensor.control import nodes_by_device
from lazyml.tensor.gradient_rule import Forward, Gradients
from lazyml.tensor.history import History, Leaf, Record, clock, own_record
from lazyml.tensor.tensor import Tensor

T = TypeVar("T")


def walk(roots: Iterable[T], under: Callable[[T], Iterable[T]]) -> list[T]:
    """`roots` and all that `under` leads to from them, each after what is under it."""
    order: list[T] = []
    visited: set[T] = set()
    stack: list[tuple[Any, Iterator[T]]] = [(None, iter(roots))]
    while stack:
        for item in stack[-1][1]:
            if item not in visited:
                visited.add(item)
                stack.append((item, iter(under(item))))
                break
        else:
            order.append(stack.pop()[0])
    return order[:-1]


def newer(roots: Iterable[Node], since: float) -> list[Node]:
    """The nodes of a graph that were made after a reading of the clock, inputs first."""
    reached = walk(roots, lambda node: node.inputs if node.born > since else ())
    return [node for node in reached if node.born > since]


def entered(region: Region) -> Mode:
    return Mode(ambient.regions, (*ambient.regions.get(), region))


class Call(NamedTuple):
    """What the backward pass needs to know of a pattern."""

    #: The history and the key of each result.
    roots: Sequence[Any]
    keys: Sequence[Any]
    #: Where a pass leaves the pattern, and those of these places that can take a gradient.
    ends: set[History]
    wanted: list[History]


class Rewriting(Region):
    """One call of the function, or one backward pass through an `earlier` one."""

    def __init__(self, earlier: Rewriting | None) -> None:
        #: When it ran, and before that those that it is the backward pass of.
        self.times: list[tuple[float, float]] = [*(earlier.times if earlier else ())]
        self.times.append((clock(), math.inf))
        #: The tensors from before the call that it has written to.
        self.written: dict[Tensor, None] = {}

    def is_inside(self, born: int) -> bool:
        """Whether what was made at this time belongs to the pattern."""
        return any(start < born < end for start, end in self.times)

    def writing(self, tensor: Tensor, node: Node) -> None:
        if not self.is_inside(tensor._born):
            self.written[tensor] = None

    def call(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        with entered(self), Mode(ambient.keep_pending, True):
            return function(*args, **kwargs)

    def finish(self, outputs: Sequence[Tensor], keys: Sequence[Any]) -> list[Tensor]:
        """What stands for tensors of the pattern outside it. `rewritten` explains `keys`."""
        nodes = [x.node for x in outputs]
        roots = [x._history if grad_enabled.get() else None for x in outputs]
        ends = self._ends([root for root in roots if root is not None])
        nodes = self.rewritten(nodes, keys, outputs)
        start, _ = self.times.pop()
        self.times.append((start, clock()))
        results = [Tensor(node, x.device) for node, x in zip(nodes, outputs, strict=True)]
        _list_as_pending([*results, *self.written], start)
        self.written.clear()
        # An operation, so that pending work is reviewed even in a loop that does nothing else.
        results = [view_of(x, views.reshape(x.shape, x.shape)) for x in results]
        # No pass can ask for the gradient of a leaf that is gone, such as one of an inner `grad`.
        wanted = [end for end in ends if type(end) is not Leaf or end.tensor() is not None]
        if wanted:
            rule = functools.partial(self.gradients, Call(roots, keys, set(ends), wanted))
            record = own_record(rule, results[0].node, self.parents(wanted, roots))
            record.output = None
            for number, (result, root) in enumerate(zip(results, roots, strict=True)):
                if root is not None:
                    result._history = result_record(record, number, result.node)
        return results

    def _ends(self, roots: list[History]) -> list[History]:
        """The history at which a backward pass leaves the pattern."""

        def parents(history: History) -> Iterable[History]:
            if type(history) is Record and self.is_inside(history.born):
                return filter(None, history.parents)
            return ()

        inner: dict[Record, None] = {}
        for history in walk(roots, parents):
            if type(history) is Record and history.parents and self.is_inside(history.born):
                if self.rewrites(history) or any(map(inner.__contains__, history.parents)):
                    inner[history] = None
        reached = dict.fromkeys([*roots, *(x for record in inner for x in parents(record))])
        return [history for history in reached if history not in inner]

    def gradients(self, call: Call, given: dict[int, Tensor], forward: Forward) -> Gradients:
        """The rule of the call's record."""
        roots, keys, ends, wanted = call
        backward, gradients = self.backward(list(given.values()), [keys[at] for at in given])
        seeds = [(roots[at], gradient) for at, gradient in zip(given, gradients, strict=True)]
        targets = {end for end, needed in zip(wanted, forward.needs, strict=False) if needed}
        found = backward.call(
            propagate, seeds, targets, retain_graph=True, create_graph=grad_enabled.get(), ends=ends
        )
        # An operation with several results has a dict of gradients.
        shares: list[Tensor] = []
        own_keys: list[Any] = []
        layouts = {}
        for end in wanted:
            if end in found and end in targets:
                layouts[end] = trees.flatten(found[end], shares)
                own_keys += [self.key(end)] * (len(shares) - len(own_keys))
        results = iter(backward.finish(shares, own_keys))
        return [
            trees.unflatten(layouts[end], results) if end in layouts else None for end in wanted
        ]

    # What each transform decides

    def rewritten(
        self, nodes: Sequence[Node], keys: Sequence[Any], outputs: Sequence[Tensor]
    ) -> list[Node]:
        """The nodes for those of `outputs`. Each has a key, which says in what way."""
        raise NotImplementedError

    def backward(self, given: list[Tensor], keys: list[Any]) -> tuple[Rewriting, list[Tensor]]:
        """A backward pass, and what it starts from, given the gradients of some results."""
        raise NotImplementedError

    def parents(self, ends: list[History], roots: Sequence[History | None]) -> list[History | None]:
        """The history outside for each of `ends`. Any more get no gradient."""
        raise NotImplementedError

    def key(self, end: History) -> Any:
        """The key for the gradient of some history."""
        return None

    def rewrites(self, record: Record) -> bool:
        """Whether a record that the call has made must be part of the pattern."""
        return True


def _list_as_pending(tensors: list[Tensor], since: float) -> None:
    for device, nodes in nodes_by_device(tensors).items():
        pending.backlogs[device].extend(newer(nodes, since))
