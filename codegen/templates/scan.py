"""Running totals, one thread to a row. It serves columns, and rows too short for a team."""

from __future__ import annotations

from lazyml.codegen import storage
from lazyml.codegen.evaluate import Evaluator
from lazyml.codegen.functions import combine
from lazyml.codegen.kernel_builder import KernelBuilder
from lazyml.codegen.kernel_ir.types import register_dtype
from lazyml.codegen.templates.vectors import vector_width
from lazyml.ir.elementwise import identity
from lazyml.ir.frame import Frame
from lazyml.ir.sizes import ceil_div


def scan(builder: KernelBuilder) -> None:
    (node,) = builder.kernel.outputs
    frame, how = Frame.of_reduction(node), node.arg.combine
    width = vector_width([node], frame.length) if frame.rows_are_contiguous else 1
    threads = min(64, builder.capabilities.max_workgroup_size)
    thread = builder.launch(ceil_div(frame.rows, threads), threads) * threads + builder.thread
    with builder.when(thread >= builder.size(frame.rows)):
        builder.finish()
    row, evaluator = builder.bind("row", thread, frame.rows), Evaluator(builder)

    register = register_dtype(node.dtype)
    total = builder.variable("total", builder.literal(identity(how, node.dtype), register))
    vectors = frame.length // width
    with builder.loop(builder.size(vectors), "step", at_most=vectors) as step:
        first = builder.bind("column", step, vectors) * width
        array = evaluator.result_arrays([node], width)[node]
        with evaluator.lanes(width) as lane:
            position = frame.position(row, first + lane)
            value = combine(how, builder.load(total), evaluator.flat(node.inputs[0], position))
            builder.store(total, None, value)
            builder.store(array, evaluator.lane, storage.normalise(value, node.dtype))
        evaluator.write(node, array, position)
