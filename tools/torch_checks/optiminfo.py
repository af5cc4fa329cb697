"""Judges the inputs of one optimiser in PyTorch's database."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch.testing._internal.common_optimizers import optim_db

import lazyml.torch  # noqa: F401
from tools.torch_checks.comparing import MismatchError, mapped, on_cpu, require_close, tensors
from tools.torch_checks.outcomes import Outcome, Verdict

ENTRIES = {entry.optim_cls.__name__: entry for entry in optim_db}

_STEPS = 7  # RAdam changes its rule at the sixth
#: Muon takes only matrices, and works on them in bfloat16.
_SHAPES = ((3, 4), (5, 2))


def check(name: str) -> Outcome:
    outcome, entry = Outcome(name), ENTRIES[name]
    for sample in entry.optim_inputs_func("cuda"):
        for flags, dtype in _implementations(entry, sample.kwargs):
            outcome.samples += 1
            where = f"{sample.desc}, {dtype}, {flags}"
            try:
                _compare(entry, sample.kwargs, flags, dtype)
                outcome.add(Verdict.PASSES)
            except MismatchError as error:
                outcome.add(Verdict.WRONG, error.args[0], f"{where}\n{error.args[1]}")
            except NotImplementedError as error:
                outcome.add(Verdict.RAISES, str(error), where)
            except Exception as error:
                outcome.add(Verdict.ERROR, repr(error), f"{where}\n{traceback.format_exc(-4)}")
    return outcome


def _implementations(entry: Any, options: dict[str, Any]) -> Iterator[tuple[Any, torch.dtype]]:
    for chosen in (None, *entry.supported_impls):
        flags = {name: name == chosen for name in entry.supported_impls}
        yield flags, torch.float32
        if entry.supports_complex and chosen in (None, "foreach") and not options:
            yield flags, torch.complex64


def _compare(entry: Any, options: dict[str, Any], flags: Any, dtype: torch.dtype) -> None:
    """The CPU has no capturable steps, so it takes the plainest form of the same settings."""
    plain = mapped(lambda x: x.item() if isinstance(x, torch.Tensor) else x, options)
    plain.pop("capturable", None)
    place = "lazyml" if options.get("capturable") else "cpu"
    options = mapped(lambda x: x.to(place) if isinstance(x, torch.Tensor) else x, options)
    ours = _train(entry, options | flags, "lazyml", dtype, dtype)
    theirs = _train(entry, plain, "cpu", dtype, dtype)
    wide = torch.promote_types(dtype, torch.float64)
    precise = functools.partial(_train, entry, plain, "cpu", dtype, wide)
    if entry.optim_cls.__name__ == "Muon":
        ours, theirs = (mapped(torch.Tensor.bfloat16, x) for x in (ours, theirs))
    require_close(ours, theirs, "change or state", precise)


def _train(
    entry: Any, options: dict[str, Any], device: str, drawn: torch.dtype, dtype: torch.dtype
) -> list[torch.Tensor]:
    """How far each parameter has moved, with the largest move as the unit, and then its state."""
    torch.manual_seed(0)
    starts = [torch.randn(shape, dtype=drawn).to(dtype) / 8 for shape in _SHAPES]
    weights = [x.to(device, copy=True) for x in starts]
    # A step of L-BFGS is itself a loop, which needs the same function throughout.
    iterates = entry.step_requires_closure
    optimizer = entry.optim_cls(weights, **options, **({"max_iter": 3} if iterates else {}))

    def closure(goals: list[torch.Tensor]) -> torch.Tensor:
        """A sum of squares, with another curvature for each parameter."""
        losses = []
        for curvature, (weight, goal) in enumerate(zip(weights, goals, strict=True), 1):
            gradient = curvature * (weight - goal)
            weight.grad = gradient.to_sparse() if entry.only_supports_sparse_grads else gradient
            losses.append(gradient.abs().square().sum() / (2 * curvature))
        return torch.stack(losses).sum()

    for step in range(2 if iterates else _STEPS):
        if not (iterates and step):
            goals = [torch.randn(shape, dtype=drawn).to(device, dtype) for shape in _SHAPES]
        optimizer.step(functools.partial(closure, goals))
    moves = [x.cpu() - start for x, start in zip(weights, starts, strict=True)]
    unit = max(x.abs().max().item() for x in moves)
    # L-BFGS keeps a history whose length depends on rounding.
    states = [] if iterates else [optimizer.state[x] for x in weights]
    state = tensors([dict(sorted(x.items())) for x in on_cpu(states)])
    return [*(x / unit for x in moves), torch.tensor(unit, dtype=dtype).log(), *state]
