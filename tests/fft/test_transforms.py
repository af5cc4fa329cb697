"""The public functions against NumPy's, and their gradients against PyTorch's."""

import itertools
import subprocess
import sys

import numpy as np
import pytest
import torch

import lazyml as lm
from tests.support.comparing import assert_same

ALONG_ONE = "fft ifft rfft irfft hfft ihfft".split()
OVER_SEVERAL = "fftn ifftn rfftn irfftn fft2 ifft2 rfft2 irfft2".split()
NORMS = [None, "backward", "ortho", "forward"]


def sample(rng, name, shape):
    x = rng.normal(size=shape)
    return x if name.startswith(("rfft", "ihfft")) else x + 1j * rng.normal(size=shape)


def assert_like_numpy(name, x, *arguments):
    result = getattr(lm.fft, name)(lm.asarray(x), *arguments).numpy()
    expected = getattr(np.fft, name)(x, *arguments)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype), arguments
    np.testing.assert_allclose(result, expected, atol=1e-12, err_msg=str(arguments))


def test_nothing_of_numpys_is_missing():
    assert set(np.fft.__all__) == set(lm.fft.__all__)


@pytest.mark.parametrize("name", ALONG_ONE)
def test_lengths_axes_and_norms_along_one_axis(name, rng):
    x, norms = sample(rng, name, (4, 5, 3)), itertools.cycle(NORMS)
    for axis, n in itertools.product([0, 1, -1], [None, 1, 2, 7, np.int64(12)]):
        assert_like_numpy(name, x, n, axis, next(norms))


@pytest.mark.filterwarnings("ignore:.*Deprecated in NumPy 2.0:DeprecationWarning")
@pytest.mark.parametrize("name", OVER_SEVERAL)
def test_lengths_axes_and_norms_over_several(name, rng):
    x = sample(rng, name, (4, 5, 3))
    assert_like_numpy(name, x)
    cases = [
        (None, (2, 0)),
        (None, [1]),
        ((3, 8), None),
        ((-1, -1), (0, 1)),
        ((6, 2, 5), (-1, 0, 1)),
        ((3, 7, 4), (0, 0, 1)),
        (None, (1, 1)),
        (np.array([2, 3]), np.array([0, 2])),
    ]
    for (s, axes), norm in zip(cases, itertools.cycle(NORMS)):
        assert_like_numpy(name, x, s, axes, norm)


def test_no_axes_change_nothing(rng):
    assert_like_numpy("fftn", rng.normal(size=3), None, ())
    assert_like_numpy("ifftn", np.array(2j))


@pytest.mark.parametrize("name", ALONG_ONE)
def test_empty_batches_and_padded_empty_axes(name, rng, device):
    x = sample(rng, name, (0, 6))
    assert_like_numpy(name, x)
    result = getattr(lm.fft, name)(lm.asarray(x), 4, axis=0)
    assert result.shape[1] == 6 and result.size and not result.numpy().any()


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("fft", (4,), {"n": 0}),
        ("ifft", (4,), {"n": -1}),
        ("fft", (4,), {"n": 2.0}),
        ("fft", (3, 0), {}),
        ("fft", (), {}),
        ("rfft", (4,), {"axis": 1}),
        ("irfft", (1,), {}),
        ("hfft", (4,), {"norm": "both"}),
        ("fft2", (4,), {}),
        ("fftn", (4, 4), {"s": (2,), "axes": (0, 1)}),
        ("fftn", (4, 4), {"s": (2, 0), "axes": (0, 1)}),
        ("rfftn", (4, 4), {"axes": ()}),
        ("fftshift", (4,), {"axes": 1}),
    ],
)
def test_mistakes_raise_what_numpy_raises(name, shape, options):
    with pytest.raises((ValueError, TypeError, IndexError)) as numpys:
        getattr(np.fft, name)(np.zeros(shape), **options)
    with pytest.raises(numpys.type):
        getattr(lm.fft, name)(lm.zeros(shape), **options)


@pytest.mark.parametrize("name", ["rfft", "ihfft", "rfft2"])
def test_imaginary_parts_are_not_silently_dropped(name):
    with pytest.raises(TypeError, match="takes real numbers"):
        getattr(lm.fft, name)(lm.zeros((2, 2), lm.complex64))


@pytest.mark.parametrize(
    "dtype", [lm.bool, lm.int64, lm.float16, lm.bfloat16, lm.float32, lm.posit(16, 1)], ids=str
)
def test_all_but_doubles_are_transformed_in_single_precision(dtype):
    x = lm.asarray([1, 0, 1, 1]).astype(dtype)
    assert_same(lm.fft.fft(x), np.complex64([3, 1j, 1, -1j]))
    assert_same(lm.fft.rfft(x), np.complex64([3, 1j, 1]))
    assert_same(lm.fft.hfft(x[:3]), np.float32([2, 0, 2, 0]))


def test_frequencies_and_shifts(rng):
    for name, n in itertools.product(["fftfreq", "rfftfreq"], [1, 6, 7]):
        expected = getattr(np.fft, name)(n, 0.3)
        assert_same(getattr(lm.fft, name)(n, 0.3), expected.astype(np.float32))
        assert_same(getattr(lm.fft, name)(n, d=0.3, dtype=lm.float64), expected)
    for wrong in ({"n": 4.0}, {"n": -1}, {"n": 4, "dtype": lm.int32}):
        with pytest.raises(ValueError):
            lm.fft.fftfreq(**wrong)
    x = rng.integers(99, size=(4, 5, 1))
    for name, axes in itertools.product(["fftshift", "ifftshift"], [None, 1, (-2, 0), (1, 1)]):
        assert_same(getattr(lm.fft, name)(lm.asarray(x), axes), getattr(np.fft, name)(x, axes))


def derivatives(library, grad, name, x, arguments):
    """The first gradient of a loss, and that of a loss of the first."""

    def loss(y):
        weights = library.asarray(np.random.default_rng(1).normal(size=tuple(y.shape)))
        return (abs(y + weights) ** 2 * library.real(y * (1 + 2j))).sum()

    x = library.asarray(x).requires_grad_()
    (first,) = grad(loss(getattr(library.fft, name)(x, *arguments)), [x], create_graph=True)
    (second,) = grad(loss(first), [x])
    return [np.array(y.tolist()) for y in (first, second)]


@pytest.mark.parametrize(
    ("name", "cases"),
    [(name, [(None, 1, "forward"), (7, 0, "ortho"), (4, -1)]) for name in ALONG_ONE]
    + [(name, [(), ((5, 3), (1, 0), "ortho")]) for name in OVER_SEVERAL[:4]],
)
def test_two_orders_of_gradients_are_pytorchs(name, cases, rng):
    samples = [sample(rng, name, (3, 6)) for _ in cases]
    samples[0] = samples[0].real.copy()
    for x, arguments in zip(samples, cases, strict=True):
        ours = derivatives(lm, lm.autograd.grad, name, x, arguments)
        theirs = derivatives(torch, torch.autograd.grad, name, x, arguments)
        for got, expected in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(got, expected, atol=1e-12 * abs(expected).max())


def test_an_empty_batch_has_an_empty_gradient():
    x = lm.zeros((0, 5), requires_grad=True)
    lm.fft.irfft(lm.fft.rfft(x)).sum().backward()
    assert_same(x.grad, np.zeros((0, 5), np.float32))


def test_mapped_transforms_have_each_samples_derivatives(rng):
    def squared(x):
        return lm.fft.irfft2(lm.fft.rfft2(x) ** 2, x.shape)

    def loss(x):
        return (abs(lm.fft.fft(squared(x), axis=0)) ** 2).sum()

    x = lm.asarray(rng.normal(size=(2, 4, 7)))
    each = np.stack([lm.grad(loss)(one).numpy() for one in x])
    np.testing.assert_allclose(lm.vmap(lm.grad(loss))(x).numpy(), each)
    np.testing.assert_allclose(lm.grad(lambda x: lm.vmap(loss)(x).sum())(x).numpy(), each)
    difference = (squared(x[0] + x[1]) - squared(x[0] - x[1])) / 2  # exact for a quadratic
    np.testing.assert_allclose(lm.jvp(squared, (x[0],), (x[1],))[1].numpy(), difference.numpy())


def test_a_captured_filter_and_its_gradient_replay(device, rng):
    @lm.capture
    def smoothing_gradient(x, width):
        window = lm.exp(-((lm.fft.rfftfreq(12) * width) ** 2))
        return lm.grad(lambda x: (lm.fft.irfft(lm.fft.rfft(x) * window) ** 2).sum() / 2)(x)

    for width in np.float32([2, 3, 4, 5]):
        x = rng.normal(size=(3, 12)).astype(np.float32)
        twice = np.fft.irfft(np.fft.rfft(x) * np.exp(-2 * (np.fft.rfftfreq(12) * width) ** 2))
        result = smoothing_gradient(lm.asarray(x), lm.asarray(width))
        np.testing.assert_allclose(result.numpy(), twice, atol=1e-6)
    assert smoothing_gradient.replay_count == 2


SCIPY = """
import os, sys
os.environ["SCIPY_ARRAY_API"] = "1"  # read when SciPy is first imported
import numpy as np, lazyml as lm
from scipy import fft, signal

def compare(function, *arrays, gives=lm.Tensor, **options):
    got = function(*(lm.asarray(a, device=sys.argv[1]) for a in arrays), **options)
    expected = function(*arrays, **options)
    for ours, theirs in zip(*(x if isinstance(x, tuple) else [x] for x in (got, expected))):
        assert isinstance(ours, gives) and ours.shape == theirs.shape, function
        atol = 1e-5 * abs(theirs).max()
        np.testing.assert_allclose(np.asarray(ours), theirs, 0, atol, err_msg=function.__name__)

rng = np.random.default_rng(0)
a = rng.normal(size=(6, 10)).astype(np.float32)
z = a + 1j * a[::-1]
for name in "rfft ihfft rfft2 rfftn ihfft2 fft fftshift ifftshift dct idst".split():
    compare(getattr(fft, name), a)
for name in "fft ifft irfft hfft fft2 ifft2 irfft2 hfft2 fftn ifftn irfftn".split():
    compare(getattr(fft, name), z, norm="ortho")
np.testing.assert_allclose(fft.fftfreq(6, 0.1, xp=lm).numpy(), fft.fftfreq(6, 0.1), rtol=1e-6)
series = rng.normal(size=(2, 500)).astype(np.float32)
either = (lm.Tensor, np.ndarray)  # SciPy 1.17 computes this one in NumPy, whatever it is given
compare(signal.welch, series, gives=either, fs=100, nperseg=64)
compare(signal.welch, z, gives=either, nperseg=5, return_onesided=False)
compare(signal.fftconvolve, series, a[:2])
compare(signal.hilbert, a)
"""


@pytest.mark.slow
def test_scipy_dispatches_to_tensors(vulkan):
    subprocess.run([sys.executable, "-c", SCIPY, str(vulkan)], check=True, timeout=300)
