"""What a replay could not repeat is an error."""

import numpy as np
import pytest

import lazyml as lm


@pytest.mark.parametrize("read", [float, bool, repr, np.asarray, lm.Tensor.item])
def test_reading_a_value_names_the_line(read):
    @lm.capture
    def f(x):
        return read(x.sum())

    line = f.__wrapped__.__code__.co_firstlineno + 2
    with pytest.raises(lm.CaptureError, match=rf"test_refusals\.py, line {line},"):
        f(lm.ones(2))


@pytest.mark.parametrize("size", [None, 3])
def test_numpy_noise_made_inside_is_refused_at_the_second_call(device, rng, size):
    f = lm.capture(lambda x: x + rng.normal(size=size))
    f(lm.ones(3))
    with pytest.raises(lm.CaptureError, match="host data that differs"):
        f(lm.ones(3))


def test_keeping_a_tensor_in_a_list_is_refused():
    kept = []
    f = lm.capture(lambda x: kept.append(x * 2))
    with pytest.raises(lm.CaptureError, match="keeps a tensor"):
        for _ in range(3):
            f(lm.ones(2))


def test_a_gradient_does_not_pass_into_it():
    y = lm.capture(lm.sum)(lm.ones(2, requires_grad=True))
    with pytest.raises(lm.CaptureError, match="gradient cannot pass"):
        y.backward()


def test_a_function_that_raises_changes_no_tensor():
    total = lm.zeros(2)

    @lm.capture
    def f():
        total[...] += 1
        raise KeyError

    with pytest.raises(KeyError):
        f()
    assert total.tolist() == [0, 0]


def test_a_changed_variable_is_found_by_checking_and_seen_after_a_reset(monkeypatch):
    factor = 2
    f = lm.capture(lambda x: x * factor)
    assert [f(lm.ones(())).item() for _ in range(3)] == [2, 2, 2]
    factor = 3
    with monkeypatch.context() as patch, pytest.raises(lm.CaptureError):
        patch.setenv("LAZYML_CHECK", "1")
        f(lm.ones(()))
    f.reset()
    assert f(lm.ones(())).item() == 3
