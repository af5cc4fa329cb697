"""Tensors share storage where PyTorch's do."""

import copy
import operator
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy
import torch

import lazyml as lm
from lazyml import nn


def detach_shares_both_ways(library, make):
    x = make([1.0, 2, 3, 4])
    d, part = x.detach(), x[1:3].detach()
    d.mul_(2)
    x += 1
    part[0] = 0
    return x, d, part, d.detach()[2:]


def a_detached_result_shares_with_its_source(library, make):
    w = make([1.0, 2]).requires_grad_()
    y = w * 2
    head, d = y[:1], y.detach()
    d += 1
    y *= 3
    (y.sum() + head.sum()).backward()
    return y, d, head, w.grad


def a_detached_tensor_has_its_own_history(library, make):
    x, w = make([1.0, 2]), make([3.0, 4]).requires_grad_()
    d = x.detach()
    d += w
    (d[1:] * 5).sum().backward()
    assert not x.requires_grad
    return x, w.grad


def swapping_data_loses_nothing(library, make):
    p, shadow = library.nn.Parameter(make([1.0, 2])), make([9.0, 9])
    seen = []
    for _ in range(3):
        backup = p.data
        p.data = shadow
        p.data += 1
        seen.append(p * 1)
        p.data = backup
        p.data.mul_(2)
    return p, shadow, backup, *seen


def assigning_data_ties_and_leaves_earlier_views(library, make):
    a, b = library.nn.Parameter(make([[1.0, 2]])), library.nn.Parameter(make([[3.0], [4]]))
    earlier = a.data[0]
    a.data = b.data.T
    optimizer = library.optim.SGD([a], lr=0.5)
    for _ in range(2):
        optimizer.zero_grad()
        (a.T * make([[1.0], [2]])).sum().backward()
        optimizer.step()
    assert b.grad is None
    return a, b, earlier, a.grad


def tied_parameters_each_take_their_step(library, make):
    a, b = library.nn.Parameter(make([1.0, 2])), library.nn.Parameter(make([0.0, 0]))
    b.data = a.data
    (a * 2 + b * 3).sum().backward()
    library.optim.SGD([a, b], lr=1.0).step()
    return a, b


def parameters_can_live_in_one_flat_tensor(library, make):
    flat = make([1.0, 2, 3, 4])
    a, b = library.nn.Parameter(flat[:2]), library.nn.Parameter(flat[2:].reshape(2, 1))
    (a @ b).sum().backward()
    library.optim.SGD([a, b], lr=1.0).step()
    flat *= 2
    return flat, a, b


def a_state_dict_follows_its_module(library, make):
    model = library.nn.Linear(2, 1, bias=False)
    state = model.state_dict()
    model.load_state_dict({"weight": (source := make([[1.0, 2]]))})
    kept = copy.deepcopy(state)
    state["weight"].add_(1)
    model(make([[1.0, 1]])).sum().backward()
    optimizer = library.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    optimizer.step()
    optimizer.state_dict()["state"][0]["momentum_buffer"].zero_()
    optimizer.step()
    return model.weight, state["weight"], kept["weight"], source


def a_view_that_becomes_a_leaf_keeps_its_storage(library, make):
    x = make([1.0, 2, 3])
    leaf = x[1:].requires_grad_()
    x *= 2
    (leaf * leaf).sum().backward()
    return leaf, leaf.grad


def pytorchs_writes_to_an_element_reach_its_source(library, make):
    p, w = library.nn.Parameter(make([1.0, 2, 3])), make([2.0]).requires_grad_()
    last = p.data[2].add_(4)
    p.detach()[0].zero_()
    library.nn.init.constant_(p[1], 9)
    y = p * 1
    y[1].add_(w[0] * 3)
    y.sum().backward()
    return p, last, y, p.grad, w.grad


def a_deep_copy_keeps_what_overlaps(library, make):
    flat = make([1.0, 2, 3, 4])
    whole, head, square = copy.deepcopy([flat, flat[:2], flat.data.reshape(2, 2).T])
    head += 10
    square[1] = 0
    return flat, whole, head, square


def assigned_state_can_exchange_tensors(library, make):
    model = library.nn.ParameterList([library.nn.Parameter(make([x])) for x in (1.0, 2.0)])
    model.load_state_dict({"0": model[1], "1": model[0]}, assign=True)
    model[0].data += 10
    return model[0], model[1]


def freezing_for_a_while_loses_no_gradient(library, make):
    w = make([1.0, 2]).requires_grad_()
    loss = (w * w).sum()
    w.requires_grad_(False)
    unseen = (w * 5).sum()
    w.requires_grad_(True)
    (loss + unseen + w.sum()).backward()
    return [w.grad]


@pytest.mark.parametrize(
    "program",
    [
        pytorchs_writes_to_an_element_reach_its_source,
        detach_shares_both_ways,
        a_detached_result_shares_with_its_source,
        a_detached_tensor_has_its_own_history,
        swapping_data_loses_nothing,
        assigning_data_ties_and_leaves_earlier_views,
        tied_parameters_each_take_their_step,
        parameters_can_live_in_one_flat_tensor,
        a_state_dict_follows_its_module,
        a_view_that_becomes_a_leaf_keeps_its_storage,
        a_deep_copy_keeps_what_overlaps,
        assigned_state_can_exchange_tensors,
        freezing_for_a_while_loses_no_gradient,
    ],
)
def test_as_in_pytorch(device, program):
    expected = [x.tolist() for x in program(torch, torch.tensor)]
    assert [x.tolist() for x in program(lm, lm.asarray)] == expected


def test_copies_and_conversions_keep_ties_among_themselves_only():
    model = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)])
    model[1].weight.data = model[0].weight.data
    other = copy.deepcopy(model).half()
    other[0].weight.data.fill_(7)
    assert other[1].weight.tolist() == [[7, 7], [7, 7]] != model[1].weight.tolist()


def test_a_deep_copy_of_a_broadcast_can_be_written_to():
    x = copy.deepcopy(lm.broadcast_to(lm.zeros(2), (2, 2)))
    x[0] = 1
    assert x.tolist() == [[1, 1], [0, 0]]


def test_no_gradient_passes_through_a_result_that_was_given_another_shape():
    w = lm.ones((2, 3), requires_grad=True)
    y = w * 2
    earlier = y.sum()
    y.data = lm.ones(3)
    with pytest.raises(RuntimeError, match="another shape"):
        y.sum().backward()
    earlier.backward()
    assert w.grad.tolist() == [[2] * 3] * 2


def test_detach_lets_go_of_the_history():
    x = lm.ones(4, requires_grad=True) * 2
    source, detached = weakref.ref(x), x.detach()[1:]
    del x
    assert source() is None and detached.tolist() == [2, 2, 2]


def test_aliases_keep_no_old_values_alive(device):
    x, aliases = lm.ones(1 << 16).realize(), []
    before = lm.stats().bytes_in_use
    for _ in range(20):
        aliases += [x.detach(), x[:5], x.data[1:]]
        assert all(alias.node for alias in aliases[-3:])
        x += 1
        x.realize()
    assert lm.stats().bytes_in_use - before < x.nbytes
    assert aliases[1].tolist() == [21] * 5


def test_only_shared_storage_is_saved_once(tmp_path):
    a = lm.asarray([[1.0, 2], [3, 4]])
    tree = {"a": a, "equal": a.copy(), "tied": a.detach(), "row": a[1], "same_row": a.data[1]}
    lm.save(tmp_path / "x", tree)
    assert set(safetensors.numpy.load_file(tmp_path / "x")) == {"a", "equal", "row"}
    loaded = lm.load(tmp_path / "x")
    assert all(loaded[name].tolist() == tensor.tolist() for name, tensor in tree.items())


@pytest.mark.parametrize(
    "name", "add sub mul floordiv mod pow and or xor lshift rshift truediv".split()
)
def test_an_array_is_updated_in_place_and_otherwise_stays_lazy(name):
    kind = np.float32 if name == "truediv" else np.int32
    array, other = np.array([5, 6], kind), np.array([2, 1], kind)
    plain = getattr(operator, f"__{name}__")
    expected, lazy = plain(array, other).tolist(), plain(array, lm.asarray(other))
    assert isinstance(lazy, lm.Tensor) and lazy.tolist() == expected
    assert getattr(operator, f"__i{name}__")(array, lm.asarray(other)) is array
    assert array.tolist() == expected


def test_numpy_functions_read_tensors_and_never_write_to_them():
    x = lm.asarray([0.0, 1.0])
    assert type(np.exp(x)) is np.ndarray and np.add.reduce(x) == 1
    assert (np.float64(0.5) < x).tolist() == [False, True] and (np.float64(2) * x).dtype == x.dtype
    for write in (lambda: np.exp(x, out=x), lambda: np.add.at(x, [0], 1)):
        with pytest.raises(TypeError, match="cannot write to a tensor"):
            write()


@pytest.mark.parametrize(
    "write",
    [
        lambda x, i: x.__setitem__(i, 1),
        lambda x, i: x.__setitem__([i], 1),
        lambda x, i: x.__setitem__(lm.arange(len(x)) == i, 1),
        lambda x, i: x.data[i : i + 1].add_(1),
        lambda x, i: x.__iadd__(lm.arange(len(x)) == i),
    ],
)
def test_threads_lose_no_writes(write):
    x, interval = lm.zeros(400), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda k: [write(x, i) for i in range(k, 400, 4)], range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert x.tolist() == [1] * 400


def test_zeroing_a_gradient_shows_in_its_aliases_and_one_of_another_shape_is_refused():
    p = nn.Parameter(lm.ones(2))
    p.sum().backward()
    alias = p.grad.detach()
    lm.optim.SGD([p], lr=1.0).zero_grad(set_to_none=False)
    assert alias.tolist() == [0, 0]
    p.data = lm.ones(3)
    with pytest.raises(RuntimeError, match="set `grad` to None"):
        p.sum().backward()
