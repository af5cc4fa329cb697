import os

import numpy as np
import pytest

import lazyml as lm
from lazyml.runtime import disk_cache, registry
from tests.support.processes import finish_script, start_script


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LAZYML_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def compute_afresh(vulkan):
    device = registry.backend_module("vulkan").open_device(vulkan.info)
    return (lm.asarray([1.0, 2.0], device=device) * 3).tolist()


@pytest.mark.parametrize("damage", [lambda data: data[:-5], lambda data: data[::-1], lambda _: b""])
def test_a_damaged_entry_is_a_miss_and_is_written_again(vulkan, folder, damage):
    compute_afresh(vulkan)
    whole = {path: path.read_bytes() for path, _ in disk_cache.entries()}
    assert whole
    for path, data in whole.items():
        path.write_bytes(damage(data))
    assert compute_afresh(vulkan) == [3, 6]
    assert all(path.read_bytes() != damage(data) for path, data in whole.items())


def test_a_folder_that_cannot_be_written_is_a_miss(vulkan, folder):
    folder.write_text("a file, where even root cannot make a folder")
    assert compute_afresh(vulkan) == [3, 6]


def test_the_folder_stays_within_its_bound_and_keeps_what_is_used(folder, monkeypatch):
    monkeypatch.setenv("LAZYML_CACHE_MB", "1")
    (folder / "kernels").mkdir(parents=True)
    stranger, abandoned = folder / "kernels" / ("a" * 64), folder / "kernels" / "x.lazyml-part"
    for path in (stranger, abandoned):
        path.write_bytes(bytes(100))
        os.utime(path, (0, 0))
    disk_cache.write(b"often used", "kernels", "favourite")
    for number in range(300):
        disk_cache.write(np.full(2000, number).tobytes(), "kernels", number)
        assert disk_cache.read("kernels", "favourite") == b"often used"
        assert sum(status.st_size for _, status in disk_cache.entries()) <= 1 << 20
    assert disk_cache.read("kernels", 0) is None
    assert disk_cache.read("kernels", 299) is not None
    assert stranger.exists() and not abandoned.exists()


def test_a_bound_of_zero_turns_the_cache_off(folder, monkeypatch):
    monkeypatch.setenv("LAZYML_CACHE_MB", "0")
    disk_cache.write(b"data", "kernels", 1)
    assert not folder.exists()


def test_processes_that_share_a_folder_read_whole_entries_or_none(folder):
    script = """
        from lazyml.runtime import disk_cache
        hits = 0
        for number in np.random.default_rng(os.getpid()).integers(0, 80, 400).tolist():
            data = bytes([number]) * 20_000
            found = disk_cache.read("kernels", number)
            assert found in (None, data)
            hits += found is not None
            disk_cache.write(data, "kernels", number)
        print(hits)
    """
    processes = [start_script(script, LAZYML_CACHE_MB="1") for _ in range(3)]
    assert all(int(finish_script(process)[0]) > 0 for process in processes)
