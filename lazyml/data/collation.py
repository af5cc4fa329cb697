"""Turns a list of samples into a batch of tensors on the default device."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from lazyml import ops
from lazyml.runtime.registry import get_device
from lazyml.tensor.tensor import Tensor


def _is_numeric_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OUSMm"


def _like(container: Any, parts: Iterable[Any]) -> Any:
    """A container of the same kind with other values. As in PyTorch, a tuple becomes a list."""
    if isinstance(container, MutableMapping):
        result = copy.copy(container)
        result.update(zip(container, parts, strict=True))
        return result
    if isinstance(container, Mapping):
        return dict(zip(container, parts, strict=True))
    return container._make(parts) if hasattr(container, "_fields") else list(parts)


def default_convert(sample: Any) -> Any:
    """`sample` with its numeric NumPy arrays as tensors, within any lists, tuples and dicts.

    A `DataLoader` with `batch_size=None` applies it to each sample.
    """
    if isinstance(sample, Tensor) or _is_numeric_array(sample):
        return ops.asarray(sample, device=get_device())
    if isinstance(sample, Mapping):
        return _like(sample, map(default_convert, sample.values()))
    if isinstance(sample, list | tuple):
        return _like(sample, map(default_convert, sample))
    return sample


def default_collate(batch: Sequence[Any]) -> Any:
    """Make a batch from samples, by stacking their tensors, arrays and numbers on a new first axis.

    Dicts, lists and named tuples keep their structure, and plain tuples become lists. Strings are
    gathered in a list. The tensors are on the default device.

        >>> batch = data.default_collate([{"x": np.zeros(3), "y": 0}, {"x": np.ones(3), "y": 1}])
        >>> batch["x"].shape, batch["y"].tolist()
        ((2, 3), [0, 1])
    """
    if not len(batch):
        raise ValueError("cannot collate a batch with no samples")
    first = batch[0]
    if isinstance(first, str | bytes):
        return list(batch)
    if isinstance(first, Tensor) or _is_numeric_array(first):
        _require_alike("shapes", [np.shape(sample) for sample in batch])
        stacked = ops.stack(list(batch)) if isinstance(first, Tensor) else np.stack(batch)
        return ops.asarray(stacked, device=get_device())
    if isinstance(first, int | float | complex):
        return ops.asarray(list(batch))
    if isinstance(first, Mapping):
        _require_alike("keys", [set(sample) for sample in batch])
        return _like(first, (default_collate([sample[key] for sample in batch]) for key in first))
    if isinstance(first, Sequence):
        _require_alike("lengths", [len(sample) for sample in batch])
        return _like(first, map(default_collate, zip(*batch, strict=True)))
    kind = f"an array of {first.dtype}" if isinstance(first, np.ndarray) else type(first).__name__
    raise TypeError(
        f"a sample holds tensors, arrays, numbers and strings in lists and dicts, not {kind}; "
        "for anything else, give the DataLoader a collate_fn"
    )


def _require_alike(what: str, values: Sequence[Any]) -> None:
    for number, value in enumerate(values):
        if value != values[0]:
            raise ValueError(
                f"samples 0 and {number} of a batch have different {what}, {values[0]} and "
                f"{value}; to pad them, give the DataLoader a collate_fn"
            )
