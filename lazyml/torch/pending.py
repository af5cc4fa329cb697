"""Decides when the work on PyTorch's tensors runs.

It always runs together: every storage that is alive and has a new value gets that value. So a loop
that does the same in each round meets the same graphs, and pending work never keeps more alive than
eager work would. The occasions are:

- a read, `synchronize`, and the end of an optimiser's step;
- the first operation with gradients on after a backward pass. In one plan, the passes of several
  batches would keep all their activations at once;
- an upload, when earlier ones have brought much data that pending work may be holding;
- very many operations without any of these. As in `tensor/pending.py`, the cut waits for a
  landmark, so that the pieces of a loop are alike.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Hashable
from contextvars import ContextVar
from typing import Any

import torch

from lazyml.errors import CompileError, DeviceLimitError, OutOfMemoryError
from lazyml.ir.node import Node
from lazyml.runtime.device import Device
from lazyml.runtime.lock import lock
from lazyml.tensor.pending import LIMIT, PIECE
from lazyml.tensor.realize import realize_nodes

_UPLOADED_BYTES = 256 << 20

#: Whether operations are working on stand-ins, to make a recipe. Nothing is listed or run then.
recording: ContextVar[bool] = ContextVar("recording", default=False)


class _Work:
    def __init__(self) -> None:
        #: The storages that have been given a value since the last run, and what gave them.
        self.storages: list[weakref.ref[Any]] = []
        self.operations: list[Hashable] = []
        #: The number of operations at which `review` must be called.
        self.due = LIMIT
        self._landmark: Hashable = None
        self._overdue: int | None = None
        self._uploaded = 0
        self._has_backward = False

    def run(self) -> None:
        """Start all of it. After an error, what has not run is left to the reads that need it."""
        if recording.get():
            return
        with lock:
            count = len(self.storages)  # other threads may be adding to it
            by_device = _live_nodes(self.storages[:count])
            del self.storages[:count], self.operations[:]
            self.due, self._overdue, self._uploaded = LIMIT, None, 0
            self._has_backward = False
            for device, nodes in by_device.items():
                realize_nodes(nodes, device)

    def run_unasked(self) -> None:
        """Work that cannot run says so when it is read, and not at another tensor's operation."""
        try:
            self.run()
        except (CompileError, DeviceLimitError, OutOfMemoryError):
            return

    def review(self, newest: Hashable) -> None:
        """Cut the work before the operation `newest`, if this is the place."""
        if self._has_backward and len(self.operations) < LIMIT:
            if torch.is_grad_enabled():
                self.run_unasked()
            return
        if self._overdue is None:
            counts = Counter(self.operations)
            recurring = [operation for operation, count in counts.items() if count > 1]
            if self._landmark not in recurring:
                self._landmark = min(recurring, key=counts.__getitem__, default=None)
            self._overdue = len(self.operations) + LIMIT
        if self._landmark in (None, newest) or len(self.operations) >= self._overdue:
            self.run_unasked()
            self.due = PIECE

    def after_backward(self) -> None:
        if self.operations and not recording.get():
            self._has_backward, self.due = True, 0

    def before_graph(self) -> None:
        """A compiled forward pass runs with gradients off, so `review` would not know it."""
        if self._has_backward:
            self.run_unasked()

    def before_upload(self, nbytes: int) -> None:
        if self._uploaded > _UPLOADED_BYTES:
            self.run_unasked()
        self._uploaded += nbytes


def _live_nodes(storages: list[weakref.ref[Any]]) -> dict[Device, list[Node]]:
    nodes: dict[Device, list[Node]] = {}
    for reference in storages:
        if (storage := reference()) is not None:
            node, device, _ = storage.content
            nodes.setdefault(device, []).append(node)
    return nodes


work = _Work()
