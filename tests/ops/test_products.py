import numpy as np
import pytest

import lazyml as lm
from tests.support.comparing import assert_all_same, each_dtype, needs, tensor, whole_numbers


def _product(name, rng, first, second, dtype=np.float32):
    a, b = (np.asarray(whole_numbers(rng, shape, dtype)) for shape in (first, second))
    return getattr(lm, name)(tensor(a), tensor(b)), getattr(np, name)(a, b).astype(dtype)


def test_matmul_takes_numpys_shapes(device, rng):
    shapes = [
        ((7,), (7,)),
        ((3, 7), (7,)),
        ((7,), (2, 7, 5)),
        ((2, 3, 7), (7, 5)),
        ((2, 1, 3, 7), (3, 7, 5)),
        ((13, 1), (1, 11)),
        ((0, 3), (3, 2)),
    ]
    assert_all_same({pair: _product("matmul", rng, *pair) for pair in shapes})


def test_dot_takes_numpys_shapes(device, rng):
    shapes = [((), (3,)), ((7,), (7,)), ((2, 3, 7), (7, 5)), ((2, 3), (4, 3, 5))]
    assert_all_same({pair: _product("dot", rng, *pair) for pair in shapes})


@each_dtype([lm.bool, lm.int8, lm.uint32, lm.int64, lm.float16, lm.bfloat16, lm.float64])
def test_matmul_keeps_the_dtype(device, rng, dtype):
    needs(device, dtype)
    assert_all_same({"": _product("matmul", rng, (9, 13), (13, 11), dtype)})


def test_float32_products_keep_all_24_bits(device):
    a = np.full((16, 16), 1 + 2**-20, np.float32)
    assert_all_same({"": (tensor(a) @ lm.eye(16), a)})


def test_half_precision_products_accumulate_in_float32(device):
    ones = lm.asarray(np.ones((2, 3000), np.float16))
    assert (ones @ ones.T).tolist() == [[3000] * 2] * 2


@pytest.mark.parametrize("shapes", [((2, 3), (4, 2)), ((), (3,)), ((2, 1, 3), (3, 3, 1))], ids=str)
def test_shapes_that_do_not_multiply_are_both_named(shapes):
    with pytest.raises(ValueError) as error:
        lm.ones(shapes[0]) @ lm.ones(shapes[1])
    assert f"{shapes[0]} and {shapes[1]}" in str(error.value)
