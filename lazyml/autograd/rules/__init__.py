"""The gradient rules. Importing this fills in `table.RULES`, a module for each family of nodes."""

from lazyml.autograd.rules import addressing, elementwise, fourier, products, reductions
from lazyml.autograd.rules.table import RULES

__all__ = ["RULES", "addressing", "elementwise", "fourier", "products", "reductions"]
