"""For layers that PyTorch would take apart: operators of our own, and how calls reach them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch.autograd.forward_ad import unpack_dual

from lazyml.torch import private
from lazyml.torch.private import Operator
from lazyml.torch.recipes import Function
from lazyml.torch.table import lowered, operators

F = TypeVar("F", bound=Callable[..., Any])

_own = torch.library.Library(private.NAME, "FRAGMENT")


def define(signature: str, on_meta: Function, function: Function) -> Operator:
    """A pure operator `lazyml::...`, written in our operations. Autograd does not look inside."""
    name = _own.define(signature)
    op = getattr(getattr(torch.ops, private.NAME), name).default
    _own.impl(name, on_meta, "Meta")
    _own.impl(name, torch.library.fallthrough_kernel, "Autograd")
    _own.impl(name, lowered(op, function), private.KEY)
    return op


def overrides(names: str) -> Callable[[F], F]:
    """Replace a composite operator on our device. Autograd sees the function's own calls."""

    def enter(function: F) -> F:
        for op in operators(names):
            for key in (private.KEY, f"Autograd{private.KEY}"):
                private.register_kernel(op, function, key)
        return function

    return enter


def is_transformed(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether `torch.func` or forward mode follows one. Our operators have no rules for those."""
    for x in tensors:
        if torch.func.debug_unwrap(x) is not x or unpack_dual(x).tangent is not None:
            return True
    return False


def describes(name: str) -> Callable[[F], F]:
    """Give an operator the meta kernel that it lacks, without which it cannot be compiled."""

    def enter(function: F) -> F:
        if not private.has_kernel(next(operators(name)), "Meta"):
            private.register_kernel(name, function, "Meta")
        return function

    return enter
