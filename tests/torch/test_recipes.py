"""Repeated calls give what first calls do, and steady loops make no new plans."""

import copy
import gc
import inspect
import math
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import lazyml as lm
import lazyml.torch
from lazyml.torch import pending
from lazyml.torch.recipes import repeatable
from tests.support.plans import counting_plans


def test_numbers_that_compare_equal_are_told_apart():
    x = torch.tensor([1, 2], dtype=torch.int32)
    for number in (0.0, -0.0, 1, 1.0, True, math.nan, math.nan, torch.tensor(2), torch.tensor(2.0)):
        found, wanted = (x.to("lazyml") * number).cpu(), x * number
        torch.testing.assert_close(found, wanted, equal_nan=True)
        assert torch.equal(found.signbit(), wanted.signbit())


def test_the_default_dtype_is_followed():
    x = torch.arange(3, device="lazyml")
    assert (x / 2).dtype is torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert (x / 2).dtype is torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_call_with_one_tensor_twice_serves_one_with_two():
    x, y = torch.ones(3, device="lazyml"), torch.full((3,), 5.0, device="lazyml")
    assert (x + x).tolist() == [2] * 3
    assert (x + y).tolist() == [6] * 3


def test_two_writes_to_one_storage_both_count():
    def statistics(device):
        both = torch.ones(4, device=device)
        x = torch.arange(6.0, device=device).view(3, 2)
        nn.functional.batch_norm(x, both[:2], both[2:], training=True)
        return both.cpu()

    torch.testing.assert_close(statistics("lazyml"), statistics("cpu"))


def test_results_of_one_recipe_share_nothing():
    first, second = (torch.zeros(3, device="lazyml") for _ in range(2))
    third = second.clone()
    torch.lazyml.synchronize()
    first += 1
    second += 2
    assert [x.tolist()[0] for x in (first, second, third, torch.zeros(3, device="lazyml"))] == [
        1,
        2,
        0,
        0,
    ]


def test_each_call_names_its_own_line_for_a_bad_index():
    x = torch.ones(3, device="lazyml")
    good = x[torch.tensor([2], device="lazyml")]
    bad, line = x[torch.tensor([3], device="lazyml")], inspect.currentframe().f_lineno
    assert good.tolist() == [1]
    with pytest.raises(IndexError, match=rf"aten\.index.*test_recipes.py, line {line},"):
        bad.cpu()


def test_a_missing_operator_raises_with_its_name():
    x = torch.ones(2, 2, device="lazyml")
    with pytest.raises(NotImplementedError, match="_fake_quantize_learnable_per_tensor"):
        torch.ops.aten._fake_quantize_learnable_per_tensor_affine(x, x[0, :1], x[0, :1], 0, 9)


def test_tensors_of_two_devices_are_refused():
    x = torch.ones(2, device="lazyml")
    for call in (lambda: x + torch.ones(2), lambda: torch.ones(2).add_(x)):
        with pytest.raises(RuntimeError, match="device"):
            call()


def test_threads_share_weights():
    layer, results = nn.Linear(4, 4), {}
    ours = copy.deepcopy(layer).to("lazyml")

    def serve(rows):
        for _ in range(5):
            results[rows] = ours(torch.ones(rows, 4, device="lazyml")).cpu()

    threads = [threading.Thread(target=serve, args=(rows,)) for rows in range(1, 5)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.testing.assert_close(results, {n: layer(torch.ones(n, 4)) for n in range(1, 5)})


def training(device, make_optimizer, compiled=False):
    """The weights after a loop with a schedule and sliced batches, and each step's new plans."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 3)
    )
    model, data = model.to(device), torch.randn(64, 4).to(device)
    labels, plans = torch.randint(3, (64,)).to(device), []
    optimizer = make_optimizer(model.parameters())
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
    run = torch.compile(model, backend="lazyml") if compiled else model
    with counting_plans() as made:
        for start in range(0, 64, 8):
            made.clear()
            batch = slice(start, start + 8)
            loss = nn.functional.cross_entropy(run(data[batch]), labels[batch])
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            loss.item()
            plans.append(len(made))
    return {name: x.cpu() for name, x in model.state_dict().items()}, plans


@pytest.mark.parametrize(
    ("make_optimizer", "compiled"),
    [
        (lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9, foreach=False), False),
        (lambda weights: torch.optim.AdamW(weights, 0.1), False),
        (lambda weights: torch.optim.AdamW(weights, 0.1, fused=True), True),
    ],
)
def test_a_steady_loop_makes_no_plans_and_follows_its_schedule(make_optimizer, compiled):
    found, plans = training("lazyml", make_optimizer, compiled)
    torch.testing.assert_close(found, training("cpu", make_optimizer)[0], atol=1e-5, rtol=1e-4)
    assert not any(plans[3:])


def test_a_long_loop_without_reads_runs_in_pieces_that_are_alike(monkeypatch):
    monkeypatch.setattr(pending, "LIMIT", 50)
    monkeypatch.setattr(pending, "PIECE", 20)
    x = torch.zeros(3, device="lazyml")
    torch.lazyml.synchronize()
    with counting_plans() as made:
        for _ in range(300):
            x = (x + 1).abs().abs()
            assert len(pending.work.operations) <= 100
    assert len(made) <= 3
    assert x.tolist() == [300] * 3


def test_uploads_are_not_kept_for_a_running_total(monkeypatch):
    monkeypatch.setattr(pending, "_UPLOADED_BYTES", 1 << 20)
    total = torch.zeros((), device="lazyml")
    gc.collect()
    before = lm.stats().bytes_in_use
    for _ in range(40):
        total += torch.ones(1 << 16).to("lazyml").sum()
        assert lm.stats().bytes_in_use - before < 2 << 20
    assert total.item() == 40 << 16


def peak_bytes(work):
    work()
    torch.lazyml.synchronize()
    gc.collect()
    before = lm.stats().bytes_in_use
    lm.reset_peak_bytes()
    work()
    torch.lazyml.synchronize()
    return lm.stats().peak_bytes - before


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_accumulating_and_checkpointing_save_memory(compiled):
    blocks = [nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 8)) for _ in range(6)]
    model, batches = nn.Sequential(*blocks).to("lazyml"), torch.randn(4, 256, 8, device="lazyml")

    def checkpointed(x):
        for block in blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return x

    def peak(function, count):
        run = torch.compile(function, backend="lazyml") if compiled else function
        return peak_bytes(lambda: [run(x).sum().backward() for x in batches[:count]])

    single = peak(model, 1)
    assert peak(model, 4) < 1.2 * single
    assert peak(checkpointed, 1) < 0.6 * single


def test_the_cycle_collector_does_not_see_pending_work():
    x = torch.ones(3, device="lazyml")
    for result in (x + 1, x.max(0).values):
        node = result.untyped_storage().content[0]
        assert node.inputs
        assert not gc.is_tracked(node) and not gc.is_tracked(node.inputs)


def test_autocast_does_not_reach_into_a_recipe():
    square = repeatable(lambda x: x @ x, "square")
    x = torch.full((1, 1), 1.001, device="lazyml")
    with torch.autocast("lazyml", torch.bfloat16):
        inside = square(x)
    assert inside.item() == square(x).item() == pytest.approx(1.002, abs=1e-5)
