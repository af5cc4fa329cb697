"""Ctrl-C at every point of a read or a training step, and then going on."""

import contextvars
import itertools
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lazyml as lm
from lazyml import ambient
from lazyml.runtime.interrupts import Uninterrupted
from lazyml.runtime.lock import lock
from tests.support.interrupts import interrupted

pytestmark = pytest.mark.usefixtures("interruptible", "without_collector_callbacks")


def slice_update(x):
    x[1:] += 1
    return x


def whole_update(x):
    x *= 2
    x += 1
    return x


def pure(x):
    return x.sum(axis=0) + x


@pytest.mark.parametrize("program", [slice_update, whole_update, pure])
@pytest.mark.parametrize("uploaded", [False, True])
def test_a_read_that_is_interrupted_anywhere_gives_the_right_value_next_time(
    device, program, uploaded
):
    program(lm.asarray(np.zeros((6, 8), np.float32))).numpy()  # later reads find the plan
    outcomes = []
    for point in itertools.count():
        array = np.full((6, 8), point, np.float32)
        x = lm.asarray(array)
        if uploaded:
            lm.synchronize()
        result = program(x)
        del x
        if not point:
            assert bool(lm.schedule(result).plan.overwritten) == (program is not pure)
        outcomes.append(interrupted(result.numpy, point))
        np.testing.assert_array_equal(result.numpy(), program(array), f"at point {point}")
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if outcomes[-1] is None:
            break
    assert False not in outcomes and len(outcomes) > 40


def test_an_interrupt_while_planning_and_compiling_loses_nothing(device):
    for number, point in enumerate((30, 300, 1000, 2000, 4000, 8000)):
        array = np.ones((3, 5 + number), np.float32)
        x = slice_update(lm.asarray(array))
        interrupted(x.numpy, point)
        np.testing.assert_array_equal(x.numpy(), slice_update(array))


def test_an_interrupted_upload_harms_no_other(device):
    for point in itertools.count():
        array = np.full(100, point, np.float32)
        before = lm.asarray(array)
        outcome = interrupted(lambda array=array: lm.asarray(-array), point)
        after = lm.asarray(array + 1)
        assert (before.numpy() == point).all() and (after.numpy() == point + 1).all()
        if outcome is None:
            break
    assert point > 10


def test_an_interrupted_step_is_whole_or_not_taken_and_leaves_no_mode_set():
    params = [lm.nn.Parameter(lm.zeros(2)) for _ in range(3)]
    optimizer = lm.optim.SGD(params, lr=1.0)

    def step():
        optimizer.zero_grad()
        with lm.no_grad(), lm.amp.autocast(dtype=lm.float16):
            pass
        (-sum(p.sum() for p in params)).backward()
        optimizer.step()

    step()
    step()
    for point in itertools.count():
        outcome = interrupted(step, point)
        assert outcome is not False, f"swallowed at point {point}"
        assert lm.is_grad_enabled() and ambient.autocast.get() is None, f"at point {point}"
        assert len({p.tolist()[0] for p in params}) == 1, f"at point {point}"
        if outcome is None:
            break
    assert point > 100


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer's signal")
def test_a_real_signal_never_leaves_the_lock_held():
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for microseconds in range(50, 550):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, microseconds / 1e6)
                while True:
                    with lock, lock:
                        pass
            assert not lock._is_owned()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def test_a_thread_that_inherits_the_context_starts_with_gradients_on():
    """Every thread does on free-threaded Python."""
    with lm.no_grad(), ThreadPoolExecutor(1) as pool:
        assert pool.submit(contextvars.copy_context().run, lm.is_grad_enabled).result()


def test_a_ctrl_c_that_was_put_off_leaves_a_profiler_in_place():
    def profiler(frame, event, argument):
        pass

    finished = False
    sys.setprofile(profiler)
    try:
        with pytest.raises(KeyboardInterrupt), Uninterrupted(), Uninterrupted():
            signal.raise_signal(signal.SIGINT)
            finished = True
        assert finished and sys.getprofile() is profiler
    finally:
        sys.setprofile(None)
