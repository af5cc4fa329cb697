"""Kinds of tensor that the device lacks. PyTorch's own message for them lists all its back ends."""

from __future__ import annotations

import functools
from typing import Any, NoReturn

import torch

from lazyml.torch import private
from lazyml.torch.private import Operator

_KINDS = {
    "Sparse": "sparse",
    "SparseCsr": "sparse",
    "Quantized": "quantised",
    "NestedTensor": "strided nested",
}


def _refuse(kind: str, op: Operator, *args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        f"The operator {op} is not implemented for the lazyml device, which has no {kind} tensors."
    )


_library = torch.library.Library("_", "IMPL")
for _prefix, _kind in _KINDS.items():
    _library.fallback(functools.partial(_refuse, _kind), _prefix + private.KEY)
