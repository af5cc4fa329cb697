"""Chooses among the matmul templates, by shape and by what the device offers."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from lazyml.codegen.kernel_builder import KernelBuilder
from lazyml.codegen.templates.matmul import (
    matrix_vector,
    registers,
    subgroup,
    subgroup_tiling,
    vector_tiling,
)
from lazyml.codegen.templates.matmul.product import Product
from lazyml.schedule.vector_products import MAX_VECTOR_ROWS

Tiling = subgroup_tiling.Tiling | registers.Tiling


@dataclass(frozen=True)
class Preferences:
    """The sizes that a template set picks for products. None leaves one to the shapes."""

    matrix_vector: vector_tiling.Preferences
    #: The matrix units down and across a workgroup's tile.
    units: tuple[int, int] | None = None
    registers: registers.Tiling | None = None


def matmul(builder: KernelBuilder, preferences: Preferences) -> None:
    product, *siblings = (Product(builder, outputs) for outputs in builder.kernel.parts)
    if min(product.rows, product.columns) <= MAX_VECTOR_ROWS:
        matrix_vector.matrix_vector([product, *siblings], preferences.matrix_vector)
        return
    plain = functools.partial(registers.choose, product, preferences.registers)
    default: Tiling = subgroup_tiling.choose(product, preferences.units) or plain()
    match tiling := builder.choose(default, lambda: _variants(product, plain())):
        case subgroup_tiling.Tiling():
            subgroup.build(product, tiling)
        case registers.Tiling():
            registers.build(product, tiling)


def _variants(product: Product, plain: registers.Tiling) -> list[Tiling]:
    """The tilings to tune among. Some cards run their matrix units slowly, so `plain` is one."""
    units = subgroup_tiling.variants(product)
    tilings: list[Tiling] = [*units, plain] if units else [*registers.variants(product)]
    return [tiling for tiling in tilings if product.is_plausible(*tiling[:2])]
