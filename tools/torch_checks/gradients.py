"""Compares a model's loss and all its gradients on our device with the CPU's, in float32.

A tensor agrees if no element is off by more than 1e-4 of its largest. Rounding alone can exceed
that: a gradient may be zero but for rounding, or a ReLU's input all but zero. So a tensor also
agrees if it is off by at most four times as much as the CPU's own result moves when the weights are
nudged in their last few bits. A model that needs over 1% of its largest gradient in this way is
not judged; that includes those that draw random numbers even in evaluation mode.

PyTorch leaves open which of equal elements `topk` takes. Here the CPU takes the first, as we do.
"""

from __future__ import annotations

import contextlib
import copy
import importlib
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

import torch

import lazyml.torch  # noqa: F401
from tools.torch_checks.outcomes import Outcome, Verdict

_TOLERANCE = 1e-4
_NUDGE, _NUDGED_RUNS, _MARGIN, _MOST_ROUNDING = 2**-21, 16, 4, 1e-2

Inputs = dict[str, Any]
#: The loss, and each parameter's gradient.
Results = dict[str, torch.Tensor]


def check(name: str, compiled: bool = False) -> Outcome:
    """`name` is a library and one of its models, as in `transformers/bert`."""
    outcome = Outcome(name)
    try:
        model, inputs, expected = _first_that_runs(name)
    except Exception as error:
        outcome.failures[Verdict.NO_SAMPLES, _summary(error)] = ""
        return outcome
    outcome.samples = 1
    try:
        actual = results(model, inputs, "lazyml", compiled)
    except Exception as error:
        verdict = Verdict.RAISES if isinstance(error, NotImplementedError) else Verdict.ERROR
        outcome.add(verdict, _summary(error), traceback.format_exc(-8))
    else:
        outcome.add(*judge(model, inputs, expected, actual))
    return outcome


def judge(
    model: torch.nn.Module, inputs: Inputs, expected: Results, actual: Results
) -> tuple[Verdict, str]:
    if unlike := expected.keys() ^ actual.keys():
        return Verdict.WRONG, f"only one device gives {min(unlike)} a gradient"
    sizes = {name: x.abs().max().item() for name, x in expected.items()}
    errors = {name: _distance(actual[name], x) for name, x in expected.items()}
    doubts = [name for name in expected if not errors[name] <= _TOLERANCE * sizes[name]]
    moved = dict.fromkeys(doubts, 0.0)
    for _ in range(_NUDGED_RUNS):
        if all(errors[name] <= _MARGIN * moved[name] for name in doubts):
            break
        run = results(_nudged(model), inputs, "cpu")
        moved = {k: max(x, _distance(run.get(k, 0), expected[k])) for k, x in moved.items()}
    largest = max(size for name, size in sizes.items() if name != "loss")
    verdict = Verdict.PASSES, ""
    for name, moves in moved.items():
        facts = f"{name} reaches {sizes[name]:.2g} and is off by {errors[name]:.2g}"
        if not errors[name] <= _MARGIN * moves:
            return Verdict.WRONG, f"{facts}; the CPU's moves by {moves:.2g}"
        if errors[name] > _MOST_ROUNDING * (sizes[name] if name == "loss" else largest):
            verdict = Verdict.UNJUDGED, f"{facts}, but the CPU's moves by {moves:.2g}"
    return verdict


def _distance(x: torch.Tensor | float, y: torch.Tensor) -> float:
    return (x - y).abs().max().item()


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


def _first_that_runs(name: str) -> tuple[torch.nn.Module, Inputs, Results]:
    library, _, name = name.partition("/")
    torch.manual_seed(0)
    error: Exception = ValueError("no inputs are known for it")
    for model, inputs in importlib.import_module(f"{__package__}.tiny_{library}").candidates(name):
        ready = _prepared(model)
        try:
            expected = results(ready, inputs, "cpu")
        except Exception as refusal:
            error = refusal
            continue
        if all(x.isfinite().all() for x in expected.values()):
            return ready, inputs, expected
        error = ValueError("the CPU's results are not finite")
    raise error


@torch.no_grad()
def _prepared(model: torch.nn.Module) -> torch.nn.Module:
    """Dropout is off, and batch norms train. No weight is zero, as that would hide gradients."""
    model = copy.deepcopy(model).eval()
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm1d | torch.nn.BatchNorm2d):
            module.train()
    for weight in model.parameters():
        if weight.is_floating_point():
            weight.add_(torch.randn_like(weight), alpha=0.05)
    return model


@torch.no_grad()
def _nudged(model: torch.nn.Module) -> torch.nn.Module:
    model = copy.deepcopy(model)
    for weight in model.parameters():
        if weight.is_floating_point():
            weight.mul_(1 + _NUDGE * torch.randn_like(weight))
    return model


def results(model: torch.nn.Module, inputs: Inputs, device: str, compiled: bool = False) -> Results:
    model = copy.deepcopy(model).to(device)
    if compiled:
        torch.compiler.reset()
        model.compile(backend="lazyml")
    with _FirstOfEquals() if device == "cpu" else contextlib.nullcontext():
        loss = _loss(model(**{name: x.to(device, copy=True) for name, x in inputs.items()}))
    loss.backward()
    found = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    found = {name: x for name, x in {"loss": loss.detach(), **found}.items() if x.numel()}
    if strays := [name for name, x in found.items() if x.device.type != device]:
        raise RuntimeError(f"{strays[0]} is not on the {device} device")
    return {name: x.cpu() for name, x in found.items()}


class _FirstOfEquals(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_topk = function in (torch.topk, torch.Tensor.topk)
        return (_stable_topk if is_topk else function)(*args, **kwargs or {})


def _stable_topk(
    input: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    ranking = input.sort(dim=dim, descending=largest, stable=True)
    return torch.return_types.topk([x.narrow(dim, 0, k) for x in ranking])


def _loss(output: Any) -> torch.Tensor:
    """The model's own, or the distance of all its outputs from a fixed pattern."""
    if isinstance(output, Mapping) and output.get("loss") is not None:
        return output["loss"].mean()
    terms = []
    for x in _differentiable(output):
        target = torch.arange(x.numel(), dtype=torch.float32).cos().view(x.shape)
        terms.append((x - target.to(x.device)).square().mean())
    return torch.stack(terms).sum()


def _differentiable(x: Any) -> Iterator[torch.Tensor]:
    if isinstance(x, Mapping | list | tuple):
        for item in x.values() if isinstance(x, Mapping) else x:
            yield from _differentiable(item)
    elif isinstance(x, torch.Tensor) and x.requires_grad and x.numel():
        yield x
