"""What users install: a wheel or a git URL, with pip alone, outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support.processes import ROOT, run_script

FIRST_EXAMPLE = """
import numpy as np
import lazyml as lm
import lazyml.nn.functional as F

a, b = np.random.rand(512, 256), np.random.rand(256, 128)
y = F.relu(lm.asarray(a) @ lm.asarray(b)) * 2 + 1
lm.visualize(y, path="y.svg")
np.testing.assert_allclose(y.numpy(), a @ b * 2 + 1, rtol=1e-5)
print(y.device, lm.__file__)
"""


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["LAZYML_BACKEND"] = "vulkan"
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_every_folder_of_source_is_a_listed_package():
    listed = re.search(
        r"^packages = \[\n(.*?)\]", (ROOT / "pyproject.toml").read_text(), re.M | re.S
    )
    found = {
        ".".join(("lazyml", *path.parent.relative_to(ROOT).parts)).replace(
            "lazyml.lazyml", "lazyml"
        )
        for top in ("lazyml", "codegen", "runtime")
        for path in (ROOT / top).rglob("*.py")
    }
    assert found == set(re.findall(r'"(.+)"', listed[1]))


def test_importing_loads_no_driver_and_no_extra():
    heavy = {"vulkan", "slangpy", "pyopencl", "wgpu", "cuda", "torch", "onnx", "gguf", "mpi4py"}
    heavy |= {"ml_dtypes", "safetensors", "lazyml.codegen"}  # slow to import
    assert run_script(f"print(sorted({heavy} & sys.modules.keys()))")[0] == "[]\n"


def test_names_that_load_at_their_first_use_are_listed_and_reachable():
    script = """
        print(sorted({*lm.__all__, "io"} - {*dir(lm)}))
        print(lm.io.load is lm.load, callable(lm.schedule), callable(lm.custom_kernel))
    """
    assert run_script(script)[0] == "[]\nTrue True True\n"


@pytest.mark.slow
def test_a_wheel_and_a_git_url_install_and_run_outside_the_checkout(vulkan, tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    source, work, python = tmp_path / "source", tmp_path / "work", tmp_path / "venv/bin/python"
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, source / name, follow_symlinks=False)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@localhost")
    for arguments in (("init",), ("add", "."), ("commit", "-m", "The tree under test")):
        run(*git, *arguments, cwd=source)

    run(sys.executable, "-m", "build", "--outdir", tmp_path, cwd=source)  # by way of an sdist
    (wheel,) = tmp_path.glob("*.whl")
    packed = set(zipfile.ZipFile(wheel).namelist())
    assert {name.split("/")[0] for name in packed if ".dist-info" not in name} == {"lazyml"}
    assert {
        path.relative_to(source).as_posix().removeprefix("lazyml/")
        for top in ("lazyml", "codegen", "runtime")
        for path in (source / top).rglob("*")
        if path.is_file()
    } == {name.removeprefix("lazyml/") for name in packed if name.startswith("lazyml/")}

    run(sys.executable, "-m", "venv", tmp_path / "venv", cwd=tmp_path)
    work.mkdir()
    for name in ("runtime.py", "codegen.py"):
        (work / name).write_text("raise SystemExit('a file of the user was imported')")
    for target in (wheel, f"git+{source.as_uri()}"):
        run(python, "-m", "pip", "install", "--no-compile", target, cwd=work)
        device, location = run(python, "-c", FIRST_EXAMPLE, cwd=work).split()
        assert device.startswith("vulkan:") and location.startswith(str(tmp_path / "venv"))
        assert "<svg" in (work / "y.svg").read_text()
        assert "vulkan:0" in run(python.with_name("lazyml"), "devices", cwd=work)
        run(python, "-m", "pip", "uninstall", "--yes", "lazyml", cwd=work)
