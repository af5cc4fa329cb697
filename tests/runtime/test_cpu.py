"""The CPU back end as part of a process: threads, forks, interrupts and the cache of code."""

import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lazyml as lm
from tests.support.devices import open_cpu, require
from tests.support.processes import run_script

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="looks into /proc")


@pytest.fixture
def cpu():
    with lm.default_device(require("cpu")) as device:
        yield device


def on_cpu(script, **environment):
    require("cpu")
    return run_script(script, LAZYML_BACKEND="cpu", **environment)[0].split()


@on_linux
@pytest.mark.parametrize(("limit", "pinned"), [("1", False), ("", True), ("1000", False)])
def test_threads_are_limited_by_the_variable_and_by_the_cores_allowed(cpu, limit, pinned):
    script = f"""
        if {pinned}:
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        before = len(os.listdir("/proc/self/task"))
        assert lm.arange(1 << 20).numpy().sum() == (1 << 39) - (1 << 19)
        print(len(os.listdir("/proc/self/task")) - before + 1)
        """
    expected = cpu.capabilities.processor.cores if limit == "1000" else 1
    assert on_cpu(script, LAZYML_THREADS=limit) == [str(expected)]


@on_linux
def test_idle_threads_sleep_and_wake_again():
    script = """
        import time
        from pathlib import Path
        from tests.support.devices import open_cpu

        def states(tasks):
            return {Path(f"/proc/self/task/{task}/stat").read_text().split()[2] for task in tasks}

        def slices(tasks):
            return [Path(f"/proc/self/task/{task}/status").read_text() for task in tasks]

        before = set(os.listdir("/proc/self/task"))
        x = lm.ones(1 << 22, device=open_cpu(3)).realize()
        workers = set(os.listdir("/proc/self/task")) - before
        for _ in range(2):
            earlier = [text.rpartition("\\nvoluntary")[2] for text in slices(workers)]
            for _ in range(20):
                lm.sin(x).realize()
            while states(workers) != {"S"}:
                time.sleep(0.01)
            later = [text.rpartition("\\nvoluntary")[2] for text in slices(workers)]
            print(sum(a != b for a, b in zip(earlier, later)))
        """
    assert on_cpu(script) == ["2", "2"]


def test_other_threads_run_during_a_kernel(cpu, monkeypatch):
    """With a switch interval of an hour, only a call that releases the GIL lets another in."""
    x = lm.ones((1500, 1500)).realize()
    (x @ x).realize()
    run, seen, wanted = cpu._workers._run, [], threading.Event()

    def watched(*jobs):
        wanted.set()
        run(*jobs)
        seen.append("finished")

    monkeypatch.setattr(cpu._workers, "_run", watched)
    other = threading.Thread(target=lambda: (wanted.wait(), seen.append("other")))
    other.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(3600)
    try:
        (x @ x).realize()
    finally:
        sys.setswitchinterval(interval)
    other.join()
    assert seen[0] == "other"


def test_threads_share_the_device(cpu):
    def total(number):
        x = lm.full((300, 300), number, lm.int32, device=cpu).realize()
        return [(x @ x + step).sum().item() for step in range(20)]

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(total, range(8)))
    assert found == [[90_000 * (300 * n * n + step) for step in range(20)] for n in range(8)]


def test_more_threads_than_cores_run_every_workgroup_once():
    x = lm.zeros(100_000, lm.int32, device=open_cpu(9)).realize()
    for step in range(3000):
        x += 1
        x.realize()
        if step % 100 == 0:
            time.sleep(0.002)  # so that jobs also find workers asleep, or falling asleep
    assert np.unique(x.numpy()).tolist() == [3000]


def test_ctrl_c_stops_a_long_kernel_partway_and_it_can_run_again(interruptible, monkeypatch):
    cpu = open_cpu(2)  # more cores would share the kernel in fewer calls
    monkeypatch.setattr("lazyml.runtime.cpu.jobs._CALL_SECONDS", 1e-5)
    x, run, calls = lm.ones((701, 701), device=cpu).realize(), cpu._workers._run, []

    def interrupted(*jobs):
        calls.append(run(*jobs))
        if len(calls) == 2:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(cpu._workers, "_run", interrupted)
    result = lm.exp(x - 1)
    with pytest.raises(KeyboardInterrupt):
        result.realize()
    assert len(calls) == 2
    assert np.unique(result.numpy()).tolist() == [1] and len(calls) > 4


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_computes_with_its_parents_tensors():
    script = """
        x = lm.arange(1 << 20).realize()
        print((x * 2).sum().item(), flush=True)
        if not (child := os.fork()):
            print((x * 2).sum().item(), (x % 2).sum().item(), x.device, flush=True)
            sys.exit()
        print(os.waitpid(child, 0)[1], (x * 2).sum().item())
        """
    total = str((1 << 40) - (1 << 20))
    assert on_cpu(script) == [total, total, str(1 << 19), "cpu:0", "0", total]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("default", ["cpu", "numpy"])
def test_a_loaders_worker_mixes_globals_new_tensors_and_cpu_ones(default):
    script = f"""
        os.environ["LAZYML_BACKEND"] = "{default}"
        offset = lm.asarray([100])

        class Numbers(list):
            def __getitem__(self, at):
                return self.held[at] + offset + lm.asarray([1]).cpu() + lm.ones(1, lm.int64)

        numbers = Numbers(range(4))
        numbers.held = lm.arange(4).cpu()
        loader = lm.data.DataLoader(numbers, 4, num_workers=1, multiprocessing_context="fork")
        print(*next(iter(loader)).numpy().ravel())
        """
    assert on_cpu(script) == ["102", "103", "104", "105"]


def test_code_is_cached_on_disk_for_one_processor_and_compiler(cpu, tmp_path, monkeypatch):
    from lazyml.runtime.cpu import compiler

    monkeypatch.setenv("LAZYML_CACHE_DIR", str(tmp_path))
    (kernel,) = lm.schedule(lm.arange(100) * 3).kernels
    made, optimised = [], compiler.Compiler.optimised
    monkeypatch.setattr(compiler.Compiler, "optimised", lambda *x: made.append(x) or optimised(*x))

    def compiles(target):
        made.clear()
        compiler.Compiler(target).compile(kernel.source)
        return bool(made)

    target = cpu.compiler.target
    assert [compiles(target), compiles(target)] == [True, False]
    assert compiles(target._replace(features=""))
    monkeypatch.setattr(compiler, "VERSION", "99")
    assert compiles(target)


def test_without_llvmlite_the_host_is_numpy():
    script = """
        sys.modules["llvmlite"] = None
        print(lm.ones(2).cpu().device, lm.get_device(), lm.ones(2).sum().item())
        """
    assert on_cpu(script) == ["numpy:0", "numpy:0", "2.0"]


def test_a_processor_without_avx2_is_refused_by_name(cpu, monkeypatch):
    from lazyml.runtime.cpu import targets

    monkeypatch.setattr(targets.llvm, "get_process_triple", lambda: "x86_64-pc-linux-gnu")
    monkeypatch.setattr(targets.llvm, "get_host_cpu_features", lambda: {"fma": 1, "f16c": 1})
    with pytest.raises(lm.NoDeviceError, match="has no AVX2"):
        targets.host()


def test_numpy_takes_the_kernels_whose_tensors_are_too_large_to_index(cpu, monkeypatch):
    monkeypatch.setattr("lazyml.runtime.cpu.device.MAX_ELEMENTS", 1000)
    with lm.default_device(open_cpu(2)):
        x = lm.arange(2000).realize()
        x[lm.asarray([5, 7, 5])] = lm.asarray([1, 2, 3])
        assert (x[:8].sum() + lm.arange(3)).tolist() == [21, 22, 23]
        with pytest.raises(IndexError, match="2000"):
            x[lm.asarray([2000])].numpy()


@pytest.mark.slow
def test_tensors_on_either_side_of_what_an_index_can_count(cpu):
    assert (lm.zeros(2**31 + 64, lm.int8) + 1).realize()[-3:].tolist() == [1, 1, 1]
    assert (lm.zeros(2**31 - 1, lm.int8) + 2).realize()[-3:].tolist() == [2, 2, 2]
    lm.empty_cache()


def test_each_kernel_of_a_training_step_passes_the_check(cpu, monkeypatch):
    monkeypatch.setenv("LAZYML_CHECK", "1")
    table = lm.nn.Embedding(50, 64)
    layer = lm.nn.TransformerEncoderLayer(64, 2, 128, batch_first=True)
    with lm.profile() as profile:
        hidden = layer(table(lm.random.randint(0, 50, (4, 70)))).cumsum(1)
        hidden[lm.asarray([1, 1, 2])] = 0
        lm.sort(hidden).square().mean().backward()
        assert np.isfinite(table.weight.grad.numpy()).all()
    assert "attention" in str(profile)


def test_the_viewer_shows_compiled_kernels_beside_those_that_numpy_runs(cpu, tmp_path):
    x = lm.random.rand(4, 8).realize()
    lm.visualize(lm.fft.fft(lm.sort(x * 2)).real + 1, path=tmp_path / "plan.html")
    page = (tmp_path / "plan.html").read_text(encoding="utf-8")
    assert "@kernel" in page and "fourier" in page.lower()


def test_a_plan_for_a_gpu_can_be_shown_from_the_cpu(cpu):
    x = lm.ones((64, 64)).realize()
    (kernel,) = lm.schedule(x @ x, capabilities=type(cpu.capabilities)()).kernels
    assert "matmul" in kernel.source
