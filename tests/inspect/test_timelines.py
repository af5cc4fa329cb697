"""`lm.timeline`."""

import json
import time

import numpy as np

import lazyml as lm


def test_spans_lie_in_order_on_the_hosts_clock(device, tmp_path):
    layer, x = lm.nn.Linear(4, 4), lm.ones((4, 4)).realize()
    lm.realize(*layer.parameters())
    before = time.perf_counter()
    with lm.timeline() as timeline:
        layer(x).square().sum().backward()
        layer.weight.grad.realize()
        doubled = (x * 2).realize()
    after = time.perf_counter()
    (x * 3).realize()

    first, second = timeline.spans
    assert (first.name, second.name) == ("forward and backward", "kernels")
    assert first.where == str(device) and "Linear" in first.modules[0]
    assert before < first.start <= first.stop <= second.start <= second.stop <= after
    assert np.array_equal(doubled.numpy(), np.full((4, 4), 2))

    timeline.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [x["name"] for x in events if x["ph"] == "X"] == [first.name, second.name]
