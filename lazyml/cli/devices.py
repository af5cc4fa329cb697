"""List the devices, and mark the one that is used by default."""

from __future__ import annotations

import argparse

from lazyml.errors import NoDeviceError
from lazyml.runtime import registry


def configure(parser: argparse.ArgumentParser) -> None:
    """It takes no arguments."""


def run(arguments: argparse.Namespace) -> int:
    default = failure = None
    try:
        default = registry.get_device().info
    except NoDeviceError as error:
        failure = error
    for backend in registry.BACKENDS:
        try:
            infos = registry.discover(backend)
        except NoDeviceError as error:
            print(f"  {backend:10} none: {error}")
            continue
        for info in infos:
            memory = f", {info.memory_bytes / 2**30:.1f} GiB" if info.memory_bytes else ""
            print(
                f"{'*' if info == default else ' '} {info!s:10} {info.model} ({info.kind}{memory})"
            )
    if failure:
        raise failure
    print("\n* is the default. Choose another with LAZYML_BACKEND or lm.default_device.")
    return 0
