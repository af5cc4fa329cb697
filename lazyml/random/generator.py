"""`Generator`: a stream of its own, with all the distributions."""

from __future__ import annotations

import operator
import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np

from lazyml import ambient
from lazyml.ops.arguments import as_integers
from lazyml.random.multivariate import Multivariate
from lazyml.random.sampling import Sampling
from lazyml.random.streams import Stream
from lazyml.runtime.device import Device
from lazyml.runtime.lock import lock
from lazyml.runtime.registry import get_device
from lazyml.tensor import tracing

Seed = Any


def _key(seed: Seed) -> int:
    if seed is None:
        tracing.give_up("it seeds a generator from the system's entropy")
        return secrets.randbits(64)
    if not isinstance(seed, np.random.SeedSequence):
        seed = np.random.SeedSequence(as_integers(seed))
    return int(seed.generate_state(1, np.uint64)[0])


class Generator(Sampling, Multivariate):
    """A stream of random numbers that no other draw disturbs. Make one with `default_rng`.

    The methods are those of NumPy's `Generator`. Parameters are numbers or tensors that broadcast
    to `size`, and without a `size` the result has their shape. Floats are float32 unless `dtype`
    says otherwise, and integers int64. One seed gives the same stream on every back end.

    A parameter out of range raises `ValueError`: at once, or if it is in a tensor, when the result
    is read. Floats have gradients for their parameters, except for the shapes of the gamma family
    and the `kappa` of `vonmises`, which refuse one.

    A generator can be pickled and copied. Under `capture`, each replay draws new numbers.
    """

    def __init__(self, seed: Seed = None) -> None:
        self._key, self._start, self._children = _key(seed), 0, 0
        self._streams: dict[Device, Stream] = {}
        #: Where it last drew. The counter there is the true one.
        self._device: Device | None = None
        if ambient.trace.get() is not None:  # each call makes it anew, and so must each replay
            self._device = device = get_device()
            self._streams[device] = Stream.at(self._key, 0, device)

    def _stream(self, device: Device) -> Stream:
        with lock:
            if self._device is not device:
                if self._device is not None:
                    tracing.give_up("a generator moves from one device to another")
                counter = self._counter()
                with tracing.outside():
                    fresh = Stream.at(self._key, counter, device)
                    self._streams.setdefault(device, fresh).move_to(self._key, counter)
                self._device = device
            tracing.assumed(getattr, self, "_device")
            return self._streams[device]

    def _counter(self) -> int:
        return self._start if self._device is None else int(self._streams[self._device].counter)

    def spawn(self, n_children: int) -> list[Generator]:
        """New generators, whose streams are independent of this one and of all earlier children."""
        tracing.give_up("it spawns generators")
        with lock:
            first = self._children
            self._children += max(operator.index(n_children), 0)
            numbers = range(first, self._children)
        return [Generator(np.random.SeedSequence(self._key, spawn_key=(at,))) for at in numbers]

    def get_state(self) -> dict[str, int]:
        """A dict of plain integers for `set_state`, which `lm.save` can store in a checkpoint."""
        tracing.give_up("it reads the state of a generator")
        return {"key": self._key, "counter": self._counter(), "children": self._children}

    def set_state(self, state: dict[str, int]) -> None:
        """Go to a state from `get_state`, so that the same draws follow again."""
        tracing.give_up("it sets the state of a generator")
        with lock:
            self._key, self._start = int(state["key"]), int(state["counter"])
            self._children = int(state["children"])
            for stream in self._streams.values():
                stream.move_to(self._key, self._start)

    def __reduce__(self) -> str | tuple[Any, ...]:
        return Generator, (0,), self.get_state()

    __setstate__ = set_state


def default_rng(seed: int | Sequence[int] | Seed = None) -> Generator:
    """A new `Generator`, seeded by integers that are not negative, or else by the system's entropy.

    It also takes one of NumPy's `SeedSequence`s, and returns a generator as it is.

        >>> first, second = lm.random.default_rng(7), lm.random.default_rng(7)
        >>> first.normal(size=3).tolist() == second.normal(size=3).tolist()
        True
    """
    return seed if isinstance(seed, Generator) else Generator(seed)
