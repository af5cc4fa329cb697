"""An Adam step of a 784-256-128-10 MLP on a batch of 128."""

from __future__ import annotations

from collections.abc import Callable

import torch

import lazyml as lm
from tools.benchmarks.timing import (
    Result,
    check,
    copy_weights,
    from_torch,
    graphed,
    random_pair,
    time_ours,
    time_torch,
)


def _model(nn):
    layers = (nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10))
    return nn.Sequential(*layers)


def _step(model, optimiser, functional) -> Callable:
    def step(inputs, labels):
        optimiser.zero_grad()
        loss = functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimiser.step()
        return loss.detach()

    return step


def _steps(capture: bool) -> tuple[Callable, Callable]:
    mine, other = _model(lm.nn), _model(torch.nn).cuda()
    copy_weights(mine, other)
    (x, other_x), other_y = random_pair(128, 784), torch.randint(10, (128,), device="cuda")
    y = from_torch(other_y)
    ours = _step(mine, lm.optim.Adam(mine.parameters()), lm.nn.functional)
    ours = lm.capture(ours) if capture else ours
    adam = torch.optim.Adam(other.parameters(), fused=True, capturable=True)
    theirs = _step(other, adam, torch.nn.functional)
    for _ in range(3):
        check(ours(x, y), theirs(other_x, other_y), 1e-3)
    return lambda: ours(x, y), lambda: theirs(other_x, other_y)


def captured() -> Result:
    ours, theirs = _steps(capture=True)
    return Result(time_ours(ours, 200), time_torch(graphed(theirs), 200))


def plain() -> Result:
    ours, theirs = _steps(capture=False)
    return Result(time_ours(ours), time_torch(theirs))
