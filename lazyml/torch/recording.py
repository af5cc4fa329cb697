"""Makes a recipe, by calling a function on stand-ins for its tensors; see `recipes.py`."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from lazyml import ambient, trees
from lazyml.ambient.modes import Mode
from lazyml.ambient.region import Region
from lazyml.ir.node import INDEX_CHECK, Composite, IndexCheck, Node, Op, clock, topological
from lazyml.runtime.device import Device
from lazyml.runtime.registry import get_device
from lazyml.torch import private
from lazyml.torch.generators import KEY_WORD
from lazyml.torch.layouts import Growth
from lazyml.torch.pending import recording
from lazyml.torch.storages import Storage, is_ours, layout_of, new_storage

Function = Callable[..., Any]

_bodies: weakref.WeakValueDictionary[Hashable, Composite] = weakref.WeakValueDictionary()


class Unrepeatable(BaseException):
    """The call depends on more than its signature. No `except Exception` may take this."""


class _NoReads(Region):
    def withholds(self, node: Node) -> str | None:
        raise Unrepeatable


_RECORDING, _NO_READS = Mode(recording, True), Mode(ambient.regions, (_NoReads(),))
_NO_TRACE, _KEEP_PENDING = Mode(ambient.trace, None), Mode(ambient.keep_pending, True)


class Placed(NamedTuple):
    """A tensor that a call returns, on one of its storages."""

    storage: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class Argument(NamedTuple):
    """A tensor that a call was given, and returns."""

    at: int


class Recipe(NamedTuple):
    """How to repeat a call.

    *Operands* are its tensors of our device. *Values* are their nodes and then the results of the
    body, and *storages* are theirs and then the new ones.
    """

    body: Composite | None
    #: The body's inputs: these operands, these nodes, new index checks and new key words.
    reads: tuple[int, ...]
    fixed: tuple[Node, ...]
    checks: tuple[IndexCheck, ...]
    words: int
    device: Device
    #: For each operand that is written: which, and its new value.
    writes: tuple[tuple[int, int, Growth | None], ...]
    #: For each new storage: its value, and its bytes.
    made: tuple[tuple[int, Growth | None, int], ...]
    #: What is returned: `Placed`s, `Argument`s and plain values, and their containers.
    leaves: tuple[Any, ...]
    layout: trees.Layout


def record(function: Function, name: str, args: Any, kwargs: Any) -> Recipe:
    began = clock()
    stand_ins: list[torch.Tensor] = []
    host_numbers: list[tuple[torch.Tensor, str]] = []

    def stand_in(x: Any) -> Any:
        if isinstance(x, list | tuple):
            return [stand_in(item) for item in x]
        if not isinstance(x, torch.Tensor):
            return x
        if x.is_cpu:
            host_numbers.append((x.detach().clone(), repr(x.item())))
            return host_numbers[-1][0]
        stand_ins.append(_stand_in(x))
        return stand_ins[-1]

    args, kwargs = stand_in(args), {key: stand_in(x) for key, x in kwargs.items()}
    storages: list[Storage] = [x.untyped_storage() for x in stand_ins]
    given = [storage.content[0] for storage in storages]
    forms = [(x.dtype, layout_of(x), id(x.untyped_storage())) for x in stand_ins]
    with _RECORDING, _NO_READS, _NO_TRACE, _KEEP_PENDING, ambient.without_autocast():
        returned = function(*args, **kwargs)
    if any(repr(x.item()) != value for x, value in host_numbers):
        raise Unrepeatable
    if forms != [(x.dtype, layout_of(x), id(x.untyped_storage())) for x in stand_ins]:
        raise Unrepeatable  # an argument has been resized
    leaves: list[Any] = []
    layout = trees.flatten(returned, leaves)
    leaves = _placed(leaves, stand_ins, storages)

    contents = [storage.content for storage in storages]
    values = {node: at for at, node in enumerate(given)}
    for node, _, _ in contents:
        values.setdefault(node, len(values))
    devices = {device for _, device, _ in contents}
    if len(devices) > 1:
        raise Unrepeatable
    writes = [
        (at, values[node], growth)
        for at, (node, _, growth) in enumerate(contents[: len(given)])
        if node is not given[at]
    ]
    made = [
        (values[node], growth, storage.nbytes())
        for storage, (node, _, growth) in list(zip(storages, contents, strict=True))[len(given) :]
    ]
    return Recipe(
        *_body(name, given, list(values)[len(given) :], began),
        devices.pop() if devices else get_device(),
        tuple(writes),
        tuple(made),
        tuple(leaves),
        layout,
    )


def _stand_in(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor like this one, on a storage of its own that has no value."""
    real: Storage = tensor.untyped_storage()
    node, device, growth = real.content
    blank = Node(Op.STAND_IN, (), node.shape, node.dtype)
    storage = new_storage((blank, device, growth), real.nbytes())
    result = private.tensor_on(storage, tensor.dtype, *layout_of(tensor))
    private.mark_lazily(result, tensor.is_conj(), tensor.is_neg())
    return result


def _placed(leaves: list[Any], stand_ins: list[torch.Tensor], storages: list[Storage]) -> list[Any]:
    """The returned values as a recipe has them. New storages are added to `storages`."""
    arguments = {id(x): at for at, x in enumerate(stand_ins)}
    places = {id(storage): at for at, storage in enumerate(storages)}
    placed: list[Any] = []
    for x in leaves:
        if not isinstance(x, torch.Tensor):
            placed.append(x)
        elif id(x) in arguments:
            placed.append(Argument(arguments[id(x)]))
        elif not is_ours(x) or x.is_conj() or x.is_neg():
            raise Unrepeatable
        else:
            storage = x.untyped_storage()
            if places.setdefault(id(storage), len(storages)) == len(storages):
                storages.append(storage)
            placed.append(Placed(places[id(storage)], x.dtype, *layout_of(x)))
    return placed


def _body(
    name: str, given: list[Node], results: list[Node], began: int
) -> tuple[Composite | None, tuple[int, ...], tuple[Node, ...], tuple[IndexCheck, ...], int]:
    """The composite that computes `results`, and its inputs as a recipe lists them."""
    if not results:
        return None, (), (), (), 0
    nodes = topological(results)
    used = set(nodes)
    reads = [at for at, node in enumerate(given) if node in used]
    if sum(node.op is Op.STAND_IN for node in nodes) > len(reads):
        raise Unrepeatable  # it has reached a tensor of an enclosing call by another way
    checks = [node for node in nodes if node.arg is INDEX_CHECK and node.born > began]
    words = [node for node in nodes if node.arg is KEY_WORD and node.born > began]
    words.sort(key=operator.attrgetter("born"))
    # Nodes from before the call, such as a graph's constants, may yet be computed. They stay out.
    outside = [x for x in nodes if x.op in (Op.BUFFER, Op.SCALAR) or (x.inputs and x.born < began)]
    fresh = {*checks, *words}
    fixed = [node for node in outside if node not in fresh]
    if not (reads or outside):  # a node without inputs would be taken for one that is computed
        fixed = nodes[:1]
    leaves = (*(given[at] for at in reads), *fixed, *checks, *words)

    copies = {leaf: Node(Op.BUFFER, (), leaf.shape, leaf.dtype) for leaf in leaves}
    for node in topological(results, stop=leaves):
        inputs = tuple(map(copies.__getitem__, node.inputs))
        copies[node] = Node(node.op, inputs, node.shape, node.dtype, node.arg)
    places = {node: at for at, node in enumerate(copies)}
    structure = (
        *((x.op, x.arg, x.shape, x.dtype) for x in copies.values()),
        *(tuple(places[source] for source in x.inputs) for x in list(copies)[len(leaves) :]),
        tuple(places[result] for result in results),
    )
    body = Composite(name, tuple(copies[x] for x in leaves), tuple(copies[x] for x in results))
    named = tuple(_named(node.value, name) for node in checks)
    return _bodies.setdefault(structure, body), tuple(reads), tuple(fixed), named, len(words)


def _named(check: IndexCheck, name: str) -> IndexCheck:
    """A check that names the innermost operator that made it."""
    return check if check.operation.startswith("aten.") else check._replace(operation=name)
