"""The step of a plan in which Python changes values, as to sum them over several processes.

It has two halves. The first only queues copies into host memory, so the device can be given more
work before the second waits for them. Python works on that memory itself, a piece at a time, while
the device copies the pieces before and after.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from lazyml.ir.node import HostWork
from lazyml.runtime.device import Device, Part, Staged
from lazyml.runtime.host_steps import Overlapping, buffer_at, sources
from lazyml.runtime.memory import Buffer
from lazyml.runtime.timeline import noted
from lazyml.schedule.plan import Place, Step

#: The same on every back end, since the processes of a job must cut a value alike.
PIECE_BYTES = 8 << 20


class Exchange(Overlapping):
    """Runs a HOST node."""

    def __init__(self, step: Step, device: Device) -> None:
        (node,), (self._target,) = step.kernel.outputs, step.writes
        self._work: HostWork = node.arg
        self._dtype, self._device = node.dtype.dtype, device
        #: For each piece, the places that it is copied from and their offsets in it.
        self._pieces: list[list[tuple[Place, int]]] = [
            [] for _ in range(0, node.nbytes, PIECE_BYTES)
        ]
        for (slot, offset, nbytes), start in zip(sources(step), self._work.starts, strict=True):
            done = 0
            while done < nbytes:
                number, at = divmod(start + done, PIECE_BYTES)
                count = min(nbytes - done, PIECE_BYTES - at)
                self._pieces[number].append((Place(slot, offset + done, count), at))
                done += count

    def start(self, slots: Sequence[Buffer]) -> Callable[[], None]:
        staged = []
        with noted("copy to the host", self._device):
            for number, piece in enumerate(self._pieces):
                parts = [Part(buffer_at(place, slots), at, place.nbytes) for place, at in piece]
                nbytes = min(PIECE_BYTES, self._target.nbytes - number * PIECE_BYTES)
                staged.append(self._device.stage(parts, nbytes))
        return functools.partial(self._finish, staged, slots)

    def _finish(self, staged: list[Staged], slots: Sequence[Buffer]) -> None:
        work, device, (slot, offset, _) = self._work, self._device, self._target
        for number, piece in enumerate(staged):
            data = piece.wait()
            if work.is_read and not number and device.may_have_faults():
                device.faults.check(slots[slot])
            with noted(work.name):
                work.function(data.view(self._dtype), *work.arguments)
            with noted("copy to the device", device):
                piece.send_back(buffer_at(Place(slot, offset + number * PIECE_BYTES, 0), slots))
