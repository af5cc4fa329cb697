"""The core's dependencies have wheels on every system that the README names."""

import runpy
import subprocess
import sys
from typing import NamedTuple

import pytest
from packaging import tags
from packaging.requirements import Requirement

from tests.support.processes import ROOT

dependencies = runpy.run_path(str(ROOT / "setup.py"))["dependencies"]
PYTHONS = ("3.10", "3.11", "3.12", "3.13", "3.14")

LINUX = "manylinux_2_17_x86_64 manylinux_2_17_aarch64"
LINUX_2_27 = "manylinux_2_27_x86_64 manylinux_2_27_aarch64"
LINUX_2_34 = "manylinux_2_34_x86_64 manylinux_2_34_aarch64"
MACOS = "macosx_10_15_x86_64 macosx_11_0_arm64"
#: Some published wheels: the package, its version, the Pythons, and platforms that they suit.
WHEELS = [
    ("numpy", "2.2.6", PYTHONS[:-1], f"{LINUX} {MACOS} win_amd64"),
    ("numpy", "2.3.5", PYTHONS[1:], f"{LINUX_2_27} {MACOS} win_amd64 win_arm64"),
    ("ml_dtypes", "0.7.0", PYTHONS, f"{LINUX_2_27} macosx_10_15_universal2 win_amd64"),
    ("ml_dtypes", "0.7.0", PYTHONS[1:], "win_arm64"),
    ("cffi", "2.1.1", PYTHONS, f"{LINUX} {MACOS} win_amd64"),
    ("cffi", "2.1.1", PYTHONS[1:], "win_arm64"),
    ("safetensors", "0.8.0", PYTHONS, f"{LINUX} {MACOS} win_amd64 win_arm64"),
    ("slangpy", "0.30.0", PYTHONS[:-1], "manylinux_2_27_x86_64 macosx_14_0_arm64 win_amd64"),
    ("slangpy", "0.43.1", PYTHONS, f"{LINUX_2_34} macosx_26_0_arm64 win_amd64"),
    ("llvmlite", "0.45.1", PYTHONS[:-1], "macosx_10_15_x86_64"),
    ("llvmlite", "0.50.0", PYTHONS, f"{LINUX_2_27} macosx_12_0_arm64 win_amd64"),
    ("llvmlite", "0.50.0", PYTHONS[2:], "win_arm64"),
    ("vulkan", "1.3.275.1", PYTHONS, "any"),
    ("graphviz", "0.21", PYTHONS, "any"),
    ("platformdirs", "4.4.0", PYTHONS, "any"),
]


class System(NamedTuple):
    sys_platform: str
    machine: str
    #: Of glibc or macOS.
    version: tuple[int, int] | None
    #: The Pythons for which pip brings a shader compiler, as the README says.
    with_compiler: tuple[str, ...]
    #: The Pythons for which NumPy has wheels.
    pythons: tuple[str, ...] = PYTHONS

    def __str__(self):
        return self.platforms()[0]

    def platforms(self):
        if self.sys_platform == "darwin":
            return list(tags.mac_platforms(self.version, self.machine))
        if self.sys_platform == "win32":
            return [f"win_{self.machine.lower()}"]
        return [f"manylinux_2_{minor}_{self.machine}" for minor in range(self.version[1], 16, -1)]

    def requirements(self, python):
        version = tuple(map(int, python.rstrip("t").split(".")))
        accepted = tags.cpython_tags(version, [f"cp{python.replace('.', '')}"], self.platforms())
        return dependencies(accepted, self.sys_platform, self.machine)

    def applying(self, requirements, python):
        """The requirements whose markers hold here."""
        here = {"sys_platform": self.sys_platform, "platform_machine": self.machine}
        here["python_version"] = python.rstrip("t")
        parsed = map(Requirement, requirements)
        return [each for each in parsed if not each.marker or each.marker.evaluate(here)]

    def requires_slangpy(self, requirements, python):
        return any(each.name == "slangpy" for each in self.applying(requirements, python))

    def versions_with_wheels(self, name, python):
        accepted = {"any", *self.platforms()}
        return {
            version
            for package, version, pythons, platforms in WHEELS
            if package == name and python in pythons and accepted & {*platforms.split()}
        }

    def name_for_uv(self):
        machine = {"amd64": "x86_64", "arm64": "aarch64"}.get(self.machine.lower(), self.machine)
        if self.sys_platform == "linux":
            return f"{machine}-manylinux_2_{self.version[1]}"
        return f"{machine}-{'apple-darwin' if self.sys_platform == 'darwin' else 'pc-windows-msvc'}"


SYSTEMS = [
    System("linux", "x86_64", (2, 28), PYTHONS[:-1]),
    System("linux", "x86_64", (2, 34), PYTHONS),
    System("linux", "aarch64", (2, 28), ()),
    System("linux", "aarch64", (2, 34), PYTHONS),
    System("win32", "AMD64", None, PYTHONS),
    System("win32", "ARM64", None, (), PYTHONS[1:]),
    System("darwin", "x86_64", (13, 0), ()),
    System("darwin", "x86_64", (26, 0), ()),
    System("darwin", "arm64", (13, 0), ()),
    System("darwin", "arm64", (14, 0), PYTHONS[:-1]),
    System("darwin", "arm64", (15, 0), PYTHONS[:-1]),
    System("darwin", "arm64", (26, 0), PYTHONS),
]
for_each_system = pytest.mark.parametrize("system", SYSTEMS, ids=str)


@for_each_system
def test_each_dependency_has_a_wheel_in_a_version_that_is_allowed(system):
    for python in system.pythons:
        required = system.applying([*system.requirements(python), "cffi"], python)  # vulkan's
        for name in {each.name for each in required}:
            versions = system.versions_with_wheels(name, python)
            for each in required:
                if each.name == name:
                    versions = set(each.specifier.filter(versions))
            assert versions, f"{name} on Python {python}"


@for_each_system
def test_slangpy_is_required_exactly_where_it_has_a_wheel(system):
    for python in (*system.pythons, "3.14t", "3.15"):
        required = system.requires_slangpy(system.requirements(python), python)
        assert required == bool(system.versions_with_wheels("slangpy", python)), python
        assert required == (python in system.with_compiler), python


@for_each_system
def test_llvmlite_is_required_exactly_where_it_has_a_wheel(system):
    for python in system.pythons:
        names = {each.name for each in system.applying(system.requirements(python), python)}
        assert ("llvmlite" in names) == bool(system.versions_with_wheels("llvmlite", python))


def test_a_wheel_built_on_one_kind_of_system_does_not_require_slangpy_on_another():
    builder = SYSTEMS[1]
    built = builder.requirements("3.12")
    requiring = {system[:2] for system in SYSTEMS if system.requires_slangpy(built, "3.12")}
    assert requiring == {builder[:2]}


@for_each_system
def test_a_wheel_suits_every_python_of_the_system_that_built_it(system):
    assert len({tuple(system.requirements(python)) for python in PYTHONS}) == 1


def resolve(system, python, requirements, *options):
    """The versions that uv picks, by name, or its complaint. It reads only packages' metadata."""
    command = [sys.executable, "-m", "uv", "pip", "compile", "-", "--no-header", "--no-annotate"]
    command += ["--python", sys.executable, "--python-version", python]
    command += ["--python-platform", system.name_for_uv(), *options]
    with pytest.MonkeyPatch.context() as patch:
        if system.sys_platform == "darwin":
            patch.setenv("MACOSX_DEPLOYMENT_TARGET", f"{system.version[0]}.0")
        done = subprocess.run(
            command, input="\n".join(requirements), capture_output=True, text=True
        )
    return done.stderr if done.returncode else dict(x.split("==") for x in done.stdout.split())


@pytest.mark.slow
@for_each_system
def test_the_dependencies_resolve_to_wheels(system):
    for python in system.pythons:
        requirements = system.requirements(python)
        wheels = resolve(system, python, requirements, "--only-binary=:all:")
        assert isinstance(wheels, dict), (python, wheels)
        assert {"numpy", "cffi"} <= wheels.keys()
        assert ("slangpy" in wheels) == (python in system.with_compiler), python
        # Left to itself, pip prefers a newer release even if it must compile it.
        assert resolve(system, python, requirements) == wheels, python
