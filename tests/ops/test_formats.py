"""Posits and fixed point as dtypes of ordinary tensors."""

import copy
import math
import pickle

import numpy as np
import pytest

import lazyml as lm
import lazyml.nn.functional as F
from lazyml import nn
from tests.support.comparing import assert_all_same, assert_same, each_dtype, needs
from tests.support.devices import variant
from tests.support.formats import (
    FIXED8,
    FIXED16,
    FIXED32,
    POSIT8,
    POSIT16,
    POSIT32,
)


def test_nar_propagates_as_nan_does(device):
    needs(device, lm.uint64)
    plain = np.array([2, np.nan, -5, 0])
    x = lm.asarray([2, np.inf, -5, 0], POSIT16)
    cases = [
        lambda xp, x: -abs(x) * 0,
        lambda xp, x: xp.maximum(x, 1),
        lambda xp, x: xp.minimum(1, x),
        lambda xp, x: xp.stack([x < 1, x >= x, x != x, xp.isnan(x), xp.isinf(x), xp.isfinite(x)]),
        lambda xp, x: xp.stack([x.sum(), x.max(), x.min(), x @ x]),
        lambda xp, x: xp.sort(x),
        lambda xp, x: xp.floor(x / 4),
    ]
    assert_all_same({at: (case(lm, x), case(np, plain)) for at, case in enumerate(cases)})
    assert x.argmax().item() == 1


def test_other_functions_go_through_a_float_and_stop_at_the_ends():
    x = lm.asarray([-1000, -1, 0, 1, 1000], POSIT16)
    expected = lm.asarray([1e-300, 1 / math.e, 1, math.e, 1e300], POSIT16)
    assert lm.exp(x).dtype is POSIT16
    assert_same(lm.exp(x), expected.numpy())
    assert np.isnan(lm.log(x).numpy()[:3]).all()
    assert (x**20).tolist() == [2.0**28, 1, 0, 1, 2.0**28]


def test_a_scalar_beyond_the_range_is_not_saturated_first():
    x = lm.asarray([0.0625, 7.9375], FIXED8)
    assert (x * 100).tolist() == [6.25, 7.9375]
    assert (x / 64).tolist() == [0, 0.125]
    assert (x < 100).tolist() == [True, True]
    assert not lm.isinf(x).any()


@each_dtype([lm.posit(6, 1), FIXED16])
def test_tensors_of_a_format_are_moved_and_written_like_any_other(device, dtype):
    plain = np.array([[1, -2, 0.5], [4, 0, -0.25]])
    x, rows = lm.asarray(plain, dtype), lm.asarray([1, 1, 0])
    assert x.nbytes == 6 * (1 if dtype.nbits <= 8 else 2)
    assert_same(x.to_device("numpy"), plain)
    x[rows, 1], plain[:, 1] = 1.5, 1.5
    assert_all_same(
        {
            "pad": (lm.pad(x.T, 1), np.pad(plain.T, 1)),
            "join": (
                lm.concat([x[rows], lm.ones_like(x)]),
                np.r_[plain[[1, 1, 0]], [[1.0] * 3] * 2],
            ),
            "where": (lm.where(x > 1, x, -1), np.where(plain > 1, plain, -1)),
        }
    )


def test_formats_promote_to_a_float_that_holds_them():
    x = lm.ones(2, POSIT16)
    assert (x * 2.5).dtype is (x * (x > 0)).dtype is POSIT16
    assert (x + lm.ones(2, lm.float16)).dtype is (x + lm.arange(2)).dtype is lm.float32
    assert (lm.ones(2, POSIT32) + lm.ones(2)).dtype is lm.float64
    with pytest.raises(TypeError, match="posit16_1 and fixed8_4"):
        x + lm.ones(2, FIXED8)


@each_dtype([POSIT16, lm.posit(5, 4), FIXED16])
def test_a_format_describes_itself(dtype):
    assert eval(repr(dtype), {"lazyml": lm}) is pickle.loads(pickle.dumps(dtype)) is dtype
    info, ends = lm.finfo(dtype), lm.asarray([1e300, -1e300, 0, 1], dtype)
    assert ends.tolist()[:2] == [info.max, info.min]
    assert lm.nextafter(ends, ends[0]).tolist()[2:] == [info.tiny, 1 + info.eps]


@pytest.mark.parametrize(
    "make", [lambda: lm.posit(33, 2), lambda: lm.posit(8, 5), lambda: lm.fixed(8, 9)]
)
def test_an_impossible_format_is_refused(make):
    with pytest.raises(ValueError, match="to 32 bits"):
        make()


def test_a_device_without_wide_integers_refuses_wide_formats_by_name():
    narrow = variant(
        "numpy", dtypes=frozenset({lm.bool, lm.int16, lm.int32, lm.uint32, lm.float32})
    )
    assert (lm.asarray([1.5, 2], POSIT16, device=narrow) * 2).sum().item() == 7
    with pytest.raises(TypeError, match="posit32_2"):
        lm.ones(2, POSIT32, device=narrow)
    with pytest.raises(TypeError, match="int64"):
        lm.ones(2, FIXED16, device=narrow).sum().item()


def test_formats_are_saved_at_their_own_width(tmp_path, rng):
    tree = {str(dtype): lm.asarray(rng.normal(size=4000), dtype) for dtype in (POSIT8, FIXED16)}
    lm.save(tmp_path / "x.safetensors", {**tree, "dtype": POSIT32})
    loaded = lm.load(tmp_path / "x.safetensors")
    assert (tmp_path / "x.safetensors").stat().st_size < 4000 * 3 + 1000
    assert loaded["dtype"] is POSIT32
    for name, x in tree.items():
        assert loaded[name].dtype is x.dtype
        assert_same(loaded[name], x.numpy())


@each_dtype([POSIT16, POSIT32, FIXED32])
def test_random_numbers_are_rounded_floats(dtype):
    lm.random.seed(0)
    drawn = lm.random.uniform(-3, 3, 2000, dtype), lm.random.normal(0, 3, 2000, dtype)
    assert all(x.dtype is dtype for x in drawn)
    assert [x.std().item() for x in drawn] == pytest.approx([math.sqrt(3), 3], rel=0.05)


@each_dtype([POSIT8, lm.posit(9, 3), FIXED8, lm.fixed(16, 15)])
def test_random_fills_the_unit_interval_and_never_gives_one(dtype):
    lm.random.seed(0)
    drawn = lm.random.random(20000, dtype).numpy()
    assert drawn.min() >= 0 and 0.9 < drawn.max() < 1
    assert drawn.mean() == pytest.approx(drawn.max() / 2, abs=0.01)


def test_a_mask_of_minus_infinity_hides_its_entries():
    for dtype in (POSIT16, FIXED16):
        scores = lm.where(lm.asarray([True, True, False]), lm.ones(3, dtype), -math.inf)
        assert F.softmax(scores, -1).tolist() == [0.5, 0.5, 0]


def test_a_captured_function_takes_a_new_scalar_at_each_call(device):
    scaled = lm.capture(lambda x, factor: x * factor)
    x = lm.asarray([1, -2], FIXED16)
    for factor in (0.5, 1.5, 2.5, 3.5, 4.5, 5.5):
        assert scaled(x, factor).tolist() == [factor, -2 * factor]
    assert scaled.record_count <= 2
    assert scaled(x / 16, 1000.0).tolist() == [62.5, -125]


@each_dtype([POSIT16, FIXED16])
def test_repeated_indices_add_their_gradients_before_rounding(device, dtype):
    needs(device, lm.int64)
    table = lm.asarray([1, 2, 3], dtype, requires_grad=True)
    weights = lm.asarray([100, 100, 1 / 256, -100, -100, 5], dtype)
    (table[lm.asarray([0, 0, 0, 0, 0, 2])] * weights).sum().backward()
    assert table.grad.dtype is dtype
    assert table.grad.tolist() == [1 / 256, 0, 5]


def _models():
    images = nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1),
        nn.BatchNorm2d(4),
        nn.GELU(),
        nn.MaxPool2d(3, 2, 1),
        nn.Flatten(),
        nn.Linear(16, 5),
        nn.LogSoftmax(-1),
    )
    encoder = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    hidden = lm.asarray([[False, False, True], [False, False, False]])
    return {
        "convolution": (images, (3, 2, 4, 4), lambda model, x: model(x)),
        "encoder": (encoder, (2, 3, 8), lambda model, x: model(x, src_key_padding_mask=hidden)),
        "attention weights": (
            nn.MultiheadAttention(8, 2, batch_first=True),
            (2, 3, 8),
            lambda model, x: model(x, x, x, key_padding_mask=hidden)[1],
        ),
        "recurrent": (nn.LSTM(4, 6), (3, 2, 4), lambda model, x: model(x)[0]),
    }


@each_dtype([POSIT16, lm.fixed(24, 14)])
@pytest.mark.parametrize("name", ["convolution", "encoder", "attention weights", "recurrent"])
def test_a_module_converts_with_one_call(rng, name, dtype):
    lm.random.seed(0)
    model, shape, call = _models()[name]
    x = lm.asarray(rng.normal(size=shape), lm.float32)
    converted = copy.deepcopy(model.eval()).to(dtype)
    expected, actual = call(model, x), call(converted, x.astype(dtype))
    assert {parameter.dtype for parameter in converted.parameters()} == {actual.dtype} == {dtype}
    assert 0 < np.abs(actual.numpy() - expected.numpy()).max() < 16 * lm.finfo(dtype).eps


@each_dtype([POSIT16, FIXED32])
def test_a_model_trains_in_a_format(device, rng, dtype):
    needs(device, lm.int64, lm.float64)
    lm.random.seed(0)
    inputs = rng.normal(size=(32, 3))
    x, y = lm.asarray(inputs, dtype), lm.asarray(inputs @ [[1], [-2], [0.5]] + 1, dtype)
    model = nn.Linear(3, 1).to(dtype)
    optimizer = lm.optim.SGD(model.parameters(), lr=0.3)
    for _ in range(25):
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()
    assert model.weight.dtype is dtype
    np.testing.assert_allclose(model.weight.numpy(), [[1, -2, 0.5]], atol=0.01)
