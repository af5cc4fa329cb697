"""Small models: what a loaded one can do, what is refused, and `lazyml run`."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from onnx import numpy_helper, parser

import lazyml as lm
from lazyml.cli import main
from tests.support.comparing import assert_same

WEIGHT = np.random.default_rng(0).normal(size=(64, 32)).astype(np.float32) / 8
X = np.random.default_rng(1).normal(size=(3, 64)).astype(np.float32)
EXPECTED = np.maximum(X @ WEIGHT, 0)


def model_of(text, **initializers):
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["" : 17, "other" : 1]> g {text}')
    model.graph.initializer.extend(numpy_helper.from_array(x, n) for n, x in initializers.items())
    return model


def layer():
    return model_of(
        "(float[N, 64] x) => (float[N, 32] y) { h = MatMul(x, w) y = Relu(h) }", w=WEIGHT
    )


def test_it_fuses_is_captured_and_takes_any_batch(device):
    model = lm.onnx.load(layer())
    assert len(lm.schedule(*model(x=X)).kernels) == 1
    captured = lm.capture(model)
    for rows in (3, 1, 3, 3):
        assert_allclose(captured(X[:rows])[0].numpy(), EXPECTED[:rows], atol=1e-5)


@pytest.mark.parametrize("precision", [lm.float16, lm.float32, lm.float64], ids=str)
def test_float64_input_takes_the_models_dtype(precision):
    model = lm.onnx.load(model_of("(float[1] x) => (float[1] y) { y = Neg(x) }")).to(precision)
    for x in (np.array([0.1]), lm.asarray(np.array([0.1]))):
        assert_same(model(x)[0], np.array([-0.1], precision))


def test_int64_input_is_narrowed_only_if_it_fits():
    model = lm.onnx.load(model_of("(int32[1] x) => (int32[1] y) { y = Neg(x) }"))
    for given in (np.array, lm.asarray):
        assert_same(model(given([2**31 - 1]))[0], np.int32([1 - 2**31]))
        with pytest.raises((OverflowError, IndexError)):
            model(given([2**31]))[0].tolist()


def test_it_trains():
    model = lm.onnx.load(layer())
    model(X)[0].sum().backward()
    assert_allclose(model.get_parameter("w").grad.numpy(), X.T @ (EXPECTED > 0), atol=1e-5)


@pytest.mark.parametrize("format", ["Q8_0", lm.float16, lm.posit(16, 1), lm.fixed(16, 10)], ids=str)
def test_it_converts_to_other_formats(format):
    model = lm.onnx.load(layer())
    model = model.quantize(format) if isinstance(format, str) else model.to(format)
    assert 0 < abs(model(X)[0].astype(lm.float32).numpy() - EXPECTED).max() < 0.03


def test_shape_arithmetic_stays_on_the_host(vulkan):
    model = model_of(
        """(float[N, 64] x) => (float[M] y) {
            shape = Shape(x)  size = ReduceProd(shape)  flat = Reshape(x, size)  y = Neg(flat)
        }"""
    )
    before = lm.stats().kernels_run
    (y,) = lm.onnx.load(model)(X)
    assert lm.stats().kernels_run == before and y.tolist() == (-X).ravel().tolist()


def test_all_that_is_unsupported_is_listed_at_once():
    model = model_of(
        "(float[2, 2] x) => (float y) { a = other.Odd(x) b = ImageDecoder(a) y = other.Rare(b) }"
    )
    with pytest.raises(lm.onnx.UnsupportedError) as caught:
        lm.onnx.load(model)
    assert all(name in str(caught.value) for name in ("Odd", "ImageDecoder", "Rare"))


@pytest.mark.parametrize(
    ("inputs", "error"),
    [({"z": X}, TypeError), ({}, TypeError), ({"x": X[0]}, ValueError), ({"x": X > 0}, TypeError)],
)
def test_a_wrong_input_is_told_what_the_model_expects(inputs, error):
    with pytest.raises(error, match=r"expects x: float32\[N, 64\]"):
        lm.onnx.load(layer())(**inputs)


def test_a_file_that_is_cut_short_is_named(tmp_path):
    (tmp_path / "cut.onnx").write_bytes(layer().SerializeToString()[:-4000])
    with pytest.raises(ValueError, match=r"cut\.onnx.*cut short"):
        lm.onnx.load(tmp_path / "cut.onnx")


def test_external_data_is_read_only_from_the_models_folder(tmp_path):
    path = tmp_path / "folder" / "model.onnx"
    path.parent.mkdir()
    onnx.save(layer(), path, save_as_external_data=True, location="data")
    assert_allclose(lm.onnx.load(path)(X)[0].numpy(), EXPECTED, atol=1e-5)
    (path.parent / "data").rename(tmp_path / "data")
    with pytest.raises(ValueError, match="is missing"):
        lm.onnx.load(path)
    for location in ("../data", str(tmp_path / "data")):
        model = onnx.load(path, load_external_data=False)
        next(
            x for x in model.graph.initializer[0].external_data if x.key == "location"
        ).value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(ValueError, match="outside the model's folder"):
            lm.onnx.load(path)


def test_the_command_writes_times_and_compares(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(layer(), "model.onnx")
    np.savez("in.npz", x=X)
    np.save("short.npy", X[0])
    assert main("run model.onnx in.npz -o out.npy --time 2 --compare".split()) == 0
    assert_allclose(np.load("out.npy"), EXPECTED, atol=1e-5)
    assert "onnxruntime" in capsys.readouterr().out
    assert main("run model.onnx short.npy".split()) == 1
    assert "expects" in capsys.readouterr().err
