"""Compares ONNX models, most of them of one node, with onnxruntime."""

import numpy as np
import onnx
import onnxruntime
from numpy.testing import assert_allclose
from onnx import helper, numpy_helper

import lazyml as lm


def session(model, level="ORT_DISABLE_ALL", saved_as=None):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    # Without this, x86 processors that lack VNNI saturate sums of 8-bit products.
    options.add_session_config_entry("session.x64quantprecision", "1")
    if saved_as:
        options.optimized_model_filepath = str(saved_as)
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options)


def one_node(op, inputs, outputs="y", *, constant=(), opset=21, **attributes):
    """A model and its feed. An input of None, and an output of "-", are left out."""
    names = ["" if x is None else f"x{at}" for at, x in enumerate(inputs)]
    given = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    weights = [
        numpy_helper.from_array(given.pop(names[at]), names[at]) for at in constant if names[at]
    ]
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in given.items()
    ]
    domain, _, op = op.rpartition(".")
    attributes = {name.rstrip("_"): value for name, value in attributes.items()}
    results = [name.strip("-") for name in outputs]
    node = helper.make_node(op, names, results, domain=domain, **attributes)
    ends = [helper.make_empty_tensor_value_info(name) for name in results if name]
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "g", ports, ends, weights)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), given


def ours(model, feed):
    with lm.no_grad():
        results = lm.onnx.load(model)(**feed)
    lm.realize(*results)
    return [result.numpy() for result in results]


def assert_close(results, expected, atol=1e-5):
    for result, wanted in zip(results, expected, strict=True):
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
        assert_allclose(result.astype(float), wanted.astype(float), rtol=1e-5, atol=atol)


def assert_model_agrees(model, feed, atol=1e-5):
    assert_close(ours(model, feed), session(model).run(None, feed), atol)


def assert_agrees(op, inputs, outputs="y", *, atol=1e-5, **attributes):
    assert_model_agrees(*one_node(op, inputs, outputs, **attributes), atol)
