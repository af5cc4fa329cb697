"""float64 on a device that has none: it is held, moved, compared and converted, all exactly."""

import numpy as np
import pytest

import lazyml as lm
from lazyml.ir import dtypes
from lazyml.runtime.numpy.conversion import cast
from tests.support.comparing import assert_all_same, assert_like_numpy
from tests.support.devices import BACKENDS, without_doubles

OTHERS = [dtype for dtype in dtypes.ALL if dtype is not lm.float64]


@pytest.fixture(
    params=[(name, wide) for name in BACKENDS for wide in (True, False)],
    ids=lambda pair: f"{pair[0]}-{'int64' if pair[1] else 'words'}",
)
def device(request):
    with lm.default_device(without_doubles(*request.param)) as chosen:
        yield chosen


@pytest.fixture
def values(rng):
    """Every exponent, the ends of each dtype, and ties of float32 with their neighbours."""
    singles = rng.integers(0, 0x7F800000, 200).astype(np.uint32).view(np.float32)
    singles = np.r_[singles, np.float32([0, 1e-45, 3e-45, 1.1754942e-38, 1, 2049, 3.4028233e38])]
    ties = (singles.astype(np.float64) + np.nextafter(singles, np.float32(np.inf))) / 2
    ends = [0, 0.9, 65520, 2.0**31, 2.0**63, 2.0**64, 2.0**128 - 2.0**103, 5e-324, np.inf, np.nan]
    spread = rng.uniform(1, 2, 300) * 2.0 ** np.r_[rng.integers(-1022, 1023, 80), -150:70]
    sizes = np.r_[ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), ends, spread]
    return np.r_[sizes, -sizes]


def test_it_is_moved_and_compared_exactly(device, values):
    order = np.arange(len(values))[::-3]
    assert_like_numpy(
        [
            lambda xp, x: x.reshape(2, -1).T[3:, ::-1],
            lambda xp, x: x[order],
            lambda xp, x: xp.concatenate([x, [0.5], x[:5]]),
            lambda xp, x: xp.pad(x, 2, constant_values=1e300),
            lambda xp, x: xp.where(x < 0.1, x, 0.1),
            lambda xp, x: xp.stack([x <= x[::-1], x == x[::-1], x != x, x == 0]),
            lambda xp, x: xp.sort(x[:50]),
        ],
        values,
    )


def test_it_is_written_exactly(device):
    x = lm.zeros(4, lm.float64)
    x[1:3] = [0.1, 1e39]
    x[[3, 3]] = np.array([1.0, 1700000001.0])
    assert x.tolist() == [0, 0.1, 1e39, 1700000001]


def test_it_is_rounded_correctly_to_every_dtype(device, values):
    x = lm.asarray(values, lm.float64)
    with np.errstate(all="ignore"):
        assert_all_same({to: (x.astype(to), cast(values, to.dtype)) for to in OTHERS})
    assert np.signbit(x.astype(lm.float32).numpy()[values == 0]).tolist() == [False, True]


def test_every_dtype_is_rounded_correctly_to_it(device, values, rng):
    whole = np.r_[0, -(2**63), 2**53 + 1, 2**53 + 3, rng.integers(-(2**63), 2**63, 128)]
    whole = np.r_[whole, whole >> rng.integers(0, 64, len(whole))]
    with np.errstate(all="ignore"):
        arrays = [(values if x.is_float else whole).astype(x.dtype) for x in OTHERS]
        assert_all_same({x.dtype: (lm.astype(x, lm.float64), x.astype(np.float64)) for x in arrays})


def test_it_is_rounded_to_a_format(device):
    values, format = [0.1, -3.3, 1e39, 0], lm.posit(16, 1)
    expected = lm.asarray(values, format, device="numpy").tolist()
    assert lm.asarray(values, lm.float64).astype(format).tolist() == expected


@pytest.mark.parametrize(
    "work", [lambda x: x + 1, lambda x: x * x, lambda x: x @ x, lm.sum, lm.cumsum, lm.exp]
)
def test_arithmetic_is_refused_with_the_remedy(device, work):
    with pytest.raises(TypeError, match=r"needs float64 arithmetic.*astype\(lm.float32\)"):
        work(lm.asarray([1.0, 2.0], lm.float64))
