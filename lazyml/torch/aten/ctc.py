"""The loss of connectionist temporal classification.

A path's *states* are the target's labels with a blank around each. One recursion over time sums the
paths that reach each state, and the same on reversed axes sums those that leave it.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from lazyml import ops
from lazyml.ops.conversion import cast
from lazyml.ops.creation import iota
from lazyml.ops.indexing import checked, gather, scatter, select_along
from lazyml.tensor.tensor import Tensor
from lazyml.torch.table import kernel, lowered


def _shifted(x: Tensor, count: int, fill: float) -> Tensor:
    return ops.pad(x, ((0, 0), (count, 0)), constant_values=fill)[:, : x.shape[1]]


def _arrivals(scores: Tensor, labels: Tensor, active: Tensor, start: Any) -> tuple[Tensor, Tensor]:
    """The log-probability of each state before each step's score is added, and after the last."""
    may_skip = labels != _shifted(labels, 2, -1)
    is_start = iota(labels.shape, 1, labels.device) == start
    state, arrivals = cast(ops.where(is_start, 0, -math.inf), scores.dtype), []
    for time in range(len(scores)):
        skipping = ops.where(may_skip, _shifted(state, 2, -math.inf), -math.inf)
        arriving = ops.logaddexp(ops.logaddexp(state, _shifted(state, 1, -math.inf)), skipping)
        arrivals.append(arriving)
        state = ops.contiguous(ops.where(active[time], arriving + scores[time], state))
    return ops.stack(arrivals), state


class _Trellis:
    """For log-probabilities (T, N, C) and padded targets (N, S)."""

    def __init__(
        self, x: Tensor, targets: Tensor, times: Tensor, counts: Tensor, blank: int
    ) -> None:
        #: Each sequence's last state, and whether it has each step.
        self.last = 2 * counts[:, None]
        self.active = iota((len(x), 1, 1), 0, x.device) < times[:, None]
        labels = ops.pad(ops.repeat(targets, 2, 1), ((0, 0), (0, 1)))
        self.number = iota(labels.shape, 1, x.device)
        labels = ops.where((self.number % 2 == 1) & (self.number < self.last), labels, blank)
        self.labels = checked(labels, x.shape[2], wrap=False)
        self.places = select_along(x, self.labels[None], 2)
        self.scores = gather(x, self.places)


def _loss(x: Tensor, targets: Tensor, times: Tensor, counts: Tensor, blank: int, _: bool) -> Any:
    paths = _Trellis(x, targets, times, counts, blank)
    arrivals, state = _arrivals(paths.scores, paths.labels, paths.active, 0)
    ends = [ops.where(paths.number == paths.last - n, state, -math.inf).max(1) for n in (0, 1)]
    return -ops.logaddexp(*ends), (arrivals + paths.scores).swapaxes(0, 1)


def _gradient(gradient: Tensor, x: Tensor, *rest: Any) -> Tensor:
    """As in PyTorch, it is that of the logits, which `log_softmax` passes on unchanged."""
    targets, times, counts, loss, reaching, blank, zero_infinity = rest
    paths = _Trellis(x, targets, times, counts, blank)
    flipped = ops.flip(paths.scores, axis=(0, 2)), paths.labels[:, ::-1], paths.active[::-1]
    leaving, _ = _arrivals(*flipped, 2 * targets.shape[1] - paths.last)
    shares = ops.exp(reaching.swapaxes(0, 1) + ops.flip(leaving, axis=(0, 2)) + loss[:, None])
    result = scatter(ops.exp(x), paths.places, -shares, "add") * gradient[:, None]
    result = ops.where(ops.isinf(loss)[:, None], 0 if zero_infinity else math.nan, result)
    return ops.where(paths.active, result, 0)


_lowered_loss = lowered(torch.ops.aten._ctc_loss.Tensor, _loss, meta=False)
_lowered_gradient = lowered(torch.ops.aten._ctc_loss_backward.Tensor, _gradient, meta=False)


def _padded(x: torch.Tensor, targets: torch.Tensor, *lengths: Any) -> list[torch.Tensor]:
    """The targets as rows, and both lengths as tensors: then a new batch needs no new recipe."""
    times, counts = (torch.as_tensor(n, dtype=torch.int32, device="cpu") for n in lengths)
    if x.dim() != 3 or not x.numel() or times.shape != x.shape[1:2] or counts.shape != times.shape:
        raise RuntimeError(
            "ctc_loss needs log_probs (T, N, C) that are not empty, and N input and target lengths"
        )
    if times.min() < 0 or times.max() > x.shape[0] or counts.min() < 0:
        raise RuntimeError(f"ctc_loss got a negative length, or an input length above {x.shape[0]}")
    longest = int(counts.max())
    if targets.shape == (int(counts.sum()),):
        places = (counts.cumsum(0) - counts)[:, None] + torch.arange(longest, device="cpu")
        targets = targets[places.clamp(max=len(targets) - 1).to(targets.device)]
    elif targets.dim() != 2 or len(targets) != len(counts) or targets.shape[1] < longest:
        raise RuntimeError(f"targets of shape {list(targets.shape)} do not fit the target lengths")
    return [part.to(x.device) for part in (targets[:, :longest], times, counts)]


@kernel("_ctc_loss _ctc_loss.Tensor")
def ctc_loss(
    x: torch.Tensor, targets: Any, times: Any, counts: Any, blank: int = 0, zero_inf: bool = False
) -> Any:
    if x.dtype not in (torch.float32, torch.float64):
        raise NotImplementedError(f"aten._ctc_loss takes float32 or float64, not {x.dtype}")
    if not 0 <= blank < x.shape[-1]:
        raise RuntimeError("blank must be in label range")
    return _lowered_loss(x, *_padded(x, targets, times, counts), blank, zero_inf)


@kernel("_ctc_loss_backward _ctc_loss_backward.Tensor")
def ctc_loss_backward(gradient: torch.Tensor, x: torch.Tensor, *rest: Any) -> Any:
    return _lowered_gradient(gradient, x, *_padded(x, *rest[:3]), *rest[3:])
