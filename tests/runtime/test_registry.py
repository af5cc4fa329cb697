"""Which device is chosen, and what is said when there is none."""

import copy
import itertools
import pickle
import types

import pytest

import lazyml as lm
from lazyml.runtime import registry
from lazyml.runtime.device import KINDS, DeviceInfo
from lazyml.runtime.numpy.device import NumpyDevice
from lazyml.runtime.vulkan import advice
from tests.support.processes import run_script


@pytest.fixture
def machine(monkeypatch):
    """Call it with the kinds of device that each back end is to find.

    The kinds "broken" and "no compiler" stand for discrete GPUs that do not open.
    """
    real = registry.backend_module
    for name in ("discover", "_named", "_automatic"):
        function = getattr(registry, name).__wrapped__
        monkeypatch.setattr(registry, name, function)
    monkeypatch.delenv("LAZYML_BACKEND")

    def open_device(info):
        if info.model == "broken":
            raise lm.DeviceError("initialisation failed")
        if info.model == "no compiler":
            raise lm.NoDeviceError("no GLSL compiler was found. Install one")
        return NumpyDevice(info)

    def install(**kinds):
        def discover(backend):
            if backend not in kinds:
                raise lm.NoDeviceError("no driver was found. Install one")
            return [
                DeviceInfo(backend, index, kind, kind if kind in KINDS else "discrete")
                for index, kind in enumerate(kinds[backend])
            ]

        def module(name):
            fake = types.SimpleNamespace(discover=lambda: discover(name), open_device=open_device)
            return real(name) if name == "numpy" else fake

        monkeypatch.setattr(registry, "backend_module", module)
        monkeypatch.setattr(registry, "_opened", {})
        monkeypatch.setattr(registry, "_loaded", {})

    return install


@pytest.mark.parametrize(
    "kinds", list(itertools.permutations(["software", "integrated", "discrete"]))
)
def test_the_discrete_device_wins_in_any_order(machine, kinds):
    machine(vulkan=kinds)
    assert lm.get_device().info.kind == lm.get_device("vulkan").info.kind == "discrete"


@pytest.mark.parametrize(("turn", "index"), [(0, 1), (1, 3), (2, 1)])
def test_the_ranks_of_a_machine_take_turns_among_its_best_gpus(machine, monkeypatch, turn, index):
    machine(vulkan=["integrated", "discrete", "software", "discrete"])
    monkeypatch.setattr(registry, "_turn", turn)
    assert lm.get_device() == lm.get_device("vulkan") == f"vulkan:{index}"
    assert len(registry.opened_devices()) == 1
    assert lm.get_device("vulkan:0") == "vulkan:0"


def test_a_gpu_of_another_back_end_beats_a_software_driver(machine):
    machine(vulkan=["software"], opencl=["integrated"])
    assert lm.get_device() == "opencl:0"


def test_a_device_that_does_not_start_is_passed_over_unless_it_is_named(machine):
    machine(vulkan=["broken", "integrated"])
    assert lm.get_device() == "vulkan:1"
    assert [str(device) for device in lm.devices()] == ["vulkan:1", "numpy:0"]
    with pytest.raises(lm.NoDeviceError, match="does not start: initialisation failed"):
        lm.get_device("vulkan:0")


@pytest.mark.parametrize(
    ("others", "chosen"), [({"opencl": ["integrated"]}, "opencl:0"), ({}, "numpy:0")]
)
def test_a_gpu_without_a_shader_compiler_is_passed_over_with_a_warning(
    machine, caplog, others, chosen
):
    machine(vulkan=["no compiler"], **others)
    assert lm.get_device() == chosen
    (record,) = caplog.records
    assert "vulkan:0 does not start: no GLSL compiler was found" in record.message
    assert "lazyml doctor" in record.message
    with pytest.raises(lm.NoDeviceError, match="Install one"):
        lm.get_device("vulkan")


def test_a_gpu_that_starts_is_chosen_in_silence(machine, caplog):
    machine(opencl=["integrated"])
    assert lm.get_device() == "opencl:0" and not caplog.records


@pytest.mark.parametrize(
    ("others", "chosen", "words"),
    [({"cpu": ["software"]}, "cpu:0", "on the CPU"), ({}, "numpy:0", "cpu: no driver")],
)
def test_without_a_gpu_the_host_is_used_and_one_line_says_why(
    machine, caplog, others, chosen, words
):
    machine(vulkan=["software"], **others)
    assert lm.get_device() == lm.get_device("cpu") == chosen
    (record,) = caplog.records
    assert words in record.message
    assert "vulkan has only a software driver" in record.message


@pytest.mark.parametrize(
    ("value", "chosen"),
    [(" Vulkan ", "vulkan:1"), ("VULKAN:0", "vulkan:0"), ("numpy", "numpy:0"), (" ", "vulkan:1")],
)
def test_the_variable_names_a_device_in_any_case(machine, monkeypatch, value, chosen):
    machine(vulkan=["software", "discrete"])
    monkeypatch.setenv("LAZYML_BACKEND", value)
    assert lm.get_device() == chosen


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("opencl", "Install one"),
        ("vulkan:3", "vulkan has vulkan:0"),
        ("vulkan:x", "names no device"),
        ("metal", "Use one of vulkan"),
    ],
)
def test_a_named_device_that_is_missing_raises_and_never_falls_back(machine, name, message):
    machine(vulkan=["discrete"])
    with pytest.raises(lm.NoDeviceError, match=message):
        lm.get_device(name)


def test_a_device_is_pickled_as_its_name(device):
    saved = f"clazyml.runtime.registry\nget_device\n(V{device}\ntR.".encode()
    assert pickle.loads(saved) is pickle.loads(pickle.dumps(device)) is device
    assert copy.copy(device) is copy.deepcopy(device) is device


def test_a_machine_with_no_vulkan_driver_is_told_what_to_install(tmp_path):
    script = """
        try:
            lm.asarray([1.0])
        except lm.NoDeviceError as error:
            print(error)
    """
    absent = str(tmp_path / "absent.json")
    output, _ = run_script(
        script, LAZYML_BACKEND="vulkan", VK_ICD_FILENAMES=absent, VK_DRIVER_FILES=absent
    )
    assert advice.for_driver() in output
