import pytest
from hypothesis import given
from hypothesis import strategies as st

from lazyml.distributed import DistributedSampler


@given(st.integers(0, 30), st.integers(1, 8), st.booleans(), st.booleans())
def test_ranks_get_equal_shares_that_cover_the_dataset(length, ranks, shuffle, drop_last):
    samplers = [
        DistributedSampler(range(length), ranks, rank, shuffle, drop_last=drop_last)
        for rank in range(ranks)
    ]
    each = length // ranks if drop_last else -(-length // ranks)
    assert {len(s) for s in samplers} == {len(list(s)) for s in samplers} == {each}
    seen = {index for sampler in samplers for index in sampler}
    assert seen <= set(range(length)) and len(seen) == min(length, each * ranks)


def test_the_order_depends_only_on_the_seed_and_the_epoch():
    sampler, twin = (DistributedSampler(range(50), 2, 0, seed=3) for _ in range(2))
    assert list(sampler) == list(sampler) == list(twin)
    assert list(sampler) != list(DistributedSampler(range(50), 2, 0, seed=4))
    sampler.set_epoch(1)
    assert list(sampler) != list(twin)


def test_a_rank_outside_the_job_is_refused():
    with pytest.raises(ValueError, match="rank 2 is not one of 2"):
        DistributedSampler(range(4), 2, 2)
