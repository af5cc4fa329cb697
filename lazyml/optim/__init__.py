"""Optimisers and learning-rate schedulers, with PyTorch's names, arguments and defaults."""

from lazyml.optim import lr_scheduler
from lazyml.optim.algorithms import SGD, Adam, AdamW, RMSprop
from lazyml.optim.optimizer import Optimizer

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "RMSprop", "lr_scheduler"]
