"""Models from before opset 11, which go through onnx's converter."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser

import lazyml as lm
from tests.support.devices import require
from tests.support.onnx_peer import assert_agrees, assert_model_agrees, ours, session

LIGHT = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"
CLASSICS = """bvlc_alexnet densenet121 inception_v1 inception_v2 resnet50 shufflenet squeezenet
    vgg19 zfnet512""".split()


def model_of(opset, text):
    return parser.parse_model(f'<ir_version: 6, opset_import: ["" : {opset}]> g {text}')


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resizing_keeps_its_old_rounding(floats, mode):
    x, up = floats(1, 2, 7, 5), [1, 1, 1.7, 2.0]
    assert_agrees("Upsample", [x], opset=7, mode=mode, scales=list(map(float, up)))
    assert_agrees("Upsample", [x, np.float32(up)], opset=9, mode=mode)
    assert_agrees("Resize", [x, np.float32([1, 1, 0.6, 1.5])], opset=10, mode=mode)


def test_attributes_become_inputs(floats):
    x = floats(2, 3, 4)
    assert_agrees("Slice", [x], opset=9, starts=[1, -3], ends=[9, -1], axes=[1, 2])
    assert_agrees("Pad", [x], opset=7, pads=[0, 1, 2, 0, 0, 1], value=2.5)
    assert_agrees("Clip", [x], opset=8, max=0.5)
    assert_agrees("TopK", [x], "yi", opset=9, k=2, axis=1)
    assert_agrees("Softmax", [x], opset=7)


def test_external_data_is_still_found(tmp_path, floats):
    model, x = (
        model_of(9, "(float[2, 4] x) => (float[2, 4] y) { y = Gemm(x, w, w0) }"),
        floats(2, 4),
    )
    for name, weight in (("w", floats(4, 4)), ("w0", floats(4))):
        model.graph.initializer.append(numpy_helper.from_array(weight, name))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    assert_model_agrees(tmp_path / "m.onnx", {"x": x})


def test_what_the_converter_cannot_do_is_told():
    text = "(float[2, 3] x, float[3] s) => (float[2, 3] y) {{ y = {} }}"
    model = model_of(7, text.format("BatchNormalization<spatial = 0>(x, s, s, s, s)"))
    with pytest.raises(lm.onnx.UnsupportedError, match="cannot convert it: Attribute spatial"):
        lm.onnx.load(model)
    with pytest.raises(lm.onnx.UnsupportedError, match="Clip of opset 9; Odd"):
        lm.onnx.load(model_of(9, text.format("Odd(x) z = Clip(y)")))


@pytest.mark.parametrize("name", CLASSICS)
def test_the_classic_networks_load(name):
    with lm.no_grad():
        model = lm.onnx.load(LIGHT / f"light_{name}.onnx")
        (scores,) = model(lm.zeros(model.inputs[0].shape))
    assert scores.shape[:2] == (1, 1000)


def with_random_weights(model, rng):
    """The files fill each weight with one number, so that all classes would score the same."""
    graph = model.graph
    shapes = {x.name: numpy_helper.to_array(x) for x in graph.initializer}
    positive = {node.input[4] for node in graph.node if node.op_type == "BatchNormalization"}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shape, name = shapes[node.input[0]], node.output[0]
        weight = rng.random(shape, np.float32) - np.float32(0.5)
        if name in positive or len(shape) == 1:
            weight += np.float32(1) * (name in positive) + np.float32(0.4)
        else:
            weight *= np.float32(4 / np.sqrt(weight[0].size))
        graph.initializer.append(numpy_helper.from_array(weight, name))
        graph.node.remove(node)
    model.ir_version = 4  # so that a weight need not be listed as an input
    if graph.node[-1].op_type == "Softmax":  # which would hide all but the greatest
        graph.output.append(onnx.helper.make_empty_tensor_value_info(graph.node[-1].input[0]))
    return model


@pytest.mark.slow
@pytest.mark.parametrize("name", ["inception_v1", "shufflenet", "squeezenet"])
def test_the_classic_networks_agree(name, rng):
    model = with_random_weights(onnx.load(LIGHT / f"light_{name}.onnx"), rng)
    peer = session(model)
    feed = {peer.get_inputs()[0].name: rng.random((1, 3, 224, 224), np.float32)}
    expected = peer.run(None, feed)[-1]
    with lm.default_device(require("cpu")):
        error = np.abs(ours(model, feed)[-1] - expected).max()
    assert error < 2e-5 * expected.std()
