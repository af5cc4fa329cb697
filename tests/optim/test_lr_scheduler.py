import math

import pytest
import torch

import lazyml as lm

SCHEDULES = {
    "step": lambda s, o, **k: s.StepLR(o, 3, 0.5, **k),
    "milestones": lambda s, o, **k: s.MultiStepLR(o, [2, 5, 5], **k),
    "exponential": lambda s, o, **k: s.ExponentialLR(o, 0.9, **k),
    "linear": lambda s, o, **k: s.LinearLR(o, 0.2, 0.8, 6, **k),
    "constant": lambda s, o, **k: s.ConstantLR(o, 0.5, 4, **k),
    "lambda": lambda s, o, **k: s.LambdaLR(o, [lambda n: 1 / (n + 1), lambda n: 0.9**n], **k),
    "cosine": lambda s, o, **k: s.CosineAnnealingLR(o, 7, 0.001, **k),
    "restarts": lambda s, o, **k: s.CosineAnnealingWarmRestarts(o, 3, 2, 0.001, **k),
    "one cycle": lambda s, o, **k: s.OneCycleLR(o, [0.5, 0.2], total_steps=20, **k),
    "three phases": lambda s, o, **k: s.OneCycleLR(
        o, 0.5, epochs=4, steps_per_epoch=5, anneal_strategy="linear", three_phase=True, **k
    ),
    "sequence": lambda s, o, **k: s.SequentialLR(
        o, [s.LinearLR(o, 0.1, total_iters=4), s.CosineAnnealingLR(o, 12)], [4], **k
    ),
    "plateau": lambda s, o, **k: s.ReduceLROnPlateau(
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


def resumed(library, name, steps, last_epoch):
    """A new optimiser with the state that `steps` epochs leave, and a new scheduler for it."""
    first, (optimiser, _) = build(library, name), build(library, name)
    settings(*first, range(steps))
    optimiser.load_state_dict(first[0].state_dict())
    return optimiser, SCHEDULES[name](library.optim.lr_scheduler, optimiser, last_epoch=last_epoch)


@pytest.mark.parametrize("name", [name for name in SCHEDULES if name != "plateau"])
def test_last_epoch_goes_on_as_the_unbroken_run_of_pytorch(name):
    whole = settings(*build(torch, name), range(19))
    for done in range(1, 19):
        rest = settings(*resumed(lm, name, done, done - 1), range(done, 19))
        assert rest == pytest.approx(whole[-len(rest) :], rel=1e-9), done


@pytest.mark.parametrize("name", ["step", "milestones", "constant"])
def test_an_optimiser_saved_before_the_schedulers_step_misses_no_jump(name):
    whole = settings(*build(torch, name), range(19))
    for epoch in range(18):
        rest = settings(*resumed(lm, name, epoch, epoch), range(epoch + 1, 19))
        assert rest == pytest.approx(whole[-len(rest) :], rel=1e-9), epoch


def test_last_epoch_keeps_what_other_schedulers_and_hands_did_to_the_rate():
    optimiser, _ = build(lm, "step")
    optimiser.param_groups[0]["lr"] = 0.07
    for name in ("step", "exponential", "linear", "cosine"):
        SCHEDULES[name](lm.optim.lr_scheduler, optimiser, last_epoch=2)
    assert optimiser.param_groups[0]["lr"] == 0.07
