"""Many tensors as a few flat ones, since every transfer has a fixed cost."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from lazyml import ops
from lazyml.tensor.tensor import Tensor


def grouped(tensors: Sequence[Tensor], nbytes: int, first: int | None = None) -> list[list[int]]:
    """The positions of the tensors in each bucket, in the order of the buckets' first members.

    Each holds tensors of one dtype and device, and at most `nbytes` unless one is larger. With
    `first`, buckets start at that many bytes, and grow as large as all earlier ones together.
    """
    buckets: list[list[int]] = []
    filling: dict[Hashable, tuple[list[int], int]] = {}
    total = 0
    for number, tensor in enumerate(tensors):
        kind = number if tensor.quantization else (tensor.dtype, tensor.device)
        members, room = filling.get(kind, ([], -1))
        if tensor.nbytes > room:
            members, room = [], min(nbytes, max(first or nbytes, total))
            buckets.append(members)
        members.append(number)
        filling[kind] = members, room - tensor.nbytes
        total += tensor.nbytes
    return buckets


class Buckets:
    """Tensors that are `grouped`, and joined on their devices."""

    def __init__(self, tensors: Sequence[Tensor], nbytes: int) -> None:
        self._shapes = [tensor.shape for tensor in tensors]
        self._sizes = [tensor.size for tensor in tensors]
        self._members = grouped(tensors, nbytes)
        #: A tensor that has a bucket to itself keeps its shape, and its blocks if it is quantised.
        self.packed = [
            ops.concat([tensors[n].ravel() for n in members])
            if len(members) > 1
            else tensors[members[0]]
            for members in self._members
        ]

    def unpack(self, packed: Sequence[Tensor]) -> list[Tensor]:
        """The tensors in other buckets of the same layout."""
        found: dict[int, Tensor] = {}
        for members, bucket in zip(self._members, packed, strict=True):
            start = 0
            for n in members:
                end = start + self._sizes[n]
                found[n] = bucket[start:end].reshape(self._shapes[n]) if members[1:] else bucket
                start = end
        return [found[n]._snapshot() for n in range(len(found))]
