"""Tells `torch.compile` and TorchScript about the code and the classes that we add to PyTorch."""

from __future__ import annotations

from typing import Any

import torch
from torch._dynamo import trace_rules
from torch._dynamo.variables.builder import VariableBuilder
from torch.jit._builtins import _register_builtin

from lazyml.torch.generators import Generator


def _as_plain_object(builder: Any, generator: Generator) -> Any:
    """Its methods then break the graph, as a CPU generator's do. A subclass's would raise."""
    return builder.wrap_user_defined(generator)


def install() -> None:
    trace_rules.add("lazyml")  # or what runs between two graphs would have our kernels traced
    VariableBuilder._type_dispatch()[Generator] = _as_plain_object
    _register_builtin(torch.Generator, "aten::Generator")
