import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import lazyml as lm
import lazyml.nn.functional as F
from lazyml.ir import references
from lazyml.ir.references import count_holders


def test_a_write_to_a_buffer_that_nothing_else_holds_copies_nothing(device):
    x = lm.asarray(np.zeros((256, 256)), lm.float32)
    x[3] = 1
    assert len(lm.schedule(x).kernels) == 1
    lm.reset_peak_bytes()
    before = lm.stats().peak_bytes
    x.realize()
    x += 1
    x.realize()
    assert lm.stats().peak_bytes - before < x.nbytes
    assert_array_equal(x.numpy()[:, 0], 1 + (np.arange(256) == 3))


def test_a_buffer_that_is_still_held_is_left_alone(device):
    x = lm.asarray(np.zeros((4, 4)), lm.float32)
    earlier, doubled = x.copy(), x * 2
    x[3] = 1
    assert x.numpy().sum() == 4 and not earlier.numpy().any() and not doubled.numpy().any()


def composite_of_several_results(x, w):
    return F.layer_norm(x * w, (4,), w[0], w[1])


@pytest.mark.parametrize(
    "function", [lm.multiply, lm.divide, lm.matmul, lm.hypot, composite_of_several_results]
)
@pytest.mark.parametrize("pending_write", [False, True])
def test_a_value_that_only_a_gradient_still_needs_is_not_reused(device, function, pending_write):
    def gradient(disturbed):
        w = lm.asarray(np.arange(1, 17, dtype=np.float32).reshape(4, 4), requires_grad=True)
        x = lm.asarray(np.arange(2, 18, dtype=np.float32).reshape(4, 4) ** 2)
        y = function(x, w)
        if disturbed:
            x += 100  # with the history alone holding its old value
            lm.realize(y, x) if pending_write else (y.realize(), x.realize())
        del x
        if disturbed:
            y.realize()
        (y * lm.eye(4)).sum().backward()
        return w.grad.numpy()

    np.testing.assert_allclose(gradient(True), gradient(False), rtol=1e-4, atol=1e-6)


def test_holders_are_counted_alike_under_a_profiler_that_reads_locals():
    def counts():
        lone, shared = [object()], [object()] * 3
        return count_holders(lone) + count_holders(shared[:1])

    sys.setprofile(lambda frame, event, argument: frame.f_locals and None)
    try:
        profiled = counts()
    finally:
        sys.setprofile(None)
    assert profiled == counts() == [0, 3]


def test_nothing_is_reused_when_counts_make_no_sense(monkeypatch):
    monkeypatch.setattr(references, "_count", lambda _: 2)
    x = lm.asarray(np.zeros(4, np.float32))
    x += 1
    assert not lm.schedule(x).plan.overwritten and x.tolist() == [1] * 4


def test_one_module_reads_reference_counts():
    package = Path(lm.__file__).parent
    files = (*package.rglob("*.py"), *package.glob("runtime/**/*.py"))
    assert {file.name for file in files if "getrefcount" in file.read_text()} == {"references.py"}
