"""The `_foreach_` operators of the usual optimisers, and of gradient clipping.

PyTorch's loop over single operators serves all the others, and lists that are out of the ordinary.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from lazyml.tensor.tensor import Tensor
from lazyml.torch import private
from lazyml.torch.aten.elementwise import lerp
from lazyml.torch.lists import UnevenListsError, apply_to_lists
from lazyml.torch.recipes import repeatable
from lazyml.torch.table import kernel, operators

#: Operators with a number that may change at each step, and how each computes an element.
_WITH_NUMBERS: dict[str, Callable[..., Tensor]] = {
    "_foreach_add_.Scalar": lambda x, number: x + number,
    "_foreach_add_.List": lambda x, y, number: x + y * number,
    "_foreach_mul_.Scalar": lambda x, number: x * number,
    "_foreach_div_.ScalarList": lambda x, number: x / number,
    "_foreach_lerp_.Scalar": lambda x, end, number: lerp(x, end, number),
    "_foreach_addcmul_.Scalar": lambda x, y, z, number: x + number * y * z,
    "_foreach_addcdiv_.ScalarList": lambda x, y, z, number: x + number * y / z,
}
_WITHOUT_NUMBERS = """
    _foreach_sqrt _foreach_neg _foreach_norm.Scalar _foreach_zero_ _foreach_mul_.Tensor
    _foreach_maximum_.List _foreach_sub_.List
"""


def _enter_with_number(name: str, compute: Callable[..., Tensor]) -> None:
    (op,) = operators(name)
    loop, count = private.composite_kernel(op), len(private.schema(op).arguments) - 1

    def formula(*values: Tensor, **number: Tensor) -> list[Tensor]:
        return [compute(*values, **number)]

    @kernel(name)
    def update(*args: Any, **kwargs: Any) -> None:
        number = args[count] if len(args) > count else kwargs.get("alpha", 1)
        try:
            if isinstance(number, list):
                apply_to_lists(formula, args)
            else:
                apply_to_lists(formula, args[:count], number=number * 1)  # which is no bool
        except UnevenListsError:
            loop(*args, **kwargs)
        else:
            torch.autograd.graph.increment_version(args[0])


def _enter_loop(op: private.Operator) -> None:
    loop = repeatable(private.composite_kernel(op), str(op))

    def update(tensors: list[torch.Tensor], *args: Any, **kwargs: Any) -> None:
        loop(tensors, *args, **kwargs)
        torch.autograd.graph.increment_version(tensors)

    kernel(op.__name__)(update if private.schema(op).is_mutable else loop)


for _name, _compute in _WITH_NUMBERS.items():
    _enter_with_number(_name, _compute)
for _op in operators(_WITHOUT_NUMBERS):
    _enter_loop(_op)
