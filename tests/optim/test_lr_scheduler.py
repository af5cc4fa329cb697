import math

import pytest
import torch

import lazyml as lm

SCHEDULES = {
    "step": lambda s, o: s.StepLR(o, 3, 0.5),
    "milestones": lambda s, o: s.MultiStepLR(o, [2, 5, 5]),
    "exponential": lambda s, o: s.ExponentialLR(o, 0.9),
    "linear": lambda s, o: s.LinearLR(o, 0.2, 0.8, 6),
    "constant": lambda s, o: s.ConstantLR(o, 0.5, 4),
    "lambda": lambda s, o: s.LambdaLR(o, [lambda n: 1 / (n + 1), lambda n: 0.9**n]),
    "cosine": lambda s, o: s.CosineAnnealingLR(o, 7, 0.001),
    "restarts": lambda s, o: s.CosineAnnealingWarmRestarts(o, 3, 2, 0.001),
    "one cycle": lambda s, o: s.OneCycleLR(o, [0.5, 0.2], total_steps=20),
    "three phases": lambda s, o: s.OneCycleLR(
        o, 0.5, epochs=4, steps_per_epoch=5, anneal_strategy="linear", three_phase=True
    ),
    "sequence": lambda s, o: s.SequentialLR(
        o, [s.LinearLR(o, 0.1, total_iters=4), s.CosineAnnealingLR(o, 12)], [4]
    ),
    "plateau": lambda s, o: s.ReduceLROnPlateau(
        o, factor=0.5, patience=1, cooldown=1, min_lr=0.004
    ),
}
METRICS = [5, 4, 4, 4, 4, 3, 3.5, 3.5, 3.5, 3.5, 3.5, 2, 2, 2, 2, 2, 2, 2, 2]


def build(library, name):
    first, second = (library.zeros(1).requires_grad_() for _ in range(2))
    optimiser = library.optim.Adam([{"params": [first]}, {"params": [second], "lr": 0.01}], lr=0.1)
    return optimiser, SCHEDULES[name](library.optim.lr_scheduler, optimiser)


def settings(optimiser, scheduler, metrics):
    found = []
    for metric in metrics:
        found += [x for group in optimiser.param_groups for x in (group["lr"], *group["betas"])]
        optimiser.step()
        scheduler.step(*[metric] * ("Plateau" in type(scheduler).__name__))
    return found


@pytest.mark.parametrize("name", SCHEDULES)
def test_rates_follow_pytorch(name):
    ours, theirs = (settings(*build(library, name), METRICS) for library in (lm, torch))
    assert ours == pytest.approx(theirs, rel=1e-9)


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_resumes_from_a_file(name, tmp_path):
    first, second = build(lm, name), build(lm, name)
    settings(*first, METRICS[:8])
    lm.save(tmp_path / "state.safetensors", [part.state_dict() for part in first])
    for part, state in zip(second, lm.load(tmp_path / "state.safetensors"), strict=True):
        part.load_state_dict(state)
    assert settings(*second, METRICS[8:]) == settings(*first, METRICS[8:])


def test_warm_up_is_a_line_and_then_half_a_cosine():
    optimiser = lm.optim.SGD([lm.zeros(1).requires_grad_()], lr=2.0)
    scheduler, rates = lm.optim.lr_scheduler.WarmupCosineLR(optimiser, 2, 6), []
    for _ in range(8):
        rates.append(optimiser.lr)
        scheduler.step()
    assert rates == pytest.approx([0, 1, 2, 1 + math.sqrt(0.5), 1, 1 - math.sqrt(0.5), 0, 0])


def test_a_cycle_refuses_to_run_past_its_end():
    with pytest.raises(ValueError, match="20 steps"):
        settings(*build(lm, "one cycle"), range(21))
