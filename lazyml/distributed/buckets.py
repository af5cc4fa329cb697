"""Many tensors as a few flat ones, since every transfer has a fixed cost."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from lazyml import ops
from lazyml.tensor.tensor import Tensor


class Buckets:
    """Each holds tensors of one dtype and device, and at most `nbytes` unless one is larger."""

    def __init__(self, tensors: Sequence[Tensor], nbytes: int) -> None:
        self._shapes = [tensor.shape for tensor in tensors]
        self._sizes = [tensor.size for tensor in tensors]
        self._members: list[list[int]] = []
        filling: dict[Hashable, tuple[list[int], int]] = {}
        for number, tensor in enumerate(tensors):
            kind = number if tensor.quantization else (tensor.dtype, tensor.device)
            members, filled = filling.get(kind, ([], nbytes + 1))
            if filled + tensor.nbytes > nbytes:
                members, filled = [], 0
                self._members.append(members)
            members.append(number)
            filling[kind] = members, filled + tensor.nbytes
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
