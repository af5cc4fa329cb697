"""The collectives under mpiexec. Every rank runs the `check_` functions."""

import numpy as np
import pytest

import lazyml as lm
import lazyml.distributed as dist
from lazyml import world
from lazyml.distributed.combining import Combiner
from lazyml.runtime.exchanges import PIECE_BYTES
from tests.support.comparing import ALL_DTYPES, assert_same
from tests.support.ranks import run_on_ranks


@pytest.mark.parametrize("ranks", [1, 3, pytest.param(4, marks=pytest.mark.slow)])
def test_collectives_give_what_numpy_does(ranks):
    run_on_ranks(__file__, ranks)


def values(rank, dtype=np.float32):
    return (np.arange(6).reshape(2, 3) * (rank + 1) % 4).astype(dtype)


def check_all_reduce_combines_every_dtype_in_place(rank, size):
    for dtype in ALL_DTYPES:
        everyone = np.stack([values(r, dtype) for r in range(size)])
        for op in ("max", "min") if dtype is lm.bool else ("sum", "prod", "max", "min"):
            x = lm.asarray(everyone[rank], dtype)
            assert dist.all_reduce(x, op) is x
            assert_same(x, getattr(everyone, op)(0).astype(dtype), (dtype, op))
    assert dist.all_reduce(lm.asarray(float(rank)), "mean").item() == (size - 1) / 2
    assert dist.all_reduce(lm.zeros((0, 3))).shape == (0, 3)


def check_all_reduce_keeps_nan_and_accumulates_wide(rank, size):
    for op in ("max", "min"):
        x = lm.asarray(np.where(np.arange(size) == rank, np.nan, 1))
        assert np.isnan(dist.all_reduce(x, op).numpy()).all()
    assert dist.all_reduce(lm.asarray(60000, lm.float16), "mean").item() == 60000
    assert dist.all_reduce(lm.asarray(7.5, lm.fixed(8, 4)), "mean").item() == 7.5
    assert dist.all_reduce(lm.asarray(2**60 + 1, lm.int64)).item() == size * (2**60 + 1)


def check_all_reduce_writes_through_a_view_and_spares_earlier_expressions(rank, size):
    x = lm.ones((2, 3))
    before = x * 2
    dist.all_reduce(x.T[1])
    assert (x.tolist(), before.tolist()) == ([[1, size, 1]] * 2, [[2] * 3] * 2)


def check_broadcast_sends_the_very_bits(rank, size):
    for dtype in (lm.bool, lm.bfloat16, lm.float64, lm.posit(12, 1)):
        x = lm.asarray(values(rank), dtype)
        assert dist.broadcast(x, size - 1) is x and x.dtype is dtype
        assert_same(x, lm.asarray(values(size - 1), dtype).numpy())
    blocks = [(lm.arange(64.0).reshape(2, 32) + r).quantize("Q8_0") for r in (rank, 0)]
    assert dist.broadcast(blocks[0]).quantization == "Q8_0"
    assert_same(blocks[0], blocks[1].numpy())


def check_gather_undoes_an_uneven_scatter(rank, size):
    for columns, dtype in ((7, lm.int16), (2, lm.posit(8, 0))):
        whole = lm.asarray(np.arange(2 * columns).reshape(2, -1), dtype)
        part = dist.scatter(whole if rank == size - 1 else None, size - 1, axis=1)
        assert part.dtype is dtype
        assert_same(part, np.array_split(whole.numpy(), size, 1)[rank])
        assert_same(dist.all_gather(part, axis=1), whole.numpy())
        joined = dist.gather(part, axis=-1)
        assert joined is None if rank else joined.tolist() == whole.tolist()
    assert dist.all_gather(lm.asarray(rank)).tolist() == list(range(size))


def check_the_sampler_takes_its_place_from_the_job(rank, size):
    mine = lm.asarray(list(dist.DistributedSampler(range(4 * size))))
    assert sorted(dist.all_gather(mine).tolist()) == list(range(4 * size))
    assert dist.local_rank() == rank


def check_calls_that_do_not_match_raise_on_every_rank(rank, size):
    if size > 1:
        with pytest.raises(dist.CollectiveError, match=r"(?s)rank 0 .*\[2\].*rank 1 .*\[3\]"):
            dist.all_reduce(lm.ones(2 + rank))
        with pytest.raises(dist.CollectiveError, match="rank 0 is at a barrier"):
            dist.broadcast(lm.ones(2)) if rank else dist.barrier()
    with pytest.raises(ValueError, match=f"no rank {size}"):
        dist.broadcast(lm.ones(2), size)
    assert dist.all_reduce(lm.ones(())).item() == size


def check_a_captured_function_exchanges_at_every_replay(rank, size):
    @lm.capture
    def step(x):
        unread = dist.all_reduce(x + 1, "max")
        first, again = dist.all_reduce(x * 2), dist.all_reduce(x * 2)
        last = dist.all_reduce(lm.ones(2))
        return first + again, (unread + last.sum() if rank else None)

    for n in range(5):
        total, largest = step(lm.full((2, 2), float(n * rank)))
        assert_same(total, np.full((2, 2), 4 * n * sum(range(size)), np.float32))
        assert not rank or largest[0, 0].item() == n * (size - 1) + 1 + 2 * size
    assert (step.record_count, step.replay_count) == (1, 3)
    broadcast = lm.capture(dist.broadcast)
    for n in range(4):
        assert broadcast(lm.full(2, n + rank)).tolist() == [n, n]


def check_large_tensors_pass_through_windows_in_several_pieces(rank, size):
    count = PIECE_BYTES // 4 + 70_001
    everyone = [np.random.default_rng(r).integers(-99, 99, count).astype("f") for r in range(size)]
    for r, array in enumerate(everyone):
        array[r * 720_000] = np.nan
    for op in ("sum", "max"):
        found = dist.all_reduce(lm.asarray(everyone[rank]), op)
        np.testing.assert_array_equal(found.numpy(), getattr(np, op)(everyone, 0))


def check_machines_combine_the_shares_of_their_windows(rank, size):
    """Pairs of ranks stand for machines. An odd rank out leaves all of them without windows."""
    job = world.current()
    combiner = Combiner(job.mpi, job.communicator, job.communicator.Split(rank // 2), threads=2)
    for dtype in (np.float32, lm.bfloat16.dtype, np.int8):
        everyone = [np.random.default_rng(r).integers(-25, 25, 600_011) for r in range(size)]
        array = everyone[rank].astype(dtype)
        combiner.reduce(array, "sum")
        np.testing.assert_array_equal(array.astype(np.int64), sum(everyone))
    combiner.close()
