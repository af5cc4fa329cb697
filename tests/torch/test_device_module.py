import copy
import pickle

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

import lazyml as lm
import lazyml.torch

DEVICE = torch.device("lazyml", 0)


def draw(**options):
    return torch.rand(4, device="lazyml", **options).tolist()


@pytest.mark.parametrize("name", ["lazyml", "accelerator"])
def test_memory_figures_follow_a_tensor(name):
    module, size = getattr(torch, name), 8 << 20
    module.empty_cache()
    module.reset_peak_memory_stats()
    before = module.memory_allocated()
    x = torch.arange(size // 4, dtype=torch.int32, device="lazyml")
    assert module.memory_allocated(0) >= before + size
    del x
    reserved = module.memory_reserved()
    module.empty_cache()
    assert module.memory_allocated() <= before
    assert module.memory_reserved() <= reserved - size
    assert module.max_memory_reserved() >= module.max_memory_allocated() >= before + size
    module.reset_peak_memory_stats()
    assert module.max_memory_allocated() == module.memory_allocated()


def test_the_device_describes_itself(device):
    assert torch.lazyml.get_device_name() == device.info.model
    free, total = torch.accelerator.get_memory_info(0)
    assert 0 < free <= total == torch.lazyml.get_device_properties(DEVICE).total_memory
    assert torch.lazyml.is_bf16_supported()


def test_it_is_the_accelerator():
    assert torch.accelerator.current_accelerator(check_available=True).type == "lazyml"
    assert (torch.accelerator.device_count(), torch.accelerator.current_device_index()) == (1, 0)
    assert torch.get_device_module() is torch.lazyml
    with torch.accelerator.device_index(0), torch.lazyml.device("lazyml:0"):
        assert torch.ones(1).to(0).device == torch.ones(1).lazyml().device == DEVICE


WAITS = {
    "module": lambda: torch.lazyml.synchronize(),
    "accelerator": torch.accelerator.synchronize,
    "stream": lambda: torch.accelerator.current_stream().synchronize(),
    "event": lambda: torch.lazyml.Stream().record_event().synchronize(),
    "timed event": lambda: torch.lazyml.Event(enable_timing=True).record(),
}


@pytest.mark.parametrize("name", WAITS)
def test_waiting_runs_pending_work(name):
    x = torch.arange(4.0).to("lazyml").exp()
    assert lazyml.torch.as_lazyml(x).node.inputs
    WAITS[name]()
    assert not lazyml.torch.as_lazyml(x).node.inputs


def test_events_time_work_on_a_stream():
    start, end = torch.lazyml.Event(enable_timing=True), torch.lazyml.Event(enable_timing=True)
    with pytest.raises(RuntimeError, match="recorded"):
        start.elapsed_time(end)
    side = torch.lazyml.Stream()
    side.wait_stream(torch.lazyml.current_stream())
    start.record()
    with torch.lazyml.stream(side), side:
        x = torch.ones(2, device="lazyml") * 2
    x.record_stream(side)
    end.record()
    assert start.elapsed_time(end) > 0 and end.query()


ON_SECOND_DEVICE = [
    lambda: torch.ones(1, device="lazyml:1"),
    lambda: torch.randn(1, device="lazyml:1"),
    lambda: torch.arange(3, device=1),
    lambda: torch.tensor([1], device="lazyml:1"),
    lambda: torch.ones(1).to("lazyml:1"),
    lambda: torch.ones(1, device="lazyml").to("lazyml:1"),
    lambda: torch.zeros_like(torch.ones(1, device="lazyml"), device="lazyml:1"),
    lambda: torch.Generator("lazyml:1"),
    lambda: torch.UntypedStorage(1, device="lazyml:1"),
    lambda: torch.lazyml.set_device(1),
    lambda: torch.accelerator.set_device_index(1),
]


@pytest.mark.parametrize("make", ON_SECOND_DEVICE)
def test_a_second_device_is_refused(make):
    with pytest.raises(RuntimeError, match="no device lazyml:1"):
        make()


SPARSE = [
    lambda: torch.eye(2).to_sparse().to("lazyml"),
    lambda: torch.eye(2).to_sparse_csr().to("lazyml"),
    lambda: torch.eye(2, device="lazyml").to_sparse(),
    lambda: torch.zeros(2, layout=torch.sparse_coo, device="lazyml"),
    lambda: torch.sparse_coo_tensor([[0]], [1.0], device="lazyml"),
    lambda: torch.ones(2, 2, device="lazyml").copy_(torch.eye(2).to_sparse()),
]


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("make", SPARSE)
def test_sparse_tensors_are_refused(make):
    with pytest.raises((NotImplementedError, RuntimeError), match=r"(?i)sparse"):
        make()


def test_seeds_and_states_repeat_draws():
    torch.manual_seed(5)
    first, state, second = draw(), torch.lazyml.get_rng_state(), draw()
    assert first != second and torch.lazyml.initial_seed() == 5
    torch.lazyml.set_rng_state(state.to("lazyml"))
    assert draw() == second
    torch.lazyml.manual_seed_all(5)
    assert draw() == first


def test_draws_leave_the_cpus_generator_alone():
    state = torch.get_rng_state()
    draw()
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("options", [{}, {"devices": [DEVICE]}, {"device_type": "lazyml"}])
def test_fork_rng_restores_both_generators(options):
    with torch.random.fork_rng(**options):
        inside = draw(), torch.rand(1)
    assert (draw(), torch.rand(1)) == inside


def test_a_generator_of_the_device_has_a_stream_of_its_own():
    generator = torch.Generator(device="lazyml").manual_seed(3)
    state = torch.lazyml.get_rng_state()
    twins = generator.clone_state(), copy.deepcopy(generator), pickle.loads(pickle.dumps(generator))
    first = draw(generator=generator)
    assert first != draw(generator=generator)
    for twin in twins:
        assert isinstance(twin, torch.Generator) and twin.device == DEVICE
        assert draw(generator=twin) == first
    assert torch.equal(state, torch.lazyml.get_rng_state())


def test_the_default_device_can_be_ours():
    torch.set_default_device("lazyml")
    try:
        layer = torch.nn.Linear(2, 2)
        x = torch.tensor([1.0, 2.0]) + torch.randn(2) * 0
        layer(x).sum().backward()
        torch.optim.AdamW(layer.parameters()).step()
        assert copy.deepcopy(layer).weight.device == DEVICE
        assert layer.weight.grad.tolist() == [[1, 2], [1, 2]]
    finally:
        torch.set_default_device(None)


@pytest.mark.parametrize("data", [1.5, [], [[1, 2]], [True], [1j], np.arange(3, dtype=np.int16)])
def test_tensors_are_made_from_data_and_printed(data):
    x, expected = torch.tensor(data, device="lazyml"), torch.tensor(data)
    assert (x.tolist(), x.dtype) == (expected.tolist(), expected.dtype)
    words = [repr(y).replace(", device='lazyml:0'", "").split() for y in (x, expected)]
    assert words[0] == words[1] and "lazyml:0" in repr(x)


def test_a_large_tensor_prints_as_on_the_cpu():
    x = torch.linspace(-3, 3, 4000).view(40, 100)
    assert repr(x.to("lazyml")).startswith(repr(x)[:-1])
    assert f"{x.to('lazyml')[0, 0]:.1f}" == "-3.0"


@pytest.mark.parametrize("workers", [0, 1])
def test_a_data_loader_pins_and_forks(workers):
    data = torch.arange(8.0)
    pending = data.to("lazyml") * 2
    loader = DataLoader(data, 4, num_workers=workers, pin_memory=True)
    batches = [batch.to("lazyml", non_blocking=True) for batch in loader]
    assert_close((torch.cat(batches) + pending).to("cpu", non_blocking=True), 3 * data)


def test_nothing_asks_for_the_allocator_of_pinned_memory():
    storage = torch.ones(1, dtype=torch.uint8, device="lazyml").untyped_storage()
    assert storage.to(device="cpu", non_blocking=True).tolist() == [1]
    assert torch._C._accelerator_emptyHostCache() is None


def test_pinning_copies():
    x = torch.zeros(2)
    assert x.pin_memory().add_(1).tolist() == [1, 1] and x.tolist() == [0, 0]


def test_the_default_lazyml_device_decides_where_tensors_are(vulkan):
    x = torch.ones(2, device="lazyml")
    with lm.default_device("numpy"):
        assert lazyml.torch.as_lazyml(x + 1).device is vulkan
