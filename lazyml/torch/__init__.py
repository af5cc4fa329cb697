"""Importing this makes `"lazyml"` a device of PyTorch, and a back end of `torch.compile`."""

from __future__ import annotations

from torch.optim.optimizer import register_optimizer_step_post_hook

from lazyml.torch import aten, autocast, compiling, module, private, table
from lazyml.torch.pending import work
from lazyml.torch.private import registration

__all__ = ["aten"]

registration.register_device(module)
table.install()
autocast.install()
private.register_compiler(compiling.compile_graph)
register_optimizer_step_post_hook(lambda *_: work.run())
