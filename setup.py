"""The core's dependencies. All else about the package is in pyproject.toml.

They depend on which wheels the installing Python accepts, and environment markers cannot say that.
None of them tells the version of glibc, and `platform_release` is no version number on Linux.
So a wheel that is built here may not install on an older system of the same kind.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from packaging import markers, tags

EVERYWHERE = [
    "numpy>=1.26.1",  # the first that opens pickles from NumPy 2
    "numpy>=2; sys_platform == 'win32'",  # before that, its default integer has 32 bits there
    "ml_dtypes>=0.4",
    "vulkan==1.3.275.*",  # runtime/vulkan/loader.py reads one of its private files
    "graphviz>=0.20",
    "platformdirs>=3",
    "safetensors>=0.4.1",  # the first that reads bfloat16 into NumPy
]

#: slangpy's wheels carry glslang, so that pip alone gives a GLSL compiler. It has no source
#: package. Older releases reach older systems, and pip takes the newest that fits.
SLANGPY = "slangpy>=0.30,<0.50"
#: The oldest platforms that some release has wheels for, each with the newest CPython 3 among them.
SLANGPY_WHEELS = {
    "manylinux_2_27_x86_64": 13,
    "manylinux_2_34_x86_64": 14,
    "manylinux_2_34_aarch64": 14,
    "macosx_14_0_arm64": 13,
    "macosx_26_0_arm64": 14,
    "win_amd64": 14,
}

#: The CPU back end's compiler. For the oldest platforms with wheels: the releases that have them,
#: and the oldest and newest CPython 3. Without a wheel, pip would try to build it against LLVM.
LLVMLITE_WHEELS = {
    **dict.fromkeys(
        ["manylinux_2_27_x86_64", "manylinux_2_27_aarch64", "macosx_12_0_arm64", "win_amd64"],
        (">=0.45", 10, 15),
    ),
    "macosx_10_15_x86_64": (">=0.45,<0.46", 10, 13),
    "win_arm64": (">=0.50", 12, 15),
}


def dependencies(accepted: Iterable[tags.Tag], system: str, machine: str) -> list[str]:
    """For a Python that accepts these tags, and has this `sys_platform` and `platform_machine`."""
    pairs = {(tag.abi, tag.platform) for tag in accepted}

    def platforms(abis: str) -> set[str]:  # PyPy and free-threaded CPython have ABIs of their own
        return {platform for abi, platform in pairs if re.fullmatch(abis, abi)}

    # The markers let a wheel or a lock file from here install on other kinds of system.
    here = f"sys_platform == '{system}' and platform_machine == '{machine}'"
    required = list(EVERYWHERE)
    if minors := [SLANGPY_WHEELS[name] for name in platforms(r"cp3\d+") & SLANGPY_WHEELS.keys()]:
        required.append(f"{SLANGPY}; {here} and python_version <= '3.{max(minors)}'")
    for name in platforms(r"cp3\d+|cp31[45]t") & LLVMLITE_WHEELS.keys():
        releases, oldest, newest = LLVMLITE_WHEELS[name]
        pythons = f"python_version >= '3.{oldest}' and python_version <= '3.{newest}'"
        required.append(f"llvmlite{releases}; {here} and {pythons}")
    return required


if __name__ == "__main__":
    import setuptools

    host = markers.default_environment()
    setuptools.setup(
        install_requires=dependencies(
            tags.sys_tags(), host["sys_platform"], host["platform_machine"]
        )
    )
