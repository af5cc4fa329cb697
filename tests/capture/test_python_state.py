"""Whatever Python state a captured function reads or changes, it gives what the plain one gives."""

import argparse
import collections
import contextvars
import dataclasses
import enum
import functools
import io
import itertools
import logging
import math
import operator
import os
import queue
import random
import sys
import threading
import time
import types
import weakref

import numpy as np
import pytest

import lazyml as lm
import lazyml.nn.functional as F
from lazyml import nn

FACTOR = 1.0
CHANGES, EFFECTS = [], []


def listed(cases):
    return lambda case: cases.append(case) or case


class Plain:
    pass


def holding(**attributes):
    instance = Plain()
    vars(instance).update(attributes)
    return instance


def setter(owner, name, value=2.0):
    return lambda: setattr(owner, name, value)


def _times_factor(x):
    return x * FACTOR


# Each gives a function, and something that changes its result from 1 to 2.


@listed(CHANGES)
def a_global_of_a_function_that_it_calls(patch):
    return lambda x: _times_factor(x), lambda: patch.setitem(globals(), "FACTOR", 2.0)


@listed(CHANGES)
def a_global_that_comes_to_hide_a_builtin(patch):
    return lambda x: x * round(1.0), lambda: patch.setitem(globals(), "round", lambda _: 2)


@listed(CHANGES)
def a_closed_over_variable(patch):
    factor = 1

    def change():
        nonlocal factor
        factor = 2

    return lambda x: x * factor, change


@listed(CHANGES)
def a_default(patch):
    def f(x, factor=1.0):
        return x * factor

    return f, setter(f, "__defaults__", (2.0,))


@listed(CHANGES)
def a_default_of_a_function_that_is_not_called(patch):
    def other(factor=1.0):
        pass

    return lambda x: x * other.__defaults__[0], setter(other, "__defaults__", (2.0,))


@listed(CHANGES)
def the_factory_of_a_defaultdict(patch):
    table = collections.defaultdict(float)
    return lambda x: x * (1 + (table.default_factory is int)), setter(table, "default_factory", int)


@listed(CHANGES)
def a_keyword_default(patch):
    def f(x, *, factor=1.0):
        return x * factor

    return f, lambda: f.__kwdefaults__.update(factor=2.0)


@listed(CHANGES)
def the_code_of_a_function(patch):
    def f(x):
        return x * 1

    return f, setter(f, "__code__", (lambda x: x * 2).__code__)


@listed(CHANGES)
def an_attribute_of_a_function(patch):
    def f(x):
        return x * f.factor

    f.factor = 1.0
    return f, setter(f, "factor")


@listed(CHANGES)
def a_nested_attribute(patch):
    config = argparse.Namespace(loss=holding(factor=1.0))
    return lambda x: x * config.loss.factor, setter(config.loss, "factor")


@listed(CHANGES)
def an_attribute_read_through_a_new_object(patch):
    config = holding(factor=1.0)
    return lambda x: x * types.SimpleNamespace(a=config).a.factor, setter(config, "factor")


@listed(CHANGES)
def a_slot(patch):
    config = type("Config", (), {"__slots__": ("factor",)})()
    config.factor = 1.0
    return lambda x: x * config.factor, setter(config, "factor")


@listed(CHANGES)
def a_class_attribute(patch):
    base = type("Base", (), {"factor": 1.0})
    config = type("Config", (base,), {})()
    return lambda x: x * config.factor, setter(base, "factor")


@listed(CHANGES)
def an_attribute_that_comes_to_hide_that_of_the_class(patch):
    config = type("Config", (), {"factor": 1.0})()
    return lambda x: x * config.factor, setter(config, "factor")


@listed(CHANGES)
def the_class_of_an_object(patch):
    config = type("One", (), {"factor": 1.0})()
    return lambda x: x * config.factor, setter(config, "__class__", type("Two", (), {"factor": 2}))


@listed(CHANGES)
def the_dict_of_an_object(patch):
    config = holding(factor=1.0)
    return lambda x: x * config.factor, setter(config, "__dict__", {"factor": 2.0})


@listed(CHANGES)
def a_property(patch):
    config = type("Config", (), {"factor": property(lambda self: self._hidden)})()
    config._hidden = 1.0
    return lambda x: x * config.factor, setter(config, "_hidden")


@listed(CHANGES)
def an_operator_method(patch):
    kind = type("Table", (), {"__getitem__": lambda self, key: 1.0})
    table = kind()
    return lambda x: x * table[0], setter(kind, "__getitem__", lambda self, key: 2.0)


@listed(CHANGES)
def a_computed_attribute_name(patch):
    config, number = holding(factor3=1.0), 3
    return lambda x: x * getattr(config, f"factor{number}"), setter(config, "factor3")


@listed(CHANGES)
def an_attribute_read_through_vars(patch):
    config = holding(factor=1.0)
    return lambda x: x * sum(vars(config).values()), setter(config, "factor")


@listed(CHANGES)
def an_absent_attribute(patch):
    config = Plain()
    return lambda x: x * getattr(config, "factor", 1.0), setter(config, "factor")


@listed(CHANGES)
def an_absent_attribute_whose_error_is_caught(patch):
    config = Plain()

    def f(x):
        try:
            return x * config.factor
        except:  # noqa: E722
            return x * 1

    return f, setter(config, "factor")


@listed(CHANGES)
def a_dict_with_its_keys_as_attributes(patch):
    config = type("Config", (dict,), {"__getattr__": dict.__getitem__})(factor=1.0)
    return lambda x: x * config.factor, lambda: config.update(factor=2.0)


@listed(CHANGES)
def an_attribute_of_a_python_module(patch):
    patch.setattr(math, "factor", 1.0, raising=False)
    return lambda x: x * math.factor, setter(math, "factor")


@listed(CHANGES)
def a_module_that_it_imports(patch):
    module = types.ModuleType("settings_of_a_test")
    module.factor = 1.0
    patch.setitem(sys.modules, module.__name__, module)

    def f(x):
        from settings_of_a_test import factor

        return x * factor

    return f, setter(module, "factor")


@listed(CHANGES)
def a_function_of_the_library(patch):
    return lambda x: F.relu(x), lambda: patch.setattr(F, "relu", lambda x: x * 2)


@listed(CHANGES)
def a_function_that_a_layer_calls(patch):
    return nn.Dropout(0.0), lambda: patch.setattr(F, "dropout", lambda x, *rest: x * 2)


@listed(CHANGES)
def a_field_that_only_the_library_reads(patch):
    weights = dataclasses.make_dataclass("Weights", ["a", "b"])(lm.ones(()), lm.ones(()))
    gradient = lm.grad(lambda w: w.a * w.b)
    return lambda x: gradient(weights).a, setter(weights, "b", lm.full((), 2.0))


@listed(CHANGES)
def an_operator_that_is_decorated(patch):
    config = holding(factor=1.0)
    return type("F", (), {"__call__": lm.no_grad(lambda _, x: x * config.factor)})(), setter(
        config, "factor"
    )


@listed(CHANGES)
def an_attribute_of_a_base_class_that_calls_itself(patch):
    class Base(nn.Module):
        def forward(self, x):
            return x * self.factor()

        def factor(self):
            return self.scale

    class Derived(Base):
        def forward(self, x):
            return super().forward(x)

    model = Derived()
    model.scale = 1.0
    return model, setter(model, "scale")


@listed(CHANGES)
def the_forward_of_one_layer(patch):
    model = nn.Sequential(nn.ReLU())
    return model, setter(model[0], "forward", lambda x: x * 2)


@listed(CHANGES)
def the_forward_of_a_class_of_layers(patch):
    return nn.Sequential(nn.ReLU()), lambda: patch.setattr(nn.ReLU, "forward", lambda _, x: x * 2)


@listed(CHANGES)
def a_new_layer(patch):
    model = nn.Sequential(nn.ReLU())
    return model, lambda: model.append(nn.Hardtanh(2.0, 3.0))


@listed(CHANGES)
def a_new_hook(patch):
    model = nn.ReLU()
    return model, lambda: model.register_forward_hook(lambda module, args, y: y * 2)


@listed(CHANGES)
def the_state_of_a_hook(patch):
    model, config = nn.ReLU(), holding(factor=1.0)
    model.register_forward_hook(lambda module, args, y: y * config.factor)
    return model, setter(config, "factor")


@listed(CHANGES)
def an_attribute_of_a_parameter(patch):
    weight = nn.Parameter(lm.ones(()))
    weight.factor = 1.0
    return lambda x: x * weight.factor, setter(weight, "factor")


@listed(CHANGES)
def the_shape_of_a_tensor_that_is_not_used(patch):
    other = lm.ones(1)
    return lambda x: x * other.shape[0], setter(other, "data", lm.ones(2))


@listed(CHANGES)
def the_state_of_a_custom_gradient(patch):
    config = holding(factor=1.0)

    class Scaled(lm.autograd.Function):
        forward = staticmethod(lambda context, x: x * 1)
        backward = staticmethod(lambda context, gradient: gradient * config.factor)

    return lm.grad(Scaled.apply), setter(config, "factor")


@listed(CHANGES)
def the_far_end_of_a_long_list(patch):
    factors = [1.0] * 10_000
    return lambda x: x * factors[-1], lambda: factors.__setitem__(-1, 2.0)


@listed(CHANGES)
def a_subclass_of_list(patch):
    factors = type("Factors", (list,), {})([1.0])
    return lambda x: x * factors[0], lambda: factors.__setitem__(0, 2.0)


@listed(CHANGES)
def a_list_in_a_tuple_in_a_dict(patch):
    state = {"a": ([1.0],)}
    return lambda x: x * state["a"][0][0], lambda: state["a"][0].insert(0, 2.0)


@listed(CHANGES)
def the_order_of_a_dict(patch):
    state = collections.OrderedDict(a=1.0, b=2.0)
    return lambda x: x * next(iter(state.values())), lambda: state.move_to_end("a")


@listed(CHANGES)
def a_set(patch):
    flags = {"one"}
    return lambda x: x * (1 + ("two" in flags)), lambda: flags.__ixor__({"one", "two"})


@listed(CHANGES)
def a_deque(patch):
    recent = collections.deque([1.0], maxlen=1)
    return lambda x: x * recent[0], lambda: recent.append(2.0)


@listed(CHANGES)
def a_view_of_a_dict(patch):
    state = {"a": 1.0}
    values = state.values()
    return lambda x: x * sum(values), lambda: state.update(a=2.0)


@listed(CHANGES)
def a_bound_method_of_a_dict(patch):
    state = {"a": 1.0}
    get = state.get
    return lambda x: x * get("a"), lambda: state.update(a=2.0)


@listed(CHANGES)
def a_number_that_becomes_an_equal_one_of_another_type(patch):
    state = [1]
    return lambda x: x * (1 + isinstance(state[0], float)), lambda: state.__setitem__(0, 1.0)


@listed(CHANGES)
def an_array(patch):
    array = np.ones(10_000, np.float32)
    return lambda x: x * np.mean(array[-1:]), lambda: array[-1:].fill(2)


@listed(CHANGES)
def the_environment(patch):
    return lambda x: x * int(os.getenv("FACTOR", "1")), lambda: patch.setenv("FACTOR", "2")


@listed(CHANGES)
def a_context_variable(patch):
    variable = contextvars.ContextVar("factor", default=1.0)
    return lambda x: x * variable.get(), lambda: variable.set(2.0)


@listed(CHANGES)
def an_attribute_that_comes_to_hide_that_of_the_metaclass(patch):
    config = type("Meta", (type,), {"factor": 1.0})("Config", (), {})
    return lambda x: x * config.factor, setter(config, "factor")


@listed(CHANGES)
def a_member_of_an_enum(patch):
    Mode = enum.Enum("Mode", "ONE TWO")  # noqa: N806
    config = holding(mode=Mode.ONE)
    return lambda x: x * config.mode.value, setter(config, "mode", Mode.TWO)


@listed(CHANGES)
def an_argument_of_a_partial(patch):
    config = holding(factor=1.0)
    return functools.partial(lambda c, x: x * c.factor, config), setter(config, "factor")


@listed(CHANGES)
def the_self_of_a_method(patch):
    trainer = type("Trainer", (), {"step": lambda self, x: x * self.factor})()
    trainer.factor = 1.0
    return trainer.step, setter(trainer, "factor")


@listed(CHANGES)
def a_variable_of_a_decorated_function(patch):
    config = dataclasses.make_dataclass("Config", ["factor"])(1.0)
    return lm.no_grad(lambda x: x * config.factor), setter(config, "factor")


@listed(CHANGES)
def a_variable_of_another_captured_function(patch):
    config = holding(factor=1.0)
    inner = lm.capture(lambda x: x * config.factor)
    return lambda x: inner(x), setter(config, "factor")


@listed(CHANGES)
def a_setting_that_is_copied_from_an_optimiser(patch):
    optimizer = lm.optim.SGD([nn.Parameter(lm.ones(1))], lr=1.0)
    return lambda x: x * dict(optimizer.param_groups[0])["lr"], setter(optimizer, "lr")


@pytest.mark.parametrize("case", CHANGES)
def test_a_change_takes_effect_and_it_replays_before_and_after(case, monkeypatch):
    function, change = case(monkeypatch)
    captured, x = lm.capture(function), lm.ones(())
    assert [captured(x).item() for _ in range(4)] == [1] * 4
    replays = captured.replay_count
    change()
    assert [captured(x).item() for _ in range(5)] == [2] * 5
    assert 0 < replays < captured.replay_count


# Each gives a function whose result is the same for a while, and then changes by itself.


def _late(count):
    return 1 + (count >= 5)


@listed(EFFECTS)
def a_counter():
    count = 0

    def f():
        nonlocal count
        count += 1
        return _late(count)

    return f


@listed(EFFECTS)
def a_counter_on_a_module():
    model = nn.Module()
    model.count = 0
    return lambda: setattr(model, "count", model.count + 1) or _late(model.count)


@listed(EFFECTS)
def a_counter_in_an_array():
    count = np.zeros(1)
    return lambda: _late(np.add(count, 1, out=count)[0].item())


@listed(EFFECTS)
def a_list_that_grows():
    calls = []
    return lambda: calls.append(None) or _late(len(calls))


@listed(EFFECTS)
def a_mutable_default():
    return lambda calls=[]: calls.append(None) or _late(len(calls))


@listed(EFFECTS)
def a_defaultdict():
    seen = collections.defaultdict(int)
    return lambda: _late(seen[len(seen)] + len(seen))


@listed(EFFECTS)
def an_iterator():
    counts = iter(range(100))
    return lambda: _late(next(counts))


@listed(EFFECTS)
def a_generator():
    counts = (n for n in range(100))
    return lambda: _late(next(counts))


@listed(EFFECTS)
def a_count_that_is_called_from_compiled_code():
    advance = functools.partial(next, itertools.count())
    return lambda: _late(advance())


@listed(EFFECTS)
def a_coin_of_python():
    random.seed(1)
    return lambda: 1 + (random.random() < 0.05)


@listed(EFFECTS)
def a_coin_of_numpy():
    np.random.seed(0)
    return lambda: 1 + (np.random.rand() < 0.1)


@listed(EFFECTS)
def a_generator_of_numpy():
    rng = np.random.default_rng(1)
    return lambda: 1 + (rng.random() < 0.1)


@listed(EFFECTS)
def a_file():
    file = io.StringIO("1\n" * 5 + "2\n" * 100)
    return lambda: int(file.readline())


@listed(EFFECTS)
def a_queue():
    waiting = queue.Queue()
    for count in range(100):
        waiting.put(count)
    return lambda: _late(waiting.get())


@listed(EFFECTS)
def a_variable_of_the_thread():
    local = threading.local()
    local.count = 0
    return lambda: setattr(local, "count", local.count + 1) or _late(local.count)


@listed(EFFECTS)
def an_attrgetter():
    state, get = holding(count=0), operator.attrgetter("count")
    return lambda: vars(state).update(count=get(state) + 1) or _late(get(state))


@listed(EFFECTS)
def the_epoch_of_a_scheduler():
    schedule = lm.optim.lr_scheduler.StepLR(lm.optim.SGD([nn.Parameter(lm.ones(1))], lr=1.0), 9)
    return lambda: schedule.step() or _late(schedule.last_epoch)


@pytest.mark.parametrize("case", EFFECTS)
def test_state_that_changes_by_itself_is_followed(case):
    def results(wrap):
        factor = case()
        function = wrap(lambda x: x * factor())
        return [function(lm.ones(())).item() for _ in range(30)]

    plain = results(lambda f: f)
    assert results(lm.capture) == plain and len(set(plain)) == 2


def test_the_target_of_a_weak_reference_dies_when_it_would():
    config = holding(factor=2.0)
    reference = weakref.ref(config)
    f = lm.capture(lambda x: x * getattr(reference(), "factor", 1.0))
    assert [f(lm.ones(())).item() for _ in range(4)] == [2] * 4
    del config
    assert f(lm.ones(())).item() == 1


def test_the_clock_is_read_at_every_call():
    f = lm.capture(lambda: time.perf_counter_ns())
    assert len({f() for _ in range(8)}) == 8


@pytest.mark.parametrize("state", [[1.0] * 200_000, np.ones(5 << 20, np.float32)], ids=type)
def test_state_that_is_too_large_to_check_is_not_replayed(state):
    f = lm.capture(lambda x: x * float(state[-1]))
    assert [f(lm.ones(())).item() for _ in range(4)] == [1] * 4
    state[-1] = 2.0
    assert f(lm.ones(())).item() == 2 and f.replay_count == 0


def test_an_assignment_that_changed_nothing_in_the_trace_still_happens():
    model, config = nn.Dropout(), holding(flag=True)

    @lm.capture
    def f(x):
        model.train()
        config.flag = True
        return x + 1

    for undo in (model.eval, setter(config, "flag", False)):
        for _ in range(4):
            f(lm.ones(2))
        undo()
        f(lm.ones(2))
        assert model.training and config.flag
    assert f.replay_count >= 4


def test_state_that_is_set_and_restored_inside_replays():
    model, stack = nn.Dropout(0.9), [1.0]

    @lm.capture
    def f(x):
        model.eval()
        stack.append(stack[-1] * 2)
        y = model(x) * stack.pop()
        model.train()
        return y

    assert [f(lm.ones(8)).tolist() for _ in range(4)] == [[2] * 8] * 4
    assert f.replay_count == 2 and model.training and stack == [1.0]


def test_a_counter_with_the_name_of_a_method_does_not_stop_replays():
    class Trainer:
        def __init__(self):
            self.model, self.step, self.losses = nn.Linear(2, 1), 0, []
            self.optimizer = lm.optim.SGD(self.model.parameters(), lr=0.1)

        @lm.capture
        def train(self, x):
            self.optimizer.zero_grad()
            loss = self.model(x).sum()
            loss.backward()
            self.optimizer.step()
            return loss

    trainer = Trainer()
    for trainer.step in range(5):
        trainer.losses.append(trainer.train(lm.ones((1, 2))).item())
    np.testing.assert_allclose(np.diff(trainer.losses), -0.3, rtol=1e-5)
    assert Trainer.train.replay_count == 3


def test_a_cache_that_the_first_call_fills_does_not_stop_replays():
    class Table:
        @functools.cached_property
        def values(self):
            return lm.asarray(np.random.default_rng(0).permutation(3)) * 0 + 2

    table = Table()
    f = lm.capture(lambda x: x * table.values)
    assert [f(lm.ones(3)).tolist() for _ in range(6)] == [[2] * 3] * 6
    assert f.replay_count >= 2


def test_output_does_not_stop_replays(capsys, caplog):
    log = logging.getLogger("a test")

    @lm.capture
    def f(x):
        print("shape", x.shape, file=sys.stderr)
        log.warning("shape %s", x.shape)
        return x + 1

    assert [f(lm.ones(())).item() for _ in range(4)] == [2] * 4
    assert capsys.readouterr().err.count("shape") == len(caplog.records) == 4 - f.replay_count == 2


@pytest.mark.parametrize("make", [holding, argparse.Namespace, collections.UserDict])
def test_the_state_of_an_argument_takes_effect(make):
    config = make()
    config.factor = 1.0
    f = lm.capture(lambda x, c: x * c.factor)
    assert [f(lm.ones(()), config).item() for _ in range(4)] == [1] * 4
    config.factor = 2.0
    assert f(lm.ones(()), config).item() == 2 and f.replay_count == 2


def test_new_arguments_at_one_address_are_not_confused():
    f = lm.capture(lambda x, c: x * c.factor)
    for factor in range(1, 20):
        config = holding(factor=factor)
        assert [f(lm.ones(()), config).item() for _ in range(3)] == [factor] * 3
        del config


def test_debugging_says_why_a_call_did_not_replay(monkeypatch, capsys):
    config = holding(factor=1.0, noisy=False)

    @lm.capture
    def f(x):
        if config.noisy:
            x.item()
        return x * config.factor

    def said():
        f(lm.ones(()))
        return capsys.readouterr().err

    monkeypatch.setenv("LAZYML_DEBUG", "1")
    line = f.__wrapped__.__code__.co_firstlineno
    assert ["did not replay" in said() for _ in range(3)] == [True, True, False]
    config.factor = 2.0
    assert f"`factor` has changed ({__file__}, line {line + 4})" in said()
    config.noisy = True
    assert f"reads the value of a tensor ({__file__}, line {line + 3})" in said()
