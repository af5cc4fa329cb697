"""How gradients are asked for, where they go, and what is refused."""

import threading

import numpy as np
import pytest

import lazyml as lm
import lazyml.nn.functional as F


def leaf(values):
    return lm.asarray(values, lm.float32, requires_grad=True)


def test_gradients_accumulate_into_tensors_of_their_own(device):
    x, y = leaf([1, 2]), leaf([3, 4])
    (x + y).sum().backward()
    x.grad *= 10
    (x * y).sum().backward()
    assert (x.grad.tolist(), y.grad.tolist()) == ([13, 14], [2, 3])


def test_reading_and_writing_before_backward_change_no_gradient(device):
    x, w, b = lm.asarray([[1.0, 2.0]]), leaf([[3, 4], [-5, -6]]), leaf([1, 1])
    loss = (F.relu(F.linear(x, w, b)) ** 2).sum()
    assert loss.item() == 144
    with lm.no_grad():
        w += 100
        x *= 0
    lm.realize(w, x)
    loss.backward()
    assert b.grad.tolist() == [24, 0]
    assert w.grad.tolist() == [[24, 48], [0, 0]]


def test_history_is_used_up_unless_it_is_retained():
    x = leaf(3)
    y = x * x
    y.backward(retain_graph=True)
    y.backward()
    with pytest.raises(RuntimeError, match="retain_graph"):
        y.backward()
    assert x.grad.item() == 12


def test_no_grad_and_detach_stop_gradients():
    x = leaf([2])
    with lm.no_grad():
        frozen = F.gelu(x)
        with lm.enable_grad():
            assert F.gelu(x).requires_grad
    assert not frozen.requires_grad
    (x * x.detach()).sum().backward()
    assert x.grad.tolist() == [2]


def test_no_grad_holds_in_one_thread_only():
    x, seen = leaf(1), []
    with lm.no_grad():
        thread = threading.Thread(target=lambda: seen.append((x * 2).requires_grad))
        thread.start()
        thread.join()
    assert seen == [True]


def test_a_composite_gives_only_the_gradients_that_are_wanted():
    x, w, b = leaf([[1, 2]]), leaf([[3, 4]]), lm.zeros(1)
    (of_w,) = lm.autograd.grad(F.linear(x, w, b).sum(), w)
    assert of_w.tolist() == [[1, 2]]
    assert x.grad is None
    F.linear(x, w.detach(), b).sum().backward()
    assert (x.grad.tolist(), w.grad, b.grad) == ([[3, 4]], None, None)


def test_a_gradient_crosses_devices(vulkan):
    x = leaf([1, 2])
    (x.to_device("numpy") ** 2).sum().backward()
    assert (x.grad.device, x.grad.tolist()) == (vulkan, [2, 4])


def test_a_long_chain_needs_no_recursion():
    x = y = leaf(1)
    for _ in range(2000):
        y = y + x
    y.backward()
    assert x.grad.item() == 2001


@pytest.mark.parametrize(
    ("error", "words", "action"),
    [
        (ValueError, "single number", lambda: (leaf([1, 2]) * 2).backward()),
        (ValueError, "does not fit", lambda: (leaf([1, 2]) * 2).backward(lm.ones(3))),
        (RuntimeError, "does not require", lambda: lm.ones(()).backward()),
        (TypeError, "floating-point", lambda: lm.arange(3).requires_grad_()),
        (RuntimeError, "in place", lambda: leaf([1]).__iadd__(1)),
        (RuntimeError, "allow_unused", lambda: lm.autograd.grad(leaf(1) * 2, leaf(1))),
        (ValueError, "single number", lambda: lm.grad(lambda x: x)(lm.ones(2))),
        (TypeError, "int64", lambda: lm.grad(lambda x: x * 1.0)(lm.asarray(1))),
    ],
)
def test_misuse_is_refused(error, words, action):
    with pytest.raises(error, match=words):
        action()


def test_grad_follows_nested_arguments(device):
    def loss(params, x):
        return (params["w"] * x + params["b"][0]).sum(), "extra"

    params = {"w": lm.asarray([1.0, 2.0]), "b": [lm.asarray(0.5), lm.asarray(7.0)]}
    both = lm.value_and_grad(loss, argnums=(0, 1), has_aux=True)
    (value, extra), (of_params, of_x) = both(params, lm.asarray([3.0, 4.0]))
    assert (value.item(), extra, of_x.tolist()) == (12, "extra", [1, 2])
    assert of_params["w"].tolist() == [3, 4]
    assert [b.item() for b in of_params["b"]] == [2, 0]


def test_grad_nests_without_confusing_its_variables(device):
    assert lm.grad(lm.grad(lm.grad(lambda x: x**4)))(2.0).item() == pytest.approx(48)
    assert lm.grad(lambda x: x * lm.grad(lambda y: x + y)(x))(5.0).item() == 1


class Cube(lm.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(x)
        ctx.factor = factor
        return x**3, x > 0

    @staticmethod
    def backward(ctx, gradient, _):
        (x,) = ctx.saved_tensors
        return gradient * ctx.factor * x * x, None


def test_a_function_supplies_its_own_gradient(device):
    x = leaf([2])
    cube, positive = Cube.apply(x, 3)
    (slope,) = lm.autograd.grad(cube.sum(), x, create_graph=True)
    slope.sum().backward()
    assert (cube.tolist(), slope.tolist(), x.grad.tolist()) == ([8], [12], [12])
    assert not positive.requires_grad


def test_a_function_that_returns_a_misshapen_gradient_is_named():
    class Wrong(lm.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, gradient: gradient.sum())

    with pytest.raises(ValueError, match=r"Wrong.backward .* shape \(\)"):
        Wrong.apply(leaf([1, 2])).sum().backward()


def test_gradcheck_tells_right_from_wrong(device):
    x = np.float32([0.5, -1.5])
    assert lm.gradcheck(lambda x: Cube.apply(x, 3), [x])
    assert not lm.gradcheck(lambda x: Cube.apply(x, 2), [x], raise_exception=False)
    with pytest.raises(lm.autograd.GradcheckError, match="finite differences"):
        lm.gradcheck(lambda x: Cube.apply(x, 2), [x])
