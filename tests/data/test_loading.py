import collections

import numpy as np
import pytest
import torch.utils.data

import lazyml as lm
from lazyml import data
from tests.support.datasets import Images, Sharded

Pair = collections.namedtuple("Pair", "first second")


def plain(batch):
    if isinstance(batch, dict):
        return {key: plain(value) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        return getattr(batch, "_fields", None), [plain(value) for value in batch]
    return batch.tolist() if hasattr(batch, "tolist") else batch


def order(loader):
    return [number for _, numbers in loader for number in numbers.tolist()]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_size": 2},
        {"batch_size": 2, "drop_last": True},
        {"batch_size": None},
        {"batch_size": 2, "sampler": [4, 4, 0]},
        {"batch_sampler": [[1], [3, 2, 0]]},
        {"batch_size": 3, "collate_fn": len},
    ],
)
def test_batches_are_pytorchs(options):
    samples = [
        {"x": np.full((2, 3), i), "name": f"n{i}", "rest": (Pair(i / 2, i > 1), np.uint8(i))}
        for i in range(5)
    ]
    ours, theirs = (library.DataLoader(samples, **options) for library in (data, torch.utils.data))
    assert len(ours) == len(theirs)
    assert plain(list(ours)) == plain(list(theirs))


def test_a_stream_is_batched_as_it_comes():
    assert [x.tolist() for x in data.DataLoader(Sharded(), 3)] == [[0, 1, 2], [3, 4, 5], [6]]
    assert len(list(iter(data.DataLoader(Sharded(), 3, drop_last=True)))) == 2


def test_a_batch_of_tensors_is_one_gather_on_their_device(device, rng):
    x = rng.random((20, 3), np.float32)
    dataset = data.Subset(data.TensorDataset(lm.asarray(x), np.arange(20)), range(4, 20))
    batches = list(data.DataLoader(dataset, 8, shuffle=True))
    assert sorted(order(batches)) == list(range(4, 20))
    for rows, numbers in batches:
        assert rows.device is numbers.device is device
        assert [kernel.operations[-1] for kernel in lm.schedule(rows).kernels] == ["gather"]
        np.testing.assert_array_equal(rows, x[numbers.numpy()])


def test_a_subclass_of_a_tensor_data_set_is_asked_for_each_sample():
    class Doubled(data.TensorDataset):
        def __getitem__(self, index):
            return self.tensors[0][index].sum() * 2

    assert next(iter(data.DataLoader(Doubled(lm.ones((4, 3))), 2))).tolist() == [6, 6]


def test_a_data_set_may_fetch_a_batch_in_one_call():
    class Many(Images):
        def __getitems__(self, indices):
            return [(0, -index) for index in indices]

    assert order(data.DataLoader(data.Subset(Many(), [7, 2, 3]), 2)) == [-7, -2, -3]


def test_a_seed_fixes_the_order_of_every_epoch(device):
    def epochs(seed, **options):
        lm.random.seed(seed)
        loader = data.DataLoader(Images(30), 7, shuffle=True, **options)
        return order(loader), order(loader)

    first, second = epochs(1)
    assert sorted(first) == sorted(second) == list(range(30)) != first != second
    assert epochs(1) == (first, second) != epochs(2)
    assert epochs(1, generator=5) == epochs(2, generator=np.random.default_rng(5))


def test_the_random_state_resumes_the_shuffling():
    loader = data.DataLoader(Images(30), 7, shuffle=True)
    order(loader)
    state, expected = lm.random.get_state(), order(loader)
    lm.random.set_state(state)
    assert order(data.DataLoader(Images(30), 7, shuffle=True)) == expected


def test_samplers_draw_what_they_promise():
    assert sorted(data.RandomSampler(range(3), num_samples=6)) == [0, 0, 1, 1, 2, 2]
    assert set(data.RandomSampler(range(3), True, 100, generator=0)) == {0, 1, 2}
    assert list(data.RandomSampler([])) == []
    assert sorted(data.SubsetRandomSampler([9, 4, 6])) == [4, 6, 9]
    counts = np.bincount(list(data.WeightedRandomSampler([1, 0, 3], 4000, generator=0)))
    np.testing.assert_allclose(counts / 4000, [0.25, 0, 0.75], atol=0.03)
    assert sorted(data.WeightedRandomSampler([1, 0, 3], 2, replacement=False)) == [0, 2]


@pytest.mark.parametrize("drop_last", [False, True])
def test_processes_share_a_data_set_evenly(drop_last):
    def shares(library, shuffle, epoch=0):
        samplers = [
            library.DistributedSampler(range(10), 3, rank, shuffle, 0, drop_last)
            for rank in range(3)
        ]
        for sampler in samplers:
            sampler.set_epoch(epoch)
        return [list(sampler) for sampler in samplers]

    assert shares(data, False) == shares(torch.utils.data, False)
    assert len(np.unique(shares(data, True))) == (9 if drop_last else 10)
    assert shares(data, True) != shares(data, True, epoch=1)


@pytest.mark.parametrize("lengths", [[7, 4], [0.5, 0.3, 0.2], [11, 0]])
def test_a_random_split_is_a_partition(lengths):
    parts = data.random_split(range(11), lengths)
    assert list(map(len, parts)) == list(
        map(len, torch.utils.data.random_split(range(11), lengths))
    )
    joined = data.ConcatDataset(parts)
    assert sorted(joined) == list(range(11))
    assert joined[-1] == joined[10]


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: data.TensorDataset(np.ones(3), np.ones(4)), ValueError, r"\(3,\), \(4,\)"),
        (lambda: data.DataLoader([1], 0), ValueError, "batch_size"),
        (lambda: data.DataLoader([1], shuffle=True, sampler=[0]), ValueError, "shuffle"),
        (lambda: data.DataLoader([1], 2, batch_sampler=[[0]]), ValueError, "batch_sampler"),
        (lambda: data.DataLoader(Sharded(), shuffle=True), ValueError, "IterableDataset"),
        (lambda: data.random_split(range(5), [2, 2]), ValueError, "5 samples"),
        (lambda: data.WeightedRandomSampler([1, 0], 2, False), ValueError, "1 positive"),
        (lambda: data.default_collate([np.ones(2), np.ones(3)]), ValueError, r"\(2,\) and \(3,\)"),
        (lambda: data.default_collate([{"a": 1}, {"a": 1, "b": 2}]), ValueError, "keys"),
        (lambda: data.default_collate([[1], [1, 2]]), ValueError, "lengths"),
        (lambda: data.default_collate([None]), TypeError, "NoneType"),
    ],
)
def test_mistakes_are_named(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()
