"""Makes `torch.utils.checkpoint` save memory.

If a block's first run and its recomputation were in one plan, the scheduler would merge them and
keep the activations. So pending work is started before each recomputation. No public hook tells.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch.utils.checkpoint

from lazyml.torch.pending import work


def _after_pending_work(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def start(*args: Any, **kwargs: Any) -> Any:
        work.run_unasked()
        return function(*args, **kwargs)

    return start


def install() -> None:
    module: Any = torch.utils.checkpoint
    reentrant, hook = module.CheckpointFunction, module._recomputation_hook
    reentrant.backward = staticmethod(_after_pending_work(reentrant.backward))
    hook.__enter__ = _after_pending_work(hook.__enter__)
