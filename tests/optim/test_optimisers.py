import copy

import numpy as np
import pytest
import torch

import lazyml as lm

SHAPES = [(3, 4), (5,), ()]
CASES = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "weight_decay": 0.1, "nesterov": True}),
    ("SGD", {"momentum": 0.8, "dampening": 0.3, "maximize": True}),
    ("Adam", {}),
    ("Adam", {"betas": (0.0, 0.9), "weight_decay": 0.1, "amsgrad": True, "maximize": True}),
    ("AdamW", {"weight_decay": 0.2, "eps": 1e-3}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.9, "momentum": 0.5, "centered": True, "weight_decay": 0.1}),
]


class Twins:
    """The same parameters in both libraries."""

    def __init__(self, rng, shapes=SHAPES):
        self.rng = rng
        arrays = [np.asarray(rng.normal(size=shape), np.float32) for shape in shapes]
        self.ours = [lm.asarray(array, requires_grad=True) for array in arrays]
        self.theirs = [torch.tensor(array, requires_grad=True) for array in arrays]

    def set_gradients(self, without=None):
        for at, (mine, other) in enumerate(zip(self.ours, self.theirs, strict=True)):
            grad = np.asarray(self.rng.normal(size=mine.shape), np.float32)
            mine.grad, other.grad = lm.asarray(grad), torch.tensor(grad)
            if at == without:
                mine.grad = other.grad = None

    def step(self, *optimisers, without=None):
        self.set_gradients(without)
        for optimiser in optimisers:
            optimiser.step()

    def check(self):
        for mine, other in zip(self.ours, self.theirs, strict=True):
            np.testing.assert_allclose(mine.numpy(), other.detach(), rtol=1e-5, atol=1e-6)


def grouped(params):
    return [{"params": params[:2]}, {"params": params[2:], "lr": 0.01}]


@pytest.mark.parametrize(("name", "options"), CASES)
def test_steps_follow_pytorch(device, rng, name, options):
    twins = Twins(rng)
    ours = getattr(lm.optim, name)(grouped(twins.ours), lr=0.05, **options)
    theirs = getattr(torch.optim, name)(grouped(twins.theirs), lr=0.05, **options)
    for _ in range(8):
        twins.step(ours, theirs)
    twins.check()


@pytest.mark.parametrize(("name", "options"), CASES)
def test_a_parameter_without_a_gradient_sits_the_step_out(rng, name, options):
    twins = Twins(rng, [(2,)] * 20)
    ours = getattr(lm.optim, name)(grouped(twins.ours), lr=0.05, **options)
    theirs = getattr(torch.optim, name)(grouped(twins.theirs), lr=0.05, **options)
    for without in (0, None, 19, 1, None, 1, None):
        twins.step(ours, theirs, without=without)
    twins.check()


@pytest.mark.parametrize(("name", "options"), [CASES[1], CASES[4], CASES[7]])
def test_training_goes_on_from_pytorchs_state(rng, name, options):
    twins = Twins(rng)
    ours = getattr(lm.optim, name)(twins.ours, lr=1.0, **options)
    theirs = getattr(torch.optim, name)(twins.theirs, lr=0.05, **options)
    for _ in range(3):
        twins.step(theirs)
    with lm.no_grad():
        for mine, other in zip(twins.ours, twins.theirs, strict=True):
            mine[...] = other.detach().numpy()
    saved = theirs.state_dict()
    state = {n: {k: v.numpy() for k, v in part.items()} for n, part in saved["state"].items()}
    ours.load_state_dict({**saved, "state": state})
    for _ in range(3):
        twins.step(ours, theirs)
    twins.check()


def test_a_state_that_does_not_fit_changes_nothing(rng):
    twins, others = Twins(rng), Twins(rng, [(3, 4), (6,), ()])
    ours, theirs = lm.optim.Adam(twins.ours), torch.optim.Adam(twins.theirs)
    foreign = lm.optim.Adam(others.ours, lr=9.0)
    others.step(foreign)
    twins.step(ours, theirs)
    for state, words in [
        (foreign.state_dict(), r"shape \(6,\)"),
        (lm.optim.SGD(twins.ours).state_dict(), "another kind"),
        (lm.optim.Adam(twins.ours[:1]).state_dict(), "groups of"),
    ]:
        with pytest.raises(ValueError, match=words):
            ours.load_state_dict(state)
    twins.step(ours, theirs)
    twins.check()


def test_a_copied_state_does_not_move_with_later_steps(device, rng):
    twins = Twins(rng)
    optimiser = lm.optim.Adam(twins.ours)
    twins.step(optimiser)
    saved, first = copy.deepcopy(optimiser.state_dict())["state"][0], twins.ours[0].grad.numpy()
    twins.step(optimiser)
    assert saved["step"].item() == 1
    np.testing.assert_allclose(saved["exp_avg"].numpy(), 0.1 * first, rtol=1e-6)


def test_half_precision_parameters_keep_float32_state(device):
    weight = lm.ones(4, lm.float16).requires_grad_()
    optimiser = lm.optim.Adam([weight], lr=0.25)
    weight.grad = lm.full(4, 1e-4, lm.float16)  # whose square is zero in float16
    optimiser.step()
    assert (weight.dtype, weight.tolist()) == (lm.float16, [0.75] * 4)


def test_a_step_is_one_submission_in_place(vulkan):
    weight = lm.ones(1 << 16).requires_grad_()
    optimiser = lm.optim.Adam([weight])
    weight.grad = lm.ones(1 << 16).realize()
    for _ in range(2):
        optimiser.step()
    lm.reset_peak_bytes()
    before = lm.stats()
    optimiser.step()
    assert lm.stats().submits == before.submits + 1
    assert lm.stats().peak_bytes - before.bytes_in_use < weight.nbytes // 4


@pytest.mark.parametrize(("most", "order"), [(0.5, 2), (100, 2), (0.5, 1), (0.5, np.inf)])
def test_clipping_by_norm_follows_pytorch(device, rng, most, order):
    twins = Twins(rng)
    twins.set_gradients(without=2)
    total = lm.nn.utils.clip_grad_norm_(twins.ours, most, order)
    expected = torch.nn.utils.clip_grad_norm_(twins.theirs, most, order)
    lm.optim.SGD(twins.ours, lr=1).step()
    torch.optim.SGD(twins.theirs, lr=1).step()
    twins.check()
    assert total.item() == pytest.approx(expected.item(), rel=1e-5)
    np.testing.assert_allclose(twins.ours[0].grad.numpy(), twins.theirs[0].grad, rtol=1e-5)


def test_clipping_by_value_follows_pytorch(device, rng):
    twins = Twins(rng)
    twins.set_gradients()
    lm.nn.utils.clip_grad_value_(twins.ours, 0.3)
    torch.nn.utils.clip_grad_value_(twins.theirs, 0.3)
    for mine, other in zip(twins.ours, twins.theirs, strict=True):
        np.testing.assert_array_equal(mine.grad.numpy(), other.grad)


def test_an_optimiser_of_your_own_overrides_step(device):
    class Signs(lm.optim.Optimizer):
        @lm.no_grad()
        def step(self):
            for group in self.param_groups:
                for param in group["params"]:
                    param -= group["lr"] * lm.sign(param.grad)

    weight = lm.asarray([2.0, -2.0], requires_grad=True)
    optimiser = Signs([weight], {"lr": 0.5})
    (weight * weight).sum().backward()
    optimiser.step()
    assert weight.tolist() == [1.5, -1.5]


@pytest.mark.parametrize(
    ("error", "words", "make"),
    [
        (ValueError, "no parameters", lambda w: lm.optim.SGD([])),
        (TypeError, "in a list", lambda w: lm.optim.SGD(w)),
        (ValueError, "more than once", lambda w: lm.optim.SGD([w, w])),
        (ValueError, "result of an operation", lambda w: lm.optim.SGD([w * 2])),
        (ValueError, "lr", lambda w: lm.optim.Adam([w], lr=-1)),
        (ValueError, "betas", lambda w: lm.optim.Adam([w], betas=(0.9, 1))),
        (ValueError, "nesterov", lambda w: lm.optim.SGD([w], nesterov=True)),
    ],
)
def test_bad_arguments_are_refused(error, words, make):
    with pytest.raises(error, match=words):
        make(lm.ones(2).requires_grad_())
