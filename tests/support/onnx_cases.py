"""Runs ONNX's own node cases."""

import functools
import warnings

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

import lazyml as lm


@functools.cache
def load_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return load_model_tests(kind="node")


def _plain(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def _draws(case):
    """Whether it expects NumPy's random numbers, which the standard asks of nobody."""
    (inputs, _), *_ = case.data_sets
    return any(
        node.op_type.startswith(("Bernoulli", "Random"))
        or (node.op_type == "Dropout" and len(inputs) == 3 and all(inputs[1:]))
        for node in case.model.graph.node
    )


def _compare(result, expected, case):
    if isinstance(expected, list):
        for pair in zip(result, expected, strict=True):
            _compare(*pair, case)
    elif expected is None:
        assert result is None
    else:
        expected = np.asarray(_plain(expected))
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        if _draws(case):
            return
        if expected.dtype.kind in "biu":
            np.testing.assert_array_equal(result, expected)
            return
        # The tolerances of ONNX's runner, which allows bfloat16 two ulp.
        rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
        np.testing.assert_allclose(result.astype(float), expected.astype(float), rtol, case.atol)


def outcome(case, calls=1):
    """Either "passed", "unsupported", "random" (shapes and dtypes agree), or what went wrong."""
    try:
        prepared = lm.onnx.backend.prepare(case.model)
        for inputs, expected in list(case.data_sets) * calls:
            _compare(list(prepared.run(list(map(_plain, inputs)))), list(expected), case)
    except lm.onnx.UnsupportedError:
        return "unsupported"
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())}"
    return "random" if _draws(case) else "passed"
