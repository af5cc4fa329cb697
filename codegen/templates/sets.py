"""Which templates a device uses, and with which sizes. This is the one place that decides it.

A template reads a device's limits from its capabilities, but never asks what kind of device it is.
For another kind, add a set here and a case to `templates_for`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

from lazyml.codegen.kernel_builder import KernelBuilder
from lazyml.codegen.templates import pointwise, routines, rows, scan, windows
from lazyml.codegen.templates.attention import decode, pipelined
from lazyml.codegen.templates.attention import registers as attention_registers
from lazyml.codegen.templates.attention import selection as attention
from lazyml.codegen.templates.attention import subgroup as attention_subgroup
from lazyml.codegen.templates.cpu import attention as cpu_attention
from lazyml.codegen.templates.cpu import matmul as cpu_matmul
from lazyml.codegen.templates.cpu import pointwise as cpu_pointwise
from lazyml.codegen.templates.cpu import rows as cpu_rows
from lazyml.codegen.templates.matmul import registers as matmul_registers
from lazyml.codegen.templates.matmul import selection as matmul
from lazyml.codegen.templates.matmul import vector_tiling
from lazyml.ir.capabilities import Capabilities
from lazyml.ir.node import Op

#: The template for each operation that can lead a kernel. None is for a kernel without a leader.
TemplateSet = Mapping[Op | None, Callable[[KernelBuilder], None]]


def _for_workgroups(
    max_row_threads: int,
    least_window_threads: int,
    products: matmul.Preferences,
    attentions: attention.Preferences,
) -> TemplateSet:
    """The templates that divide a kernel among workgroups of threads with shared memory."""

    def reduce(builder: KernelBuilder) -> None:
        if blocks := windows.choose(builder, least_window_threads):
            windows.build(builder, blocks)
        else:
            rows.row_kernel(builder, max_row_threads)

    attend = functools.partial(attention.attention, preferences=attentions)
    return {
        None: pointwise.pointwise,
        Op.UPDATE: pointwise.update,
        Op.SCATTER: pointwise.scatter,
        Op.REDUCE: reduce,
        Op.SCAN: scan.scan,
        Op.ROUTINE: routines.routine,
        Op.MATMUL: functools.partial(matmul.matmul, preferences=products),
        Op.ATTENTION: attend,
        Op.ATTENTION_GRAD: attend,
    }


#: Sizes follow each kernel's shape, for the shortest running time.
GPU = _for_workgroups(
    max_row_threads=1024,
    least_window_threads=128,
    products=matmul.Preferences(vector_tiling.Preferences(threads=1024, steps=4)),
    attentions=attention.Preferences(),
)

#: Small sizes and little unrolling, since a software driver takes longer to compile than to run.
SOFTWARE_GPU = _for_workgroups(
    max_row_threads=64,
    least_window_threads=0,
    products=matmul.Preferences(
        vector_tiling.Preferences(threads=64, steps=2),
        units=(2, 4),
        registers=matmul_registers.Tiling(16, 16, 4, thread_rows=4, thread_columns=4),
    ),
    attentions=attention.Preferences(
        decode=decode.Tiling(threads=32, keys=2),
        pipelined=pipelined.Staging(subgroups=2, height=8, columns=16, unroll=0),
        subgroup=attention_subgroup.Tiling(subgroups=2, columns=16, slice=16, unroll=0),
        registers=attention_registers.Tiling(teams=8, team_size=4, down=2, across=4),
        unroll_products=False,
    ),
)


#: A workgroup is a core's piece of the work, and its threads are lanes. NumPy runs routines.
CPU: TemplateSet = {
    None: cpu_pointwise.pointwise,
    Op.UPDATE: cpu_pointwise.update,
    Op.SCATTER: cpu_pointwise.scatter,
    Op.REDUCE: cpu_rows.row_kernel,
    Op.SCAN: cpu_rows.scan,
    Op.MATMUL: cpu_matmul.matmul,
    Op.ATTENTION: cpu_attention.attention,
    Op.ATTENTION_GRAD: cpu_attention.attention,
}


def templates_for(capabilities: Capabilities) -> TemplateSet:
    if capabilities.processor:
        return CPU
    return SOFTWARE_GPU if capabilities.emulated else GPU
