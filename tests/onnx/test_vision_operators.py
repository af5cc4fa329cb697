"""Regions, deformed convolutions and unpooling, in forms that ONNX's node cases leave out."""

import numpy as np
import pytest

import lazyml as lm
from tests.support.onnx_peer import assert_agrees, assert_close, one_node, ours, session

#: Large and small, empty, and partly or wholly outside the image.
REGIONS = np.float32(
    [[0, 0, 21, 17], [3, 2, 5, 4.5], [4, 4, 4, 4], [-9, -5, 8, 30], [40, 40, 50, 44], [1, 2, 20, 3]]
)
IMAGES = np.int64([0, 1, 1, 0, 1, 0])


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("sampling_ratio", [0, 3])
@pytest.mark.parametrize("opset", [10, 16])
def test_regions_are_aligned(floats, mode, sampling_ratio, opset):
    options = {"mode": mode, "sampling_ratio": sampling_ratio, "spatial_scale": 0.5}
    if opset == 10:  # onnxruntime applies the newer default here, against the standard
        inputs = [floats(2, 3, 9, 11), REGIONS, IMAGES]
        newer = {"coordinate_transformation_mode": "output_half_pixel", "opset": 16}
        theirs, feed = one_node("RoiAlign", inputs, output_height=2, **options, **newer)
        model, _ = one_node("RoiAlign", inputs, output_height=2, opset=10, **options)
        assert_close(ours(model, feed), session(theirs).run(None, feed))
    else:
        inputs = [floats(2, 3, 9, 11), REGIONS, IMAGES]
        assert_agrees("RoiAlign", inputs, output_height=2, output_width=3, opset=16, **options)


def test_there_may_be_no_regions(floats):
    assert_agrees("RoiAlign", [floats(2, 3, 9, 11), REGIONS[:0], IMAGES[:0]], output_width=3)


@pytest.mark.parametrize("edge", [1e9, np.nan])
def test_a_region_without_bounds_is_refused(floats, edge):
    with pytest.raises(ValueError, match="too large to sample"):
        ours(*one_node("RoiAlign", [floats(1, 1, 4, 4), np.float32([[0, 0, edge, 1]]), [0]]))


def test_a_deformed_convolution_in_groups(device, floats):
    inputs = [floats(2, 6, 7, 8), floats(4, 3, 2, 3), floats(2, 36, 4, 6) * 2, floats(4)]
    geometry = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 0, 2]}
    mask = floats(2, 18, 4, 6)
    assert_agrees("DeformConv", [*inputs, mask], group=2, offset_group=3, opset=22, **geometry)


def test_whole_offsets_shift_a_convolution_of_three_axes(floats):
    x, weight, offset = floats(1, 2, 4, 5, 6), floats(3, 2, 2, 1, 3), np.zeros((6, 3, 3, 5, 4))
    offset[:, 1] = 1
    model, feed = one_node("DeformConv", [x, weight, np.float32(offset.reshape(1, 18, 3, 5, 4))])
    plain, shifted = one_node("Conv", [x[:, :, :, 1:], weight], pads=[0, 0, 0, 0, 1, 0])
    assert_close(ours(model, feed), session(plain).run(None, shifted))


def test_columns_overlap_in_the_image(device, floats):
    geometry = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 0, 2]}
    assert_agrees("Col2Im", [floats(2, 18, 18), [7, 6], [3, 2]], **geometry)


def test_unpooling_puts_maxima_back(floats):
    x, geometry = floats(2, 3, 7, 6), {"kernel_shape": [3, 2], "strides": [2, 2]}
    pooled = ours(*one_node("MaxPool", [x], "yi", **geometry))
    assert_agrees("MaxUnpool", pooled, **geometry)
    assert_agrees("MaxUnpool", [*pooled, [2, 3, 8, 7]], **geometry)


def test_gradients_reach_the_image_and_the_offsets(floats):
    inputs = [floats(1, 2, 4, 4), floats(2, 2, 2, 2), floats(1, 8, 3, 3)]
    model, _ = one_node("DeformConv", [x.astype(float) for x in inputs])
    module = lm.onnx.load(model)
    tensors = [lm.asarray(x, lm.float64).requires_grad_() for x in inputs]
    assert lm.autograd.gradcheck(lambda *xs: module(*xs)[0], tensors)
