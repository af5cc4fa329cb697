"""Mixed precision: `autocast` for the forward pass, and `GradScaler` for float16 gradients."""

from lazyml.amp.casting import autocast
from lazyml.amp.scaler import GradScaler

__all__ = ["GradScaler", "autocast"]
