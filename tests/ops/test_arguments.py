"""Arguments that can only be mistakes are refused, with what to write."""

import re

import numpy as np
import pytest

import lazyml as lm
import lazyml.nn.functional as F

_REDUCING = "sum prod mean var std max min argmax any logsumexp cumsum median count_nonzero"
_MOVING = "sort argsort flip squeeze expand_dims unstack size diff unique"
TAKING_AN_AXIS = {
    **{
        name: lambda x, axis, name=name: getattr(lm, name)(x, axis=axis)
        for name in f"{_REDUCING} {_MOVING}".split()
    },
    "method": lambda x, axis: x.max(axis),
    "tuple": lambda x, axis: x.sum((axis,)),
    "concat": lambda x, axis: lm.concat([x, x], axis),
    "stack": lambda x, axis: lm.stack([x, x], axis),
    "split": lambda x, axis: lm.split(x, 1, axis),
    "roll": lambda x, axis: lm.roll(x, 1, axis),
    "repeat": lambda x, axis: lm.repeat(x, 2, axis),
    "take": lambda x, axis: lm.take(x, [0], axis),
    "moveaxis": lambda x, axis: lm.moveaxis(x, axis, 0),
    "swapaxes": lambda x, axis: x.swapaxes(axis, 0),
    "permute": lambda x, axis: lm.permute_dims(x, (1, axis)),
    "flatten": lambda x, axis: x.flatten(axis),
    "tensordot": lambda x, axis: lm.tensordot(x, x, axis),
    "norm": lambda x, axis: lm.linalg.norm(x, axis=axis),
    "softmax": lambda x, axis: F.softmax(x, axis),
    "normalize": lambda x, axis: F.normalize(x, dim=axis),
}


@pytest.mark.parametrize("name", TAKING_AN_AXIS)
def test_a_bool_or_a_tensor_is_no_axis(name):
    x, call = lm.ones((1, 1)), TAKING_AN_AXIS[name]
    call(x, np.int64(0))
    for axis in (True, False, np.False_, lm.asarray(0), lm.asarray([0]), x):
        with pytest.raises(TypeError, match=r"an axis is an integer, not (the bool|a tensor)"):
            call(x, axis)


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda: lm.zeros(2, 3), "zeros((2, 3))"),
        (lambda: lm.ones(2, 3, 4, dtype=lm.int8), "ones((2, 3, 4))"),
        (lambda: lm.empty(2, np.int64(3)), "empty((2, 3))"),
        (lambda: lm.full(2, 3, 0.5), "full((2, 3), 0.5)"),
        (lambda: lm.random.random(2, 3), "random((2, 3))"),
    ],
)
def test_a_shape_in_separate_numbers_is_told_what_to_write(call, advice):
    with pytest.raises(TypeError, match=re.escape(f"write {advice}")):
        call()
