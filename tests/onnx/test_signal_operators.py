"""Fourier transforms and mel filters, in forms that ONNX's node cases leave out."""

import numpy as np
import pytest
from onnx import parser

from tests.support.onnx_peer import assert_agrees, assert_close, one_node, ours, session


@pytest.mark.parametrize("length", [None, 5, 16])
@pytest.mark.parametrize(
    ("parts", "inverse", "onesided"),
    [(1, 0, 0), (1, 0, 1), (1, 1, 0), (2, 0, 0), (2, 1, 0)],
)
def test_a_transform_cuts_or_pads_its_axis(floats, length, parts, inverse, onesided):
    x, options = floats(2, 7, 9, parts), {"inverse": inverse, "onesided": onesided, "atol": 1e-4}
    assert_agrees("DFT", [x, length], opset=17, **options)
    assert_agrees("DFT", [x, length, -2], opset=20, **options)


@pytest.mark.parametrize("length", [None, 5, 13, 16])
def test_half_a_spectrum_gives_a_real_signal(floats, length):
    """onnxruntime differs from the standard's reference unless the length fits the spectrum."""
    x = floats(2, 7, 2)
    expected = np.fft.irfft(x[..., 0] + 1j * x[..., 1], length)[..., None].astype(np.float32)
    assert_close(ours(*one_node("DFT", [x, length], inverse=1, onesided=1)), [expected])


def test_an_empty_bin_has_the_phase_zero():
    model = parser.parse_model("""<ir_version: 9, opset_import: ["" : 17]>
        g (float[9] y, float[9] x) => (float[9] z) <float zero = {0}, float pi = {3.1415927}> {
            ratio = Div(y, x)
            slope = Atan(ratio)
            above = Greater(y, zero)
            left = Less(x, zero)
            more = Add(slope, pi)
            less = Sub(slope, pi)
            behind = Where(above, more, less)
            z = Where(left, behind, slope)
        }""")
    feed = {"y": np.float32([-2, 0, 3]).repeat(3), "x": np.tile(np.float32([-1, 0, 4]), 3)}
    (expected,) = session(model).run(None, feed)
    assert np.isnan(expected).nonzero()[0].tolist() == [4]
    assert_close(ours(model, feed), [np.nan_to_num(expected)])


def test_frames_are_transformed(device, floats):
    assert_agrees("STFT", [floats(2, 103), 5, floats(20), 20], atol=1e-4)


def test_frames_of_a_complex_signal(floats):
    assert_agrees("STFT", [floats(1, 50, 2), 7, None, 16], onesided=0, atol=1e-4)


@pytest.mark.parametrize("bands", [(80, 400, 16_000, 0, 8000), (40, 1023, 44_100, 125, 7600)])
def test_mel_filters(bands):
    assert_agrees("MelWeightMatrix", [*bands[:3], *np.float32(bands[3:])])


def test_mel_filters_end_at_half_the_sample_rate():
    with pytest.raises(ValueError, match="no band at a sample rate of 8000"):
        ours(*one_node("MelWeightMatrix", [8, 64, 8000, np.float32(0), np.float32(8000)]))
