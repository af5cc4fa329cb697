import copy
import pickle

import numpy as np
import pytest
import torch

import lazyml as lm
from lazyml import nn
from tests.support.layers import normal, twins


def network(nn):
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
            self.heads = nn.ModuleDict({"a": nn.Linear(3, 3, bias=False), "b": self.body[0]})
            self.heads["a"].weight = self.body[0].weight
            self.extra = nn.ModuleList([nn.ReLU(), nn.PReLU()])
            self.scale = nn.Parameter(self.body[1].bias.detach() + 1)
            self.more = nn.ParameterList([nn.Parameter(self.scale.detach() * 2)])
            self.register_buffer("cache", self.scale.detach() * 3, persistent=False)

    return Network()


def values(module):
    return {name: tensor.tolist() for name, tensor in module.state_dict().items()}


@pytest.mark.parametrize("walk", ["parameters", "buffers", "modules", "children"])
def test_members_have_the_names_and_the_order_of_pytorch(walk):
    ours, theirs = ([name for name, _ in getattr(m, f"named_{walk}")()] for m in twins(network))
    assert ours == theirs


def test_building_and_loading_run_no_kernel():
    before = lm.stats().kernels_run
    model = nn.Sequential(nn.Embedding(9, 4, 0), nn.Linear(4, 4), nn.LayerNorm(4)).half()
    model.load_state_dict({name: np.ones(x.shape) for name, x in model.state_dict().items()})
    assert model[1].weight.numpy().dtype == np.float16
    assert lm.stats().kernels_run == before


def test_loading_keeps_the_handles_and_shares_no_writes():
    source, model = nn.Linear(2, 2), nn.Linear(2, 2)
    weight, expected = model.weight, values(source)
    model.load_state_dict(source.state_dict(keep_vars=True))
    nn.init.zeros_(source.weight)
    assert model.weight is weight and weight.requires_grad and weight.is_leaf
    assert values(model) == expected


def test_a_failed_load_lists_every_problem_and_changes_nothing():
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))
    before = values(model)
    state = {"0.weight": np.ones((3, 2)), "0.bias": np.ones(4), "1.bias": "text", "x": np.ones(1)}
    with pytest.raises(RuntimeError) as error:
        model.load_state_dict(state)
    for part in ("missing keys: '1.weight'", "unexpected keys: 'x'", "(4,)", "(3,)", "'1.bias'"):
        assert part in str(error.value)
    assert values(model) == before


def test_a_lenient_load_reports_what_it_left():
    layer = nn.Linear(1, 1)
    assert layer.load_state_dict({"bias": [5.0], "x": 1}, strict=False) == (["weight"], ["x"])
    assert layer.bias.tolist() == [5]


def test_a_copied_state_dict_is_not_changed_by_later_writes():
    layer = nn.Linear(2, 2)
    state, expected = copy.deepcopy(layer.state_dict()), layer.bias.tolist()
    nn.init.ones_(layer.bias)
    assert state["bias"].tolist() == expected


def test_moving_keeps_handles_ties_gradients_and_integer_buffers(vulkan):
    with lm.default_device("numpy"):
        model = network(nn)
        model.body(normal(4, 3)).sum().backward()
    weight = model.body[0].weight
    assert model.to(vulkan, lm.float16) is model
    assert model.heads["a"].weight is weight
    assert {(x.device, x.dtype) for x in (weight, weight.grad, model.cache)} == {
        (vulkan, lm.float16)
    }
    assert model.body[1].num_batches_tracked.item() == 1
    with pytest.raises(TypeError, match="floating-point"):
        model.to(lm.int8)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_keeps_ties_and_shares_nothing(clone):
    model = nn.Sequential(nn.Linear(2, 2), nn.GELU("tanh"), nn.Linear(2, 2))
    model[2].weight = model[0].weight
    twin, expected = clone(model), model(normal(1, 2)).tolist()
    nn.init.zeros_(model[0].weight)
    assert twin[0].weight is twin[2].weight and isinstance(twin[0].weight, nn.Parameter)
    assert twin(normal(1, 2)).tolist() == expected
    twin(normal(1, 2)).sum().backward()
    assert twin[0].weight.grad is not None and model[0].weight.grad is None


def test_assignment_replaces_and_removes_members():
    layer = nn.Linear(2, 2, bias=False)
    layer.bias = nn.Parameter(lm.zeros(2))
    assert list(layer.state_dict()) == ["weight", "bias"]
    with pytest.raises(TypeError, match=r"nn\.Parameter"):
        layer.weight = lm.zeros((2, 2))
    layer.bias = None
    del layer.weight
    assert not list(layer.parameters())


def test_modes_freezing_and_zeroing_reach_every_member():
    model = network(nn).eval()
    assert not any(module.training for module in model.modules())
    model.body(normal(2, 3)).sum().backward()
    model.zero_grad(set_to_none=False)
    assert model.body[0].bias.grad.tolist() == [0, 0, 0]
    model.zero_grad()
    assert model.body[0].bias.grad is None
    assert not model.requires_grad_(False).body(normal(2, 3)).requires_grad


def test_hooks_change_inputs_and_outputs_until_removed():
    layer = nn.Identity()
    first = layer.register_forward_pre_hook(lambda module, args: args[0] + 1)
    with layer.register_forward_hook(lambda module, args, output: output * 10):
        assert layer(1) == 20
    first.remove()
    assert layer(1) == 1


def test_containers_behave_as_lists_and_dicts():
    a, b, c = nn.ReLU(), nn.Tanh(), nn.Linear(1, 1)
    chain = nn.Sequential(a, c).insert(1, b)
    assert list(chain) == [a, b, c] and list(chain[1:].state_dict()) == ["2.weight", "2.bias"]
    assert list(chain[1:].append(a)) == [b, c, a]
    del chain[0]
    assert chain[-1] is chain.get_submodule("1") is c
    table = nn.ModuleDict({"train": a})
    assert table.eval()["train"] is a and table.pop("train") is a and not len(table)
    with pytest.raises(TypeError, match="must be a Module"):
        nn.Sequential([a, b])


def test_a_model_prints_as_a_tree():
    expected = repr(torch.nn.Sequential(torch.nn.Sequential(torch.nn.Linear(2, 3))))
    assert repr(nn.Sequential(nn.Sequential(nn.Linear(2, 3)))) == expected
