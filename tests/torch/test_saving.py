import copy
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lazyml.torch
from lazyml.torch import private
from lazyml.torch.aten.refusals import READ_HOST_MEMORY
from lazyml.torch.table import operators

DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64]


def state(device):
    base = torch.arange(12.0).view(3, 4).to(device)
    others = {str(x): torch.arange(3).to(x).to(device) for x in DTYPES}
    extremes = {"empty": torch.ones(0, 2).to(device), "number": torch.tensor(2.0).to(device)}
    return {"base": base, "view": base.t()[1:], "pending": base.t() * 2, **others, **extremes}


def require_state(loaded, device):
    assert {x.device.type for x in loaded.values()} == {device}
    expected = state("cpu")
    for each in (loaded, expected):
        each["view"].add_(1)
    assert_close(loaded, expected, check_device=False, check_stride=True)


@pytest.mark.parametrize("form", ["zip", "mmap", "legacy"])
@pytest.mark.parametrize("route", [("lazyml", None), ("lazyml", "cpu"), ("cpu", "lazyml")])
def test_a_file_keeps_values_layouts_and_sharing(tmp_path, route, form):
    source, target = route
    torch.save(state(source), tmp_path / "x", _use_new_zipfile_serialization=form != "legacy")
    loaded = torch.load(tmp_path / "x", target, weights_only=True, mmap=form == "mmap")
    require_state(loaded, target or source)


def test_a_file_is_read_on_each_back_end(device):
    file, x = io.BytesIO(), torch.tensor([1.5, -0.0, torch.nan, 1e-40, 3])
    torch.save([x.to("lazyml"), x.bfloat16().to("lazyml")], file)
    file.seek(0)
    for loaded in torch.load(file):
        assert lazyml.torch.as_lazyml(loaded).device is device
        assert torch.equal(loaded.cpu().view(torch.uint8), x.to(loaded.dtype).view(torch.uint8))


def test_a_deep_copy_keeps_sharing_and_leaves_the_original():
    original = state("lazyml")
    require_state(copy.deepcopy(original), "lazyml")
    require_state(original, "lazyml")


@pytest.mark.parametrize("dumps", [pickle.dumps, ForkingPickler.dumps])
def test_a_module_is_pickled(dumps):
    layer = nn.Linear(2, 3).to("lazyml")
    restored = pickle.loads(dumps(layer))
    assert type(restored.weight) is nn.Parameter and restored.weight.requires_grad
    assert_close(restored.state_dict(), layer.state_dict())


@pytest.mark.parametrize("device", ["lazyml", "lazyml:0", 0, torch.device("lazyml")])
def test_safetensors_saves_and_loads(tmp_path, device):
    import safetensors.torch

    tensors = {name: x.contiguous() for name, x in state("lazyml").items()}
    safetensors.torch.save_file(tensors, tmp_path / "x")
    assert_close(safetensors.torch.load_file(tmp_path / "x", device=device), tensors)
    with safetensors.safe_open(tmp_path / "x", "pt", device) as file:
        assert_close(file.get_slice("base")[1:], tensors["base"][1:])


def test_safetensors_sees_shared_storages():
    from safetensors.torch import save

    with pytest.raises(RuntimeError, match="share memory"):
        save({"a": (x := torch.ones(2, device="lazyml")), "b": x[1:]})


ON_STORAGES = {
    "read": lambda s: (s[3], s.tolist(), len(s), s.cpu().tolist(), s.new().nbytes()),
    "write": lambda s: s.__setitem__(2, 7),
    "write a slice": lambda s: s.__setitem__(slice(1, 3), 7),
    "fill": lambda s: s.fill_(1) is s,
    "swap": lambda s: s.byteswap(torch.float32),
    "clone": lambda s: s.clone().fill_(0).device == s.device,
    "copy from the host": lambda s: s.copy_(torch.UntypedStorage(range(8))) is s,
    "copy": lambda s: s.copy_(torch.UntypedStorage(list(range(8)), device=s.device)) is s,
    "copy to the host": lambda s: torch.UntypedStorage(8).copy_(s).tolist(),
    "same size": lambda s: s.resize_(8) is s,
    "convert": lambda s: s.float().tolist(),
    "typed": lambda s: torch.TypedStorage(wrap_storage=s, dtype=torch.int32).fill_(5).tolist(),
}


@pytest.mark.filterwarnings("ignore:TypedStorage")
@pytest.mark.parametrize("name", ON_STORAGES)
def test_storages_behave_as_on_the_cpu(name):
    results = []
    for device in ("lazyml", "cpu"):
        x = torch.tensor([1.0, 2.0], device=device)
        results.append((ON_STORAGES[name](x.untyped_storage()), x.tolist()))
    assert results[0] == results[1]


def test_a_view_is_not_left_behind_when_its_base_grows():
    view = (x := torch.zeros(2, device="lazyml") + 1)[1:]
    assert x.resize_(4)[:2].add_(1).tolist() == [2, 2]
    if private.swap_extents:
        assert view.tolist() == [2] and view.untyped_storage().nbytes() == 16
    else:
        with pytest.raises(RuntimeError, match="resized"):
            view + 1


REFUSED = {
    "numpy": (lambda x: x.numpy(), TypeError),
    "__array__": (np.asarray, TypeError),
    "__cuda_array_interface__": (lambda x: x.__cuda_array_interface__, AttributeError),
    "numpy.from_dlpack": (np.from_dlpack, BufferError),
    "torch.from_dlpack": (torch.from_dlpack, BufferError),
    "to_dlpack": (lambda x: torch.utils.dlpack.to_dlpack(x), BufferError),
    "torch.to_dlpack": (lambda x: torch.to_dlpack(x), BufferError),
    "versioned DLPack": (lambda x: x.__dlpack__(max_version=(1, 0)), BufferError),
    "DLPack without a copy": (lambda x: x.__dlpack__(dl_device=(1, 0), copy=False), BufferError),
    "frombuffer": (lambda x: torch.frombuffer(x, dtype=torch.uint8), ValueError),
    "share_memory_": (lambda x: x.share_memory_(), RuntimeError),
    "slice of a storage": (lambda x: x.untyped_storage()[1:], NotImplementedError),
    "resized storage": (lambda x: x.untyped_storage().resize_(0), NotImplementedError),
    "storage under a CPU tensor": (lambda x: torch.ones(2).set_(x.untyped_storage()), RuntimeError),
    "packing": (torch.fbgemm_pack_gemm_matrix_fp16, NotImplementedError),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_needs_an_address_refuses(name):
    use, error = REFUSED[name]
    with pytest.raises(error):
        use(torch.ones(2, 2, device="lazyml"))


def test_operators_that_read_host_memory_have_a_kernel_that_refuses():
    for op in operators(READ_HOST_MEMORY):
        assert torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "PrivateUse1")


def test_copies_to_the_host_are_given_on_request():
    x = torch.arange(4.0, device="lazyml").view(2, 2).t()
    assert x.numpy(force=True).tolist() == x.tolist()
    assert torch.from_dlpack(x.__dlpack__(dl_device=(1, 0))).tolist() == x.tolist()
    assert torch.asarray(x, device="cpu").tolist() == x.tolist()
    assert torch.asarray(x).data_ptr() == x.data_ptr()


def test_addresses_tell_tensors_apart_and_are_no_host_memory():
    x, y = torch.ones(4, device="lazyml"), torch.ones(4, device="lazyml")
    assert x[1:].data_ptr() == x.data_ptr() + 4
    assert abs(x.data_ptr() - y.data_ptr()) >= 16 and x.data_ptr() >= 1 << 57


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_module_is_traced_saved_and_loaded():
    layer, x = nn.Linear(2, 2).to("lazyml"), torch.ones(1, 2, device="lazyml")
    traced, file = torch.jit.trace(layer, x), io.BytesIO()
    assert_close(traced(x + 1), layer(x + 1))
    torch.jit.save(traced, file)
    for device in ("cpu", "lazyml"):
        loaded = torch.jit.load(io.BytesIO(file.getvalue()), device)
        assert_close(loaded(x.to(device)), layer(x), check_device=False)


@pytest.mark.slow
def test_pytorchs_profiler_lists_our_operators():
    x = torch.ones(2, 2, device="lazyml", requires_grad=True)
    with torch.profiler.profile(record_shapes=True, profile_memory=True) as profile:
        (x @ x).sum().backward()
    assert "aten::mm" in {event.name for event in profile.events()}
