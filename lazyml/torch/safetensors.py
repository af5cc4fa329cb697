"""Lets `safetensors` load to our device. It knows a fixed list of names, or takes an index."""

from __future__ import annotations

import functools
from typing import Any

from lazyml.torch.libraries import when_imported
from lazyml.torch.private import NAME, replace_everywhere
from lazyml.torch.storages import require_our_device


def _adapt(module: Any) -> None:
    original = module.safe_open

    @functools.wraps(original, updated=())
    def safe_open(filename: Any, framework: str, device: Any = "cpu", **options: Any) -> Any:
        if str(device).partition(":")[0] == NAME:
            require_our_device(device)
            device = 0  # of PyTorch's accelerator
        return original(filename, framework, device, **options)

    replace_everywhere(original, safe_open, "safe_open")


def install() -> None:
    when_imported("safetensors", _adapt)
