"""Judges the samples of one name in PyTorch's OpInfo database."""

from __future__ import annotations

import gc
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch.testing._internal import common_methods_invocations as database

import lazyml.torch  # noqa: F401
from tools.torch_checks import properties
from tools.torch_checks.calls import DEVICE, Call, Observed
from tools.torch_checks.comparing import mapped, recorded, require, tensors
from tools.torch_checks.outcomes import Outcome, Verdict

#: The variants of each name.
ENTRIES: dict[str, list[Any]] = {}
for _entry in sorted(database.op_db, key=lambda entry: entry.name):
    ENTRIES.setdefault(_entry.name, []).append(_entry)

gc.freeze()  # or each full collection would walk the whole database

#: So many samples of each variant are also tried in place and with `out=`.
_OTHER_FORMS = 2


def check(name: str, dtype_name: str = "float32", limit: int | None = None) -> Outcome:
    outcome, dtype = Outcome(name), getattr(torch, dtype_name)
    # The wrapper restores the generator, and would so hide that a call is random.
    unseeded = mock.patch.object(database, "wrapper_set_seed", lambda f, *a, **k: f(*a, **k))
    with warnings.catch_warnings(), unseeded:
        warnings.simplefilter("ignore")
        for entry in ENTRIES[name]:
            if dtype in entry.supported_dtypes("cpu"):
                _check_variant(entry, dtype, limit, outcome)
    return outcome


def _check_variant(entry: Any, dtype: torch.dtype, limit: int | None, outcome: Outcome) -> None:
    differentiable = entry.supports_autograd and dtype in entry.supported_backward_dtypes("cpu")
    torch.manual_seed(0)
    try:
        samples = list(entry.sample_inputs("cpu", dtype, differentiable, set_seed=False))
    except (AssertionError, RuntimeError):  # a few exist only for CUDA
        return
    numbers = _spread(list(range(len(samples))), limit)
    in_other_forms = _spread([x for x in numbers if not samples[x].broadcasts_input], _OTHER_FORMS)
    for number in numbers:
        sample = samples[number]
        args = sample.input, *sample.args
        call = Call(entry.op, args, sample.kwargs, sample.output_process_fn_grad)
        call = properties.prepared(entry.name, call)
        place = f"{entry.full_name}, sample {number}: {sample.summary()[12:-1]}"
        with recorded(outcome, place):
            expected = _judge(entry.name, call, outcome)
            if expected is not None and number in in_other_forms:
                for form, other in _other_forms(entry, call, expected):
                    with recorded(outcome, place, form):
                        _judge(entry.name, other, outcome, gradients=False)


def _spread(items: list[int], count: int | None) -> list[int]:
    """So many of them, from the last one down. First samples tend to be trivial."""
    if count is None or count >= len(items):
        return items
    return [items[-1 - at * len(items) // count] for at in reversed(range(count))]


def _judge(name: str, call: Call, outcome: Outcome, gradients: bool = True) -> Observed | None:
    """Returns what the CPU did, or None if it refuses the call."""
    state = torch.get_rng_state()
    try:
        theirs = call.observe("cpu", gradients=gradients)
    except Exception:
        if gradients:
            return _judge(name, call, outcome, gradients=False)
        outcome.refused += 1
        return None
    is_random = not torch.equal(state, torch.get_rng_state())
    outcome.samples += 1
    ours = call.observe(DEVICE, gradients=gradients)
    judge = (properties.RANDOM if is_random else properties.NOT_UNIQUE).get(name)
    if is_random and judge is None:
        outcome.add(Verdict.UNJUDGED, "it is random")
    else:
        (judge or Call.compare)(call, ours, theirs)
        outcome.add(Verdict.PASSES)
    return theirs


def _other_forms(entry: Any, call: Call, expected: Observed) -> Iterator[tuple[str, Call]]:
    def in_place(x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        returned = entry.inplace_variant(x, *args, **kwargs)
        require(returned is x, "it returns another tensor")
        return x

    if entry.inplace_variant is not None and isinstance(call.args[0], torch.Tensor):
        yield " in place", replace(call, function=in_place)
    if entry.supports_out and tensors(expected.results):
        out = mapped(torch.ones_like, expected.results)
        yield " with out=", call.changed(out=tuple(out) if isinstance(out, tuple) else out)
