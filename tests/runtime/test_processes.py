"""Threads, fork and exit."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lazyml as lm
from tests.support.processes import run_script


def test_work_from_a_thread_pool_is_right(device):
    shared = lm.asarray(np.arange(64, dtype=np.float32)) * 2  # pending, and read by all

    def work(number):
        x = lm.asarray(np.full(64, number, np.float32), device=device)
        for _ in range(3):
            x += shared
            x[::2] += 1
            x.realize()
        return x.sum().item()

    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(work, range(60)))
    assert found == [64 * number + 3 * (63 * 64 + 32) for number in range(60)]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_forked_child_gets_a_clear_error_and_the_parent_goes_on(device):
    script = """
        x = lm.asarray(np.ones((200, 200), np.float32))
        for _ in range(3):
            y = (x @ x).realize()  # still running at the fork
        if not os.fork():
            for use in (y.numpy, (x @ x).realize, lambda: lm.asarray([1.0]).numpy()):
                try:
                    use()
                    print("worked")
                except lm.DeviceError as error:
                    print("spawn" in str(error))
            lm.synchronize()
            lm.empty_cache()
            print((lm.asarray(2, device="numpy") * 4).item())
            sys.exit()
        print(os.wait()[1], y[0, 0].item())
    """
    output, _ = run_script(script, LAZYML_BACKEND=str(device))
    each = "True" if device.capabilities.is_gpu else "worked"
    assert output.split() == [each, each, each, "8", "0", "200.0"]


def test_exit_with_work_queued_is_clean(device):
    script = """
        x = lm.asarray(np.ones((200, 200), np.float32))
        for _ in range(20):
            y = (x @ x).realize()
        unsent = lm.asarray(np.ones(1000), lm.float32)
    """
    assert run_script(script, LAZYML_BACKEND=str(device)) == ("", "")


def test_importing_loads_no_driver_and_nothing_slow():
    slow = "{'vulkan', 'pyopencl', 'wgpu', 'cuda', 'graphviz', 'torch', 'onnx'}"
    assert run_script(f"print(sorted({slow} & sys.modules.keys()))")[0] == "[]\n"
