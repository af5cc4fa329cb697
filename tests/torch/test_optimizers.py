import subprocess
import sys

import pytest
import torch
from torch import optim
from torch.testing import assert_close

import lazyml as lm
import lazyml.torch
from lazyml.torch import recipes
from tests.support.processes import ROOT

FUSED = {
    "adam": (optim.Adam, {"weight_decay": 0.1, "amsgrad": True, "maximize": True}),
    "adam without momentum": (optim.Adam, {"betas": (0.0, 0.9)}),
    "adamw": (optim.AdamW, {"weight_decay": 0.1}),
    "sgd": (optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    "adagrad": (optim.Adagrad, {"lr_decay": 0.1}),
}


def weights(device, dtype=torch.float32):
    """One is transposed, and one has no axes."""
    torch.manual_seed(0)
    values = torch.randn(3, 4), torch.randn(4, 3).t(), torch.randn(())
    return [x.to(device, dtype).requires_grad_() for x in values]


def loss(parameters):
    return sum((x * x.sin()).sum() for x in parameters)


@pytest.mark.parametrize("form", ["fused", "foreach"])
@pytest.mark.parametrize("name", FUSED)
def test_steps_with_a_schedule_and_clipping_agree_with_the_cpu(name, form):
    (kind, options), results = FUSED[name], []
    for device, flags in (("lazyml", {form: True}), ("cpu", {})):
        optimizer = kind(parameters := weights(device), lr=0.1, **options, **flags)
        schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for _ in range(3):
            optimizer.zero_grad(set_to_none=False)
            loss(parameters).backward()
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
            schedule.step()
        results.append(parameters)
    assert_close(*results, check_device=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_fused_step_runs_on_each_back_end(device, dtype):
    results = []
    for place in ("lazyml", "cpu"):
        weight = torch.linspace(-1, 1, 8).to(place, dtype)
        optimizer = optim.AdamW([weight], lr=torch.tensor(0.1, device=place), fused=True)
        weight.grad = torch.linspace(1, 2, 8).to(place, dtype)
        optimizer.step()
        results.append(weight.cpu())
    assert_close(*results)


@pytest.mark.parametrize("form", ["fused", "foreach"])
def test_new_numbers_need_no_new_recipe_or_kernel(form):
    optimizer = optim.AdamW(parameters := weights("lazyml"), **{form: True})
    schedule = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=20)
    for x in parameters:
        x.grad = torch.ones_like(x)
    counts = []
    for _ in range(6):
        optimizer.step()
        schedule.step()
        counts.append((recipes._shelf.cache_info().misses, lm.stats().kernels_compiled))
    assert counts[2] == counts[-1]


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("name", ["adam", "sgd", "adagrad"])
def test_grad_scaler_skips_an_overflow_and_adapts(name, fused):
    (kind, options), results = FUSED[name], []
    for device, is_fused in (("lazyml", fused), ("cpu", False)):
        optimizer = kind(parameters := weights(device), lr=0.1, fused=is_fused, **options)
        scaler, scales = torch.amp.GradScaler(device, 8.0, growth_interval=2), []
        for factor in (1, torch.inf, 1, 1, torch.nan):
            optimizer.zero_grad()
            scaler.scale(loss(parameters) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        assert scales == [8, 4, 4, 8, 4]
        results.append(parameters)
    assert_close(*results, check_device=False)


def test_fused_sgd_survives_an_overflow_in_its_first_step():
    weight = torch.ones(2, device="lazyml", requires_grad=True)
    optimizer = optim.SGD([weight], lr=0.5, momentum=0.9, fused=True)
    scaler = torch.amp.GradScaler("lazyml")
    for factor in (torch.inf, 1):
        optimizer.zero_grad()
        scaler.scale(weight.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert weight.tolist() == [0.5, 0.5]


UNEVEN = {
    "integers": lambda make: torch._foreach_add_(x := [make(2).long()], 3) or x,
    "complex": lambda make: torch._foreach_mul_(x := [make(2).cfloat()], 2j) or x,
    "broadcast": lambda make: torch._foreach_add_(x := [make(3, 2)], [make(2)], alpha=2) or x,
    "dtypes": lambda make: torch._foreach_mul_(x := [make(2), make(2).double()], 1 / 3) or x,
    "wider operand": lambda make: torch._foreach_add_(x := [make(2)], [make(2).double()]) or x,
    "devices": lambda make: torch._foreach_mul_(x := [make(2), torch.ones(2)], 3) or x,
    "one storage": lambda make: torch._foreach_add_(x := [*make(2, 2)], 1) or x,
    "zeros": lambda make: torch._foreach_div_(x := [make(1), make(1)], [0.0, -0.0]) or x,
    "twice": lambda make: torch._foreach_mul_(x := [make(2)] * 2, 3) or x,
}


@pytest.mark.parametrize("name", UNEVEN)
def test_uneven_lists_agree_with_the_cpu(name):
    results = [UNEVEN[name](lambda *n, d=d: torch.ones(n, device=d)) for d in ("lazyml", "cpu")]
    assert_close(*results, check_device=False, rtol=0, atol=0)


@pytest.mark.parametrize("write", [torch._foreach_zero_, lambda x: torch._foreach_mul_(x, 2)])
def test_autograd_notices_a_write_to_a_list(write):
    for _ in range(2):
        x = torch.ones(2, device="lazyml", requires_grad=True)
        y = (x * x).sum()
        with torch.no_grad():
            write([x])
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.backward()


@pytest.mark.slow
def test_pytorchs_database_of_optimisers_passes():
    command = [sys.executable, ROOT / "tools/torch-check", "optimizers"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    *failures, counts = done.stdout.splitlines()
    assert [line.split()[:2] for line in failures] == [["raises", "SparseAdam:"]]
    assert counts.endswith("passes 14, raises 1")
