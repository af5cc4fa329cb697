"""Makes batches from a data set. The main process and the workers run the same code."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lazyml.data.collation import default_collate, default_convert
from lazyml.data.datasets import IterableDataset, Subset, TensorDataset
from lazyml.data.samplers import batches


class Exhausted:
    """The class itself stands in for a batch when a stream has ended."""


@dataclass
class Fetcher:
    dataset: Any
    collate: Callable[[Any], Any]
    #: Whether a task is a list of indices, and not one index.
    batched: bool
    #: For a stream, which has no sampler to form its batches.
    batch_size: int | None
    drop_last: bool

    def epoch(self) -> Callable[[Any], Any]:
        """A function from each task of one epoch to its batch."""
        if not isinstance(self.dataset, IterableDataset):
            return self._fetch
        stream = self._stream()
        return lambda _: next(stream, Exhausted)

    def _stream(self) -> Iterator[Any]:
        size = self.batch_size
        for item in batches(self.dataset, size, self.drop_last) if size else self.dataset:
            yield self.collate(item)

    def _fetch(self, task: Any) -> Any:
        if not self.batched:
            return self.collate(self.dataset[task])
        dataset, indices = _under_subsets(self.dataset, task)
        if self.collate is default_collate and _is_plain(dataset):
            # One gather for each tensor, and not a view for each sample.
            return default_convert(dataset[np.asarray(indices)])
        if fetch_many := getattr(dataset, "__getitems__", None):
            return self.collate(fetch_many(indices))
        return self.collate([dataset[index] for index in indices])


def _under_subsets(dataset: Any, indices: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
    while type(dataset) is Subset:
        dataset, indices = dataset.dataset, [dataset.indices[at] for at in indices]
    return dataset, indices


def _is_plain(dataset: Any) -> bool:
    return type(dataset) is TensorDataset and all(
        not isinstance(x, np.ndarray) or x.dtype.kind in "biuf" for x in dataset.tensors
    )
