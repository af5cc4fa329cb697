"""ONNX's operators, one file per family. Importing a family enters it in the table."""

from lazyml.onnx.operators import (  # noqa: F401
    activation,
    arithmetic,
    attention,
    control,
    convolution,
    creation,
    indexing,
    movement,
    normalization,
    products,
    quantization,
    recurrent,
    reduction,
    resampling,
    selection,
    sequences,
    spelt_out,
)
from lazyml.onnx.operators.table import EXPANDED, OPERATORS

__all__ = ["EXPANDED", "OPERATORS", "supported_operators"]


def supported_operators() -> list[str]:
    """The names of the operators that `load` accepts."""
    return sorted(name for name in {"Constant", *OPERATORS, *EXPANDED} if "." not in name)
