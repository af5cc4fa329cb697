"""onnxruntime's fused and 8-bit operators, each against its own kernel."""

import numpy as np
import pytest

import lazyml as lm
from tests.support.onnx_peer import assert_agrees, assert_close, one_node, ours, session

MS = "com.microsoft."
f32 = np.float32
each_sign = pytest.mark.parametrize("dtype", [np.uint8, np.int8])


def theirs(op, inputs, **attributes):
    model, feed = one_node(op, inputs, **attributes)
    return session(model).run(None, feed)[0]


def test_the_gelus(floats):
    x, bias = floats(2, 3, 8) * 3, floats(8)
    for op, inputs in [("Gelu", [x]), ("BiasGelu", [x, bias]), ("FastGelu", [x, bias])]:
        assert_agrees(MS + op, inputs)
    assert_agrees(MS + "FastGelu", [x])
    assert_agrees(MS + "QuickGelu", [x])
    assert_agrees(MS + "QuickGelu", [x], alpha=1.0)


def test_fused_matmuls(floats):
    op = MS + "FusedMatMul"
    assert_agrees(op, [floats(2, 4, 3), floats(5, 4)], transA=1, transB=1, alpha=0.3)
    assert_agrees(op, [floats(4), floats(2, 5, 4)], transA=1, transB=1)
    assert_agrees(op, [floats(3, 2, 6, 4), floats(2, 6, 4, 5)], transBatchA=1)
    assert_agrees(op, [floats(2, 6, 3, 4), floats(5, 2, 6, 4)], transBatchB=1, transB=1)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("Relu", []),
        ("Tanh", []),
        ("Sigmoid", []),
        ("LeakyRelu", [0.3]),
        ("HardSigmoid", [0.3, 0.4]),
        ("Clip", [-0.5, 1.0]),
        ("Elu", [0.7]),
        ("Softplus", []),
        ("Softsign", []),
        ("ThresholdedRelu", [0.4]),
    ],
)
def test_fused_activations(floats, name, parameters):
    if name != "Clip":
        given = dict(zip(("activation_alpha", "activation_beta"), parameters, strict=False))
        inputs = [floats(3, 4), floats(5, 4), floats(5)]
        assert_agrees(MS + "FusedGemm", inputs, transB=1, beta=0.5, activation=name, **given)
    if name in ("Relu", "Tanh", "Sigmoid", "LeakyRelu", "HardSigmoid", "Clip"):
        inputs = [floats(1, 2, 5, 5), floats(3, 2, 3, 3), floats(3), floats(1, 3, 5, 5)]
        options = {"activation": name, "activation_params": parameters or None, "pads": [1] * 4}
        assert_agrees(MS + "FusedConv", inputs, **options)


def test_norms_with_a_skip(device, floats):
    x, skip, (scale, shift, bias) = floats(2, 3, 8), floats(1, 3, 8), floats(3, 8)
    assert_agrees(MS + "SkipLayerNormalization", [x, skip, scale, shift, bias], "y--s")
    assert_agrees(MS + "SkipSimplifiedLayerNormalization", [x, skip, scale], "y--s", epsilon=0.1)


def test_norms_that_onnxruntime_puts_in_the_standards_domain(floats):
    x, (scale, shift) = floats(2, 3, 8), floats(2, 8)
    assert_agrees("SimplifiedLayerNormalization", [x, scale], opset=14, epsilon=0.1)
    assert_agrees("LayerNormalization", [x, scale, shift], opset=11)


def test_embedding(floats, rng, codes):
    ids, segments, places = (rng.integers(0, n, (2, 5), np.int32) for n in (9, 2, 7))
    mask = np.int32([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]])
    tables, norm = [floats(n, 8) for n in (9, 7, 2)], floats(2, 8)
    op = MS + "EmbedLayerNormalization"
    assert_agrees(op, [ids, segments, *tables, *norm, mask, places[:1]], "yms")
    assert_agrees(op, [ids, None, *tables[:2], None, *norm], "ym")
    weights = [*(codes(n, 8) for n in (9, 7, 2)), *codes(2, 8)]
    steps = [*f32([0.01, 0.02, 0.03, 0.01, 0.02]), *codes(5)]
    assert_agrees(MS + "QEmbedLayerNormalization", [ids, segments, *weights, mask, *steps], "ym")


def test_the_operators_of_diffusion_models(floats):
    """onnxruntime has these only for GPUs, so they are compared with what they replace."""
    x, skip, (scale, shift, bias) = floats(2, 4, 5, 6), floats(2, 6), floats(3, 6)
    first, last = (0, 3, 1, 2), (0, 2, 3, 1)
    total = x + skip[:, None, None] + bias
    normed = theirs("GroupNormalization", [total.transpose(first), scale, shift], num_groups=3)
    silu = (normed / (1 + np.exp(-normed))).transpose(last)
    inputs = [x, scale, shift, skip, bias]
    model = one_node(MS + "SkipGroupNorm", inputs, "ys", groups=3, activation=1)
    assert_close(ours(*model), [silu, total])
    inputs = [total.transpose(first), scale, shift]
    model = one_node(MS + "GroupNorm", inputs, groups=3, activation=0, channels_last=0)
    assert_close(ours(*model), [normed])
    weight = floats(6, 3, 2, 6)
    image = theirs("Conv", [x.transpose(first), weight.transpose(first), bias])
    assert_close(ours(*one_node(MS + "NhwcConv", [x, weight, bias])), [image.transpose(last)])
    gated = (x[0] + bias)[..., :3] * theirs("Gelu", [(x[0] + bias)[..., 3:]])
    assert_close(ours(*one_node(MS + "BiasSplitGelu", [x[0], bias])), [gated])
    assert_close(ours(*one_node(MS + "BiasAdd", [x[0], bias, x[1]])), [x[0] + bias + x[1]])


def _unsaturated(weights):
    """On x86 without VNNI, onnxruntime's sums overflow for signed weights of more than 7 bits."""
    return weights // 2 if weights.dtype == np.int8 else weights


@each_sign
@pytest.mark.parametrize("columns", [(), (5,)])
def test_integer_products(floats, codes, dtype, columns):
    a, b, bias = codes(2, 3, 16), _unsaturated(codes(16, 5, dtype=dtype)), floats(5)
    scale, zero = abs(floats(*columns)) / 100, codes(*columns, dtype=dtype)
    inputs = [a, b, f32(0.01), scale, np.uint8(99), zero, bias]
    assert_agrees(MS + "MatMulIntegerToFloat", inputs, constant=[1])
    for x in (floats(2, 3, 16), abs(floats(3, 16)), np.zeros((3, 16), f32)):
        assert_agrees(MS + "DynamicQuantizeMatMul", [x, b, scale, zero, bias], constant=[1])
    inputs = [a[0], f32(0.01), np.uint8(99), b.T, scale, zero, np.int32(bias * 999)]
    assert_agrees(MS + "QGemm", inputs, transB=1, alpha=0.5, constant=[3])
    assert_agrees(MS + "QGemm", [*inputs, f32(0.05), np.uint8(120)], transB=1, constant=[3])


@pytest.mark.parametrize("columns", [(), (16,)])
def test_an_lstm_with_integer_weights(floats, codes, columns):
    weights = [_unsaturated(codes(2, n, 16, dtype=np.int8)) for n in (6, 4)]
    steps = [abs(floats(2, *columns)) / 100, np.zeros((2, *columns), np.int8)] * 2
    inputs = [floats(5, 1, 6), *weights, floats(2, 32), None, floats(2, 1, 4), None, None, *steps]
    options = {"direction": "bidirectional", "hidden_size": 4, "constant": [1, 2]}
    assert_agrees(MS + "DynamicQuantizeLSTM", inputs, "yhc", **options)


def assert_within_a_step(op, inputs, **attributes):
    """A result that is nearly a tie may round either way."""
    (result,), expected = (
        ours(*one_node(op, inputs, **attributes)),
        theirs(op, inputs, **attributes),
    )
    assert_close([result], [expected], atol=1)
    assert (result != expected).mean() < 0.02
    assert len(np.unique(expected)) > 5


@each_sign
def test_operators_on_scaled_integers(codes, dtype):
    middle = np.iinfo(dtype).min + 128
    a = [codes(2, 6, 7, 8, dtype=dtype), f32(0.0213), dtype(middle - 9)]
    b = [codes(2, 6, 7, 8, dtype=dtype), f32(0.0371), dtype(middle + 20)]
    result, unit = [f32(0.0317), dtype(middle + 3)], [f32(1 / 256), dtype(middle - 128)]
    window = {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 0, 1, 1]}
    assert_within_a_step(MS + "QLinearAdd", [*a, b[0][0, 0], *b[1:], *result])
    assert_within_a_step(MS + "QLinearMul", [*a, *b, *result])
    assert_within_a_step(MS + "QLinearConcat", [*result, *a, *b], axis=1)
    assert_within_a_step(MS + "QLinearWhere", [a[0] > b[0], *a, *b, *result])
    assert_within_a_step(MS + "QLinearLeakyRelu", [*a, *result], alpha=0.2)
    assert_within_a_step(MS + "QLinearSigmoid", [*a, *unit])
    for opset in (11, 13):
        assert_within_a_step(MS + "QLinearSoftmax", [*a, *unit], axis=2, opset_=opset)
    for last in (0, 1):
        assert_within_a_step(MS + "QLinearAveragePool", [*a, *result], channels_last=last, **window)
        fine = [f32(0.00317), result[1]]
        assert_within_a_step(MS + "QLinearGlobalAveragePool", [*a, *fine], channels_last=last)
    assert_agrees(MS + "NhwcMaxPool", a[:1], **window)
    weight = [codes(4, 8, 3, 2, dtype=dtype), f32(0.001), dtype(middle)]
    assert_within_a_step(MS + "QLinearConv", [*a, *weight, *result], channels_last=1, **window)


def test_quantizing_to_16_bits(floats, codes):
    assert_agrees(MS + "QuantizeLinear", [floats(3, 4), f32(1e-4), np.int16(7)])
    assert_agrees(MS + "DequantizeLinear", [codes(3, 4, dtype=np.uint16), f32(1e-4), np.uint16(7)])


def test_what_is_lacking_is_refused_at_load(floats):
    x, weight = floats(1, 2, 8), floats(8)
    for model, reason in [
        (one_node(MS + "SkipLayerNormalization", [x, x, weight], "ym"), "the output 'm'"),
        (one_node(MS + "FusedGemm", [x, x], activation="Odd"), "the activation Odd"),
        (one_node(MS + "Attention", [x, x], num_heads=1, do_rotary=1), "do_rotary=1"),
        (one_node(MS + "MultiHeadAttention", [x] * 9, num_heads=1), "the input 'x8'"),
        (one_node(MS + "nchwc.Conv", [x, x]), "ORT_ENABLE_EXTENDED"),
    ]:
        with pytest.raises(lm.onnx.UnsupportedError, match=reason):
            lm.onnx.load(model[0])
