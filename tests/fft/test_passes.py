"""The passes that a GPU runs: their plans, their kernels and their accuracy."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lazyml as lm
from lazyml.codegen.lowering import lower
from lazyml.ir.capabilities import Capabilities
from lazyml.ir.dtypes import as_dtype
from lazyml.ir.fourier import has_radices
from tests.support.comparing import needs
from tests.support.devices import EVERY_BACKEND, require, variant

slow = pytest.mark.slow


def interpreter(**limits):
    """NumPy, planned for as a GPU is."""
    return variant("numpy", parallel=True, **limits)


def assert_accurate(device, name, shape, axis=-1, dtype=np.float32):
    """Roundings add up like a random walk, over the log n stages of one transform or of three."""
    rng = np.random.default_rng(shape)
    x = rng.normal(size=shape).astype(dtype)
    if name not in ("rfft", "ihfft"):
        x = x + 1j * rng.normal(size=shape).astype(dtype)
    result = getattr(lm.fft, name)(lm.asarray(x, device=device), shape[axis], axis).numpy()
    wide = np.clongdouble if np.iscomplexobj(x) else np.longdouble
    exact = getattr(np.fft, name)(x.astype(wide), shape[axis], axis)
    assert result.shape == exact.shape
    error = np.linalg.norm(result - exact) / np.linalg.norm(exact)
    is_direct = has_radices(shape[axis], device.capabilities, as_dtype(dtype))
    stages = (np.log2(shape[axis]) + 2) * (1 if is_direct else 3)
    assert error < np.finfo(dtype).eps / 2 * np.sqrt(stages)


shapes = st.tuples(st.integers(1, 3), st.integers(1, 1500), st.sampled_from([1, 1, 2, 3, 20]))
names = st.sampled_from(["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"])


@settings(max_examples=60)
@given(names, shapes)
def test_any_length_is_planned_as_passes_that_give_the_transform(name, shape):
    assert_accurate(interpreter(max_shared_bytes=1024), name, shape, 1)


def kernels(device, shape, axis=-1, function=lm.fft.fft, dtype=lm.complex64):
    # Every element of this operand is the same one, so that it takes no memory.
    x = lm.broadcast_to(lm.asarray([1], dtype, device=device), shape)
    return [step.kernel for step in lm.schedule(function(x, axis=axis)).plan.steps]


@pytest.mark.parametrize(
    ("shape", "axis", "count"),
    [
        ((64, 4096), 1, 1),
        ((4096, 64), 0, 2),
        ((1024, 64), 0, 1),
        ((1 << 20,), 0, 2),
        ((3**15,), 0, 3),
    ],
)
def test_smooth_lengths_take_few_passes(shape, axis, count):
    card = interpreter(max_shared_bytes=48 << 10, max_workgroup_size=1024)
    assert len(kernels(card, shape, axis)) == count


def test_a_window_padding_and_half_spectra_need_no_kernels_of_their_own():
    def filtered(x, axis):
        return lm.fft.irfft(lm.fft.rfft(x * x[0], 512) * 2j)

    assert len(kernels(interpreter(), (8, 400), -1, filtered, lm.float32)) == 2


def test_work_on_a_prime_length_grows_as_n_log_n():
    def flops(n):
        leaders = (kernel.leader for kernel in kernels(interpreter(), (n,)))
        return sum(x.arg.flops(*x.inputs) for x in leaders if x) / (n * np.log2(n))

    assert flops(16777213) < 1.1 * flops(1021) < 50


@settings(max_examples=15)
@given(
    st.lists(st.sampled_from([2, 2, 2, 3, 5, 7]), max_size=7).map(lambda x: int(np.prod(x))),
    st.sampled_from([1, 3, 50]),
    st.sampled_from([2048, 16384]),
    st.sampled_from([48, 64, None]),
    st.sampled_from([lm.complex64, lm.complex128]),
)
def test_kernels_fit_the_limits_that_they_were_planned_for(
    length, columns, shared, registers, dtype
):
    device = interpreter(max_shared_bytes=shared, registers=registers)
    limits = dataclasses.replace(Capabilities(), max_shared_bytes=shared, registers=registers)
    for kernel in kernels(device, (99, length, columns), 1, dtype=dtype):
        program = lower(kernel, dataclasses.replace(limits, dtypes=device.capabilities.dtypes))
        assert sum(array.nbytes for array in program.shared) <= shared


@pytest.mark.parametrize(
    ("name", "shape", "axis", "dtype"),
    [
        ("fft", (3, 1), 1, np.float32),
        ("fft", (301, 4), 1, np.float32),  # loaded and stored by stages of radix 1
        ("ifft", (5, 48, 3), 1, np.float32),
        ("rfft", (70, 105), 1, np.float32),
        ("irfft", (26, 21), 0, np.float64),
        ("hfft", (2, 37), 1, np.float32),  # Bluestein
        ("fft", (2, 10000), 1, np.float32),  # two passes
    ],
)
def test_each_kind_of_kernel_is_accurate(device, name, shape, axis, dtype):
    needs(device, as_dtype(dtype))
    assert_accurate(device, name, shape, axis, dtype)


@slow
@pytest.mark.parametrize("backend", [*EVERY_BACKEND[3:], "limited"])
def test_other_back_ends_and_low_limits(backend):
    for name, shape, axis in [("irfft", (2, 360, 3), 1), ("fft", (2, 59), 1)]:
        assert_accurate(require(backend), name, shape, axis)


@slow
@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("fft", (2, 4096), np.float32),
        ("ifft", (3, 31 * 6), np.float32),
        ("rfft", (1, 1 << 18), np.float64),
        ("fft", (1, 65537), np.float32),  # squares of places pass 32 bits
    ],
)
def test_the_sizes_of_a_real_card_are_accurate(name, shape, dtype):
    device = variant("vulkan", emulated=False) if dtype is np.float32 else require("vulkan")
    needs(device, as_dtype(dtype))
    assert_accurate(device, name, shape, dtype=dtype)


def test_what_is_ignored_or_in_another_line_does_not_spoil_a_result(device):
    half = np.complex64([[complex(4, np.nan), 0, complex(8, np.inf)], [np.nan, 0, 0]])
    result = lm.fft.irfft(lm.asarray(half)).numpy()
    assert result[0].tolist() == [3, -1, 3, -1] and np.isnan(result[1]).all()


def test_new_batch_sizes_share_a_kernel(vulkan):
    def source(rows):
        (kernel,) = kernels(vulkan, (rows, 32))
        return vulkan.text_of(lower(kernel, vulkan.capabilities, generic=True))

    assert source(50_000) == source(70_001)
    for rows in range(200, 206):
        assert_accurate(vulkan, "fft", (rows, 6))
