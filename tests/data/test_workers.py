import gc
import mmap
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import lazyml as lm
from lazyml import data
from lazyml.data import transport
from tests.support import datasets
from tests.support.datasets import Images

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="looks for leaks in /proc"),
    pytest.mark.filterwarnings("ignore:.*use of fork.*:DeprecationWarning"),
]
methods = pytest.mark.parametrize("method", ["fork", "spawn"])


def loader(dataset, method="fork", batch_size=2, num_workers=2, **options):
    options.update(num_workers=num_workers, multiprocessing_context=method)
    return data.DataLoader(dataset, batch_size, **options)


def shared_memory():
    """The batches that this process has open or mapped."""
    links = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
    lines = [*links, *Path("/proc/self/maps").read_text().splitlines()]
    return [line for line in lines if "lazyml-batch" in line]


@pytest.fixture(autouse=True)
def nothing_is_left_behind():
    yield
    gc.collect()
    assert not multiprocessing.active_children()
    assert not shared_memory()


@methods
def test_workers_give_the_batches_of_the_main_process(device, method):
    def epoch(count):
        lm.random.seed(3)
        return list(loader(Images(11), method, num_workers=count, shuffle=True)), lm.random.random()

    (found, after), (expected, expected_after) = epoch(2), epoch(0)
    assert after.item() == expected_after.item()
    assert not shared_memory()
    for ours, theirs in zip(found, expected, strict=True):
        for x, y in zip(ours, theirs, strict=True):
            assert (x.device, x.dtype, x.tolist()) == (device, y.dtype, y.tolist())


@methods
def test_workers_get_host_copies_of_device_tensors(device, method):
    dataset = datasets.Scaled(multiprocessing.get_context(method).Value("i", 0))
    ((values, homes),) = loader(dataset, method, batch_size=6, num_workers=1)
    assert (values.tolist(), values.device) == ([1, 3, 5, 7, 9, 11], device)
    assert set(homes) == {"cpu:0" if device.capabilities.processor else "numpy:0"}
    assert dataset.reads.value == 6
    assert dataset.parts["x"][0].device is device


def test_large_arrays_pass_through_shared_memory():
    ours, theirs = multiprocessing.Pipe()
    batch = [np.arange(9000.0)[::2], lm.ones((3, 5), lm.bfloat16), lm.zeros((0, 2)), lm.asarray(7)]
    transport.send(theirs, batch)
    parcel = ours.recv()
    assert len(parcel.structure) < 1000 and parcel.data is None
    parcel = transport.complete(ours, parcel)
    assert isinstance(parcel.data, mmap.mmap)
    # conda-forge's Pythons lack memfd_create, and map a temporary file.
    assert shared_memory() or not hasattr(os, "memfd_create")
    for found, sent in zip(transport.unpack(parcel, lm.get_device()), batch, strict=True):
        assert (type(found), found.dtype, found.shape) == (type(sent), sent.dtype, sent.shape)
        assert found.tolist() == sent.tolist()


def test_workers_fetch_a_bounded_way_ahead():
    asked = []
    sampler = (asked.append(index) or index for index in range(100))
    next(iter(loader(Images(100), batch_size=1, sampler=sampler, prefetch_factor=3)))
    assert len(asked) == 2 * 3 + 1


def test_each_worker_and_epoch_has_random_numbers_of_its_own():
    def noise():
        lm.random.seed(0)
        batches = loader(datasets.Noise(), batch_size=None)
        return [number for _ in range(2) for numbers, _ in batches for number in numbers]

    assert len(set(first := noise())) == 24
    assert noise() == first


def test_a_stream_is_sharded_by_its_workers():
    batches = loader(datasets.Sharded(), batch_size=3, persistent_workers=True)
    for _ in range(2):
        assert [x.tolist() for x in batches] == [[0, 2, 4], [1, 3, 5], [6]]


def test_worker_init_fn_runs_in_each_worker():
    def shorten(id):
        data.get_worker_info().dataset[:] = [id] * 4

    assert [x.tolist() for x in loader([9] * 4, worker_init_fn=shorten)] == [[0, 0], [1, 1]]
    with pytest.raises(ZeroDivisionError):
        list(loader([9] * 4, worker_init_fn=lambda id: 1 / id))


def test_persistent_workers_outlive_an_epoch_that_is_left_early():
    batches = loader(Images(12), persistent_workers=True)
    next(iter(batches))
    workers = set(multiprocessing.active_children())
    assert [numbers.tolist()[0] for _, numbers in batches] == [0, 2, 4, 6, 8, 10]
    assert set(multiprocessing.active_children()) == workers and len(workers) == 2
    assert all(a[1].tolist() == b[1].tolist() for a, b in zip(batches, batches, strict=True))


def test_leaving_a_loop_ends_even_a_busy_worker():
    for _ in loader(Images(fault=datasets.hangs, at=2)):
        break
    assert not multiprocessing.active_children()


def test_long_lists_of_indices_and_long_answers_do_not_deadlock():
    words = [str(number) for number in range(300_000)]
    assert sum(loader(words, batch_size=100_000, num_workers=1), []) == words  # noqa: RUF017


@methods
def test_an_exception_arrives_in_its_turn_with_its_traceback(method):
    batches = iter(loader(Images(fault=datasets.raises), method))
    assert [next(batches)[1].tolist() for _ in range(2)] == [[0, 1], [2, 3]]
    with pytest.raises(KeyError, match="no such image") as caught:
        next(batches)
    assert "in raises" in str(caught.value.__cause__)


@pytest.mark.parametrize(
    ("method", "fault", "message"),
    [
        ("fork", datasets.is_killed, "worker 0 .* killed by signal 9"),
        ("spawn", datasets.is_killed, "worker 0 .* killed by signal 9"),
        ("fork", datasets.exits, "exited with code 3"),
        ("fork", datasets.raises_unpicklable, "StubbornError: cannot travel"),
        ("fork", datasets.stops_iteration, "StopIteration"),
    ],
)
def test_a_worker_that_fails_is_an_error(method, fault, message):
    with pytest.raises(RuntimeError, match=message):
        list(loader(Images(fault=fault), method, persistent_workers=True))
    assert not multiprocessing.active_children()


def test_a_death_is_noticed_while_waiting_for_another_worker():
    def fault():
        (datasets.is_killed if data.get_worker_info().id else datasets.hangs)()

    with pytest.raises(data.WorkerError, match="worker 1"):
        list(loader(Images(fault=fault), sampler=[5, 5], batch_size=1))


def test_a_timeout_ends_the_wait():
    with pytest.raises(data.WorkerError, match=r"no batch in 0\.1 s"):
        list(loader(Images(fault=datasets.hangs, at=0), timeout=0.1))


def test_a_batch_that_cannot_be_pickled_is_an_error():
    with pytest.raises(TypeError, match="generator"):
        list(loader([1, 2], collate_fn=lambda batch: (x for x in batch)))


def run_script(tmp_path, text):
    """Returns only when every process that holds the script's output has ended."""
    (script := tmp_path / "script.py").write_text(f"import os, lazyml as lm\n{text}")
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    return subprocess.run(
        [sys.executable, script], env=environment, capture_output=True, text=True, timeout=120
    )


@pytest.mark.parametrize(("ending", "code"), [("os.kill(os.getpid(), 9)", -9), ("", 0)])
def test_workers_end_with_the_main_process(tmp_path, ending, code):
    result = run_script(
        tmp_path,
        "from tests.support.datasets import Images, hangs\n"
        "options = {'num_workers': 2, 'multiprocessing_context': 'fork'}\n"
        "batches = iter(lm.data.DataLoader(Images(fault=hangs, at=1), **options))\n"
        f"print(next(batches)[1].item(), flush=True)\n{ending}",
    )
    assert (result.stdout, result.stderr, result.returncode) == ("0\n", "", code)


def test_a_spawning_script_without_a_main_guard_fails_and_does_not_hang(tmp_path):
    result = run_script(
        tmp_path,
        "list(lm.data.DataLoader(bytes(1 << 22), num_workers=1, multiprocessing_context='spawn'))",
    )
    assert "WorkerError" in result.stderr and "__main__" in result.stderr
