"""What a save may replace, and what it leaves behind."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import lazyml as lm
from lazyml.io import scratch
from lazyml.io.atomic import replacing

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs locks and modes")

_STALLED_SAVE = """
import sys, pathlib
from lazyml.io import atomic, scratch
if sys.argv[2] == "named":
    scratch._open_unnamed = lambda folder: None
with atomic.replacing(pathlib.Path(sys.argv[1])) as file:
    file.write(b"new")
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture(params=["unnamed", "named"])
def kind(request, monkeypatch):
    if request.param == "named":
        monkeypatch.setattr(scratch, "_open_unnamed", lambda folder: None)
    return request.param


def stalled_save(path, kind):
    command = [sys.executable, "-c", _STALLED_SAVE, path, kind]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdout.readline()
    return process


def test_a_read_only_file_is_not_replaced_even_through_a_link(tmp_path):
    best, link = tmp_path / "best", tmp_path / "link"
    lm.save(best, 1)
    best.chmod(0o444)
    link.symlink_to(best)
    for path in (best, link):
        with pytest.raises(PermissionError, match=f"read-only.*{path.name}"):
            lm.save(path, 2)
    assert lm.load(best) == 1 and sorted(os.listdir(tmp_path)) == ["best", "link"]


def test_nothing_of_a_killed_save_outlasts_the_next_in_its_folder(tmp_path, kind):
    with stalled_save(tmp_path / "step-1", kind) as process:
        process.kill()
    assert len(os.listdir(tmp_path)) == (kind == "named" or sys.platform != "linux")
    lm.save(tmp_path / "step-2", 2)
    assert os.listdir(tmp_path) == ["step-2"]


def test_a_save_spares_one_that_is_under_way_in_another_process(tmp_path, kind):
    with stalled_save(tmp_path / "a", kind) as process:
        lm.save(tmp_path / "a", 1)
        process.communicate()
    assert process.returncode == 0 and (tmp_path / "a").read_bytes() == b"new"


def test_threads_save_to_one_path_at_once(tmp_path, kind):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: lm.save(tmp_path / "a", n), range(100)))
    assert lm.load(tmp_path / "a") in range(100) and os.listdir(tmp_path) == ["a"]


def test_another_machines_file_goes_once_it_is_old_and_a_users_never(tmp_path):
    old, new = (tmp_path / f".lazyml-00000000-{digit * 16}.tmp" for digit in "01")
    users = tmp_path / ".lazyml-notes.tmp"
    for path in (old, new, users):
        path.touch()
    for path in (old, users):
        os.utime(path, (0, 0))
    lm.save(tmp_path / "a", 1)
    assert set(os.listdir(tmp_path)) == {"a", new.name, users.name}


def test_a_save_needs_no_hard_links(tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    with replacing(tmp_path / "a") as file:
        file.write(b"new")
    assert (tmp_path / "a").read_bytes() == b"new" and os.listdir(tmp_path) == ["a"]
