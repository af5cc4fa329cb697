"""Solves with a small triangular matrix. Each thread finds one column of the solution."""

from __future__ import annotations

from lazyml.codegen.kernel_builder import KernelBuilder
from lazyml.codegen.templates.routines.factors.matrices import Matrices
from lazyml.ir.node import Node


def substitution(builder: KernelBuilder, node: Node) -> None:
    matrices, routine = Matrices(builder, node), node.arg
    order, columns = matrices.rows, routine.sizes(node.inputs[1])[2]
    builder.generic |= columns > order  # one build serves each step of a factorisation
    column = matrices.launch(1, min(64, builder.capabilities.max_workgroup_size), columns)
    solution, line = matrices.local("solution", order), matrices.local("line", order)
    with builder.loop(order, unroll=True) as at:
        solution[at] = matrices.zero
    with builder.loop(order, "step") as step:
        row = step if routine.lower else order - 1 - step
        matrices.load_row(row, line)
        rest = matrices.local("rest", 1)
        rest[0] = matrices.entry(1, row, column)
        with builder.loop(order, unroll=True) as at:
            factor = line[at].where(at < row if routine.lower else at > row)
            rest[0] = rest[0].plus_product(-factor, solution[at])
        found = rest[0] if routine.unit else rest[0] / matrices.entry(0, row, row)
        matrices.store(0, row * builder.size(columns) + column, found)
        with builder.loop(order, unroll=True) as at:  # an index that varies would leave registers
            solution[at] = found.where(at.equals(row), solution[at])
