"""What the Array API standard lets other libraries ask about lazyml."""

from __future__ import annotations

from typing import Any

from lazyml.ir import dtypes
from lazyml.ir.dtypes import DType
from lazyml.ops.data_types import KindLike, isdtype
from lazyml.runtime.device import Device
from lazyml.runtime.registry import DeviceLike, devices, get_device

VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")


def check_version(api_version: str | None) -> None:
    if api_version is not None and api_version not in VERSIONS:
        raise ValueError(f"lazyml follows the versions {', '.join(VERSIONS)}, not {api_version!r}")


class Info:
    """The standard's inspection API."""

    def capabilities(self) -> dict[str, Any]:
        # The NumPy back end has NumPy's limit on axes.
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 32}

    def default_device(self) -> Device:
        return get_device()

    def devices(self) -> tuple[Device, ...]:
        return tuple(devices())

    def default_dtypes(self, *, device: DeviceLike | None = None) -> dict[str, DType]:
        get_device(device)
        return {
            "real floating": dtypes.float32,
            "complex floating": dtypes.complex64,
            "integral": dtypes.int64,
            "indexing": dtypes.int64,
        }

    def dtypes(
        self, *, device: DeviceLike | None = None, kind: KindLike | None = None
    ) -> dict[str, DType]:
        """The standard's dtypes that a device computes in. It knows none of half precision."""
        offered = get_device(device).capabilities.dtypes.difference(dtypes.HALVES)
        return {
            dtype.name: dtype
            for dtype in (*dtypes.ALL, *dtypes.COMPLEX)
            if dtype.real in offered and (kind is None or isdtype(dtype, kind))
        }
