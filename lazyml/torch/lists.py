"""Updates lists of tensors, as optimisers do, in one `repeatable` call.

Its numbers change at every step. They are passed as tensors, so that one recipe serves all steps.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lazyml.ir import dtypes
from lazyml.ops.conversion import cast
from lazyml.runtime.device import Device
from lazyml.tensor.building import scalar
from lazyml.tensor.tensor import Tensor
from lazyml.torch import private, storages
from lazyml.torch.dtypes import ours
from lazyml.torch.lowering import building, require_writable
from lazyml.torch.recipes import Function, repeatable

#: Takes an element of each list, and the settings. Returns the new values of the first elements,
#: with None for those that stay. Halves come as float32, and settings in the same dtype.
Formula = Callable[..., Sequence[Tensor | None]]


class UnevenListsError(RuntimeError):
    """The tensors are not all real floats of one dtype on our device, in matching shapes."""


def apply_to_lists(formula: Formula, lists: Sequence[Sequence[Any]], **settings: Any) -> None:
    """A list has tensors or numbers. A setting is a number, a tensor with one, a bool or None."""
    if not lists[0]:
        return
    first = lists[0][0]
    if not storages.is_ours(first) or any(len(items) != len(lists[0]) for items in lists):
        raise UnevenListsError("the lists must have one length, and be on one device")
    device = storages.content_of(first.untyped_storage())[1]
    make = functools.partial(_on_device, first.dtype, device)
    make_once = functools.cache(make)

    def on_device(number: Any) -> torch.Tensor:
        return make_once(number) if number else make(number)  # the two zeros are one key

    lists = [x if isinstance(x[0], torch.Tensor) else [*map(on_device, x)] for x in lists]
    for name, x in settings.items():
        x = x.item() if isinstance(x, torch.Tensor) and x.is_cpu else x
        settings[name] = on_device(x) if type(x) in (int, float, complex) else x
    _for_lists(formula)(*lists, **settings)


def _on_device(like: torch.dtype, device: Device, number: Any) -> torch.Tensor:
    if isinstance(number, complex):
        raise UnevenListsError("the numbers must be real")
    dtype = torch.float64 if like is torch.float64 else torch.float32
    storage = storages.holding(scalar(number, ours(dtype), device))
    return private.tensor_on(storage, dtype, (), (), 0)


@functools.cache
def _for_lists(formula: Formula) -> Function:
    name = "an optimiser's step"
    update = repeatable(functools.partial(_update, formula), name)

    def update_all(*lists: list[torch.Tensor], **settings: Any) -> None:
        rows = list(zip(*lists, strict=True))
        for row in rows:
            _require_even(row, rows[0][0].dtype)
        for row in rows:
            update(*row, **settings)

    return repeatable(update_all, name)


def _require_even(row: Sequence[torch.Tensor], dtype: torch.dtype) -> None:
    fits = all(storages.is_ours(x) and x.is_floating_point() for x in row)
    if not fits or row[0].dtype != dtype or any(x.dim() and x.shape != row[0].shape for x in row):
        found = ", ".join(f"{x.dtype} {list(x.shape)} on {x.device}" for x in row)
        raise UnevenListsError(f"expected floats of one shape on lazyml, first {dtype}: {found}")
    require_writable(row[0])


def _update(formula: Formula, *tensors: torch.Tensor, **settings: Any) -> None:
    dtype = dtypes.float64 if tensors[0].dtype is torch.float64 else dtypes.float32
    with building(storages.content_of(tensors[0].untyped_storage())[1]):
        for name, x in settings.items():
            if isinstance(x, torch.Tensor):
                settings[name] = cast(storages.value_of(x), dtype).reshape(())
        results = formula(*(cast(storages.value_of(x), dtype) for x in tensors), **settings)
        for tensor, value in zip(tensors, results, strict=False):
            if value is not None:
                storages.write(tensor, value)
