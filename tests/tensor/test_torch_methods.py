import numpy as np
import pytest

import lazyml as lm
from tests.support.layers import check_function, normal


@pytest.mark.parametrize(
    "expression",
    [
        lambda x: x.view(-1, 2).t().contiguous().view_as(x),
        lambda x: x[:1].expand(2, 3, -1),
        lambda x: x.chunk(4, dim=1) + x.unbind(1),
        lambda x: tuple((x * 2).round().max(dim=1)) + tuple(x.min(dim=0, keepdim=True)),
        lambda x: x.sum(dim=1, keepdim=True) + x.mean(dim=0) + x.cumsum(dim=1),
        lambda x: x.unsqueeze(dim=0).squeeze(dim=0).argmax(dim=1).eq(2).float(),
        lambda x: (*x.max(1, keepdim=True), *x.min(-1, keepdim=False), *x.sum().max(dim=0)),
        lambda x: (
            x.std(dim=1),
            x.var(0, keepdim=True),
            x.std(unbiased=False),
            x.var(unbiased=True),
        ),
        lambda x: (x.var(dim=(0, 1), correction=2), x.sum(dim=()), x.mean().sum(dim=-1)),
        lambda x: (x[:1].squeeze(dim=1), x[:1].squeeze(dim=(0, 1)), x.topk(2, dim=0).indices),
        lambda x: (*x.gt(0).nonzero(as_tuple=True), x.gt(0).nonzero(as_tuple=False)),
        lambda x: x.gather(1, x[:2].argmax(dim=1, keepdim=True)),
        lambda x: x.masked_fill(x.gt(0), -1e9).softmax(dim=-1).clamp(min=0.1).pow(2),
        lambda x: x.clone().mul_(2).add_(x, alpha=3).div_(4).clamp_(max=1).lerp_(x, 0.25),
        lambda x: x.clone().masked_fill_(x < 0, 2) + x.detach().clone().zero_().copy_(x[0]),
        lambda x: x.double().type_as(x).sigmoid().mm(x.relu().t()) * x.numel() * x.dim(),
    ],
)
def test_methods_mean_what_they_do_in_pytorch(expression):
    check_function(lambda f, x: expression(x), (4, 6))


def test_data_writes_to_a_parameter_without_history():
    p = lm.nn.Parameter(lm.ones(2))
    before = p * 1
    p.data.mul_(3)
    p.data -= 1
    p.data[0] = 7
    p.data.add_(p)
    assert p.tolist() == [14, 4] and p.is_leaf and p.requires_grad and not p.data.requires_grad
    assert before.tolist() == [1, 1]
    p.data = lm.zeros(3, lm.float16)
    assert (p.shape, p.dtype) == ((3,), lm.float16)
    with pytest.raises(RuntimeError, match="no_grad"):
        p.add_(1)


def test_to_takes_a_device_a_dtype_or_a_tensor(vulkan):
    x = lm.asarray(normal(3), device="cpu")
    assert x.to("cpu:0") is x.to("cpu") is x.float() is x.cpu() is x
    moved = x.to(vulkan, lm.float16)
    assert (x.to(moved).device, x.to(moved).dtype) == (vulkan, lm.float16)
    np.testing.assert_array_equal(moved.cpu().numpy(), normal(3).astype(np.float16))


def test_a_module_moves_to_the_host_by_pytorchs_name(vulkan):
    for move in (lm.nn.Module.cpu, lambda module: module.to("cpu")):
        assert move(lm.nn.Linear(2, 2)).weight.device is lm.get_device("cpu")


def test_pytorchs_transpose_is_never_taken_silently_for_numpys():
    with pytest.raises(ValueError, match="swapaxes"):
        lm.ones((2, 3, 4)).transpose(1, 2)
    for axes in ((0, 1), (-2, -1)):
        with pytest.raises(ValueError, match="swapaxes"):
            lm.ones((2, 3)).transpose(*axes)
        assert lm.ones((2, 3)).transpose(axes).shape == (2, 3)


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda: lm.ones(2).size(0), r"x\.shape\[0\]"),
        (lambda: lm.ones(2).size(), r"x\.shape"),
        (lambda: lm.tensor([1.0]), "lm.asarray"),
        (lambda: lm.from_numpy, "lm.asarray"),
    ],
)
def test_calls_that_are_pytorchs_alone_say_what_to_write(call, advice):
    with pytest.raises((TypeError, AttributeError), match=advice):
        call()


def test_cpu_names_the_host_wherever_a_device_is_named(vulkan):
    with lm.default_device("cpu"):
        made = [lm.ones(2)]
    made += [lm.zeros(2, device="cpu"), lm.ones(2).to_device("cpu")]
    made += [lm.nn.Linear(2, 2, device="cpu").weight, lm.random.normal(size=2, device="cpu")]
    made += [lm.ones(2).cpu(), lm.nn.Linear(2, 2).cpu().weight]
    assert {str(x.device) for x in made} == {"cpu:0"}


def test_clashes_with_numpy_are_errors():
    with pytest.raises(ValueError, match="tile"):
        lm.ones(2).repeat(2, 1)
    with pytest.raises(TypeError):
        lm.ones(2).sum(axis=0, dim=0)
