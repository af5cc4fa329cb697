"""What tracing costs a program, and what it leaves behind."""

import cProfile
import gc
import itertools
import pstats
import signal
import sys
import threading
import weakref

import pytest

import lazyml as lm
from lazyml import ambient, nn
from lazyml.runtime.lock import lock
from lazyml.tensor import tracing


def marker():
    pass


def test_a_function_that_cannot_replay_is_seldom_traced_and_recovers():
    traced, hooks = [], []
    hooks.append(lambda: traced.append(ambient.trace.get() is not None))

    @lm.capture
    def f(x):
        for hook in hooks:
            hook()
        return x + 1

    for _ in range(1000):
        f(lm.ones(()))
    assert len(traced) == 1000 and sum(traced) < 16 and any(traced[300:])
    hooks.clear()
    assert {f(lm.ones(())).item() for _ in range(1200)} == {2}
    assert f.replay_count > 0


@pytest.mark.filterwarnings("ignore:.*gains nothing")
@pytest.mark.parametrize("as_argument", [False, True])
def test_state_that_changes_at_every_call_leaves_few_recordings(as_argument):
    count = 0
    f = lm.capture(lambda x, n: x * (count >= 0) + n)
    for step in range(1000):
        count, n = (0, step) if as_argument else (step, 0)
        assert f(lm.ones(()), n).item() == 1 + n
    families = f._shelf.families.values()
    assert f.record_count < (200 if as_argument else 30)
    assert len(families) <= 64 and sum(len(family.recordings) for family in families) <= 4


@pytest.mark.parametrize("as_argument", [False, True])
def test_a_model_that_has_been_replaced_is_freed(as_argument):
    model, weights = None, []
    f = lm.capture((lambda x, m: m(x)) if as_argument else (lambda x, m: model(x)))
    for _ in range(3):
        model = nn.Linear(2, 2)
        weights.append(weakref.ref(model.weight))
        with lm.no_grad():
            for _ in range(4):
                f(lm.ones(2), model if as_argument else None)
    gc.collect()
    assert [weight() is None for weight in weights] == [True, True, False]
    assert f.replay_count == 6


def test_another_profiler_goes_on_working():
    names = []
    f = lm.capture(lambda x: x + 1)

    def profiler(frame, event, argument):
        names.append(frame.f_code.co_name)

    sys.setprofile(profiler)
    try:
        results = [f(lm.ones(())) for _ in range(3)]
        assert sys.getprofile() is profiler
    finally:
        sys.setprofile(None)
    assert [x.item() for x in results] == [2] * 3
    assert "<lambda>" in names and f.replay_count == 1


def test_cprofile_goes_on_working():
    f = lm.capture(lambda x: x + 1)
    with cProfile.Profile() as profile:
        for _ in range(3):
            f(lm.ones(()))
        marker()
    assert "marker" in pstats.Stats(profile).get_stats_profile().func_profiles
    assert f.replay_count == 1


def test_a_call_from_a_debugger_is_plain():
    state, results = [1.0], []
    f = lm.capture(lambda x: x * state[0])

    def debugger(frame, event, argument):
        for state[0] in (1.0, 1.0, 1.0, 1.0, 2.0):
            results.append(f(lm.ones(())).item())

    before = sys.gettrace()
    sys.settrace(debugger)
    marker()
    sys.settrace(before)
    assert results == [1, 1, 1, 1, 2] and f.replay_count == 0


def test_threads_can_trace_and_replay_at_once():
    f, results = lm.capture(lambda x, s: x * s), {}

    def work(n):
        results[n] = [f(lm.full(2, float(n)), float(s)).tolist() for s in range(20)]

    threads = [threading.Thread(target=work, args=(n,)) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {n: [[n * s] * 2 for s in range(20)] for n in range(4)}


def _lock_is_free():
    found = []
    thread = threading.Thread(
        target=lambda: found.append(lock.acquire(False) and not lock.release())
    )
    thread.start()
    thread.join()
    return found[0]


@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize("earlier_calls", [0, 1])
def test_ctrl_c_anywhere_in_a_trace_is_raised_and_leaves_nothing_open(earlier_calls):
    """Another profiler, to which the trace's passes its events, sends the signal."""
    handler = signal.getsignal(signal.SIGINT)

    def events_if_missed(moment):
        weights = [nn.Parameter(lm.zeros(2)) for _ in range(2)]
        optimizer, events = lm.optim.SGD(weights, lr=1.0), itertools.count()

        @lm.capture
        def step():
            optimizer.zero_grad()
            sum(weight[1:].sum() for weight in weights).backward()
            optimizer.step()

        def profiler(frame, event, argument):
            if sys.getprofile() is not profiler and next(events) == moment:
                signal.raise_signal(signal.SIGINT)

        for _ in range(earlier_calls):
            step()
        sys.setprofile(profiler)
        try:
            step()
        except KeyboardInterrupt:
            pass
        else:
            return next(events)
        finally:
            restored = sys.getprofile() is profiler
            sys.setprofile(None)
        assert restored and signal.getsignal(signal.SIGINT) is handler
        assert gc.isenabled() and _lock_is_free()
        assert ambient.trace.get() is None and not ambient.keep_pending.get()
        assert lm.is_grad_enabled() and weights[0].tolist() == weights[1].tolist()

    moment = 0
    while (count := events_if_missed(moment)) is None:
        moment += 23
    assert 200 < count <= moment
    # After the last few events, the hook hears of no call at which to raise it.
    assert not any(map(events_if_missed, range(count - 5, count)))


def test_a_trace_can_end_at_any_moment_as_in_the_handler_of_a_signal():
    def run(wrap, moment=None):
        weight, events = nn.Parameter(lm.ones(2)), itertools.count()
        optimizer = lm.optim.SGD([weight], lr=0.5)

        def step():
            optimizer.zero_grad()
            (weight * weight).sum().backward()
            optimizer.step()

        def profiler(frame, event, argument):
            if event == "call" and ambient.trace.get() and next(events) == moment:
                tracing.give_up("of a signal")

        sys.setprofile(profiler)
        try:
            wrap(step)()
        finally:
            sys.setprofile(None)
        return weight.tolist(), weight.grad.tolist(), next(events)

    *expected, _ = run(lambda f: f)
    for moment in range(run(lm.capture)[-1]):
        assert [*run(lm.capture, moment)[:2]] == expected


def test_checking_traces_every_call(monkeypatch):
    monkeypatch.setenv("LAZYML_CHECK", "1")
    f = lm.capture(lambda x, s: x * s)
    assert [f(lm.ones(()), float(s)).item() for s in range(20)] == list(range(20))
    assert (f.record_count, f.replay_count) == (1, 0)


def test_a_reset_forgets_the_recordings():
    f = lm.capture(lambda x: x + 1)
    for _ in range(2):
        assert [f(lm.ones(())).item() for _ in range(3)] == [2] * 3
        f.reset()
    assert (f.record_count, f.replay_count) == (2, 2)
