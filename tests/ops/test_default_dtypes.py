"""Data keeps its dtype, integers are int64, and scalars are weak but lose nothing they need not."""

import collections
import operator

import numpy as np
import pytest
import torch

import lazyml as lm
import lazyml.nn.functional as F
from tests.support.comparing import assert_all_same, assert_like_numpy, each_dtype, needs

DATA = np.array([1e39, 1700000001.0, 0.1, -1e-50])


def test_float64_data_arrives_whole_by_every_way_in(device):
    rows = np.stack([DATA, DATA])
    (batch,) = next(iter(lm.data.DataLoader(lm.data.TensorDataset(rows), 2)))
    assert_all_same(
        {
            "array": (lm.asarray(DATA), DATA),
            "swapped": (lm.asarray(DATA.astype(">f8")), DATA),
            "scalar": (lm.asarray(DATA[0]), DATA[0]),
            "scalars": (lm.asarray(list(DATA)), DATA),
            "arrays": (lm.asarray([DATA, DATA.tolist()]), rows),
            "nested": (
                lm.asarray([[lm.asarray(DATA[0]), *DATA[1:].tolist()], DATA.tolist()]),
                rows,
            ),
            "buffer": (lm.asarray(memoryview(DATA)), DATA),
            "torch": (lm.asarray(torch.from_numpy(DATA)), DATA),
            "dlpack": (lm.from_dlpack(torch.from_numpy(DATA)), DATA),
            "astype": (lm.astype(DATA, lm.float64), DATA),
            "float": (lm.asarray(DATA.tolist(), float), DATA),
            "argument": (lm.flip(DATA), DATA[::-1]),
            "batch": (batch, rows),
            "collated": (lm.data.default_collate(list(DATA)), DATA),
        }
    )


def test_python_floats_and_creation_functions_give_float32():
    made = [
        *map(lm.asarray, (0.1, [0.1, 1], [np.float32(1), 0.5], collections.deque([0.5]))),
        *(lm.zeros(2), lm.empty(2), lm.eye(2), lm.full(2, 0.1), lm.full(2, np.float64(0.1))),
        *(lm.arange(2.0), lm.arange(np.float64(2)), lm.linspace(0, 1, 3), lm.random.rand(2)),
        *(lm.random.normal(DATA[2:], np.float64(1)), lm.random.uniform(0, DATA[2:3])),
        lm.data.default_collate([0.5, 1.5]),
    ]
    assert {x.dtype for x in made} == {lm.float32}


def test_python_numbers_are_exact_beside_float64(device):
    needs(device, lm.float64)
    values = DATA.tolist()
    cases = [
        lambda xp, x: x - DATA,
        lambda xp, x: values - x,
        lambda xp, x: (x == 0.1) | (x == np.float64(1e39)),
        lambda xp, x: xp.where([True, False, True, False], values, x),
        lambda xp, x: xp.clip(x, [0.1] * 4, 1700000000.5),
        lambda xp, x: xp.clip(values, 0.1, x),
        lambda xp, x: xp.full_like(x, 0.1),
        lambda xp, x: xp.isin(x, [0.1, 1e39]),
        lambda xp, x: xp.isin([0.1, 0.2], x),
        lambda xp, x: xp.searchsorted(xp.sort(x), values),
        lambda xp, x: xp.searchsorted(sorted(values), x, "right"),
        lambda xp, x: xp.concatenate([[0.1], x]),
        lambda xp, x: xp.stack([x[0], 0.1]),
        lambda xp, x: xp.append(x, 0.1),
        lambda xp, x: xp.diff(x, prepend=0.1, append=[0.3]),
        lambda xp, x: xp.outer(x, [0.1]),
        lambda xp, x: x[:1] @ [0.1],
        lambda xp, x: xp.dot(x, 0.1),
        lambda xp, x: xp.fmax(x, [0.3]),
        lambda xp, x: xp.isclose(x, values, rtol=0, atol=0),
    ]
    assert_like_numpy(cases, DATA)
    mean = lm.average(DATA[1:3], weights=[0.1, 0.7]).item()
    assert mean == pytest.approx(np.average(DATA[1:3], weights=[0.1, 0.7]), rel=1e-14)
    assert lm.array_equal(values, lm.asarray(DATA))


def test_python_floats_reach_a_dtype_that_is_asked_for_directly():
    results = [f([0.1], dtype=float) for f in (lm.sum, lm.prod, lm.mean, lm.cumsum, lm.cumprod)]
    results += [lm.astype(0.1, float), lm.trace([[0.1]], dtype=float), lm.full(1, 0.1, float)]
    assert {x.item() for x in results} == {0.1}
    assert lm.astype([1700000001.0], int).item() == 1700000001


@each_dtype([lm.uint8, lm.int32, lm.float16, lm.float32])
def test_numpy_scalars_count_as_python_numbers(dtype):
    x = lm.ones(2, dtype)
    for number in (np.int64(2), np.float64(2), np.float32(2), np.uint64(2), np.True_):
        expected = (x * number.item()).dtype
        results = [x * number, number * x, x**number, lm.where(x > 0, x, number), x.clip(number)]
        assert {y.dtype for y in results} == {expected} == {lm.result_type(x, number)}
    assert (x < np.int64(2**40)).tolist() == [True, True]


def test_integers_and_positions_are_int64():
    x, ids = lm.asarray([3.0, 1.0, 3.0]), lm.asarray([1, 0], lm.int32)
    made = [
        *(lm.asarray([1]), lm.asarray(1), lm.arange(3), lm.full(2, 1), lm.zeros(2, int)),
        *(x.argmax(), x.argmin(), x.argsort(), x.topk(1)[1], lm.lexsort([x, x])),
        *(lm.searchsorted(x, x), *lm.unique_all(x)[1:], *lm.unique_all(x[:0])[1:]),
        *(lm.bincount(ids), lm.count_nonzero(x), lm.argwhere(x), lm.where(x > 1, 1, 0)),
        *(lm.random.randint(5), lm.random.permutation(3), lm.random.choice(3, 2, p=x)),
        *(F.one_hot(ids, 2), F.max_pool1d(x[None], 2, return_indices=True)[1]),
        lm.data.default_collate([1, 2]),
    ]
    assert {y.dtype for y in made} == {lm.int64}
    defaults = lm.__array_namespace_info__().default_dtypes()
    assert (defaults["integral"], defaults["indexing"]) == (lm.int64, lm.int64)


def test_a_seed_gives_the_same_integers_in_32_and_64_bits():
    def draw(dtype):
        lm.random.seed(0)
        return lm.random.randint(-50, 50, 100, dtype).tolist()

    assert draw(None) == draw(lm.int32) and min(draw(None)) < 0


_ARITHMETIC = "add sub mul truediv floordiv mod pow".split()


@each_dtype([lm.float16, lm.bfloat16])
@pytest.mark.parametrize("number", [65536, 1e-8, 1.0004, np.float32(70000)])
def test_half_precision_with_a_scalar_is_float32_rounded_once(device, dtype, number):
    x = lm.asarray([0.01, 1000, 30000, 3], dtype)
    functions = [getattr(operator, name) for name in _ARITHMETIC]
    functions += [lm.fmod, lm.hypot, lm.atan2, lm.logaddexp]
    found = [y for f in functions for y in (f(x, number), f(number, x))]
    wanted = [y for f in functions for y in (f(x.float(), number), f(number, x.float()))]
    found += [getattr(operator, f"i{name}")(x.copy(), number) for name in _ARITHMETIC]
    wanted += [getattr(operator, name)(x.float(), number) for name in _ARITHMETIC]
    assert {y.dtype for y in found} == {dtype}
    np.testing.assert_array_equal(lm.stack(found).float(), lm.stack(wanted).astype(dtype).float())


@pytest.mark.parametrize(
    "work", [lambda x: x * 65536, lambda x: x / 100000 * 4096, lambda x: x * 1e-8 * 1e5]
)
def test_half_precision_with_a_scalar_has_pytorchs_values_and_gradients(device, work):
    values = np.float16([0.01, 0.5, -0.003])
    ours, theirs = lm.asarray(values, requires_grad=True), torch.tensor(values, requires_grad=True)
    work(ours).backward(lm.full_like(ours, 0.25))
    work(theirs).backward(torch.full_like(theirs, 0.25))
    assert work(ours).tolist() == work(theirs).tolist()
    assert ours.grad.tolist() == theirs.grad.tolist()


@pytest.mark.parametrize("number", [0.1, 70000.0, 1e-10, 2049])
def test_half_precision_compares_with_a_scalar_as_in_pytorch(device, number):
    values = np.float16([0.1, np.inf, 65504, 0, 2048])
    for compare in (operator.eq, operator.lt, operator.ge):
        expected = compare(torch.tensor(values), number).tolist()
        assert compare(lm.asarray(values), number).tolist() == expected
