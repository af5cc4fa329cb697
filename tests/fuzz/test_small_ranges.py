"""Integers that a driver can tell to be small. NVIDIA's driver 580 has faults in narrowing them."""

import numpy as np
import pytest

import lazyml as lm
from tests.support.fuzz.small_ranges import evaluate, generate

MISCOMPILED = [
    ("abs(xp.where(y > zero, zero, -one))", "int16", "int64"),
    (
        "abs(xp.where(abs(x) <= zero, xp.where(y > zero, zero, -one), "
        "xp.where(x <= zero, -one, zero)))",
        "int16",
        "int64",
    ),
    ("-(x > zero).astype(dtype)", "int8", "uint32"),
]
REFUSED = [
    ("xp.sign(x)", "int16", "int64"),
    ("xp.sign(xp.sign(x))", "int16", "int64"),
    ("xp.sign(x - one)", "int16", "int64"),
    ("xp.sign(three) >> one", "uint8", "int64"),
    ("xp.where(x < zero, -one, (x > zero).astype(dtype))", "int16", "int64"),
]


@pytest.mark.parametrize(("term", "stored", "dtype"), MISCOMPILED + REFUSED)
def test_a_small_number_is_right_beside_a_division(device, term, stored, dtype):
    case = f"xp.stack([{term}, x // three])", stored, dtype
    assert evaluate(lm, *case) == evaluate(np, *case)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize(
    "expression",
    [
        "xp.sign(xp.minimum(y, -(x < zero).astype(dtype)))",
        "xp.max(-abs(three), axis=0, keepdims=True)",
        "xp.minimum(xp.minimum(y, -x), three)",
        "xp.minimum(xp.minimum(y, zero - x), three)",
        "xp.sign(-(zero > zero).astype(dtype)).astype('float32')",
        "xp.maximum(xp.maximum(x, x - (x + y)), three)",
        "xp.max(-y, axis=0, keepdims=True)",
    ],
)
def test_a_negation_survives_a_chain_of_extremes(device, expression, dtype):
    assert evaluate(lm, expression, "int16", dtype) == evaluate(np, expression, "int16", dtype)


def test_random_expressions_of_small_numbers_are_those_of_numpy(device):
    for case in map(generate, range(30)):
        assert evaluate(lm, *case) == evaluate(np, *case), case
