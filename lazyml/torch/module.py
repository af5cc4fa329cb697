"""`torch.lazyml`: what `torch.cuda` is for CUDA."""

from __future__ import annotations

import torch

from lazyml.tensor import control
from lazyml.torch.generators import default_generator
from lazyml.torch.pending import work


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def _is_in_bad_fork() -> bool:
    return False


def manual_seed_all(seed: int) -> None:
    default_generator.manual_seed(seed)


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def synchronize(device: object = None) -> None:
    """Start all pending work, and wait for it."""
    work.run()
    control.synchronize()
