"""What NVIDIA's GPUs offer through CUDA."""

from __future__ import annotations

from lazyml.codegen.printers import ptx
from lazyml.ir import dtypes
from lazyml.ir.capabilities import Capabilities


def capabilities(
    major_version: int, multiprocessors: int, shared_bytes: int, memory_bytes: int
) -> Capabilities:
    return Capabilities(
        dtypes=frozenset(dtypes.ALL),
        compute_units=multiprocessors,
        max_workgroup_size=1024,
        max_workgroups=(1 << 31) - 1,
        max_shared_bytes=shared_bytes - 1024,  # which leaves room to align arrays
        max_bindings=64,
        max_buffer_bytes=memory_bytes,
        subgroup_size=ptx.WARP,
        float_atomics=True,
        wide_atomics=True,
        asynchronous_copies=major_version >= 8,
        matrix_units=ptx.matrix_units(major_version),
    )
