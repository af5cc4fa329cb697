import json
import os
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest

import lazyml as lm
import lazyml.nn.functional as F
from lazyml import nn
from lazyml.cli import main

needs_dot = pytest.mark.skipif(
    not (shutil.which("dot") or os.environ.get("CI")), reason="needs Graphviz"
)


@pytest.fixture
def y():
    x, w = lm.asarray(np.ones((32, 16)), lm.float32), lm.asarray(np.ones((16, 24)), lm.float32)
    return F.softmax(F.relu(x @ w), -1)


def test_a_schedule_runs_nothing_and_describes_each_kernel(vulkan, y):
    before = lm.stats()
    plan = lm.schedule(y)
    assert lm.stats() == before
    records = json.loads(plan.to_json())["kernels"]
    assert [record["name"] for record in records] == [kernel.name for kernel in plan.kernels]
    assert plan.to_dot().count("subgraph cluster") == len(plan.kernels) == 2


@needs_dot
def test_drawings_keep_odd_names_as_text(y, tmp_path):
    model = nn.ModuleDict({'<b>"\\N&': nn.ReLU()})
    model.forward = lambda x: next(model.children())(x)
    lm.visualize(model(y), path=tmp_path / "y.svg")
    assert "matmul" in "".join(ElementTree.parse(tmp_path / "y.svg").getroot().itertext())
    lm.visualize(y, path=tmp_path / "y.png")
    assert (tmp_path / "y.png").read_bytes().startswith(b"\x89PNG")


def test_without_graphviz_dot_works_and_the_error_says_what_to_install(y, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    lm.visualize(y, path=tmp_path / "y.dot")
    assert (tmp_path / "y.dot").read_text().startswith("digraph")
    with pytest.raises(RuntimeError, match="apt install graphviz"):
        lm.visualize(y, path=tmp_path / "y.svg")


def test_a_profile_has_a_table_and_a_trace(device, y, tmp_path):
    with lm.profile() as profile:
        y.realize()
    names = {kernel.name for kernel in profile.kernels}
    assert len(names) == 2 and profile.seconds > 0 and all(n in str(profile) for n in names)
    profile.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert names <= {event["name"] for event in events if event["ph"] == "X" and "dur" in event}


def test_the_view_command_names_a_damaged_plan(tmp_path, capsys):
    (tmp_path / "plan-1-0000.json").write_text('{"kernels": [')
    assert main(["view", str(tmp_path), "--no-open"]) == 1
    assert "plan-1-0000.json" in capsys.readouterr().err
