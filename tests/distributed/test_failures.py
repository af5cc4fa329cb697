"""A job ends when one of its ranks does, and says why."""

import sys

import pytest

import lazyml as lm
import lazyml.distributed as dist
from tests.support.ranks import launch_script


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ("raise ValueError('bad batch')", "ValueError: bad batch"),
        ("sys.exit(0)", "rank 1 is exiting"),
        ("sys.exit('no data')", "no data"),
        ("os._exit(9)", ""),
    ],
)
def test_a_rank_that_stops_ends_the_job(failure, message):
    job = launch_script(f"""
        dist.init()
        if dist.rank() == 1:
            {failure}
        dist.all_reduce(lm.ones(2))
        print("went on")
        """)
    assert job.returncode != 0 and "went on" not in job.stdout
    assert message in job.stderr


def test_a_failure_before_init_ends_the_job():
    job = launch_script("""
        if os.environ.get("PMI_RANK", os.environ.get("OMPI_COMM_WORLD_RANK")) == "1":
            raise ValueError("bad argument")
        dist.init()
        dist.barrier()
        """)
    assert job.returncode != 0 and "ValueError: bad argument" in job.stderr


def test_collectives_before_init_say_what_to_do():
    assert not dist.is_initialized()
    with pytest.raises(RuntimeError, match=r"call lm\.distributed\.init\(\) first"):
        dist.all_reduce(lm.ones(2))


def test_init_without_mpi4py_names_the_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(ImportError, match="pip install mpi4py"):
        dist.init()
