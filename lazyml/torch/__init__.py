"""Importing this makes `"lazyml"` a device of PyTorch, and a back end of `torch.compile`."""

# ruff: noqa: E402

from __future__ import annotations

from lazyml.torch import releases

releases.require_usable_torch()

from torch.optim.optimizer import register_optimizer_step_post_hook

from lazyml.torch import (
    aten,  # noqa: F401
    autocast,
    compiling,
    interchange,
    libraries,
    private,
    safetensors,
    table,
)
from lazyml.torch.interchange import as_lazyml, as_torch
from lazyml.torch.pending import work
from lazyml.torch.private import registration

__all__ = ["as_lazyml", "as_torch"]

registration.require_free_place()
registration.register_device()
table.install()
autocast.install()
interchange.install()
safetensors.install()
libraries.install()
private.register_compiler(compiling.compile_graph)
register_optimizer_step_post_hook(lambda *_: work.run())
