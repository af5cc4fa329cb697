"""The elementwise functions of the graph. Each has NumPy's meaning and, mostly, NumPy's name.

A new function is a row here, a row in `runtime/numpy/functions.py` and in `codegen/functions.py`,
and a gradient rule.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

from lazyml.ir.dtypes import DType, Number


class FunctionSpec(NamedTuple):
    """What the compiler knows about an elementwise function."""

    arity: int
    #: The operands that it is defined on. Where that is "float", integers are converted first.
    domain: Literal["any", "number", "float", "bits", "integer"]
    #: Roughly how many additions it costs. The scheduler weighs recomputing against storing by it.
    cost: int = 1
    gives_bool: bool = False


def _rows(names: str, function: FunctionSpec) -> dict[str, FunctionSpec]:
    return dict.fromkeys(names.split(), function)


FUNCTIONS: dict[str, FunctionSpec] = {
    **_rows("negative abs sign", FunctionSpec(1, "number")),
    **_rows("floor ceil trunc rint", FunctionSpec(1, "float")),
    **_rows("sqrt rsqrt", FunctionSpec(1, "float", 2)),
    **_rows(
        "exp exp2 expm1 log log2 log10 log1p tanh sigmoid erf erfc", FunctionSpec(1, "float", 8)
    ),
    # Quicker forms, which are exact for an operand that differs from the given one in its last bit.
    **_rows("rough_exp rough_sigmoid", FunctionSpec(1, "float", 4)),
    **_rows("sin cos tan asin acos atan sinh cosh asinh acosh atanh", FunctionSpec(1, "float", 16)),
    **_rows("add multiply maximum minimum", FunctionSpec(2, "any")),
    "subtract": FunctionSpec(2, "number"),
    "divide": FunctionSpec(2, "float", 2),
    **_rows("floor_divide remainder fmod pow", FunctionSpec(2, "number", 16)),
    **_rows("atan2 hypot", FunctionSpec(2, "float", 16)),
    **_rows("copysign nextafter", FunctionSpec(2, "float", 2)),
    **_rows("equal not_equal less less_equal", FunctionSpec(2, "any", gives_bool=True)),
    "signbit": FunctionSpec(1, "float", gives_bool=True),
    "invert": FunctionSpec(1, "bits"),
    **_rows("bitwise_and bitwise_or bitwise_xor", FunctionSpec(2, "bits")),
    **_rows("left_shift right_shift", FunctionSpec(2, "integer")),
    "where": FunctionSpec(3, "any"),
    # To the node's dtype: by value, or keeping the bits of a dtype of the same width.
    **_rows("cast bitcast", FunctionSpec(1, "any")),
    # (index, extent, check) to an int32 in [0, extent). A negative index counts from the end. One
    # that is out of range gives 0, and sets the check's word in the device's table of faults.
    "check_index": FunctionSpec(3, "integer", 2),
    # (key, key, counter, counter), all uint32, to the first word of Threefry-2x32 with 20 rounds.
    "threefry": FunctionSpec(4, "integer", 32),
    # No kernel has these: `schedule/rewrites/complex.py` removes them.
    **_rows("real imag conj", FunctionSpec(1, "any", 0)),
    "complex": FunctionSpec(2, "float", 0),
}

#: What posits and fixed point do in their own arithmetic. The rest go through a wider float.
FORMAT_FUNCTIONS = frozenset(
    "add subtract multiply divide sqrt negative abs maximum minimum nextafter".split()
    + "equal not_equal less less_equal where cast bitcast".split()
)

#: What is defined for complex numbers, in `schedule/rewrites/complex_functions.py`.
COMPLEX_FUNCTIONS = frozenset(
    "complex real imag conj negative abs sign rint add subtract multiply divide pow".split()
    + "equal not_equal where cast sqrt rsqrt exp exp2 expm1 log log2 log10 log1p".split()
    + "sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh".split()
)


def identity(combine: str, dtype: DType) -> Number:
    """The identity element of a reduction, which is the value that it starts from."""
    return {"add": 0, "multiply": 1, "maximum": dtype.lowest, "minimum": dtype.highest}[combine]
