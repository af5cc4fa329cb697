"""Graphs and plans as plain data. Every test's plans also take a round trip: see `audited`."""

import dataclasses
import json
from fractions import Fraction

import numpy as np
import pytest

from lazyml.ir import blocks, dtypes, views
from lazyml.ir.capabilities import Capabilities, MatrixUnit
from lazyml.ir.index import variable
from lazyml.ir.node import Addressing, HostWork, Node, Op, Reduction
from lazyml.schedule.encoding import EncodingError, Table

VALUES = [
    *(None, False, True, 0, 1, 1 << 70, 0.0, -0.0, 1.0, float("inf"), "", "0", "1", "\ud800", b"1"),
    *((), [], {}, frozenset(), (0,), (False,), ("0",), ((0,),), [0], {0: "a"}, frozenset("ab")),
    *(Op.VIEW, Op.SCAN, dtypes.bfloat16, dtypes.posit(8, 1), dtypes.posit(8, 2)),
    *(("add", (0,)), Reduction("add", (0,)), Reduction("add", (1,)), Addressing((0, None))),
    *(views.reshape((2, 3), (6,)), views.broadcast((6,), (6,)), views.permute((6,), (0,))),
    *(variable("i", 9) // 2, variable("i", 9) % 2, variable("i", 11) // 2),
    *(Capabilities(), Capabilities(matrix_units=(MatrixUnit(dtypes.float16, 16, 16, 16),))),
]


def through_json(value, subject=None, other=None):
    rows = json.loads(json.dumps(Table(subject).encode(value)))
    return Table(subject if other is None else other).decode(rows)


def test_each_value_comes_back_and_has_a_key_of_its_own():
    for value in VALUES:
        again = through_json(value)
        assert again == value and type(again) is type(value)
        assert Table(again).rows == Table(value).rows
    assert len({json.dumps(Table(value).rows) for value in VALUES}) == len(VALUES)


def test_a_key_does_not_depend_on_what_is_shared():
    shape = (300, 400)
    assert Table((shape, shape)).rows == Table((shape, (np.int64(300), 400))).rows


def test_twin_nodes_stay_two_and_shared_nodes_one():
    a, b = (Node(Op.IOTA, (), (3,), dtypes.int32) for _ in range(2))
    first, second, third = through_json((a, b, a))
    assert first is third is not second


def test_every_attribute_of_a_node_is_encoded_or_known_not_to_matter():
    encoded = {"op", "inputs", "shape", "dtype", "arg"}
    # A graph's key has the first two. Planning reads none of the others.
    assert set(Node.__slots__) == encoded | {"recomputed", "origin", "born", "value", "__weakref__"}


def test_functions_come_from_the_subject_at_hand():
    first, second = (HostWork("step", function, (function,)) for function in (abs, round))
    assert Table(first).rows == Table(second).rows
    assert Table((first, first)).rows != Table((first, second)).rows
    assert through_json(first._replace(name="other"), first, second) == ("other", *second[1:])
    with pytest.raises(EncodingError):
        through_json(first)


def test_what_compares_by_identity_is_never_copied():
    format = next(iter(blocks.FORMATS.values()))
    assert through_json(format, subject=format) is format
    with pytest.raises(EncodingError, match="would not equal"):
        through_json(format)


@dataclasses.dataclass
class Stranger:
    size: int = 1


HAND_MADE = dataclasses.replace(views.reshape((2, 3), (6,)), shape=(7,))


@pytest.mark.parametrize(
    "value",
    [abs, object(), np.float32(1), np.zeros(1), Fraction(1), Stranger(), {1}, HAND_MADE],
)
def test_other_types_are_refused(value):
    with pytest.raises(EncodingError, match="has no encoding"):
        Table((1, value))


@pytest.mark.parametrize(
    "tag",
    [
        "os:mkdir",
        "builtins:open",
        "pathlib:Path",
        "lazyml.ir.dtypes:importlib",
        "lazyml.ir.dtypes:as_dtype",
        "lazyml.ir.node:Node",
        "lazyml.runtime.counters:Stats",
        "lazyml.ir.missing:Thing",
        "view",
        "opaque",
    ],
)
def test_rows_can_name_nothing_but_the_types_of_graphs_and_plans(tag, tmp_path):
    rows = Table(None).encode((str(tmp_path / "made"),))
    assert Table(None).decode(rows) == (str(tmp_path / "made"),)
    rows[1] = (tag, *rows[1][1:])
    with pytest.raises(EncodingError):
        Table(None).decode(rows)
    assert not list(tmp_path.iterdir())
