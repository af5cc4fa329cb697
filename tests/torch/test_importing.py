import ast
import pickle
import sys
from pathlib import Path

import pytest
import torch

import lazyml as lm
import lazyml.torch
from lazyml.torch import releases, self_test
from lazyml.torch.private import native, neighbour, registration
from tests.support.processes import run_script

PACKAGE = Path(lazyml.torch.__file__).parent


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_uses(source):
    kinds = (
        torch.Tensor,
        torch.UntypedStorage,
        torch.fx.Node,
        torch.nn.Module,
        torch.ops.aten.mm.out,
    )
    theirs = {name for kind in kinds for name in dir(kind)} - set(dir(lm.Tensor))
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{x.name}".strip(".") for x in node.names]
        elif isinstance(node, ast.Attribute):
            paths = [text := ast.unparse(node)]
            is_patch = isinstance(node.ctx, ast.Store) and text.startswith("torch.")
            is_member = is_private(node.attr) and node.attr in theirs
            if is_patch or (is_member and not text.startswith(("self.", "aten.", "torch.ops."))):
                yield text
        else:
            continue
        for path in paths:
            parts = path.split(".")
            if parts[0] == "torch" and parts[1:2] != ["ops"] and any(map(is_private, parts)):
                yield path


@pytest.mark.parametrize(
    "source",
    ["torch._C.f()", "from torch.a import _b", "import torch._a", "x._base", "torch.a = 1"],
)
def test_a_private_use_is_recognised(source):
    assert list(private_uses(source))


def test_only_the_private_package_uses_pytorchs_private_names():
    files = [x for x in PACKAGE.rglob("*.py") if x.parent.name != "private"]
    assert [(x.name, use) for x in files for use in private_uses(x.read_text())] == []


@pytest.mark.parametrize("step", [x for x in self_test.STEPS if x is not self_test.compiling])
def test_each_step_of_the_self_test_passes(step):
    assert step() is None


@pytest.mark.slow
def test_an_untested_release_is_used_if_it_passes(monkeypatch, tmp_path):
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    monkeypatch.setenv("LAZYML_CACHE_DIR", str(tmp_path))
    for _ in range(2):
        with pytest.warns(UserWarning, match=r"2\.11 to 2\.13\. 2\.99\.0 passes its self-test"):
            releases.require_usable_torch()
        monkeypatch.setattr(releases, "self_test_failure", lambda: "it was run again")


def test_an_untested_release_that_crashes_is_refused(monkeypatch, tmp_path):
    (tmp_path / "torch.py").write_text("import os, sys\nprint('no', file=sys.stderr)\nos._exit(9)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(torch, "__version__", "2.1.0")
    with pytest.raises(ImportError, match=r"2\.1\.0 fails .* importing ended with status 9 \(no\)"):
        releases.require_usable_torch()


def test_a_missing_pytorch_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ModuleNotFoundError, match=r"lazyml\[torch\]"):
        releases.require_usable_torch()


def test_the_holder_of_the_one_place_is_named(monkeypatch):
    monkeypatch.setattr(torch._C, "_get_privateuse1_backend_name", lambda: "npu")
    with pytest.raises(ImportError, match="'npu' has taken it"):
        registration.require_free_place()


def test_the_cpus_generators_are_what_they_were():
    class Own(torch.Generator):
        pass

    generator = torch.Generator().manual_seed(1)
    assert type(generator) is torch._C.Generator and generator.device.type == "cpu"
    assert all(isinstance(x, torch.Generator) for x in (generator, torch.default_generator, Own()))
    assert not isinstance(generator, Own) and not isinstance(1, torch.Generator | None)
    assert b"lazyml" not in (data := pickle.dumps(generator))
    assert torch.equal(pickle.loads(data).get_state(), generator.get_state())


def draw_in_script():
    generator = torch.Generator()
    generator.manual_seed(1)
    return torch.rand(2, generator=generator)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_still_knows_generators():
    assert torch.equal(torch.jit.script(draw_in_script)(), draw_in_script())


@pytest.mark.slow
@pytest.mark.parametrize("place", ["cpu", "lazyml"])
def test_compiled_code_may_use_generators_and_the_device_module(place):
    def function(x):
        with torch.random.fork_rng():
            generator = torch.Generator(x.device).manual_seed(1)
            y = x + torch.rand(2, generator=generator, device=x.device)
        torch.accelerator.synchronize()
        return y.nonzero() + y

    x = torch.ones(2, device=place)
    assert torch.equal(torch.compile(function, backend="aot_eager")(x), function(x))


@pytest.mark.skipif(torch.cuda.is_available(), reason="it would move the module to CUDA")
@pytest.mark.parametrize("place", ["cpu", "lazyml"])
def test_data_parallel_calls_its_module_where_it_is(place):
    layer, x = torch.nn.Linear(2, 2, device=place), torch.ones(1, 2, device=place)
    assert torch.equal(torch.nn.DataParallel(layer)(x), layer(x))


@pytest.mark.skipif(not native.IS_POSSIBLE, reason="only for Linux on x86-64")
def test_the_builds_own_accelerator_gets_its_place_back_for_a_while():
    with neighbour.as_accelerator():
        with neighbour.as_accelerator():
            pass
        inside = torch.accelerator.current_accelerator() or torch.device("cpu")
    assert inside.type == neighbour.device.type
    assert torch.accelerator.current_accelerator().type == "lazyml"


ON_THE_CPU = """
import copy, io, threading, torch
from torch.utils.checkpoint import checkpoint

def observe():
    torch.manual_seed(0)
    seen, file = [], io.BytesIO()
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())
    model[0].weight.register_hook(lambda _: seen.append(threading.current_thread().name))
    optimizer = torch.optim.AdamW(model.parameters())
    for x in torch.utils.data.DataLoader(torch.randn(4, 4), 2, shuffle=True, num_workers=1):
        with torch.autocast("cpu"), torch.random.fork_rng():
            y = checkpoint(model, x, use_reentrant=False)
        y.sum().backward()
        optimizer.step()
        seen += y.dtype, x.is_pinned(), np.from_dlpack(x).tolist()
    torch.save(copy.deepcopy(model).share_memory().state_dict(), file)
    store = torch.distributed.FileStore(os.path.join(os.environ["FOLDER"], str(len(runs))), 1)
    torch.distributed.init_process_group(store=store, rank=0, world_size=1, backend=BACKEND)
    torch.distributed.all_reduce(x)
    torch.distributed.barrier()
    if runs:
        assert not lazyml.runtime.registry.opened_devices()
        assert torch.cuda.is_initialized() == had_cuda
        try:
            torch.distributed.all_reduce(x.to("lazyml"))
        except RuntimeError as error:
            print(error)
    torch.distributed.destroy_process_group()
    return seen, torch.load(io.BytesIO(file.getvalue()))["0.weight"].tolist(), torch.rand(1).item()

runs, BACKEND = [], "gloo" if torch.backends.cuda.is_built() else None
runs.append(observe())
had_cuda = torch.cuda.is_initialized()  # `fork_rng` starts it where there is a card
import lazyml.torch
assert observe() == runs[0]
"""


@pytest.mark.slow
def test_importing_changes_nothing_on_the_cpu_and_opens_no_device(tmp_path):
    output, _ = run_script(ON_THE_CPU, FOLDER=str(tmp_path), GLOO_SOCKET_IFNAME="lo")
    assert "device type lazyml" in output
