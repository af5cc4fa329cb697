"""What onnxruntime's own optimisers and quantisers make of a model, against onnxruntime."""

import logging

import huggingface_hub
import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

from tests.support.onnx_peer import assert_model_agrees, ours, session

IDS = np.int64(
    [[101, 1996, 10420, 3727, 2012, 2698, 1012, 102], [101, 4542, 1012, 102, 0, 0, 0, 0]]
)
SENTENCES = {"input_ids": IDS, "attention_mask": np.sign(IDS), "token_type_ids": IDS * 0}


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.ERROR)


def fused(model):
    return {node.op_type for node in model.graph.node if node.domain == "com.microsoft"}


def optimized(model, folder):
    session(model, "ORT_ENABLE_EXTENDED", folder / "optimized.onnx")
    return onnx.load(folder / "optimized.onnx")


@pytest.fixture
def network(floats):
    model = parser.parse_model("""<ir_version: 10, opset_import: ["" : 21]>
        g (float[N, 3, 8, 8] x, int64[N] label) => (float[N, 10] y) {
            a = Conv<pads = [1, 1, 1, 1]>(x, first)
            b = LeakyRelu(a)
            c = Conv(b, second)
            d = Sigmoid(c)
            e = Mul(c, d)
            f = Add(e, b)
            g = Concat<axis = 1>(f, d)
            h = AveragePool<kernel_shape = [2, 2]>(g)
            i = GlobalAveragePool(h)
            j = Flatten(i)
            k = Gemm(j, dense, bias)
            l = Tanh(k)
            m = Gather(table, label)
            n = Add(l, m)
            y = MatMul(n, last)
        }""")
    shapes = {"first": (16, 3, 3, 3), "second": (16, 16, 1, 1), "dense": (32, 64), "bias": (64,)}
    for name, shape in (shapes | {"table": (5, 64), "last": (64, 10)}).items():
        model.graph.initializer.append(numpy_helper.from_array(floats(*shape) / 4, name))
    return model, {"x": floats(4, 3, 8, 8), "label": np.int64([0, 4, 2, 2])}


def test_an_optimised_network(network, tmp_path):
    model = optimized(network[0], tmp_path)
    assert fused(model) >= {"FusedConv", "FusedGemm"}
    assert_model_agrees(model, network[1])


@pytest.mark.parametrize("form", ["QOperator", "QDQ"])
def test_a_network_with_weights_of_four_bits(network, form):
    options = {"quant_format": quantization.QuantFormat[form], "block_size": 32}
    kinds = ("MatMul",) if form == "QDQ" else ("MatMul", "Gather")
    quantizer = MatMulNBitsQuantizer(network[0], op_types_to_quantize=kinds, **options)
    quantizer.process()
    model = quantizer.model.model
    assert fused(model) == (set() if form == "QDQ" else {"MatMulNBits", "GatherBlockQuantized"})
    assert_model_agrees(model, network[1])


def test_a_calibrated_network(network, tmp_path):
    class Once(quantization.CalibrationDataReader):
        feeds = iter([network[1]])

        def get_next(self):
            return next(self.feeds, None)

    path, unsigned = tmp_path / "q.onnx", quantization.QuantType.QUInt8
    options = {"activation_type": unsigned, "weight_type": unsigned}
    quantization.quantize_static(
        network[0], path, Once(), quantization.QuantFormat.QOperator, **options
    )
    model = onnx.load(path)
    assert fused(model) >= {"QGemm", "QLinearAdd", "QLinearConcat", "QLinearGlobalAveragePool"}
    (result,), (expected,) = ours(model, network[1]), session(model).run(None, network[1])
    # Where a tie has rounded the other way, the result may be a step off.
    assert abs(result - expected).max() < 1.01 * np.ptp(expected) / 255


@pytest.mark.slow
def test_minilm_fused_and_then_quantised(tmp_path):
    from onnxruntime.transformers import optimizer

    path = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    bert = optimizer.optimize_model(path, "bert", num_heads=12, hidden_size=384, opt_level=0)
    bert.save_model_to_file(str(tmp_path / "bert.onnx"))
    model = bert.model
    assert fused(model) >= {"Attention", "EmbedLayerNormalization", "SkipLayerNormalization"}
    assert_model_agrees(model, SENTENCES, atol=1e-4)

    small, options = tmp_path / "small.onnx", {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(tmp_path / "bert.onnx", small, extra_options=options)
    small = optimized(small, tmp_path)
    assert fused(small) >= {"QAttention", "QEmbedLayerNormalization", "DynamicQuantizeMatMul"}
    # One activation that rounds the other way moves the rest, so this compares directions.
    (result,), (expected,) = ours(small, SENTENCES), session(small).run(None, SENTENCES)
    assert np.corrcoef(result.ravel(), expected.ravel())[0, 1] > 0.999
