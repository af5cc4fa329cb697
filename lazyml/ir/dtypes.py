"""Element types and their promotion. There is one object per dtype, so `is` compares them."""

from __future__ import annotations

import builtins
import functools
import importlib
import operator
import re
from typing import Any, Literal

import numpy as np

Kind = Literal["bool", "int", "uint", "float", "complex"]
Number = builtins.bool | int | float


class DType:
    """The element type of a tensor, such as `lm.float32` or `lm.int64`.

    Do not construct one: use the constants in `lazyml`, or `lm.posit` and `lm.fixed`. There is one
    object for each dtype, so `is` compares them. A dtype also compares equal to the NumPy dtype of
    the same name.

    Attributes:
        name: Its name, such as `"float32"`.
        kind: One of `"bool"`, `"int"`, `"uint"`, `"float"` and `"complex"`.
        itemsize: The bytes that one element takes on a device.
        dtype: The NumPy dtype of its values on the host. NumPy looks for this attribute, so
            `np.dtype(lm.int8)` works.
        is_float: Whether it holds real numbers. Posits and fixed point do.
        is_complex: Whether it is `lm.complex64` or `lm.complex128`.
        is_inexact: Whether it is either of those, so that its tensors can have gradients.
        is_integer: Whether it is a signed or unsigned integer type. `lm.bool` is not.
        is_format: Whether it is a posit or a fixed-point type.
        needs_support: Whether some devices can do only part of its operations. That is so for
            float64, complex numbers, posits and fixed point.

    Examples:
        >>> lm.int8.itemsize, lm.int8.lowest, lm.int8.highest
        (1, -128, 127)
    """

    __slots__ = (
        "dtype",
        "is_complex",
        "is_float",
        "is_inexact",
        "is_integer",
        "itemsize",
        "kind",
        "name",
        "needs_support",
    )

    is_format = False

    def __init__(self, name: str, kind: Kind, host_type: Any) -> None:
        self.name = name
        self.kind = kind
        self.dtype: np.dtype[Any] = np.dtype(host_type)
        self.itemsize: int = self.dtype.itemsize
        self.is_float = kind == "float"
        self.is_complex = kind == "complex"
        self.is_inexact = self.is_float or self.is_complex
        self.is_integer = kind in ("int", "uint")
        self.needs_support = self.is_complex or (self.is_float and self.itemsize == 8)

    @property
    def bits(self) -> int:
        """The bits that one element takes on a device: eight times `itemsize`."""
        return 8 * self.itemsize

    @property
    def real(self) -> DType:
        """The dtype of its real part, which is the dtype itself unless that is complex."""
        if not self.is_complex:
            return self
        return float32 if self is complex64 else float64

    @property
    def complex(self) -> DType:
        """The dtype that its values have beside a complex number."""
        return promote(self, complex64)

    @property
    def storage(self) -> DType:
        """The dtype whose host arrays have the same bytes as a device buffer of this one.

        It is the dtype itself, except for posits and fixed point, which are stored as integers.
        """
        return self

    @property
    def finfo(self) -> Any:
        """NumPy's `finfo` for the host type of a floating-point dtype. Prefer `lm.finfo`."""
        return np.finfo(self.dtype)

    @property
    def lowest(self) -> Number:
        """The least value that it can hold. For the IEEE floats and bfloat16, that is `-inf`."""
        if self.is_float:
            return -np.inf
        return -(1 << self.bits - 1) if self.kind == "int" else 0

    @property
    def highest(self) -> Number:
        """The greatest value that it can hold. For the IEEE floats and bfloat16, that is `inf`."""
        if self.is_float:
            return np.inf
        return 1 if self.kind == "bool" else (1 << self.bits - (self.kind == "int")) - 1

    def __eq__(self, other: object) -> builtins.bool:
        if isinstance(other, np.dtype | type):
            return self.name == np.dtype(other).name
        return self is other

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"lazyml.{self.name}"

    def __str__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name,)


class _Bfloat16(DType):
    """bfloat16, which imports ml_dtypes only at first use: that can take most of a second."""

    __slots__ = ()

    def __init__(self) -> None:
        super().__init__("bfloat16", "float", np.float16)
        del self.dtype

    def __getattr__(self, name: str) -> Any:
        if name != "dtype":
            raise AttributeError(f"a dtype has no attribute {name!r}")
        self.dtype = np.dtype(importlib.import_module("ml_dtypes").bfloat16)
        return self.dtype

    @property
    def finfo(self) -> Any:
        return importlib.import_module("ml_dtypes").finfo(self.dtype)


class Format(DType):
    """A posit or fixed-point dtype. Devices store signed integers, and the host sees float64."""

    __slots__ = ("digits_below_one", "epsilon", "largest", "nbits", "smallest")

    is_format = True
    #: The distance from 1 to the next value, and the largest and smallest positive values.
    epsilon: float
    largest: float
    smallest: float
    #: It holds every multiple of 2**-digits_below_one in [0, 1).
    digits_below_one: int

    def __init__(self, family: str, nbits: int, parameter: int) -> None:
        super().__init__(f"{family}{nbits}_{parameter}", "float", np.float64)
        self.nbits = nbits
        self.itemsize = 1 if nbits <= 8 else 2 if nbits <= 16 else 4

    @property
    def storage(self) -> DType:
        return {1: int8, 2: int16, 4: int32}[self.itemsize]

    @property
    def word(self) -> DType:
        """The unsigned dtype that is wide enough to multiply two of its values exactly."""
        return uint32 if self.nbits <= 16 else uint64

    @property
    def lowest(self) -> Number:
        return -self.largest

    @property
    def highest(self) -> Number:
        return self.largest

    @property
    def lowest_pattern(self) -> int:
        """The least bit pattern, read as a signed integer."""
        return -(1 << self.nbits - 1)

    @property
    def highest_pattern(self) -> int:
        """The greatest bit pattern, read as a signed integer."""
        return (1 << self.nbits - 1) - 1

    def __repr__(self) -> str:
        return re.sub(r"(\d+)_(\d+)", r"(\1, \2)", super().__repr__())


class Posit(Format):
    """A posit dtype of `nbits` bits, of which up to `es` are exponent bits."""

    __slots__ = ("es",)

    def __init__(self, nbits: int, es: int) -> None:
        super().__init__("posit", nbits, es)
        self.es = es
        self.largest = 2.0 ** (nbits - 2 << es)
        self.smallest = 1 / self.largest
        self.digits_below_one = max(nbits - 2 - es, 0)
        spare = nbits - 3 - es  # fraction bits at 1; if negative, exponent bits that are cut off
        self.epsilon = 2.0**-spare if spare >= 0 else 2.0 ** (1 << -spare) - 1


class Fixed(Format):
    """A signed fixed-point dtype, whose values are multiples of `2**-fraction_bits`."""

    __slots__ = ("fraction_bits",)

    def __init__(self, bits: int, fraction_bits: int) -> None:
        super().__init__("fixed", bits, fraction_bits)
        self.fraction_bits = self.digits_below_one = fraction_bits
        self.smallest = self.epsilon = 2.0**-fraction_bits
        self.largest = self.highest_pattern * self.smallest

    @property
    def lowest(self) -> Number:
        return self.lowest_pattern * self.smallest


_formats: dict[str, DType] = {}


def posit(nbits: int, es: int = 2) -> DType:
    """Return the dtype of posits with `nbits` bits, of which up to `es` are exponent bits.

    Posits are real numbers that are most precise near 1. Tensors of this dtype work on every back
    end, and are read on the host as float64.

    Args:
        nbits: The width, from 3 to 32.
        es: The most exponent bits, from 0 to 4.

    Examples:
        >>> (lm.ones(1, lm.posit(8, 2)) / 3).item()
        0.34375
    """
    nbits, es = operator.index(nbits), operator.index(es)
    if not (3 <= nbits <= 32 and 0 <= es <= 4):
        raise ValueError(f"a posit has 3 to 32 bits and an es of 0 to 4, not {nbits} and {es}")
    made = Posit(nbits, es)
    return _formats.setdefault(made.name, made)


def fixed(bits: int, fraction_bits: int) -> DType:
    """Return the dtype of signed fixed-point numbers, in steps of `2**-fraction_bits`.

    A result past either end of the range saturates. Tensors of this dtype are read on the host as
    float64.

    Args:
        bits: The width, from 2 to 32, the sign included.
        fraction_bits: The bits after the binary point, from 0 to `bits - 1`.

    Examples:
        >>> (lm.full((1,), 6.0, lm.fixed(8, 4)) * 2).item()
        7.9375
    """
    bits, fraction_bits = operator.index(bits), operator.index(fraction_bits)
    if not (2 <= bits <= 32 and 0 <= fraction_bits < bits):
        raise ValueError(
            f"fixed point has 2 to 32 bits and fewer fraction bits, not {bits} and {fraction_bits}"
        )
    made = Fixed(bits, fraction_bits)
    return _formats.setdefault(made.name, made)


bool = DType("bool", "bool", np.bool_)
int8 = DType("int8", "int", np.int8)
int16 = DType("int16", "int", np.int16)
int32 = DType("int32", "int", np.int32)
int64 = DType("int64", "int", np.int64)
uint8 = DType("uint8", "uint", np.uint8)
uint16 = DType("uint16", "uint", np.uint16)
uint32 = DType("uint32", "uint", np.uint32)
uint64 = DType("uint64", "uint", np.uint64)
float16 = DType("float16", "float", np.float16)
bfloat16: DType = _Bfloat16()
float32 = DType("float32", "float", np.float32)
float64 = DType("float64", "float", np.float64)
complex64 = DType("complex64", "complex", np.complex64)
complex128 = DType("complex128", "complex", np.complex128)

INTEGERS = (int8, int16, int32, int64, uint8, uint16, uint32, uint64)
HALVES = (float16, bfloat16)
#: What kernels compute in. Complex numbers are lowered to these before any kernel is made.
ALL = (bool, *INTEGERS, *HALVES, float32, float64)
COMPLEX = (complex64, complex128)
_BY_NAME = {dtype.name: dtype for dtype in (*ALL, *COMPLEX)}
_BY_PYTHON_TYPE: dict[type, DType] = {
    builtins.bool: bool,
    int: int64,
    float: float64,
    complex: complex128,
}

DTypeLike = DType | str | type | np.dtype[Any]


def as_dtype(value: DTypeLike) -> DType:
    """The dtype that a lazyml dtype, a NumPy dtype, a name or a Python type stands for."""
    if isinstance(value, DType):
        return value
    if isinstance(value, type) and value in _BY_PYTHON_TYPE:
        return _BY_PYTHON_TYPE[value]
    if isinstance(value, str) and (parts := re.fullmatch(r"(posit|fixed)(\d+)_(\d+)", value)):
        return (posit if parts[1] == "posit" else fixed)(int(parts[2]), int(parts[3]))
    name = value if isinstance(value, str) and value in _BY_NAME else np.dtype(value).name
    if name not in _BY_NAME:
        raise TypeError(f"lazyml has no dtype {name}; it has {', '.join(_BY_NAME)}")
    return _BY_NAME[name]


@functools.cache
def promote(first: DType, second: DType) -> DType:
    """NumPy's promotion, except that float64 only comes from a float64 operand."""
    if first is second:
        return first
    if first.is_complex or second.is_complex:
        return complex128 if promote(first.real, second.real) is float64 else complex64
    if first.is_format or second.is_format:
        format, other = (first, second) if first.is_format else (second, first)
        if other.is_format:
            raise TypeError(f"{first} and {second} have no common format; cast one with astype")
        return format if other is bool else promote(accumulator(format), other)
    if float64 in (first, second):
        return float64
    if first.is_float or second.is_float:
        wide, narrow = (first, second) if first.is_float else (second, first)
        return wide if narrow.itemsize == 1 else float32
    result = as_dtype(np.promote_types(first.dtype, second.dtype))
    if result.is_float:
        raise TypeError(f"no integer dtype holds both {first} and {second}; cast one with astype")
    return result


def of_scalar(value: complex) -> DType:
    """The dtype that a Python scalar has on its own."""
    if isinstance(value, builtins.bool):
        return bool
    if isinstance(value, float):
        return float32
    if not isinstance(value, int):
        return complex64
    for dtype in (int64, uint64):
        if dtype.lowest <= value <= dtype.highest:
            return dtype
    raise OverflowError(f"the Python integer {value} does not fit in 64 bits")


def promote_weak(dtype: DType, value: complex) -> DType:
    """The dtype of an operation on `dtype` and a Python scalar.

    The scalar matters only if its kind is higher, in the order bool, integer, float, complex.
    """
    if isinstance(value, complex):
        return dtype.complex
    if dtype.is_inexact or isinstance(value, builtins.bool):
        return dtype
    return dtype if dtype.is_integer and isinstance(value, int) else of_scalar(value)


def accumulator(dtype: DType) -> DType:
    """The dtype for the intermediate values of work on `dtype`. It holds all its values."""
    if isinstance(dtype, Format):
        return float32 if dtype.nbits <= 16 and dtype.largest < 2.0**60 else float64
    return float32 if dtype in HALVES else dtype


def summand(dtype: DType) -> DType:
    """The dtype that the node of a sum has, which for half precision is float32.

    Posits and fixed point stay as they are, since the scheduler gives them wider accumulators.
    """
    return float32 if dtype in HALVES else dtype
