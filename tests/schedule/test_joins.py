"""Long concatenations whose pieces are computed into their places."""

import numpy as np
import pytest

import lazyml as lm
from lazyml.ir.capabilities import Capabilities
from tests.support.comparing import assert_all_same, whole_numbers

GPU = Capabilities(compute_units=64, subgroup_size=32)


def products(x, count=10):
    found = [x @ x]
    while len(found) < count:
        found.append(found[-1] @ x)
    return found


def piece_is_a_result(m, x):
    pieces = products(x)
    return m.stack(pieces), pieces[3]


def piece_is_written(m, x):
    pieces = products(x)
    whole, changed = m.stack(pieces), pieces[-1].copy()
    changed[2] = 7
    return whole + 1, changed


def whole_is_written(m, x):
    pieces = products(x)
    whole = m.stack(pieces)
    whole[3] = 7
    return whole, pieces[3] + whole.sum(axis=0)


def pieces_of_other_kinds(m, x):
    pieces, changed = products(x), x + 1
    changed[2] = 7
    return (m.stack([*pieces, x, changed, m.zeros_like(x), pieces[0], pieces[1].T]),)


def shared_and_nested(m, x):
    pieces = products(x)
    inner = m.concatenate(pieces)
    return m.stack(pieces[::-1]) * 2, m.concatenate([inner, *pieces[1:]])


@pytest.mark.parametrize(
    "function",
    [
        piece_is_a_result,
        piece_is_written,
        whole_is_written,
        pieces_of_other_kinds,
        shared_and_nested,
    ],
)
def test_joined_pieces_keep_their_values(device, rng, function):
    x = np.eye(16, dtype=np.float32)[rng.permutation(16)]
    x[0] += whole_numbers(rng, 16) % 2
    found, expected = function(lm, lm.asarray(x)), function(np, x)
    assert_all_same(dict(enumerate(zip(found, expected, strict=True))))


def test_stacking_the_steps_of_a_loop_takes_no_kernel_and_no_memory():
    x = lm.ones((16, 16)).realize()
    schedule = lm.schedule(lm.stack(products(x, 40)), capabilities=GPU)
    assert [kernel.name for kernel in schedule.kernels] == ["matmul"] * 40
    assert sum(schedule.plan.allocations) == 40 * x.nbytes


def test_a_join_is_drawn_as_computed():
    x = lm.ones((16, 16)).realize()
    drawing = lm.schedule(lm.stack(products(x)).sum(axis=0), capabilities=GPU).to_dot()
    assert drawing.count("cylinder") == 1
