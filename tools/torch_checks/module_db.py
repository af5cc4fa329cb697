"""Judges the samples of one module in PyTorch's module database."""

from __future__ import annotations

import copy
import functools
import warnings
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence
from torch.testing._internal.common_modules import module_db

import lazyml.torch  # noqa: F401
from tools.torch_checks.calls import DEVICE, upstream
from tools.torch_checks.comparing import (
    mapped,
    on_cpu,
    recorded,
    require,
    require_alike,
    require_close,
    tensors,
)
from tools.torch_checks.outcomes import Outcome, Verdict

ENTRIES: dict[str, Any] = {x.name.removeprefix("nn."): x for x in module_db}

#: Whether a module is training, and whether gradients are taken.
_MODES = {"training": (True, True), "evaluation": (False, True), "no_grad": (False, False)}


def check(name: str) -> Outcome:
    outcome, entry = Outcome(name), ENTRIES[name]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for mode, (training, gradients) in _MODES.items():
            if not (gradients or entry.train_and_eval_differ):
                continue
            torch.manual_seed(0)
            samples = entry.module_inputs_func(entry, "cpu", torch.float32, gradients, training)
            for number, sample in enumerate(samples):
                place = f"{mode}, sample {number} {sample.desc}"
                with recorded(outcome, place), torch.set_grad_enabled(gradients):
                    _judge(entry, sample, training, outcome)
    return outcome


def _judge(entry: Any, sample: Any, training: bool, outcome: Outcome) -> None:
    built, given = sample.constructor_input, sample.forward_input
    module = entry.module_cls(*built.args, **built.kwargs).float().train(training)
    inputs = given.args, given.kwargs
    if entry.is_lazy:  # a first call on the device makes the parameters, and draws their values
        module.to(DEVICE)(*_moved(given.args, DEVICE))
        module.cpu()
    state = torch.get_rng_state()
    theirs = _observe(module, inputs, "cpu")
    is_random = not torch.equal(state, torch.get_rng_state())
    outcome.samples += 1
    ours = _observe(module, inputs, DEVICE)
    precise = functools.cache(lambda: _observe(module, inputs, "cpu", torch.float64))
    for part, expected in theirs.items():
        if is_random:
            require_alike(ours[part], expected, part)
        else:
            require_close(ours[part], expected, part, lambda part=part: precise()[part])
    outcome.add(Verdict.PASSES)


def _moved(x: Any, device: str, dtype: torch.dtype | None = None) -> Any:
    """Copies of the tensors in `x`, each a leaf. One that occurs twice still does."""
    copies = {}
    for y in tensors(x):
        moved = y.detach().to(device, dtype if y.is_floating_point() else None, copy=True)
        copies[id(y)] = moved.requires_grad_(y.requires_grad)
    for part in x if isinstance(x, tuple) else ():
        if isinstance(part, PackedSequence):
            copies[id(part.batch_sizes)] = part.batch_sizes
    return mapped(lambda y: copies.get(id(y), y), x)


def _observe(
    module: torch.nn.Module, inputs: Any, device: str, dtype: torch.dtype | None = None
) -> dict[str, Any]:
    module = copy.deepcopy(module).to(device, dtype)
    *args, kwargs = _moved((*inputs[0], inputs[1]), device, dtype)
    variables = [x for x in (*tensors((args, kwargs)), *module.parameters()) if x.requires_grad]
    results = module(*args, **kwargs)
    outputs = [x for x in tensors(results) if x.is_floating_point()]
    require(all(x.device.type == device for x in outputs), "a result is on another device")
    if outputs := [x for x in outputs if x.requires_grad and torch.is_grad_enabled()]:
        torch.autograd.backward(outputs, upstream(outputs))
    gradients = [x.grad for x in variables]
    return on_cpu({"result": results, "gradient": gradients, "state": dict(module.state_dict())})
