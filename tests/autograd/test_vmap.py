"""`vmap` against a loop over the samples."""

import dataclasses
import itertools

import numpy as np
import pytest

import lazyml as lm
import lazyml.nn.functional as F
from lazyml import nn
from lazyml.ir import batching
from lazyml.ir.node import Op, topological
from lazyml.ops.indexing import narrow
from lazyml.tensor import pending
from tests.support.kernels import axpy, histogram
from tests.support.transforms import (
    Cube,
    assert_close,
    derivatives,
    looped,
    normal,
    peak_of,
    replayed,
)

SAMPLES = 3


def written_at(x, values, start):
    x = x * 1
    narrow(x, 1, start, 2)[...] = values
    return x


def written_rows(x, values, rows):
    x = x * 1
    x[rows] = values
    x[1:, ::-2] *= 2
    return x


def attend(query, key, value, mask):
    return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)


def normalised(x, gain):
    return F.batch_norm(x, None, None, gain, training=True)


#: A function, and for each argument a shape, or a bound and a shape for integers.
CASES = {
    "elementwise": (lambda x, y, z: lm.where(x > y, x * z, lm.sin(y)), (2, 1, 4), (3, 1), ()),
    "views": (lambda x: lm.pad(x.reshape(4, 3).T[::-1, 1:], ((1, 0), (0, 2))), (2, 6)),
    "concat": (lambda x, y: lm.concat([x, y] * 5, axis=1), (2, 3), (2, 1)),
    "reductions": (lambda x: (x.max(0), x.prod(1), x.cumsum(1), x.var(), x.argmax(1)), (3, 4)),
    "sorts": (lambda x: (lm.sort(x, axis=0), x.topk(2)[0], lm.argsort(x)), (3, 5)),
    "gather": (lambda x, rows: x[:, rows], (2, 4, 3), [4, 5]),
    "one element": (lambda x, at: x[at], (4, 3), [4]),
    "scatter": (written_rows, (4, 3), (5, 3), [4, 5]),
    "slice at": (lambda x, start: narrow(x, 1, start, 2), (3, 5), [4]),
    "write at": (written_at, (3, 5), (3, 2), [4]),
    "matmul": (lm.matmul, (2, 3, 4), (2, 4, 5)),
    "matrix and vector": (lambda w, x: w @ lm.tanh(w.T @ x), (4, 3), (4,)),
    "linear": (lambda x, w, b: F.linear(F.gelu(F.linear(x, w)), w, b), (2, 4), (4, 4), (4,)),
    "grouped": (lm.grouped_matmul, (5, 3), (2, 3, 4), [2, 5]),
    "convolution": (lambda x, w: F.conv2d(x, w, None, 2, 1, groups=2), (2, 4, 5, 4), (6, 2, 3, 2)),
    "one channel": (F.conv1d, (1, 1, 6), (2, 1, 3)),
    "transposed": (lambda x, w: F.conv_transpose1d(x, w, stride=2), (2, 3, 4), (3, 2, 3)),
    "pooling": (lambda x: F.max_pool2d(x, 3, 2) + F.avg_pool2d(x, 3, 2), (1, 2, 5, 7)),
    "attention": (attend, (2, 2, 3, 4), (2, 1, 5, 4), (2, 1, 5, 4), (3, 5)),
    "batch norm": (normalised, (4, 3), (3,)),
    "loss": (F.cross_entropy, (3, 4), [4, 3]),
    "complex": (lambda x, y: lm.exp(x + 1j * y) @ (y - 1j), (2, 3), (3,)),
    "fourier": (
        lambda x, y: lm.fft.irfft(lm.fft.rfft(x, axis=0) * lm.fft.fft(y), 7, 0),
        (7, 3),
        (3,),
    ),
    "solve": (lambda a, b: lm.linalg.solve(a + 4 * lm.eye(3), b), (3, 3), (3,)),
    "spectra": (lambda a: (lm.linalg.svdvals(a), lm.linalg.eigvalsh(a.T @ a)), (4, 3)),
    "own gradient": (lambda x, y: lm.sin(Cube.apply(x, lm.cos(y))), (3,), ()),
    "custom kernel": (lambda x, y: axpy(2.0, x, y, shapes=[(4,)], grid=4), (4,), (4,)),
    "two results": (
        lambda x: histogram(x, shapes=[(5,), (4,)], grid=4, constants={"BINS": 5}, fill=0),
        [9, 4],
    ),
    "checkpoint": (lambda x, w: lm.checkpoint(lambda: lm.tanh(x @ w) @ w), (2, 3), (3, 3)),
}


def arguments(rng, forms, in_axes, samples=SAMPLES):
    args = []
    for form, axis in zip(forms, in_axes, strict=True):
        lead = () if axis is None else (samples,)
        if isinstance(form, list):
            args.append(lm.asarray(rng.integers(form[0], size=(*lead, *form[1:])), lm.int32))
        else:
            args.append(normal(rng, *lead, *form, requires_grad=True))
    return args


def check(rng, name, in_axes, order, samples=SAMPLES):
    function, *forms = CASES[name]
    args = arguments(rng, forms, in_axes, samples)
    found = derivatives(lm.vmap(function, in_axes)(*args), args, order)
    with lm.default_device("numpy"):
        args = [lm.asarray(x.numpy(), requires_grad=x.requires_grad) for x in args]
        expected = derivatives(looped(function, in_axes)(*args), args, order)
    assert_close(found, expected)


def choices(name):
    every = itertools.product((0, None), repeat=len(CASES[name]) - 1)
    return [axes for axes in every if axes.count(0) in (1, len(axes))]


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_whichever_argument_is_mapped(rng, name):
    for in_axes in choices(name):
        check(rng, name, in_axes, order=1)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_gradients_of_gradients(rng, name):
    for samples, in_axes in enumerate(choices(name)[:2], 1):
        check(rng, name, in_axes, order=2, samples=samples)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["write at", "convolution", "attention", "custom kernel"])
def test_on_a_device(device, rng, name):
    check(rng, name, choices(name)[0], order=1)


@pytest.mark.parametrize("name", CASES)
def test_no_samples(rng, name):
    function, *forms = CASES[name]
    in_axes = (0, *[None] * (len(forms) - 1))
    args = arguments(rng, forms, in_axes, samples=1)
    expected = [x[:0] for x in looped(function, in_axes)(*args)]
    args[0] = args[0][:0]
    expected += [lm.zeros_like(x) for x in args if x.requires_grad]
    assert_close(derivatives(lm.vmap(function, in_axes)(*args), args, 1), expected)


def test_every_kind_of_node_has_a_rule():
    never_mapped = {Op.BUFFER, Op.CONSTANT, Op.SCALAR, Op.IOTA, Op.STAND_IN, Op.DEQUANTIZE}
    never_mapped.add(Op.JOIN)  # only the scheduler makes it
    assert set(Op) - never_mapped == batching._RULES.keys()


def test_nested_with_a_weight_from_outside(rng):
    x, y, w = (normal(rng, *shape, requires_grad=True) for shape in ((3, 4), (5, 4), (4, 4)))
    table = lm.vmap(lambda a: lm.vmap(lambda b: lm.tanh(a @ w @ b))(y))(x)
    assert_close(derivatives(table, [x, y, w], 2), derivatives(lm.tanh(x @ w @ y.T), [x, y, w], 2))


def test_a_value_from_outside_and_its_source_are_not_counted_twice(rng):
    x, w = normal(rng, 3, 4), normal(rng, 4, requires_grad=True)
    made = lm.exp(w)
    found = derivatives(lm.vmap(lambda x: x * w + made * x + lm.sin(w))(x), [w], 1)
    assert_close(found, derivatives(x * w + lm.exp(w) * x + lm.sin(w), [w], 1))


@pytest.mark.parametrize("call", [lambda f, x: f(x), lm.checkpoint])
def test_a_backward_pass_inside_through_a_function_from_outside(rng, call):
    a, rows = normal(rng, 3, 3, requires_grad=True), normal(rng, 2, 3, 3)
    inverse = lm.linalg.inv(a + 4 * lm.eye(3))

    def pulled(row):
        return call(lambda v: lm.autograd.grad(inverse, a, v, create_graph=True)[0], row)

    other = lm.linalg.inv(a + 4 * lm.eye(3)).T
    found = derivatives(lm.vmap(pulled)(rows), [a], 1)
    assert_close(found, derivatives(-other @ rows @ other, [a], 1))


def test_detach_and_no_grad_inside(rng):
    def function(x):
        with lm.no_grad():
            scale = lm.exp(x)
        return x * x.detach() * scale, x.detach()

    x = normal(rng, 2, 3, requires_grad=True)
    result, bare = lm.vmap(function)(x)
    result.sum().backward()
    assert not bare.requires_grad
    assert_close(x.grad, x * lm.exp(x))
    with lm.no_grad():
        assert not lm.vmap(lm.exp)(x).requires_grad


@dataclasses.dataclass
class Point:
    x: object
    y: object


def test_trees_and_axes(rng):
    a, b, c = normal(rng, 2, 3), rng.standard_normal((3, 2), np.float32), normal(rng, 2)

    def function(table, point, nothing, *, power):
        return {"sum": table["a"] + table["b"] + point.x, "rest": (point.x**power, None, 7)}

    mapped = lm.vmap(function, ({"b": 0, "a": -1}, None, 0), {"rest": (None, 0, 0), "sum": 1})
    result = mapped({"a": a, "b": b}, Point(c, "text"), None, power=2)
    assert_close(result["sum"], a + b.T + c[:, None])
    assert_close(result["rest"][::2], (c * c, [np.full(3, 7)]))
    assert result["rest"][1] is None


@pytest.mark.parametrize(
    ("options", "args", "message"),
    [
        ({}, (np.ones(2), np.ones(3)), r"extents \[2, 3\]"),
        ({"in_axes": None}, (np.ones(2), np.ones(2)), "no argument is mapped"),
        ({"in_axes": (0,)}, (np.ones(2), np.ones(2)), r"1 item\(s\) in the place of 2"),
        ({"in_axes": 1}, (np.ones(2), np.ones(2)), "axis 1"),
        ({}, (np.ones(2), 3.0), "cannot map over float"),
        ({"out_axes": None}, (np.ones(2), np.ones(2)), "differs between samples"),
        ({"out_axes": (0, 0)}, (np.ones(2), np.ones(2)), "in the place of a single value"),
        ({"randomness": "other"}, (), "randomness is"),
    ],
)
def test_refused_arguments(options, args, message):
    with pytest.raises(ValueError, match=message):
        lm.vmap(lm.add, **options)(*args)


@pytest.mark.parametrize("read", [print, lambda x: x[x > 0], lambda x: 1 if x.sum() else 0])
def test_a_mapped_value_cannot_be_read(read):
    with pytest.raises(RuntimeError, match="another value for each sample"):
        lm.vmap(read)(lm.ones((2, 3)))


def test_a_shared_value_can_be_read_and_realize_is_harmless():
    shared = lm.ones(2)
    result = lm.vmap(lambda x: (x + 1).realize() * (shared + 1).sum().item())(lm.arange(2.0))
    assert result.tolist() == [4, 8]


def test_a_tensor_that_escapes_says_so():
    kept = []
    lm.vmap(lambda x: kept.extend([x, x + 1]))(lm.ones(2))
    for tensor in kept:
        with pytest.raises(RuntimeError, match="made inside vmap"):
            tensor.numpy()


def test_outer_tensors_are_not_spoilt(rng):
    norm, total = nn.BatchNorm1d(3), lm.zeros(3)
    made = norm.weight * 2
    for function in (norm, lambda x: total[1:].add_(x[0, 1:]), lambda x: made.detach().add_(x[0])):
        with pytest.raises(RuntimeError, match="from outside the function"):
            lm.vmap(function)(normal(rng, 2, 4, 3))
    with pytest.raises(RuntimeError, match=r"backward\(\) inside vmap"):
        lm.vmap(lambda x: (x * norm.weight).sum().backward())(lm.ones((2, 3)))
    assert total.tolist() == norm.running_mean.tolist() == [0, 0, 0]
    assert norm.weight.grad is None


def test_a_write_to_a_mapped_argument_reaches_the_caller(rng):
    norm, x = nn.BatchNorm1d(3), normal(rng, 2, 4, 3)
    state = {"running_mean": lm.zeros((3, 2)), "running_var": lm.ones((3, 2))}
    lm.vmap(lambda state, x: nn.functional_call(norm, state, x), (1, 0))(state, x)
    assert_close(state["running_mean"], 0.1 * x.mean(1).T)
    assert norm.running_mean.tolist() == [0, 0, 0]


def test_pending_work_is_bounded_outside_and_left_alone_inside(monkeypatch):
    monkeypatch.setattr(pending, "LIMIT", 60)
    monkeypatch.setattr(pending, "PIECE", 30)

    def long(x):
        for _ in range(100):
            x = x + 1
        return x

    x = lm.zeros(2).realize()
    before = lm.stats().kernels_run
    for _ in range(5):
        x = lm.vmap(long)(x)
    assert lm.stats().kernels_run > before
    assert x.tolist() == [500, 500]

    total, before = lm.zeros(2), lm.stats().kernels_run
    for _ in range(5):
        lm.vmap(lambda x: (total.copy_(long(total)), x)[1])(x)
    assert lm.stats().kernels_run > before
    assert total.tolist() == [500, 500]


def test_an_index_out_of_range_is_reported():
    with pytest.raises(IndexError):
        lm.vmap(lambda at: lm.arange(3.0)[at])(lm.asarray([0, 3])).numpy()


def test_samples_draw_as_the_rows_of_one_draw_would():
    def draw(x):
        return lm.random.random(5)

    lm.random.seed(0)
    nested = lm.vmap(lm.vmap(draw))(lm.zeros((2, 3)))
    lm.random.seed(0)
    assert_close(nested, lm.random.random((2, 3, 5)))
    first, second = lm.vmap(draw, randomness="same")(lm.zeros(2)).tolist()
    assert first == second
    with pytest.raises(RuntimeError, match="draws random numbers"):
        lm.vmap(draw, randomness="error")(lm.zeros(2))


@pytest.mark.parametrize("call", [lambda f, x: f(x), lm.checkpoint])
def test_gradients_see_each_sample_s_own_dropout(call):
    def dropped(x):
        return call(lambda x: F.dropout(x, 0.5), x)

    x = lm.ones((4, 64), requires_grad=True)
    result = lm.vmap(dropped)(x)
    result.sum().backward()
    assert len({row.tobytes() for row in result.numpy()}) == 4
    assert_close(x.grad, result)
    gradients, result = lm.vmap(lm.grad(lambda x: ((y := dropped(x)).sum(), y), has_aux=True))(x)
    assert_close(gradients, result)


def mlp():
    return nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3)), (6,)


def cnn():
    layers = nn.Conv2d(3, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.MaxPool2d(2), nn.Conv2d(4, 3, 2)
    return nn.Sequential(*layers, nn.Flatten()), (3, 4, 4)


def transformer():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    return nn.Sequential(nn.Embedding(11, 8), layer, nn.Flatten(), nn.Linear(40, 3)), [11, 5]


def per_sample(model):
    def loss(weights, x, y):
        return F.cross_entropy(nn.functional_call(model, weights, x[None]), y[None])

    return lm.vmap(lm.grad(loss), (None, 0, 0))


def task(rng, make, samples):
    model, form = make()
    weights = {name: x.detach() for name, x in model.named_parameters()}
    lm.realize(*weights.values())
    return (
        model,
        weights,
        *(x.detach().copy() for x in arguments(rng, [form, [3]], (0, 0), samples)),
    )


@pytest.mark.parametrize("make", [mlp, cnn, transformer])
def test_kernels_for_per_sample_gradients_do_not_grow_with_the_batch(device, rng, make):
    with lm.default_device("numpy"):
        model, form = make()
    weights = {name: x.detach() for name, x in model.to(device).named_parameters()}
    counts = []
    for samples in (4, 256):
        x, y = (x.detach() for x in arguments(rng, [form, [3]], (0, 0), samples))
        counts.append(len(lm.schedule(*per_sample(model)(weights, x, y).values()).kernels))
    assert counts[1] <= counts[0]


@pytest.mark.parametrize("make", [mlp, cnn, transformer])
def test_per_sample_gradients(rng, make):
    model, weights, x, y = task(rng, make, 3)
    found = per_sample(model)(weights, x, y)

    def gradients(x, y):
        return lm.autograd.grad(F.cross_entropy(model(x[None]), y[None]), [*model.parameters()])

    assert_close(found, looped(gradients, (0, 0))(x, y))
    assert_close(found, lm.vmap(gradients)(x, y))


@pytest.mark.parametrize("call", [lambda f, x: f(x), lm.checkpoint])
def test_the_gradient_of_a_shared_weight_is_not_made_for_each_sample(rng, call):
    model = nn.Sequential(nn.Embedding(512, 256), nn.Conv1d(2, 2, 1), nn.Linear(256, 256))
    ids = lm.asarray(rng.integers(512, size=(128, 2)))
    lm.realize(*model.parameters())

    def function(ids):
        return model(ids) @ (lm.tanh(model[2].bias) * model[2].weight).astype(lm.float64)

    expected = lm.autograd.grad((function(ids) ** 2).sum(), [*model.parameters()])
    (lm.vmap(lambda ids: call(function, ids))(ids) ** 2).sum().backward()
    peak, found = peak_of(lambda: [x.grad for x in model.parameters()])
    assert peak < 32 * model[2].weight.nbytes
    assert_close(found, expected)


@pytest.mark.parametrize("read", [lambda x, at: x[at], lambda x, at: narrow(x, 0, at, 1)[0]])
def test_a_shared_table_gets_its_gradient_by_one_scatter(rng, read):
    table, rows = normal(rng, 50, 4, requires_grad=True), lm.asarray(rng.integers(50, size=70))
    (found,) = lm.autograd.grad((lm.vmap(read, (None, 0))(table, rows) ** 2).sum(), table)
    assert max(node.size for node in topological([found.node])) < len(rows) * table.size
    assert_close(found, lm.autograd.grad((table[rows] ** 2).sum(), table))


def test_captured(device, rng):
    model, weights, x, y = task(rng, mlp, 3)
    function = per_sample(model)
    assert_close(replayed(function, weights, x, y), function(weights, x, y))


def test_a_captured_map_follows_what_its_function_reads(rng):
    state, x = {"scale": 2, "weight": normal(rng, 3)}, normal(rng, 2, 3)
    mapped = lm.capture(lm.vmap(lm.capture(lambda x: x * state["weight"] * state["scale"])))
    for scale in (2, 2, 2, 2, 3):
        state["scale"] = scale
        state["weight"] += 1
        assert_close(mapped(x), x * state["weight"] * scale)
    assert mapped.replay_count


def test_a_capture_that_gives_up_inside_leaves_the_modes_as_they_were():
    shared = lm.ones(())
    result = lm.capture(lm.vmap(lambda x: x + shared.item() + x))(lm.arange(2.0))
    assert result.tolist() == [1, 3]
    assert not lm.ambient.keep_pending.get()


def test_functional_call_keeps_ties_and_restores_the_module():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    weight = model[1].weight = model[0].weight
    assert nn.functional_call(model, {"0.weight": [[3.0]]}, lm.ones(1)).tolist() == [9]
    for tensors, error in [
        ({"weight": [[1.0]]}, "no parameter"),
        ({"0.weight": [1.0]}, "has shape"),
        ({"0.weight": [[1.0]], "1.weight": [[2.0]]}, "tied"),
        ({"0.weight": [[1.0]]}, "does not fit"),
    ]:
        with pytest.raises((KeyError, ValueError), match=error):
            nn.functional_call(model, tensors, lm.ones(2))
    assert model[0].weight is model[1].weight is weight
