"""Several devices in one process."""

import copy

import numpy as np
import pytest

import lazyml as lm
import lazyml.distributed as dist
from lazyml import nn
from tests.support.comparing import assert_same
from tests.support.devices import variant
from tests.support.parallel import batches, classifier, losses, trainer


@pytest.fixture
def hosts():
    """Two devices that need no driver."""
    return [lm.get_device("numpy"), variant("numpy")]


@pytest.fixture
def pair(device):
    return [device, variant("numpy")]


def test_collectives_work_across_back_ends(pair):
    whole = np.arange(15, dtype=np.float32).reshape(5, 3)
    parts = dist.scatter(whole, devices=pair)
    assert [(x.device, len(x)) for x in parts] == [(pair[0], 3), (pair[1], 2)]
    assert dist.gather(parts, 1).device is pair[1]
    for x in (dist.gather(parts), *dist.all_gather(parts), *dist.broadcast(whole, devices=pair)):
        assert_same(x, whole)
    for op in ("sum", "mean", "prod", "max", "min"):
        rows = [lm.asarray(row, device=d) for row, d in zip(whole[1:3], pair, strict=True)]
        assert dist.all_reduce(rows, op) is rows and [x.device for x in rows] == pair
        assert [x.tolist() for x in rows] == [getattr(whole[1:3], op)(0).tolist()] * 2


def test_copies_share_no_writes(hosts):
    x = lm.ones(4)
    for part in (*dist.broadcast(x, devices=hosts), *dist.scatter(x, devices=hosts)):
        part += 1
    gathered = dist.gather([x])
    gathered += 1
    assert x.tolist() == [1] * 4


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: dist.all_reduce([lm.ones(2), lm.ones(1)]), ValueError, "one shape and dtype"),
        (lambda: dist.all_reduce([lm.ones(2)], "median"), ValueError, "op must be one of"),
        (lambda: dist.all_reduce([lm.arange(2)], "mean"), TypeError, "another dtype"),
        (lambda: dist.all_reduce(np.ones(2)), TypeError, "takes a tensor"),
        (lambda: dist.gather([lm.ones(2)], 1), ValueError, "no tensor 1"),
        (lambda: dist.scatter(lm.ones(2), devices="numpy"), ValueError, "a list"),
        (lambda: dist.DataParallel(lambda x: x, ["numpy"]), TypeError, "wraps a Module"),
    ],
)
def test_wrong_arguments_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_two_devices_train_as_one_does_with_an_uneven_batch(pair):
    with lm.default_device("numpy"):
        expected = losses(trainer(classifier(0)), batches(15))
    found = losses(trainer(dist.DataParallel(classifier(0), pair)), batches(15))
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    assert found[-1] < found[0] * 0.7


class Reader(nn.Module):
    """Has tied weights, a frozen part, a buffer, and arguments and results of every kind."""

    def __init__(self):
        self.embedding, self.recurrent = nn.Embedding(7, 4), nn.GRU(4, 4, batch_first=True)
        self.head, self.unused = nn.Linear(4, 7), nn.Linear(1, 1)
        self.head.weight = self.embedding.weight
        self.head.bias.requires_grad_(False)
        self.register_buffer("shift", lm.arange(4.0))

    def forward(self, ids, scale, *, extra):
        hidden, _ = self.recurrent(self.embedding(ids) + self.shift + extra["noise"])
        return {"logits": self.head(hidden) * scale, "name": "reader", "nothing": None}


@pytest.mark.parametrize("rows", [1, 5])
def test_results_and_gradients_are_those_of_the_module(hosts, rng, rows):
    lm.random.seed(0)
    plain, ids, noise = Reader(), rng.integers(0, 7, (rows, 3)), rng.normal(size=(rows, 3, 4))
    found = []
    for model in (dist.DataParallel(copy.deepcopy(plain), [*hosts, hosts[1]]), plain):
        x = lm.asarray(noise, lm.float32, requires_grad=True)
        result = model(lm.asarray(ids), lm.asarray(0.5), extra={"noise": x})
        assert (result["name"], result["nothing"]) == ("reader", None)
        lm.sin(result["logits"]).sum().backward()
        found.append([result["logits"], x.grad, *(p.grad for p in model.parameters())])
    for ours, theirs in zip(*found, strict=True):
        if theirs is None:
            assert ours is None
        else:
            np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-5)


def test_a_gradient_penalty_passes_through_the_copies(hosts, rng):
    data, found = rng.normal(size=(4, 8)), []
    for model in (dist.DataParallel(classifier(0), hosts), classifier(0)):
        weight = next(model.parameters())
        (slope,) = lm.autograd.grad(
            model(lm.asarray(data, lm.float32)).sum(), [weight], create_graph=True
        )
        (slope**2).sum().backward()
        found.append(weight.grad.numpy())
    np.testing.assert_allclose(*found, atol=1e-5)


def test_each_device_draws_its_own_dropout_mask(hosts):
    lm.random.seed(0)
    first, second = dist.DataParallel(nn.Dropout(), hosts)(lm.ones((2, 64))).tolist()
    assert first != second and set(first) == set(second) == {0, 2}


def test_running_statistics_come_from_the_first_devices_share(hosts):
    model = dist.DataParallel(nn.BatchNorm1d(1, momentum=1.0), hosts)
    model(lm.asarray([[1.0], [3.0], [10.0], [30.0]]))
    assert model.module.running_mean.tolist() == [2]
    assert model.module.num_batches_tracked.item() == 1


def test_quantised_and_converted_modules_are_copied_as_they_are(hosts, rng):
    x, posit = lm.asarray(rng.normal(size=(4, 32)), lm.float32), lm.posit(16, 1)
    blocks, posits = nn.Linear(32, 2).quantize("Q8_0"), nn.Linear(32, 2).to(posit)
    for model, given in ((blocks, x), (posits, x.astype(posit))):
        np.testing.assert_allclose(
            dist.DataParallel(model, hosts)(given).numpy(), model(given).numpy(), atol=1e-6
        )


def test_what_cannot_be_split_is_refused(hosts):
    model = dist.DataParallel(Reader(), hosts)
    with pytest.raises(ValueError, match=r"one length there; these have \[2, 3\]"):
        model(lm.zeros((2, 3), lm.int32), 1, extra={"noise": lm.zeros((3, 4))})


def test_a_captured_wrapper_runs_its_python(hosts):
    captured = lm.capture(dist.DataParallel(nn.ReLU(), hosts))
    assert [captured(lm.asarray([-1.0, n])).tolist() for n in range(4)] == [
        [0, n] for n in range(4)
    ]


def test_the_buffers_are_those_of_the_first_replica_whether_written_or_assigned():
    class Summing(nn.Module):
        def __init__(self):
            self.norm = nn.BatchNorm1d(1, momentum=1.0)
            self.register_buffer("total", lm.zeros(()))

        def forward(self, x):
            self.total = self.total + x.sum()
            return self.norm(x)

    model = dist.DataParallel(Summing(), ["numpy", "numpy"])
    for _ in range(2):
        model(lm.asarray([[1.0], [3.0], [10.0], [30.0]])).sum().backward()
    assert (model.module.norm.running_mean.item(), model.module.total.item()) == (2, 8)
