import lazyml as lm
from lazyml.cli import main
from lazyml.runtime import registry
from tests.support.processes import run_script
from tests.support.wrong_kernels import miscompile


def test_a_sound_device_is_described_and_passes(device, capsys):
    if device is lm.get_device(str(device)):  # not a variant with low limits
        assert main(["doctor", str(device)]) == 0
        output = capsys.readouterr().out
        assert device.info.model in output and "FAILED" not in output
        assert ("compiler" in output) == (device.info.backend == "vulkan")


def test_a_wrong_kernel_is_caught(vulkan, monkeypatch, capsys):
    own = registry.backend_module("vulkan").open_device(vulkan.info)
    monkeypatch.setattr(lm, "get_device", lambda name: own)
    miscompile(monkeypatch, "multiply")
    assert main(["doctor", "vulkan"]) == 1
    output = capsys.readouterr().out
    assert "FAILED elementary functions" in output and "FAILED float32 matmul" not in output


def test_it_says_what_to_install_for_each_missing_back_end():
    script = """
        from lazyml.cli import main
        sys.modules.update(dict.fromkeys(["vulkan", "pyopencl", "wgpu", "cuda"]))
        assert main(["doctor"]) == 0
    """
    output, _ = run_script(script)
    assert all(name in output for name in ("pyopencl", "wgpu", "cuda-bindings"))
    assert "lazyml[" not in output
    assert "vulkan: none" in output and output.endswith("1 of 1 devices work.\n")
