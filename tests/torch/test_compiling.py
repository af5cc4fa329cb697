"""`torch.compile(backend="lazyml")`."""

import copy

import pytest
import torch
from torch import nn

import lazyml.torch  # noqa: F401
from lazyml.torch.pending import work


def compiled(function, **options):
    return torch.compile(function, backend="lazyml", **options)


@pytest.mark.slow
def test_a_model_trains_as_it_does_eagerly():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Flatten(2),
        nn.TransformerEncoderLayer(9, 3, 16, dropout=0.0, batch_first=True),
    )
    ours, images = copy.deepcopy(model).to("lazyml"), torch.randn(2, 3, 8, 8)
    run = compiled(ours)
    for _ in range(2):
        model(images).sin().sum().backward()
        run(images.to("lazyml")).sin().sum().backward()
    found, wanted = ([*(x.grad for x in y.parameters()), *y.buffers()] for y in (ours, model))
    torch.testing.assert_close(found, wanted, check_device=False, atol=1e-4, rtol=1e-4)


def test_a_replay_is_one_operation_with_new_numbers_writes_and_views():
    def function(x, count):
        count.add_(1)
        return nn.functional.dropout(x.sin().cos() + 1, 0.5), x[1:]

    run, count = compiled(function), torch.zeros((), device="lazyml")
    x = torch.ones(64, device="lazyml")
    first, _ = run(x, count)
    torch.lazyml.synchronize()
    second, view = run(x, count)
    assert len(work.operations) == 1
    assert count.item() == 2
    assert not torch.equal(first, second)
    view.zero_()
    assert x.sum().item() == 1


def test_sizes_and_numbers_may_change():
    run = compiled(lambda x, scale: (x * scale).sum(0) / x.shape[0])
    for rows, scale in [(2, 0.5), (3, 0.25), (5, 0.125), (3, 2.0)]:
        assert run(torch.ones(rows, 2, device="lazyml"), scale).tolist() == [scale] * 2


def test_work_on_the_host_is_done_at_every_call():
    calls = []

    @torch.library.custom_op("lazyml_test::noted", mutates_args=())
    def noted(x: torch.Tensor) -> torch.Tensor:
        calls.append(x.sum().item())
        return x + 1

    noted.register_fake(torch.empty_like)
    runs = compiled(lambda x: noted(x) * 2), compiled(lambda x: x + torch.rand(()).to(x.device))
    x = torch.zeros(2, device="lazyml")
    assert [runs[0](x + n).tolist() for n in range(2)] == [[2, 2], [4, 4]]
    assert calls == [0, 2]
    assert not torch.equal(runs[1](x), runs[1](x))


def test_cpu_tensors_stay_on_the_cpu():
    run = compiled(lambda x: x * 2 + torch.ones(()))
    for x in (torch.ones(2), torch.ones(()), torch.ones(())):
        torch.testing.assert_close(run(x), x * 3)
