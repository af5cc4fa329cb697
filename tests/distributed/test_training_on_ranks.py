"""DataParallel under mpiexec. Every rank runs the `check_` functions."""

import copy

import numpy as np
import pytest

import lazyml as lm
import lazyml.distributed as dist
from lazyml import nn
from tests.support.devices import BACKENDS, require
from tests.support.parallel import batches, classifier, losses, trainer
from tests.support.ranks import run_on_ranks


@pytest.mark.parametrize("backend", [name for name in BACKENDS if name != "limited"])
def test_two_ranks_train_as_one_device_does(backend):
    require(backend)
    run_on_ranks(__file__, LAZYML_BACKEND=backend)


def shards(rank, size):
    return [(x[rank::size], y[rank::size]) for x, y in batches()]


def alone():
    with lm.default_device("numpy"):
        model = classifier(0)
        return losses(trainer(model), batches()), model


def check_losses_and_weights_follow_those_of_the_whole_batch(rank, size):
    expected, reference = alone()
    # The small buckets hold one or two tensors each.
    for wrap, megabytes in ((lambda f: f, 25), (lm.capture, 25), (lm.capture, 0.0005)):
        model = dist.DataParallel(classifier(seed=rank), bucket_cap_mb=megabytes)
        step = wrap(trainer(model))
        found = dist.all_reduce(lm.asarray(losses(step, shards(rank, size))), "mean")
        np.testing.assert_allclose(found.numpy(), expected, rtol=1e-5)
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-5)
            assert dist.broadcast(ours.detach().to_device("numpy")).tolist() == ours.tolist()
        assert wrap is not lm.capture or (step.record_count == 1 and step.replay_count)


def check_a_failed_exchange_leaves_the_parameters_to_be_saved(rank, size):
    model = dist.DataParallel(classifier(0))
    step, data = lm.capture(trainer(model)), shards(rank, size)
    losses(step, data[:3])
    before = [p.tolist() for p in model.parameters()]
    with pytest.raises(dist.CollectiveError, match="averaging the gradients"):
        dist.barrier() if rank else losses(step, data[3:4])
    assert [p.tolist() for p in model.parameters()] == before


def check_gradients_add_up_without_an_exchange(rank, size):
    model = dist.DataParallel(nn.Linear(1, 1, bias=False).to("numpy"))
    x = lm.asarray([rank + 1.0], device="numpy")
    with model.no_sync():
        for _ in range(rank + 1):
            model(x).backward()
    assert model.module.weight.grad.item() == (rank + 1) ** 2
    model(x).backward()
    assert model.module.weight.grad.item() == (2 + 6) / 2
    model(x).backward()
    assert model.module.weight.grad.item() == 4 + 1.5


class Experts(nn.Module):
    def __init__(self):
        self.weights = nn.ParameterList([lm.ones(2), lm.ones(2, lm.float16)])

    def forward(self, number):
        return (self.weights[number] * 60000.0).sum()


def check_ranks_that_use_different_parameters_must_say_so(rank, size):
    with lm.default_device("numpy"):
        with pytest.raises(dist.CollectiveError, match="find_unused_parameters=True"):
            dist.DataParallel(Experts())(rank).backward()
        model = dist.DataParallel(Experts(), find_unused_parameters=True)
        model(rank).backward()
        assert [p.grad.tolist() for p in model.parameters()] == [[30000] * 2] * 2
        twin = copy.deepcopy(model)
        twin.zero_grad()
        twin(1).backward()  # the sum of the two does not fit float16
        assert twin.module.weights[1].grad.tolist() == [60000] * 2
        with pytest.raises(dist.CollectiveError, match="wrapping a module"):
            dist.DataParallel(nn.Linear(2, 2 + rank))


def check_all_ranks_skip_a_step_that_overflows_on_one(rank, size):
    with lm.default_device("numpy"):
        model = dist.DataParallel(nn.Linear(1, 1))
        optimizer, scaler = lm.optim.SGD(model.parameters(), 0.1), lm.amp.GradScaler(init_scale=8)
        before = model.module.bias.item()
        scaler.scale(model(lm.asarray([np.inf if rank else 1.0])).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert (model.module.bias.item(), scaler.get_scale()) == (before, 4)


def check_a_captured_exchange_can_be_profiled(rank, size):
    step = lm.capture(lambda x: dist.all_reduce(x + 1) * 3)
    with lm.profile() as profile:
        assert step(lm.zeros(4)).tolist() == [3 * size] * 4
    assert "all_reduce" in str(profile)


class Tracking(nn.Module):
    def __init__(self):
        self.norm = nn.BatchNorm1d(2)
        self.register_buffer("seen", lm.zeros(2, lm.bool))
        self.register_buffer("own", lm.zeros(()), persistent=False)

    def forward(self, x):
        if self.training:
            self.seen[...] = x[0] > 5
            self.own += x[0, 0]
        return self.norm(x)


def check_buffers_are_those_of_rank_0_after_each_backward(rank, size):
    rows = np.arange(8, dtype=np.float32).reshape(4, 2)
    reference = Tracking()
    for _ in range(8):
        reference(lm.asarray(rows))
    for wrap in (lambda f: f, lm.capture):
        model = dist.DataParallel(Tracking())
        optimizer = lm.optim.SGD(model.parameters(), 0.01)

        @wrap
        def step(x, model=model, optimizer=optimizer):
            optimizer.zero_grad()
            with model.no_sync():
                model(x).square().mean().backward()
            model(x).square().mean().backward()
            optimizer.step()

        for _ in range(4):
            step(lm.asarray(rows + 10 * rank))
        assert getattr(step, "record_count", 1) == 1
        found = dict(model.module.named_buffers())
        assert found.pop("own").item() == 80 * rank
        for name, buffer in found.items():
            expected = reference.state_dict()[name].numpy()
            np.testing.assert_allclose(buffer.numpy(), expected, rtol=1e-6)
        model.eval()
        if rank:  # alone
            model(lm.ones((1, 2))).numpy()
        first, second = dist.all_gather(model(lm.ones((1, 2))).detach()).tolist()
        assert first == second


def check_buckets_leave_before_the_backward_pass_has_ended(rank, size):
    layers = [nn.Linear(8, 8) for _ in range(4)]
    model = dist.DataParallel(nn.Sequential(*layers), bucket_cap_mb=300 / 2**20)

    @lm.capture
    def step(x):
        model.zero_grad()
        model(x).square().sum().backward()

    for _ in range(4):
        with lm.timeline() as timeline:
            step(lm.ones((2, 8)).realize())
    names = [span.name for span in timeline.spans]
    passes = [at for at, name in enumerate(names) if name.endswith("backward")]
    assert names.count("all_reduce") == len(layers) <= len(passes)
    # The device has all of the pass before the host stops for the first sum.
    assert names.index("copy to the host") < passes[-1] < names.index("all_reduce")


def check_gradients_can_travel_as_bfloat16(rank, size):
    own = [np.float32([1 + 2**-10, 3e38, 1e-30, 257]) / (1 + 3 * r) for r in range(size)]
    weights = nn.ParameterList([lm.zeros(4)])
    model = dist.DataParallel(weights, exchange_dtype=lm.bfloat16)
    (weights[0] * lm.asarray(own[rank] / 2)).sum().backward()
    sent = [(x / 2).astype(lm.bfloat16.dtype).astype(np.float32) for x in own]
    expected = sum(sent).astype(lm.bfloat16.dtype).astype(np.float32) / size
    assert model.module[0].grad.dtype is lm.float32
    np.testing.assert_array_equal(model.module[0].grad.numpy(), expected)
    with pytest.raises(ValueError, match="float32 or bfloat16"):
        dist.DataParallel(weights, exchange_dtype=lm.float16)
