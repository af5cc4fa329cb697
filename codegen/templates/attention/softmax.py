"""The forward pass's softmax, which meets a row's scores one block at a time.

Weights are taken relative to a *peak*, so that they cannot overflow. When a row's peak rises, all
that has been summed for the row is scaled down to match.
"""

from __future__ import annotations

import abc

from lazyml.codegen.kernel_ir.builder import Value
from lazyml.codegen.kernel_ir.operations import Math
from lazyml.codegen.templates.attention.problem import LOWEST
from lazyml.codegen.templates.attention.scores_in_tiles import ScoresInTiles
from lazyml.codegen.templates.attention.tier import BlockValues, Sums, Tier
from lazyml.ir import dtypes

#: A weight may reach this power of two before its peak is raised. float16 holds it easily.
_SLACK = 6


class Softmax(abc.ABC):
    """Keeps the peak and the total of each row, and rescales `sums`."""

    def __init__(self, tier: Tier, sums: Sums) -> None:
        self.tier, self.builder, self.sums = tier, tier.builder, sums
        self.peaks = tier.map("peaks", lambda r, c: self.builder.literal(LOWEST, dtypes.float32))

    def _weight(self, row: Value, column: Value, score: Value, peak: Value) -> Value:
        return self.tier.problem.weight(score, peak)

    def _raise(self, old: BlockValues, scores: BlockValues) -> tuple[BlockValues, BlockValues]:
        """Raise the peaks to these scores. Returns them, and the factors for what was summed."""
        tier, maxima = self.tier, self.tier.row_maxima(scores)
        higher = tier.map("higher", lambda r, c, x, y: self.builder.max(x, y), old, maxima)
        decay = tier.map("decay", self._weight, old, higher)
        tier.map("advance", lambda row, column, peak: peak, higher, into=self.peaks)
        return higher, decay

    @abc.abstractmethod
    def weights(self, scores: BlockValues) -> BlockValues:
        """Take in a block of scores. The caller adds their products to the sums."""

    @abc.abstractmethod
    def finish(self) -> tuple[BlockValues, BlockValues]:
        """Each row's peak, and the total of its weights."""


class EagerSoftmax(Softmax):
    """Each row's peak is its greatest score so far."""

    def __init__(self, tier: Tier, sums: Sums) -> None:
        super().__init__(tier, sums)
        self.totals = tier.start_totals()

    def weights(self, scores: BlockValues) -> BlockValues:
        peaks, decay = self._raise(self.peaks, scores)
        weights = self.tier.map("weights", self._weight, scores, peaks)
        self.tier.add_to_totals(self.totals, decay, weights)
        self.tier.rescale(self.sums, decay)
        return weights

    def finish(self) -> tuple[BlockValues, BlockValues]:
        return self.peaks, self.tier.finish_totals(self.totals)


class LazySoftmax(Softmax):
    """A subgroup raises its peaks only when a score is far above one, which is rare.

    The matrix units add up the totals. So most steps reduce no row and rescale nothing.
    """

    tier: ScoresInTiles

    def __init__(self, tier: ScoresInTiles, sums: Sums) -> None:
        super().__init__(tier, sums)
        self.totals = tier.start_sums("totals", 1)
        self.slack = self.builder.apply(Math.ABS, _SLACK / tier.problem.base_two).named("slack")

    def weights(self, scores: BlockValues) -> BlockValues:
        tier, builder = self.tier, self.builder
        limits = tier.map("limits", lambda r, c, x: x + self.slack, tier.by_row(self.peaks.memory))
        with builder.when(
            builder.tile_exceeds(*(builder.load(x.memory) for x in (scores, limits)))
        ):
            _, decay = self._raise(tier.by_row(self.peaks.memory), scores)
            tier.rescale(self.sums, decay)
            tier.rescale(self.totals, decay)
        weights = tier.map("weights", self._weight, scores, tier.by_row(self.peaks.memory))
        tier.add_rows(self.totals, weights)
        return weights

    def finish(self) -> tuple[BlockValues, BlockValues]:
        return self.tier.by_row(self.peaks.memory), self.tier.by_row(self.totals.memory)
