import sys

import pytest
import torch
from torch.testing import assert_close

import lazyml as lm
from lazyml.torch import as_lazyml, as_torch


@pytest.mark.parametrize("convert", [as_lazyml, lm.asarray, lm.from_dlpack])
def test_values_pass_both_ways_without_a_copy(device, convert):
    x = torch.arange(6.0).view(2, 3).to("lazyml")
    before = lm.stats()
    ours = convert(x)
    back = as_torch(ours)
    assert ours.device is device and ours.node is as_lazyml(back).node
    assert ours.tolist() == back.tolist() == [[0, 1, 2], [3, 4, 5]]
    assert lm.stats().kernels_run == before.kernels_run
    assert lm.stats().bytes_in_use <= before.bytes_in_use


def test_later_writes_are_not_shared(device):
    x = torch.zeros(4).to("lazyml")
    ours = as_lazyml(x)
    back, view = as_torch(ours), as_lazyml(x[2:])
    x[3] = 1
    torch.lazyml.synchronize()
    ours[0] = 2
    ours.realize()
    back[1] = 3
    assert (x.tolist(), ours.tolist()) == ([0, 0, 0, 1], [2, 0, 0, 0])
    assert (back.tolist(), view.tolist()) == ([0, 3, 0, 0], [0, 0])


def test_what_would_lose_a_gradient_is_refused():
    for convert in (as_lazyml, lm.asarray):
        with pytest.raises(RuntimeError, match="detach"):
            convert(torch.ones(1, device="lazyml", requires_grad=True))
    with pytest.raises(RuntimeError, match="detach"):
        as_torch(lm.ones(1).requires_grad_())


def test_other_arguments_are_refused():
    with pytest.raises(TypeError, match="on cpu"):
        as_lazyml(torch.ones(1))
    with pytest.raises(TypeError, match=r"lm\.Tensor"):
        as_torch(torch.ones(1))
    assert lm.asarray(torch.ones(1)).tolist() == lm.from_dlpack(torch.ones(1)).tolist() == [1]


def test_a_function_joins_the_two_autograds():
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            y, ctx.pull_back = lm.vjp(lm.sin, as_lazyml(x))
            return as_torch(y.detach())

        @staticmethod
        def backward(ctx, gradient):
            return as_torch(ctx.pull_back(as_lazyml(gradient))[0].detach())

    x = torch.arange(3.0, device="lazyml", requires_grad=True)
    Sine.apply(x).sum().backward()
    assert_close(x.grad, x.cos())


def forward_and_backward():
    """Returns the line of the product."""
    layer = torch.nn.Linear(5, 7).to("lazyml")
    y, line = layer(torch.ones(3, 5).to("lazyml")), sys._getframe().f_lineno
    y.square().sum().backward()
    torch.lazyml.synchronize()
    return f"test_interchange.py:{line}"


def test_a_profile_names_the_users_lines(tmp_path):
    with lm.profile() as profile:
        line = forward_and_backward()
    profile.save_trace(tmp_path / "trace.json")
    assert line in (tmp_path / "trace.json").read_text()


def test_a_dump_names_the_users_lines(tmp_path, monkeypatch):
    monkeypatch.setenv("LAZYML_DUMP", str(tmp_path))
    lm.empty_cache()
    line = forward_and_backward()
    assert any(line in x.read_text() for x in tmp_path.rglob("*") if x.is_file())


@pytest.mark.filterwarnings("ignore:.*PyTorch's tensors")
@pytest.mark.parametrize("options", [{"fused": True}, {"foreach": True}, {"foreach": False}])
def test_a_captured_step_follows_its_learning_rate(options):
    weight = torch.zeros(2, device="lazyml", requires_grad=True)
    optimizer = torch.optim.SGD([weight], **options)

    @lm.capture
    def step(x):
        optimizer.zero_grad()
        (weight * as_torch(x)).sum().backward()
        optimizer.step()
        return as_lazyml(weight.detach())

    results = []
    for rate in (1.0, 1.0, 1.0, 1.0, 10.0, 100.0):
        optimizer.param_groups[0]["lr"] = rate
        results.append(step(-lm.ones(2))[0].item())
    assert results == [1, 2, 3, 4, 14, 114]


def test_no_table_of_c_functions_exports_an_address():
    assert not hasattr(torch.ones(1, device="lazyml"), "__dlpack_c_exchange_api__")
