import pickle

import gguf
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lazyml as lm
from tests.support.blocks import FORMATS, decoded, random_blocks


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the gguf package meets infinities
@pytest.mark.parametrize("format", FORMATS)
def test_any_bytes_decode_to_ggufs_bits(device, rng, format):
    """Scales take any value here, and there are enough elements for every sign of zero."""
    length = random_blocks(rng, format, (256,)).size
    data = rng.integers(256, size=(2, 128, length), dtype=np.uint8)
    w = lm.from_blocks(data, format)
    assert (w.shape, w.dtype, w.quantization) == ((2, 128, 256), lm.float32, format)
    assert_array_equal(lm.to_blocks(w), data)
    found, expected = w.numpy(), decoded(data, format)
    compared = ~np.isnan(expected)
    if format == "MXFP4" and device.capabilities.parallel:  # it may flush a subnormal scale
        compared &= np.repeat(data[..., ::17] > 1, 32, axis=-1)
    assert_array_equal(np.isnan(found), np.isnan(expected))
    assert_array_equal(found.view(np.uint32)[compared], expected.view(np.uint32)[compared])


@pytest.mark.parametrize("format", ["Q8_0", "Q4_0"])
def test_quantizing_gives_ggufs_bytes(rng, format):
    values = rng.normal(size=(40, 96)) * 10.0 ** rng.integers(-9, 4, (40, 1))
    values[0] = 0
    values[1, :32] = [127, *np.arange(-15, 16) + 0.5]  # ties
    values[2, :32] = [-8, 8, *np.arange(-15, 15) / 2]
    values = values.astype(np.float32)
    expected = gguf.quantize(values, gguf.GGMLQuantizationType[format])
    assert_array_equal(lm.to_blocks(lm.asarray(values).quantize(format)), expected)


@pytest.mark.parametrize("dtype", [lm.float16, lm.bfloat16], ids=str)
def test_half_precision_is_the_rounded_float32_value(device, rng, dtype):
    data = random_blocks(rng, "Q8_0", (5, 32))
    result = lm.from_blocks(data, "Q8_0", dtype).dequantize()
    assert result.quantization is None
    assert result.numpy().tobytes() == decoded(data, "Q8_0").astype(dtype.dtype).tobytes()


@pytest.mark.parametrize(
    ("format", "rows", "dtype"),
    [
        *((format, 1, lm.float16) for format in FORMATS),
        ("Q4_0", 3, lm.float32),
        ("Q4_0", 37, lm.float16),
        ("Q6_K", 37, lm.float32),
        ("IQ4_NL", 37, lm.float16),
    ],
    ids=str,
)
def test_products_decode_inside_one_kernel(device, rng, format, rows, dtype):
    data = random_blocks(rng, format, (45, 256))
    w, plain = lm.from_blocks(data, format, dtype), decoded(data, format).astype(dtype.dtype)
    # One vector's product with the blocks' own lines scales sums, so it never rounds a weight.
    lines = decoded(data, format) if rows == 1 and device.capabilities.parallel else plain
    for quantized, matrix in ((w.T, lines.T), (w, plain)):
        x = rng.normal(size=(rows, len(matrix))).astype(dtype.dtype)
        result = lm.asarray(x) @ quantized
        assert len(lm.schedule(result).kernels) == 1
        expected = x.astype(np.float64) @ matrix.astype(np.float64)
        rounding = 1e-3 if dtype is lm.float16 else 0
        assert_allclose(result.numpy(), expected, rounding, 1e-5 * abs(expected).max())


@pytest.mark.parametrize(("bits", "rows"), [(4, 1), (5, 37), (8, 3)])
@pytest.mark.parametrize("dtype", [lm.float32, lm.float16], ids=str)
def test_a_wide_format_is_ggmls_with_a_float32_scale(device, rng, bits, rows, dtype):
    narrow = random_blocks(rng, f"Q{bits}_0", (45, 8, 32))
    narrow[..., :2] = np.ones(1, np.float16).view(np.uint8)
    scales = rng.normal(0, 1e-2, (45, 8, 1)).astype(np.float32)
    data = np.concatenate([scales.view(np.uint8), narrow[..., 2:]], -1).reshape(45, -1)
    plain = (decoded(narrow, f"Q{bits}_0") * scales).reshape(45, 256)
    w = pickle.loads(pickle.dumps(lm.from_blocks(data, f"Q{bits}_F", dtype)))
    assert_array_equal(w.numpy(), plain.astype(dtype.dtype))
    x = rng.normal(size=(rows, 256)).astype(dtype.dtype)
    result, expected = lm.asarray(x) @ w.T, x.astype(np.float64) @ plain.T
    assert len(lm.schedule(result).kernels) == 1
    rounding = 2**-10 if dtype is lm.float16 else 1e-6
    assert_allclose(result.numpy(), expected, 0, rounding * abs(expected).max())


@pytest.mark.parametrize("format", ["Q5_K", "MXFP4"])
def test_views_and_lookups_read_the_right_elements(device, rng, format):
    data = random_blocks(rng, format, (6, 256))
    w, plain = lm.from_blocks(data, format), decoded(data, format)
    rows = np.array([5, 0, 5])
    assert_array_equal(w[lm.asarray(rows)].numpy(), plain[rows])
    assert_array_equal(w[1:, 250:3:-7].T.numpy(), plain[1:, 250:3:-7].T)
    assert_array_equal(lm.pad(w, ((1, 2), (3, 5))).numpy(), np.pad(plain, ((1, 2), (3, 5))))
    assert_array_equal(w.reshape(-1).numpy(), plain.reshape(-1))
    assert w.quantization == format


@pytest.mark.parametrize("format", FORMATS)
def test_files_and_pickles_keep_the_blocks(tmp_path, rng, format):
    data = random_blocks(rng, format, (2, 3, 256))
    w = lm.from_blocks(data, format, lm.float16, device="numpy")
    lm.save(tmp_path / "w.safetensors", w)
    for back in (lm.load(tmp_path / "w.safetensors"), pickle.loads(pickle.dumps(w))):
        assert (back.quantization, back.dtype) == (format, lm.float16)
        assert_array_equal(lm.to_blocks(back), data)


def test_weights_are_never_expanded_and_gradients_reach_the_activations(device, rng):
    data = random_blocks(rng, "Q4_0", (512, 512))
    before = lm.stats().bytes_in_use
    lm.reset_peak_bytes()
    w = lm.from_blocks(data, "Q4_0").realize()
    x = lm.asarray(rng.normal(size=(2, 512)), lm.float32, requires_grad=True)
    for _ in range(3):
        x.grad = None
        result = x @ w.T
        result.sum().backward()
        narrow = x.astype(lm.float16) @ w.T.astype(lm.float16)  # what autocast does
        lm.realize(result, x.grad, narrow, w[lm.asarray([3])], w)
    assert w.nbytes == data.nbytes
    assert lm.stats().peak_bytes - before < 1.5 * data.nbytes
    assert_allclose(x.grad.numpy()[0], decoded(data, "Q4_0").sum(0), atol=1e-4)


def test_moving_keeps_the_blocks(vulkan, rng):
    data = random_blocks(rng, "Q4_K", (2, 256))
    moved = lm.from_blocks(data, "Q4_K", device="numpy").to_device(vulkan)
    assert moved.device is vulkan
    assert_array_equal(lm.to_blocks(moved), data)


def test_a_write_makes_a_plain_tensor_and_leaves_copies_alone():
    w = lm.full((2, 32), 8.0).quantize("Q4_0")
    copy = w.copy()
    w[0, 0] = 0.3
    assert w.quantization is None and w.numpy()[0, :2].tolist() == [np.float32(0.3), 8]
    assert copy.quantization == "Q4_0" and (copy.numpy() == 8).all()


def test_empty_tensors_quantize(device):
    w = lm.zeros((0, 32)).quantize("Q8_0")
    assert w.numpy().shape == (0, 32) and lm.to_blocks(w).shape == (0, 34)


@pytest.mark.parametrize(
    ("values", "format", "error", "cause"),
    [
        (np.ones((2, 33)), "Q8_0", ValueError, r"\(2, 33\)"),
        (np.ones(32, np.int32), "Q8_0", TypeError, "int32"),
        (np.ones(256), "Q4_K", ValueError, "only quantises to"),
        (np.ones(32), "Q3", ValueError, "no block format"),
        ([1.0] * 31 + [np.nan], "Q4_0", ValueError, "cannot hold nan"),
        (np.full(32, 1e9), "Q8_0", ValueError, "cannot hold 1"),
    ],
)
def test_what_cannot_be_quantized_is_refused(values, format, error, cause):
    with pytest.raises(error, match=cause):
        lm.asarray(values).quantize(format)
