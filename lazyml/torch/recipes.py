"""Makes a repeated call cheap: it adds one node to the graph, and runs none of its own code.

The first call with some sizes, strides, dtypes and numbers is made on stand-ins. What it built
becomes the body of a composite, and with the layouts of its results that is a *recipe*. An
operator, one of PyTorch's decompositions and a whole graph from `torch.compile` are all treated so.

Numbers reach a body at run time, and bodies that differ in nothing else are one object. A new
learning rate or slice offset therefore makes a new recipe, and no new plan.

This file runs for every operation, so it is written for speed.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch

from lazyml import ambient, trees
from lazyml.ir import dtypes
from lazyml.ir.collector import untrack
from lazyml.ir.node import INDEX_CHECK, Node, Op, Origin
from lazyml.runtime import settings
from lazyml.runtime.registry import get_device
from lazyml.runtime.timing import listeners
from lazyml.torch import growing
from lazyml.torch.generators import key_words
from lazyml.torch.pending import recording, work
from lazyml.torch.private import tensor_on, without_autocast
from lazyml.torch.recording import Argument, Placed, Recipe, Unrepeatable, record
from lazyml.torch.recording import Function as Function
from lazyml.torch.storages import Storage, new_storage, note_pending

#: Follows a recipe, given the operands, their nodes and the generator.
Follower = Callable[[list[torch.Tensor], list[Node], Any], Any]

_MAX_RECIPES = 1 << 14
_COMPOSITE, _RESULT = Op.COMPOSITE, Op.RESULT
_PLAIN = {int, bool, type(None), str, torch.dtype, torch.device, torch.layout, torch.memory_format}
_TENSOR, _PARAMETER = torch.Tensor, torch.nn.Parameter

_is_recording, _trace, _default_dtype = recording.get, ambient.trace.get, torch.get_default_dtype
_has_dump, _has_check = settings.watcher("DUMP"), settings.watcher("CHECK")


@functools.lru_cache(maxsize=_MAX_RECIPES)
def _shelf(*signature: Hashable) -> list[Follower | None]:
    """Empty, or how to repeat the calls with a signature, or None if they cannot be repeated."""
    return []


def repeatable(function: Function, name: str) -> Function:
    """Wrap a function of PyTorch's tensors that has no effect besides writing to them.

    A call that reads a value, or that takes or gives CPU tensors with axes, is simply made.
    """

    def keeping_padding(*args: Any, **kwargs: Any) -> Any:
        result = growing.on_padded(name, call, args, kwargs)
        return function(*args, **kwargs) if result is None else result

    def first_call(shelf: list[Follower | None], args: Any, kwargs: Any) -> None:
        try:
            with without_autocast():  # which has had its say, and is no part of a signature
                shelf.append(_follower(record(keeping_padding, name, args, kwargs)))
        except Unrepeatable:
            shelf.append(None)

    def call(*args: Any, **kwargs: Any) -> Any:
        if not _is_recording():
            if len(work.operations) >= work.due:
                work.review(function)
            work.operations.append(function)
            if (trace := _trace()) is not None:
                trace.give_up("it uses PyTorch's tensors")
        signature: list[Any] = [function, _default_dtype()]
        operands: list[torch.Tensor] = []
        nodes: list[Node] = []
        try:
            generator = _describe(args, signature, operands, nodes)
            if kwargs:
                signature += kwargs
                generator = _describe(kwargs.values(), signature, operands, nodes) or generator
        except Unrepeatable:
            follow = None
        else:
            shelf = _shelf(*signature) if operands else _shelf(*signature, get_device())
            if not shelf:
                first_call(shelf, args, kwargs)
            follow = shelf[0]
        if follow is None or (result := follow(operands, nodes, generator)) is NotImplemented:
            nodes.clear()
            with without_autocast():
                return function(*args, **kwargs)
        return result

    return call


def _describe(items: Iterable[Any], signature: list[Any], operands: Any, nodes: Any) -> Any:
    """Add all that a recipe may depend on to `signature`. Returns the generator among them."""
    generator = None
    for x in items:
        kind = type(x)
        if kind is not _TENSOR and kind is not _PARAMETER:
            if kind in _PLAIN:
                signature += kind, x
                continue
            if kind is list or kind is tuple or kind is torch.Size:
                signature += list, len(x)
                _describe(x, signature, operands, nodes)
                continue
            if kind is float or kind is complex:
                # Text keeps -0.0 from 0.0, and makes NaN equal to itself.
                signature += kind, x if kind is float and x and x == x else repr(x)
                continue
            if isinstance(x, torch.Generator):
                signature.append(torch.Generator)
                generator = x
                continue
            if not isinstance(x, _TENSOR):
                raise Unrepeatable
        try:
            node, device, growth = x.untyped_storage().content
        except AttributeError:
            if x.dim() or not x.is_cpu:
                raise Unrepeatable from None
            signature += x.dtype, repr(x.item())
            continue
        signature += (
            node.shape, node.dtype, device, growth,
            x.dtype, x.shape, x.stride(), x.storage_offset(), x.is_conj(), x.is_neg(),
        )  # fmt: skip
        operands.append(x)
        nodes.append(node)
    return generator


class _LibraryFiles(dict[str, bool]):
    _folders = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, __file__))

    def __missing__(self, name: str) -> bool:
        self[name] = name.startswith(self._folders)
        return self[name]


_is_library = _LibraryFiles()


def _shows_origins() -> bool:
    """Looking for an origin takes time, so it is left out unless something will show it."""
    return bool(listeners or _has_dump() or _has_check())


def _origin() -> Origin:
    """The innermost call from outside PyTorch."""
    frame = sys._getframe(1)
    while _is_library[frame.f_code.co_filename] and frame.f_back:
        frame = frame.f_back
    return frame.f_code, frame.f_lasti, None, False


def _follower(recipe: Recipe) -> Follower:
    """A quicker function for most operators: they read their operands, and make one tensor."""
    body, reads, fixed, checks, words, device, writes, made, leaves, layout = recipe
    is_plain = not (checks or words or writes or layout) and len(made) == 1
    if body is None or not is_plain or len(body.results) > 1 or leaves[0][0] != len(reads):
        return functools.partial(_follow, recipe)
    (_, growth, nbytes), (_, dtype, shape, strides, offset) = made[0], leaves[0]
    node_shape, node_dtype = body.results[0].shape, body.results[0].dtype

    def follow(operands: Any, nodes: list[Node], generator: Any) -> torch.Tensor:
        node = Node(_COMPOSITE, inputs := (*nodes, *fixed), node_shape, node_dtype, body)
        if _shows_origins():
            node.origin = _origin()
        untrack(node)
        untrack(inputs)
        note_pending(storage := new_storage((node, device, growth), nbytes))
        return tensor_on(storage, dtype, shape, strides, offset)

    return follow


def _follow(recipe: Recipe, operands: Any, values: list[Node], generator: Any) -> Any:
    """NotImplemented if two writes go to one storage, where each would undo the other."""
    body, reads, fixed, checks, words, device, writes, made, leaves, layout = recipe
    storages: list[Storage] = [*map(_TENSOR.untyped_storage, operands)]
    if len(writes) > 1 and len({id(storages[at]) for at, _, _ in writes}) < len(writes):
        return NotImplemented
    if body is not None:
        inputs, origin = (*map(values.__getitem__, reads), *fixed), None
        if checks or _shows_origins():
            origin = _origin()
            for check in checks:
                check = check._replace(code=origin[0], offset=origin[1])
                inputs += (Node(Op.SCALAR, (), (), dtypes.int32, INDEX_CHECK, check),)
        if words:
            inputs += tuple(key_words(words, generator))
        first = body.results[0]
        whole = Node(_COMPOSITE, inputs, first.shape, first.dtype, body)
        made_nodes = [whole]
        if len(body.results) > 1:
            numbered = enumerate(body.results)
            made_nodes += [Node(_RESULT, (whole,), x.shape, x.dtype, at) for at, x in numbered]
        for node in made_nodes:
            node.origin = origin
            untrack(node)
            untrack(node.inputs)
        values += made_nodes[-len(body.results) :]
    for at, value, growth in writes:
        storages[at].content = values[value], device, growth
        note_pending(storages[at])
    for value, growth, nbytes in made:
        storages.append(storage := new_storage((values[value], device, growth), nbytes))
        note_pending(storage)
    returned = []
    for leaf in leaves:
        if type(leaf) is Placed:
            leaf = tensor_on(storages[leaf[0]], leaf[1], leaf[2], leaf[3], leaf[4])
        elif type(leaf) is Argument:
            leaf = operands[leaf[0]]
        returned.append(leaf)
    return returned[0] if layout is None else trees.unflatten(layout, iter(returned))
