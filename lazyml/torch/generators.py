"""Random numbers under PyTorch's generators.

A generator lives on the host, and gives each random operation a key for one of our streams. So its
state is PyTorch's own, and saving, restoring and forking it need nothing from the device.
"""

from __future__ import annotations

from typing import Any

import torch

from lazyml.ir import dtypes
from lazyml.ir.node import Node, Op
from lazyml.random.generator import Generator as Distributions
from lazyml.random.streams import Stream
from lazyml.runtime.device import Device
from lazyml.tensor.building import scalar
from lazyml.tensor.tensor import Tensor
from lazyml.torch.pending import recording
from lazyml.torch.private import NAME

#: The `arg` of a scalar that is half of a key. A recipe draws it afresh for each call.
KEY_WORD = "key word"


class Generator(torch.Generator):
    """What `torch.Generator("lazyml")` gives."""

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device(NAME, 0)

    def clone_state(self) -> torch.Generator:
        return Generator().set_state(self.get_state())

    def __reduce__(self) -> Any:
        return Generator, (), super().__reduce__()[2]


default_generator = Generator()
default_generator.manual_seed(torch.initial_seed())


def key_words(count: int, generator: torch.Generator | None) -> list[Node]:
    words = [0] * count
    if not recording.get():
        drawn = torch.empty(count, dtype=torch.int64, device="cpu")
        words = drawn.random_(0, 1 << 32, generator=generator or default_generator).tolist()
    return [Node(Op.SCALAR, (), (), dtypes.uint32, KEY_WORD, word) for word in words]


def new_key(generator: torch.Generator | None, device: Device) -> tuple[Tensor, Tensor]:
    """The two uint32 words of the next key from a generator, or from the device's own."""
    low, high = key_words(2, generator)
    return Tensor(low, device), Tensor(high, device)


class Keyed(Distributions):
    """All our distributions, from the start of the stream of a key."""

    def __init__(self, low: Tensor, high: Tensor) -> None:
        self.stream = Stream(low, high, scalar(0, dtypes.uint32, low.device))

    def _stream(self, device: Device) -> Stream:
        return self.stream
