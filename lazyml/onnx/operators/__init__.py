"""ONNX's operators, one file per family. Importing a family enters it in the table."""

from lazyml.onnx.operators import (  # noqa: F401
    activation,
    arithmetic,
    attention,
    control,
    convolution,
    creation,
    drawing,
    indexing,
    microsoft,
    movement,
    normalization,
    products,
    quantization,
    recurrent,
    reduction,
    regions,
    resampling,
    selection,
    sequences,
    signal,
    spelt_out,
    unpooling,
)
from lazyml.onnx.operators.table import EXPANDED, OPERATORS

__all__ = ["EXPANDED", "OPERATORS", "supported_operators"]


def supported_operators(domain: str = "") -> list[str]:
    """The names of the operators that `load` accepts: the standard's, or those of a `domain`."""
    names = (name.rpartition(".") for name in {"Constant", *OPERATORS, *EXPANDED})
    return sorted(name for own, _, name in names if own == domain)
