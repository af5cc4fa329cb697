"""Weights of a few bits: their values, and that they stay packed."""

import copy

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from onnx import helper

import lazyml as lm
from tests.support.onnx_peer import (
    assert_agrees,
    assert_close,
    assert_model_agrees,
    one_node,
    ours,
    session,
)

MS = "com.microsoft."


def scales_of(floats, *shape, exact):
    scales = floats(*shape) / 50
    return scales.astype(np.float16).astype(np.float32) if exact else scales


def product(floats, codes, bits=4, size=32, k=128, zeros=None, exact=True, **attributes):
    n, blocks = 6, -(-k // size)
    points = {"packed": codes(n, -(-blocks * bits // 8)), "real": floats(n, blocks) + 8, None: None}
    weight = [codes(n, blocks, size * bits // 8), scales_of(floats, n, blocks, exact=exact)]
    inputs = [floats(2, 3, k), *weight, points[zeros], attributes.pop("groups", None), floats(n)]
    attributes |= {"K": k, "N": n, "bits": bits, "block_size": size}
    return one_node(MS + "MatMulNBits", inputs, constant=range(1, 6), **attributes)


def formats(model):
    return {x.quantization for x in lm.onnx.load(model).state_dict().values()} - {None}


@pytest.mark.parametrize(
    ("options", "format"),
    [
        ({}, "Q4_0"),
        ({"size": 128, "k": 160}, "Q4_0"),
        ({"bits": 2, "zeros": "packed"}, "Q4_0"),
        ({"zeros": "packed", "k": 96}, "Q5_0"),
        ({"bits": 8}, "Q8_0"),
        ({"bits": 8, "zeros": "packed"}, None),
        ({"exact": False}, "Q4_F"),
        ({"exact": False, "zeros": "packed", "k": 96}, "Q5_F"),
        ({"exact": False, "bits": 8}, "Q8_F"),
        ({"size": 16}, None),
        ({"k": 70}, None),
        ({"zeros": "real"}, None),
        ({"groups": np.int32(np.arange(128) % 4)}, None),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else value,
)
def test_a_weight_takes_the_format_that_holds_it_exactly(floats, codes, options, format):
    model, feed = product(floats, codes, **options)
    assert formats(model) == {format} - {None}
    assert_model_agrees(model, feed, atol=1e-5 * (8 if options.get("bits") == 8 else 1))


def test_a_column_takes_the_zero_point_of_the_block_that_it_names(floats, codes):
    """onnxruntime ignores the zero points here, so it is given the columns in order."""
    model, feed = product(floats, codes, zeros="packed", groups=np.int32(np.arange(128) // 32))
    results = ours(model, feed)
    model.graph.node[0].input[4] = ""
    assert_close(results, session(model).run(None, feed))


def test_both_branches_of_a_merged_model_share_one_packed_weight(floats, codes):
    model, feed = product(floats, codes)
    (node,) = model.graph.node
    node.output[0], result = "inner", helper.make_empty_tensor_value_info("inner")
    branch = helper.make_graph([node], "branch", [], [result])
    node.CopyFrom(helper.make_node("If", ["first"], ["y"], then_branch=branch, else_branch=branch))
    model.graph.input.append(helper.make_tensor_value_info("first", helper.TensorProto.BOOL, []))
    assert list(lm.onnx.load(model).state_dict()) == ["x1.Q4_0", "x5"]
    assert_model_agrees(model, feed | {"first": np.array(False)})


def test_a_weight_of_the_wrong_size_is_named(floats, codes):
    inputs, sizes = [floats(1, 64), codes(2, 1, 16), floats(2, 2)], {"K": 64, "N": 2}
    model, _ = one_node(MS + "MatMulNBits", inputs, constant=[1, 2], block_size=32, **sizes)
    with pytest.raises(ValueError, match=r"cannot load.*MatMulNBits.*2 rows of 2 blocks"):
        lm.onnx.load(model)


@pytest.mark.parametrize("size", [16, 32])
def test_the_product_runs_on_devices_again_and_again(device, floats, codes, size):
    model, feed = product(floats, codes, size=size, zeros="packed", exact=False)
    assert_model_agrees(model, feed)
    module = copy.deepcopy(lm.onnx.load(model))
    assert [name for name, _ in module.named_parameters()] == []
    for _ in range(3):
        assert_close([module(**feed)[0].numpy()], ours(model, feed))


@pytest.mark.parametrize("size", [16, 32])
@pytest.mark.parametrize("dtype", [np.uint8, ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_rows_are_gathered_from_a_packed_table(floats, codes, size, dtype, has_zeros):
    per_byte = 2 if dtype is np.uint8 else 1
    table, zeros = (codes(5, n // per_byte).astype(dtype) for n in (2 * size, 2))
    refuses_bad_rows = np.lib.NumpyVersion(onnxruntime.__version__) < "1.32.0"
    rows = [[4, -1, 3], [0, -5, 2]] if refuses_bad_rows else [[4, -1, 5], [0, -6, 2]]
    inputs = [table, rows, floats(5, 2)]
    inputs += [zeros] * has_zeros
    options = {"block_size": size, "constant": [0, 2, 3][: 2 + has_zeros]}
    model, feed = one_node(MS + "GatherBlockQuantized", inputs, **options)
    assert bool(formats(model)) == (size == 32)
    assert_model_agrees(model, feed)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("size", [24, 32])
def test_the_standards_four_bit_weights_are_decoded(floats, codes, axis, size):
    shape = (-(-64 // size), 64)[:: -1 if axis else 1]
    weight, zeros = (codes(*extents).astype(ml_dtypes.uint4) for extents in ((64, 64), shape))
    inputs = [weight, floats(*shape), zeros]
    options = {"axis": axis, "block_size": size, "constant": range(3)}
    assert bool(formats(one_node("DequantizeLinear", inputs, **options)[0])) == (size == 32)
    assert_agrees("DequantizeLinear", inputs, **options)


def test_four_bit_results_are_still_refused(floats):
    inputs = [floats(4), np.float32(0.1), np.zeros((), ml_dtypes.int4)]
    with pytest.raises(lm.onnx.UnsupportedError, match="INT4"):
        lm.onnx.load(one_node("QuantizeLinear", inputs, constant=[1, 2])[0])
