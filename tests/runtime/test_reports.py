"""LAZYML_DEBUG, LAZYML_DUMP and the progress line."""

import json
import sys

import pytest

import lazyml as lm
from lazyml.runtime import progress


@pytest.mark.parametrize("level", [0, 1, 2, 3])
def test_each_debug_level_adds_to_the_one_below(own_vulkan, monkeypatch, capsys, level):
    monkeypatch.setenv("LAZYML_DEBUG", str(level))
    assert (lm.asarray([1.0, 2.0]) * 3).tolist() == [3, 6]
    output, errors = capsys.readouterr()
    shown = [mark in errors for mark in ("compiled multiply", "GB/s", "void main")]
    assert not output and shown == [level >= 1, level >= 2, level >= 3]


def test_a_debug_level_that_is_no_number_is_refused(monkeypatch):
    monkeypatch.setenv("LAZYML_DEBUG", "loud")
    with pytest.raises(ValueError, match="LAZYML_DEBUG is 'loud'"):
        (lm.asarray([1.0]) * 3).realize()


def test_each_new_plan_is_dumped_once_with_its_sources(own_vulkan, monkeypatch, tmp_path):
    folder = tmp_path / "not yet" / "made"
    monkeypatch.setenv("LAZYML_DUMP", str(folder))
    for _ in range(2):
        (lm.asarray([1.0, 2.0]) * 3).realize()
    files = {path.suffix: path.read_text() for path in folder.iterdir()}
    assert len(list(folder.iterdir())) == 3 and files[".dot"].startswith("digraph")
    assert json.loads(files[".json"])["kernels"][0]["source"] == files[".comp"]


@pytest.mark.parametrize("terminal", [False, True])
def test_slow_compiles_are_counted_only_on_a_terminal(own_vulkan, monkeypatch, capsys, terminal):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    x = lm.asarray([[1.0, 2.0], [3.0, 4.0]])
    assert (x @ x).sum().item() == 54
    errors = capsys.readouterr().err
    assert (
        ("compiling kernels 2/2" in errors and errors.endswith(" \r")) if terminal else not errors
    )
