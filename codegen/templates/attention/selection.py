"""Chooses among the attention templates, by shape and by what the device offers."""

from __future__ import annotations

from dataclasses import dataclass

from lazyml.codegen.kernel_builder import KernelBuilder
from lazyml.codegen.templates.attention import (
    blockwise,
    decode,
    pipelined,
    registers,
    subgroup,
    workgroup,
)
from lazyml.codegen.templates.attention.problem import Problem
from lazyml.codegen.templates.attention.tier import Tier
from lazyml.schedule.rewrites.attention import decodes

Tiling = pipelined.Staging | workgroup.Tiling | subgroup.Tiling | subgroup.Spread | registers.Tiling


@dataclass(frozen=True)
class Preferences:
    """The tilings that a template set picks for attention. None leaves one to the shapes."""

    decode: decode.Tiling | None = None
    pipelined: pipelined.Staging | None = None
    subgroup: subgroup.Tiling | None = None
    registers: registers.Tiling | None = None
    #: Whether the register tier unrolls the inner loops of its products.
    unroll_products: bool = True


def attention(builder: KernelBuilder, preferences: Preferences) -> None:
    problem = Problem(builder)
    if decodes(problem.how, problem.sizes):
        decode.Decoder(problem, decode.choose(problem, preferences.decode)).build()
    else:
        blockwise.PASSES[problem.how.computes](_tier(problem, preferences))


def _tier(problem: Problem, preferences: Preferences) -> Tier:
    default: Tiling = (
        pipelined.choose(problem, preferences.pipelined)
        or workgroup.choose(problem)
        or subgroup.choose(problem, preferences.subgroup)
        or registers.choose(problem, preferences.registers)
    )
    match tiling := problem.builder.choose(default, lambda: pipelined.variants(problem)):
        case pipelined.Staging():
            return pipelined.PipelinedTier(problem, tiling)
        case workgroup.Tiling():
            return workgroup.WorkgroupTier(problem, tiling)
        case subgroup.Tiling():
            return subgroup.SubgroupTier(problem, tiling, subgroup.Layout())
        case subgroup.Spread():
            return subgroup.SubgroupTier(problem, *tiling)
        case registers.Tiling():
            return registers.RegisterTier(problem, tiling, preferences.unroll_products)
