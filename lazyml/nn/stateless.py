"""Calls a module with other tensors in the place of its own, which transforms can then vary."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lazyml.nn.module import Module
from lazyml.ops.conversion import TensorLike, as_tensor
from lazyml.runtime.interrupts import Uninterrupted
from lazyml.tensor.tensor import Tensor

#: A module, one of its tables, and a name in that.
_Place = tuple[Module, dict[str, Any], str]


def _put(values: list[tuple[_Place, Tensor]]) -> None:
    with Uninterrupted():
        for (module, table, name), tensor in values:
            table[name] = vars(module)[name] = tensor


def functional_call(
    module: Module,
    tensors: Mapping[str, TensorLike],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
) -> Any:
    """`module(*args, **kwargs)`, with `tensors` in the place of its parameters and buffers.

    They are named as in `named_parameters`, and any that is left out stays. A tied weight needs
    only one of its names. `args` is a tuple, or the only argument. Other threads must not use the
    module during the call.

    >>> layer = nn.Linear(2, 1, bias=False)
    >>> nn.functional_call(layer, {"weight": lm.ones((1, 2))}, lm.asarray([3.0, 4.0])).tolist()
    [7.0]
    """
    own: dict[str, Tensor] = dict(module.named_parameters(remove_duplicate=False))
    own.update(module.named_buffers(remove_duplicate=False))
    replaced: dict[Tensor, Tensor] = {}
    for name, value in tensors.items():
        if name not in own:
            raise KeyError(f"{type(module).__name__} has no parameter or buffer {name!r}")
        tensor = as_tensor(value, own[name].device)
        if tensor.shape != own[name].shape:
            raise ValueError(f"{name!r} has shape {own[name].shape}, and is given {tensor.shape}")
        if replaced.setdefault(own[name], tensor) is not tensor:
            raise ValueError(f"{name!r} is tied to another weight, and is given another value")
    before = [
        ((part, table, name), tensor)
        for part in module.modules()
        for table in (part._parameters, part._buffers)
        for name, tensor in table.items()
        if tensor is not None and tensor in replaced
    ]
    try:
        _put([(place, replaced[tensor]) for place, tensor in before])
        return module(*(args if isinstance(args, tuple) else (args,)), **(kwargs or {}))
    finally:
        _put(before)
