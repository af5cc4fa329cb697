"""Describe and test each device, and say what to install for those that are missing.

This process loads no driver. Each back end is searched, and each device examined, in a process of
its own, so that a driver's crash is one more finding.
"""

from __future__ import annotations

import argparse
import contextlib
import platform
import shutil
import sys
from collections.abc import Iterator

import numpy as np

import lazyml as lm
from lazyml.cli import privacy
from lazyml.runtime import disk_cache, registry, settings

#: The packages whose versions a report gives, where they are installed.
_PACKAGES = "vulkan cffi slangpy llvmlite ml_dtypes safetensors pyopencl wgpu cuda-bindings".split()


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("devices", metavar="DEVICE", nargs="*", help="default: all of them")
    parser.add_argument(
        "--report",
        action="store_true",
        help="also measure each device for a few seconds, and leave out names and folders, "
        "for pasting into a bug report. Nothing is sent anywhere",
    )


def run(arguments: argparse.Namespace) -> int:
    from lazyml.cli import examination, isolation

    def say(text: str) -> None:
        print(privacy.anonymous(text) if arguments.report else text, flush=True)

    for line in _about_this_system(arguments.report):
        say(line)
    names: list[str] = [*arguments.devices]
    results: list[bool] = []
    for backend in () if names else registry.BACKENDS:
        try:
            names += isolation.call(examination.find, [backend], say)
        except isolation.CrashError as error:
            say(f"\n{backend}: {_crash(backend, error)}")
            results.append(False)
    for name in names:
        say(f"\n{name}")
        try:
            results.append(isolation.call(examination.examine, [name, arguments.report], say))
        except isolation.CrashError as error:
            say(f"  {_crash(name, error)}")
            results.append(False)
    say(f"\n{results.count(True)} of {len(results)} devices work.")
    return int(not all(results))


def _about_this_system(report: bool) -> Iterator[str]:
    versions = f"Python {platform.python_version()}, NumPy {np.__version__}"
    yield f"lazyml {lm.__version__}, {versions}, {platform.platform()}"
    if report:
        yield f"Packages: {', '.join(_package_versions())}"
        yield f"Settings: {' '.join(privacy.settings()) or 'none'}"
        return
    yield f"Compiled kernels are kept in {disk_cache.folder()}"
    if not shutil.which("dot"):
        yield f"Drawing to .svg and .png needs Graphviz: {_graphviz()}. .html does not."


def _crash(name: str, error: Exception) -> str:
    advice = "Update the driver, or choose another device with LAZYML_BACKEND"
    is_off = settings.text("MATRIX_UNITS") and not settings.level("MATRIX_UNITS")
    if name.strip().lower().startswith("vulkan") and not is_off:
        advice = "Some drivers crash when asked about matrix units: try LAZYML_MATRIX_UNITS=0"
    return f"FAILED. It crashed with {error}. {advice}"


def _graphviz() -> str:
    commands = {"darwin": "`brew install graphviz`", "win32": "`winget install Graphviz.Graphviz`"}
    return commands.get(sys.platform, "install your system's package `graphviz`")


def _package_versions() -> Iterator[str]:
    from importlib import metadata

    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            yield f"{name} {metadata.version(name)}"
