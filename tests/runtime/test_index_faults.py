"""An index out of range belongs to the results that were computed from it."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lazyml as lm
import lazyml.nn.functional as F
from lazyml import nn
from lazyml.runtime import faults


def unreadable(*tensors):
    for tensor in tensors * 2:
        with pytest.raises(IndexError, match="out of range"):
            tensor.numpy()


def test_the_fault_goes_to_what_depends_on_it_and_to_nothing_else(device):
    table = lm.asarray([1.0, 2, 3])
    good, bad = table[lm.asarray([2])], table[lm.asarray([3])]
    written = table.copy()
    written[lm.asarray([-4])] = 0
    lm.realize(good, bad, written, twice := table * 2)
    later = (bad + good).realize()
    del bad
    later += 1
    assert (good.tolist(), twice.tolist(), table.tolist()) == ([3], [2, 4, 6], [1, 2, 3])
    unreadable(later, written, later[:1] * 0)
    later[...] = good
    assert later.tolist() == [3]


@pytest.mark.parametrize(
    ("name", "operation"),
    [
        ("indexing", lambda x, i: x[i]),
        ("take", lambda x, i: lm.take(x, i, axis=0)),
        ("embedding", lambda x, i: nn.Embedding(2, 2)(i)),
        ("cross_entropy", lambda x, i: nn.CrossEntropyLoss()(x, i)),
    ],
)
def test_the_error_names_the_operation_and_its_line(name, operation):
    line = operation.__code__.co_firstlineno
    with pytest.raises(IndexError, match=rf"extent 2 in {name} at .*faults\.py, line {line}\b"):
        operation(lm.ones((2, 2)), lm.asarray([0, 2])).numpy()


def test_two_calls_of_one_function_keep_their_faults_apart(device):
    x = lm.zeros((1, 2))
    for labels in ([1], [2]), ([2], [1]):
        first = F.cross_entropy(x, lm.asarray(labels[0]))
        second = F.cross_entropy(x, lm.asarray(labels[1]))
        lm.realize(first, second)
        good, bad, back = (first, second, 4) if labels[0] == [1] else (second, first, 5)
        assert good.item() == pytest.approx(np.log(2))
        with pytest.raises(IndexError, match=f"line {sys._getframe().f_lineno - back}"):
            bad.item()


def test_another_thread_is_not_blamed(device):
    table = lm.asarray([1, 2, 3], device=device)
    bad = table[lm.asarray([7])].realize()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lm.synchronize).result()
        assert pool.submit(table[lm.asarray([1])].tolist).result() == [2]
    with pytest.raises(IndexError):
        lm.synchronize()
    lm.synchronize()
    unreadable(bad)


def test_faults_are_told_apart_past_the_size_of_the_table(device):
    table, count = lm.asarray([1, 2, 3]), faults.TABLE_WORDS + 50
    results = [table[lm.asarray([3 if n % 500 == 7 else 0])].realize() for n in range(count)]
    unreadable(*results[7::500])
    assert lm.concat(results[8:20] + results[-20:]).sum().item() == 32


def trainer(by_hand=False):
    model = nn.Sequential(nn.Embedding(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 2))
    optimizer, scaler = lm.optim.Adam(model.parameters()), lm.amp.GradScaler()

    def step(tokens, labels):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(tokens), labels)
        scaler.scale(loss).backward()
        if by_hand:
            for p in model.parameters():
                p.data -= 1e-6 * p.grad
        else:
            scaler.step(optimizer)
            scaler.update()
        return loss.detach()

    return model, step


GOOD = np.array([0, 3]), np.array([0, 1])
BAD = {"token": (np.array([0, 4]), GOOD[1]), "label": (GOOD[0], np.array([0, 2]))}


@pytest.mark.parametrize("bad", BAD)
@pytest.mark.parametrize("style", ["optimiser", "by hand", "captured"])
@pytest.mark.parametrize("first_read", ["loss", "weights"])
def test_a_bad_batch_is_reported_and_the_model_lives_on(device, bad, style, first_read):
    model, step = trainer(style == "by hand")
    step = lm.capture(step) if style == "captured" else step
    for _ in range(4):
        step(*map(lm.asarray, GOOD)).item()
    loss = step(*map(lm.asarray, BAD[bad]))
    gradient = model[2].weight.grad
    with pytest.raises(IndexError, match="out of range"):
        (loss if first_read == "loss" else model[2].weight).numpy()
    assert all(np.isfinite(x.numpy()).all() for x in model.state_dict().values())
    unreadable(loss, gradient)
    for _ in range(3):
        assert np.isfinite(step(*map(lm.asarray, GOOD)).item())
    assert all(np.isfinite(x.numpy()).all() for x in model.state_dict().values())


def test_weights_that_are_plain_tensors_live_on_too():
    gradient = lm.grad(lambda w, at: w[at].sum())
    weights, momentum = lm.ones(3), lm.zeros(3)
    for at in ([0], [5], [1]):
        momentum = 0.5 * momentum + gradient(weights, lm.asarray(at))
        weights = weights - momentum
        lm.realize(weights, momentum)
    with pytest.raises(IndexError, match="training step"):
        weights.numpy()
    assert weights.tolist()[1:] == [0, 1] and momentum.tolist()[1:] == [1, 0]


def test_a_loop_that_never_reads_is_stopped(monkeypatch):
    monkeypatch.setattr(faults, "_MAX_RUNS", 8)
    _, step = trainer()
    step(*map(lm.asarray, BAD["label"]))
    with pytest.raises(IndexError, match="cross_entropy"):
        for _ in range(8):
            step(*map(lm.asarray, GOOD))
