"""Reads the operands of a product along its depth, a slab at a time."""

from __future__ import annotations

from collections.abc import Iterable

from lazyml.codegen.evaluate import Coordinates
from lazyml.codegen.kernel_ir.builder import Value
from lazyml.codegen.templates.cpu.lines import accesses, best_line
from lazyml.codegen.templates.cpu.panels import Place
from lazyml.codegen.templates.cpu.sweep import Sweep
from lazyml.codegen.templates.matmul.product import Factor, Product
from lazyml.ir.index import Index, unravel, variable


def any_element(product: Product, factor: Factor, depth: Index | None = None) -> Coordinates:
    """Coordinates whose variables nothing binds, to ask how an operand lies in memory."""
    batch = unravel(variable("batch", product.batches), product.node.shape[:-2])
    return factor.at(
        batch, variable("outer", factor.extent), depth or variable("depth", product.depth)
    )


def slabs_of(product: Product, factors: Iterable[Factor], lanes: int, most: int) -> Sweep:
    """The depth in pieces of up to `most`. In a convolution, a line is one tap's channels."""
    along = [factor for factor in factors if factor.runs_along_depth]

    def probe(depth: Index) -> set[Index]:
        return accesses((factor.node, any_element(product, factor, depth)) for factor in along)

    length = best_line(product.depth, lanes, probe).length
    return Sweep(product.builder, product.depth, length, lanes, most // lanes)


def copy_line(
    product: Product, factor: Factor, outer: Index, slabs: Sweep, slab: Value, target: Place
) -> None:
    """Put a slab's part of one row or column into the first row of `target`."""
    builder, (first, _) = product.builder, slabs.range(slab)
    for depth in slabs.positions(slab):
        value = product.evaluator.value(factor.node, factor.at(product.batch, outer, depth))
        builder.store(target.memory, target.index(0, builder.index(depth) - first), value)
