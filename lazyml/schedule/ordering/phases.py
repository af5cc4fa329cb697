"""Orders a plan around its exchanges, so that the host works on them beside the device.

Each exchange comes straight after the work that it needs. All other work comes after the last, so
nothing that reads a result, as a gradient's norm does, makes the device wait in between.
"""

from __future__ import annotations

from collections.abc import Sequence

from lazyml.ir.node import Op
from lazyml.schedule.fusion.merging import Group


def split_at_exchanges(groups: Sequence[Group]) -> list[Sequence[Group]]:
    """Phases that run one after another. Their groups forget those of other phases."""
    exchanges = [group for group in groups if group.leader and group.leader.op is Op.HOST]
    if not exchanges:
        return [groups]
    phase_of: dict[Group, int] = {}
    for number, exchange in enumerate(sorted(exchanges, key=lambda group: group.level)):
        phase_of[exchange], pending = 2 * number + 1, [exchange]
        while pending:
            needed = [group for group in pending.pop().before if group not in phase_of]
            phase_of.update(dict.fromkeys(needed, 2 * number))
            pending += needed
    phases: list[list[Group]] = [[] for _ in range(2 * len(exchanges) + 1)]
    for group in groups:
        phases[phase_of.get(group, -1)].append(group)
    for members in map(set, phases):
        for group in members:
            group.before &= members
            group.after &= members
    return [phase for phase in phases if phase]
