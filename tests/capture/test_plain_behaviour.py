"""Programs that run twice, with and without capture, and must show the same."""

import collections
import contextlib
import dataclasses
import json
import threading

import numpy as np
import pytest

import lazyml as lm
import lazyml.nn.functional as F
from lazyml import nn

PROGRAMS = []


def program(*, replays):
    """It is given `wrap`, and yields what can be seen of it."""
    return lambda case: PROGRAMS.append(pytest.param(case, replays, id=case.__name__)) or case


def steps(count=6):
    return (lm.arange(4, dtype=lm.float32) + n for n in range(count))


def seen(value):
    if isinstance(value, lm.Tensor):
        return value.dtype, value.requires_grad, value.numpy().astype(float).round(4).tolist()
    if isinstance(value, dict):
        return type(value), seen(list(value.items()))
    if isinstance(value, list | tuple | collections.deque):
        return type(value), [seen(item) for item in value]
    return type(value), repr(value)


def raised(function, *args):
    with pytest.raises(Exception) as caught:
        function(*args)
    return caught.type, str(caught.value)


@program(replays=False)
def reading_a_value_between_writes(wrap):
    total = lm.zeros(4)

    @wrap
    def f(x):
        total[1:] += x[1:]
        if total.sum() > 20:
            total[...] *= 0.5
        return total.sum().item(), x[x > 2]

    yield from ((f(x), total) for x in steps())


@program(replays=False)
def reading_the_loss_in_a_training_step(wrap):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout(0.3))
    optimizer = lm.optim.Adam(model.parameters(), lr=0.1)
    schedule = lm.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    @wrap
    def f(x):
        optimizer.zero_grad()
        loss = (model(x.reshape(2, 2) ** 2) ** 3).sum()
        loss.backward()
        optimizer.step()
        schedule.step()
        return round(loss.item(), 3)

    yield from ((f(x), optimizer.lr, model[1].running_var) for x in steps())


@program(replays=False)
def reading_a_value_of_a_quantised_layer(wrap):
    layer = nn.Linear(32, 32, bias=False).quantize("q8_0")
    f = wrap(lambda x: round(layer(lm.tile(x, 8)).sum().item(), 3))
    yield from map(f, steps())


@program(replays=False)
def a_gradient_of_a_view_across_a_read(wrap):
    @wrap
    def f(x):
        view = x[1:]
        y = (view * view).sum()
        y.item()
        return lm.autograd.grad(y, [view])

    yield from (f(x.requires_grad_()) for x in steps())


@program(replays=False)
def keeping_tensors(wrap):
    kept = []
    f = wrap(lambda x: kept.append(x * 2) or kept[-1])
    yield [f(x) is kept[-1] for x in steps()], kept


@program(replays=False)
def changing_arguments(wrap):
    @wrap
    def f(items, table, array):
        items.append(items[0] * 2)
        table["n"] += 0.5
        array += 1

    for x in steps():
        items, table, array = [x], {"n": 1.0}, np.ones(2)
        yield f(items, table, array), items, table, array


@program(replays=False)
def raising_part_way(wrap):
    total = lm.zeros(4)

    @wrap
    def f(x):
        total[...] += x
        raise KeyError("late")

    yield from ((raised(f, x), total) for x in steps())


@program(replays=False)
def a_gradient_that_passes_into_it(wrap):
    w = lm.ones(4, requires_grad=True)
    f = wrap(lambda x: (x * w) ** 2)
    for x in steps():
        f(x).sum().backward()
        yield w.grad


@program(replays=False)
def a_gradient_that_passes_out_of_it(wrap):
    w = lm.ones(4, requires_grad=True)
    f = wrap(lambda h: (h * h).sum().backward())
    for x in steps():
        f(x * w)
        yield w.grad


@program(replays=True)
def a_result_whose_history_is_used_up(wrap):
    w = lm.ones(4, requires_grad=True)

    @wrap
    def f(x):
        loss = (x * w).sum()
        loss.backward()
        return loss

    yield from ((f(x), w.grad) for x in steps())
    yield raised(f(lm.ones(4)).backward)


@program(replays=True)
def the_gradient_of_an_argument(wrap):
    @wrap
    def f(x):
        (x.requires_grad_() ** 2).sum().backward()
        return x.grad

    yield from ((f(x), x, x.grad) for x in steps())


@program(replays=False)
def another_thread(wrap):
    @wrap
    def f(x):
        y, found = x * 2, []
        thread = threading.Thread(target=lambda: found.append(y.tolist()))
        thread.start()
        thread.join()
        return found

    yield from map(f, steps())


@program(replays=True)
def loading_a_state_dict(wrap):
    online, target = nn.Linear(2, 1), nn.Linear(2, 1)
    sync = wrap(lambda: target.load_state_dict(online.state_dict()))
    for _ in range(6):
        online.weight.data += 1
        yield tuple(sync()), target.weight


@program(replays=True)
def a_moving_average_through_aliases(wrap):
    weight, average = nn.Parameter(lm.ones(4)), nn.Parameter(lm.zeros(4))
    shown = average.detach()[1:]

    @wrap
    def f(x):
        weight.data += x
        average.detach()[...] = 0.5 * average.data + weight.data

    yield from ((f(x), weight, shown) for x in steps())


@program(replays=False)
def assigning_data_inside(wrap):
    a, b = nn.Parameter(lm.ones(4)), nn.Parameter(lm.zeros(4))

    @wrap
    def swap(x):
        a.data += x
        a.data, b.data = b.data, a.data

    yield from ((swap(x), a, b) for x in steps())


@program(replays=True)
def assigning_data_between_calls(wrap):
    a, b, other = nn.Parameter(lm.ones(4)), nn.Parameter(lm.zeros(4)), lm.full((2, 4), 5.0)

    @wrap
    @lm.no_grad
    def f(x):
        a[...] += x
        return a + b

    backup = a.data
    for data in (backup, other[0], other[1], b.data, backup, lm.ones(4, lm.float16).float()):
        a.data = data
        yield from ((f(x), a, b, other, backup) for x in steps(4))


@program(replays=True)
def freezing_a_parameter_that_is_an_alias(wrap):
    source = lm.ones(4)
    a, b = nn.Parameter(source), nn.Parameter(lm.ones(4))
    optimizer = lm.optim.SGD([a, b], lr=0.01)

    @wrap
    def f(x):
        optimizer.zero_grad()
        (a * b * x).sum().backward()
        optimizer.step()

    for required in (True, False, True):
        a.requires_grad_(required)
        yield from ((f(x), a, a.grad, source, b) for x in steps(4))


@program(replays=True)
def arguments_that_share_storage(wrap):
    base = lm.arange(12, dtype=lm.float32)

    @wrap
    def f(a, b):
        a += 1
        return a * b + base[:3]

    for start in [1, 2, 3, 4, 5, 0, 6]:
        yield f(base[start : start + 3], base[2:5]), base
        yield f(base[start : start + 3], lm.ones(3)), base
    for x in steps():
        yield f(x[:3], x[:3].detach()), x


@program(replays=True)
def an_argument_that_it_also_closes_over(wrap):
    total = lm.zeros(4)

    @wrap
    def f(x):
        total[...] += 1
        return x * 1, x is total

    yield from (f(x) for x in [total] * 4 + [*steps(4), total, total.detach()])


@program(replays=True)
def a_gradient_that_is_also_an_argument(wrap):
    w = lm.ones(4, requires_grad=True)
    w.grad = lm.ones(4)

    @wrap
    def f(x):
        w.grad += 1
        return x * 1

    yield from (f(x) for x in [w.grad] * 4 + [*steps(4), w.grad])


@program(replays=True)
def results_that_alias_inputs_and_each_other(wrap):
    closed = lm.zeros((2, 2))

    @wrap
    def f(x, at):
        y = x * 2
        return closed.T, x[1:], x.detach(), y, y[::2], y.detach()[1:], x, (y + 1)[None], closed[at]

    for x in steps():
        results = f(x, 1)
        for n, result in enumerate(results):
            result += n
        yield results, x, closed, results[6] is x


@program(replays=True)
def results_that_are_views_of_nothing_else(wrap):
    f = wrap(lambda x: ((x * 2).reshape(2, 2).T, lm.broadcast_to(x + 1, (2, 4)), (x * 3)[1:]))
    for x in steps():
        transposed, broadcast, tail = f(x)
        transposed.reshape(-1)[...] = 0  # a copy
        tail.reshape(1, 3)[...] = 7
        yield transposed, tail, raised(broadcast.__setitem__, 0, 1)


@program(replays=True)
def a_result_that_is_a_list_from_outside(wrap):
    outside = [lm.ones(2)]
    f = wrap(lambda x: (outside, [x * 2]))
    results = list(map(f, steps()))
    yield results, [x[0] is outside for x in results], len({id(x[1]) for x in results})


@program(replays=False)
def results_that_are_new_objects(wrap):
    class Box:
        def __init__(self, value):
            self.value = value

    f, g, h = wrap(lambda x: Box(x * 2)), wrap(lambda x: np.zeros(2)), wrap(lambda items: items)
    for x in steps():
        array, items = g(x), [x]
        array += 1
        yield f(x).value, array, h(items) is items


@program(replays=True)
def numpy_arguments(wrap):
    @wrap
    def f(a, scale):
        assert isinstance(a, np.ndarray)
        centred = (a - a[0]).astype(np.float32)[:, ::-1]
        return lm.asarray(a), lm.ones(2) * np.sqrt(centred.T) * scale, a.mean(), scale * 2

    for n in range(6):
        yield f(1.7e9 + np.arange(4.0).reshape(2, 2) * n, np.float32(n / 3))


@program(replays=True)
def numpy_batches(wrap):
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 4))
    optimizer, rng = lm.optim.SGD(model.parameters(), lr=0.1), np.random.default_rng(0)

    @wrap
    def step(batch):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(batch["ids"]) + batch["shift"], batch["labels"])
        loss.backward()
        optimizer.step()
        return loss.detach()

    for _ in range(6):
        ids, labels = rng.integers(4, size=(2, 6))
        batch = {"ids": ids, "labels": labels, "shift": rng.random(4, np.float32)}
        yield step(batch), batch


@program(replays=True)
def numpy_arguments_as_indices(wrap):
    table = lm.arange(12).reshape(4, 3)
    f = wrap(lambda rows: (table[rows], table[rows[:1], rows[1:] % 3], table.take(rows, 0)))
    yield from (f(np.array([n, -1])) for n in range(-3, 4))
    yield raised(f, np.array([4, 0]))


@program(replays=False)
def a_branch_on_a_numpy_argument(wrap):
    f = wrap(lambda x, a: x * 2 if np.count_nonzero(a > 3) else x * sum(a.tolist()))
    yield from (f(lm.ones(2), np.arange(2) + n) for n in range(6))


@dataclasses.dataclass
class Note:
    rate: object = None


@program(replays=True)
def floats_and_arrays_that_are_stored_late(wrap):
    log, note, recent = [], Note(), collections.deque()

    @wrap
    def f(x, rate, array):
        if rate > 6:
            log.append((rate, {"half": rate / 2, "array": array}))
            note.rate = rate + 1
            recent.append(rate)
        return x * rate + array

    for n in range(9):
        yield f(lm.ones(2), float(n), np.full(2, n, np.float32)), log, note.rate, recent
    yield type(log[0][1]["array"]), json.dumps([log[0][0], log[0][1]["half"], note.rate])


@program(replays=True)
def one_list_that_is_given_twice(wrap):
    f = wrap(lambda x, a, b: x * a[0] + b[0])
    for n in range(3):
        rates = [float(n)]
        yield f(lm.ones(2), rates, rates)
    yield from (f(lm.ones(2), [float(n)], [0.5 * n]) for n in range(8))


@program(replays=True)
def the_class_of_a_dataclass_argument(wrap):
    kind = dataclasses.make_dataclass("Batch", ["x"], namespace={"scale": 1})
    f = wrap(lambda batch: batch.x * batch.scale)
    for kind.scale in (1, 2):
        yield from (f(kind(x)) for x in steps(4))


@program(replays=False)
def dicts_whose_keys_are_tensors(wrap):
    f = wrap(lambda x: {x: x * 2})
    yield from (f(x)[x] for x in steps())


@program(replays=True)
def a_bound_method_as_an_argument(wrap):
    layer, f = nn.Linear(4, 1).requires_grad_(False), wrap(lambda x, method: method(x))
    yield from (f(x, layer.forward) for x in steps())


@program(replays=True)
def a_model_that_is_converted_between_calls(wrap):
    layer = nn.Linear(32, 32)
    f = wrap(lm.no_grad(lambda x: layer(lm.tile(x, 8)).sum().round(1)))
    for change in (layer.float, layer.double, layer.float, lambda: layer.quantize("q8_0")):
        change()
        yield from map(f, steps(4))


@program(replays=False)
def floats_whose_type_is_asked(wrap):
    f = wrap(lambda x, rate: x * (rate if type(rate) is float else 0))
    yield from (f(lm.ones(2), float(n)) for n in range(6))


@program(replays=True)
def floats_whose_arithmetic_raises(wrap):
    @wrap
    def f(x, rate):
        with contextlib.suppress(ZeroDivisionError):
            return x * (1 / rate)
        return x * 0

    yield from (f(lm.ones(2), float(n)) for n in (1, 2, 0, 3, 4, 5, 0, 0, 6))


@program(replays=True)
def the_rate_after_a_scheduler_has_stepped(wrap):
    optimizer = lm.optim.SGD([nn.Parameter(lm.ones(1))], lr=1.0)
    schedule = lm.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)
    f = wrap(lambda x: schedule.step() or (x * optimizer.lr, schedule.get_last_lr()))
    yield from map(f, steps(10))


@program(replays=False)
def seeding_inside(wrap):
    f = wrap(lambda: lm.random.seed(3) or lm.random.rand(2))
    yield from ((lm.random.seed(n), f(), lm.random.get_state()) for n in range(5))


@pytest.mark.parametrize(("case", "replays"), PROGRAMS)
def test_a_program_shows_the_same_with_capture(case, replays):
    captured = []

    def capture(function):
        captured.append(lm.capture(function))
        return captured[-1]

    def shown(wrap):
        lm.random.seed(0)
        return list(map(seen, case(wrap)))

    assert shown(capture) == shown(lambda function: function)
    assert all(f.replay_count for f in captured) or not replays


@pytest.mark.parametrize("case", [a_moving_average_through_aliases, arguments_that_share_storage])
def test_writes_in_place_show_the_same_on_a_device(device, case):
    test_a_program_shows_the_same_with_capture(case, replays=True)


def test_a_result_that_is_too_large_to_store_stays_pending(vulkan):
    f = lm.capture(lambda x: lm.broadcast_to(x, (1 << 20, 1 << 20)) + 1)
    assert [f(lm.full((), float(n)))[3, 4].item() for n in range(4)] == [1, 2, 3, 4]


def test_work_on_two_devices_runs(vulkan):
    host = lm.ones(2, device="numpy")
    f = lm.capture(lambda x: (x * 2, host + 1, (x + 1).to_device("numpy")))
    for _ in range(4):
        assert [x.tolist() for x in f(lm.ones(2))] == [[2, 2]] * 3
