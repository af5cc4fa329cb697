"""The index algebra against plain integers, at every point."""

import itertools
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lazyml.ir import index, views
from lazyml.ir.index import Quotient, Remainder

COUNTS = {"a": 7, "b": 4, "c": 6}
GRID = dict(zip(COUNTS, np.indices(tuple(COUNTS.values())), strict=True))
VARIABLES = {name: index.variable(name, count) for name, count in COUNTS.items()}

DIVISORS = st.sampled_from([1, 2, 3, 4, 6, 8, 12, 24])
EXPRESSIONS = st.recursive(
    st.sampled_from(list(COUNTS)),
    lambda inner: st.one_of(
        st.tuples(st.sampled_from([operator.add, operator.sub]), inner, inner),
        st.tuples(st.just(operator.add), inner, st.integers(-30, 30)),
        st.tuples(st.just(operator.mul), inner, DIVISORS | st.integers(-4, 4)),
        st.tuples(st.sampled_from([operator.floordiv, operator.mod]), inner, DIVISORS),
    ),
    max_leaves=8,
)


def build(expression, names):
    if isinstance(expression, tuple):
        function, left, right = expression
        return function(build(left, names), build(right, names))
    return names.get(expression, expression)


def evaluate(expression, names):
    """As a kernel would, where a division needs a numerator that is not negative."""
    total = expression.offset
    for atom, factor in expression.terms:
        if isinstance(atom, Quotient | Remainder):
            numerator = evaluate(atom.numerator, names)
            assert np.min(numerator) >= 0
            value = divmod(numerator, atom.divisor)[isinstance(atom, Remainder)]
        else:
            value = names[atom.text]
        total = total + value * factor
    return total


@settings(max_examples=400)
@given(EXPRESSIONS)
def test_the_normal_form_and_what_it_claims_hold_at_every_point(expression):
    found, expected = build(expression, VARIABLES), build(expression, GRID)
    np.testing.assert_array_equal(evaluate(found, GRID), expected)
    assert found.low <= expected.min() and expected.max() <= found.high
    for divisor in (2, 3, 4, 8):
        assert not found.divisible_by(divisor) or not (expected % divisor).any()
    for axis, name in enumerate(COUNTS):
        if (stride := found.stride(name)) is not None:
            assert (np.diff(expected, axis=axis) == stride).all()


@settings(max_examples=150)
@given(EXPRESSIONS, EXPRESSIONS)
def test_substitution_is_composition(outer, inner):
    found = build(outer, VARIABLES).substitute({"a": build(inner, VARIABLES) % 7})
    expected = build(outer, {**GRID, "a": build(inner, GRID) % 7})
    np.testing.assert_array_equal(evaluate(found, GRID), expected)


SHAPES = [(24,), (2, 12), (6, 4), (2, 3, 4), (4, 3, 2), (3, 1, 8), (2, 2, 2, 3)]


@pytest.mark.parametrize("source", SHAPES)
def test_reshapes_cancel_in_an_address(source):
    position = index.variable("position", 24)
    for middle, last in itertools.product(SHAPES, SHAPES):
        at, _ = views.reshape(middle, last).apply(index.unravel(position, last))
        at, _ = views.reshape(source, middle).apply(at)
        address = index.ravel(at, source)
        assert evaluate(address, {"position": np.arange(24)}).tolist() == list(range(24))
        assert address == position


def test_lanes_of_an_aligned_vector_stay_in_one_row():
    position = index.variable("vector", 30) * 4 + index.variable("lane", 4)
    row, column = index.unravel(position, (10, 12))
    assert "lane" not in row.names and column.stride("lane") == 1
