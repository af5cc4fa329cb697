"""Running totals over all devices, which `lm.stats()` reports."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(slots=True)
class Stats:
    kernels_run: int = 0
    #: Kernels built in this process, whether or not the disk cache spared some of the work.
    kernels_compiled: int = 0
    submits: int = 0
    #: Bytes that tensors and running plans hold.
    bytes_in_use: int = 0
    peak_bytes: int = 0
    #: Bytes taken from drivers, which includes what the pools keep for reuse.
    bytes_reserved: int = 0


totals = Stats()
