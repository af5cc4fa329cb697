"""The table of gradient rules. Each module here fills in the rows for one family of nodes."""

from lazyml.tensor.gradients import addressing, elementwise, products, reductions
from lazyml.tensor.gradients.table import RULES, Step, rule

__all__ = ["RULES", "Step", "addressing", "elementwise", "products", "reductions", "rule"]
