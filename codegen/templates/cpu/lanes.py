"""How many lanes a kernel gets, and the exchanges of values between them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lazyml.codegen.functions import combine
from lazyml.codegen.kernel_builder import KernelBuilder
from lazyml.codegen.kernel_ir.builder import Value
from lazyml.codegen.kernel_ir.operations import Builtin
from lazyml.codegen.kernel_ir.types import register_dtype
from lazyml.ir import dtypes
from lazyml.ir.capabilities import Processor
from lazyml.ir.dtypes import DType
from lazyml.ir.sizes import power_of_two_above


def processor_of(builder: KernelBuilder) -> Processor:
    assert builder.capabilities.processor is not None
    return builder.capabilities.processor


def lanes_of(builder: KernelBuilder, dtype: DType = dtypes.float32) -> int:
    """The values of `dtype` in a vector register."""
    return processor_of(builder).vector_bytes // max(register_dtype(dtype).itemsize, 4)


def zero_unless(
    builder: KernelBuilder, inside: Value | None, make: Callable[[], Value], dtype: DType
) -> Value:
    """A value in the lanes that are `inside`. The others load nothing, and get zero."""
    if inside is None:
        return make()
    value = builder.variable("padded", builder.literal(0, register_dtype(dtype)))
    with builder.when(inside):
        builder.store(value, None, make())
    return builder.load(value)


def _exchanged(first: Value, second: Value, bit: int) -> tuple[Value, Value]:
    """Swap the lanes of `first` that have a bit with those of `second` that lack it."""
    builder = first.builder
    lacks = (builder.builtin(Builtin.THREAD) & bit).equals(0)
    return (
        builder.select(lacks, first, builder.shuffle_xor(second, bit)),
        builder.select(lacks, builder.shuffle_xor(first, bit), second),
    )


def transposed(vectors: Sequence[Value]) -> list[Value]:
    """The columns of a square, given its rows."""
    result = list(vectors)
    for bit in (1 << n for n in range(len(result).bit_length() - 1)):
        for at in (at for at in range(len(result)) if not at & bit):
            result[at], result[at + bit] = _exchanged(result[at], result[at + bit], bit)
    return result


def across_lanes(how: str, vectors: Sequence[Value], lanes: int) -> Value:
    """Reduce each of up to `lanes` vectors. Lane n gets the result of vector n, and so on round."""
    pending = [*vectors, *[vectors[0]] * (power_of_two_above(len(vectors)) - len(vectors))]
    for bit in (1 << n for n in range(lanes.bit_length() - 1)):
        if len(pending) == 1:
            pending = [combine(how, pending[0], pending[0].builder.shuffle_xor(pending[0], bit))]
        else:
            pairs = zip(pending[::2], pending[1::2], strict=True)
            pending = [combine(how, *_exchanged(*pair, bit)) for pair in pairs]
    return pending[0]
