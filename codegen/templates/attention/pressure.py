"""Estimates the registers that a thread needs in the blockwise passes.

The terms are fitted to the most that any of Mesa's compilers takes, which `tools/vendors` prints.
"""

from __future__ import annotations

from typing import NamedTuple

from lazyml.codegen.templates.attention.problem import Problem
from lazyml.ir.sizes import ceil_div, round_up


class Block(NamedTuple):
    """What a workgroup works on in one step."""

    rows: int
    columns: int
    #: The multiple to which depths are padded.
    granule: int
    threads: int


def held_depths(problem: Problem) -> tuple[int, ...]:
    """The depths of a workgroup's own rows. A step has a block of products for each."""
    sizes, computes = problem.sizes, problem.how.computes
    if computes == "query" or (computes == "key_value" and 0 in problem.results):
        return sizes.depth, sizes.value_depth
    return (sizes.depth,)


def _sums(problem: Problem, block: Block) -> list[int]:
    """The sums that a thread has of each result."""
    depths, computes = (problem.sizes.depth, problem.sizes.value_depth), problem.how.computes
    numbers = problem.results if computes == "key_value" else [computes == "forward"]
    return [block.rows * round_up(depths[n], block.granule) // block.threads for n in numbers]


def _is_guarded(problem: Problem, block: Block) -> bool:
    """Whether its elements need masks or bounds checks, beside the causal one."""
    given, sizes, step = problem.given, problem.sizes, max(block.rows, block.columns)
    return (
        any(node is not None for node in (given.mask, given.factors, given.offset))
        or problem.how.window is not None
        or any(problem.builder.ragged(count, step) for count in (sizes.queries, sizes.keys))
        or any(depth % block.granule for depth in (sizes.depth, sizes.value_depth))
    )


def in_plain_arithmetic(problem: Problem, block: Block, down: int, across: int) -> int:
    """For a thread with `down` by `across` scores, whose inner loops are rolled."""
    products = len(held_depths(problem))
    statistics = 2 * {"forward": 0, "query": down, "key_value": across}[problem.how.computes]
    # Each vector that it fetches for the slabs has an address of two words in each operand.
    vectors = ceil_div((block.rows + block.columns) * block.granule, 4 * block.threads)
    addresses = 2 * (products + 1) * vectors
    mask = down * across if problem.given.mask is not None else 0
    others = 36 + max(18, mask) * _is_guarded(problem, block)
    return sum(_sums(problem, block)) + products * down * across + statistics + addresses + others


def on_matrix_units(problem: Problem, block: Block, copies: int = 1, apart: bool = False) -> int:
    """For tiles, with `copies` of the workgroup's own rows in registers.

    If results are summed `apart`, only one of them is kept at a time.
    """

    def words(lines: int, depth: int) -> int:
        return lines * round_up(depth, block.granule) // (2 * block.threads)

    results = [max(_sums(problem, block))] if apart else _sums(problem, block)
    sums, depths = sum(results), held_depths(problem)
    held = copies * sum(words(block.rows, depth) for depth in depths)
    # Intel's compiler keeps the sums twice, and RDNA3's units need each operand twice.
    tiles = sums + held + max(sums, held)
    # Where columns are queries, each element also has two statistics.
    blocks = len(depths) + 2 * (problem.how.computes == "key_value")
    scores = blocks * block.rows * block.columns // block.threads
    # A gradient multiplies by some rows twice, and the compiler keeps them in between.
    operands = 1 if problem.how.computes == "forward" else 1 + len(results)
    fetched = 3 * operands * words(block.columns, max(problem.sizes[-2:])) // 4
    others = (40 if problem.how.computes == "forward" else 44) + 8 * _is_guarded(problem, block)
    # The soft cap's tanh has temporaries, which only the forward pass has no slack for.
    capping = 8 * (problem.given.softcap is not None and problem.how.computes == "forward")
    dropping = 16 * (problem.given.factors is not None)
    return tiles + scores + fetched + others + capping + dropping
