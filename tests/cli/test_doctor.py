import dataclasses
import os
import re
import sys

import pytest

import lazyml as lm
from lazyml.cli import benchmark, examination, main
from lazyml.runtime import registry
from lazyml.runtime.vulkan import advice
from tests.support.processes import PYTHON_PATH
from tests.support.wrong_kernels import miscompile


@pytest.fixture
def in_each_process(monkeypatch, tmp_path):
    """Call it with lines for the doctor's processes to run as they start."""

    def install(*lines):
        (tmp_path / "sitecustomize.py").write_text("\n".join(["import os, sys", *lines]))
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), PYTHON_PATH]))

    return install


@pytest.fixture
def own_device(vulkan, monkeypatch):
    """A handle on the Vulkan device that the test may spoil. It is the one that is examined."""
    own = registry.backend_module("vulkan").open_device(vulkan.info)
    monkeypatch.setattr(lm, "get_device", lambda name: own)
    return own


def test_a_sound_device_is_described_and_passes(device, capsys):
    if device is lm.get_device(str(device)):  # not a variant with low limits
        assert main(["doctor", str(device)]) == 0
        output = capsys.readouterr().out
        assert device.info.model in output and "FAILED" not in output
        assert ("compiler" in output) == (device.info.backend in ("vulkan", "cpu"))
        assert "bandwidth" not in output


def test_a_wrong_kernel_is_caught(own_device, monkeypatch, capsys):
    miscompile(monkeypatch, "multiply")
    assert not examination.examine("vulkan", measure=False)
    output = capsys.readouterr().out
    assert "FAILED elementary functions" in output and "FAILED float32 matmul" not in output


def test_it_shows_what_kernels_are_sized_for(own_device, monkeypatch, capsys):
    limits = {"registers": 56, "workgroup_registers": 7168, "subgroup_size": 16}
    own_device.capabilities = dataclasses.replace(own_device.capabilities, **limits)
    monkeypatch.setattr(own_device.physical, "why_no_matrix_units", "they are slow")
    monkeypatch.setattr(examination, "self_test", lambda device: [])
    assert examination.examine("vulkan", measure=False)
    output = " ".join(capsys.readouterr().out.split())
    assert "subgroups 16 threads registers 56 a thread, 7168 a workgroup" in output
    assert "matrix units: they are slow" in output


def test_a_measurement_that_fails_does_not_stop_the_others(own_device, monkeypatch, capsys):
    measurements = {"first": lambda device: 1 / 0, "second": lambda device: "3 GB/s"}
    monkeypatch.setattr(examination, "MEASUREMENTS", measurements)
    monkeypatch.setattr(examination, "self_test", lambda device: [])
    assert not examination.examine("vulkan", measure=True)
    assert re.search(r"first +FAILED. ZeroDivisionError.*\n +second +3 GB", capsys.readouterr().out)


def test_it_says_what_to_install_for_each_missing_back_end(in_each_process, capsys):
    hidden = ["vulkan", "pyopencl", "wgpu", "cuda", "llvmlite"]
    in_each_process(f"sys.modules.update(dict.fromkeys({hidden}))")
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert all(name in output for name in ("pyopencl", "wgpu", "cuda-bindings", "llvmlite"))
    assert "lazyml[" not in output
    assert "vulkan: none" in output and output.endswith("1 of 1 devices work.\n")


@pytest.mark.parametrize("has_driver", [True, False])
def test_it_gives_the_command_for_a_missing_compiler(
    vulkan, in_each_process, monkeypatch, capsys, has_driver
):
    hidden = "from lazyml.runtime.vulkan import shaderc; shaderc._candidates = list"
    in_each_process(hidden)
    monkeypatch.setattr(registry, "BACKENDS", ["vulkan"])
    monkeypatch.delenv("LAZYML_SHADERC", raising=False)
    for variable in () if has_driver else ("VK_ICD_FILENAMES", "VK_DRIVER_FILES"):
        monkeypatch.setenv(variable, "absent.json")
    assert main(["doctor"]) == int(has_driver)
    output = capsys.readouterr().out
    assert advice.for_compiler() in output and (advice.for_driver() in output) != has_driver


@pytest.mark.parametrize("query", ["__init__", "capabilities"], ids=["listing", "opening"])
def test_it_survives_a_driver_that_crashes(vulkan, in_each_process, monkeypatch, capsys, query):
    monkeypatch.setattr(registry, "BACKENDS", ["vulkan", "numpy"])
    monkeypatch.delenv("LAZYML_MATRIX_UNITS", raising=False)
    in_each_process(
        "import ctypes, resource",
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))",
        "from lazyml.runtime.vulkan.physical import PhysicalDevice",
        f"PhysicalDevice.{query} = lambda *_: ctypes.string_at(0)",
    )
    assert main(["doctor"]) == 1
    output = capsys.readouterr().out
    crash = re.search(r"FAILED. It crashed with signal 11 .*try LAZYML_MATRIX_UNITS=0", output)
    assert crash and "NumPy on the host" in output[crash.end() :]


@pytest.mark.parametrize(("name", "setting"), [("vulkan", "off"), ("opencl", "")])
def test_matrix_units_are_not_blamed_where_they_were_not_asked_about(
    in_each_process, monkeypatch, capsys, name, setting
):
    in_each_process("os._exit(0)")
    monkeypatch.setenv("LAZYML_MATRIX_UNITS", setting)
    assert main(["doctor", name]) == 1
    output = capsys.readouterr().out
    assert "crashed with exit status 0" in output and "MATRIX_UNITS" not in output


def test_files_in_the_working_folder_are_not_imported(monkeypatch, tmp_path):
    for name in ("json.py", "numpy.py", "lazyml.py"):
        (tmp_path / name).write_text("raise SystemExit('a file of the user was imported')")
    monkeypatch.setattr(sys, "path", [os.path.abspath(folder) for folder in sys.path])
    monkeypatch.setenv("PYTHONPATH", "")
    monkeypatch.chdir(tmp_path)
    assert main(["doctor", "numpy"]) == 0


def test_a_report_has_measurements_and_names_nobody(
    vulkan, in_each_process, monkeypatch, tmp_path, capsys
):
    monkeypatch.setenv("LOGNAME", "quillon")
    monkeypatch.setattr("platform.node", lambda: "tarnhelm.example")
    monkeypatch.setenv("LAZYML_CACHE_DIR", str(tmp_path / "cache"))
    in_each_process(f"os.write(2, b'a driver: quillon@tarnhelm cannot read {tmp_path}/a.conf\\n')")
    assert main(["doctor", "--report", str(vulkan)]) == 0
    output = capsys.readouterr().out
    assert "a driver: <user>@<host> cannot read .../a.conf" in output
    assert "LAZYML_CACHE_DIR=<set>" in output and vulkan.info.model in output
    assert not re.search(r"(?<![\w.])/\w", output)
    for label in benchmark.MEASUREMENTS:
        figure = re.search(rf"^  {label} +([\d,.]+) (GB/s|GFLOP/s|us)", output, re.M)
        assert float(figure[1].replace(",", "")) > 0
