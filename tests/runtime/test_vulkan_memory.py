"""Where tensors are kept on each kind of chip, and how their bytes get there and back."""

import numpy as np
import pytest

import lazyml as lm
from lazyml.runtime import watchdog
from lazyml.tensor.realize import start_download
from tests.support.memory_tables import CACHED, LOCAL, TABLES, VISIBLE, Table

DISCRETE = [name for name, table in TABLES.items() if table.kind == "discrete"]
INTEGRATED = [name for name in TABLES if name not in DISCRETE]
#: In float32s: one in the pool of small buffers, and one from a slab.
SIZES = [3, 1000]


@pytest.fixture
def open_chip(vulkan, monkeypatch):
    from tests.support.chip_memory import Chip  # which needs the Vulkan loader

    chips = []

    def opened(table):
        chips.append(Chip(TABLES.get(str(table), table), vulkan.physical, monkeypatch))
        return chips[-1], chips[-1].device

    yield opened
    for chip in chips:
        chip.device.synchronize()
        for pool in chip.device._pools():
            pool.trim()
        chip.device.abandon("its test has ended")


def counting(count, device, start=0):
    return lm.asarray(np.arange(start, start + count, dtype=np.float32), device=device)


def memory_of(tensor):
    return tensor.node.value.handle


def carve_out(local, host):
    """An integrated GPU whose local memory is what the firmware set aside, with a window on it."""
    return Table("integrated", [local, host, 256], [(1, 0), (6, 1), (7, 2), (14, 1)])


@pytest.mark.parametrize("name", TABLES)
def test_values_make_the_round_trip_and_faults_are_seen_and_cleared(open_chip, name):
    _, device = open_chip(name)
    for count in (*SIZES, 5 << 20):  # the last takes several turns through the staging buffers
        for start in (0, 7):
            x, wanted = counting(count, device, start), np.arange(start, start + count)
            assert np.array_equal(x.numpy(), wanted)
            assert np.array_equal((x + 1).numpy(), wanted + 1)
    x = counting(3, device)
    for _ in range(2):
        with pytest.raises(IndexError):
            x[lm.asarray([1, 2], device=device) + 1].numpy()
        assert x[lm.asarray([0, 1], device=device) + 1].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("name", "number", "mebibytes"),
    [
        ("rdna3", 0, 24560),
        ("rdna4", 0, 16128),
        ("arc-a770", 0, 4096),
        ("nvk", 0, 3072),
        ("vega", 3, 1386 + 2773),
        ("iris-xe", 1, 2048),
        ("meteor-lake", 0, 2048),
        ("m1", 0, 12051),
        ("adreno", 0, 4096),
    ],
)
def test_the_type_for_tensors_and_the_memory_that_is_reported(open_chip, name, number, mebibytes):
    _, device = open_chip(name)
    assert memory_of(counting(1000, device)).type.number == number
    assert device.info.memory_bytes == mebibytes << 20


@pytest.mark.parametrize("name", DISCRETE)
def test_a_full_card_refuses_a_tensor_and_never_puts_it_on_the_host(open_chip, name):
    chip, device = open_chip(name)
    chip.full = {chip.table.types[0][1]}
    with pytest.raises(lm.OutOfMemoryError, match="cannot allocate"):
        device.allocate(4000)


@pytest.mark.parametrize("name", DISCRETE)
def test_a_card_stages_its_uploads_without_asking_how_far_the_work_is(open_chip, name):
    chip, device = open_chip(name)
    chip.calls.clear()
    tensors = [counting(count, device) for count in SIZES]
    assert chip.calls["vkCmdCopyBuffer"] == 2
    assert not chip.calls["vkGetSemaphoreCounterValue"] and not memory_of(tensors[1]).mapped


def test_an_integrated_gpu_goes_on_in_host_memory_when_the_driver_refuses(open_chip):
    chip, device = open_chip("vega")
    chip.full = {1}
    x = counting(1000, device)
    assert memory_of(x).type.flags & (LOCAL | VISIBLE) == VISIBLE
    assert np.array_equal((x + 1).numpy(), np.arange(1000) + 1)


def test_an_integrated_gpu_fills_each_heap_and_no_more_though_the_driver_would_grant_it(open_chip):
    _, device = open_chip(TABLES["vega"]._replace(mebibytes=[11, 21]))
    buffers = [device.allocate(4 << 20) for _ in range(7)]
    assert [buffer.handle.type.heap for buffer in buffers] == [1] * 5 + [0] * 2
    with pytest.raises(lm.OutOfMemoryError, match="cannot allocate"):
        device.allocate(4 << 20)
    del buffers
    assert device.allocate(20 << 20).handle.type.heap == 1


@pytest.mark.parametrize(("local", "heap"), [(256, 1), (32768, 0)])
def test_a_small_local_heap_is_left_to_the_display_and_a_large_one_is_used(open_chip, local, heap):
    _, device = open_chip(carve_out(local, 8192))
    x = counting(1000, device)
    assert memory_of(x).type.heap == heap
    assert device.info.memory_bytes == local + 8192 + 256 << 20
    assert np.array_equal((x + 1).numpy(), np.arange(1000) + 1)


@pytest.mark.parametrize("name", INTEGRATED)
def test_an_idle_integrated_gpu_is_written_directly_and_read_through_a_cache(
    open_chip, monkeypatch, name
):
    chip, device = open_chip(name)
    tensors = [counting(count, device) for count in SIZES]
    assert not chip.calls["vkCmdCopyBuffer"] and not chip.calls["vkQueueSubmit"]
    allocation = type(memory_of(tensors[0]))
    read, sources = allocation.read, []
    monkeypatch.setattr(allocation, "read", lambda x, *span: sources.append(x) or read(x, *span))
    assert [x.numpy()[-1] for x in tensors] == [2, 999]
    assert [source.type.flags & CACHED for source in sources] == [CACHED] * 2
    assert chip.calls["vkCmdCopyBuffer"] == (name != "m1")  # whose tensors are cached themselves


@pytest.mark.parametrize("count", SIZES)
@pytest.mark.parametrize("name", ["meteor-lake", "m1", "nvk"])
class TestOrder:
    def test_an_upload_into_a_block_that_work_still_reads(self, open_chip, name, count):
        chip, device = open_chip(name)
        x = counting(count, device)
        place = memory_of(x), x.node.value.offset
        chip.hold()
        result = (x + 1).realize()
        del x
        y = counting(count, device, 5)
        assert (memory_of(y), y.node.value.offset) == place
        assert not chip.calls["vkWaitSemaphores"]
        assert (result.numpy()[0], y.numpy()[0]) == (1, 5)

    def test_an_upload_into_a_block_that_work_still_writes(self, open_chip, name, count):
        chip, device = open_chip(name)
        x = counting(count, device)
        chip.hold()
        (x + 1).realize()
        assert counting(count, device, 5).numpy()[0] == 5

    def test_an_upload_into_a_block_that_a_copy_waits_to_fill(self, open_chip, name, count):
        chip, device = open_chip(name)
        x = counting(count, device)
        chip.hold()
        result = (x + 1).realize()
        counting(count, device, 3)
        device.queue.wait(device.queue.submitted)  # the kernel ends, and the copy is not yet sent
        assert (counting(count, device, 5).numpy()[0], result.numpy()[0]) == (5, 1)


@pytest.mark.parametrize("count", SIZES)
@pytest.mark.parametrize("name", ["meteor-lake", "m1", "nvk"])
def test_a_read_that_was_started_does_not_wait_for_later_work(open_chip, name, count):
    chip, device = open_chip(name)
    x, index = counting(count, device), lm.asarray([1], device=device)
    read = start_download((x := x + x[index]).node, device)
    device.queue.wait(device.queue.submitted)
    chip.hold()
    x += x[index]
    x.realize()
    assert np.array_equal(read(), np.arange(count) + 1)
    assert not device.queue.has_finished(device.queue.submitted)
    assert x.numpy()[0] == 3
    with pytest.raises(IndexError):
        start_download(x[index + count].node, device)()


def test_finished_work_is_not_overwritten_before_a_barrier_has_passed_it_on(open_chip):
    chip, device = open_chip("m1")
    x = counting(1000, device)
    for copies in (1, 0):  # after the first upload, the barrier goes with the work
        for _ in range(1 + copies):
            (x + 1).realize()
        device.queue.wait(device.queue.submitted)
        chip.calls.clear()
        counting(1000, device)
        assert chip.calls["vkCmdCopyBuffer"] == copies


def test_a_flush_leaves_alone_what_a_kernel_wrote_beside_it(open_chip):
    _, device = open_chip("meteor-lake")
    x = counting(3, device)
    result = (x + 1).realize()
    device.synchronize()
    y = counting(3, device, 5)
    assert (result.tolist(), y.tolist()) == ([1, 2, 3], [5, 6, 7])


def test_brief_work_for_a_busy_device_is_sent_in_batches_and_in_order(open_chip):
    chip, device = open_chip("nvk")
    x = counting(100_000, device)
    for _ in range(2):
        (x := x + 1).numpy()
    chip.hold()
    chip.calls.clear()
    for _ in range(7):
        (x := x + 1).realize()
    assert chip.calls["vkQueueSubmit"] == 2
    # It may take the place of a value that the last two steps have yet to read.
    later = counting(100_000, device, 5).realize()
    assert np.array_equal(x.numpy(), np.arange(100_000) + 9)
    assert later.numpy()[0] == 5


@pytest.mark.parametrize(("share", "submissions"), [(0.2, 2), (0.4, 3), (0.9, 4), (1.1, 7)])
def test_an_idle_device_waits_only_while_the_held_work_is_brief(
    open_chip, monkeypatch, share, submissions
):
    chip, device = open_chip("nvk")
    monkeypatch.setattr(watchdog, "estimated_seconds", lambda *_: share * watchdog.BRIEF_SECONDS)
    x = counting(1000, device)
    for _ in range(2):
        (x := x + 1).numpy()
    chip.calls.clear()
    for _ in range(7):
        (x := x + 1).realize()
        device.queue.wait(device.queue.submitted)
    assert chip.calls["vkQueueSubmit"] == submissions
    assert np.array_equal(x.numpy(), np.arange(1000) + 9)
