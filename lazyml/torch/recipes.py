"""Makes a repeated call cheap: it adds one node to the graph, and runs none of its own code.

The first call with some sizes, strides, dtypes and numbers is made on stand-ins. What it built
becomes the body of a composite, and with the layouts of its results that is a *recipe*. An
operator, one of PyTorch's decompositions and a whole graph from `torch.compile` are all treated so.

Numbers reach a body at run time, and bodies that differ in nothing else are one object. A new
learning rate or slice offset therefore makes a new recipe, and no new plan.
"""

from __future__ import annotations

import functools
import operator
import os
import sys
import weakref
from collections.abc import Callable, Hashable, Iterable
from types import FrameType
from typing import Any, NamedTuple

import torch

from lazyml import ambient, trees
from lazyml.ambient import Mode, Region
from lazyml.ir import dtypes
from lazyml.ir.collector import untrack
from lazyml.ir.node import INDEX_CHECK, Composite, IndexCheck, Node, Op, clock, topological
from lazyml.runtime.device import Device
from lazyml.runtime.registry import get_device
from lazyml.torch import growing, private
from lazyml.torch.generators import KEY_WORD, key_words
from lazyml.torch.layouts import Growth
from lazyml.torch.pending import recording, work
from lazyml.torch.storages import Storage, is_ours, layout_of, new_storage, note_pending

Function = Callable[..., Any]

_MAX_RECIPES = 1 << 14
_COMPOSITE, _RESULT, _SCALAR = Op.COMPOSITE, Op.RESULT, Op.SCALAR
_PLAIN = {type(None), str, torch.dtype, torch.device, torch.layout, torch.memory_format}
_TENSORS = (torch.Tensor, torch.nn.Parameter)

_is_recording, _trace = recording.get, ambient.trace.get
_tensor_on = private.tensor_on


class _Unrepeatable(BaseException):
    """The call depends on more than its signature. No `except Exception` may take this."""


class _NoReads(Region):
    def withholds(self, node: Node) -> str | None:
        raise _Unrepeatable


_RECORDING, _NO_READS = Mode(recording, True), Mode(ambient.regions, (_NoReads(),))
_NO_TRACE, _KEEP_PENDING = Mode(ambient.trace, None), Mode(ambient.keep_pending, True)


class _Result(NamedTuple):
    """A tensor that a call returns, on one of its storages."""

    storage: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class _Argument(NamedTuple):
    """A tensor that a call was given, and returns."""

    at: int


class Recipe(NamedTuple):
    """How to repeat a call.

    *Operands* are its tensors of our device. *Values* are their nodes and then the results of the
    body, and *storages* are theirs and then the new ones.
    """

    name: str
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
    #: What is returned: `_Result`s, `_Argument`s and plain values, and their containers.
    leaves: tuple[Any, ...]
    layout: trees.Layout


@functools.lru_cache(maxsize=_MAX_RECIPES)
def _shelf(*signature: Hashable) -> list[Recipe | None]:
    """Empty, or the recipe for a signature, or None if such calls cannot have one."""
    return []


_bodies: weakref.WeakValueDictionary[Hashable, Composite] = weakref.WeakValueDictionary()


def repeatable(function: Function, name: str) -> Function:
    """Wrap a function of PyTorch's tensors that has no effect besides writing to them.

    A call that reads a value, or that takes or gives CPU tensors with axes, is simply made.
    """

    def keeping_padding(*args: Any, **kwargs: Any) -> Any:
        result = growing.on_padded(name, call, args, kwargs)
        return function(*args, **kwargs) if result is None else result

    def call(*args: Any, **kwargs: Any) -> Any:
        signature: list[Any] = [function, torch.get_default_dtype()]
        operands: list[torch.Tensor] = []
        try:
            generator = _describe(args, signature, operands)
            if kwargs:
                signature += kwargs
                generator = _describe(kwargs.values(), signature, operands) or generator
            if not operands:
                signature.append(get_device())
            shelf = _shelf(*signature)
            if not shelf:
                try:
                    shelf.append(_record(keeping_padding, name, args, kwargs))
                except _Unrepeatable:
                    shelf.append(None)
            recipe = shelf[0]
        except _Unrepeatable:
            recipe = None
        if recipe is None or (len(recipe.writes) > 1 and _share_storage(recipe, operands)):
            return function(*args, **kwargs)
        return _follow(recipe, operands, generator)

    return call


def _describe(items: Iterable[Any], signature: list[Any], operands: list[torch.Tensor]) -> Any:
    """Add all that a recipe may depend on to `signature`. Returns the generator among them."""
    generator = None
    for x in items:
        kind = type(x)
        if kind in _TENSORS or (kind is not int and isinstance(x, torch.Tensor)):
            try:
                node, device, growth = x.untyped_storage().content
            except AttributeError:
                if x.dim() or not x.is_cpu:
                    raise _Unrepeatable from None
                signature += x.dtype, repr(x.item())
                continue
            signature += node.shape, node.dtype, device, growth, x.dtype
            signature += x.shape, x.stride(), x.storage_offset(), x.is_conj(), x.is_neg()
            operands.append(x)
        elif kind is int or kind is bool or kind in _PLAIN:
            signature += kind, x
        elif kind is float or kind is complex:
            signature.append(repr(x))  # which keeps -0.0 from 0.0, and makes NaN equal to itself
        elif isinstance(x, list | tuple):
            signature += list, len(x)
            _describe(x, signature, operands)
        elif isinstance(x, torch.Generator):
            signature.append(torch.Generator)
            generator = x
        else:
            raise _Unrepeatable
    return generator


def _share_storage(recipe: Recipe, operands: list[torch.Tensor]) -> bool:
    """Whether two writes go to one storage. Each would then undo the other."""
    written = [operands[at].untyped_storage() for at, _, _ in recipe.writes]
    return len(set(map(id, written))) < len(written)


# Following a recipe


class _LibraryFiles(dict[str, bool]):
    _folders = tuple(
        os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__))
    )

    def __missing__(self, name: str) -> bool:
        self[name] = name.startswith(self._folders)
        return self[name]


_is_library = _LibraryFiles()


def _follow(recipe: Recipe, operands: list[torch.Tensor], generator: Any) -> Any:
    _, body, reads, fixed, checks, words, device, writes, made, leaves, layout = recipe
    if (trace := _trace()) is not None:
        trace.give_up("it uses PyTorch's tensors")
    if not _is_recording():
        if len(work.operations) >= work.due:
            work.review(body)
        work.operations.append(body)
    storages = [x.untyped_storage() for x in operands]
    values = [storage.content[0] for storage in storages]  # type: ignore[attr-defined]
    if body is not None:
        frame: FrameType = sys._getframe(1)
        while _is_library[frame.f_code.co_filename] and frame.f_back:
            frame = frame.f_back
        origin = frame.f_code, frame.f_lasti, None, False
        inputs = (*map(values.__getitem__, reads), *fixed)
        for check in checks:
            check = check._replace(code=frame.f_code, offset=frame.f_lasti)
            inputs += (Node(_SCALAR, (), (), dtypes.int32, INDEX_CHECK, check),)
        if words:
            inputs += tuple(key_words(words, generator))
        first = body.results[0]
        whole = Node(_COMPOSITE, inputs, first.shape, first.dtype, body)
        whole.origin = origin
        untrack(whole)
        untrack(inputs)
        if len(body.results) == 1:
            values.append(whole)
        else:
            for number, result in enumerate(body.results):
                values.append(node := Node(_RESULT, (whole,), result.shape, result.dtype, number))
                node.origin = origin
                untrack(node)
                untrack(node.inputs)
    for at, value, growth in writes:
        storages[at].content = values[value], device, growth  # type: ignore[attr-defined]
        note_pending(storages[at])
    for value, growth, nbytes in made:
        storages.append(storage := new_storage((values[value], device, growth), nbytes))
        note_pending(storage)
    returned = []
    for leaf in leaves:
        if type(leaf) is _Result:
            leaf = _tensor_on(storages[leaf[0]], leaf[1], leaf[2], leaf[3], leaf[4])
        elif type(leaf) is _Argument:
            leaf = operands[leaf[0]]
        returned.append(leaf)
    return returned[0] if layout is None else trees.unflatten(layout, iter(returned))


# Making one


def _record(function: Function, name: str, args: Any, kwargs: Any) -> Recipe:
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
    storages = [x.untyped_storage() for x in stand_ins]
    given = [storage.content[0] for storage in storages]  # type: ignore[attr-defined]
    forms = [(x.dtype, layout_of(x), id(x.untyped_storage())) for x in stand_ins]
    with _RECORDING, _NO_READS, _NO_TRACE, _KEEP_PENDING, ambient.without_autocast():
        returned = function(*args, **kwargs)
    if any(repr(x.item()) != value for x, value in host_numbers):
        raise _Unrepeatable
    if forms != [(x.dtype, layout_of(x), id(x.untyped_storage())) for x in stand_ins]:
        raise _Unrepeatable  # an argument has been resized
    leaves: list[Any] = []
    layout = trees.flatten(returned, leaves)
    leaves = _placed(leaves, stand_ins, storages)

    contents = [storage.content for storage in storages]  # type: ignore[attr-defined]
    values = {node: at for at, node in enumerate(given)}
    for node, _, _ in contents:
        values.setdefault(node, len(values))
    devices = {device for _, device, _ in contents}
    if len(devices) > 1:
        raise _Unrepeatable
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
        name,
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
    result = _tensor_on(storage, tensor.dtype, *layout_of(tensor))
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
            placed.append(_Argument(arguments[id(x)]))
        elif not is_ours(x) or x.is_conj() or x.is_neg():
            raise _Unrepeatable
        else:
            storage = x.untyped_storage()
            if places.setdefault(id(storage), len(storages)) == len(storages):
                storages.append(storage)
            placed.append(_Result(places[id(storage)], x.dtype, *layout_of(x)))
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
        raise _Unrepeatable  # it has reached a tensor of an enclosing call by another way
    checks = [node for node in nodes if node.arg is INDEX_CHECK and node.born > began]
    words = [node for node in nodes if node.arg is KEY_WORD and node.born > began]
    words.sort(key=operator.attrgetter("born"))
    # Nodes from before the call, such as a graph's constants, may yet be computed. They stay out.
    outside = [x for x in nodes if x.op in (Op.BUFFER, _SCALAR) or (x.inputs and x.born < began)]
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
